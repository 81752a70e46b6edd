"""How much a time series is worth."""

from __future__ import annotations

import numpy as np


def independent_count(series: np.ndarray) -> np.ndarray:
    """Return how many independent values (K,) each column of a series (T, K) amounts to.

    Its autocorrelations are summed in pairs up to the first pair that is negative, as Geyer does.

    >>> independent_count(np.repeat([0.0, 1, 0, 1], 25)[:, None]).round()
    array([7.])
    """
    count = len(series)
    centred = series - series.mean(axis=0)
    power = abs(np.fft.rfft(centred, 2 * count, axis=0)) ** 2
    covariances = np.fft.irfft(power, axis=0) / count
    whole_pairs = covariances[: count // 2 * 2]
    pairs = whole_pairs[::2] + whole_pairs[1::2]
    total = 2 * (pairs * np.cumprod(pairs > 0, axis=0)).sum(axis=0) - covariances[0]
    return count * (covariances[0] + 1e-300) / (np.maximum(total, covariances[0]) + 1e-300)
