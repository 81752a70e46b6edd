"""The true errors of a model on labels that it has not seen, compared with its error bars.

Audits, the final check of a run, and the adjustment of the guard during MD all use these.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_example
from ase_uq.guard.tolerance import force_errors
from ase_uq.reference.jobs import Job


class TrueErrors(NamedTuple):
    """A model's errors on one label. The arrays are for the A atoms that count.

    Fixed atoms do not count if the potential ignores them. In a small cell that was cut from a
    large structure, only the core atoms count, since the others lack their true surroundings. The
    arrays are empty without force labels or force bars.
    """

    energy: float
    """The absolute error in eV."""
    energy_is_covered: bool
    """Whether that error is within the energy's error bar."""
    forces: np.ndarray
    """(A, 3) in eV/Å: the predicted forces minus those of the label."""
    forces_are_covered: np.ndarray
    """(A,): whether each atom's bar holds."""

    @property
    def largest_force(self) -> float:
        """The longest force error in eV/Å, or zero if there is none."""
        return float(np.linalg.norm(self.forces, axis=1).max(initial=0))

    def share_covered(self, force_coverage: str) -> float:
        """Return the share of the force bars that held, or else 1 or 0 for the energy's bar.

        With ``force_coverage="structure"``, the share is 1 if all atoms' bars held, and else 0.
        """
        if not len(self.forces):
            return float(self.energy_is_covered)
        covered = self.forces_are_covered
        return float(covered.all() if force_coverage == "structure" else covered.mean())


def true_errors(calculator: UncertainCalculator, job: Job) -> TrueErrors:
    """Return the errors of a calibrated model on a labelled job."""
    predicted = next(calculator.predict([job.atoms]))
    label = as_example(job.atoms)
    energy = float(abs(predicted.energy - label.energy))
    energy_is_covered = bool(energy <= predicted.uncertainty)
    if label.forces is None or predicted.force_uncertainty is None:
        return TrueErrors(energy, energy_is_covered, np.zeros((0, 3)), np.zeros(0, dtype=bool))
    counted = _counted_atoms(calculator, job)
    forces = predicted.forces - label.forces
    covered = np.linalg.norm(forces, axis=1) <= predicted.force_uncertainty
    return TrueErrors(energy, energy_is_covered, forces[counted], covered[counted])


def true_shares(calculator: UncertainCalculator, jobs: Sequence[Job]) -> list[float]:
    """Return, for each job, the largest true force error over the largest that a guard expects.

    The expected error is taken without the ``guard_factor``, by which earlier such ratios may have
    lowered it. A ratio below 1 means that the guard overstated the error. The list is empty for a
    model without force bars.
    """
    if not calculator.calibrated or not calculator.quantiles.has_forces:
        return []
    shares = []
    for job in jobs:
        guarded = force_errors(calculator.results_of(job.atoms).bars)[
            _counted_atoms(calculator, job)
        ]
        expected = guarded.max(initial=1e-9) / calculator.calibration.guard_factor
        shares.append(float(true_errors(calculator, job).largest_force / expected))
    return shares


def _counted_atoms(calculator: UncertainCalculator, job: Job) -> np.ndarray:
    """Return a mask (N,) of the job's atoms whose force errors count; see `TrueErrors`."""
    core_atoms = len(job.atoms) if job.core_atoms is None else job.core_atoms
    in_the_core = np.arange(len(job.atoms)) < core_atoms
    return calculator.potential.judged_atoms(job.atoms) & in_the_core
