"""The statistics of a correlated time series, such as the frames of an MD run."""

from __future__ import annotations

import numpy as np
from scipy import stats

VALUES_PER_DEGREE_OF_FREEDOM = 3.0
"""A sampling error uses Student's t, with one degree of freedom for this many independent values.
Their number is itself an estimate. The value was set by hand."""
EQUILIBRATION_CUTS = np.linspace(0.05, 0.5, 10)
"""The shares of a run that are tried as its equilibration. No start is ever typical."""
FEWEST_INDEPENDENT = 8
"""A series with fewer independent values cannot be told from a drift. A straight line has four."""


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


def sampling_error(series: np.ndarray, alpha: float) -> np.ndarray:
    """Return the half-width (K,) of the 1 − α interval on the means of a time series (T, K)."""
    independent = independent_count(series)
    degrees_of_freedom = np.maximum(independent / VALUES_PER_DEGREE_OF_FREEDOM, 1)
    factor = stats.t.ppf(1 - alpha / 2, degrees_of_freedom)
    return factor * series.std(axis=0) / np.sqrt(independent)


def equilibration_length(series: np.ndarray) -> int | None:
    """Return how many first rows of a series (T, K) to leave out, or None if it never settles.

    It is the cut that leaves the most independent values, since a drift makes the rest look
    correlated (Chodera, J. Chem. Theory Comput. 12, 1799; cited from memory).
    """
    cuts = np.ceil(EQUILIBRATION_CUTS * len(series)).astype(int)
    counts = [independent_count(series[cut:]).min() for cut in cuts]
    return int(cuts[np.argmax(counts)]) if max(counts) >= FEWEST_INDEPENDENT else None
