"""When two frames are the same structure."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

import numpy as np
from ase import Atoms


def structure_keys(frames: Iterable[Atoms]) -> np.ndarray:
    """Hash elements, positions and cell to 1e-4 Å, whatever the atom order; int64 (frames,)."""
    keys = []
    for atoms in frames:
        lattice = atoms.cell.array * atoms.pbc[:, None]
        # The odd offset keeps coordinates that were written with few decimals off the edges.
        rows = np.floor(np.vstack([atoms.positions, lattice]) * 1e4 + 0.61803) + 0.0
        rows = np.column_stack([np.append(atoms.numbers, [-1, -2, -3]), rows])
        digest = hashlib.blake2b(rows[np.lexsort(rows.T)].tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return np.array(keys, dtype=np.int64)
