"""Compositions whose energy the labels do not determine.

Labels fix the energy of each element only in the combinations that their structures hold. Data on
Cu₁₆Ag₁₆ alone say nothing of Cu₁₇Ag₁₅, however familiar each of its atoms looks.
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
"""Atoms. It lets a coefficient be typed as 0.3333."""


@signal
def counts(signals: Signals) -> np.ndarray:
    """(S, 119): the atoms of each element."""
    return signals.summed(element_counts([atoms.numbers for atoms in signals.frames]))


@dataclass(frozen=True)
class Compositions(Reference):
    """Orthonormal rows (R, 119) that span the element counts of the labelled structures."""

    name = "compositions"

    bonded: np.ndarray
    """Without the isolated atoms."""
    known: np.ndarray
    """With them."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        labelled = [atoms for atoms in frames if loss_weights(atoms)[0]]
        bonded = element_counts([atoms.numbers for atoms in labelled if not is_free_atom(atoms)])
        lone = [atoms.numbers[0] for atoms in labelled if is_free_atom(atoms)]
        return cls.spanning(bonded, {*lone, *potential.lone_elements})

    @classmethod
    def spanning(cls, bonded: np.ndarray, lone: Iterable[int]) -> Self:
        """Take rows (n, 119) of element counts, and the atomic numbers of isolated atoms."""
        with_lone = np.vstack([bonded, np.eye(ELEMENTS)[sorted(lone)]])
        return cls(_basis(bonded), _basis(with_lone))

    def unlike_bonded(self, counts: np.ndarray) -> list[int]:
        """Return the rows of the counts (S, 119) that the bonded structures do not span."""
        return _outside(counts, self.bonded).nonzero()[0].tolist()

    def undetermined(self, counts: np.ndarray) -> np.ndarray:
        """Return the part of some element counts (..., 119) whose energy no label fixes."""
        left = counts - counts @ self.known.T @ self.known
        return np.where(abs(left).max(axis=-1, keepdims=True) > ROUNDING, left, 0.0)

    def only_by_lone_atoms(self, counts: np.ndarray) -> np.ndarray:
        """Return how many of the atoms (...,) have an energy that only isolated atoms fix."""
        known, bonded = (counts @ rows.T @ rows for rows in (self.known, self.bonded))
        return abs(known - bonded).sum(axis=-1)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(*(checked(arrays, name, (None, ELEMENTS)) for name in ("bonded", "known")))


@compiled
def _outside(counts: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Compiled, since it is asked at every step of a run."""
    outside = np.zeros(len(counts), np.bool_)
    for index in range(len(counts)):
        left = counts[index].copy()
        for row in range(len(basis)):
            along = 0.0
            for number in range(ELEMENTS):
                along += left[number] * basis[row, number]
            for number in range(ELEMENTS):
                left[number] -= along * basis[row, number]
        outside[index] = np.abs(left).max() > ROUNDING
    return outside


def _basis(rows: np.ndarray) -> np.ndarray:
    from scipy.linalg import orth

    rows = np.unique(rows, axis=0)
    return orth(rows.T, rcond=1e-9).T.copy() if len(rows) else rows
