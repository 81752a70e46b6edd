"""What every part needs of a structure: checks, comparisons and pairs of atoms."""
