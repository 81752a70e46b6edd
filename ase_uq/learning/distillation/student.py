"""Training the own potential on what a teacher says of many structures, and on the real labels."""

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
from ase_uq.potentials.gmp_snn.potential import GMPPotential, recentre, reset_limits
from ase_uq.potentials.registry import rebuilt
from ase_uq.potentials.training.budget import check_positive
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.crossing import rows_of

SECONDS, STEPS = 300.0, 6000
"""The default budget, and the most steps of its last fit. More seconds allow more steps."""
ATOMS_PER_STEP, BATCH_ATOMS = 10, 200
"""The teacher labels at most so many atoms for each step of the last fit, and so many at a time."""
ROUNDS = (0.08, 0.15, 0.24)
"""Shares of the time for growing and labelling. A rough student is fitted before each round."""
ROUGH, FOLDS, LAST = 0.025, 0.17, 0.2
"""Shares of the time for each of those fits, for all folds, and for the last fit. The rest is left
for finishing, calibrating and saving."""
FINISHES, FINISH_RATE, FINISH = (0, 3, 10), 0.003, 0.02
"""A student ends on the real labels alone, which takes out what its teacher has wrong near them.
Too much of that makes it forget, so held-out labels choose among these steps for each label. The
other two are the learning rate, and the largest share of the time for one such fit."""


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

    The ``teacher`` was fitted to the labelled ``frames``, and has `held_out` errors for them. The
    student then has such errors too, so that it can be calibrated on the same frames. Its bars
    know only those: a structure that just the teacher has labelled is as new to them as any.

    ``scores`` is how many such errors the bars need.
    ``max_steps`` are those of the last fit, and set the size of all other work. Given alone, they
    repeat exactly. ``options`` go to `GMPPotential.fit`.
    """
    check_positive(max_steps=max_steps, max_seconds=max_seconds)
    examples = list(training_examples(frames).values())
    real = [example.atoms for example in examples]
    held = teacher.held_out
    if held is None or (rows := rows_of(held, real)) is None:
        raise InputError("the teacher has no held-out errors for these very structures")
    seconds = max_seconds or (None if max_steps else SECONDS)
    steps = max_steps or round(STEPS * max((seconds or 0) / SECONDS, 1))
    rng = np.random.default_rng(student.seed)
    by_row = chosen_folds(held, scores, rng)
    folds = by_row[rows]
    mover = cast(GMPPotential, rebuilt(student))
    shown = options.get("progress")
    layout = "{l_bar}{bar}| {elapsed}"
    quiet = None if shown is None else not shown
    with tqdm(desc="student", total=1.0, disable=quiet, leave=False, bar_format=layout) as bar:
        course = _Course(teacher, steps, seconds, options, bar)
        scored = list(compress(real, folds >= 0))
        said = course.answers(scored)
        course.fit(mover, real, ROUGH, "first fit")
        grower = Grower(real, mover, rng)
        for number, share in enumerate(ROUNDS):
            if number:
                course.fit(mover, real, ROUGH, "rough fit", warm=number > 1)
            course.label(grower, share)
        if not course.grown:
            raise AseUqError("the teacher gave no sound label for any structure near the data")

        unseen: dict[int, dict[int, Prediction]] = {length: {} for length in FINISHES}
        for fold in range(count := folds.max() + 1):
            course.fit(student, real, FOLDS / count, "fit without some labels", folds != fold)
            for length, own in unseen.items():
                trial = cast(GMPPotential, rebuilt(student))
                with warnings.catch_warnings(action="ignore", category=AseUqWarning):
                    course.finish(trial, list(compress(real, folds != fold)), length)
                own |= {int(i): trial.predict(real[i]) for i in np.flatnonzero(folds == fold)}
        best = min(FINISHES, key=lambda length: _error_on(examples, unseen[length]))
        course.fit(student, real, LAST, "last fit", warm=True)
        course.finish(student, real, best)
        reset_limits(student, real + course.grown)
    keys = structure_keys(scored).tolist()
    at = np.flatnonzero(folds >= 0).tolist()
    found: dict[int, tuple[Example, Prediction, Prediction]] = {
        key: (examples[i], unseen[best][i], answer)
        for key, i, answer in zip(keys, at, said, strict=True)
    }
    student.held_out = held_out_errors(held, by_row, found)
    return course.grown


@dataclass
class _Course:
    """The structures that the teacher has labelled, and the budget."""

    teacher: Potential
    steps: int
    seconds: float | None
    options: dict[str, Any]
    bar: tqdm
    grown: list[Atoms] = field(default_factory=list)
    ancestors: list[int] = field(default_factory=list)
    """For each of them, the index of the real structure that it was grown from."""
    _start: float = field(default_factory=time.monotonic)
    _spent: float = 0.0

    def fit(
        self,
        potential: GMPPotential,
        real: Sequence[Atoms],
        share: float,
        stage: str,
        used: np.ndarray | None = None,
        warm: bool = False,
    ) -> None:
        """Train on the real structures in the mask ``used``, and on all that grew from those."""
        used = np.ones(len(real), dtype=bool) if used is None else used
        real = list(compress(real, used))
        grown = list(compress(self.grown, used[self.ancestors]))
        steps = max(round(self.steps * share / LAST * (1 if grown else 0.25)), min(self.steps, 30))
        options: dict[str, Any] = self.options | {
            "max_steps": steps,
            "max_seconds": self._begin(stage, share),
        }
        with warnings.catch_warnings():
            if share != LAST:  # the last fit gives the warnings
                warnings.simplefilter("ignore", AseUqWarning)
            potential.fit(
                real + grown,
                validation_fraction=0.0,
                warm_start=warm,
                emphasis=range(len(real)),
                **options,
            )
        recentre(potential, real)

    def finish(self, potential: GMPPotential, real: Sequence[Atoms], length: int) -> None:
        """Train on briefly on the real structures alone, with ``length`` steps for each."""
        if steps := min(length * len(real), self.steps // 4):
            budget = {"max_steps": steps, "max_seconds": self.seconds and FINISH * self.seconds}
            options: dict[str, Any] = self.options | budget | {"learning_rate": FINISH_RATE}
            potential.fit(real, validation_fraction=0.0, warm_start=True, **options)
            recentre(potential, real)

    def label(self, grower: Grower, share: float) -> None:
        """Grow structures and have them labelled, for this share of the budget."""
        seconds = self._begin("labelling", share)
        started = time.monotonic()
        most = ATOMS_PER_STEP * self.steps * share / sum(ROUNDS)
        left = most
        last = 0.0
        while left > 0 and (not seconds or not last or time.monotonic() - started + last < seconds):
            before = time.monotonic()
            drawn = []
            size = 0
            while size < min(BATCH_ATOMS, left):
                drawn += [own] if (own := grower.draw()) else []
                size += len(own[1]) if own else 1
            for ancestor, atoms, answer in self._answered(drawn):
                forces = np.linalg.norm(np.asarray(answer.forces), axis=1)
                if np.isfinite(answer.energy) and forces.max() < grower.largest_force:
                    self.grown.append(_labelled(atoms, answer, type(self.teacher).__name__))
                    self.ancestors.append(ancestor)
            left = left - size
            last = time.monotonic() - before
            done = max(1 - left / most, (time.monotonic() - started) / (seconds or np.inf))
            self._show(share * max(1 - done, 0), f"{len(self.grown)} structures labelled")

    def answers(self, frames: Sequence[Atoms]) -> list[Prediction]:
        return self.teacher.complete_all(frames, self.options.get("device", "cpu"))

    def _answered(self, drawn: list[tuple[int, Atoms]]) -> list[tuple[int, Atoms, Prediction]]:
        """Leave out those that the teacher fails on, as xTB does where it cannot converge."""
        with suppress(CalculatorError):
            answers = self.answers([atoms for _, atoms in drawn]) if drawn else []
            return [(*own, answer) for own, answer in zip(drawn, answers, strict=True)]
        return [own for one in drawn for own in self._answered([one])] if drawn[1:] else []

    def _begin(self, stage: str, share: float) -> float | None:
        """Return the seconds of a stage. Time that earlier ones saved or lost is shared out."""
        self._show(0.0, stage)
        rest = 1 - self._spent
        self._spent = self._spent + share
        if self.seconds is None:
            return None
        return max(self._start + self.seconds - time.monotonic(), 1e-3) * share / rest

    def _show(self, to_come: float, stage: str) -> None:
        """``to_come`` is the share of the budget that the present stage has not yet used."""
        self.bar.n = self._spent - to_come
        self.bar.set_description(f"student, {stage}")


def _error_on(examples: Sequence[Example], predictions: dict[int, Prediction]) -> float:
    """Return the `mean_error` of predictions that are keyed by their row among the examples."""
    return mean_error(
        Residual.between(prediction, examples[row], len(examples[row].atoms))
        for row, prediction in predictions.items()
    )


def _labelled(atoms: Atoms, answer: Prediction, teacher: str) -> Atoms:
    results = {name: getattr(answer, name) for name in ("energy", "forces", "stress")}
    own = with_results(atoms, {name: v for name, v in results.items() if v is not None})
    own.info |= {ACCEPTED: True, TEACHER: teacher}
    return own
