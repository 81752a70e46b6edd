"""Fragments that lie beyond each other's reach, so that the model sees no interaction."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from ase import Atoms, units
from ase.geometry import get_distances

from ase_uq.storage.arrays import NamedArrays, checked
from ase_uq.structures.geometry import charge_and_spin
from ase_uq.structures.ions import may_be_ions
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.signals.neighborhood import first_linked
from ase_uq.uncertainty.training_set import surroundings_reach

COULOMB = units.Hartree * units.Bohr
"""eV Å, between two unit charges."""
DIPOLE = 0.5
"""e Å: that of a polar molecule."""
MOST_MEASURED = 8
"""Fragments of one structure whose gaps are measured."""
NO_CHARGE = 0.1
"""Data show that there is no interaction if they bound the product of the charges by this."""


class Apart:
    """One structure that has fallen into ``fragments``, each given by the indices of its atoms."""

    def __init__(self, atoms: Atoms, fragments: list[np.ndarray]) -> None:
        self._atoms = atoms
        self._fragments = sorted(fragments, key=len)
        stated = charge_and_spin(atoms).get("total charge")
        self.charged = bool(stated) or may_be_ions([atoms.numbers[rows] for rows in fragments])
        """Whether they may be."""
        self.loose_atom = int(self._fragments[0][0])
        """An atom of the smallest."""

    @cached_property
    def formulas(self) -> list[str]:
        return [self._atoms.symbols[rows].get_chemical_formula() for rows in self._fragments]

    @property
    def kind(self) -> int:
        """Data on one kind say nothing of another. All neutral fragments are of one kind."""
        return zlib.crc32(" ".join(sorted(set(self.formulas))).encode()) if self.charged else 0

    @property
    def gap(self) -> float:
        """The Å that must be bridged to join all fragments."""
        from scipy.sparse.csgraph import minimum_spanning_tree

        return float(minimum_spanning_tree(self._gaps).max())

    @property
    def dipolar_energy(self) -> float:
        """About the most eV by which neutral fragments attract or repel each other."""
        return float(2 * COULOMB * DIPOLE**2 * np.sum(self._gaps[self._gaps > 0] ** -3))

    def key(self) -> tuple[object, ...]:
        """Return what structures share whose unknown interaction is the same, or nearly so."""
        pairs = zip(*np.nonzero(self._gaps), strict=True) if self.charged else ()
        coulombs = [
            (*sorted((self.formulas[i], self.formulas[j])), round(COULOMB / self._gaps[i, j], 2))
            for i, j in pairs
        ]
        return *sorted(self.formulas), *sorted(coulombs)

    @cached_property
    def _gaps(self) -> np.ndarray:
        """(F, F), upper triangular: the Å between fragments. The largest ones count as one."""
        atoms = self._atoms
        parts = self._fragments[:MOST_MEASURED]
        parts[-1] = np.concatenate(self._fragments[len(parts) - 1 :])
        gaps = np.zeros((len(parts), len(parts)))
        for i, j in combinations(range(len(parts)), 2):
            ends = atoms.positions[parts[i]], atoms.positions[parts[j]]
            gaps[i, j] = get_distances(*ends, atoms.cell, atoms.pbc)[1].min()
        return gaps


class Formulas(Apart):
    """Fragments of which only the atomic numbers are known, so any gap may lie between them."""

    gap = np.inf

    def __init__(self, numbers: list[np.ndarray]) -> None:
        stops = np.cumsum([len(own) for own in numbers])
        super().__init__(Atoms(np.concatenate(numbers)), np.split(np.arange(stops[-1]), stops[:-1]))


@signal
def fragments(signals: Signals) -> np.ndarray:
    """(A,): for each atom, the first one of its fragment."""
    firsts = first_linked(signals.neighborhood.ends, len(signals.numbers))
    if len(signals.frames) == 1 and not np.count_nonzero(firsts):
        return firsts  # the near pairs have joined all atoms
    pairs = signals.part.pairs
    within = pairs.distances() < surroundings_reach(signals.potential)
    return first_linked(pairs.ends[within], len(signals.numbers))


@signal
def apart(signals: Signals) -> dict[int, Apart]:
    """The structures that have more than one fragment, by their index."""
    if len(signals.frames) == 1 and not np.count_nonzero(signals.fragments):
        return {}
    found = {}
    each = np.split(signals.fragments, np.cumsum(signals.sizes)[:-1])
    for index, (atoms, firsts) in enumerate(zip(signals.frames, each, strict=True)):
        if (firsts != firsts[0]).any():
            order = np.argsort(firsts, kind="stable")
            found[index] = Apart(atoms, np.split(order, np.flatnonzero(np.diff(firsts[order])) + 1))
    return found


class Gaps(NamedTuple):
    """For S structures."""

    widths: np.ndarray
    """`Apart.gap`, or zero for a structure that is whole."""
    kinds: np.ndarray

    @classmethod
    def of(cls, signals: Signals) -> Gaps:
        gaps = cls(np.zeros(len(signals.frames)), np.zeros(len(signals.frames), dtype=np.int64))
        for index, structure in signals.apart.items():
            gaps.widths[index] = structure.gap
            gaps.kinds[index] = structure.kind
        return gaps


@dataclass(frozen=True)
class Interactions(NamedArrays):
    """What calibration showed of far fragments, for each of K kinds."""

    kinds: np.ndarray
    """(K,): `Apart.kind`."""
    bounds: np.ndarray
    """(K, 3): the widest gap in Å; the energy error in eV that nine in ten of those structures stay
    under; and what a wider gap can add to it, which is infinite unless they show no interaction."""

    @classmethod
    def of(cls, gaps: Gaps, residuals: np.ndarray) -> Self:
        """``residuals`` (S,) are the signed energy errors in eV."""
        kinds = np.unique(gaps.kinds[gaps.widths > 0])
        bounds = np.full((len(kinds), 3), np.inf)
        for row, kind in zip(bounds, kinds, strict=True):
            chosen = (gaps.widths > 0) & (gaps.kinds == kind)
            errors = residuals[chosen]
            coulombs = COULOMB / gaps.widths[chosen]
            row[:2] = gaps.widths[chosen].max(), np.quantile(abs(errors), 0.9, method="higher")
            # The model is flat out there, so any Coulomb energy would show in its errors.
            if len(errors) > 2 and np.ptp(errors) < NO_CHARGE * np.ptp(coulombs):
                row[2] = np.ptp(errors) / np.ptp(coulombs) * coulombs.min()
        return cls(kinds, bounds)

    @classmethod
    def none(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty((0, 3)))

    def bound(self, structure: Apart) -> float:
        """Return the eV by which the interaction may put the energy off."""
        for widest, within, beyond in self.bounds[self.kinds == structure.kind]:
            return float(within if structure.gap <= widest else within + beyond)
        return np.inf

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        kinds = checked(arrays, "kinds", (None,), "i")
        return cls(kinds, checked(arrays, "bounds", (len(kinds), 3), finite=False))
