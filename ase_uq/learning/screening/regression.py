"""A better model of the quantity: a Gaussian process on what the labels differ by from the model.

Its kernel is a sum of a linear and a curved part for each kind of feature. The labels choose the
weights, by their likelihood, so a part that explains nothing drops out.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.stats import t as student

from ase_uq.learning.screening.candidates import Candidates

CURVED, LENGTHS = ("distances", "latents"), (0.25, 1.0)
"""The features with curved parts, and their lengths as shares of the usual gap between two."""
VAGUENESS, LEAST_NOISE, CHUNK, MOST_LABELS = 4.0, 1e-8, 5000, 400
"""The spread of the logarithm of a weight, the least share of noise, the candidates that are
predicted at once, and the latest labels that are fitted."""


class Belief(NamedTuple):
    """For S candidates."""

    means: np.ndarray
    deviations: np.ndarray
    """Zero for those with a label."""

    def chance_under(self, threshold: float) -> np.ndarray:
        """Return (S,), with long tails, since the deviations are themselves rough."""
        return student.cdf((threshold - self.means) / (self.deviations + 1e-12), df=5)


class Regression:
    def __init__(self, candidates: Candidates) -> None:
        self._predicted = candidates.predicted
        self._features = {}
        for name, values in candidates.features.items():
            centred = values - values.mean(axis=0)
            if (size := np.sqrt(np.mean(centred**2) * values.shape[1])) > 1e-6 * abs(values).max():
                self._features[name] = centred / size

    def belief(self, truths: Mapping[int, float]) -> Belief:
        """Return what to expect of each candidate, given the true values of some by their index."""
        means = self._predicted.copy()
        deviations = np.full(len(self._predicted), np.inf)
        rows = np.array(list(truths), dtype=int)[-MOST_LABELS:]
        left = np.array([truths[row] for row in rows]) - means[rows]
        if len(rows) > 2:
            unit = left.std() + 1e-9
            parts = self._parts(rows, rows)
            targets = (left - left.mean()) / unit
            weights = _weights(parts, targets)
            factor = cho_factor(_covariance(parts, weights))
            inverse = cho_solve(factor, np.eye(len(rows)))
            fitted = cho_solve(factor, targets)
            # Each label is left out in turn. Errors larger than expected widen all deviations.
            stretch = max(np.sqrt(np.mean(fitted**2 / np.diag(inverse))), 1.0)
            for start in range(0, len(means), CHUNK):
                some = np.arange(start, min(start + CHUNK, len(means)))
                cross = 1 + np.tensordot(weights[:-1], self._parts(some, rows), 1)
                prior = 1 + weights[:-1] @ self._own_parts(some) + weights[-1]
                variances = np.maximum(prior - np.sum(cross @ inverse * cross, axis=1), weights[-1])
                means[some] += left.mean() + unit * cross @ fitted
                deviations[some] = unit * stretch * np.sqrt(variances)
        means[list(truths)] = list(truths.values())
        deviations[list(truths)] = 0
        return Belief(means, deviations)

    def _parts(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the parts of the kernel, (K, rows, columns)."""
        parts = []
        for name, values in self._features.items():
            one = values[rows].astype(float)
            other = values[columns].astype(float)
            parts.append(products := one @ other.T)
            squares = np.sum(one**2, axis=1)[:, None] + np.sum(other**2, axis=1) - 2 * products
            for length in LENGTHS if name in CURVED else ():
                gaps = np.sqrt(1.5 * np.maximum(squares, 0)) / length
                parts.append((1 + gaps) * np.exp(-gaps))
        return np.array(parts).reshape(-1, len(rows), len(columns))

    def _own_parts(self, rows: np.ndarray) -> np.ndarray:
        """Return their diagonals (K, rows)."""
        parts = []
        for name, values in self._features.items():
            parts.append(np.sum(values[rows].astype(float) ** 2, axis=1))
            parts += [np.ones(len(rows))] * len(LENGTHS) * (name in CURVED)
        return np.array(parts).reshape(-1, len(rows))


def _covariance(parts: np.ndarray, weights: np.ndarray) -> np.ndarray:
    noise = weights[-1] + LEAST_NOISE * weights.sum()
    return 1 + np.tensordot(weights[:-1], parts, 1) + noise * np.eye(parts.shape[1])


def _weights(parts: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return the likeliest weights (K + 1,), with that of the noise last."""
    usual = np.full(len(parts) + 1, -np.log(len(parts) + 1))

    def misfit(logarithms: np.ndarray) -> tuple[float, np.ndarray]:
        weights = np.exp(logarithms)
        pull = (logarithms - usual) / VAGUENESS**2
        factor = cho_factor(_covariance(parts, weights))
        inverse = cho_solve(factor, np.eye(len(targets)))
        slopes = inverse - np.outer(fitted := inverse @ targets, fitted)
        value = (
            targets @ fitted + 2 * np.log(np.diag(factor[0])).sum() + pull @ (logarithms - usual)
        )
        by_weight = np.append(np.tensordot(parts, slopes, 2), np.trace(slopes))
        return value / 2, weights * by_weight / 2 + pull

    bounds = [(-18, 6)] * len(usual)
    return np.exp(minimize(misfit, usual, jac=True, method="L-BFGS-B", bounds=bounds).x)
