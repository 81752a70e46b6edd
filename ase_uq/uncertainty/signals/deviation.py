"""The standard deviations that a potential itself predicts, as an ensemble or IB-UQ does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ase import Atoms

from ase_uq.potentials.base import Deviations, Potential, Prediction
from ase_uq.uncertainty.signals.base import Signals, signal, stacked


@signal
def deviations(signals: Signals) -> Deviations:
    """The predicted standard deviations of the energies and the forces of the batch."""
    return deviations_of(signals.potential, signals.frames, signals.predictions)


def deviations_of(
    potential: Potential, frames: Sequence[Atoms], predictions: Sequence[Prediction]
) -> Deviations:
    """Return the standard deviations of predicted structures, which need no calibration."""
    by_structure = [
        prediction.deviations or potential.deviations(atoms)
        for atoms, prediction in zip(frames, predictions, strict=True)
    ]
    by_field = zip(*by_structure, strict=True)
    joined: list[Any] = [None if field[0] is None else stacked(field) for field in by_field]
    return Deviations(*joined)
