"""Training a fast student: a teacher is fitted to the labels, and then labels many structures."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import replace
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

TEACHER_SHARE = 0.5
"""The share of ``max_seconds`` that goes to fitting the teacher."""


def train_student(
    job: TrainingJob, frames: list[Atoms], free_atoms: Mapping[str, float], base: Base
) -> Training:
    """Teach the built-in potential. ``free_atoms`` are isolated atoms' energies in eV by symbol."""
    frames = [atoms for atoms in frames if not is_left_out(atoms)]
    student = new_potential("gmp", job.seed, reference_energies=free_atoms, **job.shape)
    calculator = UncertainCalculator(student, **job.bar_settings)
    alpha = calculator.settings.alpha
    require_scores(len(frames), alpha, "labelled structures")
    for number in {number for atoms in frames for number in atoms.numbers.tolist()}:
        student.descriptor.densities[number]  # refuses an element that a student cannot learn

    teacher = _teacher(job, frames, base)
    teaching = teacher.calculator.potential
    teacher_errors = cast(CrossValidationResiduals, teaching.held_out)
    scored = int((teacher_errors.folds >= 0).sum())
    require_scores(scored, alpha, "structures that the teacher's fit left out")
    if "max_seconds" in job.fit_options:
        left = job.started + job.fit_options["max_seconds"] - time.monotonic()
        job = replace(job, fit_options={**job.fit_options, "max_seconds": max(left, 1e-3)})
    try:
        with interruptible():
            job.note(
                f"{teacher.path or base.name} now teaches the student{job.time_limit(SECONDS)}"
            )
            grown = teach(student, teaching, frames, scores=scores_needed(alpha), **job.fit_options)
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
        None,
        {"training": frames, "model_labelled": grown},
        held_out_force_rmse=_rmse(student.held_out.forces[atoms_scored]),
        teacher=replace(teacher, held_out_force_rmse=_rmse(teacher_errors.forces[atoms_scored])),
    )


def _teacher(job: TrainingJob, frames: list[Atoms], base: Base) -> Teacher:
    """Return a model that was fitted to the frames. A new one is saved at once."""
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
        fit_options["max_seconds"] *= TEACHER_SHARE
    fitted = train_from_base(replace(job, output=path, fit_options=fit_options), frames, base)
    return Teacher(fitted.calculator, path)


def _rmse(errors: np.ndarray) -> float | None:
    """Return the root mean square of force errors (A, 3), or None if all are NaN."""
    if np.isnan(errors).all():
        return None
    return float(np.sqrt(np.nanmean(errors**2)))
