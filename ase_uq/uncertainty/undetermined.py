"""The parts of an energy that the training data do not determine.

There are three: the energy of a new composition, the interaction of fragments beyond the model's
cutoff, and the energy of a free atom. The first two are infinite unless calibration data bound
them. None changes a force, and each can cancel in an energy difference. `Bars` widens the energy
bar to cover them. In shapes, S counts the structures, and 119 is a table by atomic number.

``signals`` holds what was measured of the structures: their element ``counts`` (S, 119), their
``sizes``, and in ``apart`` those that have fallen into fragments.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase.data import chemical_symbols

from ase_uq.structures.electronic_state import is_free_atom
from ase_uq.uncertainty.calibration import Calibration
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.signals.composition import ROUNDING
from ase_uq.uncertainty.signals.fragments import Apart
from ase_uq.uncertainty.training_set import surroundings_reach


@dataclass(frozen=True)
class AssumedErrors:
    """Errors to assume where the data cannot show them. They are orders of magnitude, by hand."""

    bond_energy: float = 1.0
    """eV for each bonded atom whose element's energy is fixed only by an isolated atom."""
    cohesive_energy: float = 5.0
    """eV for a free atom, if the data have none."""


ASSUMED = AssumedErrors()
MOST_LISTED = 4
"""A message lists at most this many formulas of fragments."""


class UndeterminedEnergy(NamedTuple):
    """How large an undetermined part of an energy may be, in eV, and why if it is infinite.

    ``a | b`` adds two parts, and keeps the first cause.
    """

    size: float = 0.0
    cause: str = ""

    def __or__(self, other: UndeterminedEnergy) -> UndeterminedEnergy:
        return UndeterminedEnergy(self.size + other.size, self.cause or other.cause)


class Undetermined:
    """Finds the undetermined parts of the energies of S structures, or of a sum of them.

    If ``by_composition`` is false, every composition counts as known.
    """

    def __init__(self, signals: Signals, calibration: Calibration, by_composition: bool) -> None:
        self._signals = signals
        self._calibration = calibration
        self._compositions = calibration.training.references["compositions"]
        self._by_composition = by_composition

    def of_structures(self) -> dict[int, UndeterminedEnergy]:
        """Return the undetermined part of each energy that has one, by the structure's index."""
        signals = self._signals
        parts = self._of_lone_atoms()
        if self._by_composition:
            for index in self._compositions.unlike_bonded(signals.counts):
                part = self._of_composition(signals.counts[[index]], np.ones(1), [index])
                parts[index] = parts.get(index, UndeterminedEnergy()) | part
        for index, structure in signals.apart.items():
            parts[index] = parts.get(index, UndeterminedEnergy()) | self.of_fragments(structure)
        return parts

    def of_sum(self, weights: np.ndarray) -> UndeterminedEnergy:
        """Return the undetermined part of the sum of the energies with these weights (S,)."""
        signals = self._signals
        total = UndeterminedEnergy()
        if self._by_composition:
            total = self._of_composition(signals.counts, weights, range(len(weights)))
        net_free_atoms = Counter[int]()
        for index in self._of_lone_atoms():
            net_free_atoms[signals.frames[index].numbers[0]] += weights[index]
        total |= UndeterminedEnergy(
            ASSUMED.cohesive_energy * sum(map(abs, net_free_atoms.values()))
        )
        alike = defaultdict(list)
        for index, structure in signals.apart.items():
            alike[structure.key()].append(index)
        for rows in alike.values():
            net_weight = weights[rows].sum()
            # `ROUNDING` lets a reaction's coefficient be typed as 0.3333.
            if abs(net_weight) > ROUNDING:
                part = self.of_fragments(signals.apart[rows[0]])
                total |= UndeterminedEnergy(abs(net_weight) * part.size, part.cause)
            else:
                # The unknown interaction cancels, except for how the dipoles' energies differ.
                dipolar_energies = [signals.apart[row].dipolar_energy for row in rows]
                total |= UndeterminedEnergy(abs(weights[rows] @ dipolar_energies))
        return total

    def of_fragments(self, structure: Apart) -> UndeterminedEnergy:
        """Return the undetermined interaction of the separated fragments of one structure."""
        bound = self._calibration.interactions.bound(structure)
        if np.isfinite(bound):
            return UndeterminedEnergy(bound)
        names = list(dict.fromkeys(sorted(structure.formulas)))
        listed = ", ".join(names[:MOST_LISTED])
        if len(names) > MOST_LISTED:
            listed += ", ..."
        kind = "fragments that may be charged" if structure.charged else "fragments"
        return UndeterminedEnergy(
            np.inf,
            f"{kind} ({listed}) lie over {surroundings_reach(self._signals.potential):g} Å apart, "
            "and the calibration data do not bound their interaction",
        )

    def _of_lone_atoms(self) -> dict[int, UndeterminedEnergy]:
        """Return the part of each free atom, whose energy no bonded structure can tell."""
        signals = self._signals
        # ``counts`` holds the sizes of the training structures, so one of them was a single atom.
        if 1 in signals.training.references["cells"].counts:
            return {}
        return {
            index: UndeterminedEnergy(ASSUMED.cohesive_energy)
            for index, atoms in enumerate(signals.frames)
            if signals.sizes[index] == 1
            and is_free_atom(atoms)
            and atoms.numbers[0] not in signals.potential.lone_elements
        }

    def _of_composition(
        self, counts: np.ndarray, weights: np.ndarray, rows: Sequence[int]
    ) -> UndeterminedEnergy:
        """Return the part that comes from the net composition of a weighted sum of structures.

        ``rows`` are the indices of the structures, and ``counts`` (rows, 119) their element counts.
        """
        compositions = self._compositions
        net = weights @ counts
        if not compositions.undetermined(net).any():
            frames = self._signals.frames
            sizes = self._signals.sizes
            is_bonded = [sizes[row] > 1 or not is_free_atom(frames[row]) for row in rows]
            bonded_weights = weights * is_bonded
            atom_count = float(compositions.only_by_lone_atoms(bonded_weights @ counts))
            return UndeterminedEnergy(ASSUMED.bond_energy * atom_count)
        outside = compositions.undetermined(counts).any(axis=1) & (weights != 0)
        # Calibration structures of the very same compositions may still bound the error.
        bars = list(map(self._calibration.energy_bar_at_composition, counts[outside]))
        bound = abs(weights[outside]) @ bars
        if np.isfinite(bound):
            return UndeterminedEnergy(float(bound))
        present = np.flatnonzero(abs(net) > ROUNDING)
        formula = " ".join(f"{chemical_symbols[z]}{net[z]:.4g}" for z in present)
        return UndeterminedEnergy(
            np.inf,
            f"the composition {formula} is no combination of those in the training data, so "
            "they do not fix its energy",
        )
