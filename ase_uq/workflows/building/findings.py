"""What a build's held-out labels show: the model's errors, and the noise of the reference."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import units

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import accepted
from ase_uq.errors import AseUqWarning
from ase_uq.evaluation.evaluation import Evaluation, evaluate
from ase_uq.guard.tolerance import force_errors
from ase_uq.learning.measuring import true_shares
from ase_uq.reference.jobs import Job


class MeshNoise(NamedTuple):
    """How much one label changes on a denser k-mesh. No model can be better than this."""

    energy: float
    """eV per atom."""
    force: float
    """The mean absolute change of a force component, in eV/Å."""
    largest_force: float
    """The largest change of an atom's force, in eV/Å."""
    stress: float | None
    """The largest change of a stress component in GPa, if there is a stress."""

    @classmethod
    def between(cls, usual: Job, denser: Job) -> MeshNoise:
        """Compare the labels of one structure on two meshes."""
        before = usual.results
        after = denser.results
        forces = after["forces"] - before["forces"]
        stress = None
        if "stress" in before and "stress" in after:
            stress = float(abs(after["stress"] - before["stress"]).max() / units.GPa)
        return cls(
            energy=abs(after["energy"] - before["energy"]) / len(usual.atoms),
            force=float(abs(forces).mean()),
            largest_force=float(np.linalg.norm(forces, axis=1).max()),
            stress=stress,
        )

    def __str__(self) -> str:
        text = f"{1e3 * self.energy:.2g} meV/atom, {1e3 * self.force:.2g} meV/Å"
        return text if self.stress is None else f"{text}, {self.stress:.2g} GPa"


def ratios_at_stops(
    model: UncertainCalculator,
    training: Sequence[Job],
    held_out: Sequence[Job],
    unseen: Sequence[Job],
    tolerance: float,
) -> list[float]:
    """Return the true over the expected force error, for each unseen label that would stop a run.

    The ``model`` is that of an earlier round, with its ``training`` labels. It is calibrated here
    on the ``held_out`` ones. A guard with this ``tolerance`` in eV/Å says which labels count.
    """
    frames = accepted(job.atoms for job in held_out)
    with warnings.catch_warnings(action="ignore", category=AseUqWarning):
        calibrated = model.model.calibrated_on(frames, accepted(job.atoms for job in training))
    copy = UncertainCalculator.of(calibrated)
    expected = (force_errors(copy.results_of(job.atoms).bars).max() for job in unseen)
    stops = [job for job, error in zip(unseen, expected, strict=True) if error > tolerance]
    return true_shares(copy, stops)


def tested_on_later_labels(
    model: UncertainCalculator, held_out: Sequence[Job], calibrating: int
) -> Evaluation:
    """Calibrate a copy on the first held-out labels, and evaluate it on the others.

    The finished model is calibrated on all of them, so its own coverage there would prove nothing.
    """
    frames = accepted(job.atoms for job in held_out)  # the store has checked them
    # The run has given every note on these labels when it calibrated on them.
    with warnings.catch_warnings(action="ignore", category=AseUqWarning):
        copy = UncertainCalculator.of(model.model.calibrated_on(frames[:calibrating]))
        return evaluate(copy, frames[calibrating:])
