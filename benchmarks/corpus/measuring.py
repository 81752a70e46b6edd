"""Measures what the rule for errors outside the calibration data is fitted on, for one model.

The rule's estimate is Σ weight · excess(signal) · size; see `ase_uq.uncertainty.rule`. For every
set of structures and every recorded run, this module gathers the true errors, the conformal bars,
and the excesses and sizes. Any weights can then be tried without running the model again. Model
files of older formats hold fewer signals, so each format has a formula and is measured separately.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms
from common import cached

from ase_uq.data.labels import as_examples
from ase_uq.guard.tolerance import TAIL
from ase_uq.uncertainty.bars import Bars
from ase_uq.uncertainty.rule import Formula, Rule
from ase_uq.uncertainty.scoring import Scorer, scored
from ase_uq.uncertainty.upgrade import rule_without_structures
from corpus import CALIBRATION_FRAMES, calculator_of, case_of
from corpus.dynamics import Run, runs_of
from corpus.sampling import Case

INSIDE = "in distribution"
"""The name of the set of held-out structures that are drawn like the training data."""
MOST_ATOMS = 100
"""The forces of at most so many atoms of a set are kept."""
SYMMETRY_FORCE_ERROR = 1e-5
"""eV/Å. A smaller force error is left out, since in an ideal lattice it vanishes by symmetry."""
SYMMETRY_ENERGY_ERROR = 1e-9
"""eV. A smaller error of an energy difference is left out, since its two sides are the same."""
STEADY_RUN_STRIDE = 3
"""Only every third frame of a run at a steady temperature is measured."""
IDEAL_SETS = ("lattice scan", "ideal defects")
"""The sets without thermal motion. Their energies are taken relative to the ideal lattice."""
OLD_SIGNALS = ("surroundings", "drift")
"""Besides the latent distances, a file of format 2 holds these signals' calibrated ranges."""


class Rows(NamedTuple):
    """The errors of one kind, such as forces, in one set of structures, with a row for each."""

    errors: np.ndarray
    conformal: np.ndarray
    """The bars without the rule."""
    terms: np.ndarray
    """(rows, signals, sizes): each excess times each size, summed over a structure's atoms."""


class Watched(NamedTuple):
    """One run of T frames with N atoms, as a guard sees it."""

    heated: bool
    errors: np.ndarray
    """(T,): the largest true force error of each frame, in eV/Å."""
    conformal: np.ndarray
    """(T,): the largest force error that a guard expects without the rule."""
    excesses: np.ndarray
    """(T, N, signals): how far each signal lies beyond its range in the calibration data."""
    sizes: np.ndarray
    """(T, N, sizes): the usual errors and forces that multiply the excesses."""


class Measured(NamedTuple):
    """All that is measured for one model and one formula."""

    sets: dict[tuple[str, str], Rows]
    """By the set's name and the kind: "energies", "forces", "virials" or "shares" (differences)."""
    runs: list[Watched]


def measured(name: str, effort: str, formulas: list[Formula]) -> list[Measured]:
    """Measure one model for each formula. The first is a new file's, and the others old files'."""
    return cached(f"signals-{name}-{effort}", partial(_measure, name, effort, formulas))


def _measure(name: str, effort: str, formulas: list[Formula]) -> list[Measured]:
    case = case_of(name)
    model = calculator_of(name, effort).model
    calibration = model.calibration
    scorer = Scorer(model.potential, calibration.training, model.settings.neighbors, name)

    def observe(frames: list[Atoms]) -> tuple:
        """Return the bars of labelled frames, their errors with scales, and the signed errors."""
        signals, residuals = scorer.observe(as_examples(frames, name), range(len(frames)))
        return model.bars_of(signals), scored(calibration.scale, signals, residuals), residuals

    bars, errors, _ = observe(case.held_out[:CALIBRATION_FRAMES])
    rules = _calibrated_rules(formulas, bars, errors, calibration.training.space)
    results = [Measured({}, []) for _ in rules]
    for label, frames in {INSIDE: case.held_out[CALIBRATION_FRAMES:], **case.shifted}.items():
        if not frames:
            continue
        bars, errors, _ = observe(frames)
        bars_with_zero, _, residuals = observe([*frames, _zero_of_energy(case, label)])
        for rule, result in zip(rules, results, strict=True):
            for kind, rows in _rows(rule, bars, errors).items():
                result.sets[label, kind] = rows
            differences = _differences(rule, bars_with_zero, residuals.energies)
            if len(differences.errors):
                result.sets[label, "shares"] = differences
    for run in runs_of(name, effort):
        stride = 1 if run.heated else STEADY_RUN_STRIDE
        bars = model.predict(run.frames[::stride]).bars
        for rule, result in zip(rules, results, strict=True):
            result.runs.append(_watched(rule, run, stride, bars))
    return results


def _calibrated_rules(
    formulas: list[Formula], bars: Bars, errors: tuple, space: object
) -> list[Rule]:
    """Return the rule of a new model file, and those that old files get when they are loaded."""
    new, *old = (Rule.of(formula, errors, formula.measured(bars.signals)) for formula in formulas)
    rules = [new]
    for rule in old:
        stored_signals = [signal for signal in OLD_SIGNALS if signal in rule.formula.signals]
        edges = {signal: rule.edge(signal) for signal in stored_signals}
        rules.append(rule_without_structures(rule.formula, space, errors, edges))
    return rules


def _zero_of_energy(case: Case, label: str) -> Atoms:
    """Return the structure from which the energy differences of a set are taken."""
    if label in IDEAL_SETS:
        return case.shifted["lattice scan"][2]  # the middle of the scan, which has no strain
    return case.held_out[0]


def _watched(rule: Rule, run: Run, stride: int, bars: Bars) -> Watched:
    """Arrange what a guard sees by frame and atom. The bars are those of ``frames[::stride]``."""
    shape = (-1, len(run.frames[0]))
    conformal = TAIL * bars.usual_force_errors.reshape(shape).max(axis=1)
    excesses, sizes = (values.reshape(*shape, values.shape[1]) for values in _factors(rule, bars))
    return Watched(run.heated, run.errors[::stride], conformal, excesses, sizes)


def _factors(rule: Rule, bars: Bars) -> list[np.ndarray]:
    """Return each atom's excesses (atoms, signals) and sizes (atoms, sizes), as float32."""
    factors = rule.excesses(rule.formula.measured(bars.signals), bars.signals.numbers)
    return [values.astype(np.float32) for values in factors]


def _differences(rule: Rule, bars: Bars, residuals: np.ndarray) -> Rows:
    """Return the errors of each energy less that of as many atoms of the last structure.

    These are like formation energies. A difference whose bar would be infinite is left out.
    """
    signals = bars.signals
    posterior = bars.calibration.posterior
    weights = np.c_[np.eye(len(residuals) - 1), -signals.sizes[:-1] / signals.sizes[-1]]
    weights = weights[[not bars.undetermined.of_sum(row).cause for row in weights]]
    weights = weights[abs(weights @ residuals) > SYMMETRY_ENERGY_ERROR]
    loadings = posterior.loadings(signals.potential, signals.frames, signals.means)
    alpha = 0.1  # for 90% bars
    floors = posterior.factor(alpha) * np.linalg.norm(weights @ loadings, axis=1)
    totals = signals.totals(np.einsum("ak,as->aks", *_factors(rule, bars)))
    return Rows(abs(weights @ residuals), floors, abs(np.tensordot(weights, totals, 1)))


def _rows(rule: Rule, bars: Bars, errors: tuple) -> dict[str, Rows]:
    """Return a set's errors of energies, forces and virials, for each kind that has any."""
    signals = bars.signals
    quantiles = bars.pooled
    terms = np.einsum("ak,as->aks", *_factors(rule, bars))
    totals = signals.totals(terms)
    determined = np.array([not bars.cause(index) for index in range(len(totals))])
    atoms_with_errors = np.flatnonzero(errors.force_errors > SYMMETRY_FORCE_ERROR)
    atoms = np.random.default_rng(0).permutation(atoms_with_errors)
    energy_bars = quantiles.energy_bars(bars.energy_scales, signals.sizes)
    force_bars = quantiles.force_bars(bars.force_scales, signals.numbers)
    # Each kind has the three columns of `Rows`, and then the indices of the rows to keep.
    kinds = {
        "energies": (errors.energy_errors, energy_bars, totals, np.flatnonzero(determined)),
        "forces": (errors.force_errors, force_bars, terms, atoms[:MOST_ATOMS]),
    }
    if quantiles.has_stress:
        virials = errors.stress_errors * signals.volumes
        virial_bars = quantiles.stress * bars.stress_scales * signals.volumes
        kinds["virials"] = virials, virial_bars, totals, np.flatnonzero(virials > 0)
    return {
        kind: Rows(*(values[chosen] for values in columns))
        for kind, (*columns, chosen) in kinds.items()
        if len(chosen)
    }
