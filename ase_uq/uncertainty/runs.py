"""Which calibration structures are independent of each other. The frames of one run are not."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from ase_uq.data.splitting import RUN_KEYS, looks_like_time_series
from ase_uq.uncertainty.conformal.quantile import scores_needed
from ase_uq.uncertainty.conformal.series import independent_count


def runs_of(frames: Sequence[Atoms]) -> np.ndarray | None:
    """Return each frame's run (S,), numbered from 0, or None if the frames come from no runs."""
    for key in RUN_KEYS:
        if all(key in atoms.info for atoms in frames):
            return np.unique([str(atoms.info[key]) for atoms in frames], return_inverse=True)[1]
    return np.zeros(len(frames), int) if looks_like_time_series(frames) else None


def independent_units(runs: np.ndarray, residuals: np.ndarray, alpha: float) -> np.ndarray:
    """Return the runs (S,) themselves, or blocks of time within them if there are too few.

    A block is as long as the signed energy errors (S,) of its run stay correlated.
    """
    if runs.max() + 1 >= (needed := scores_needed(alpha)):
        return runs
    units = np.empty_like(runs)
    first = 0
    for run in range(runs.max() + 1):
        rows = np.flatnonzero(runs == run)
        fewest = np.ceil(needed * len(rows) / len(runs))
        count = int(min(max(independent_count(residuals[rows, None])[0], fewest), len(rows)))
        units[rows] = first + np.arange(len(rows)) * count // len(rows)
        first += count
    return units
