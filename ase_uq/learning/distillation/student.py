"""Distillation: training the fast built-in potential (the student) on a slow teacher model.

The teacher was fitted to a few structures with real labels. `teach` grows many more structures from
those, has the teacher label them, and trains the student on both kinds. It also cross-validates the
student on the real labels, so that it can get error bars without more of them.
"""

from __future__ import annotations

import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import compress
from typing import Any, cast

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculatorError
from tqdm import tqdm

from ase_uq.data.example import ACCEPTED, Example
from ase_uq.data.labels import TEACHER, training_examples, with_results
from ase_uq.errors import AseUqError, AseUqWarning, InputError
from ase_uq.learning.distillation.growing import Grower
from ase_uq.learning.distillation.held_out import chosen_folds, held_out_errors
from ase_uq.potentials.adapted.cross_validation import (
    Residual,
    mean_error,
)
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.potentials.gmp_snn.potential import (
    GMPPotential,
    refit_reference_energies,
    reset_safety_limits,
)
from ase_uq.potentials.registry import rebuilt
from ase_uq.potentials.training.budget import check_positive
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.crossing import rows_of


@dataclass(frozen=True)
class DistillationSettings:
    """How the budget of a distillation is spent. The values were set by hand.

    The shares are of the whole time. What they leave is for fine-tuning, calibrating and saving.
    """

    seconds: float = 300.0
    """The default budget."""
    steps: int = 6000
    """The most steps of the last fit under that budget. More seconds allow more steps."""
    atoms_per_step: int = 10
    """The teacher labels at most this many atoms for each step of the last fit."""
    batch_atoms: int = 200
    """The teacher gets about this many atoms at a time."""
    labelling_shares: tuple[float, ...] = (0.08, 0.15, 0.24)
    """The share of each round of growing and labelling structures."""
    rough_fit_share: float = 0.025
    """The share of the fit before each such round, which gives the forces that move the atoms."""
    cross_validation_share: float = 0.17
    """The share of the fits of all folds together."""
    last_fit_share: float = 0.2
    """The share of the last fit. The other fits get steps in proportion to their shares."""
    real_only_step_factor: float = 0.25
    """The factor on the steps of a fit that has only the few real structures."""
    min_fit_steps: int = 30
    """No fit has fewer steps, unless the last fit has."""
    fine_tuning_lengths: tuple[int, ...] = (0, 3, 10)
    """The steps for each real label, among which cross-validation chooses.

    A student ends with fine-tuning on the real labels alone, which takes out what its teacher has
    wrong near them. Too much of that makes it forget the rest.
    """
    fine_tuning_rate: float = 0.003
    """The learning rate of fine-tuning."""
    fine_tuning_share: float = 0.02
    """The largest share of one fine-tuning."""
    fine_tuning_step_divisor: int = 4
    """One fine-tuning takes at most the steps of the last fit divided by this."""


DISTILLATION = DistillationSettings()
SECONDS = DISTILLATION.seconds
"""The default time limit of `teach`, which the command line shows."""


def teach(
    student: GMPPotential,
    teacher: Potential,
    frames: Sequence[Atoms],
    *,
    scores: int = 9,
    max_steps: int | None = None,
    max_seconds: float | None = None,
    **options: Any,
) -> list[Atoms]:
    """Train a new ``student``, and return the model-labelled structures that it learned from.

    The ``teacher`` was fitted to the labelled ``frames``, and has cross-validation residuals
    (``held_out``) for them. The student then has such residuals too, so that it can be calibrated
    on the same frames. Its error bars count only those frames as known, and not the structures that
    the teacher has labelled.

    ``scores`` is how many residuals the bars need. ``max_steps`` are those of the last fit, and set
    the size of all other work. With them and no ``max_seconds``, a run repeats exactly. ``options``
    go to `GMPPotential.fit`.
    """
    check_positive(max_steps=max_steps, max_seconds=max_seconds)
    examples = list(training_examples(frames).values())
    real = [example.atoms for example in examples]
    teacher_residuals = teacher.held_out
    rows = None if teacher_residuals is None else rows_of(teacher_residuals, real)
    if teacher_residuals is None or rows is None:
        raise InputError("the teacher has no held-out errors for these very structures")
    steps, seconds = _budget(max_steps, max_seconds)
    rng = np.random.default_rng(student.seed)
    folds_in_teacher_order = chosen_folds(teacher_residuals, scores, rng)
    folds = folds_in_teacher_order[rows]
    scored_indices = np.flatnonzero(folds >= 0).tolist()
    scored_frames = [real[index] for index in scored_indices]

    # `rebuilt` makes a copy.
    rough_student = cast(GMPPotential, rebuilt(student))
    with _progress_bar(options.get("progress")) as bar:
        distillation = _Distillation(teacher, steps, seconds, options, bar)
        teacher_predictions = distillation.ask_teacher(scored_frames)
        _grow_training_set(distillation, rough_student, real, rng)
        held_out = _cross_validate(distillation, student, real, folds)
        best_length = min(held_out, key=lambda length: _error_on(examples, held_out[length]))
        distillation.fit(student, real, DISTILLATION.last_fit_share, "last fit", warm=True)
        distillation.fine_tune(student, real, best_length)
        # The energy limits and the repulsive core must lie outside all data, not just the real.
        reset_safety_limits(student, real + distillation.grown)

    keys = structure_keys(scored_frames).tolist()
    scored = {
        key: (examples[index], held_out[best_length][index], prediction)
        for key, index, prediction in zip(keys, scored_indices, teacher_predictions, strict=True)
    }
    student.held_out = held_out_errors(teacher_residuals, folds_in_teacher_order, scored)
    return distillation.grown


def _budget(max_steps: int | None, max_seconds: float | None) -> tuple[int, float | None]:
    """Return the steps of the last fit, and the seconds for everything or None for no limit."""
    if max_steps:
        return max_steps, max_seconds
    seconds = max_seconds or DISTILLATION.seconds
    return round(DISTILLATION.steps * max(seconds / DISTILLATION.seconds, 1)), seconds


def _progress_bar(progress: bool | None) -> tqdm:
    """Return a bar for the share of the budget that is spent. None shows it only on a terminal."""
    disable = None if progress is None else not progress
    layout = "{l_bar}{bar}| {elapsed}"
    return tqdm(desc="student", total=1.0, disable=disable, leave=False, bar_format=layout)


def _grow_training_set(
    distillation: _Distillation,
    rough_student: GMPPotential,
    real: Sequence[Atoms],
    rng: np.random.Generator,
) -> None:
    """Grow and label structures in rounds. The rough student moves the atoms, and improves."""
    fit_share = DISTILLATION.rough_fit_share
    distillation.fit(rough_student, real, fit_share, "first fit")
    grower = Grower(real, rough_student, rng)
    for number, share in enumerate(DISTILLATION.labelling_shares):
        if number > 0:
            distillation.fit(rough_student, real, fit_share, "rough fit", warm=number > 1)
        distillation.label(grower, share)
    if not distillation.grown:
        raise AseUqError("the teacher gave no sound label for any structure near the data")


def _cross_validate(
    distillation: _Distillation, student: GMPPotential, real: Sequence[Atoms], folds: np.ndarray
) -> dict[int, dict[int, Prediction]]:
    """Fit the student without each fold, and predict the real structures of that fold.

    The result holds the predictions by the length of fine-tuning, and then by the index in
    ``real``. The student keeps the weights of its last fold.
    """
    predictions: dict[int, dict[int, Prediction]] = {
        length: {} for length in DISTILLATION.fine_tuning_lengths
    }
    fold_count = folds.max() + 1
    for fold in range(fold_count):
        share = DISTILLATION.cross_validation_share / fold_count
        is_used = folds != fold
        distillation.fit(student, real, share, "fit without some labels", is_used)
        for length in predictions:
            trial = cast(GMPPotential, rebuilt(student))
            with warnings.catch_warnings(action="ignore", category=AseUqWarning):
                distillation.fine_tune(trial, list(compress(real, is_used)), length)
            for index in np.flatnonzero(~is_used).tolist():
                predictions[length][index] = trial.predict(real[index])
    return predictions


@dataclass
class _Distillation:
    """One distillation in progress: its budget, and the structures labelled by the teacher."""

    teacher: Potential
    steps: int
    """The steps of the last fit."""
    seconds: float | None
    """The time limit for all stages together."""
    options: dict[str, Any]
    """The user's options for `GMPPotential.fit`."""
    bar: tqdm
    grown: list[Atoms] = field(default_factory=list)
    """The structures that the teacher has labelled."""
    ancestors: list[int] = field(default_factory=list)
    """For each of them, the index of the real structure that it was grown from."""
    _start_time: float = field(default_factory=time.monotonic)
    _allotted_share: float = 0.0
    """The share of the budget that the stages so far, with the present one, were given."""

    def fit(
        self,
        potential: GMPPotential,
        real: Sequence[Atoms],
        share: float,
        stage: str,
        used: np.ndarray | None = None,
        warm: bool = False,
    ) -> None:
        """Train on the real structures in the mask ``used``, and on all that grew from those.

        The fit gets this ``share`` of the budget, and the progress bar shows its ``stage``. With
        ``warm``, it starts from the potential's present weights.
        """
        used = np.ones(len(real), dtype=bool) if used is None else used
        real = list(compress(real, used))
        grown = list(compress(self.grown, used[self.ancestors]))
        steps = self.steps * share / DISTILLATION.last_fit_share
        if not grown:
            steps *= DISTILLATION.real_only_step_factor
        options: dict[str, Any] = self.options | {
            "max_steps": max(round(steps), min(self.steps, DISTILLATION.min_fit_steps)),
            "max_seconds": self._begin_stage(stage, share),
        }
        with warnings.catch_warnings():
            if share != DISTILLATION.last_fit_share:  # the last fit gives the warnings
                warnings.simplefilter("ignore", AseUqWarning)
            potential.fit(
                real + grown,
                validation_fraction=0.0,
                warm_start=warm,
                emphasis=range(len(real)),
                **options,
            )
        refit_reference_energies(potential, real)

    def fine_tune(self, potential: GMPPotential, real: Sequence[Atoms], length: int) -> None:
        """Train on briefly with the real structures alone, for ``length`` steps per structure."""
        steps = min(length * len(real), self.steps // DISTILLATION.fine_tuning_step_divisor)
        if not steps:
            return
        seconds = None if self.seconds is None else DISTILLATION.fine_tuning_share * self.seconds
        options: dict[str, Any] = self.options | {
            "max_steps": steps,
            "max_seconds": seconds,
            "learning_rate": DISTILLATION.fine_tuning_rate,
        }
        potential.fit(real, validation_fraction=0.0, warm_start=True, **options)
        refit_reference_energies(potential, real)

    def label(self, grower: Grower, share: float) -> None:
        """Grow structures and have the teacher label them, for this share of the budget."""
        seconds = self._begin_stage("labelling", share) or np.inf
        started = time.monotonic()
        all_atoms = DISTILLATION.atoms_per_step * self.steps
        atom_budget = all_atoms * share / sum(DISTILLATION.labelling_shares)
        atoms_left = atom_budget
        batch_seconds = 0.0
        while atoms_left > 0:
            # The first batch always runs, and a later one only if it is likely to end in time.
            if batch_seconds and time.monotonic() - started + batch_seconds >= seconds:
                break
            batch_started = time.monotonic()
            atoms_left -= self._label_batch(grower, min(DISTILLATION.batch_atoms, atoms_left))
            batch_seconds = time.monotonic() - batch_started
            done = max(1 - atoms_left / atom_budget, (time.monotonic() - started) / seconds)
            self._show_progress(share * max(1 - done, 0), f"{len(self.grown)} structures labelled")

    def ask_teacher(self, frames: Sequence[Atoms]) -> list[Prediction]:
        """Return the teacher's complete predictions for the structures."""
        return self.teacher.complete_all(frames, self.options.get("device", "cpu"))

    def _label_batch(self, grower: Grower, wanted_atoms: float) -> int:
        """Grow and label one batch, keep the plausible results, and return the atoms spent."""
        batch = []
        atom_count = 0
        while atom_count < wanted_atoms:
            drawn = grower.draw()
            if drawn is None:
                atom_count += 1  # so that the loop ends even if every draw fails
            else:
                ancestor, atoms = drawn
                batch.append((ancestor, atoms))
                atom_count += len(atoms)
        for ancestor, atoms, prediction in self._with_predictions(batch):
            forces = np.linalg.norm(np.asarray(prediction.forces), axis=1)
            if np.isfinite(prediction.energy) and forces.max() < grower.largest_force:
                self.grown.append(_labelled(atoms, prediction, type(self.teacher).__name__))
                self.ancestors.append(ancestor)
        return atom_count

    def _with_predictions(
        self, batch: list[tuple[int, Atoms]]
    ) -> list[tuple[int, Atoms, Prediction]]:
        """Add the teacher's prediction to each pair of an ancestor and a structure.

        Structures that the teacher fails on are left out, as where xTB does not converge. To find
        them, a batch that fails is tried again one by one.
        """
        if not batch:
            return []
        with suppress(CalculatorError):
            predictions = self.ask_teacher([atoms for _, atoms in batch])
            return [
                (*pair, prediction) for pair, prediction in zip(batch, predictions, strict=True)
            ]
        if len(batch) == 1:
            return []
        return [result for pair in batch for result in self._with_predictions([pair])]

    def _begin_stage(self, stage: str, share: float) -> float | None:
        """Return the seconds for a stage. Time that earlier ones saved or lost is shared out."""
        self._show_progress(0.0, stage)
        share_left = 1 - self._allotted_share
        self._allotted_share += share
        if self.seconds is None:
            return None
        # A time limit must be above zero, even when the budget is overspent.
        seconds_left = max(self._start_time + self.seconds - time.monotonic(), 1e-3)
        return seconds_left * share / share_left

    def _show_progress(self, unused_share: float, stage: str) -> None:
        """Update the bar. The present stage has yet to spend ``unused_share`` of the budget."""
        self.bar.n = self._allotted_share - unused_share
        self.bar.set_description(f"student, {stage}")


def _error_on(examples: Sequence[Example], predictions: dict[int, Prediction]) -> float:
    """Return the `mean_error` of predictions that are keyed by their row among the examples."""
    return mean_error(
        Residual.between(prediction, examples[row], len(examples[row].atoms))
        for row, prediction in predictions.items()
    )


def _labelled(atoms: Atoms, prediction: Prediction, teacher_name: str) -> Atoms:
    """Return a copy that carries the teacher's prediction as its label, and is marked as such."""
    results = {name: getattr(prediction, name) for name in ("energy", "forces", "stress")}
    frame = with_results(
        atoms, {name: value for name, value in results.items() if value is not None}
    )
    # ACCEPTED exempts the label from the checks for wrong labels.
    frame.info |= {ACCEPTED: True, TEACHER: teacher_name}
    return frame
