"""Statistics that say how well error bars describe the true errors.

They are coverage, pinball loss, rank correlation and miscalibration area. All work on plain arrays.
Bars are meant to cover a share 1 - α of the errors.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

LEVELS = np.linspace(0, 1, 100)
"""The stated coverages at which a calibration curve is taken."""
NORMAL_QUANTILE_95 = 1.959964
"""A normal variable lies within this many standard deviations of its mean 95% of the time."""
TINY = 1e-300
"""A floor on denominators, which avoids a division by zero."""
CONSTANT_BAR_TOLERANCE = 1e-12
"""Bars whose range is below this share of the largest differ only by rounding."""
MEAN_BINOMIAL_DEVIATION = 0.31
"""The mean of sqrt(2 p (1 - p) / π) over p from 0 to 1. Divided by sqrt(n), it is the mean distance
between a coverage p and its estimate from n samples."""


@dataclass(frozen=True)
class Coverage:
    """The share of errors inside their bars, with its 95% sampling interval."""

    coverage: float
    low: float
    """The lower end of the interval."""
    high: float
    """The upper end of the interval."""
    count: int
    """How many were counted: energies, atoms, or structures if all their atoms must be covered."""
    effective_count: float
    """How many independent errors would give this interval. It can be below ``count``, since the
    atoms of one structure are correlated."""

    @classmethod
    def of(cls, covered: np.ndarray, owners: np.ndarray) -> Coverage:
        """Return the coverage with Wilson's score interval, taking structures as independent.

        ``covered`` (n,) tells whether each error lies inside its bar, and ``owners`` (n,) is the
        index of the structure that it belongs to.
        """
        share = covered.mean()
        effective_count = _effective_count(covered, owners, share)
        z2_over_n = NORMAL_QUANTILE_95**2 / effective_count
        centre = share + z2_over_n / 2
        half_width = np.sqrt(z2_over_n * share * (1 - share) + z2_over_n**2 / 4)
        ends = np.array([centre - half_width, centre + half_width]) / (1 + z2_over_n)
        low, high = np.clip(ends, 0, 1).tolist()
        return cls(float(share), low, high, len(covered), effective_count)

    def chance(self, alpha: float, calibration_ratio: float) -> float:
        """Return the probability that valid conformal bars would cover this little, or less.

        The number of covered errors is beta-binomial, since both the calibration set and the test
        set are random samples. ``calibration_ratio`` is the size of the first over the second.
        """
        count = round(self.effective_count)
        scores = self.effective_count * calibration_ratio + 1
        hits = round(self.coverage * count)
        return float(stats.betabinom.cdf(hits, count, (1 - alpha) * scores, alpha * scores))


def _effective_count(covered: np.ndarray, owners: np.ndarray, share: float) -> float:
    """Return the binomial sample size that has the variance seen between the structures.

    It lies between the number of structures and the number of errors.
    """
    sizes = np.bincount(owners)
    hits = np.bincount(owners, covered)
    structures = float(np.count_nonzero(sizes))
    if not (structures > 1 and 0 < share < 1):
        return structures
    squared_deviations = np.sum((hits - share * sizes) ** 2)
    variance = squared_deviations / len(covered) ** 2 * structures / (structures - 1)
    return float(np.clip(share * (1 - share) / max(variance, TINY), structures, len(covered)))


def pinball_loss(errors: np.ndarray, bars: np.ndarray, alpha: float) -> float:
    """Return the mean quantile loss of the bars, in the unit of the absolute errors.

    It is max((1 - α)(error - bar), α(bar - error)), and is least when each bar is the true 1 - α
    quantile of its error.
    """
    return float(np.mean(np.maximum((1 - alpha) * (errors - bars), alpha * (bars - errors))))


def rank_correlation(errors: np.ndarray, bars: np.ndarray) -> float:
    """Return Spearman's ρ between the errors and their bars, or 0 if either does not vary."""
    if np.ptp(bars) <= CONSTANT_BAR_TOLERANCE * bars.max() or np.ptp(errors) == 0:
        return 0.0
    return float(stats.spearmanr(errors, bars).statistic)


def miscalibration_area(stated: np.ndarray, observed: np.ndarray) -> float:
    """Return the area between the diagonal and the curve of observed against stated coverage."""
    left_gaps = (observed - stated)[:-1]
    right_gaps = (observed - stated)[1:]
    # Each segment encloses a trapezoid, or two triangles if it crosses the diagonal. These are
    # twice the mean height of either shape.
    trapezoids = abs(left_gaps) + abs(right_gaps)
    triangles = (left_gaps**2 + right_gaps**2) / np.maximum(trapezoids, TINY)
    doubled_heights = np.where(left_gaps * right_gaps < 0, triangles, trapezoids)
    return float(np.sum(np.diff(stated) * doubled_heights) / 2)


def sampling_floor(calibration: int, test: int) -> float:
    """Return the mean miscalibration area of perfect conformal bars, with sets of these sizes."""
    return MEAN_BINOMIAL_DEVIATION * (1 / calibration + 1 / test) ** 0.5
