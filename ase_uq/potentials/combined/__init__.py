"""Potentials that are made of other potentials."""
