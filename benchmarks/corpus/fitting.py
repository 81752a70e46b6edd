"""Fits the weights of the rule that estimates errors outside the calibration data.

The rule's estimate is Σ weight · excess(signal) · size; see `ase_uq.uncertainty.rule`. A bar is the
larger of that estimate and its floor, the conformal bar. The fit minimises the pinball loss, as in
quantile regression, of the logarithm of the bar. All families of the corpus weigh alike, and so do
the sets or runs within each. No weight can fall below zero.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ase_uq.guard.tolerance import TAIL
from ase_uq.uncertainty.rule import OUTPUTS, SIZES, Formula
from corpus.dynamics import TOLERANCE
from corpus.measuring import INSIDE, Rows, Watched

Sets = list[tuple[str, str, Rows]]
"""Sets of structures, each as its family, its name, and its errors with their terms."""
Terms = list[tuple[str, str, float]]
"""The terms of one output of the rule, each as a signal, a size and a weight."""
HARMLESS_ERROR = TOLERANCE / 3
"""eV/Å. A run whose true force errors stay below this is good, and no guard should stop it."""


@dataclass(frozen=True)
class RuleFitSettings:
    """The losses by which the rule is fitted. The values were set by hand."""

    kink_width: float = 0.05
    """The pinball loss is rounded over this range of log(error / bar), so that it has a slope."""
    error_offset: float = 0.1
    """This share of its floor is added to each error, since an error of zero has no logarithm."""
    guard_tolerances: tuple[float, ...] = (0.25, 0.35, 0.5, 0.7, 1.0)
    """eV/Å. A guard should stop a run in time at each of these tolerances."""
    guard_level: float = 0.985
    """The quantile that the guard's loss aims at. Being late costs this, and early 1 - this."""
    false_alarm_cost: float = 0.1
    """The cost of an alarm in a good run, on the same scale."""
    shifted_set_weight: float = 0.25
    """The weight of all sets of structures in the guard's loss, where that of all runs is 1."""
    guard_margin: float = 1.5
    """A factor on the guard's fitted weights.

    It allows for the sudden errors of two atoms that collide, which nothing announces a step ahead.
    """


FIT = RuleFitSettings()


def pinball(misses: np.ndarray, over: np.ndarray, under: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the rounded pinball loss of each miss, log(error / bar), and its slope.

    ``over`` is the cost per unit of an error that is over its bar, and ``under`` of one under it.
    """
    rounded = np.hypot(misses, FIT.kink_width)
    mean = (over + under) / 2
    half_gap = (over - under) / 2
    return mean * rounded + half_gap * misses, mean * misses / rounded + half_gap


def fitted_terms(formula: Formula, output: str, sets: Sets, level: float, narrow: float) -> Terms:
    """Fit one output of the rule, so that about the share ``level`` of errors lie in their bars.

    ``narrow`` is the cost of doubling the bars in distribution, which a logarithm hardly notices.
    """
    families, labels, set_rows = zip(*sets, strict=True)
    errors, floors, terms = map(np.concatenate, zip(*set_rows, strict=True))
    counts = np.array([len(rows.errors) for rows in set_rows])
    row_weights = np.repeat(_family_weights(families) / counts, counts)
    inverse_usual_bars = [
        1 / rows.conformal.mean() if label == INSIDE else 0.0
        for label, rows in zip(labels, set_rows, strict=True)
    ]
    widening_costs = narrow * row_weights * np.repeat(inverse_usual_bars, counts)
    signals, sizes = _term_indices(formula, output)
    design = terms[:, signals, sizes].astype(float)
    targets = np.log(errors + FIT.error_offset * floors)

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        bars = np.maximum(design @ weights, floors)
        losses, slopes = pinball(targets - np.log(bars), level, 1 - level)
        by_estimate = (widening_costs - row_weights * slopes / bars) * (bars > floors)
        return row_weights @ losses + widening_costs @ (bars - floors), by_estimate @ design

    start = [_weight_if_alone(errors, term) for term in design.T]
    return _as_terms(formula, output, _positive_minimum(loss, start))


def _weight_if_alone(errors: np.ndarray, term: np.ndarray) -> float:
    """Return the weight with which this one term would match the typical error."""
    if not term.any():
        return 1e-9  # as good as zero, but it has a logarithm
    return np.median(errors[term > 0] / term[term > 0])


class _GuardExample(NamedTuple):
    """T frames that a guard sees in turn, and the errors that it should expect by certain steps."""

    design: np.ndarray
    """(T, atoms, terms): the value of each term before it is weighted."""
    floors: np.ndarray
    """(T,): the largest force error that the guard expects without the rule, in eV/Å."""
    steps: np.ndarray
    """The step by which each of the targets should have been expected."""
    targets: np.ndarray
    """Force errors in eV/Å."""
    costs: tuple[float, float]
    """The cost of expecting less than a target, and that of expecting more."""

    @classmethod
    def of(
        cls, design: np.ndarray, floors: np.ndarray, errors: np.ndarray, rising: bool
    ) -> _GuardExample:
        """Set the targets from each frame's largest true force error.

        If the errors are ``rising``, each tolerance should be expected by the step that exceeds it.
        Otherwise nothing is demanded, and only a false alarm has a cost.
        """
        largest_so_far = np.maximum.accumulate(errors)
        tolerances = np.array(FIT.guard_tolerances)
        exceeded = tolerances[largest_so_far[-1] > tolerances]
        if rising and exceeded.size:
            steps = np.searchsorted(largest_so_far, exceeded)
            return cls(design, floors, steps, exceeded, (FIT.guard_level, 1 - FIT.guard_level))
        last_step = np.array([len(errors) - 1])
        harmless = np.array([max(largest_so_far[-1], HARMLESS_ERROR)])
        return cls(design, floors, last_step, harmless, (0.0, FIT.false_alarm_cost))

    def loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the mean loss over the targets, and its gradient by the weights."""
        estimates = self.design @ weights.astype(np.float32)
        expected = np.maximum(estimates.max(axis=1), self.floors)
        # Up to each step, only the frame and the atom with the largest expected error count.
        frames = np.array([expected[: step + 1].argmax() for step in self.steps])
        losses, slopes = pinball(np.log(self.targets / expected[frames]), *self.costs)
        slopes = slopes * (expected[frames] > self.floors[frames]) / expected[frames]
        terms = self.design[frames, estimates[frames].argmax(axis=1)]
        return losses.mean(), -slopes @ terms / len(frames)


def fitted_guard(formula: Formula, runs: list[tuple[str, Watched]], sets: Sets) -> Terms:
    """Fit the guard's output of the rule, which is the largest force error to expect.

    Each run comes with its family. Each set of structures counts as if it were a single frame.
    """
    signals, sizes = _term_indices(formula, "worst")
    examples = []
    for _, run in runs:
        design = run.excesses[..., signals] * run.sizes[..., sizes]
        examples.append(_GuardExample.of(design, run.conformal, run.errors, run.heated))
    for _, _, rows in sets:
        floor = TAIL * rows.conformal.max(keepdims=True)
        error = rows.errors.max(keepdims=True)
        design = rows.terms[None, :, signals, sizes]
        examples.append(_GuardExample.of(design, floor, error, error[0] > TOLERANCE))
    run_weights = _family_weights([family for family, _ in runs])
    set_weights = _family_weights([family for family, _, _ in sets]) * FIT.shifted_set_weight
    example_weights = np.concatenate([run_weights, set_weights])

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        losses, slopes = zip(*(example.loss(weights) for example in examples), strict=True)
        return example_weights @ losses, example_weights @ slopes

    best = _positive_minimum(loss, np.ones(len(signals)))
    return _as_terms(formula, "worst", FIT.guard_margin * best)


def guarded(formula: Formula, runs: list[Watched]) -> tuple[np.ndarray, np.ndarray]:
    """Replay recorded runs under a guard with this formula.

    Return the largest true force error before the stop of each heated run that went wrong, and
    whether each good steady run finishes. A refused start counts as an infinite error.
    """
    reached = []
    finished = []
    weights = formula.weights[OUTPUTS.index("worst")]
    for run in runs:
        estimates = np.einsum("tnk,tns,ks->tn", run.excesses, run.sizes, weights).max(axis=1)
        alarms = np.maximum(run.conformal, estimates) > TOLERANCE
        trusted = run.errors[: alarms.argmax()] if alarms.any() else run.errors
        if run.heated and run.errors[-1] > TOLERANCE:
            reached.append(trusted.max() if len(trusted) else np.inf)
        elif not run.heated and run.errors.max() < HARMLESS_ERROR:
            finished.append(not alarms.any())
    return np.array(reached), np.array(finished)


def _family_weights(families: list[str]) -> np.ndarray:
    """Return a weight for each item, so that all families weigh alike and the sum is 1."""
    counts = Counter(families)
    return np.array([1 / counts[family] / len(counts) for family in families])


def _term_indices(formula: Formula, output: str) -> tuple[list[int], list[int]]:
    """Return the index of the signal, and that of the size, of each term of an output."""
    signals, sizes, _ = zip(*formula.terms[output], strict=True)
    all_signals = list(formula.signals)
    return [all_signals.index(signal) for signal in signals], [SIZES.index(size) for size in sizes]


def _positive_minimum(loss: Callable[[np.ndarray], tuple], start: list[float]) -> np.ndarray:
    """Minimise a loss over positive weights, by searching among their logarithms."""

    def by_logarithms(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(logarithms)
        value, slopes = loss(weights)
        return value, slopes * weights

    result = minimize(by_logarithms, np.log(start), jac=True, method="L-BFGS-B", tol=1e-7)
    return np.exp(result.x)


def _as_terms(formula: Formula, output: str, weights: np.ndarray) -> Terms:
    """Return the terms with their weights rounded, leaving out those that round to zero."""
    rounded = [float(f"{weight:.3g}") for weight in weights.round(4)]
    terms = zip(formula.terms[output], rounded, strict=True)
    return [(signal, size, weight) for (signal, size, _), weight in terms if weight]
