"""Held-out errors for a student potential whose training was interrupted.

A student is a fast potential that learns from a slower teacher model. Its error bars are calibrated
on cross-validation residuals, which an early Ctrl-C leaves it without. So for each fold, a stand-in
potential is trained briefly on the real labels of the other folds. The stand-ins have had less data
and no more steps than the student, so the bars err on the wide side.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from itertools import compress
from typing import Any, cast

import numpy as np
from ase import Atoms

from ase_uq.data.example import Example
from ase_uq.data.labels import training_examples
from ase_uq.errors import AseUqWarning
from ase_uq.learning.distillation.held_out import chosen_folds, held_out_errors
from ase_uq.potentials.base import CrossValidationResiduals, Prediction
from ase_uq.potentials.gmp_snn.potential import GMPPotential, refit_reference_energies
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.crossing import rows_of
from ase_uq.workflows.models import new_potential
from ase_uq.workflows.training.job import TrainingJob

MAX_STAND_IN_STEPS = 100
"""The most training steps for one stand-in. All stand-ins must be done in the half minute that a
batch queue commonly leaves after SIGTERM."""


def conclude_student(
    job: TrainingJob,
    student: GMPPotential,
    teacher_errors: CrossValidationResiduals,
    frames: Sequence[Atoms],
    scores: int,
) -> None:
    """Fit the student's energy zero, and set its ``held_out`` errors, so that it can be calibrated.

    ``frames`` are the structures with real labels. ``teacher_errors`` are the teacher's residuals
    on them, whose folds are reused. Enough folds are run to hold out at least ``scores`` frames.
    """
    examples = list(training_examples(frames).values())
    structures = [example.atoms for example in examples]
    keys = structure_keys(structures).tolist()
    refit_reference_energies(student, structures)
    steps = min(MAX_STAND_IN_STEPS, int(student.history[-1]["step"]))
    options: dict[str, Any] = {**job.fit_options, "max_steps": steps, "max_seconds": None}
    # The rows are those of the teacher's residuals, and -1 marks one that is never left out.
    folds_by_row = chosen_folds(teacher_errors, scores, np.random.default_rng(job.seed))
    folds = folds_by_row[cast(np.ndarray, rows_of(teacher_errors, structures))]
    predictions_by_key = {}
    for fold in range(folds.max() + 1):
        stand_in = new_potential("gmp", job.seed, **job.shape)
        other_folds = list(compress(structures, folds != fold))
        with warnings.catch_warnings(action="ignore", category=AseUqWarning):
            stand_in.fit(other_folds, validation_fraction=0.0, **options)
        for index in np.flatnonzero(folds == fold):
            label = examples[index]
            # Weights that were stopped at a high learning rate may miss even the labels they saw.
            worse = _worse_of(label, stand_in.predict(label.atoms), student.predict(label.atoms))
            # The teacher was fitted to this label, so the label serves as the teacher's answer.
            teacher_answer = Prediction(label.energy, None, label.forces, stress=label.stress)
            predictions_by_key[keys[index]] = (label, worse, teacher_answer)
    student.held_out = held_out_errors(teacher_errors, folds_by_row, predictions_by_key)


def _worse_of(label: Example, *predictions: Prediction) -> Prediction:
    """Return the energy, the forces and the stress that are each the furthest from the label."""

    def furthest(name: str) -> Any:
        reference = getattr(label, name)
        values = [getattr(prediction, name) for prediction in predictions]
        if reference is None or values[0] is None:
            return None
        return max(values, key=lambda value: float(np.nansum((value - reference) ** 2)))

    return Prediction(furthest("energy"), None, furthest("forces"), stress=furthest("stress"))
