"""How unlike the training set each atom's surroundings are, whatever the model sees.

A network's last layer is blind to directions that its data never moved in: a wider cell, another
density or composition, a missing neighbour. So the surroundings are described apart from any model,
by the moments of order 0 to 2 of the neighbours, resolved by distance and by element. An atom's
Mahalanobis distance from the training atoms of its element is large in just those directions.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from ase.data import covalent_radii

from ase_uq.gmp.expansion import Moments, RadialTable
from ase_uq.potentials.base import REACH
from ase_uq.runtime.compiling import compiled, vectorised
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, closer_than

WAVES, CODES, ORDERS, SPACING = 8, 4, 3, 0.1
"""Radial functions, numbers that stand for an element, orders, and Å between knots."""


class Strangeness(NamedTuple):
    """How unlike the training set S structures with A atoms are, in standard deviations."""

    atoms: np.ndarray
    """(A, 3): in the radial part, in all of it, and 1 if the atom is in a new contact."""
    structures: np.ndarray
    """(S, 3): of the radial part's mean over the atoms, in which noise cancels and a shift does
    not; of its root mean square along the principal axis where that is largest; and the number of
    fragments that are over 4 Å apart."""


@dataclass(frozen=True)
class Surroundings:
    """How the training atoms' surroundings spread. There are G groups: the elements, and all."""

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

    def strangeness(self, numbers: np.ndarray, sizes: np.ndarray, pairs: Pairs) -> Strangeness:
        """Measure structures with these atom counts. ``pairs`` holds at least those in reach."""
        atoms, sums = self.measured(numbers, sizes, pairs)
        structures = of_structures(sums, sizes)
        roots = fragment_roots(*pairs, len(numbers)) == np.arange(len(numbers))
        structures[:, 2] = np.add.reduceat(roots, sizes.cumsum() - sizes, dtype=float)
        return Strangeness(atoms, structures)

    def measured(
        self, numbers: np.ndarray, sizes: np.ndarray, pairs: Pairs
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `Strangeness.atoms`, and sums over each structure's atoms for `of_structures`.

        Atoms beyond the ``sizes`` are only neighbours.
        """
        values = described(self._table, self.codes.shape[1], numbers, pairs)
        found = _distances(values, self.groups[numbers], sizes, self.centres, self.whitening)
        if len(close := closer_than(*pairs, numbers, self.contacts)):
            found[0][pairs.ends[close].ravel(), 2] = 1
        return found

    def whitened(self, numbers: np.ndarray, pairs: Pairs, rows: np.ndarray) -> np.ndarray:
        """Return (rows, D): how some atoms differ from their element's, in standard deviations."""
        values = described(self._table, self.codes.shape[1], numbers, pairs)[rows]
        groups = self.groups[numbers[rows]]
        for group in np.unique(groups):
            own = groups == group
            values[own] = (values[own] - self.centres[group]) @ self.whitening[group].T
        return values

    @cached_property
    def contacts(self) -> np.ndarray:
        """(119, 119): the distance in Å under which two atoms are in a new contact."""
        return np.minimum(0.8 * self.shortest, 1.25 * (covalent_radii[:, None] + covalent_radii))

    @cached_property
    def _table(self) -> RadialTable:
        return radial_table(self.codes, float(self.reach))

    def arrays(self) -> dict[str, np.ndarray]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Surroundings:
        codes = checked(arrays, "codes", (ELEMENTS, None))
        groups = checked(arrays, "groups", (ELEMENTS,), "i")
        count, width = int(groups.max()) + 1, ORDERS * WAVES * codes.shape[1]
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


def radial_table(codes: np.ndarray, reach: float) -> RadialTable:
    # It ends in a piece that is zero, which then serves all pairs beyond the reach.
    return RadialTable(partial(_radial, codes, reach), reach + 3 * SPACING, SPACING)


def _radial(codes: np.ndarray, reach: float, number: int, distances: np.ndarray) -> np.ndarray:
    x = np.minimum(distances / reach, 1)[:, None]
    waves = np.cos(np.pi * (x + 0.8 * x * (1 - x)) * np.arange(WAVES)) * (1 - x**2) ** 2
    values = (codes[number][:, None] * waves[:, None]).reshape(len(distances), 1, -1)
    return values * (distances[:, None, None] ** 2 + 0.25) ** (-np.c_[:ORDERS] / 2)


def described(table: RadialTable, codes: int, numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return (N, D): the moments of order 0, and the lengths of those of each higher order."""
    return _lengths(Moments(pairs, *table.lookup(numbers), table.spacing).values, codes * WAVES)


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
    width, radial, stop = values.shape[1], values.shape[1] // ORDERS, 0
    atoms, totals = np.zeros((len(values), 3)), np.zeros((len(sizes), len(centres), 3, radial))
    offset, along = np.empty(width), np.empty(width)
    for index in range(len(sizes)):
        sums = totals[index]
        stop += sizes[index]
        for atom in range(stop - sizes[index], stop):
            group, squared = groups[atom], 1.0
            for k in range(width):
                offset[k] = values[atom, k] - centres[group, k]
            for axis in range(width):
                total, row = 0.0, whitening[group, axis]
                for k in range(max(radial, (axis // 8 + 1) * 8)):
                    total += row[k] * offset[k]
                along[axis] = total
                squared += total * total
                if axis == radial - 1:
                    atoms[atom, 0] = np.sqrt(squared)
            atoms[atom, 1] = np.sqrt(squared)
            weight = 1 / (radial + atoms[atom, 0] ** 2)  # so that a few odd atoms are no shift
            sums[group, 2, 0] += weight
            for axis in range(radial):
                sums[group, 0, axis] += weight * along[axis]
                sums[group, 1, axis] += along[axis] ** 2
    return atoms, totals


@compiled
def of_structures(totals: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Return `Strangeness.structures`, but for the fragments."""
    structures = np.zeros((len(sizes), 3))
    for index, sums in enumerate(totals):
        weights = sums[:, 2, 0]
        for group in range(len(sums)):
            if weights[group]:
                structures[index, 0] += np.sum(sums[group, 0] ** 2) / weights[group] / weights.sum()
                structures[index, 1] += sums[group, 1].max() / sizes[index]
    return np.sqrt(structures)


@compiled
def fragment_roots(ends: np.ndarray, vectors: np.ndarray, count: int) -> np.ndarray:
    """Return for each atom an earlier one of its fragment, or itself if it is the first."""
    parents = np.arange(count)
    for pair in range(len(ends)):
        a, b = parents[ends[pair, 0]], parents[ends[pair, 1]]
        if (
            a != b
            and vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2 < REACH**2
        ):
            while parents[a] != a:
                a = parents[a]
            while parents[b] != b:
                b = parents[b]
            root = min(a, b)
            parents[a] = parents[b] = parents[ends[pair, 0]] = parents[ends[pair, 1]] = root
    return parents
