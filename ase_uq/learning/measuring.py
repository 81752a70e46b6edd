"""A model's true errors on labels that it has not seen, beside what it expected."""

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

    In a small cell those are the core's. They are empty without force labels or force bars.
    """

    energy: float
    """The absolute error in eV."""
    energy_is_covered: bool
    forces: np.ndarray
    """(A, 3) in eV/Å."""
    forces_are_covered: np.ndarray
    """(A,): whether each atom's bar holds."""

    @property
    def largest_force(self) -> float:
        """The longest force error in eV/Å, or zero if there is none."""
        return float(np.linalg.norm(self.forces, axis=1).max(initial=0))

    def share_covered(self, force_coverage: str) -> float:
        """Return the share of the force bars that held, or else whether the energy's did."""
        if not len(self.forces):
            return float(self.energy_is_covered)
        covered = self.forces_are_covered
        return float(covered.all() if force_coverage == "structure" else covered.mean())


def true_errors(calculator: UncertainCalculator, job: Job) -> TrueErrors:
    """Hold a calibrated model against a job's label."""
    predicted = next(calculator.predict([job.atoms]))
    label = as_example(job.atoms)
    energy = float(abs(predicted.energy - label.energy))
    energy_is_covered = bool(energy <= predicted.uncertainty)
    if label.forces is None or predicted.force_uncertainty is None:
        return TrueErrors(energy, energy_is_covered, np.zeros((0, 3)), np.zeros(0, dtype=bool))
    judged = _judged(calculator, job)
    forces = predicted.forces - label.forces
    covered = np.linalg.norm(forces, axis=1) <= predicted.force_uncertainty
    return TrueErrors(energy, energy_is_covered, forces[judged], covered[judged])


def true_shares(calculator: UncertainCalculator, jobs: Sequence[Job]) -> list[float]:
    """Return each label's largest true force error, over what a guard expected of it."""
    if not calculator.calibrated or not calculator.quantiles.has_forces:
        return []
    shares = []
    for job in jobs:
        guarded = force_errors(calculator.results_of(job.atoms).bars)[_judged(calculator, job)]
        expected = guarded.max(initial=1e-9) / calculator.calibration.guard_factor
        shares.append(float(true_errors(calculator, job).largest_force / expected))
    return shares


def _judged(calculator: UncertainCalculator, job: Job) -> np.ndarray:
    core_atoms = len(job.atoms) if job.core_atoms is None else job.core_atoms
    in_the_core = np.arange(len(job.atoms)) < core_atoms
    return calculator.potential.judged_atoms(job.atoms) & in_the_core
