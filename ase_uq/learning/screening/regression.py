"""Predicting the reference's value for every candidate of a screening, from a few labels.

A Gaussian process learns what the labels differ by from the model. Its kernel is a constant plus a
weighted sum of K parts: a linear one for each group of features, and Matérn 3/2 ones for the groups
that describe the geometry. The weights maximise the labels' likelihood, so a part that explains
nothing drops out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.optimize import minimize
from scipy.stats import t as student

from ase_uq.learning.screening.candidates import Candidates
from ase_uq.learning.storage.choices import StoredChoices

NONLINEAR_FEATURES = ("distances", "latents")
"""The groups of features that get Matérn parts."""
CANDIDATES_PER_CHUNK = 5000
"""This many candidates are predicted at once, which bounds the memory."""


@dataclass(frozen=True)
class ScreeningRegressionSettings(StoredChoices):
    """The Gaussian process of a screening. Values with no reason given were set by hand."""

    length_scales: tuple[float, ...] = (0.25, 1.0)
    """One Matérn part for each, as shares of the typical distance between two candidates."""
    log_weight_deviation: float = 4.0
    """The standard deviation of the prior on the logarithm of each weight, around equal weights."""
    log_weight_bounds: tuple[float, ...] = (-18.0, 6.0)
    """The lowest and the highest value of that logarithm."""
    least_noise: float = 1e-8
    """The share of the weights' sum that is added to the noise, to keep the kernel invertible."""
    fewest_labels: int = 3
    """With fewer labels nothing is fitted, and the model's values stand."""
    max_labels: int = 400
    """Only this many of the latest labels are fitted, which bounds the cost."""
    least_variation: float = 1e-6
    """A group of features is left out if it varies by less than this share of its largest value."""
    degrees_of_freedom: int = 5
    """Errors follow Student's t with these, since the standard deviations are themselves rough."""


class Forecast(NamedTuple):
    """What the reference's value is expected to be, for each of S candidates."""

    means: np.ndarray
    deviations: np.ndarray
    """Standard deviations. They are zero with a label, and else infinite if nothing was fitted."""
    degrees_of_freedom: int
    """Those of the t distribution that the errors are taken to follow."""

    def chance_under(self, threshold: float) -> np.ndarray:
        """Return the probability (S,) that each candidate's value is under a threshold."""
        scores = (threshold - self.means) / (self.deviations + 1e-12)
        return student.cdf(scores, df=self.degrees_of_freedom)


class Regression:
    """The Gaussian process over one set of candidates. It is fitted anew for each `forecast`."""

    def __init__(self, candidates: Candidates, settings: ScreeningRegressionSettings) -> None:
        self._predicted = candidates.predicted
        self._settings = settings
        self._features = {}
        """Each group that varies, centred and scaled to a mean squared length of 1."""
        for name, values in candidates.features.items():
            centred = values - values.mean(axis=0)
            length = np.sqrt(np.mean(centred**2) * values.shape[1])
            if length > settings.least_variation * abs(values).max():
                self._features[name] = centred / length

    def forecast(self, true_values: Mapping[int, float]) -> Forecast:
        """Predict all candidates, given the reference's values of some by their index."""
        settings = self._settings
        means = self._predicted.copy()
        deviations = np.full(len(means), np.inf)
        fitted = np.array(list(true_values), dtype=int)[-settings.max_labels :]
        if len(fitted) >= settings.fewest_labels:
            errors = np.array([true_values[index] for index in fitted]) - means[fitted]
            corrections, deviations = self._predict_errors(fitted, errors)
            means += corrections
        means[list(true_values)] = list(true_values.values())
        deviations[list(true_values)] = 0
        return Forecast(means, deviations, settings.degrees_of_freedom)

    def _predict_errors(
        self, labelled: np.ndarray, errors: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Fit the model's errors on some candidates. Return their means and deviations on all."""
        scale = errors.std() + 1e-9
        targets = (errors - errors.mean()) / scale
        parts = self._kernel_parts(labelled, labelled)
        weights = _likeliest_weights(parts, targets, self._settings)
        part_weights = weights[:-1]
        noise = weights[-1]
        factor = cho_factor(_covariance(parts, weights, self._settings.least_noise))
        inverse = cho_solve(factor, np.eye(len(labelled)))
        coefficients = cho_solve(factor, targets)
        # Leave-one-out errors that are larger than the process expects widen all deviations.
        widening = max(np.sqrt(np.mean(coefficients**2 / np.diag(inverse))), 1.0)

        count = len(self._predicted)
        means = np.empty(count)
        deviations = np.empty(count)
        for start in range(0, count, CANDIDATES_PER_CHUNK):
            chunk = np.arange(start, min(start + CANDIDATES_PER_CHUNK, count))
            # The 1 is the kernel's constant part.
            cross = 1 + np.tensordot(part_weights, self._kernel_parts(chunk, labelled), 1)
            prior_variances = 1 + part_weights @ self._kernel_diagonals(chunk) + noise
            explained = np.sum(cross @ inverse * cross, axis=1)
            variances = np.maximum(prior_variances - explained, noise)
            means[chunk] = errors.mean() + scale * cross @ coefficients
            deviations[chunk] = scale * widening * np.sqrt(variances)
        return means, deviations

    def _kernel_parts(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the parts (K, rows, columns) of the kernel between two lists of candidates."""
        parts = []
        for name, values in self._features.items():
            one = values[rows].astype(float)
            other = values[columns].astype(float)
            products = one @ other.T
            parts.append(products)
            if name not in NONLINEAR_FEATURES:
                continue
            squares = np.sum(one**2, axis=1)[:, None] + np.sum(other**2, axis=1) - 2 * products
            for length in self._settings.length_scales:
                # Matérn's factor is 3, and the mean squared distance of two candidates is 2.
                x = np.sqrt(1.5 * np.maximum(squares, 0)) / length
                parts.append((1 + x) * np.exp(-x))
        return np.array(parts).reshape(-1, len(rows), len(columns))

    def _kernel_diagonals(self, rows: np.ndarray) -> np.ndarray:
        """Return the parts (K, rows) of the kernel between each candidate and itself."""
        parts = []
        for name, values in self._features.items():
            parts.append(np.sum(values[rows].astype(float) ** 2, axis=1))
            if name in NONLINEAR_FEATURES:
                parts += [np.ones(len(rows)) for _ in self._settings.length_scales]
        return np.array(parts).reshape(-1, len(rows))


def _covariance(parts: np.ndarray, weights: np.ndarray, least_noise: float) -> np.ndarray:
    """Return the labels' covariance, for weights (K + 1,) whose last is the noise's variance."""
    noise = weights[-1] + least_noise * weights.sum()
    return 1 + np.tensordot(weights[:-1], parts, 1) + noise * np.eye(parts.shape[1])


def _likeliest_weights(
    parts: np.ndarray, targets: np.ndarray, settings: ScreeningRegressionSettings
) -> np.ndarray:
    """Return the most probable weights (K + 1,) of the kernel's parts and, last, of the noise."""
    count = len(parts) + 1
    equal_logs = np.full(count, -np.log(count))

    def negative_log_posterior(logs: np.ndarray) -> tuple[float, np.ndarray]:
        """Return its value, and its gradient by the logarithms of the weights."""
        weights = np.exp(logs)
        prior_gradient = (logs - equal_logs) / settings.log_weight_deviation**2
        factor = cho_factor(_covariance(parts, weights, settings.least_noise))
        inverse = cho_solve(factor, np.eye(len(targets)))
        coefficients = inverse @ targets
        log_determinant = 2 * np.log(np.diag(factor[0])).sum()
        value = targets @ coefficients + log_determinant + prior_gradient @ (logs - equal_logs)
        by_covariance = inverse - np.outer(coefficients, coefficients)
        by_weight = np.append(np.tensordot(parts, by_covariance, 2), np.trace(by_covariance))
        return value / 2, weights * by_weight / 2 + prior_gradient

    bounds = [settings.log_weight_bounds] * count
    best = minimize(negative_log_posterior, equal_logs, jac=True, method="L-BFGS-B", bounds=bounds)
    return np.exp(best.x)
