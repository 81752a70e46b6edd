"""Finding structures that have fallen into fragments, and bounding the fragments' interaction.

A local potential sees no interaction between fragments beyond its cutoff, although ions and polar
molecules have one. The energy bar of such a structure is infinite unless calibration structures
with similar fragments bound the error. A model with a long range accounts for the ions that it was
trained on, so for those the calibration structures of all such ions count together.
In shapes, S counts the structures and A all their atoms.
"""

from __future__ import annotations

import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from ase import Atoms
from ase.geometry import get_distances

from ase_uq.potentials.base import Potential
from ase_uq.potentials.chunks import atom_rows, in_chunks
from ase_uq.potentials.coulomb import COULOMB
from ase_uq.storage.arrays import NamedArrays, checked
from ase_uq.structures.geometry import charge_and_spin
from ase_uq.structures.ions import may_be_ions
from ase_uq.structures.neighbors import all_pairs
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.signals.neighborhood import label_fragments
from ase_uq.uncertainty.training_set import Reference, surroundings_reach


@dataclass(frozen=True)
class FragmentChoices:
    """How the interaction of separated fragments is estimated. All were set by hand."""

    dipole: float = 0.5
    """e Å. The dipole moment that a neutral fragment is taken to have, that of a polar molecule."""
    most_measured: int = 8
    """Gaps are measured among at most this many fragments of one structure."""
    coulomb_decimals: int = 2
    """Coulomb energies in eV that agree to this many decimals cancel in a difference."""
    error_quantile: float = 0.9
    """The quantile of the calibration errors that bounds the interaction within their gaps."""
    no_charge: float = 0.1
    """e². Fragments do not interact if the data bound the product of their charges by this."""
    trend_margin: float = 2.0
    """The factor on the error that a model's own charges add at wider gaps. That error is carried
    on from a trend, and its true size is as often above the trend as below."""
    fewest_structures: int = 3
    """Fewest calibration structures that can show that."""


CHOICES = FragmentChoices()


class Apart:
    """One structure that has fallen into ``fragments``, each given by the indices of its atoms."""

    def __init__(self, atoms: Atoms, fragments: list[np.ndarray]) -> None:
        self._atoms = atoms
        self._fragments = sorted(fragments, key=len)
        stated_charge = charge_and_spin(atoms).get("total charge")
        self.charged = bool(stated_charge) or may_be_ions(
            [atoms.numbers[rows] for rows in fragments]
        )
        """Whether the fragments may be charged."""
        self.loose_atom = int(self._fragments[0][0])
        """The index of an atom in the smallest fragment."""

    @cached_property
    def formulas(self) -> list[str]:
        """The chemical formula of each fragment, the smallest first."""
        return [self._atoms.symbols[rows].get_chemical_formula() for rows in self._fragments]

    @property
    def kind(self) -> int:
        """A number for the set of charged fragments, or 0 if all are neutral.

        Calibration data on one kind say nothing of another.
        """
        return zlib.crc32(" ".join(sorted(set(self.formulas))).encode()) if self.charged else 0

    @property
    def gap(self) -> float:
        """The widest gap in Å that must be bridged to join all fragments."""
        from scipy.sparse.csgraph import minimum_spanning_tree

        return float(minimum_spanning_tree(self._gaps).max())

    @property
    def dipolar_energy(self) -> float:
        """A rough upper limit in eV on the dipole-dipole energy of neutral fragments."""
        return float(2 * COULOMB * CHOICES.dipole**2 * np.sum(self._gaps[self._gaps > 0] ** -3))

    def key(self) -> tuple[object, ...]:
        """Return a key that structures share if their unknown interaction is nearly the same."""
        coulombs = []
        if self.charged:
            for i, j in zip(*np.nonzero(self._gaps), strict=True):
                energy = round(COULOMB / self._gaps[i, j], CHOICES.coulomb_decimals)
                coulombs.append((*sorted((self.formulas[i], self.formulas[j])), energy))
        return *sorted(self.formulas), *sorted(coulombs)

    @cached_property
    def _gaps(self) -> np.ndarray:
        """The shortest distances in Å between fragments, as an upper triangular matrix.

        If there are too many fragments, the largest ones count as one.
        """
        atoms = self._atoms
        parts = self._fragments[: CHOICES.most_measured]
        parts[-1] = np.concatenate(self._fragments[len(parts) - 1 :])
        gaps = np.zeros((len(parts), len(parts)))
        for i, j in combinations(range(len(parts)), 2):
            first = atoms.positions[parts[i]]
            second = atoms.positions[parts[j]]
            _, distances = get_distances(first, second, atoms.cell, atoms.pbc)
            gaps[i, j] = distances.min()
        return gaps


class Formulas(Apart):
    """Fragments of which only the atomic numbers are known, so any gap may lie between them."""

    gap = np.inf

    def __init__(self, numbers: list[np.ndarray]) -> None:
        stops = np.cumsum([len(fragment) for fragment in numbers])
        super().__init__(Atoms(np.concatenate(numbers)), np.split(np.arange(stops[-1]), stops[:-1]))


@signal
def fragments(signals: Signals) -> np.ndarray:
    """The fragment (A,) of each atom, labelled by the index of its first atom."""
    # The pairs within 4 Å are tried first, and then all pairs in an atom's surroundings.
    labels = label_fragments(signals.neighborhood.ends, len(signals.numbers))
    if len(signals.frames) == 1 and not np.count_nonzero(labels):
        return labels  # the near pairs have joined all atoms
    pairs = signals.part.pairs
    within = pairs.distances() < surroundings_reach(signals.potential)
    return label_fragments(pairs.ends[within], len(signals.numbers))


@signal
def apart(signals: Signals) -> dict[int, Apart]:
    """The structures that have more than one fragment, by their index."""
    if len(signals.frames) == 1 and not np.count_nonzero(signals.fragments):
        return {}
    return _apart_among(signals.frames, signals.fragments)


def _apart_among(frames: Sequence[Atoms], fragments: np.ndarray) -> dict[int, Apart]:
    """Return the structures whose atoms have several labels among the ``fragments`` (A,)."""
    found = {}
    for index, (atoms, rows) in enumerate(zip(frames, atom_rows(frames), strict=True)):
        labels = fragments[rows]
        if (labels != labels[0]).any():
            order = np.argsort(labels, kind="stable")
            found[index] = Apart(atoms, np.split(order, np.flatnonzero(np.diff(labels[order])) + 1))
    return found


class Gaps(NamedTuple):
    """How far apart the fragments of each of S structures are."""

    widths: np.ndarray
    """`Apart.gap` (S,) in Å, or zero for a structure in one piece."""
    kinds: np.ndarray
    """`Apart.kind` (S,), or zero for a structure in one piece."""

    @classmethod
    def of(cls, signals: Signals) -> Gaps:
        """Measure the gaps of a batch of structures."""
        gaps = cls(np.zeros(len(signals.frames)), np.zeros(len(signals.frames), dtype=np.int64))
        for index, structure in signals.apart.items():
            gaps.widths[index] = structure.gap
            gaps.kinds[index] = structure.kind
        return gaps


@dataclass(frozen=True)
class PartedIons(Reference):
    """The K kinds of separated ions that a potential with a long range was trained on."""

    name = "parted_ions"

    kinds: np.ndarray
    """The `Apart.kind` (K,) of each."""
    widest: np.ndarray
    """The widest `Apart.gap` (K,) of each in training, in Å."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Find the kinds among the training structures. A local potential has none."""
        widest: dict[int, float] = {}
        for _, chunk in in_chunks(frames if potential.long_range else []):
            ends = all_pairs(chunk, surroundings_reach(potential)).ends
            labels = label_fragments(ends, sum(map(len, chunk)))
            for structure in _apart_among(chunk, labels).values():
                if structure.charged:
                    widest[structure.kind] = max(structure.gap, widest.get(structure.kind, 0.0))
        return cls(np.array(list(widest), np.int64), np.array(list(widest.values()), float))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""
        kinds = checked(arrays, "kinds", (None,), "i")
        return cls(kinds, checked(arrays, "widest", (len(kinds),)))


@dataclass(frozen=True)
class Interactions(NamedArrays):
    """Bounds from calibration on the interaction of separated fragments, for K kinds of them."""

    kinds: np.ndarray
    """The `Apart.kind` (K,) of each row."""
    bounds: np.ndarray
    """Three numbers (K, 3) for each kind.

    The first is the widest known gap in Å. The second is the energy error in eV that nine in
    ten of those structures stay under. The third is what a wider gap can add to that error, which
    is infinite unless the structures show no interaction that the model lacks.
    """

    @classmethod
    def of(cls, gaps: Gaps, residuals: np.ndarray, trained: PartedIons | None = None) -> Self:
        """Find the bounds from calibration structures with signed energy errors (S,) in eV."""
        is_apart = gaps.widths > 0
        bounds = {}
        for kind in np.unique(gaps.kinds[is_apart]).tolist():
            chosen = is_apart & (gaps.kinds == kind)
            widths = gaps.widths[chosen]
            bounds[kind] = _bounds(residuals[chosen], widths, widths.max())
        pooled = is_apart & np.isin(gaps.kinds, trained.kinds if trained else [])
        if trained and pooled.sum() >= CHOICES.fewest_structures:
            for kind, widest in zip(trained.kinds.tolist(), trained.widest, strict=True):
                own_widest, own_error, _ = bounds.get(kind, (0.0, 0.0, 0.0))
                row = _bounds(residuals[pooled], gaps.widths[pooled], max(widest, own_widest))
                bounds[kind] = row[0], max(row[1], own_error), CHOICES.trend_margin * row[2]
        return cls(np.array(list(bounds), np.int64), np.reshape(list(bounds.values()), (-1, 3)))

    @classmethod
    def none(cls) -> Self:
        """Return the bounds of a calibration without any separated fragments."""
        return cls(np.empty(0, np.int64), np.empty((0, 3)))

    def bound(self, structure: Apart) -> float:
        """Return the most eV by which the interaction may put a structure's energy off."""
        rows = self.bounds[self.kinds == structure.kind]
        if not len(rows):
            return np.inf
        widest, within, beyond = rows[0]
        return float(within if structure.gap <= widest else within + beyond)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the bounds from them."""
        kinds = checked(arrays, "kinds", (None,), "i")
        return cls(kinds, checked(arrays, "bounds", (len(kinds), 3), finite=False))


def _bounds(errors: np.ndarray, widths: np.ndarray, widest: float) -> tuple[float, float, float]:
    """Return a row of `Interactions.bounds`, from errors in eV at gaps of these widths in Å."""
    within = np.quantile(abs(errors), CHOICES.error_quantile, method="higher")
    # Any Coulomb energy that the model lacks makes its errors change with the gap.
    coulomb_range = np.ptp(COULOMB / widths)
    beyond = np.inf
    has_enough = len(errors) >= CHOICES.fewest_structures
    if has_enough and np.ptp(errors) < CHOICES.no_charge * coulomb_range:
        beyond = np.ptp(errors) / coulomb_range * COULOMB / widest
    return widest, float(within), beyond
