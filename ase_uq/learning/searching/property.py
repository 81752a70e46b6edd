"""The search behind `ActiveLearner.learn_property`: any function's value by the reference.

The user's function takes an ASE calculator and returns numbers, such as a lattice constant. It runs
on a model that is corrected to agree with the labels so far (see `corrected_model`). Each round
labels some of the structures that the result depends on, and runs the function again. The search
has converged when labels that the model had not used leave the result within the tolerance (see
`confirming`).

Only this module may call the function, since `recording` reads the call stack up to it.

A label is the reference's result for one structure. A "path" is the steps of an optimiser that the
function runs, and a "point" is a structure that it evaluates directly. A "trial" is one round's
test of the result. Structures are of one "kind" if they differ only in their geometry.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example, as_example, naming
from ase_uq.errors import InputError
from ase_uq.learning.run import Run, digest
from ase_uq.learning.searching.confirming import (
    ErrorSizes,
    FunctionRun,
    PropertyTrialSettings,
    Trial,
    structures_to_test,
    with_random_errors,
)
from ase_uq.learning.searching.corrected_model import (
    SAME_STRUCTURE,
    CachedPotential,
    GPCorrectedModel,
    NeedsLabel,
    PropertyModelSettings,
)
from ase_uq.learning.searching.coverage import DirectionCoverageSettings
from ase_uq.learning.searching.recording import RecordingCalculator
from ase_uq.learning.searching.search import Search, SearchEnded, max_displacement
from ase_uq.learning.searching.surrogate import SurrogateSettings
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.identity import kind_of
from ase_uq.uncertainty.estimate import Estimate, as_numbers


@dataclass(frozen=True)
class PropertySearchSettings(StoredChoices):
    """When the search gives up, and how it measures noise. The values were set by hand."""

    max_idle_rounds: int = 4
    """The search ends after this many rounds in a row in which the reference confirms the end of
    every optimiser, and the result still moves."""
    resting_step: float = 0.02
    """Å. An optimiser whose last allowed step is longer than this has not come to rest."""
    nudge: float = 0.003
    """Å by which the atoms of a structure are rattled after its job has failed twice."""
    noisy_runs: int = 6
    """How often the function runs with random errors, to see what those do to the result."""
    bar_deviations: float = 2.0
    """The bar takes in this many standard deviations of those runs."""
    repeat_tolerance_share: float = 0.25
    """Two runs of the function on one model must agree within this share of the tolerance."""


class Property(Search):
    """The search for the reference's value of ``function(calculator)``.

    ``tolerance`` is one number, or one for each value. ``unit`` is only printed.
    """

    task = "property"

    def __init__(self, run: Run, function: Callable[[Any], Any], tolerance: Any, unit: str) -> None:
        super().__init__(run)
        if not callable(function):
            raise InputError("pass a function that takes a calculator and returns numbers")
        self._tolerance = np.asarray(tolerance)
        is_numeric = self._tolerance.dtype.kind in "iuf"
        if not is_numeric or not (self._tolerance > 0).all():
            raise InputError(f"tolerance must be above zero, not {tolerance!r}")
        self._function = function
        self._unit = unit
        self._prior_cache: dict[Any, Prediction] = {}
        self._frames: list[Atoms] = []
        """The structures that the function evaluated in its last complete run."""
        self._older_labels: list[Example] = []
        """The labels that the folder held before this search began."""
        self._kinds_needing_stress: set[Any] = set()
        self._value = np.array(np.nan)
        self._bar = np.array(np.inf)
        self._rests_on_labels_alone = False

    def load_earlier_jobs(self) -> None:
        """Name the search, and read its earlier jobs and the folder's older labels."""
        self.name = self._name_from_a_first_run()
        super().load_earlier_jobs()
        # Labels that came after the first round are left out: a resume would take another route.
        first_round = self._plans[0].round if self._plans else np.inf
        older = [
            job
            for job in self._store.usable.values()
            if job.round < first_round and "forces" in job.results
        ]
        self._older_labels = [as_example(job.atoms) for job in older]
        self._jobs_relied_on.update(job.number for job in older)

    def needs(self, atoms: Atoms) -> list[str]:
        """Ask for the stress too if the function has used it on this kind of structure."""
        if kind_of(atoms) in self._kinds_needing_stress:
            return ["forces", "stress"]
        return ["forces"]

    def search(self) -> None:
        """Run the function and test its result in turn, until a test confirms it."""
        trial = None
        idle_rounds = 0
        while True:
            labels_before = len(self.known_labels)
            run = self._run_function_to_its_end()
            self._check_the_shape(run)
            if not self._frames:  # it has not run to its end before, and so was never checked
                self._check_it_can_be_confirmed(run)
            if len(self.known_labels) > labels_before:  # it has left the region that was tested
                trial = None
            self._value = run.value
            self._frames = run.recorder.structures
            self.pulay = run.model.pulay
            if self._is_confirmed(run, trial):
                return
            is_idle = trial and trial.ends_were_at_rest and not run.unlabelled_points
            idle_rounds = idle_rounds + 1 if is_idle else 0
            if idle_rounds >= self._settings.max_idle_rounds:
                raise SearchEnded(
                    "the reference confirms where its optimisers stop, but that leaves the result "
                    "open; give them a smaller fmax"
                )
            trial = self._label_a_trial(run)

    def outcome(self) -> Estimate:
        """Return the latest value with its bar, which is the tolerance once it has converged."""
        reason = self.reason
        bar = self._bar + np.zeros(self._value.shape)
        if self.converged:
            reason = "labels that it had not used confirm it"
            if self._rests_on_labels_alone:
                reason = "it was computed from the reference's labels alone"
            # No test shows where else the function's optimisers might have stopped.
            bar = np.where(np.isfinite(self._tolerance), self._tolerance, bar)
        return Estimate(
            self._value,
            bar,
            self.with_pulay_note(reason),
            unit=self._unit,
            labels=self.reference_calls,
            converged=self.converged,
        )

    @property
    def _settings(self) -> PropertySearchSettings:
        return self.folder.choices(PropertySearchSettings)

    def _name_from_a_first_run(self) -> str:
        """Return a digest of the function's first structure and its value on the bare model.

        A function cannot be stored, so this is how a later call is known to ask the same.
        """
        try:
            run = self._run_function()
        except NeedsLabel as unknown:
            return digest([unknown.atoms], text=getattr(self._function, "__qualname__", ""))
        self._check_the_shape(run)
        if not np.isfinite(run.value).all():
            raise InputError(f"on the model, the function gives {run.value}")
        self._check_it_can_be_confirmed(run)
        self._frames = run.recorder.structures
        values = " ".join(f"{value:.3g}" for value in run.value.flat)
        return digest(self._frames[:1], text=values)

    def _is_confirmed(self, run: FunctionRun, trial: Trial | None) -> bool:
        """Set the bar, and tell whether it is within the tolerance."""
        self._rests_on_labels_alone = not (run.unlabelled_paths or run.unlabelled_points)
        self._bar = np.array(np.inf)
        if run.unchecked_steps():
            return False
        if self._rests_on_labels_alone:
            self._bar = np.array(0.0)
        elif trial:
            self._bar = trial.bar(run)
        self._check_the_noise_is_small(run)
        if not self._is_within_tolerance(self._bar):
            return False
        errors = trial.largest_errors() if trial else {}
        self._bar = self._bar + self._scatter(run, errors)
        if not self._is_within_tolerance(self._bar):
            return False
        if any(path.was_cut_off(self._settings.resting_step) for path in run.recorder.paths):
            self._bar = np.array(np.inf)
            raise SearchEnded("an optimiser of the function runs out of steps, so allow it more")
        return True

    def _is_within_tolerance(self, bar: Any) -> bool:
        return bool((bar <= self._tolerance).all())

    def _check_the_noise_is_small(self, run: FunctionRun) -> None:
        """End the search if the reference's noise alone moves the result by over the tolerance."""
        flaws = [run.model.flaws(kind_of(atoms)) for atoms in run.recorder.structures]
        energy = max(flaw.energy_noise for flaw in flaws)
        forces = max(flaw.force_noise for flaw in flaws)
        scatter = self._scatter(run, {})
        if not self._is_within_tolerance(scatter):
            self._bar = self._bar + scatter
            raise SearchEnded(
                f"the reference's noise, of about {1e3 * energy:.2g} meV and {1e3 * forces:.2g} "
                "meV/Å, moves the result by more than the tolerance. Converge the reference more "
                "tightly, and keep its k-mesh fixed"
            )

    def _scatter(self, run: FunctionRun, errors: dict[Any, ErrorSizes]) -> Any:
        """Return the bar from the reference's noise, and from such errors on unlabelled points."""
        kinds = {kind_of(atoms) for atoms in run.recorder.structures}
        flaws = map(run.model.flaws, kinds)
        is_noisy = any(flaw.energy_noise > 0 or flaw.force_noise > 0 for flaw in flaws)
        if not is_noisy and not (errors and run.unlabelled_points):
            return 0.0
        rng = np.random.default_rng(0)
        changes = []
        for _ in range(self._settings.noisy_runs):
            calculator = RecordingCalculator(with_random_errors(run.model, errors, rng))
            try:
                value = self._function(calculator)
            except (NeedsLabel, ArithmeticError, RuntimeError, ValueError):
                return np.inf  # such errors derail the function, as when a fit finds no minimum
            changes.append(as_numbers(value, "the function") - run.value)
        deviation = np.sqrt(np.mean(np.square(changes), axis=0))
        return self._settings.bar_deviations * np.nan_to_num(deviation, nan=np.inf)

    def _label_a_trial(self, run: FunctionRun) -> Trial | None:
        """Label the structures that test a run. If any job fails, it is no test: return None."""
        paths, points = structures_to_test(run)
        tested = [*(path.end for path in paths), *points]
        labels = self._label_with_retries([*tested, *run.unchecked_steps(tested)])
        if not all(labels):
            return None
        succeeded = list(filter(None, labels))
        ends = list(zip(paths, succeeded, strict=False))
        return Trial(run, ends, succeeded[len(paths) : len(tested)])

    def _cached_prior(self, atoms: Atoms) -> Potential | None:
        prior = self.prior_for(atoms)
        return CachedPotential(prior, self._prior_cache) if prior else None

    def _run_function(self) -> FunctionRun:
        """Run the function on the model, corrected by all labels. It may raise `NeedsLabel`."""
        folder = self.folder
        model = GPCorrectedModel(
            [*self._older_labels, *self.known_labels],
            self._frames,
            self._cached_prior,
            folder.choices(PropertyModelSettings),
            SurrogateSettings.of(folder),
        )
        recorder = RecordingCalculator(model)
        try:
            value = as_numbers(self._function(recorder), "the function")
        finally:
            self._kinds_needing_stress |= recorder.kinds_needing_stress
        if not recorder.structures:
            raise InputError(
                "the function never used the calculator that it was given. If it keeps results in "
                "files, as Vibrations does, let it use a new folder each time"
            )
        trial_settings = folder.choices(PropertyTrialSettings)
        coverage_settings = folder.choices(DirectionCoverageSettings)
        return FunctionRun(value, recorder, model, trial_settings, coverage_settings)

    def _run_function_to_its_end(self) -> FunctionRun:
        """Run the function. Wherever the model knows nothing, get a label and start again."""
        while True:
            try:
                return self._run_function()
            except NeedsLabel as unknown:
                self._label_with_retries([unknown.atoms])

    def _check_the_shape(self, run: FunctionRun) -> None:
        if self._tolerance.shape not in ((), run.value.shape):
            raise InputError(f"give one tolerance, or one for each value {run.value.shape}")

    def _check_it_can_be_confirmed(self, run: FunctionRun) -> None:
        """Refuse a function that is random, or whose structures the reference cannot handle."""
        again = as_numbers(self._function(RecordingCalculator(run.model)), "the function")
        if (abs(run.value - again) > self._tolerance * self._settings.repeat_tolerance_share).any():
            raise InputError(
                "the function gives other results from call to call, so no label can confirm one. "
                "Fix its seeds; for an average over a run, use thermal_average"
            )
        ends = [path.end for path in run.recorder.paths]
        points = run.recorder.points
        for atoms in (*ends, *points):
            with naming(atoms.get_chemical_formula()):
                self.check_can_be_labelled(atoms)
        for one, other in pairwise(points):
            if kind_of(one) != kind_of(other):
                continue
            step = max_displacement(one, other)
            if 1e-9 < step < 2 * SAME_STRUCTURE:  # more than rounding, yet one label fits both
                raise InputError(
                    f"the function takes steps of {step:.1g} Å, and no reference tells "
                    "such structures apart. Take finite differences over 0.001 Å or more"
                )

    def _label_with_retries(self, frames: Sequence[Atoms]) -> list[Example | None]:
        """Label the frames. One that fails is tried again, and then with its atoms nudged."""
        for atoms in frames:
            self.check_can_be_labelled(atoms)
        labels = self.label(frames)
        for nudge in (0.0, self._settings.nudge):
            failed = [index for index, label in enumerate(labels) if label is None]
            if not failed:
                break
            retries = [frames[index].copy() for index in failed]
            for atoms in retries:
                atoms.rattle(nudge, seed=len(self.known_labels))
            for index, label in zip(failed, self.label(retries), strict=True):
                labels[index] = label
        all_labels = [*self._older_labels, *self.known_labels]
        has_stress = any(label.stress is not None for label in all_labels)
        if self._kinds_needing_stress and self.known_labels and not has_stress:
            raise SearchEnded("the function needs the stress, and the oracle gives none")
        return labels
