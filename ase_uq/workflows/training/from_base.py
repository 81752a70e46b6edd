"""Adapting an existing model, the "base", to a few labelled structures: ``train(base=...)``.

A pretrained network is fine-tuned, and any other model gets a learned correction. No data are set
aside, so the error bars are calibrated on cross-validation residuals.
"""

from __future__ import annotations

import math
import os
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import AseUqWarning
from ase_uq.learning.first_model import first_model
from ase_uq.potentials.adapted.corrected import CorrectedPotential
from ase_uq.potentials.adapted.tuner import SECONDS
from ase_uq.potentials.base import Potential
from ase_uq.potentials.pretrained.calculator import CalculatorPotential
from ase_uq.uncertainty.conformal.quantile import scores_needed
from ase_uq.workflows.models import open_model, source_of, wrap_model
from ase_uq.workflows.training.job import TrainingJob
from ase_uq.workflows.training.result import Training


@dataclass(frozen=True)
class Base:
    """The model that training starts from."""

    model: UncertainCalculator
    name: str
    """The name by which messages refer to it."""
    path: Path | None = None
    """Its model file, if it was read from one."""


def open_base(base: Any, calculator: Any, device: str) -> Base:
    """Return the base for a name, a path, a model, a potential or an ASE calculator.

    ``calculator`` is the ASE calculator that a model file wraps, if the file cannot rebuild it.
    """
    if isinstance(base, str | os.PathLike):
        path = Path(base).expanduser()
        if source_of(path) == "model file":
            return Base(open_model(path, calculator=calculator, device=device), str(base), path)
        return Base(wrap_model(path, device=device), str(base))
    if isinstance(base, UncertainCalculator):
        return Base(base, type(base.potential).__name__)
    potential = base if isinstance(base, Potential) else CalculatorPotential(base)
    return Base(UncertainCalculator(potential), type(base).__name__)


def train_from_base(job: TrainingJob, frames: list[Atoms], base: Base) -> Training:
    """Tune or correct the base. Every frame serves both to fit and to calibrate."""
    potential = base.model.potential
    settings = UncertainCalculator(potential, **job.bar_settings).settings
    # `SECONDS` is the default time limit of fine-tuning. A correction has none.
    if potential.tunable():
        job.note(f"tuning {base.name} on {len(frames)} structures{job.time_limit(SECONDS)}")
    else:
        job.note(f"correcting {base.name} on {len(frames)} structures{job.time_limit(None)}")
    calculator = first_model(
        potential,
        settings,
        frames,
        seed=job.seed,
        fit_options=job.fit_options,
        on_interrupt=job.save_and_stop if job.output else None,
    )
    try:
        job.save(calculator)
    except KeyboardInterrupt:
        job.save_and_stop(calculator)
    if not calculator.calibrated:
        warnings.warn(
            "the model has no error bars, since those need "
            f"{scores_needed(settings.alpha)} held-out structures",
            AseUqWarning,
            stacklevel=3,
        )
    # A tuned potential has this ratio too, so the cast only serves the type checker. It is the
    # held-out force error over that of the base, and is NaN if the base was trained on every label.
    ratio = cast(CorrectedPotential, calculator.potential).error_ratio
    return Training(
        calculator,
        evaluation=None,
        structures={"training": frames},
        error_over_base=None if math.isnan(ratio) else ratio,
    )
