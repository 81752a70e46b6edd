"""How unlike the training set an atom's surroundings are, whatever the model sees of them.

A network's last layer is blind to directions that its data never moved in: a wider cell, another
density or composition, a missing neighbour. So the surroundings are described apart from any model,
by the moments of order 0 to 2 of the neighbours, resolved by distance and by element. An atom's
Mahalanobis distance from the training atoms of its element is large in just those directions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.gmp.expansion import Moments, RadialTable
from ase_uq.potentials.base import REACH, Potential
from ase_uq.potentials.chunks import in_chunks
from ase_uq.potentials.repulsion import shortest_distances
from ase_uq.runtime.compiling import compiled, vectorised
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, all_pairs
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.signals.neighborhood import around
from ase_uq.uncertainty.training_set import Reference, surroundings_reach

WAVES, CODES, ORDERS, SPACING = 8, 4, 3, 0.1
"""Radial functions, numbers that stand for an element, orders, and Å between knots."""
RIDGE = 1e-8
MOST_ATOMS = 40_000


@signal
def surroundings_pass(signals: Signals) -> tuple[np.ndarray, np.ndarray]:
    """For the `Part`: each atom's distance, and the sums that `drift` is made of."""
    known = signals.training.references["surroundings"]
    (numbers, sizes, pairs) = signals.part
    values = known.described(numbers, pairs)
    return _distances(values, known.groups[numbers], sizes, known.centres, known.whitening)


@signal
def surroundings(signals: Signals) -> np.ndarray:
    """(A,): each atom's distance from the training atoms of its element, in standard deviations."""
    return signals.joined(signals.surroundings_pass[0])


@signal
def nearby_surroundings(signals: Signals) -> np.ndarray:
    """(A,): the same over each atom and its neighbours."""
    return around(signals, signals.surroundings)


@signal
def all_surroundings(signals: Signals) -> np.ndarray:
    """(S,): and over a whole structure."""
    return np.sqrt(signals.averages(signals.surroundings**2))


@signal
def drift(signals: Signals) -> np.ndarray:
    """(S,): the distance of the atoms' mean radial part. Noise cancels in it; a strain does not."""
    return _drift(signals.summed(signals.surroundings_pass[1]))


@dataclass(frozen=True)
class Surroundings(Reference):
    """How the training atoms' surroundings spread. There are G groups: the elements, and all."""

    name = "surroundings"

    reach: np.ndarray
    """() in Å."""
    codes: np.ndarray
    """(119, up to `CODES`): how a neighbour of each element counts."""
    groups: np.ndarray
    """(119,)."""
    centres: np.ndarray
    """(G, D)."""
    whitening: np.ndarray
    """(G, D, D), lower triangular but for its first rows, the radial part's principal axes."""
    shortest: np.ndarray
    """(119, 119): the shortest distances in Å; infinite beyond the reach."""
    neighbors: np.ndarray
    """(G, 2): the lowest and highest `neighbor_counts`."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        reach = surroundings_reach(potential)
        elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        groups = np.full(ELEMENTS, len(elements))
        groups[elements] = np.arange(len(elements))
        codes = _codes(elements)
        table = _radial_table(codes, reach)
        shortest = np.full((ELEMENTS, ELEMENTS), np.inf)
        every = 1 + sum(map(len, frames)) // MOST_ATOMS
        parts = list[tuple[np.ndarray, ...]]()
        for _, chunk in in_chunks(frames):
            numbers = np.concatenate([atoms.numbers for atoms in chunk])
            pairs = all_pairs(chunk, reach)
            shortest = np.minimum(shortest, shortest_distances(numbers, pairs))
            rare = np.bincount(numbers)[numbers] < 0.02 * len(numbers)
            kept = rare | (np.random.default_rng(len(parts)).random(len(numbers)) < 1 / every)
            values = _described(table, codes, numbers, pairs)[kept]
            parts.append((groups[numbers[kept]], values, neighbor_counts(numbers, pairs)[kept]))
        rows, values, counts = map(np.concatenate, zip(*parts, strict=True))
        members = [(rows == group) | (group not in rows) for group in range(len(elements) + 1)]
        with one_blas_thread:
            spreads = [_spread(values[chosen]) for chosen in members]
        centres, whitening = map(np.array, zip(*spreads, strict=True))
        ranges = np.array([[counts[chosen].min(), counts[chosen].max()] for chosen in members])
        return cls(np.array(reach), codes, groups, centres, whitening, shortest, ranges)

    def described(self, numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
        """Return (N, D): the moments of order 0, and the lengths of those of each higher order."""
        return _described(self._table, self.codes, numbers, pairs)

    def whitened(self, numbers: np.ndarray, pairs: Pairs, rows: np.ndarray) -> np.ndarray:
        """Return (rows, D): how some atoms differ from their element's, in standard deviations."""
        values = self.described(numbers, pairs)[rows]
        groups = self.groups[numbers[rows]]
        for group in np.unique(groups):
            chosen = groups == group
            values[chosen] = (values[chosen] - self.centres[group]) @ self.whitening[group].T
        return values

    @cached_property
    def _table(self) -> RadialTable:
        return _radial_table(self.codes, float(self.reach))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        codes = checked(arrays, "codes", (ELEMENTS, None))
        groups = checked(arrays, "groups", (ELEMENTS,), "i")
        count = int(groups.max()) + 1
        width = ORDERS * WAVES * codes.shape[1]
        if groups.min() < 0 or not REACH <= checked(arrays, "reach", ()) <= 20:
            raise ValueError("the surroundings are out of range")
        return cls(
            arrays["reach"],
            codes,
            groups,
            checked(arrays, "centres", (count, width)),
            checked(arrays, "whitening", (count, width, width)),
            checked(arrays, "shortest", (ELEMENTS, ELEMENTS), finite=False),
            checked(arrays, "neighbors", (count, 2)),
        )


def neighbor_counts(numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return each atom's coordination (N,), counted smoothly out to 1.3 bond lengths."""
    lengths = pairs.in_bonds(numbers)
    terms = np.clip((1.4 - lengths) / 0.2, 0, 1)
    return np.bincount(pairs.ends.ravel(), np.repeat(terms, 2), len(numbers))


def _spread(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width = values.shape
    centre = values.mean(axis=0)
    covariance = (values - centre).T @ (values - centre) / count
    # With few atoms for their width, some directions look empty only by chance.
    share = RIDGE + min(0.01 * (width / count) ** 4, 0.1)
    ridge = share * np.trace(covariance) / width + 1e-12
    covariance = covariance + ridge * np.eye(width)
    radial = width // ORDERS
    whitening = np.tril(np.linalg.inv(np.linalg.cholesky(covariance)))
    variances, axes = np.linalg.eigh(covariance[:radial, :radial])
    whitening[:radial, :radial] = (axes / np.sqrt(variances)).T
    return centre, whitening


def _codes(elements: np.ndarray) -> np.ndarray:
    width = min(len(elements), CODES)
    drawn = np.linalg.qr(np.random.default_rng(0).normal(size=(len(elements), width)))[0]
    codes = np.full((ELEMENTS, width), 1.5)
    codes[elements] = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
    return codes


def _radial_table(codes: np.ndarray, reach: float) -> RadialTable:
    # It ends in a piece that is zero, which then serves all pairs beyond the reach.
    return RadialTable(partial(_radial, codes, reach), reach + 3 * SPACING, SPACING)


def _radial(codes: np.ndarray, reach: float, number: int, distances: np.ndarray) -> np.ndarray:
    x = np.minimum(distances / reach, 1)[:, None]
    waves = np.cos(np.pi * (x + 0.8 * x * (1 - x)) * np.arange(WAVES)) * (1 - x**2) ** 2
    values = (codes[number][:, None] * waves[:, None]).reshape(len(distances), 1, -1)
    return values * (distances[:, None, None] ** 2 + 0.25) ** (-np.c_[:ORDERS] / 2)


def _described(
    table: RadialTable, codes: np.ndarray, numbers: np.ndarray, pairs: Pairs
) -> np.ndarray:
    moments = Moments(pairs, *table.lookup(numbers), table.spacing)
    return _lengths(moments.values, codes.shape[1] * WAVES)


@vectorised
def _lengths(moments: np.ndarray, width: int) -> np.ndarray:
    out = np.full((len(moments), ORDERS * width), 1e-4)
    for atom in range(len(out)):
        for order in range(1, ORDERS):
            for row in range(order * order, (order + 1) * (order + 1)):
                for k in range(width):
                    out[atom, order * width + k] += moments[atom, row, k] ** 2
        for k in range(ORDERS * width):
            out[atom, k] = moments[atom, 0, k] if k < width else np.sqrt(out[atom, k])
    return out


@vectorised
def _distances(
    values: np.ndarray,
    groups: np.ndarray,
    sizes: np.ndarray,
    centres: np.ndarray,
    whitening: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    width = values.shape[1]
    radial = values.shape[1] // ORDERS
    stop = 0
    distances = np.zeros(len(values))
    totals = np.zeros((len(sizes), len(centres), radial + 1))
    offset = np.empty(width)
    along = np.empty(width)
    for index in range(len(sizes)):
        stop += sizes[index]
        for atom in range(stop - sizes[index], stop):
            group = groups[atom]
            squared = 1.0
            weight = 0.0
            for k in range(width):
                offset[k] = values[atom, k] - centres[group, k]
            for axis in range(width):
                total = 0.0
                row = whitening[group, axis]
                for k in range(max(radial, (axis // 8 + 1) * 8)):
                    total += row[k] * offset[k]
                along[axis] = total
                squared += total * total
                if axis == radial - 1:
                    weight = 1 / (radial + squared)  # so that a few odd atoms are no drift
            distances[atom] = np.sqrt(squared)
            totals[index, group, radial] += weight
            for axis in range(radial):
                totals[index, group, axis] += weight * along[axis]
    return distances, totals


@compiled
def _drift(totals: np.ndarray) -> np.ndarray:
    """``totals`` (S, G, radial + 1) holds weighted sums along each axis, and then the weights."""
    squares = np.zeros(len(totals))
    radial = totals.shape[2] - 1
    for index in range(len(totals)):
        weights = totals[index, :, radial]
        for group in np.flatnonzero(weights):
            for axis in range(radial):
                squares[index] += totals[index, group, axis] ** 2 / weights[group]
        squares[index] /= weights.sum()
    return np.sqrt(squares)
