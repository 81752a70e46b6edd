"""The near neighbours of each atom, and averages of a signal over them.

The potential's pairs are filtered once to those within `REACH` (4 Å), and the other signals read
only these. In shapes, A counts all atoms and P the pairs.

A signal is a quantity that hints at the error and needs no label. ``signals.part`` holds the atoms
that this process measures: all of them, or in LAMMPS those of one MPI rank with their neighbours.
``joined`` turns values for the part into values (A,), and ``with_neighbors`` does the reverse.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import REACH
from ase_uq.potentials.chunks import in_chunks
from ase_uq.runtime.compiling import compiled
from ase_uq.structures.neighbors import all_pairs
from ase_uq.uncertainty.signals.base import Signals, signal


class Neighborhood(NamedTuple):
    """The P pairs of a `Part` that lie within `REACH`."""

    ends: np.ndarray
    """The indices (P, 2) of the two atoms of each pair."""
    closeness: np.ndarray
    """1 - (r / REACH)² for each pair (P,) at the distance r."""


@signal
def neighborhood(signals: Signals) -> Neighborhood:
    """The pairs within `REACH` among the atoms that this process measures."""
    return Neighborhood(*near_pairs(*signals.part.pairs))


@signal
def neighbor_weight(signals: Signals) -> np.ndarray:
    """The number of neighbours (A,), each weighted by its squared closeness.

    It grows with pressure.
    """
    ends, closeness = signals.neighborhood
    weights = np.bincount(ends.ravel(), np.repeat(closeness**2, 2), len(signals.part.numbers))
    return signals.joined(weights.astype(float))


def of_all_atoms(
    frames: Sequence[Atoms], measure: Callable[[Neighborhood, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Measure something on every atom of the frames, a chunk of frames at a time.

    Return the atomic numbers (A,), and the values (A, ...) of ``measure(neighborhood, numbers)``.
    """
    all_numbers = []
    values = []
    for _, chunk in in_chunks(frames):
        numbers = np.concatenate([atoms.numbers for atoms in chunk])
        all_numbers.append(numbers)
        values.append(measure(Neighborhood(*near_pairs(*all_pairs(chunk, REACH))), numbers))
    return np.concatenate(all_numbers), np.concatenate(values)


def around(signals: Signals, values: np.ndarray) -> np.ndarray:
    """Return the root mean square (A,) of values (A,) or vectors (A, 3) around each atom.

    A force comes from the energies of the atoms around, so their values count too. An atom weighs
    1, and a neighbour the square of its closeness.
    """
    squares = values**2 if values.ndim == 1 else np.einsum("ax,ax->a", values, values)
    return signals.joined(
        _root_mean_squares(*signals.neighborhood, signals.with_neighbors(squares))
    )


@compiled
def near_pairs(ends: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of a `Neighborhood`, given pairs (P, 2) and their vectors (P, 3) in Å."""
    kept = np.empty_like(ends)
    closeness = np.empty(len(ends))
    count = 0
    for pair in range(len(ends)):
        squared = vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2
        kept[count, 0] = ends[pair, 0]
        kept[count, 1] = ends[pair, 1]
        closeness[count] = 1 - squared / REACH**2
        count += squared < REACH**2  # a far pair is overwritten by the next one
    return kept[:count], closeness[:count]


@compiled
def _root_mean_squares(ends: np.ndarray, closeness: np.ndarray, squares: np.ndarray) -> np.ndarray:
    """Return the root of the weighted mean of ``squares`` over each atom and its neighbours."""
    sums = squares.astype(np.float64)
    weights = np.ones(len(squares))
    for pair in range(len(ends)):
        first = ends[pair, 0]
        second = ends[pair, 1]
        weight = closeness[pair] ** 2
        sums[first] += weight * squares[second]
        sums[second] += weight * squares[first]
        weights[first] += weight
        weights[second] += weight
    return np.sqrt(sums / weights)


@compiled
def label_fragments(ends: np.ndarray, count: int) -> np.ndarray:
    """Label the connected fragments of ``count`` atoms that the pairs (P, 2) link.

    Each atom gets the lowest index in its fragment. This is the union-find algorithm.
    """
    parents = np.arange(count)
    for pair in range(len(ends)):
        first = parents[ends[pair, 0]]
        second = parents[ends[pair, 1]]
        if first != second:
            while parents[first] != first:
                first = parents[first]
            while parents[second] != second:
                second = parents[second]
            root = min(first, second)
            parents[first] = root
            parents[second] = root
            parents[ends[pair, 0]] = root
            parents[ends[pair, 1]] = root
    for atom in range(count):
        parents[atom] = parents[parents[atom]]
    return parents
