"""One rank's atoms and pairs, in the form that the kernels take."""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import Pairs


class Domain:
    """The rank's ``count`` atoms, and then one stand-in for all ghosts of each element.

    LAMMPS lists each pair from both ends. The kernels serve both ends at once, so a pair of the
    rank's own atoms is kept once. A ghost's energy is another rank's, and only its element matters.
    """

    def __init__(self, data: Any, elements: np.ndarray) -> None:
        self.count = data.nlocal
        self.listed = data.npairs
        self.total = data.ntotal if self.count else 0
        kinds = np.asarray(data.elems)[: data.ntotal] if self.count else np.empty(0, np.int32)
        self.numbers = np.append(elements[kinds[: self.count]], elements)
        self._elements = elements
        self._kinds = kinds
        self.own = 1.0 * (np.arange(len(self.numbers)) < self.count)
        first = np.empty(0, np.int32)
        second = np.empty(0, np.int32)
        vectors = np.empty((0, 3))
        if self.listed:
            first, second, vectors = (
                np.asarray(own)[: self.listed] for own in (data.pair_i, data.pair_j, data.rij)
            )
        self.rows, ends, vectors, self.lone = _halved(first, second, vectors, kinds, self.count)
        """The row of LAMMPS's list that each pair has, and the atoms (count,) that are in none."""
        self.pairs = Pairs(ends, vectors)
        self._second = second

    @property
    def all_numbers(self) -> np.ndarray:
        """The atomic numbers of the rank's atoms, and then of LAMMPS's own ghosts."""
        return self._elements[self._kinds]

    def at_the_border(self, pairs: Pairs) -> np.ndarray:
        """Return the mask of the ghosts, and of the atoms that `with_ghosts` pairs with one."""
        border = np.zeros(self.total, dtype=bool)
        border[pairs.ends[pairs.ends[:, 1] >= self.count]] = True
        return border

    def as_listed(self, gradients: np.ndarray) -> np.ndarray:
        """Return ∂E/∂d (P, 3) for each row of LAMMPS's list."""
        return _spread(gradients, self.rows, self.listed)

    def with_ghosts(self) -> Pairs:
        """Return the same pairs, with LAMMPS's own ghosts in the place of the stand-ins."""
        return Pairs(np.c_[self.pairs.ends[:, 0], self._second[self.rows]], self.pairs.vectors)


@compiled
def _halved(
    first: np.ndarray, second: np.ndarray, vectors: np.ndarray, kinds: np.ndarray, count: int
) -> tuple[np.ndarray, ...]:
    rows = np.empty(len(first), np.int64)
    ends = np.empty((len(first), 2), np.int32)
    kept = np.empty((len(first), 3))
    used = 0
    lone = np.ones(count, np.bool_)
    for row in range(len(first)):
        i = first[row]
        j = second[row]
        rows[used] = row
        ends[used, 0] = i
        ends[used, 1] = j if j < count else count + kinds[j]
        for axis in range(3):
            kept[used, axis] = vectors[row, axis]
        used += j > i
        lone[i] = False
    return rows[:used], ends[:used], kept[:used], lone


@compiled
def _spread(gradients: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    out = np.zeros((count, 3))
    for pair, row in enumerate(rows):
        for axis in range(3):
            out[row, axis] = gradients[pair, axis]
    return out
