"""The final check of a run: the labels of random frames, and what they show of the model.

Error bars are a "promise" for a run if they were calibrated on a complete random sample of its
frames, since the conformal guarantee then holds. Otherwise they are an estimate. Audits and both
kinds of learning during MD end with this check, so that they all apply the same conditions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import accepted
from ase_uq.data.splitting import RUN_KEYS
from ase_uq.learning.measuring import true_errors
from ase_uq.learning.storage.records import Check
from ase_uq.reference.jobs import Job
from ase_uq.uncertainty.conformal.quantile import scores_needed


@dataclass(frozen=True)
class Sample:
    """Frames that were drawn at random from a run."""

    labelled: Sequence[Job]
    """The jobs of the drawn frames that have a usable label."""
    drawn: int
    """How many frames were drawn."""

    @property
    def missing(self) -> int:
        """How many have no usable label: their jobs failed or wait, or the label looks wrong."""
        return self.drawn - len(self.labelled)

    @property
    def has_small_cells(self) -> bool:
        """Whether the labels are of cells that were cut from the frames."""
        return any(job.is_small_cell for job in self.labelled)

    def why_no_promise(self, alpha: float) -> list[str]:
        """Return the reasons why bars that are calibrated on this sample are no promise, if any."""
        reasons = []
        if self.has_small_cells:
            reasons.append("the labels are of small cells, and not of the run's frames")
        if self.missing:  # they may be the odd ones, so the others are no random sample
            reasons.append(f"{self.missing} of the {self.drawn} frames have no label")
        elif self.drawn < scores_needed(alpha):
            reasons.append(f"{self.drawn} labels are too few for bars")
        return reasons

    def as_calibration(self) -> list[Atoms]:
        """Return copies of the frames that each count as an independent draw in a calibration.

        Calibration takes the frames of one run as correlated. These were drawn at random, so each
        gets a different ``info["run"]``.
        """
        copies = accepted(job.atoms for job in self.labelled)  # the store has checked them
        for index, atoms in enumerate(copies):
            atoms.info = {key: value for key, value in atoms.info.items() if key not in RUN_KEYS}
            atoms.info["run"] = index
        return copies

    def check(
        self,
        models: Sequence[UncertainCalculator],
        tolerance: float | None,
        broke_off: bool = False,
    ) -> Check:
        """Compare each label with the model that made its frame, and return the statistics.

        ``models`` has one entry for each labelled job. ``tolerance`` is the largest force error
        that passes, in eV/Å. ``broke_off`` records that a run behind the sample ended early.
        """
        pairs = zip(models, self.labelled, strict=True)
        errors = [true_errors(model, job) for model, job in pairs]
        largest = [error.largest_force for error in errors]
        forces = np.concatenate([error.forces for error in errors])
        covered = np.concatenate([error.forces_are_covered for error in errors])
        has_forces = len(forces) > 0
        return Check(
            jobs=[job.number for job in self.labelled],
            largest=largest,
            tolerance=tolerance,
            missed=tolerance is not None and max(largest) > tolerance,
            broke_off=broke_off,
            energy_mae=float(np.mean([error.energy for error in errors])),
            energy_coverage=float(np.mean([error.energy_is_covered for error in errors])),
            force_mae=float(abs(forces).mean()) if has_forces else None,
            force_coverage=float(covered.mean()) if has_forces else None,
            force_error=max(largest) if has_forces else None,
        )
