"""The size of the predicted forces as a signal.

A signal is a quantity that hints at the error and needs no label. Far from its training data, a
model errs by a share of the forces that it predicts.
"""

from __future__ import annotations

import numpy as np

from ase_uq.uncertainty.signals.base import Signals, signal, stacked
from ase_uq.uncertainty.signals.neighborhood import around


@signal
def nearby_force(signals: Signals) -> np.ndarray:
    """The root mean square force in eV/Å over each atom and its neighbours, (atoms,).

    It is zero for a model that gives no forces.
    """
    forces = [prediction.forces for prediction in signals.predictions]
    if any(rows is None for rows in forces):
        return np.zeros(len(signals.numbers))
    return around(signals, stacked(forces))  # type: ignore[arg-type]
