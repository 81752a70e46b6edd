"""Finding which calibration structures are independent of each other.

The frames of one MD run are correlated, so a conformal quantile counts a run only once. With too
few runs, blocks of time stand in for them. In shapes, S counts the structures.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms

from ase_uq.data.splitting import RUN_KEYS, looks_like_time_series
from ase_uq.uncertainty.conformal.quantile import scores_needed
from ase_uq.uncertainty.conformal.series import independent_count


def runs_of(frames: Sequence[Atoms]) -> np.ndarray | None:
    """Return each frame's run (S,), numbered from 0, or None if the frames come from no runs."""
    # These are the keys of ``info`` that name a frame's run.
    for key in RUN_KEYS:
        if all(key in atoms.info for atoms in frames):
            return np.unique([str(atoms.info[key]) for atoms in frames], return_inverse=True)[1]
    return np.zeros(len(frames), int) if looks_like_time_series(frames) else None


def independent_units(runs: np.ndarray, residuals: np.ndarray, alpha: float) -> np.ndarray:
    """Return a label (S,) that structures share if they are not independent of each other.

    The labels are the ``runs`` (S,) themselves, if there are enough for the miscoverage rate α.
    Otherwise each run is cut into blocks of time. A block is as long as the signed energy errors
    ``residuals`` (S,) stay correlated, or shorter if α needs more blocks.
    """
    needed = scores_needed(alpha)
    run_count = runs.max() + 1
    if run_count >= needed:
        return runs
    units = np.empty_like(runs)
    first_unit = 0
    for run in range(run_count):
        rows = np.flatnonzero(runs == run)
        fewest_blocks = np.ceil(needed * len(rows) / len(runs))
        uncorrelated = independent_count(residuals[rows, None])[0]
        blocks = int(min(max(uncorrelated, fewest_blocks), len(rows)))
        units[rows] = first_unit + np.arange(len(rows)) * blocks // len(rows)
        first_unit += blocks
    return units
