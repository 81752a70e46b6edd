"""An estimate of the errors outside the calibration data, from each atom's surroundings.

A network's last layer is blind to directions that its data never moved in: a wider cell, another
density or composition, a missing neighbour. So the surroundings are described apart from any model,
by the moments of order 0 to 2 of the neighbours, resolved by distance and by element. An atom's
Mahalanobis distance from the training atoms of its element is large in just those directions.

`Growth` turns these distances into errors, which are small for structures like the calibration set.
A default bar is the larger of this estimate and the conformal bar, so it keeps its promise there.
The constants were fitted on the seen cases of benchmarks/shift.py, and rounded.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.data import covalent_radii

from ase_uq.gmp.expansion import Moments, RadialTable
from ase_uq.potentials.base import REACH
from ase_uq.runtime.compiling import compiled, vectorised
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, closer_than

WAVES, CODES, ORDERS, SPACING = 8, 4, 3, 0.1
"""Radial functions, numbers that stand for an element, orders, and Å between knots."""
LARGER = 1.3
"""How many times more atoms make a larger cell."""
NEW_CONTACT = 10.0
"""The least strangeness of an atom in a closer contact than its two elements ever were."""
ROUGH, ROUGH_POWER = 0.1, 0.2
"""Away from its data, a model with errors under this many eV/Å loses some of its lead."""
HUGE = 5.0
"""eV/Å. An error is seldom larger than the forces themselves, so from here on it grows slowly."""

# Each term is (size in usual errors, the strangeness where it sets in, power or steepness).
FORCE_LOCAL, FORCE_SHARED, FORCE_ODD_ATOM = (1.5, 0.55, 1.6), (4.2, 1.8, 2.7), (2.2, 1.0, 4.0)
ENERGY_LOCAL, ENERGY_SHARED = (4.0, 0.7, 0.2), (2.5, 1.6, 0.4)
FORCE_RISK, ENERGY_RISK, VIRIAL_LOCAL, VIRIAL_SHARED = 1.9, 0.24, 0.55, 40.0
"""Those of an energy or a virial are in usual errors times Å, for each atom."""
NOTICED, UNNOTICED = 3.6, 0.13
"""The novelty over 1 at which half of a local energy term counts, and its least share."""
ALONE = 1.4
"""An atom that is over this many times as strange as its neighbourhood is mostly a thermal move."""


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


class Estimates(NamedTuple):
    """Errors that about nine in ten stay under, for S structures with A atoms."""

    energies: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A,) in eV/Å."""
    virials: np.ndarray
    """(S,) in eV: a stress times the volume."""
    strangeness: np.ndarray
    """(A,): 1 for the atom at the edge of nine tenths of the calibration set."""
    shares: np.ndarray
    """(A,) in eV: each atom's part of ``energies``."""
    virial_shares: np.ndarray
    """(A,) in eV: and of ``virials``."""


@dataclass(frozen=True)
class Growth:
    """Where the calibration set ends, and how large its errors are."""

    usual: np.ndarray
    """(119,): the force error in eV/Å that nine in ten atoms of each element stay under."""
    edges: np.ndarray
    """(119, 3): the same for the two distances of `Strangeness`, and for the latent distance."""
    limits: np.ndarray
    """(4,): the highest strangeness of an atom, and the highest three measures of a structure."""
    sizes: np.ndarray
    """The atom counts that occur."""
    size_risks: np.ndarray
    """(2,) from 0 to 1: how much it matters if a molecule, or a cell, has another size."""
    volumes: np.ndarray
    """(2,): the least and most Å³ an atom; NaN if no stress is defined."""

    def estimates(
        self, found: Strangeness, latent: np.ndarray, frames: Sequence[Atoms], pairs: Pairs
    ) -> Estimates:
        """Return the estimates for structures whose atoms have these ``latent`` distances (A,)."""
        risks, sizes, stop = np.zeros((len(frames), 2)), [len(atoms) for atoms in frames], 0
        for row, (size, atoms) in enumerate(zip(sizes, frames, strict=True)):
            stop += size
            if not any(atoms.pbc.tolist()):
                risks[row, 0] = self.size_risks[0] * (size not in self._sizes)
            elif size > LARGER * self.sizes[-1] and self.size_risks[1]:
                # A cell that is only repeated has no more different atoms than before.
                steps = np.diff(np.sort(np.log(found.atoms[stop - size : stop, 1])))
                risks[row, 1] = self.size_risks[1] * (np.sum(steps > 1e-7) > self.sizes[-1])
        numbers = np.concatenate([atoms.arrays["numbers"] for atoms in frames])
        own = self.usual, self.edges, self.limits
        return Estimates(*_estimates(*found, latent, risks, numbers, np.array(sizes), *pairs, *own))

    @cached_property
    def _sizes(self) -> frozenset[int]:
        return frozenset(self.sizes.tolist())

    def arrays(self) -> dict[str, np.ndarray]:
        return {own.name: getattr(self, own.name) for own in fields(self)}

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Growth:
        return cls(
            checked(arrays, "usual", (ELEMENTS,)),
            checked(arrays, "edges", (ELEMENTS, 3)),
            checked(arrays, "limits", (4,)),
            checked(arrays, "sizes", (None,), "i"),
            checked(arrays, "size_risks", (2,)),
            checked(arrays, "volumes", (2,), finite=False),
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


@compiled
def _estimates(
    found: np.ndarray,
    wholes: np.ndarray,
    latent: np.ndarray,
    risks: np.ndarray,
    numbers: np.ndarray,
    sizes: np.ndarray,
    ends: np.ndarray,
    vectors: np.ndarray,
    usual: np.ndarray,
    edges: np.ndarray,
    limits: np.ndarray,
) -> tuple[np.ndarray, ...]:
    shares, virial_shares = np.empty(len(numbers)), np.empty(len(numbers))
    own, forces = np.empty(len(numbers)), np.empty(len(numbers))
    for atom in range(len(own)):
        edge, contact = edges[numbers[atom]], NEW_CONTACT * found[atom, 2]
        own[atom] = max(found[atom, 0] / edge[0], found[atom, 1] / edge[1], contact)
    around = _of_neighborhoods(own, ends, vectors)
    energies, virials, stop = np.zeros(len(sizes)), np.zeros(len(sizes)), 0
    for index in range(len(sizes)):
        start, stop = stop, stop + sizes[index]
        drift, spread, fragments = wholes[index]
        novel, larger = max(risks[index, 0], 1.0 * (fragments > limits[3])), risks[index, 1]
        shared = max(_step(spread / limits[2], FORCE_SHARED), larger)
        odd = FORCE_ODD_ATOM[0] * _step(own[start:stop].max() / limits[0], FORCE_ODD_ATOM)
        least = max(FORCE_SHARED[0] * shared, odd, FORCE_RISK * novel)
        for atom in range(start, stop):
            unit, edge = usual[numbers[atom]], edges[numbers[atom]]
            unit += shared * max(ROUGH**ROUGH_POWER * unit ** (1 - ROUGH_POWER) - unit, 0.0)
            # A force comes from the energies of the atoms around, so their strangeness counts too.
            near = max(own[atom], around[atom])
            local = FORCE_LOCAL[0] * max(near - FORCE_LOCAL[1], 0.0) ** FORCE_LOCAL[2]
            forces[atom] = unit * (local + least)
            if forces[atom] > HUGE:
                forces[atom] = HUGE * (1 + np.log(forces[atom] / HUGE))
            # An odd atom whose latent is familiar is mostly a rare thermal move, and does no harm.
            noticed = max(latent[atom] / edge[2] - 1, 0.0) ** 3
            noticed = UNNOTICED + noticed / (noticed + NOTICED**3)
            noticed *= min(ALONE * around[atom] / own[atom], 1.0) ** 3
            energy = noticed * _grown(own[atom] - ENERGY_LOCAL[1] * limits[0], ENERGY_LOCAL)
            moved = max(drift - ENERGY_SHARED[1] * limits[1], 0.0) / edge[0]
            energy += _grown(moved, ENERGY_SHARED) + ENERGY_RISK * max(novel, larger)
            shares[atom] = unit * energy
            energies[index] += shares[atom]
            virial = VIRIAL_SHARED * moved / np.sqrt(1 + moved)
            virial_shares[atom] = unit * (virial + VIRIAL_LOCAL * (local * shared + larger))
            virials[index] += virial_shares[atom]
    return energies, forces, virials, own, shares, virial_shares


@compiled
def _of_neighborhoods(own: np.ndarray, ends: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Return the root mean square over each atom and its neighbours."""
    around, weights = own**2, np.ones(len(own))
    for pair in range(len(ends)):
        weight = (
            1 - (vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2) / REACH**2
        )
        if weight > 0:
            for side in range(2):
                around[ends[pair, side]] += weight * own[ends[pair, 1 - side]] ** 2
                weights[ends[pair, side]] += weight
    return np.sqrt(around / weights)


@compiled
def _step(value: float, term: tuple[float, float, float]) -> float:
    return np.tanh(term[2] * max(value - term[1], 0.0))


@compiled
def _grown(excess: float, term: tuple[float, float, float]) -> float:
    """Rise from zero as a square, and go over to the term's power."""
    if excess <= 0:
        return 0.0
    return term[0] * excess**2 / (excess + 0.3) * (1 + excess) ** (term[2] - 1)
