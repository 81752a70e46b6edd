"""A student's errors on real labels, as if neither it nor its teacher had seen them.

    student - label = (student - teacher) + (teacher - label)

The first part is from a student that saw neither the structure nor any that grew from it. The
second is the teacher's own held-out error. That student's plain error would be too small, since
its teacher knew the label. The two parts may also cancel by chance, so the larger value counts.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from ase_uq.data.example import Example
from ase_uq.potentials.adapted.cross_validation import (
    Residual,
    as_held_out,
    assign_folds,
    residuals_of,
)
from ase_uq.potentials.base import CrossValidationResiduals, Prediction

SCORES, SHARE = 12, 0.4
"""So many structures are scored if the teacher allows, and a fold holds at most this share."""


def chosen_folds(
    of_teacher: CrossValidationResiduals, needed: int, rng: np.random.Generator
) -> np.ndarray:
    """Return the student's fold (S,) of each structure, or -1 for one that it never leaves out.

    Each fold costs a fit, so there are as few as give the ``needed`` scores; mostly one.
    """
    keys = of_teacher.keys
    size = max(int(SHARE * len(np.unique(keys))), 1)
    order = rng.permutation(np.unique(keys[of_teacher.folds >= 0]))[: max(needed, SCORES, size)]
    fold_count = math.ceil(len(order) / size)
    return assign_folds(keys, order, np.arange(len(order)) % fold_count)


def held_out_errors(
    of_teacher: CrossValidationResiduals,
    folds: np.ndarray,
    found: Mapping[int, tuple[Example, Prediction, Prediction]],
) -> CrossValidationResiduals:
    """Return the student's cross-validation residuals, in the order of the teacher's.

    ``found`` maps the key of each scored structure to its label, the prediction of the student
    that left it out, and the prediction of the teacher.
    """
    residuals = []
    for key, teacher_error in zip(of_teacher.keys.tolist(), residuals_of(of_teacher), strict=True):
        atom_count = len(teacher_error.forces)
        if key not in found:
            residuals.append(Residual.unknown(atom_count))
            continue
        label, student, teacher = found[key]
        gap = Residual.between(student, teacher, atom_count)
        plain = Residual.between(student, label, atom_count)
        energy = _larger(teacher_error.energy + gap.energy, plain.energy).item()
        forces = _larger(teacher_error.forces + gap.forces, plain.forces)
        stress = _larger(teacher_error.stress + gap.stress, plain.stress)
        residuals.append(Residual(energy, forces, stress))
    return as_held_out(of_teacher.keys, folds, residuals)


def _larger(summed: float | np.ndarray, plain: float | np.ndarray) -> np.ndarray:
    """Return the longer of each two vectors along the last axis, or NaN if either is unknown."""
    summed_length = np.linalg.norm(np.atleast_1d(summed), axis=-1, keepdims=True)
    plain_length = np.linalg.norm(np.atleast_1d(plain), axis=-1, keepdims=True)
    longer = np.where(plain_length > summed_length, plain, summed)
    return np.where(np.isnan(plain_length), np.nan, longer)
