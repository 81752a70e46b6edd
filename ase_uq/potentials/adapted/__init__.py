"""Potentials that adapt a base potential to a few labels, by tuning or by a correction."""
