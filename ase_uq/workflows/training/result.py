"""What `ase_uq.train` returns: the trained model, its data and its measured errors."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.evaluation.evaluation import Evaluation


@dataclass(frozen=True)
class Teacher:
    """The tuned or corrected model that labelled structures for a fast student to learn from."""

    calculator: UncertainCalculator
    path: Path | None
    """Its model file, if it has one."""
    held_out_force_rmse: float | None = None
    """Its cross-validated force RMSE in eV/Å, on the same structures as the student's."""


@dataclass(frozen=True)
class Training:
    """A trained model, and what is known of its errors."""

    calculator: UncertainCalculator
    """The model. It is calibrated, unless a base was given too few structures for error bars."""
    evaluation: Evaluation | None
    """Its errors and coverage on the test set. It is None where there is no test set, as with a
    base, where every structure serves both to fit and to calibrate."""
    structures: dict[str, list[Atoms]] = field(repr=False)
    """The ``"training"``, ``"calibration"`` and ``"test"`` sets. With a base there is only the
    first, and a student also has the ``"model_labelled"`` structures from its teacher."""
    error_over_base: float | None = None
    """The held-out force error of a tuned or corrected model, divided by that of its base."""
    held_out_force_rmse: float | None = None
    """A student's force error on real labels that it left out, in eV/Å."""
    teacher: Teacher | None = None
    """The model that taught a student."""
