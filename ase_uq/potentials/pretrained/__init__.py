"""Models and calculators from other packages, as potentials."""
