"""Any function of a calculator, at the reference's accuracy, from labels where its result rests."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example, as_example, naming
from ase_uq.errors import InputError
from ase_uq.learning.run import Run, digest
from ase_uq.learning.searching.confirming import (
    SETTINGS,
    Answer,
    Errors,
    Trial,
    structures_to_test,
    with_errors,
)
from ase_uq.learning.searching.corrected_model import (
    EXACT,
    GPCorrectedModel,
    NeedsLabel,
    Remembered,
)
from ase_uq.learning.searching.recording import RecordingCalculator
from ase_uq.learning.searching.search import Ended, Search, gap
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.identity import kind_of
from ase_uq.uncertainty.estimate import Estimate, as_numbers

IDLE_ROUNDS = 4
"""Rounds in which the reference confirms every optimiser's end, and the result still moves."""
NUDGE = 0.003
"""Å by which the atoms of a structure are moved after its job has failed twice."""


class Property(Search):
    """See `ActiveLearner.learn_property`."""

    task = "property"

    def __init__(self, run: Run, function: Callable[[Any], Any], tolerance: Any, unit: str) -> None:
        super().__init__(run)
        if not callable(function):
            raise InputError("pass a function that takes a calculator and returns numbers")
        self._tolerance = np.asarray(tolerance)
        if self._tolerance.dtype.kind not in "iuf" or not (self._tolerance > 0).all():
            raise InputError(f"tolerance must be above zero, not {tolerance!r}")
        self._function = function
        self._unit = unit
        self._computed: dict[Any, Prediction] = {}
        self._frames: list[Atoms] = []
        """Those of the function's last whole run."""
        self._earlier: list[Example] = []
        self._stressed: set[Any] = set()
        self._value = np.array(np.nan)
        self._bar = np.array(np.inf)
        self._rests_on_labels_alone = False

    def find_jobs(self) -> None:
        """A function is known by what the bare model makes of it."""
        try:
            first = self._answer()
        except NeedsLabel as unknown:
            self.name = digest([unknown.atoms], text=getattr(self._function, "__qualname__", ""))
        else:
            self._check(first)
            text = " ".join(f"{value:.3g}" for value in first.value.flat)
            self.name = digest(first.witness.asked[:1], text=text)
            self._frames = first.witness.asked
        super().find_jobs()
        # Other questions' labels serve too. Later ones would make a resume take another way.
        first_round = self._plans[0].round if self._plans else np.inf
        labels = [job for job in self._store.usable.values() if job.round < first_round]
        earlier = [job for job in labels if "forces" in job.results]
        self._earlier = [as_example(job.atoms) for job in earlier]
        self._relies_on.update(job.number for job in earlier)

    def needs(self, atoms: Atoms) -> list[str]:
        return ["forces", "stress"] if kind_of(atoms) in self._stressed else ["forces"]

    def search(self) -> None:
        trial = None
        idle_rounds = 0
        while True:
            labels_before = len(self.known)
            answer = self._whole_answer()
            self._check(answer, is_first=False)
            if len(self.known) > labels_before:  # it has left the ground that was tested
                trial = None
            self._value = answer.value
            self._frames = answer.witness.asked
            self.pulay = answer.model.pulay
            if self._is_confirmed(answer, trial):
                return
            is_idle = trial and trial.ends_were_at_rest and not answer.open_points
            idle_rounds = idle_rounds + 1 if is_idle else 0
            if idle_rounds >= IDLE_ROUNDS:
                raise Ended(
                    "the reference confirms where its optimisers stop, but that leaves the result "
                    "open; give them a smaller fmax"
                )
            trial = self._trial(answer)

    def outcome(self) -> Estimate:
        reason = self.reason
        bar = self._bar + np.zeros(self._value.shape)
        if self.converged:
            reason = "labels that it had not used confirm it"
            if self._rests_on_labels_alone:
                reason = "it was computed from the reference's labels alone"
            # No test shows where else the function's optimisers might have stopped.
            bar = np.where(np.isfinite(self._tolerance), self._tolerance, bar)
        found = self._value, bar, self.with_notes(reason)
        return Estimate(*found, unit=self._unit, labels=self.labels, converged=self.converged)

    def _is_confirmed(self, answer: Answer, trial: Trial | None) -> bool:
        """Set the bar, and tell whether it is within the tolerance."""
        self._rests_on_labels_alone = not (answer.open_paths or answer.open_points)
        self._bar = np.array(np.inf)
        if answer.unchecked_steps():
            return False
        if self._rests_on_labels_alone:
            self._bar = np.array(0.0)
        elif trial:
            self._bar = trial.bar(answer)
        self._check_the_noise_is_small(answer)
        if not (self._bar <= self._tolerance).all():
            return False
        self._bar = self._bar + self._scatter(answer, trial.errors() if trial else {})
        if not (self._bar <= self._tolerance).all():
            return False
        if any(path.ran_out_of_steps for path in answer.witness.paths):
            self._bar = np.array(np.inf)
            raise Ended("an optimiser of the function runs out of steps, so allow it more")
        return True

    def _check_the_noise_is_small(self, answer: Answer) -> None:
        flaws = [answer.model.flaws(kind_of(atoms)) for atoms in answer.witness.asked]
        energy = max(flaw.energy_noise for flaw in flaws)
        forces = max(flaw.force_noise for flaw in flaws)
        scatter = self._scatter(answer, {})
        if not (scatter <= self._tolerance).all():
            self._bar = self._bar + scatter
            raise Ended(
                f"the reference's noise, of about {1e3 * energy:.2g} meV and {1e3 * forces:.2g} "
                "meV/Å, moves the result by more than the tolerance. Converge the reference more "
                "tightly, and keep its k-mesh fixed"
            )

    def _scatter(self, answer: Answer, errors: dict[Any, Errors]) -> Any:
        """Return the bar from the reference's noise, and from such errors on unlabelled points."""
        kinds = {kind_of(atoms) for atoms in answer.witness.asked}
        is_noisy = any(max(answer.model.flaws(kind)[1:]) > 0 for kind in kinds)
        if not is_noisy and not (errors and answer.open_points):
            return 0.0
        rng = np.random.default_rng(0)
        changes = []
        for _ in range(SETTINGS.draws):
            try:
                value = self._function(RecordingCalculator(with_errors(answer.model, errors, rng)))
            except (NeedsLabel, ArithmeticError, RuntimeError, ValueError):
                return np.inf  # such errors derail the function, as when a fit finds no minimum
            changes.append(as_numbers(value, "the function") - answer.value)
        spread = np.sqrt(np.mean(np.square(changes), axis=0))
        return SETTINGS.spreads * np.nan_to_num(spread, nan=np.inf)

    def _trial(self, answer: Answer) -> Trial | None:
        """Label what tests the answer. Only a round that has failed nowhere can confirm it."""
        paths, points = structures_to_test(answer)
        tested = [*(path.end for path in paths), *points]
        labels = self._label([*tested, *answer.unchecked_steps(tested)])
        if not all(labels):
            return None
        found = list(filter(None, labels))[: len(tested)]
        return Trial(answer, list(zip(paths, found, strict=False)), found[len(paths) :])

    def _prior(self, atoms: Atoms) -> Potential | None:
        prior = self.prior_for(atoms)
        return prior and Remembered(prior, self._computed)

    def _answer(self) -> Answer:
        model = GPCorrectedModel([*self._earlier, *self.known], self._frames, self._prior)
        witness = RecordingCalculator(model)
        try:
            value = as_numbers(self._function(witness), "the function")
        finally:
            self._stressed |= witness.stressed
        if not witness.asked:
            raise InputError(
                "the function never used the calculator that it was given. If it keeps results in "
                "files, as Vibrations does, let it use a new folder each time"
            )
        return Answer(value, witness, model)

    def _whole_answer(self) -> Answer:
        """Run the function, and label at once wherever it comes upon nothing to go by."""
        while True:
            try:
                return self._answer()
            except NeedsLabel as unknown:
                self._label([unknown.atoms])

    def _check(self, answer: Answer, is_first: bool = True) -> None:
        """Refuse a function that no label could confirm."""
        if self._tolerance.shape not in ((), answer.value.shape):
            raise InputError(f"give one tolerance, or one for each value {answer.value.shape}")
        if not is_first and self._frames:
            return
        if is_first and not np.isfinite(answer.value).all():
            raise InputError(f"on the model, the function gives {answer.value}")
        again = as_numbers(self._function(RecordingCalculator(answer.model)), "the function")
        if (abs(answer.value - again) > self._tolerance / 4).any():
            raise InputError(
                "the function gives other results from call to call, so no label can confirm one. "
                "Fix its seeds; for an average over a run, use thermal_average"
            )
        points = answer.witness.points
        for atoms in (*(path.end for path in answer.witness.paths), *points):
            with naming(atoms.get_chemical_formula()):
                self.check_can_be_labelled(atoms)
        for one, other in pairwise(points):
            if kind_of(one) == kind_of(other) and 1e-9 < gap(one, other) < 2 * EXACT:
                raise InputError(
                    f"the function takes steps of {gap(one, other):.1g} Å, and no reference tells "
                    "such structures apart. Take finite differences over 0.001 Å or more"
                )

    def _label(self, frames: Sequence[Atoms]) -> list[Example | None]:
        """Label the frames. One that fails is tried again, and then with its atoms nudged."""
        for atoms in frames:
            self.check_can_be_labelled(atoms)
        labels = self.label(frames)
        for nudge in (0.0, NUDGE):
            failed = [index for index, label in enumerate(labels) if label is None]
            again = [frames[index].copy() for index in failed]
            for atoms in again:
                atoms.rattle(nudge, seed=len(self.known))
            for index, label in zip(failed, self.label(again) if again else [], strict=True):
                labels[index] = label
        has_stress = any(label.stress is not None for label in (*self._earlier, *self.known))
        if self._stressed and self.known and not has_stress:
            raise Ended("the function needs the stress, and the oracle gives none")
        return labels
