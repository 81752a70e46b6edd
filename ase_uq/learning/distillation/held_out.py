"""A student's errors on real labels, as if neither it nor its teacher had seen them.

    student - label = (student - teacher) + (teacher - label)

The first part is from a student that saw neither the structure nor any that grew from it. The
second is the teacher's own held-out error. That student's plain error would be too small, since
its teacher knew the label. The two parts may also cancel by chance, so the larger value counts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from ase_uq.data.example import Example
from ase_uq.potentials.base import HeldOut, Prediction

SCORES, SHARE = 12, 0.4
"""So many structures are scored if the teacher allows, and a fold holds at most this share."""


def chosen_folds(of_teacher: HeldOut, needed: int, rng: np.random.Generator) -> np.ndarray:
    """Return the student's fold (S,) of each structure, or -1 for one that it never leaves out.

    Each fold costs a fit, so there are as few as give the ``needed`` scores; mostly one.
    """
    keys = of_teacher.keys
    size = max(int(SHARE * len(np.unique(keys))), 1)
    order = rng.permutation(np.unique(keys[of_teacher.folds >= 0]))[: max(needed, SCORES, size)]
    folds, count = np.full(len(keys), -1), -(-len(order) // size)
    for place, key in enumerate(order):
        folds[keys == key] = place % count
    return folds


def mean_error(examples: Sequence[Example], found: Mapping[int, Prediction]) -> float:
    """Return the mean force RMSE in eV/Å on these rows, in which an atom's energy counts too."""
    errors = []
    for row, own in found.items():
        label = examples[row]
        square = ((own.energy - label.energy) / len(label.atoms)) ** 2
        if label.forces is not None:
            square += np.nanmean((own.forces - label.forces) ** 2)
        errors.append(np.sqrt(square))
    return float(np.mean(errors))


def held_out_errors(
    of_teacher: HeldOut,
    folds: np.ndarray,
    found: Mapping[int, tuple[Example, Prediction, Prediction]],
) -> HeldOut:
    """``found`` has the label and what that student and the teacher give, by structure key."""
    own = HeldOut(*(values.copy() for values in of_teacher))._replace(folds=folds)
    for row, (key, stop) in enumerate(zip(own.keys.tolist(), np.cumsum(own.sizes), strict=True)):
        places = {
            "energy": own.energies[row : row + 1, None],
            "forces": own.forces[stop - own.sizes[row] : stop],
            "stress": own.stresses[row : row + 1],
        }
        for name, errors in places.items():
            label, student, teacher = (
                getattr(each, name, None) for each in found.get(key, [None] * 3)
            )
            if label is None or student is None or teacher is None:
                errors[:] = np.nan
                continue
            errors += student - teacher
            plain = np.broadcast_to(student - label, errors.shape)
            larger = np.linalg.norm(plain, axis=1) > np.linalg.norm(errors, axis=1)
            errors[larger] = plain[larger]
    return own
