"""The signals and the true errors of every set and run, for each kind of model file."""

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
from corpus.dynamics import runs_of

INSIDE = "in distribution"
MOST_ATOMS = 100
"""Of a set, whose forces are kept."""
OLD_SIGNALS = ("surroundings", "drift")
"""Besides the latent distances, a file of format 2 holds the edges of these."""


class Rows(NamedTuple):
    """One kind of error in one set."""

    errors: np.ndarray
    conformal: np.ndarray
    """The bars without the rule."""
    terms: np.ndarray
    """(rows, signals, sizes): each excess times each size, summed over a structure's atoms."""


class Watched(NamedTuple):
    """One run of T frames with N atoms, as a guard sees it."""

    heated: bool
    errors: np.ndarray
    conformal: np.ndarray
    """(T,): the largest force error that a guard expects without the rule."""
    excesses: np.ndarray
    """(T, N, signals)."""
    sizes: np.ndarray
    """(T, N, sizes)."""


class Measured(NamedTuple):
    sets: dict[tuple[str, str], Rows]
    """By the name of the set, and "energies", "forces", "virials" or "shares"."""
    runs: list[Watched]


def measured(name: str, effort: str, formulas: list[Formula]) -> list[Measured]:
    """Return one for each formula. The first is a new model's, and the others an old file's."""
    return cached(f"signals-{name}-{effort}", partial(_measure, name, effort, formulas))


def _measure(name: str, effort: str, formulas: list[Formula]) -> list[Measured]:
    case = case_of(name)
    model = calculator_of(name, effort).model
    calibration = model.calibration
    scorer = Scorer(model.potential, calibration.training, model.settings.neighbors, name)

    def observed(frames: list[Atoms]) -> tuple:
        signals, residuals = scorer.observe(as_examples(frames, name), range(len(frames)))
        return model.bars_of(signals), scored(calibration.scale, signals, residuals), residuals

    bars, errors, _ = observed(case.held_out[:CALIBRATION_FRAMES])
    new, *old = (Rule.of(f, errors, f.measured(bars.signals)) for f in formulas)
    rules = [new]
    for rule in old:
        edges = {
            signal: rule.edge(signal) for signal in OLD_SIGNALS if signal in rule.formula.signals
        }
        rules.append(
            rule_without_structures(rule.formula, calibration.training.space, errors, edges)
        )
    found = [Measured({}, []) for _ in rules]
    for label, frames in {INSIDE: case.held_out[CALIBRATION_FRAMES:], **case.shifted}.items():
        if frames:
            bars, errors, _ = observed(frames)
            at_rest = label in ("lattice scan", "ideal defects")
            zero = case.shifted["lattice scan"][2] if at_rest else case.held_out[0]
            with_zero, _, residuals = observed([*frames, zero])
            for rule, (sets, _) in zip(rules, found, strict=True):
                sets |= {(label, kind): rows for kind, rows in _rows(rule, bars, errors).items()}
                if len((differences := _differences(rule, with_zero, residuals.energies)).errors):
                    sets[label, "shares"] = differences
    for run in runs_of(name, effort):
        every = 1 if run.heated else 3
        bars = model.predict(run.frames[::every]).bars
        shape = (-1, len(run.frames[0]))
        conformal = TAIL * bars.usual_force_errors.reshape(shape).max(axis=1)
        for rule, (_, runs) in zip(rules, found, strict=True):
            factors = (own.reshape(*shape, own.shape[1]) for own in _factors(rule, bars))
            runs.append(Watched(run.heated, run.errors[::every], conformal, *factors))
    return found


def _factors(rule: Rule, bars: Bars) -> list[np.ndarray]:
    factors = rule.excesses(rule.formula.measured(bars.signals), bars.signals.numbers)
    return [values.astype(np.float32) for values in factors]


def _differences(rule: Rule, bars: Bars, residuals: np.ndarray) -> Rows:
    """Each energy less that of the last structure, atom for atom, as in a formation energy."""
    signals = bars.signals
    posterior = bars.calibration.posterior
    weights = np.c_[np.eye(len(residuals) - 1), -signals.sizes[:-1] / signals.sizes[-1]]
    weights = weights[[not bars.undetermined.of_sum(row).cause for row in weights]]
    weights = weights[abs(weights @ residuals) > 1e-9]
    loadings = posterior.loadings(signals.potential, signals.frames, signals.means)
    floors = posterior.factor(0.1) * np.linalg.norm(weights @ loadings, axis=1)
    totals = signals.totals(np.einsum("ak,as->aks", *_factors(rule, bars)))
    return Rows(abs(weights @ residuals), floors, abs(np.tensordot(weights, totals, 1)))


def _rows(rule: Rule, bars: Bars, errors: tuple) -> dict[str, Rows]:
    signals = bars.signals
    quantiles = bars.pooled
    terms = np.einsum("ak,as->aks", *_factors(rule, bars))
    totals = signals.totals(terms)
    determined = np.array([not bars.cause(index) for index in range(len(totals))])
    # By symmetry, some forces in an ideal lattice have no error at all.
    atoms = np.random.default_rng(0).permutation(np.flatnonzero(errors.force_errors > 1e-5))
    energy_bars = quantiles.energy_bars(bars.energy_scales, signals.sizes)
    force_bars = quantiles.force_bars(bars.force_scales, signals.numbers)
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
