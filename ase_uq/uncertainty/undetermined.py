"""The part of an energy that the data leave open: a new composition, or fragments far apart.

It is infinite unless something bounds it. Neither changes a force, and either can cancel in a
difference.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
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


class Open(NamedTuple):
    """How large the open part of an energy may be, in eV; and if it is infinite, why."""

    size: float = 0.0
    cause: str = ""

    def __or__(self, other: Open) -> Open:
        return Open(self.size + other.size, self.cause or other.cause)


class Undetermined:
    """For S structures. Without ``by_composition``, every composition counts as known."""

    def __init__(self, signals: Signals, calibration: Calibration, by_composition: bool) -> None:
        self._signals, self._calibration = signals, calibration
        self._compositions = calibration.training.references["compositions"]
        self._by_composition = by_composition

    def of_structures(self) -> dict[int, Open]:
        """Return the open parts that are not zero, by the structure's index."""
        signals, parts = self._signals, {}
        if self._by_composition:
            for index in self._compositions.unlike_bonded(signals.counts):
                counts = signals.counts[index]
                if not self._calibration.speaks_for(counts):
                    parts[index] = self._of_counts(counts, counts * self._bonded(index))
        for index, structure in signals.apart.items():
            parts[index] = parts.get(index, Open()) | self.of_fragments(structure)
        return parts

    def of_sum(self, weights: np.ndarray) -> Open:
        """Return the open part of the sum of the energies with these weights (S,)."""
        total, counts = Open(), self._signals.counts
        if self._by_composition:
            bonded = weights * list(map(self._bonded, range(len(weights))))
            total = self._of_counts(weights @ counts, bonded @ counts)
        net, alike = Counter[Hashable](), {}
        for index, structure in self._signals.apart.items():
            net[key := structure.key()] += weights[index]
            alike[key] = structure
        for key, weight in net.items():
            if abs(weight) > ROUNDING:
                part = self.of_fragments(alike[key])
                total |= Open(abs(weight) * part.size, part.cause)
        return total

    def of_fragments(self, structure: Apart) -> Open:
        if np.isfinite(bound := self._calibration.interactions.bound(structure)):
            return Open(bound)
        names = list(dict.fromkeys(structure.formulas()))
        listed = ", ".join(names[:4]) + ", ..." * (len(names) > 4)
        kind = "fragments that may be charged" if structure.charged else "fragments"
        return Open(
            np.inf,
            f"{kind} ({listed}) lie over {surroundings_reach(self._signals.potential):g} Å apart, "
            "and the calibration data do not bound their interaction",
        )

    def _bonded(self, index: int) -> bool:
        return not is_free_atom(self._signals.frames[index])

    def _of_counts(self, net: np.ndarray, bonded: np.ndarray) -> Open:
        """Both are element counts (119,); the second leaves isolated atoms out."""
        if self._compositions.undetermined(net).any():
            present = np.flatnonzero(abs(net) > ROUNDING)
            formula = " ".join(f"{chemical_symbols[z]}{net[z]:.4g}" for z in present)
            return Open(
                np.inf,
                f"the composition {formula} is no combination of those in the training data, so "
                "they do not fix its energy",
            )
        return Open(BOND_ENERGY * float(self._compositions.only_by_lone_atoms(bonded)))
