"""Who is near whom. The pairs are walked once, and all else reads the few that are near."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ase_uq.potentials.base import REACH
from ase_uq.runtime.compiling import compiled
from ase_uq.uncertainty.signals.base import Signals, signal


class Neighborhood(NamedTuple):
    """The P pairs of a `Part` that lie within `REACH`."""

    ends: np.ndarray
    """(P, 2)."""
    closeness: np.ndarray
    """(P,): 1 - (r / REACH)²."""


@signal
def neighborhood(signals: Signals) -> Neighborhood:
    return Neighborhood(*_near(*signals.part.pairs))


@signal
def fragments(signals: Signals) -> np.ndarray:
    """(A,): for each atom, the first one of its fragment. Fragments are over `REACH` apart."""
    count, ends = len(signals.numbers), signals.neighborhood.ends
    if isinstance(signals.part.places, slice):
        return first_linked(ends, count)
    firsts = first_linked(signals.part.places[ends], count)
    linked = np.flatnonzero(firsts != np.arange(count))
    links = signals.shared(np.c_[linked, firsts[linked]])
    return first_linked(np.concatenate(links), count)


def around(signals: Signals, values: np.ndarray, power: int = 2) -> np.ndarray:
    """Return the root mean square of values (A, K) over each atom and its neighbours.

    A force comes from the energies of the atoms around, so their values count too. A neighbour
    weighs its closeness to this ``power``.
    """
    return signals.joined(_around(*signals.neighborhood, values[signals.part.places], power))


@compiled
def _near(ends: np.ndarray, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    kept, closeness, count = np.empty_like(ends), np.empty(len(ends)), 0
    for pair in range(len(ends)):
        squared = vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2
        kept[count, 0], kept[count, 1] = ends[pair, 0], ends[pair, 1]
        closeness[count] = 1 - squared / REACH**2
        count += squared < REACH**2
    return kept[:count], closeness[:count]


@compiled
def _around(ends: np.ndarray, closeness: np.ndarray, values: np.ndarray, power: int) -> np.ndarray:
    squares = values**2
    sums, weights = squares.copy(), np.ones(len(values))
    for pair in range(len(ends)):
        weight = closeness[pair] ** power
        for side in range(2):
            atom, neighbor = ends[pair, side], ends[pair, 1 - side]
            weights[atom] += weight
            for column in range(values.shape[1]):
                sums[atom, column] += weight * squares[neighbor, column]
    return np.sqrt(sums / weights.reshape(-1, 1))


@compiled
def first_linked(ends: np.ndarray, count: int) -> np.ndarray:
    """Return for each of ``count`` atoms the first that the links (P, 2) join it to."""
    parents = np.arange(count)
    for pair in range(len(ends)):
        a, b = parents[ends[pair, 0]], parents[ends[pair, 1]]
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
