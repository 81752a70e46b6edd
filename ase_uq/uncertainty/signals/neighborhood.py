"""Who is near whom. The pairs are walked once, and all else reads the few that are near."""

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
    """(P, 2)."""
    closeness: np.ndarray
    """(P,): 1 - (r / REACH)²."""


@signal
def neighborhood(signals: Signals) -> Neighborhood:
    return Neighborhood(*near_pairs(*signals.part.pairs))


@signal
def neighbor_weight(signals: Signals) -> np.ndarray:
    """(A,): the neighbours, each counted by the square of its closeness. It grows with pressure."""
    ends, closeness = signals.neighborhood
    weights = np.bincount(ends.ravel(), np.repeat(closeness**2, 2), len(signals.part.numbers))
    return signals.joined(weights.astype(float))


def of_all_atoms(
    frames: Sequence[Atoms], measure: Callable[[Neighborhood, np.ndarray], np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the atomic numbers (A,), and ``measure(neighborhood, numbers)`` (A, ...)."""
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
    return signals.joined(_around(*signals.neighborhood, signals.with_neighbors(squares)))


@compiled
def near_pairs(ends: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the fields of a `Neighborhood`."""
    kept = np.empty_like(ends)
    closeness = np.empty(len(ends))
    count = 0
    for pair in range(len(ends)):
        squared = vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2
        kept[count, 0] = ends[pair, 0]
        kept[count, 1] = ends[pair, 1]
        closeness[count] = 1 - squared / REACH**2
        count += squared < REACH**2
    return kept[:count], closeness[:count]


@compiled
def _around(ends: np.ndarray, closeness: np.ndarray, squares: np.ndarray) -> np.ndarray:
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
def first_linked(ends: np.ndarray, count: int) -> np.ndarray:
    """Return for each of ``count`` atoms the first that the links (P, 2) join it to."""
    parents = np.arange(count)
    for pair in range(len(ends)):
        a = parents[ends[pair, 0]]
        b = parents[ends[pair, 1]]
        if a != b:
            while parents[a] != a:
                a = parents[a]
            while parents[b] != b:
                b = parents[b]
            root = min(a, b)
            parents[a] = parents[b] = parents[ends[pair, 0]] = parents[ends[pair, 1]] = root
    for atom in range(count):
        parents[atom] = parents[parents[atom]]
    return parents
