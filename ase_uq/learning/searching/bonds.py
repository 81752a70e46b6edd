"""The coordinates of a surrogate: the distances of the pairs of atoms that can change."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy import sparse

from ase_uq.structures.geometry import fixed_atoms
from ase_uq.structures.neighbors import find_pairs

REACH, DECAY = 3.0, 0.95
"""Å. Pairs count up to this much beyond a bond length, and fade over that length."""
STIFFNESS, SHORT_BOND, STIFFNESS_POWER = 35.0, 1.2, 3.7
"""A bond of this length has that many eV/Å², and longer ones are softer, as in Badger's rule."""
VOIGT = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))


class Bonds:
    """The P pairs that are near in any of some frames of one system, whose atoms are not wrapped.

    The D degrees of freedom are the free atoms' positions and, with ``cell``, six strains.
    """

    def __init__(self, frames: Sequence[Atoms], cell: bool) -> None:
        first = frames[0]
        self.cell = cell
        self.free = ~fixed_atoms(first)
        radii = covalent_radii[first.numbers]
        rows = np.unique(np.concatenate([_near(atoms, radii) for atoms in frames]), axis=0)
        rows = rows if cell else rows[self.free[rows[:, :2]].any(axis=1)]
        self.ends = rows[:, :2]
        self._shifts = rows[:, 2:].astype(float)
        self.lengths = radii[self.ends].sum(axis=1)
        """(P,): the usual bond length in Å."""
        softness = (np.maximum(self.lengths, 0.9 * SHORT_BOND) / SHORT_BOND) ** STIFFNESS_POWER
        self.sizes = DECAY * np.sqrt(STIFFNESS / softness)
        """(P,) in √eV: half the square of a change in size times closeness is an energy."""
        elements = np.sort(first.numbers[self.ends], axis=1)
        self.kinds = np.unique(elements, axis=0, return_inverse=True)[1].ravel()
        """(P,): numbers the pairs of elements."""
        count = len(rows)
        places = self.ends.ravel(), np.repeat(np.arange(count), 2)
        signs = np.tile([-1.0, 1.0], count)
        self._incidence = sparse.csr_array((signs, places), shape=(len(first), count))

    def vectors(self, atoms: Atoms) -> np.ndarray:
        """Return (P, 3) in Å."""
        positions = atoms.positions
        return (
            positions[self.ends[:, 1]]
            - positions[self.ends[:, 0]]
            + self._shifts @ atoms.cell.array
        )

    def closeness(self, vectors: np.ndarray) -> np.ndarray:
        """Return (P,), which is 1 at a bond length and falls off as in a Morse potential."""
        return np.exp((self.lengths - np.linalg.norm(vectors, axis=1)) / DECAY)

    def jacobian(self, vectors: np.ndarray) -> sparse.csr_array:
        """Return the derivatives (P, D) of the closeness."""
        slopes = self._slopes(vectors)
        incidence = self._incidence[self.free].T
        blocks = [sparse.diags(slopes[:, axis]) @ incidence for axis in range(3)]
        if self.cell:
            blocks.append(np.column_stack([slopes[:, a] * vectors[:, b] for a, b in VOIGT]))
        return sparse.csr_array(sparse.hstack(blocks))

    def gradient(self, forces: np.ndarray, virial: np.ndarray) -> np.ndarray:
        """Return ∂E/∂(degrees of freedom), from forces (N, 3) and stress times volume (6,)."""
        return np.append(-forces[self.free].T, virial if self.cell else [])

    def forces_and_virial(
        self, vectors: np.ndarray, by_closeness: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn an energy's derivatives (P,) into forces (N, 3), and stress times volume (6,)."""
        by_vector = self._slopes(vectors) * by_closeness[:, None]
        return -(self._incidence @ by_vector), (by_vector.T @ vectors)[tuple(np.transpose(VOIGT))]

    def _slopes(self, vectors: np.ndarray) -> np.ndarray:
        factors = -self.closeness(vectors) / DECAY / np.linalg.norm(vectors, axis=1)
        return factors[:, None] * vectors


def _near(atoms: Atoms, radii: np.ndarray) -> np.ndarray:
    """Return rows (i, j, three translations), each pair in one fixed direction."""
    ends, vectors = pairs = find_pairs(atoms, 2 * radii.max() + REACH)
    across = vectors - atoms.positions[ends[:, 1]] + atoms.positions[ends[:, 0]]
    shifts = np.rint(across @ np.linalg.pinv(atoms.cell.array)).astype(int)
    backwards = np.c_[ends[:, 1] - ends[:, 0], shifts] @ [1e9, 1e6, 1e3, 1] < 0
    rows = np.where(backwards[:, None], np.c_[ends[:, ::-1], -shifts], np.c_[ends, shifts])
    return rows[pairs.distances() < radii[ends].sum(axis=1) + REACH]
