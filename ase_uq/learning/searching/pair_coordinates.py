"""The coordinates on which a search's surrogate is built: one for each near pair of atoms.

The coordinate of a pair at a distance r is its closeness, c = exp((r₀ − r) / λ), where r₀ is the
sum of the two covalent radii and λ is a decay length. It is 1 at a usual bond length and falls off
as in a Morse potential, so an energy is a smoother function of c than of r.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from ase.data import covalent_radii
from scipy import sparse

from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.structures.geometry import fixed_atoms
from ase_uq.structures.neighbors import find_pairs

VOIGT = ((0, 0), (1, 1), (2, 2), (1, 2), (0, 2), (0, 1))
"""The row and the column of each of the six components of a stress or a strain."""


@dataclass(frozen=True)
class PairCoordinateSettings(StoredChoices):
    """Which pairs count, and how stiff they are. Chosen with benchmarks/searches.py."""

    range_beyond_bond: float = 3.0
    """Å. A pair counts if its distance exceeds its usual bond length by less than this."""
    decay_length: float = 0.95
    """Å. The closeness falls by a factor of e over this distance."""
    short_bond: float = 1.2
    """Å. The length of the bond whose stiffness is given."""
    short_bond_stiffness: float = 35.0
    """eV/Å². The force constant of a bond of that length."""
    stiffness_power: float = 3.7
    """The force constant falls with this power of the bond length, as in Badger's rule."""
    stiffest_bond_share: float = 0.9
    """Bonds under this share of ``short_bond``, such as H–H, count as no stiffer than that."""


class PairCoordinates:
    """The P pairs of atoms that are near each other in any of some frames of one system.

    The frames must not be wrapped into the cell, so that a pair is the same in all. The D degrees
    of freedom are the free atoms' positions (all x, then y, then z) and, with ``cell``, six
    strains.
    """

    def __init__(
        self, frames: Sequence[Atoms], cell: bool, settings: PairCoordinateSettings
    ) -> None:
        first = frames[0]
        self.cell = cell
        self.free = ~fixed_atoms(first)
        """(N,): whether each atom may move."""
        self._decay_length = settings.decay_length
        radii = covalent_radii[first.numbers]
        by_frame = [_near_pairs(atoms, radii, settings.range_beyond_bond) for atoms in frames]
        rows = np.unique(np.concatenate(by_frame), axis=0)
        if not cell:  # the distance between two fixed atoms never changes
            rows = rows[self.free[rows[:, :2]].any(axis=1)]
        self.ends = rows[:, :2]
        """(P, 2): the indices of each pair's atoms."""
        self._cell_shifts = rows[:, 2:].astype(float)
        self.bond_lengths = radii[self.ends].sum(axis=1)
        """(P,): the usual bond length in Å."""
        self.scales = _energy_scales(self.bond_lengths, settings)
        """(P,) in √eV. A change Δc of the closeness of a usual bond costs (scale · Δc)² / 2."""
        elements = np.sort(first.numbers[self.ends], axis=1)
        self.element_pairs = np.unique(elements, axis=0, return_inverse=True)[1].ravel()
        """(P,): an index that is the same for all pairs of the same two elements."""
        count = len(rows)
        entries = self.ends.ravel(), np.repeat(np.arange(count), 2)
        signs = np.tile([-1.0, 1.0], count)
        self._incidence = sparse.csr_array((signs, entries), shape=(len(first), count))
        """(N, P): −1 for a pair's first atom, and +1 for its second."""

    def vectors(self, atoms: Atoms) -> np.ndarray:
        """Return the vectors (P, 3) in Å from each pair's first atom to its second."""
        positions = atoms.positions
        return (
            positions[self.ends[:, 1]]
            - positions[self.ends[:, 0]]
            + self._cell_shifts @ atoms.cell.array
        )

    def closeness(self, vectors: np.ndarray) -> np.ndarray:
        """Return the closeness (P,) of the pairs with these `vectors`."""
        return np.exp((self.bond_lengths - np.linalg.norm(vectors, axis=1)) / self._decay_length)

    def jacobian(self, vectors: np.ndarray) -> sparse.csr_array:
        """Return the derivatives (P, D) of the closeness by the degrees of freedom."""
        slopes = self._closeness_gradients(vectors)
        incidence = self._incidence[self.free].T
        blocks = [sparse.diags(slopes[:, axis]) @ incidence for axis in range(3)]
        if self.cell:
            blocks.append(np.column_stack([slopes[:, a] * vectors[:, b] for a, b in VOIGT]))
        return sparse.csr_array(sparse.hstack(blocks))

    def gradient(self, forces: np.ndarray, virial: np.ndarray) -> np.ndarray:
        """Return the energy's gradient (D,), from forces (N, 3) and stress times volume (6,)."""
        return np.append(-forces[self.free].T, virial if self.cell else [])

    def forces_and_virial(
        self, vectors: np.ndarray, by_closeness: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Turn the derivatives ∂E/∂c (P,) into forces (N, 3), and stress times volume (6,)."""
        by_vector = self._closeness_gradients(vectors) * by_closeness[:, None]
        forces = -(self._incidence @ by_vector)
        virial = (by_vector.T @ vectors)[tuple(np.transpose(VOIGT))]
        return forces, virial

    def _closeness_gradients(self, vectors: np.ndarray) -> np.ndarray:
        """Return the derivatives (P, 3) of each pair's closeness by its vector."""
        factors = -self.closeness(vectors) / self._decay_length / np.linalg.norm(vectors, axis=1)
        return factors[:, None] * vectors


def _energy_scales(bond_lengths: np.ndarray, settings: PairCoordinateSettings) -> np.ndarray:
    """Return λ √k in √eV for bonds of these lengths, where k is their usual force constant."""
    shortest = settings.stiffest_bond_share * settings.short_bond
    relative_lengths = np.maximum(bond_lengths, shortest) / settings.short_bond
    softness = relative_lengths**settings.stiffness_power
    return settings.decay_length * np.sqrt(settings.short_bond_stiffness / softness)


def _near_pairs(atoms: Atoms, radii: np.ndarray, range_beyond_bond: float) -> np.ndarray:
    """Return one row (i, j, and three cell translations) for each near pair of a structure."""
    pairs = find_pairs(atoms, 2 * radii.max() + range_beyond_bond)
    ends, vectors = pairs
    translations = vectors - atoms.positions[ends[:, 1]] + atoms.positions[ends[:, 0]]
    shifts = np.rint(translations @ np.linalg.pinv(atoms.cell.array)).astype(int)
    # A pair must have the same direction in every frame: that in which the first nonzero of
    # (j − i, shifts) is positive. The falling weights give the sum the sign of that entry.
    is_reversed = np.c_[ends[:, 1] - ends[:, 0], shifts] @ [1e9, 1e6, 1e3, 1] < 0
    rows = np.where(is_reversed[:, None], np.c_[ends[:, ::-1], -shifts], np.c_[ends, shifts])
    return rows[pairs.distances() < radii[ends].sum(axis=1) + range_beyond_bond]
