"""Finding compositions whose energy the training labels do not determine.

Labels fix the energy of each element only in the combinations that their structures hold. Data on
Cu₁₆Ag₁₆ alone say nothing of Cu₁₇Ag₁₅, however familiar each of its atoms looks. So a composition
is known only if its element counts lie in the linear span of those of the training set. In shapes,
S counts the structures, and 119 is a table by atomic number.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.data.composition import element_counts
from ase_uq.data.labels import loss_weights
from ase_uq.potentials.base import Potential
from ase_uq.runtime.compiling import compiled
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.electronic_state import is_free_atom
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.training_set import Reference

ROUNDING = 1e-3
"""A count of atoms below this is zero. It lets a reaction's coefficient be typed as 0.3333."""
RANK_TOLERANCE = 1e-9
"""Singular values below this share of the largest are rounding, and span nothing."""


@signal
def counts(signals: Signals) -> np.ndarray:
    """The number of atoms of each element in each structure, (S, 119)."""
    return signals.summed(element_counts([atoms.numbers for atoms in signals.frames]))


@dataclass(frozen=True)
class Compositions(Reference):
    """Orthonormal rows (R, 119) that span the element counts of the labelled structures."""

    name = "compositions"

    bonded: np.ndarray
    """The basis of the structures other than isolated atoms."""
    known: np.ndarray
    """The basis of all structures, with the isolated atoms."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Span the training structures whose energy has a weight in the loss."""
        # The first of the loss weights is that of the energy.
        labelled = [atoms for atoms in frames if loss_weights(atoms)[0]]
        bonded = element_counts([atoms.numbers for atoms in labelled if not is_free_atom(atoms)])
        lone = [atoms.numbers[0] for atoms in labelled if is_free_atom(atoms)]
        # The potential may also have been given the energies of some isolated atoms directly.
        return cls.spanning(bonded, {*lone, *potential.lone_elements})

    @classmethod
    def spanning(cls, bonded: np.ndarray, lone: Iterable[int]) -> Self:
        """Span rows (n, 119) of element counts, and isolated atoms of the ``lone`` elements."""
        with_lone = np.vstack([bonded, np.eye(ELEMENTS)[sorted(lone)]])
        return cls(_orthonormal_basis(bonded), _orthonormal_basis(with_lone))

    def unlike_bonded(self, counts: np.ndarray) -> list[int]:
        """Return the rows of the counts (S, 119) that the bonded structures do not span."""
        return _outside_span(counts, self.bonded).nonzero()[0].tolist()

    def undetermined(self, counts: np.ndarray) -> np.ndarray:
        """Return the part of some element counts (..., 119) whose energy no label fixes."""
        remainder = counts - counts @ self.known.T @ self.known
        return np.where(abs(remainder).max(axis=-1, keepdims=True) > ROUNDING, remainder, 0.0)

    def only_by_lone_atoms(self, counts: np.ndarray) -> np.ndarray:
        """Return how many of the atoms (...,) have an energy that only isolated atoms fix."""
        known = counts @ self.known.T @ self.known
        bonded = counts @ self.bonded.T @ self.bonded
        return abs(known - bonded).sum(axis=-1)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""
        return cls(*(checked(arrays, name, (None, ELEMENTS)) for name in ("bonded", "known")))


@compiled
def _outside_span(counts: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the mask (S,) of the counts that the basis does not span.

    It is compiled because it runs at every step of MD.
    """
    outside = np.zeros(len(counts), np.bool_)
    for index in range(len(counts)):
        remainder = counts[index].copy()
        for row in range(len(basis)):
            along = 0.0
            for number in range(ELEMENTS):
                along += remainder[number] * basis[row, number]
            for number in range(ELEMENTS):
                remainder[number] -= along * basis[row, number]
        outside[index] = np.abs(remainder).max() > ROUNDING
    return outside


def _orthonormal_basis(rows: np.ndarray) -> np.ndarray:
    from scipy.linalg import orth

    rows = np.unique(rows, axis=0)
    return orth(rows.T, rcond=RANK_TOLERANCE).T.copy() if len(rows) else rows
