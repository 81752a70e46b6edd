"""The part of an energy that the data leave open: a new composition, far fragments, a free atom.

It is infinite unless something bounds it. None changes a force, and each can cancel in a
difference.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from ase_uq.structures.electronic_state import is_free_atom
from ase_uq.uncertainty.calibration import Calibration
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.signals.composition import ROUNDING
from ase_uq.uncertainty.signals.fragments import Apart
from ase_uq.uncertainty.training_set import surroundings_reach

BOND_ENERGY = 1.0
"""eV by which an atom's energy may be off, if only an isolated atom fixes its element's."""
COHESIVE_ENERGY = 5.0
"""eV by which a free atom's energy may be off, if the data have none."""


class Open(NamedTuple):
    """How large the open part of an energy may be, in eV; and if it is infinite, why."""

    size: float = 0.0
    cause: str = ""

    def __or__(self, other: Open) -> Open:
        return Open(self.size + other.size, self.cause or other.cause)


class Undetermined:
    """For S structures. Without ``by_composition``, every composition counts as known."""

    def __init__(self, signals: Signals, calibration: Calibration, by_composition: bool) -> None:
        self._signals = signals
        self._calibration = calibration
        self._compositions = calibration.training.references["compositions"]
        self._by_composition = by_composition

    def of_structures(self) -> dict[int, Open]:
        """Return the open parts that are not zero, by the structure's index."""
        signals = self._signals
        parts = self._of_lone_atoms()
        for index in self._compositions.unlike_bonded(signals.counts) * self._by_composition:
            part = self._of_composition(signals.counts[[index]], np.ones(1), [index])
            parts[index] = parts.get(index, Open()) | part
        for index, structure in signals.apart.items():
            parts[index] = parts.get(index, Open()) | self.of_fragments(structure)
        return parts

    def of_sum(self, weights: np.ndarray) -> Open:
        """Return the open part of the sum of the energies with these weights (S,)."""
        signals = self._signals
        total = Open()
        if self._by_composition:
            total = self._of_composition(signals.counts, weights, range(len(weights)))
        lone = Counter[int]()
        for index in self._of_lone_atoms():
            lone[signals.frames[index].numbers[0]] += weights[index]
        total |= Open(COHESIVE_ENERGY * sum(map(abs, lone.values())))
        alike = defaultdict(list)
        for index, structure in signals.apart.items():
            alike[structure.key()].append(index)
        for rows in alike.values():
            if abs(net := weights[rows].sum()) > ROUNDING:
                part = self.of_fragments(signals.apart[rows[0]])
                total |= Open(abs(net) * part.size, part.cause)
            else:
                total |= Open(abs(weights[rows] @ [signals.apart[i].dipolar_energy for i in rows]))
        return total

    def of_fragments(self, structure: Apart) -> Open:
        if np.isfinite(bound := self._calibration.interactions.bound(structure)):
            return Open(bound)
        names = list(dict.fromkeys(sorted(structure.formulas)))
        listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        kind = "fragments that may be charged" if structure.charged else "fragments"
        return Open(
            np.inf,
            f"{kind} ({listed}) lie over {surroundings_reach(self._signals.potential):g} Å apart, "
            "and the calibration data do not bound their interaction",
        )

    def _of_lone_atoms(self) -> dict[int, Open]:
        """No bonded structure tells the energy of a free atom."""
        signals = self._signals
        if 1 in signals.training.references["cells"].counts:
            return {}
        return {
            index: Open(COHESIVE_ENERGY)
            for index, atoms in enumerate(signals.frames)
            if signals.sizes[index] == 1
            and is_free_atom(atoms)
            and atoms.numbers[0] not in signals.potential.lone_elements
        }

    def _of_composition(self, counts: np.ndarray, weights: np.ndarray, rows: Sequence[int]) -> Open:
        """For the sum of the structures in these rows, which have these counts (rows, 119)."""
        spanned = self._compositions
        net = weights @ counts
        if not spanned.undetermined(net).any():
            frames = self._signals.frames
            sizes = self._signals.sizes
            bonded = weights * [sizes[row] > 1 or not is_free_atom(frames[row]) for row in rows]
            return Open(BOND_ENERGY * float(spanned.only_by_lone_atoms(bonded @ counts)))
        outside = spanned.undetermined(counts).any(axis=1) & (weights != 0)
        seen = abs(weights[outside]) @ list(map(self._calibration.error_at, counts[outside]))
        if np.isfinite(seen):
            return Open(float(seen))
        present = np.flatnonzero(abs(net) > ROUNDING)
        formula = " ".join(f"{chemical_symbols[z]}{net[z]:.4g}" for z in present)
        return Open(
            np.inf,
            f"the composition {formula} is no combination of those in the training data, so "
            "they do not fix its energy",
        )
