"""The figures by which bars are judged outside the calibration data."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

COVERED = 0.8
FAR_OFF = 5.0


class Judged(NamedTuple):
    """The errors of one set, and their bars."""

    errors: np.ndarray
    bars: np.ndarray


def figures(sets: Sequence[Judged]) -> str:
    """Describe the sets, each of which weighs alike. An infinite bar counts as a miss."""
    covered = sum(np.mean((e <= bars) & np.isfinite(bars)) >= COVERED for e, bars in sets)
    far_off = np.mean([np.mean(errors > FAR_OFF * bars) for errors, bars in sets])
    width = np.median([np.median(bars) / np.median(errors) for errors, bars in sets])
    return f"{covered} of {len(sets)} ({covered / len(sets):.0%}), {far_off:.1%}, {width:.1f}"
