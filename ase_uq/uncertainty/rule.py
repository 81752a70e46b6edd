"""The rule that estimates a potential's errors outside its calibration data.

Conformal bars hold only for structures like the calibration set. Beyond it, this rule turns
signals, such as the distance from the training data, into the error to expect:

    error of an atom = Σ weight · excess(signal) · size

A signal's excess is zero up to its edge, the value at which the calibration structures end. A size
is a usual error (one that nine in ten calibration errors stay under), a force, or their geometric
mean. Without the force as a size, a model that is accurate near its data would get narrow bars far
from them too.

benchmarks/fit_rule.py chooses the weights and writes ``rule.json``. Each model file stores a copy,
and docs/error-bars.md lists the terms. In shapes, S counts structures, A all their atoms, and 119
is a table by atomic number.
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
"""The errors that the rule estimates. They are the fields of `Estimates`."""
SIZES = ("energy error", "force error", "mean", "force")
"""The sizes that a term can be proportional to, all in eV/Å.

They are the usual energy error of one atom divided by 1 Å, the usual force error, the geometric
mean of that error and the force, and the force around the atom.
"""


@dataclass(frozen=True)
class EdgeChoices:
    """How the edges and the usual errors are taken from calibration data. All were set by hand."""

    margin: float = 1.05
    """An edge lies this many times further out than the calibration structures that set it."""
    usual_quantile: float = 0.9
    """A "usual" value is one that this share of the atoms or structures stay under."""
    tail_power: float = 1.5
    """No edge exceeds usual · (usual / median) to this power, so outliers cannot blind a signal."""
    fewest_atoms: int = 10
    """An element with fewer atoms than this takes the usual values of all atoms together."""
    energy_to_force_length: float = 1 / 3
    """Å. Without force labels, the usual force error is the energy error per atom over this."""


EDGES = EdgeChoices()


class Estimates(NamedTuple):
    """The errors to expect, for S structures with A atoms."""

    forces: np.ndarray
    """The force errors (A,) in eV/Å."""
    energies: np.ndarray
    """The energy errors (S,) in eV."""
    virials: np.ndarray
    """The stress errors times the volume (S,), in eV."""
    shares: np.ndarray
    """Each atom's energy error (A,) in eV, from signals that a larger cell does not dilute."""
    worst: np.ndarray
    """Force errors (A,) in eV/Å, whose maximum is the largest error that an MD guard expects."""


@dataclass(frozen=True)
class Formula:
    """The part of a rule that is the same for all models."""

    needs: Sequence[str]
    """The names of the summaries of the training set (`Reference`) that its signals read."""
    signals: Mapping[str, tuple[float, str]]
    """For each signal, where its edge lies and how its excess grows.

    The number is the share of the calibration structures that lie wholly inside the edge. The
    growth is "root" for √(value / edge) - 1, or "square" for (value - edge)².
    """
    terms: Mapping[str, Sequence[tuple[str, str, float]]]
    """The terms of each of the `OUTPUTS`. A term is a signal, one of the `SIZES` and a weight."""

    @cached_property
    def weights(self) -> np.ndarray:
        """The weights of the terms as an array (outputs, signals, sizes)."""
        weights = np.zeros((len(OUTPUTS), len(self.signals), len(SIZES)))
        for row, output in enumerate(OUTPUTS):
            for name, size, weight in self.terms[output]:
                weights[row, list(self.signals).index(name), SIZES.index(size)] = weight
        return weights

    @cached_property
    def squared(self) -> np.ndarray:
        """The mask (signals,) of the signals whose excess grows as a square."""
        return np.array([growth == "square" for _, growth in self.signals.values()])

    def todict(self) -> dict[str, Any]:
        """Return the formula as ``rule.json`` and model files hold it."""
        return {name: getattr(self, name) for name in ("needs", "signals", "terms")}

    def measured(self, signals: Signals) -> np.ndarray:
        """Return (A, signals + 1): each signal for each atom, and then the force around it."""
        values = np.empty((len(signals.numbers), len(self.signals) + 1))
        for column, name in enumerate((*self.signals, "nearby_force")):
            measure = getattr(signals, name)
            is_per_structure = 1 < len(measure) < len(values)
            values[:, column] = np.repeat(measure, signals.sizes) if is_per_structure else measure
        return values


@cache
def shipped_formulas() -> list[Formula]:
    """Return the formulas of ``rule.json``, with the one that gives the sharpest bars first."""
    text = files(__package__).joinpath("rule.json").read_text("utf-8")
    return [Formula(**content) for content in json.loads(text)]


def best_formula(references: Collection[str]) -> Formula:
    """Return the sharpest formula whose signals can be measured with these references."""
    return next(formula for formula in shipped_formulas() if set(formula.needs) <= set(references))


@dataclass(frozen=True)
class Rule:
    """A formula, with the edges and the usual errors of one calibrated model."""

    formula: Formula
    edges: np.ndarray
    """The edge of each signal for each element, (119, signals)."""
    usual: np.ndarray
    """An atom's usual energy error in eV, force error and force in eV/Å, (119, 3)."""

    @classmethod
    def of(cls, formula: Formula, errors: CalibrationErrors, measured: np.ndarray) -> Self:
        """Take the edges from what `Formula.measured` gave for the calibration structures."""
        shares = [share for share, _ in formula.signals.values()]
        edges = [edge_of(measured[:, column], errors, share) for column, share in enumerate(shares)]
        forces = usual_by_element(measured[:, -1], errors.numbers)
        return cls(formula, np.column_stack(edges), usual_sizes(errors, forces))

    def excesses(self, measured: np.ndarray, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the two factors of the terms: excesses (A, signals) and sizes (A, sizes)."""
        return _excesses_and_sizes(measured, numbers, self.edges, self.formula.squared, self.usual)

    def estimates(self, signals: Signals) -> Estimates:
        """Return the errors that are to be expected this far outside the calibration data."""
        excesses_and_sizes = self.excesses(self.formula.measured(signals), signals.numbers)
        by_atom = _sum_of_terms(*excesses_and_sizes, self.formula.weights)
        # The rows of ``by_atom`` are in the order of `OUTPUTS`.
        energies, virials = signals.totals(np.ascontiguousarray(by_atom[1:3].T)).T
        return Estimates(by_atom[0], energies, virials, by_atom[3], by_atom[4])

    def edge(self, name: str) -> np.ndarray:
        """Return one signal's edge (119,)."""
        return self.edges[:, list(self.formula.signals).index(name)]

    def state(self) -> State:
        """Return the header and the arrays that a model file stores."""
        return self.formula.todict(), {"edges": self.edges, "usual": self.usual}

    @classmethod
    def from_state(cls, header: Mapping[str, Any], arrays: Mapping[str, np.ndarray]) -> Self:
        """Check what `state` returned, and rebuild the rule from it."""
        formula = Formula(**header)
        lacking = formula.signals.keys() - SIGNALS.keys()
        if lacking:
            raise ModelFileError(f"needs the signal {min(lacking)!r:.60}; upgrade ase-uq")
        if not (formula.weights >= 0).all():
            raise ValueError("the rule's weights are out of range")
        edges = checked(arrays, "edges", (ELEMENTS, len(formula.signals)))
        return cls(formula, edges, checked(arrays, "usual", (ELEMENTS, 3)))


def usual_by_element(values: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return the usual value (119,) for each element, given values (A,) that may be NaN."""
    known = ~np.isnan(values)
    values = values[known]
    numbers = numbers[known]
    table = np.full(ELEMENTS, np.quantile(values, EDGES.usual_quantile))
    for number in np.flatnonzero(np.bincount(numbers) >= EDGES.fewest_atoms):
        table[number] = np.quantile(values[numbers == number], EDGES.usual_quantile)
    return table


def edge_of(values: np.ndarray, errors: CalibrationErrors, share: float) -> np.ndarray:
    """Return the edge (119,) of a signal with these values (A,) in the calibration structures.

    This ``share`` of the structures have all their atoms inside the edge. A signal that differs
    between the atoms of a structure is taken relative to the usual value for each element.
    """
    starts = np.cumsum(errors.sizes) - errors.sizes
    levels = np.ones(ELEMENTS)
    if not np.array_equal(values, values[starts][errors.owners]):  # it differs between atoms
        # The small term keeps the division below defined.
        levels = usual_by_element(values, errors.numbers) + 1e-9
    worst = np.fmax.reduceat(values / levels[errors.numbers], starts)
    edge = np.nanquantile(worst, share, method="higher")
    median, usual = np.nanquantile(worst, [0.5, EDGES.usual_quantile])
    if median > 0:  # a few outliers must not blind the signal
        edge = min(edge, usual * (usual / median) ** EDGES.tail_power)
    return EDGES.margin * levels * edge


def usual_sizes(errors: CalibrationErrors, forces: np.ndarray) -> np.ndarray:
    """Return `Rule.usual`, given the usual forces (119,)."""
    energy_errors = np.full(
        ELEMENTS, np.quantile(errors.energy_errors / errors.sizes, EDGES.usual_quantile)
    )
    force_errors = energy_errors / EDGES.energy_to_force_length
    if not np.isnan(errors.force_errors).all():
        force_errors = usual_by_element(errors.force_errors, errors.numbers)
    return np.c_[energy_errors, force_errors, np.maximum(forces, force_errors)]


@compiled
def _excesses_and_sizes(
    measured: np.ndarray,
    numbers: np.ndarray,
    edges: np.ndarray,
    squared: np.ndarray,
    usual: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the excesses (A, signals) and the sizes (A, sizes), as `Rule.excesses` does."""
    excesses = np.zeros((len(numbers), len(squared)))
    sizes = np.empty((len(numbers), len(SIZES)))
    for atom, number in enumerate(numbers):
        for column in range(len(squared)):
            value = measured[atom, column]
            edge = edges[number, column]
            if not value <= edge:  # written so that NaN gives an excess of NaN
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
def _sum_of_terms(excesses: np.ndarray, sizes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return Σ weight · excess · size for each output and atom, (outputs, A)."""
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
