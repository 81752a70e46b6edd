"""The effective sample size of a correlated time series, such as the frames of an MD run."""

from __future__ import annotations

import numpy as np


def independent_count(series: np.ndarray) -> np.ndarray:
    """Return how many independent values (K,) each column of a series (T, K) amounts to.

    This is T divided by the integrated autocorrelation time. The autocorrelations are summed in
    pairs up to the first pair that is negative, as Geyer does. A constant series counts as T.

    >>> independent_count(np.repeat([0.0, 1, 0, 1], 25)[:, None]).round()
    array([7.])
    """
    count = len(series)
    centred = series - series.mean(axis=0)
    power = abs(np.fft.rfft(centred, 2 * count, axis=0)) ** 2
    covariances = np.fft.irfft(power, axis=0) / count
    whole_pairs = covariances[: count // 2 * 2]
    pairs = whole_pairs[::2] + whole_pairs[1::2]
    is_before_first_negative = np.cumprod(pairs > 0, axis=0)
    variance = covariances[0]
    integrated = 2 * (pairs * is_before_first_negative).sum(axis=0) - variance
    tiny = 1e-300  # avoids 0 / 0 for a constant series
    return count * (variance + tiny) / (np.maximum(integrated, variance) + tiny)
