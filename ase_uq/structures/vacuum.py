"""Which directions of a cell are filled with matter, and which run through vacuum.

This tells a bulk from a slab, a wire or a molecule in a box, whatever its ``pbc`` says.
"""

from __future__ import annotations

import numpy as np
from ase import Atoms
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ase_uq.structures.geometry import widest_gaps
from ase_uq.structures.neighbors import find_pairs

VACUUM = 6.0
"""Å. An empty layer of this width is wider than any bond, or any gap in a layered crystal."""
LARGEST_GAS_FRAGMENT = 0.25
"""In a gas, each fragment holds less than this share of the atoms. It was set by hand."""


def filled_axes(atoms: Atoms) -> np.ndarray:
    """Return the mask (3,) of the periodic axes that run through no vacuum.

    It is true three times for a bulk, twice for a slab, once for a wire, and never for a molecule.
    A gas fills its cell, however wide the gaps between its molecules are.
    """
    filled = atoms.pbc & (widest_gaps(atoms) < VACUUM)
    if (filled == atoms.pbc).all() or _is_gas(atoms):
        return atoms.pbc.copy()
    return filled


def _is_gas(atoms: Atoms) -> bool:
    """Tell whether vacuum divides the atoms into fragments that are all small."""
    first, second = find_pairs(atoms, VACUUM).ends.T
    links = sparse.coo_array((np.ones(len(first)), (first, second)), shape=(len(atoms),) * 2)
    pieces = connected_components(links, directed=False)[1]
    return bool(np.bincount(pieces).max() < LARGEST_GAS_FRAGMENT * len(atoms))
