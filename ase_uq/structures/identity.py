"""When two frames are the same structure."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.structures.geometry import charge_and_spin
from ase_uq.structures.neighbors import find_pairs

MOST_COMPARED = 200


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


def kind_of(atoms: Atoms) -> tuple[Any, ...]:
    """Return what structures share that differ only in their geometry.

    That is their elements in order, their periodicity, and their charges, spin and moments.
    """
    moments = atoms.get_initial_magnetic_moments().round(6) + 0.0
    charges = atoms.get_initial_charges().round(6) + 0.0
    arrays = atoms.numbers.astype(int), atoms.pbc, moments, charges
    # To state a charge of zero, or a singlet, changes nothing.
    state = charge_and_spin(atoms).items() - {("total charge", 0.0), ("multiplicity", 1.0)}
    return *(values.tobytes() for values in arrays), *sorted(state)


def shape_key(atoms: Atoms) -> bytes:
    """Return a name that a moved, turned, reordered or repeated copy of the structure shares.

    Unlike `structure_keys`, it sees only atoms within 5 Å of each other, and a molecule's extent.
    """
    pairs = find_pairs(atoms, 5.0)
    orders = np.arange(2, 6)
    weights = np.sqrt(atoms.numbers[pairs.ends].prod(axis=1)) / len(atoms)
    sums = weights @ (1 - pairs.distances()[:, None] / 5.0) ** orders
    extent = 0.0 if atoms.pbc.any() else atoms.positions.var(axis=0).sum()
    return np.round(np.log(np.r_[sums, np.mean(atoms.numbers**2), extent] + 1e-3), 6).tobytes()


def twins(frames: Sequence[Atoms]) -> int:
    """Count the frames whose atoms all lie within 0.01 Å of another's, if most of them do."""
    from scipy.spatial.distance import pdist, squareform

    alike = defaultdict(list)
    for atoms in frames:
        alike[atoms.numbers.tobytes()].append(np.append(atoms.positions, atoms.cell.array))
    count = 0
    for rows in (np.array(own[:MOST_COMPARED]) for own in alike.values() if len(own) > 1):
        gaps = squareform(pdist(rows, "chebyshev")) + np.eye(len(rows))
        count += int(np.sum(gaps.min(axis=1) < 0.01))
    compared = sum(min(len(own), MOST_COMPARED) for own in alike.values())
    return round(count / compared * len(frames)) if count > 0.5 * compared else 0
