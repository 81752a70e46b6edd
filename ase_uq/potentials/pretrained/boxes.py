"""Open structures, for models that take every structure to be periodic."""

from __future__ import annotations

import numpy as np
from ase import Atoms

VACUUM = 8.0
"""Å on each side."""


def boxed(atoms: Atoms) -> Atoms:
    """Return the structure if it is periodic, and else a periodic copy with vacuum around it."""
    if atoms.pbc.all():
        return atoms
    own = atoms.copy()
    own.center(VACUUM, axis=np.flatnonzero(~atoms.pbc).tolist())
    own.pbc = True
    return own
