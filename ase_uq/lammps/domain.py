"""One MPI rank's atoms and neighbour list, converted from LAMMPS's form to the potential's.

The pair style makes a `Domain` at every force call, and uses it to hand the gradients back. ML-IAP
is LAMMPS's interface to machine-learned potentials, and ghosts are its copies of the atoms around a
rank's local ones.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import Pairs


class Domain:
    """The rank's local atoms, followed by one stand-in atom for all ghosts of each element.

    LAMMPS lists each pair from both ends. The potential's kernels serve both ends at once, so a
    pair of two local atoms is kept once. A ghost's energy belongs to another rank, and only its
    element matters here. ``data`` is ML-IAP's ``MLIAPDataPy``, and ``elements`` has the atomic
    number of each of its element indices.
    """

    def __init__(self, data: Any, elements: np.ndarray) -> None:
        self.count = data.nlocal
        """The number of local atoms."""
        self.listed_pairs = data.npairs
        """The length of LAMMPS's full neighbour list."""
        self.total = data.ntotal if self.count else 0
        """The number of local atoms and ghosts."""
        element_indices = np.empty(0, np.int32)
        if self.count:
            element_indices = np.asarray(data.elems)[: data.ntotal]
        self.numbers = np.append(elements[element_indices[: self.count]], elements)
        """The atomic numbers of the local atoms, and then of the stand-ins."""
        self._elements = elements
        self._element_indices = element_indices
        self.energy_weights = 1.0 * (np.arange(len(self.numbers)) < self.count)
        """The weight of each of those in the rank's energy: 1 if it is local, and else 0."""
        first = np.empty(0, np.int32)
        second = np.empty(0, np.int32)
        vectors = np.empty((0, 3))
        if self.listed_pairs:
            first = np.asarray(data.pair_i)[: self.listed_pairs]
            second = np.asarray(data.pair_j)[: self.listed_pairs]
            vectors = np.asarray(data.rij)[: self.listed_pairs]
        rows, ends, vectors, unpaired = _half_list(
            first, second, vectors, element_indices, self.count
        )
        self.rows = rows
        """For each pair that is kept, its row in LAMMPS's list."""
        self.unpaired = unpaired
        """The mask (count,) of the local atoms that have no neighbour in the list."""
        self.pairs = Pairs(ends, vectors)
        self._second = second

    @property
    def all_numbers(self) -> np.ndarray:
        """The atomic numbers of the rank's atoms, and then of the real ghosts."""
        return self._elements[self._element_indices]

    def border_mask(self, pairs: Pairs) -> np.ndarray:
        """Return the mask of the ghosts, and of the atoms that `with_ghosts` pairs with one."""
        border = np.zeros(self.total, dtype=bool)
        border[pairs.ends[pairs.ends[:, 1] >= self.count]] = True
        return border

    def as_listed(self, gradients: np.ndarray) -> np.ndarray:
        """Spread the gradients ∂E/∂d (P, 3) of the kept pairs over the rows of LAMMPS's list."""
        return _scatter_rows(gradients, self.rows, self.listed_pairs)

    def with_ghosts(self) -> Pairs:
        """Return the same pairs, with the real ghosts in the place of the stand-ins."""
        return Pairs(np.c_[self.pairs.ends[:, 0], self._second[self.rows]], self.pairs.vectors)


@compiled
def _half_list(
    first: np.ndarray,
    second: np.ndarray,
    vectors: np.ndarray,
    element_indices: np.ndarray,
    count: int,
) -> tuple[np.ndarray, ...]:
    """Keep each pair once, and replace each ghost by the stand-in of its element.

    Return the rows (P,) that are kept, their atom indices (P, 2) and vectors (P, 3) in Å, and the
    mask (count,) of the atoms without neighbours.
    """
    rows = np.empty(len(first), np.int64)
    ends = np.empty((len(first), 2), np.int32)
    kept = np.empty((len(first), 3))
    used = 0
    unpaired = np.ones(count, np.bool_)
    for row in range(len(first)):
        i = first[row]
        j = second[row]
        rows[used] = row
        ends[used, 0] = i
        ends[used, 1] = j if j < count else count + element_indices[j]
        for axis in range(3):
            kept[used, axis] = vectors[row, axis]
        used += j > i  # otherwise the next pair overwrites this one; ghosts always have j > i
        unpaired[i] = False
    return rows[:used], ends[:used], kept[:used], unpaired


@compiled
def _scatter_rows(gradients: np.ndarray, rows: np.ndarray, count: int) -> np.ndarray:
    """Return an array (count, 3) with the gradients in these rows, and zeros elsewhere."""
    out = np.zeros((count, 3))
    for pair, row in enumerate(rows):
        for axis in range(3):
            out[row, axis] = gradients[pair, axis]
    return out
