"""Noticing a new label whose energy is far off, as after a jump to another electronic state."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import numpy as np

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_example
from ase_uq.errors import AseUqWarning
from ase_uq.learning.storage.folder import Job

BARS, LEAST, LEVER = 10.0, 1.0, 3.0
"""It is off by this many bars and eV, and by more than its force errors give over this many Å."""


def warn_of_outliers(model: UncertainCalculator, jobs: Sequence[Job]) -> None:
    """Hold labels against the model that has not seen them."""
    if not jobs or not model.calibrated:
        return
    for job, own in zip(jobs, model.predict([job.atoms for job in jobs]), strict=True):
        truth, room = as_example(job.atoms), max(BARS * own.uncertainty, LEAST)
        if truth.forces is not None and own.forces is not None:
            room = max(room, LEVER * np.linalg.norm(own.forces - truth.forces, axis=1).sum())
        if abs(gap := truth.energy - own.energy) > room:
            warnings.warn(
                f"the energy of job {job.number} is {gap:+.3g} eV from the model's, under a bar of "
                f"{own.uncertainty:.2g} eV. If that calculation went wrong, withdraw it with "
                f"drop_labels([{job.number}]), or ase-uq learn FOLDER --drop {job.number}",
                AseUqWarning,
                stacklevel=2,
            )
