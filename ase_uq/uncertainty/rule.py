"""The rule that turns signals into the error to expect outside the calibration data.

    error of an atom = Σ weight · excess(signal) · size

A signal's excess is zero up to its edge, where the calibration structures end. A size is a usual
error, a force, or their geometric mean, so that the far bar of a good model does not shrink with
its error at home. benchmarks/fit_rule.py chooses the weights and writes ``rule.json``. Each model
file stores its own copy, and docs/error-bars.md lists the terms.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any, NamedTuple, Self

import numpy as np

from ase_uq.errors import ModelFileError
from ase_uq.potentials.base import State
from ase_uq.runtime.compiling import compiled
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.signals.base import SIGNALS, Signals

OUTPUTS = ("forces", "energies", "virials", "shares", "worst")
SIZES = ("energy error", "force error", "mean", "force")
"""In eV/Å; the first is the usual energy error of one atom over 1 Å."""
ROOM = 1.05
"""An edge lies this many times further out than the calibration structures that set it."""
TAIL_POWER = 1.5
"""No edge lies further beyond the 90th percentile than this power of its ratio to the median."""
FEWEST_ATOMS = 10
"""Of an element, for it to get values of its own."""
LEVER = 1 / 3
"""Å. Without force labels, the usual force error is taken as an atom's energy error over this."""


class Estimates(NamedTuple):
    """The errors to expect, for S structures with A atoms."""

    forces: np.ndarray
    """(A,) in eV/Å."""
    energies: np.ndarray
    """(S,) in eV."""
    virials: np.ndarray
    """(S,) in eV: a stress times the volume."""
    shares: np.ndarray
    """(A,) in eV: each atom's energy error by the signals that a larger cell does not dilute."""
    worst: np.ndarray
    """(A,) in eV/Å: its largest value is what a guard takes for the largest force error."""


@dataclass(frozen=True)
class Formula:
    """The part of a rule that is the same for all models."""

    needs: Sequence[str]
    """The references that its signals read."""
    signals: Mapping[str, tuple[float, str]]
    """For each, the share of the calibration structures that lie wholly inside its edge; and how
    its excess grows, as the "root" of a ratio or as the "square" of a difference."""
    terms: Mapping[str, Sequence[tuple[str, str, float]]]
    """For each of the `OUTPUTS`: a signal, one of the `SIZES`, and a weight."""

    @cached_property
    def weights(self) -> np.ndarray:
        """(outputs, signals, sizes)."""
        weights = np.zeros((len(OUTPUTS), len(self.signals), len(SIZES)))
        for row, output in enumerate(OUTPUTS):
            for name, size, weight in self.terms[output]:
                weights[row, list(self.signals).index(name), SIZES.index(size)] = weight
        return weights

    @cached_property
    def squared(self) -> np.ndarray:
        return np.array([growth == "square" for _, growth in self.signals.values()])

    def todict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("needs", "signals", "terms")}

    def measured(self, signals: Signals) -> np.ndarray:
        """Return (A, signals + 1): each signal for each atom, and then the force around it."""
        values = np.empty((len(signals.numbers), len(self.signals) + 1))
        for column, name in enumerate((*self.signals, "nearby_force")):
            measure = getattr(signals, name)
            of_structures = 1 < len(measure) < len(values)
            values[:, column] = np.repeat(measure, signals.sizes) if of_structures else measure
        return values


@cache
def shipped_formulas() -> list[Formula]:
    """Return those of ``rule.json``, the sharpest first."""
    text = files(__package__).joinpath("rule.json").read_text("utf-8")
    return [Formula(**content) for content in json.loads(text)]


def best_formula(references: Collection[str]) -> Formula:
    """Return the sharpest formula whose signals can be measured with these references."""
    return next(formula for formula in shipped_formulas() if set(formula.needs) <= set(references))


@dataclass(frozen=True)
class Rule:
    """A formula, with what is usual for one model. Rows are indexed by atomic number."""

    formula: Formula
    edges: np.ndarray
    """(119, signals)."""
    usual: np.ndarray
    """(119, 3): what nine in ten stay under, of an atom's energy error in eV, and of its force
    error and its force in eV/Å."""

    @classmethod
    def of(cls, formula: Formula, errors: CalibrationErrors, measured: np.ndarray) -> Self:
        """Take the edges from what `Formula.measured` gave for the calibration structures."""
        shares = [share for share, _ in formula.signals.values()]
        edges = [edge_of(measured[:, column], errors, share) for column, share in enumerate(shares)]
        forces = by_element(measured[:, -1], errors.numbers)
        return cls(formula, np.column_stack(edges), usual_sizes(errors, forces))

    def excesses(self, measured: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the two factors of the terms: excesses (A, signals) and sizes (A, sizes)."""
        return _factors(measured, numbers, self.edges, self.formula.squared, self.usual)

    def estimates(self, signals: Signals) -> Estimates:
        """Return the errors that are to be expected this far outside the calibration data."""
        factors = self.excesses(self.formula.measured(signals), signals.numbers)
        by_atom = _summed(*factors, self.formula.weights)
        energies, virials = signals.totals(np.ascontiguousarray(by_atom[1:3].T)).T
        return Estimates(by_atom[0], energies, virials, by_atom[3], by_atom[4])

    def edge(self, name: str) -> np.ndarray:
        """Return one signal's edge (119,)."""
        return self.edges[:, list(self.formula.signals).index(name)]

    def state(self) -> State:
        return self.formula.todict(), {"edges": self.edges, "usual": self.usual}

    @classmethod
    def from_state(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        formula = Formula(**header)
        if lacking := formula.signals.keys() - SIGNALS.keys():
            raise ModelFileError(f"needs the signal {min(lacking)!r:.60}; upgrade ase-uq")
        if not (formula.weights >= 0).all():
            raise ValueError("the rule's weights are out of range")
        edges = checked(arrays, "edges", (ELEMENTS, len(formula.signals)))
        return cls(formula, edges, checked(arrays, "usual", (ELEMENTS, 3)))


def by_element(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return (119,): the value (A,) that nine in ten atoms of each element stay under."""
    values, numbers = values[~np.isnan(values)], numbers[~np.isnan(values)]
    table = np.full(ELEMENTS, np.quantile(values, 0.9))
    for number in np.flatnonzero(np.bincount(numbers) >= FEWEST_ATOMS):
        table[number] = np.quantile(values[numbers == number], 0.9)
    return table


def edge_of(values: np.ndarray, errors: CalibrationErrors, share: float) -> np.ndarray:
    """Return the edge (119,) of a signal with these values (A,) in the calibration structures."""
    starts = np.cumsum(errors.sizes) - errors.sizes
    levels = np.ones(ELEMENTS)
    if not np.array_equal(values, values[starts][errors.owners]):  # it differs between atoms
        levels = by_element(values, errors.numbers) + 1e-9
    worst = np.fmax.reduceat(values / levels[errors.numbers], starts)
    edge = np.nanquantile(worst, share, method="higher")
    median, high = np.nanquantile(worst, [0.5, 0.9])
    if median > 0:  # a few outliers must not blind the signal
        edge = min(edge, high * (high / median) ** TAIL_POWER)
    return ROOM * levels * edge


def usual_sizes(errors: CalibrationErrors, forces: np.ndarray) -> np.ndarray:
    """Return `Rule.usual`, given the usual forces (119,)."""
    energy_errors = np.full(ELEMENTS, np.quantile(errors.energy_errors / errors.sizes, 0.9))
    force_errors = energy_errors / LEVER
    if not np.isnan(errors.force_errors).all():
        force_errors = by_element(errors.force_errors, errors.numbers)
    return np.c_[energy_errors, force_errors, np.maximum(forces, force_errors)]


@compiled
def _factors(
    measured: np.ndarray,
    numbers: np.ndarray,
    edges: np.ndarray,
    squared: np.ndarray,
    usual: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    excesses = np.zeros((len(numbers), len(squared)))
    sizes = np.empty((len(numbers), len(SIZES)))
    for atom, number in enumerate(numbers):
        for column in range(len(squared)):
            value = measured[atom, column]
            edge = edges[number, column]
            if not value <= edge:  # which lets NaN through
                excess = (value - edge) ** 2 if squared[column] else np.sqrt(value / edge) - 1
                excesses[atom, column] = excess
        energy_error = usual[number, 0]
        force_error = usual[number, 1]
        usual_force = usual[number, 2]
        # The forces vanish in a relaxed structure, and its errors do not.
        force = np.sqrt(measured[atom, -1] ** 2 + usual_force**2)
        sizes[atom, 0] = energy_error
        sizes[atom, 1] = force_error
        sizes[atom, 2] = np.sqrt(force_error * force)
        sizes[atom, 3] = force
    return excesses, sizes


@compiled
def _summed(excesses: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    by_atom = np.zeros((len(weights), len(excesses)))
    for atom in range(len(excesses)):
        for column in range(excesses.shape[1]):
            excess = excesses[atom, column]
            if excess != 0:
                for output in range(len(weights)):
                    for size in range(sizes.shape[1]):
                        term = weights[output, column, size] * excess * sizes[atom, size]
                        by_atom[output, atom] += term
    return by_atom
