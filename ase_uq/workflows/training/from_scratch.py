"""Training a new potential, as `ase_uq.train` does without a base: split, fit, calibrate and test.

After Ctrl-C, the best weights so far are still calibrated and saved.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.example import loss_weights
from ase_uq.data.keys import unused_vectors
from ase_uq.data.splitting import split
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.evaluation.evaluation import evaluate
from ase_uq.potentials.combined.ensemble import EnsemblePotential
from ase_uq.runtime.interrupts import interruptible
from ase_uq.storage.frames import write_frames
from ase_uq.uncertainty.conformal.quantile import require_scores, scores_needed
from ase_uq.uncertainty.settings import Settings
from ase_uq.workflows.models import new_potential
from ase_uq.workflows.training.job import TrainingJob
from ase_uq.workflows.training.result import Training


@dataclass(frozen=True)
class DefaultSplit:
    """How the structures are divided if the user gives no fractions. Set by hand."""

    training_and_calibration: float = 0.9
    """The share for training and calibration together."""
    test: float = 0.1
    """The share for the test, which is the rest."""
    least_calibration: float = 0.1
    """The share for calibration. A small data set gives more, if the chosen α needs more."""
    most_calibration: float = 0.5
    """A data set is too small if calibration would need more than this share of it."""


DEFAULT_SPLIT = DefaultSplit()

FEWEST_TO_FIT_A_SCALE = 2
"""With ``scale="learned"``, at least this many calibration structures fit the shape of the bars."""


def split_files(folder: Path | None) -> dict[str, Path]:
    """Return the file in ``folder`` for each part of the split, or nothing without a folder."""
    if folder is None:
        return {}
    return {name: folder / f"{name}.traj" for name in ("training", "calibration", "test")}


def train_from_scratch(
    job: TrainingJob,
    frames: list[Atoms],
    free_atoms: Mapping[str, float],
    *,
    backend: str,
    fractions: Sequence[float] | None,
    group_by: str | None,
    save_split: Path | None,
) -> Training:
    """Train a new potential. ``free_atoms`` are the energies of isolated atoms, in eV by symbol."""
    if free_atoms:
        job.note(f"the isolated atoms ({', '.join(free_atoms)}) serve as reference energies only")
    _warn_of_missed_forces(frames)
    potential = new_potential(backend, job.seed, reference_energies=free_atoms, **job.shape)
    calculator = UncertainCalculator(potential, **job.bar_settings)
    sets = _split_frames(frames, calculator.settings, fractions, group_by, job.seed)

    def calibrate_and_save(fitted: UncertainCalculator) -> None:
        job.save(fitted.calibrate(sets["calibration"], training=sets["training"]))
        for name, path in split_files(save_split).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_frames(path, sets[name])

    try:
        with interruptible():
            potential.fit(sets["training"], **job.fit_options)
            calibrate_and_save(calculator)
    except KeyboardInterrupt:
        if not (job.output and potential.trained):
            raise
        calibrate_and_save(_trained_part(calculator))
        job.stop()
    for caveat in calculator.calibration.caveats:
        job.note(caveat)
    evaluation = None
    if sets["test"]:
        evaluation = evaluate(calculator, sets["test"], training=sets["training"])
    return Training(calculator, evaluation, sets)


def _split_frames(
    frames: list[Atoms],
    settings: Settings,
    fractions: Sequence[float] | None,
    group_by: str | None,
    seed: int,
) -> dict[str, list[Atoms]]:
    """Split the frames, and refuse a calibration set that is too small for the bars."""
    alpha = settings.alpha
    if fractions is None:
        fractions = _default_fractions(len(frames), alpha)
    training, calibration, test = split(frames, fractions, seed=seed, group_by=group_by)
    # A placeholder energy cannot be scored, so such frames can only train.
    training += [atoms for atoms in (*calibration, *test) if not _has_energy(atoms)]
    calibration = list(filter(_has_energy, calibration))
    test = list(filter(_has_energy, test))
    require_scores(len(calibration), alpha)
    if settings.scale == "learned":
        remaining = len(calibration) - FEWEST_TO_FIT_A_SCALE
        require_scores(remaining, alpha, "calibration structures left after the scale")
    return {"training": training, "calibration": calibration, "test": test}


def _default_fractions(count: int, alpha: float) -> tuple[float, float, float]:
    """Return the shares of ``count`` structures for training, calibration and test."""
    calibration = max(DEFAULT_SPLIT.least_calibration, scores_needed(alpha) / max(count, 1))
    if calibration > DEFAULT_SPLIT.most_calibration:
        raise InputError(
            f"too few structures: alpha={alpha:g} needs {scores_needed(alpha)} for calibration "
            f"and as many again to train and test on, and there are {count}"
        )
    training = DEFAULT_SPLIT.training_and_calibration - calibration
    return training, calibration, DEFAULT_SPLIT.test


def _has_energy(atoms: Atoms) -> bool:
    """Tell whether the energy is a real label. A placeholder has no weight in the loss."""
    energy_weight = loss_weights(atoms)[0]
    return bool(energy_weight)


def _trained_part(calculator: UncertainCalculator) -> UncertainCalculator:
    """Return the model of an interrupted fit. An ensemble keeps only its trained members."""
    if not isinstance(calculator.potential, EnsemblePotential):
        return calculator
    trained = [member for member in calculator.potential.members if member.trained]
    if len(trained) > 1:
        return UncertainCalculator(EnsemblePotential(trained), **vars(calculator.settings))
    # One member has no spread, which the scale that was asked for may need.
    return UncertainCalculator(trained[0], **vars(calculator.settings.changed({"scale": "auto"})))


def _warn_of_missed_forces(frames: list[Atoms]) -> None:
    """Warn if frames without forces have a per-atom vector that may hold them."""
    without_forces = [atoms for atoms in frames if "forces" not in atoms.calc.results]
    names = sorted({name for atoms in without_forces for name in unused_vectors(atoms)})
    if names:
        warnings.warn(
            f"{len(without_forces)} frames have no forces; "
            f"if {' or '.join(names)} holds them, pass --forces-key (forces_key=)",
            AseUqWarning,
            stacklevel=4,
        )
