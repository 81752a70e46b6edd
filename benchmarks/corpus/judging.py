"""The figures by which bars are judged outside the calibration data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

COVERED = 0.8
"""A set of structures counts as covered if this share of its errors lie within their bars."""
FAR_OFF = 5.0
"""An error counts as far off if it is more than this many times its bar."""


class Judged(NamedTuple):
    """The absolute errors of one set of structures, and their bars."""

    errors: np.ndarray
    bars: np.ndarray


def figures(sets: Sequence[Judged]) -> str:
    """Return as text the sets that are covered, the errors that are far off, and the bars' width.

    The width is the median bar over the median error. All sets weigh alike, and an infinite bar
    counts as a miss.
    """
    coverages = [np.mean((errors <= bars) & np.isfinite(bars)) for errors, bars in sets]
    covered = sum(coverage >= COVERED for coverage in coverages)
    far_off = np.mean([np.mean(errors > FAR_OFF * bars) for errors, bars in sets])
    width = np.median([np.median(bars) / np.median(errors) for errors, bars in sets])
    return f"{covered} of {len(sets)} ({covered / len(sets):.0%}), {far_off:.1%}, {width:.1f}"
