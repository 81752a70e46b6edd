"""Fragments that lie beyond each other's reach, so that the model sees no interaction."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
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
MOST_MEASURED = 16
"""Fragments of one structure whose gaps are measured."""
NO_CHARGE = 0.1
"""Data show that there is no interaction if they bound the product of the charges by this."""


class Apart:
    """One structure that has fallen into ``fragments``, each given by the indices of its atoms."""

    def __init__(self, atoms: Atoms, fragments: list[np.ndarray]) -> None:
        self._atoms, self._fragments = atoms, sorted(fragments, key=len)
        stated = charge_and_spin(atoms).get("total charge")
        self.charged = bool(stated) or may_be_ions([atoms.numbers[rows] for rows in fragments])
        """Whether they may be."""
        self.loose_atom = int(self._fragments[0][0])
        """An atom of the smallest."""

    def formulas(self) -> list[str]:
        return sorted(self._atoms.symbols[rows].get_chemical_formula() for rows in self._fragments)

    def key(self) -> tuple[object, ...]:
        """Return what structures share whose unknown interaction is the same."""
        return *self.formulas(), self.charged and round(COULOMB / self.gap(), 2)

    def gap(self) -> float:
        """Return the Å between the loneliest fragment and the nearest atom outside it."""
        atoms, gaps = self._atoms, []
        for rows in self._fragments[:-1][:MOST_MEASURED]:
            inside, outside = atoms.positions[rows], np.delete(atoms.positions, rows, axis=0)
            gaps.append(get_distances(inside, outside, atoms.cell, atoms.pbc)[1].min())
        return float(max(gaps))


@signal
def fragments(signals: Signals) -> np.ndarray:
    """(A,): for each atom, the first one of its fragment."""
    firsts = _firsts(signals, signals.neighborhood.ends)
    if len(signals.frames) == 1 and not np.count_nonzero(
        firsts
    ):  # the near pairs have joined all atoms
        return firsts
    pairs = signals.part.pairs
    return _firsts(signals, pairs.ends[pairs.distances() < surroundings_reach(signals.potential)])


@signal
def apart(signals: Signals) -> dict[int, Apart]:
    """The structures that have more than one fragment, by their index."""
    if len(signals.frames) == 1 and not np.count_nonzero(signals.fragments):
        return {}
    found, each = {}, np.split(signals.fragments, np.cumsum(signals.sizes)[:-1])
    for index, (atoms, firsts) in enumerate(zip(signals.frames, each, strict=True)):
        if (firsts != firsts[0]).any():
            order = np.argsort(firsts, kind="stable")
            found[index] = Apart(atoms, np.split(order, np.flatnonzero(np.diff(firsts[order])) + 1))
    return found


class Gaps(NamedTuple):
    """For S structures."""

    widths: np.ndarray
    """`Apart.gap`, or zero for a structure that is whole."""
    charged: np.ndarray

    @classmethod
    def of(cls, signals: Signals) -> Gaps:
        gaps = cls(np.zeros(len(signals.frames)), np.zeros(len(signals.frames), dtype=bool))
        for index, structure in signals.apart.items():
            gaps.widths[index], gaps.charged[index] = structure.gap(), structure.charged
        return gaps


@dataclass(frozen=True)
class Interactions(NamedArrays):
    """What calibration showed of far fragments. Each is (2,): for neutral ones, and for ions."""

    widest: np.ndarray
    """The widest gap in Å, or zero if there was none."""
    within: np.ndarray
    """The energy error in eV that nine in ten of those structures stay under."""
    beyond: np.ndarray
    """What a wider gap can add to it, in eV; infinite unless the data show no interaction."""

    @classmethod
    def of(cls, gaps: Gaps, residuals: np.ndarray) -> Self:
        """``residuals`` (S,) are the signed energy errors in eV."""
        known = cls.none()
        for kind in (0, 1):
            if (chosen := (gaps.widths > 0) & (gaps.charged == kind)).any():
                errors, potentials = residuals[chosen], COULOMB / gaps.widths[chosen]
                known.widest[kind] = gaps.widths[chosen].max()
                known.within[kind] = np.quantile(abs(errors), 0.9, method="higher")
                # The model is flat out there, so any Coulomb energy would show in its errors.
                if chosen.sum() > 2 and np.ptp(errors) < NO_CHARGE * np.ptp(potentials):
                    known.beyond[kind] = np.ptp(errors) / np.ptp(potentials) * potentials.min()
        return known

    @classmethod
    def none(cls) -> Self:
        return cls(np.zeros(2), np.zeros(2), np.full(2, np.inf))

    def bound(self, structure: Apart) -> float:
        """Return the eV by which the interaction may put the energy off."""
        kind = int(structure.charged)
        seen = self.widest[kind] and structure.gap() <= self.widest[kind]
        return float(self.within[kind] + (0.0 if seen else self.beyond[kind]))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        widest, within = (checked(arrays, name, (2,)) for name in ("widest", "within"))
        return cls(widest, within, checked(arrays, "beyond", (2,), finite=False))


def _firsts(signals: Signals, ends: np.ndarray) -> np.ndarray:
    count, places = len(signals.numbers), signals.part.places
    if isinstance(places, slice):
        return first_linked(ends, count)
    firsts = first_linked(places[ends], count)
    linked = np.flatnonzero(firsts != np.arange(count))
    return first_linked(np.concatenate(signals.shared(np.c_[linked, firsts[linked]])), count)
