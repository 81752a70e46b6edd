"""The largest error bar along a pilot run, from which `Guard.from_pilot_runs` sets its limit.

A pilot run is one that the user trusts, and that is like the runs which are to be guarded.
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_frames
from ase_uq.data.reading import read_structures
from ase_uq.errors import InputError
from ase_uq.guard.observer import moving_images


def run_maximum(calculator: UncertainCalculator, run: Any, name: str, steps: int | None) -> float:
    """Return the largest value of the bar ``name`` over all frames of a pilot run.

    ``run`` is a trajectory file, a list of frames, or ASE dynamics, which are run here for
    ``steps``.
    """
    frames: Iterable[Atoms]
    if hasattr(run, "irun"):
        if not steps:
            raise InputError("say how long these dynamics run, with steps=")
        images = moving_images(run)
        frames = (atoms for _ in run.irun(steps=steps) for atoms in images)
    elif isinstance(run, Atoms):
        raise InputError("it is one structure; pass a list of runs, each with all its frames")
    else:
        frames = as_frames(read_structures(run), "pilot")
        _check_pilot_is_complete(frames)
    # The judged atoms are all but the fixed ones, if the model ignores those.
    frame_maxima = [
        calculator.results_of(frame).bars.on_judged_atoms(name).max() for frame in frames
    ]
    largest = np.max(frame_maxima)
    if not np.isfinite(largest):
        raise InputError(f"its {name} is not finite, so it cannot be trusted")
    return float(largest)


def _check_pilot_is_complete(frames: list[Atoms]) -> None:
    """Refuse a trajectory that was stopped or skips steps, since its maximum would be too low."""
    if not frames[-1].info.get("trusted", True):
        raise InputError("a guard stopped it, so its maximum is cut short; run it unguarded")
    steps = [atoms.info.get("step", 0) for atoms in frames]
    if any(later > earlier + 1 for earlier, later in pairwise(steps)):
        raise InputError(
            "it skips steps, and a guard sees them all; write pilots with interval=1 (--interval 1)"
        )
