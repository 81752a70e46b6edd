"""Telling when two frames are the same structure, in several senses of "the same".

`structure_keys` finds exact copies, `shape_key` finds copies that were moved or reordered, and
`twins` counts near copies. `kind_of` groups structures that differ only in their geometry. These
keep copies out of both sides of a split, and match labels to the structures they were made for.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.structures.electronic_state import charge_and_unpaired
from ase_uq.structures.geometry import charge_and_spin
from ase_uq.structures.neighbors import find_pairs


@dataclass(frozen=True)
class IdentityTolerances:
    """How finely structures are told apart. Model files store keys that depend on these values."""

    grid_points_per_angstrom: float = 1e4
    """`structure_keys` rounds coordinates to this grid."""
    grid_offset: float = 0.61803
    """In grid spacings. An odd value keeps coordinates with few decimals off the grid's edges."""
    shape_cutoff: float = 5.0
    """Å within which `shape_key` sees pairs of atoms."""
    shape_powers: tuple[int, ...] = (2, 3, 4, 5)
    """The powers of (1 - r / cutoff) that it sums over those pairs."""
    shape_floor: float = 1e-3
    """This is added to each sum, so that zero has a logarithm."""
    shape_decimals: int = 6
    """The decimals to which those logarithms must agree."""
    near_copy: float = 0.01
    """Å. Frames are near copies if all their coordinates agree within this."""
    most_compared: int = 200
    """The most frames with the same atoms that `twins` compares, since the cost is quadratic."""


TOLERANCES = IdentityTolerances()


def structure_keys(frames: Iterable[Atoms]) -> np.ndarray:
    """Return an int64 hash of each frame's elements, positions and cell, to 1e-4 Å.

    The order of the atoms does not matter.
    """
    keys = []
    for atoms in frames:
        lattice = atoms.cell.array * atoms.pbc[:, None]
        on_grid = np.vstack([atoms.positions, lattice]) * TOLERANCES.grid_points_per_angstrom
        rounded = np.floor(on_grid + TOLERANCES.grid_offset) + 0.0  # adding zero removes -0.0
        # The cell vectors get negative atomic numbers, so that sorting cannot mix them up.
        rows = np.column_stack([np.append(atoms.numbers, [-1, -2, -3]), rounded])
        digest = hashlib.blake2b(rows[np.lexsort(rows.T)].tobytes(), digest_size=8).digest()
        keys.append(int.from_bytes(digest, "little", signed=True))
    return np.array(keys, dtype=np.int64)


def rows_by_state(frames: Sequence[Atoms], keys: np.ndarray) -> list[list[int]]:
    """For each distinct one of the frames' `structure_keys`, list the first frame of each state.

    Those keys ignore the charge and the spin. The result is in their ascending order.
    """
    first: dict[int, dict[tuple[float, float], int]] = defaultdict(dict)
    for row, (atoms, key) in enumerate(zip(frames, keys.tolist(), strict=True)):
        first[key].setdefault(charge_and_unpaired(atoms), row)
    return [list(first[key].values()) for key in sorted(first)]


def first_copies(frames: Sequence[Atoms], keys: np.ndarray) -> list[int]:
    """Return the rows of the frames that repeat no earlier one in both geometry and state."""
    return [row for rows in rows_by_state(frames, keys) for row in rows]


def kind_of(atoms: Atoms) -> tuple[Any, ...]:
    """Return a key that is equal for structures which differ only in their geometry.

    It holds their elements in order, their periodicity, and their charges, spin and moments.
    """
    moments = atoms.get_initial_magnetic_moments().round(6) + 0.0
    charges = atoms.get_initial_charges().round(6) + 0.0
    arrays = atoms.numbers.astype(int), atoms.pbc, moments, charges
    # To state a charge of zero, or a singlet, changes nothing.
    state = charge_and_spin(atoms).items() - {("total charge", 0.0), ("multiplicity", 1.0)}
    return *(values.tobytes() for values in arrays), *sorted(state)


def shape_key(atoms: Atoms) -> bytes:
    """Return a key that a translated, rotated, reordered or repeated copy of the structure shares.

    Unlike `structure_keys`, it sees only atoms within 5 Å of each other, and a molecule's extent.
    """
    pairs = find_pairs(atoms, TOLERANCES.shape_cutoff)
    powers = np.array(TOLERANCES.shape_powers)
    weights = np.sqrt(atoms.numbers[pairs.ends].prod(axis=1)) / len(atoms)
    sums = weights @ (1 - pairs.distances()[:, None] / TOLERANCES.shape_cutoff) ** powers
    extent = 0.0 if atoms.pbc.any() else atoms.positions.var(axis=0).sum()
    invariants = np.r_[sums, np.mean(atoms.numbers**2), extent]
    logarithms = np.log(invariants + TOLERANCES.shape_floor)
    return np.round(logarithms, TOLERANCES.shape_decimals).tobytes()


def twins(frames: Sequence[Atoms]) -> int:
    """Estimate how many frames are near copies of another. Return zero unless most of them are."""
    from scipy.spatial.distance import pdist, squareform

    by_elements = defaultdict(list)
    for atoms in frames:
        kind = atoms.numbers.tobytes(), charge_and_unpaired(atoms)
        by_elements[kind].append(np.append(atoms.positions, atoms.cell.array))
    near_copies = 0
    compared = 0
    for coordinates in by_elements.values():
        rows = np.array(coordinates[: TOLERANCES.most_compared])
        compared += len(rows)
        if len(rows) > 1:
            # The identity matrix keeps a frame from counting as a copy of itself.
            distances = squareform(pdist(rows, "chebyshev")) + np.eye(len(rows))
            near_copies += int(np.sum(distances.min(axis=1) < TOLERANCES.near_copy))
    if near_copies <= 0.5 * compared:
        return 0
    return round(near_copies / compared * len(frames))
