"""Fitting the weights of a rule, by the pinball loss of the logarithm of a bar.

Families weigh alike, and so do the sets or runs within each. No weight can fall below zero.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from ase_uq.guard.tolerance import TAIL
from ase_uq.uncertainty.rule import OUTPUTS, SIZES, Formula
from corpus.dynamics import TOLERANCE
from corpus.measuring import INSIDE, Rows, Watched

Sets = list[tuple[str, str, Rows]]
"""Each with its family and its name."""
Terms = list[tuple[str, str, float]]
TOLERANCES = np.array([0.25, 0.35, 0.5, 0.7, 1.0])
"""eV/Å. A guard should be in time for each."""
GUARD_LEVEL = 0.985
FALSE_ALARM = 0.1
"""Of the guard's pinball loss; and the cost of an alarm in a good run, where being late costs 1."""
GUARD_MARGIN = 1.5
"""For the sudden errors of two atoms that collide, which nothing announces a step ahead."""


def pinball(misses: np.ndarray, over: np.ndarray, under: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the loss and its slope, at these costs of an error over and under its bar."""
    rounded = np.hypot(misses, 0.05)
    mean = (over + under) / 2
    half_gap = (over - under) / 2
    return mean * rounded + half_gap * misses, mean * misses / rounded + half_gap


def fitted_terms(formula: Formula, output: str, sets: Sets, level: float, narrow: float) -> Terms:
    """Fit one output, so that about this share of the errors lie inside their bars.

    ``narrow`` is the cost of doubling the bars in distribution, which a logarithm hardly notices.
    """
    families, labels, rows = zip(*sets, strict=True)
    errors, floors, terms = map(np.concatenate, zip(*rows, strict=True))
    counts = np.array([len(own.errors) for own in rows])
    shares = np.repeat(_shares(families) / counts, counts)
    inside = [
        (label == INSIDE) / own.conformal.mean() for label, own in zip(labels, rows, strict=True)
    ]
    widening = narrow * shares * np.repeat(inside, counts)
    design = terms[:, *_places(formula, output)].astype(float)
    targets = np.log(errors + 0.1 * floors)  # an error of zero says nothing

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        bars = np.maximum(design @ weights, floors)
        losses, slopes = pinball(targets - np.log(bars), level, 1 - level)
        slopes = (widening - shares * slopes / bars) * (bars > floors)
        return shares @ losses + widening @ (bars - floors), slopes @ design

    start = [np.median(errors[x > 0] / x[x > 0]) if x.any() else 1e-9 for x in design.T]
    return _named(formula, output, _minimum(loss, start))


class _Watch(NamedTuple):
    """T frames that a guard sees in turn, and what it should have expected by some of them."""

    design: np.ndarray
    """(T, atoms, terms)."""
    floors: np.ndarray
    steps: np.ndarray
    targets: np.ndarray
    costs: tuple[float, float]
    """Of expecting less than a target, and more."""

    @classmethod
    def of(cls, design: np.ndarray, floors: np.ndarray, errors: np.ndarray, rising: bool) -> _Watch:
        so_far = np.maximum.accumulate(errors)
        if rising and (passed := TOLERANCES[so_far[-1] > TOLERANCES]).size:
            steps = np.searchsorted(so_far, passed)
            return cls(design, floors, steps, passed, (GUARD_LEVEL, 1 - GUARD_LEVEL))
        harmless = np.array([max(so_far[-1], TOLERANCE / 3)])
        return cls(design, floors, np.array([len(errors) - 1]), harmless, (0.0, FALSE_ALARM))

    def loss(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        estimates = self.design @ weights.astype(np.float32)
        expected = np.maximum(estimates.max(axis=1), self.floors)
        frames = np.array([expected[: step + 1].argmax() for step in self.steps])
        losses, slopes = pinball(np.log(self.targets / expected[frames]), *self.costs)
        slopes = slopes * (expected[frames] > self.floors[frames]) / expected[frames]
        terms = self.design[frames, estimates[frames].argmax(axis=1)]
        return losses.mean(), -slopes @ terms / len(frames)


def fitted_guard(formula: Formula, runs: list[tuple[str, Watched]], sets: Sets) -> Terms:
    """Fit the largest error of the runs so far, and of each shifted set as if it were one frame."""
    signals, sizes = _places(formula, "worst")
    watches = [
        _Watch.of(r.excesses[..., signals] * r.sizes[..., sizes], r.conformal, r.errors, r.heated)
        for _, r in runs
    ]
    for _, _, rows in sets:
        floor = TAIL * rows.conformal.max(keepdims=True)
        error = rows.errors.max(keepdims=True)
        design = rows.terms[None, :, signals, sizes]
        watches.append(_Watch.of(design, floor, error, error[0] > TOLERANCE))
    shares = np.r_[_shares([own[0] for own in runs]), _shares([own[0] for own in sets]) / 4]

    def loss(weights: np.ndarray) -> tuple[float, np.ndarray]:
        losses, slopes = zip(*(watch.loss(weights) for watch in watches), strict=True)
        return shares @ losses, shares @ slopes

    return _named(formula, "worst", GUARD_MARGIN * _minimum(loss, np.ones(len(signals))))


def guarded(formula: Formula, runs: list[Watched]) -> tuple[np.ndarray, np.ndarray]:
    """Return the true error before each heated run's stop, and which of the good runs finish.

    A start that is refused for no true reason counts as infinitely late.
    """
    reached = []
    finished = []
    weights = formula.weights[OUTPUTS.index("worst")]
    for run in runs:
        estimates = np.einsum("tnk,tns,ks->tn", run.excesses, run.sizes, weights).max(axis=1)
        objects = np.maximum(run.conformal, estimates) > TOLERANCE
        trusted = run.errors[: objects.argmax()] if objects.any() else run.errors
        if run.heated and run.errors[-1] > TOLERANCE:
            reached.append(trusted.max() if len(trusted) else np.inf)
        elif not run.heated and run.errors.max() < TOLERANCE / 3:
            finished.append(not objects.any())
    return np.array(reached), np.array(finished)


def _shares(families: list[str]) -> np.ndarray:
    counts = Counter(families)
    return np.array([1 / counts[family] / len(counts) for family in families])


def _places(formula: Formula, output: str) -> tuple[list[int], list[int]]:
    signals, sizes, _ = zip(*formula.terms[output], strict=True)
    return list(map(list(formula.signals).index, signals)), list(map(SIZES.index, sizes))


def _minimum(loss: Callable[[np.ndarray], tuple], start: list[float]) -> np.ndarray:
    def by_logarithms(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        value, slopes = loss(weights := np.exp(logarithms))
        return value, slopes * weights

    return np.exp(minimize(by_logarithms, np.log(start), jac=True, method="L-BFGS-B", tol=1e-7).x)


def _named(formula: Formula, output: str, weights: np.ndarray) -> Terms:
    rounded = [float(f"{weight:.3g}") for weight in weights.round(4)]
    terms = zip(formula.terms[output], rounded, strict=True)
    return [(signal, size, weight) for (signal, size, _), weight in terms if weight]
