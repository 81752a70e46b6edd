"""Cells for models that take every structure to be periodic, or every cell to be right-handed."""

from __future__ import annotations

import numpy as np
from ase import Atoms

VACUUM = 8.0
"""Å of vacuum on each side of a non-periodic direction, to keep the periodic images apart."""


def boxed(atoms: Atoms) -> Atoms:
    """Return the structure if it is periodic, and else a periodic copy with vacuum around it."""
    if atoms.pbc.all():
        return atoms
    periodic = atoms.copy()
    periodic.center(VACUUM, axis=np.flatnonzero(~atoms.pbc).tolist())
    periodic.pbc = True
    return periodic


def right_handed(atoms: Atoms) -> Atoms:
    """Return the structure, or a copy in which a left-handed cell has periodic vectors reversed.

    Some models, such as CHGNet, divide by a signed volume. The lattice and the positions stay as
    they are, so the forces and the stress need no turning back.
    """
    periodic = np.flatnonzero(atoms.pbc)
    if not len(periodic) or np.linalg.det(atoms.cell.array) >= 0:
        return atoms
    # Reversing all three keeps the angles, and so the meaning of any list of k-points.
    axes = periodic if len(periodic) == 3 else periodic[:1]
    copy = atoms.copy()
    copy.cell[axes] *= -1
    return copy
