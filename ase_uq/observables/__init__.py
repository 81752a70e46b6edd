"""Bars on what is derived from energies: differences, properties and thermal averages."""
