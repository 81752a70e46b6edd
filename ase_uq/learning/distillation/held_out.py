"""Cross-validation of a distilled student, as if neither it nor its teacher had seen a label.

The student's error bars are calibrated on these errors. Each is the sum of two parts:

    student - label = (student - teacher) + (teacher - label)

The first part is from a student that saw neither the structure nor any that grew from it. The
second is the teacher's own held-out error. That student's direct error would be too small, since
its teacher knew the label. The two parts may also cancel by chance, so the larger value counts.

A fold is a set of structures that one fit leaves out. A structure is "scored" if its error is
measured in this way, and its key is a hash that its copies share. S counts the structures.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ase_uq.data.example import Example
from ase_uq.potentials.adapted.cross_validation import (
    Residual,
    as_held_out,
    assign_folds,
    residuals_of,
)
from ase_uq.potentials.base import CrossValidationResiduals, Prediction


@dataclass(frozen=True)
class StudentFoldSettings:
    """How many labelled structures a student is cross-validated on. Both were set by hand."""

    min_scored: int = 12
    """At least this many structures are scored, if the teacher has residuals for so many."""
    max_fold_share: float = 0.4
    """A fold leaves out at most this share of the structures, so that the rest can still train."""


STUDENT_FOLDS = StudentFoldSettings()


def chosen_folds(
    teacher_residuals: CrossValidationResiduals, needed: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the student's fold (S,) of each structure, or -1 for one that it never leaves out.

    Each fold costs a fit, so there are as few as give the ``needed`` scores. Mostly that is one.
    """
    keys = teacher_residuals.keys
    fold_size = max(int(STUDENT_FOLDS.max_fold_share * len(np.unique(keys))), 1)
    # A fold of -1 marks a structure that the teacher never left out.
    candidates = np.unique(keys[teacher_residuals.folds >= 0])
    scored_keys = rng.permutation(candidates)[: max(needed, STUDENT_FOLDS.min_scored, fold_size)]
    fold_count = math.ceil(len(scored_keys) / fold_size)
    return assign_folds(keys, scored_keys, np.arange(len(scored_keys)) % fold_count)


def held_out_errors(
    teacher_residuals: CrossValidationResiduals,
    folds: np.ndarray,
    scored: Mapping[int, tuple[Example, Prediction, Prediction]],
) -> CrossValidationResiduals:
    """Return the student's cross-validation residuals, in the order of the teacher's.

    ``scored`` maps the key of each scored structure to its label, the prediction of the student
    that left it out, and the prediction of the teacher.
    """
    residuals = []
    for key, teacher_error in zip(
        teacher_residuals.keys.tolist(), residuals_of(teacher_residuals), strict=True
    ):
        atom_count = len(teacher_error.forces)
        if key not in scored:
            residuals.append(Residual.unknown(atom_count))
            continue
        label, student, teacher = scored[key]
        gap = Residual.between(student, teacher, atom_count)
        direct = Residual.between(student, label, atom_count)
        energy = _larger(teacher_error.energy + gap.energy, direct.energy).item()
        forces = _larger(teacher_error.forces + gap.forces, direct.forces)
        stress = _larger(teacher_error.stress + gap.stress, direct.stress)
        residuals.append(Residual(energy, forces, stress))
    return as_held_out(teacher_residuals.keys, folds, residuals)


def _larger(summed: float | np.ndarray, direct: float | np.ndarray) -> np.ndarray:
    """Return the longer of each two vectors along the last axis, or NaN if either is unknown."""
    summed_length = np.linalg.norm(np.atleast_1d(summed), axis=-1, keepdims=True)
    direct_length = np.linalg.norm(np.atleast_1d(direct), axis=-1, keepdims=True)
    longer = np.where(direct_length > summed_length, direct, summed)
    return np.where(np.isnan(direct_length), np.nan, longer)
