"""A signal for a neighbour that is missing from a coordination shell, as at a vacancy.

Broad data with strain and several elements can make such an atom look familiar in any smooth sum
over its neighbours. But its twelfth neighbour, say, then lies where only the thirteenth ever did.
So the distance to each k-th nearest neighbour is compared with that in the training set.

A signal is a quantity that hints at the error and needs no label. Neighbours count out to `REACH`
(4 Å), and a pair's ``closeness`` is 1 - r² / REACH².
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import REACH, Potential
from ase_uq.runtime.compiling import compiled
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.signals.neighborhood import of_all_atoms
from ase_uq.uncertainty.training_set import Reference

RANKS = 14
"""The number of nearest neighbours that count: enough for the first shells of fcc and bcc."""
LEAST_SPREAD = 0.03
"""Å, added in quadrature to each spread, so that none is zero. It was set by hand."""


@signal
def shell_change(signals: Signals) -> np.ndarray:
    """For each atom, the most standard deviations by which any k-th neighbour is too far away."""
    shells = signals.training.references["shells"]
    numbers = signals.part.numbers
    lengths = _sorted_distances(*signals.neighborhood, len(numbers))
    return signals.joined(_largest_change(lengths, numbers, shells.means, shells.spreads))


@dataclass(frozen=True)
class NeighborShells(Reference):
    """The distances from the training atoms of each element to their k-th nearest neighbours."""

    name = "shells"

    means: np.ndarray
    """The mean distances in Å, (119, `RANKS`) by atomic number and k."""
    spreads: np.ndarray
    """Their standard deviations in Å, in the same shape."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Measure the training structures. A new element gets the values of all atoms."""
        numbers, lengths = of_all_atoms(
            frames, lambda near, numbers: _sorted_distances(*near, len(numbers))
        )
        means = np.tile(lengths.mean(axis=0), (ELEMENTS, 1))
        spreads = np.tile(lengths.std(axis=0), (ELEMENTS, 1))
        for number in np.unique(numbers):
            means[number] = lengths[numbers == number].mean(axis=0)
            spreads[number] = lengths[numbers == number].std(axis=0)
        if not any(atoms.pbc.any() for atoms in frames):
            # Molecules have no shells, so no neighbour is too far.
            means[:] = REACH
        return cls(means, np.hypot(spreads, LEAST_SPREAD))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""
        return cls(*(checked(arrays, name, (ELEMENTS, RANKS)) for name in ("means", "spreads")))


@compiled
def _sorted_distances(ends: np.ndarray, closeness: np.ndarray, count: int) -> np.ndarray:
    """Return (count, RANKS): each atom's shortest distances in order, filled up with `REACH`."""
    lengths = np.full((count, RANKS), REACH)
    for pair in range(len(ends)):
        length = REACH * np.sqrt(1 - closeness[pair])
        for side in range(2):
            atom = ends[pair, side]
            carried = length
            for rank in range(RANKS):  # an insertion sort with no branch to mispredict
                held = lengths[atom, rank]
                lengths[atom, rank] = min(held, carried)
                carried = max(held, carried)
    return lengths


@compiled
def _largest_change(
    lengths: np.ndarray, numbers: np.ndarray, means: np.ndarray, spreads: np.ndarray
) -> np.ndarray:
    """Return each atom's largest (length - mean) / spread over its neighbours, or zero."""
    changes = np.zeros(len(numbers))
    for atom, number in enumerate(numbers):
        for rank in range(RANKS):
            change = (lengths[atom, rank] - means[number, rank]) / spreads[number, rank]
            changes[atom] = max(changes[atom], change)
    return changes
