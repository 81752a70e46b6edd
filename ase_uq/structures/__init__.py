"""Tools for atomic structures that all other packages use: checks, comparisons and atom pairs."""
