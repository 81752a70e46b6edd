"""Potentials: one small protocol (`base`) and its backends."""
