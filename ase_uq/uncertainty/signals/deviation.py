"""A potential's own standard deviations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ase import Atoms

from ase_uq.potentials.base import Deviations, Potential, Prediction
from ase_uq.uncertainty.signals.base import Signals, signal, stacked


@signal
def deviations(signals: Signals) -> Deviations:
    return deviations_of(signals.potential, signals.frames, signals.predictions)


def deviations_of(
    potential: Potential, frames: Sequence[Atoms], predictions: Sequence[Prediction]
) -> Deviations:
    """Return the standard deviations of predicted structures, which need no calibration."""
    both = zip(frames, predictions, strict=True)
    columns = zip(*(p.deviations or potential.deviations(a) for a, p in both), strict=True)
    joined: list[Any] = [None if column[0] is None else stacked(column) for column in columns]
    return Deviations(*joined)
