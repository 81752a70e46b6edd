"""The correction of a free energy towards the reference, from the labels of random frames.

Let δ be the reference's energy less the model's, on frames of the model's run in one state. The
reference's free energy of that state is then higher by

    ΔF ≈ ⟨δ⟩ − Var(δ) / 2kT

which is exact if δ is normal. Energies are in eV, and L counts the labels.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import softmax

from ase_uq.dynamics.coordinates import FULL_TURN, Coordinate
from ase_uq.runtime.threads import one_blas_thread


@dataclass(frozen=True)
class GapSettings:
    """What the correction assumes. The values were set by hand."""

    largest_scatter: float = 2.0
    """kT. If δ scatters by more, the reference would visit other frames than the model does."""
    lengths: tuple[float, ...] = (0.1, 0.2, 0.4, 0.8)
    """The lengths over which ⟨δ⟩ may change along a coordinate, as shares of the labels' range."""
    amplitudes: tuple[float, ...] = (0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 64.0)
    """By how much it may change, in units of the scatter of δ. It is never taken to be constant."""


GAPS = GapSettings()


class Shift(NamedTuple):
    """A correction in eV, with the half-width of its interval. Either may be an array."""

    value: Any
    error: Any


def shift_of_state(gaps: np.ndarray, thermal_energy: float, alpha: float) -> Shift:
    """Return ΔF of one state, from δ (L,) of independent frames at the temperature kT."""
    count = len(gaps)
    squares = (gaps - gaps.mean()) ** 2 * count / (count - 1)
    terms = gaps - squares / (2 * thermal_energy)
    error = stats.t.ppf(1 - alpha / 2, count - 1) * terms.std(ddof=1) / math.sqrt(count)
    is_sound = gaps.std(ddof=1) <= GAPS.largest_scatter * thermal_energy
    return Shift(terms.mean(), error if is_sound else np.inf)


class ShiftAlongCoordinate:
    """ΔF as a smooth function of a coordinate, from δ (L,) at the ``values`` (L,) of that.

    It is a mixture of Gaussian processes of several lengths and amplitudes, each weighted by its
    likelihood. So a few labels need not tell which of them is right.
    """

    def __init__(
        self, coordinate: Coordinate, values: np.ndarray, gaps: np.ndarray, thermal_energy: float
    ) -> None:
        self._coordinate = coordinate
        self._values = values
        span = np.abs(coordinate.gap(values, values[:, None])).max()
        self._kinds = list(product(span * np.array(GAPS.lengths), GAPS.amplitudes))
        with one_blas_thread:
            self._inverses = np.array([self._inverse(*kind) for kind in self._kinds])
            residuals = self._fit(gaps)
            self._fit(gaps - residuals**2 / (2 * thermal_energy))
        self.scatter = float(np.sqrt(np.mean(residuals**2)))
        """The standard deviation of δ at one value of the coordinate."""
        self._is_sound = self.scatter <= GAPS.largest_scatter * thermal_energy

    def difference(self, final: np.ndarray, initial: float, alpha: float) -> Shift:
        """Return ΔF at the ``final`` values (P,), less that at the ``initial`` one."""
        means = []
        variances = []
        points = np.append(final, initial)
        for kind, inverse, noise in zip(self._kinds, self._inverses, self._noises, strict=True):
            to_labels = self._kernel(points, self._values, *kind)
            to_labels = to_labels[:-1] - to_labels[-1]
            prior = 2 * (kind[1] ** 2 - self._kernel(final, points[-1:], *kind)[:, 0])
            means.append(to_labels @ inverse @ self._targets)
            variances.append(noise * (prior - ((to_labels @ inverse) * to_labels).sum(axis=1)))
        mean = self._weights @ means
        variance = np.maximum(self._weights @ (variances + (means - mean) ** 2), 0)
        factor = stats.t.ppf(1 - alpha / 2, len(self._values) - 1)
        error = factor * np.sqrt(variance) if self._is_sound else np.full(len(final), np.inf)
        return Shift(mean, error)

    def _kernel(
        self, rows: np.ndarray, columns: np.ndarray, length: float, amplitude: float
    ) -> np.ndarray:
        """Return the prior covariance of ⟨δ⟩, in units of the variance of the scatter."""
        distances = rows[:, None] - columns
        if self._coordinate.is_periodic:  # the chord of the circle
            distances = FULL_TURN / np.pi * np.sin(np.pi * distances / FULL_TURN)
        return amplitude**2 * np.exp(-((distances / length) ** 2) / 2)

    def _covariance(self, length: float, amplitude: float) -> np.ndarray:
        kernel = self._kernel(self._values, self._values, length, amplitude)
        return kernel + np.eye(len(kernel))

    def _inverse(self, length: float, amplitude: float) -> np.ndarray:
        """Return the inverse covariance (L, L) of the labels, whose common level may be any."""
        inverse = np.linalg.inv(self._covariance(length, amplitude))
        sums = inverse.sum(axis=1)
        return inverse - np.outer(sums, sums) / sums.sum()

    def _fit(self, targets: np.ndarray) -> np.ndarray:
        """Weight the processes for these targets (L,), and return the scatter about the fit."""
        self._targets = targets - targets.mean()
        freedom = len(targets) - 1
        solved = self._inverses @ self._targets
        self._noises = np.maximum(solved @ self._targets / freedom, 1e-300)
        # Each inverse has one eigenvalue of zero, that of the common level.
        log_determinants = np.log(np.linalg.eigvalsh(self._inverses)[:, 1:]).sum(axis=1)
        self._weights = softmax((log_determinants - freedom * np.log(self._noises)) / 2)
        return self._weights @ (solved / np.sqrt(np.diagonal(self._inverses, axis1=1, axis2=2)))
