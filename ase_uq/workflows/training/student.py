"""Distilling a model into the fast built-in potential: ``train(base=..., student=True)``.

First the base model is tuned or corrected on the user's few labels, which makes it the teacher. The
teacher then labels many more structures, and the student is trained on both kinds. The student's
error bars are calibrated on its cross-validation residuals on the real labels.
"""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import cast

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.example import is_left_out
from ase_uq.errors import InputError
from ase_uq.learning.distillation.student import SECONDS, teach
from ase_uq.potentials.base import CrossValidationResiduals
from ase_uq.runtime.interrupts import interruptible
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed
from ase_uq.uncertainty.crossing import rows_of
from ase_uq.uncertainty.file import MODEL
from ase_uq.workflows.models import new_potential
from ase_uq.workflows.training.from_base import Base, train_from_base
from ase_uq.workflows.training.interrupted_student import conclude_student
from ase_uq.workflows.training.job import TrainingJob
from ase_uq.workflows.training.result import Teacher, Training


@dataclass(frozen=True)
class TimeSharing:
    """How ``max_seconds`` is divided between the teacher and the student. Set by hand."""

    teacher_share: float = 0.5
    """The share that goes to fitting the teacher. The student gets all the time that is left."""
    least_student_seconds: float = 1e-3
    """The student's budget if no time is left, since a budget must be above zero."""


TIME_SHARING = TimeSharing()


def train_student(
    job: TrainingJob, frames: list[Atoms], free_atoms: Mapping[str, float], base: Base
) -> Training:
    """Teach the built-in potential. ``free_atoms`` are isolated atoms' energies in eV by symbol."""
    frames = [atoms for atoms in frames if not is_left_out(atoms)]
    student = new_potential("gmp", job.seed, reference_energies=free_atoms, **job.shape)
    calculator = UncertainCalculator(student, **job.bar_settings)
    alpha = calculator.settings.alpha
    require_scores(len(frames), alpha, "labelled structures")
    elements = {number for atoms in frames for number in atoms.numbers.tolist()}
    for number in elements:
        # The look-up raises for an element that the student cannot learn, before any fit is run.
        student.descriptor.densities[number]

    teacher = _fitted_teacher(job, frames, base)
    teacher_potential = teacher.calculator.potential
    teacher_errors = cast(CrossValidationResiduals, teacher_potential.held_out)
    held_out_count = int((teacher_errors.folds >= 0).sum())  # a negative fold was never held out
    require_scores(held_out_count, alpha, "structures that the teacher's fit left out")
    job = _with_remaining_time(job)
    try:
        with interruptible():
            # `SECONDS` is the default time limit of `teach`.
            job.note(
                f"{teacher.path or base.name} now teaches the student{job.time_limit(SECONDS)}"
            )
            model_labelled = teach(
                student, teacher_potential, frames, scores=scores_needed(alpha), **job.fit_options
            )
            job.save(calculator.calibrate(frames))
    except KeyboardInterrupt:
        if job.output and student.trained:
            if student.held_out is None:
                conclude_student(job, student, teacher_errors, frames, scores_needed(alpha))
            job.save_and_stop(calculator.calibrate(frames))
        if teacher.path:
            message = f"the teacher is kept; go on with --base {teacher.path}"
            raise KeyboardInterrupt(message) from None
        raise

    atoms_scored = np.repeat(student.held_out.folds >= 0, student.held_out.sizes)
    return Training(
        calculator,
        evaluation=None,
        structures={"training": frames, "model_labelled": model_labelled},
        held_out_force_rmse=_rmse(student.held_out.forces[atoms_scored]),
        teacher=replace(teacher, held_out_force_rmse=_rmse(teacher_errors.forces[atoms_scored])),
    )


def _with_remaining_time(job: TrainingJob) -> TrainingJob:
    """Return the job with its ``max_seconds`` reduced by the time that has already passed."""
    if "max_seconds" not in job.fit_options:
        return job
    remaining = job.started + job.fit_options["max_seconds"] - time.monotonic()
    seconds = max(remaining, TIME_SHARING.least_student_seconds)
    return replace(job, fit_options={**job.fit_options, "max_seconds": seconds})


def _fitted_teacher(job: TrainingJob, frames: list[Atoms], base: Base) -> Teacher:
    """Return a teacher that has held-out errors for these frames.

    A base that was fitted to exactly these frames serves as it is. Any other is tuned or corrected
    first, and is saved at once as NAME-teacher.uq.
    """
    potential = base.model.potential
    if rows_of(potential.held_out, frames) is not None:
        return Teacher(base.model, base.path)
    seen = potential.training_keys
    if seen is not None and np.isin(structure_keys(frames), seen).any():
        raise InputError(
            f"{base.name} was trained on some of these structures, and has no held-out errors "
            "for this very set, so the student's bars would be too narrow. Give the structures "
            "that it was fitted to, or start from its own base"
        )
    path = None
    if job.output:
        path = job.output.with_name(f"{job.output.stem}-teacher.uq")
        job.check_output(path, f", or go on from it with --base {path}")
        MODEL.check_replaceable(path)
    fit_options = dict(job.fit_options)
    if "max_seconds" in fit_options:
        fit_options["max_seconds"] *= TIME_SHARING.teacher_share
    fitted = train_from_base(replace(job, output=path, fit_options=fit_options), frames, base)
    return Teacher(fitted.calculator, path)


def _rmse(errors: np.ndarray) -> float | None:
    """Return the root mean square of force errors (A, 3), or None if all are NaN."""
    if np.isnan(errors).all():
        return None
    return float(np.sqrt(np.nanmean(errors**2)))
