"""How well bars describe errors. Arrays in, numbers out."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy import stats

LEVELS = np.linspace(0, 1, 100)
"""The stated coverages at which a calibration curve is taken."""


@dataclass(frozen=True)
class Coverage:
    """The share of errors inside their bars, with its 95% sampling interval."""

    coverage: float
    low: float
    high: float
    count: int
    """Energies, atoms, or structures if all their atoms must be covered."""
    effective_count: float
    """As many independent errors would give this interval. Atoms of a structure are not."""

    @classmethod
    def of(cls, covered: np.ndarray, owners: np.ndarray) -> Coverage:
        """Return Wilson's interval, with structures (``owners``) as the independent units."""
        sizes = np.bincount(owners)
        hits = np.bincount(owners, covered)
        share = covered.mean()
        count = float(np.count_nonzero(sizes))
        if count > 1 and 0 < share < 1:
            variance = np.sum((hits - share * sizes) ** 2) / len(covered) ** 2 * count / (count - 1)
            count = float(np.clip(share * (1 - share) / max(variance, 1e-300), count, len(covered)))
        room = 1.959964**2 / count
        centre = share + room / 2
        half = np.sqrt(room * share * (1 - share) + room**2 / 4)
        low, high = np.clip(np.array([centre - half, centre + half]) / (1 + room), 0, 1).tolist()
        return cls(float(share), low, high, len(covered), count)

    def chance(self, alpha: float, calibration_ratio: float) -> float:
        """Return how likely so low a coverage is for valid bars, from chance in both sets.

        ``calibration_ratio`` is the size of the calibration set over that of the test set.
        """
        count = round(self.effective_count)
        scores = self.effective_count * calibration_ratio + 1
        hits = round(self.coverage * count)
        return float(stats.betabinom.cdf(hits, count, (1 - alpha) * scores, alpha * scores))


def pinball_loss(errors: np.ndarray, bars: np.ndarray, alpha: float) -> float:
    """Return the loss that the true 1 - α quantile of each absolute error would minimise."""
    return float(np.mean(np.maximum((1 - alpha) * (errors - bars), alpha * (bars - errors))))


def rank_correlation(errors: np.ndarray, bars: np.ndarray) -> float:
    """Return Spearman's ρ, or 0 if either does not vary."""
    if np.ptp(bars) <= 1e-12 * bars.max() or np.ptp(errors) == 0:
        return 0.0
    return float(stats.spearmanr(errors, bars).statistic)


def miscalibration_area(stated: np.ndarray, observed: np.ndarray) -> float:
    """Return the area between the diagonal and the line through these points."""
    before = (observed - stated)[:-1]
    after = (observed - stated)[1:]
    spans = abs(before) + abs(after)
    # Where the line crosses the diagonal, there are two triangles.
    crossed = (before**2 + after**2) / np.maximum(spans, 1e-300)
    return float(np.sum(np.diff(stated) * np.where(before * after < 0, crossed, spans)) / 2)


def sampling_floor(calibration: int, test: int) -> float:
    """Return the mean miscalibration area of perfect conformal bars, with sets of these sizes."""
    return 0.31 * (1 / calibration + 1 / test) ** 0.5
