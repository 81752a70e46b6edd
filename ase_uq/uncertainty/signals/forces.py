"""The size of the predicted forces. Far from its data, a model errs by a share of that."""

from __future__ import annotations

import numpy as np

from ase_uq.uncertainty.signals.base import Signals, signal, stacked
from ase_uq.uncertainty.signals.neighborhood import around


@signal
def nearby_force(signals: Signals) -> np.ndarray:
    """(A,) in eV/Å: its root mean square around each atom; zero for a model without forces."""
    forces = [prediction.forces for prediction in signals.predictions]
    if any(rows is None for rows in forces):
        return np.zeros(len(signals.numbers))
    return around(signals, stacked(forces))  # type: ignore[arg-type]
