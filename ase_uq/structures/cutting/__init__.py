"""Cutting a cell that is small enough for DFT out of a large structure.

``cutter.py`` makes the cut. ``units.py`` finds the molecules and ions that must stay whole,
``box.py`` finds a box that fits a crystal's lattice, and ``rim.py`` eases contacts at its faces.
"""
