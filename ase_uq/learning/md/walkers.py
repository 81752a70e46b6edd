"""Moving the walkers of learning during MD with ASE, and choosing frames from their paths.

A walker is one trajectory from one of the user's starts. In each round, every walker runs one
segment under the guard. The frame that stops it, and some random trusted frames, go into the
round's batch. `rounds.py` explains the kinds of jobs, and learns their labels.

A "bias" is of two kinds here. ``settings.bias`` pulls atoms towards what the model does not know.
`has_bias` and `_check_bias` are about an energy that the user's dynamics add, such as a restraint.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.errors import AseUqError, GeometryError, InputError, NotFittedError, RunFolderError
from ase_uq.guard.observer import moving_images
from ase_uq.learning.md.bias import BiasedCalculator, UncertaintyBiasChoices
from ase_uq.learning.md.integrators import (
    TimeStepError,
    blow_up_error,
    detach_writers,
    dynamics_at,
    has_blown_up,
    state_reader,
    trajectory_file,
)
from ase_uq.learning.md.restraints import check_bias_is_static, has_bias, unchanging_bias
from ase_uq.learning.md.rounds import Batch, Rounds
from ase_uq.learning.md.segment import ScoutChoices, Segment
from ase_uq.learning.md.settings import MDSettings, blow_up_marker
from ase_uq.learning.md.tracks import Track
from ase_uq.learning.places import is_too_large, random_cell
from ase_uq.learning.run import digest
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import MDPlan, Walker
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import kind_of
from ase_uq.structures.supercells import check_large_enough


@dataclass(frozen=True)
class WalkerChoices(StoredChoices):
    """How far walkers move in a round, and which frames they label. All were set by hand."""

    segment_steps: int = 5000
    """The longest segment, so that progress is committed at least this often."""
    audits_per_segment: int = 4
    """A segment also ends at this many audited steps, so that their labels can adapt α."""
    unbiased_steps: int = 500
    """The length of the side run without the bias that gives a biased run a calibration frame."""
    stalled_steps: int = 10
    """After a shorter segment, the frames beyond the stop are labelled even if they are trusted."""
    calibration_per_training: int = 2
    """Until the model has bars, this many steps go to calibration for each that goes to
    training."""


@dataclass
class Walkers:
    """Moves each walker until it needs a label. See `ActiveLearner.learn_from_md`."""

    rounds: Rounds
    make_dynamics: Callable[[Atoms], Any]
    starts: Sequence[Atoms]
    settings: MDSettings
    track: Track
    _dynamics_file: str | None = field(default=None, init=False)
    """The trajectory file that the user's dynamics write themselves, if any."""
    _bias_is_checked: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.run = self.rounds.run
        self.guard = self.settings.make_guard()
        self._choices = self.run.folder.choices(WalkerChoices)
        self._scout_choices = self.run.folder.choices(ScoutChoices)
        self._bias_choices = self.run.folder.choices(UncertaintyBiasChoices)

    def committed_state(self) -> tuple[list[Walker], list[Atoms]]:
        """Return where the walkers stand after the last finished round, and their atoms.

        Every run goes on from here, after a stop as after a kill.
        """
        walkers = [Walker() for _ in self.starts]
        states = [without_labels(atoms) for atoms in self.starts]
        records = self.rounds.records
        if records:
            # They are copies, since a round moves them on.
            walkers = [walker.for_next_round() for walker in records[-1].plan.walkers]
            stored = self.run.folder.walkers(records[-1].plan)
            for atoms, start in zip(stored, states, strict=True):
                atoms.constraints = start.constraints  # a file holds only ASE's constraints
            states = stored
        return walkers, list(map(self.track.catch_up, walkers, states))

    @property
    def finished(self) -> bool:
        """Whether every walker has come to its end."""
        return all(map(self._has_ended, self.committed_state()[0]))

    def store_settings(self) -> None:
        """Store the settings and the starts, or refuse starts that are not those of the folder."""
        folder = self.run.folder
        folder.agree("md", {"atoms": digest(self.starts), "walkers": len(self.starts)})
        plans = [plan for plan in (*folder.plans, folder.open_plan()) if isinstance(plan, MDPlan)]
        stored = folder.walkers(plans[-1]) if plans else []
        if stored and list(map(kind_of, stored)) != list(map(kind_of, self.starts)):
            raise RunFolderError(
                f"the run in {folder.path} was started with another charge, spin or other magnetic "
                "moments. Resume it with the same ones, or use a new folder"
            )
        self.settings.store(folder)

    def commit(self, batch: Batch, **fields: Any) -> MDPlan:
        """Begin a round in which the walkers stay where they are."""
        return self.rounds.commit(
            batch, *self.committed_state(), own_file=self._trajectory_file(), **fields
        )

    def begin_round(self, room: int) -> MDPlan:
        """Move each walker on until it needs a label, and commit a plan of up to ``room`` jobs."""
        try:
            return self._begin_round(self.rounds.new_batch(room))
        except TimeStepError:
            blow_up_marker(self.run.folder).touch()
            raise

    def side_run(
        self, calculator: UncertainCalculator, rng: np.random.Generator, atoms: Atoms
    ) -> Any:
        """Return new dynamics from step 0, which write nothing to the user's log or trajectory."""
        atoms.calc = calculator
        dynamics = dynamics_at(self.make_dynamics, atoms, Walker(), rng, self._trajectory_file())
        detach_writers(dynamics)
        return dynamics

    def _begin_round(self, batch: Batch) -> MDPlan:
        run = self.run
        folder = self.run.folder
        calculator = self.rounds.working_model()
        walkers, states = self.committed_state()
        before = [replace(walker) for walker in walkers]
        for index, walker in enumerate(walkers):
            if self._has_ended(walker):
                continue
            rng = np.random.default_rng([run.settings["seed"], index, len(folder.records)])
            if calculator.calibrated:
                states[index] = self._run_segment(
                    calculator, index, walker, states[index], batch, rng
                )
            elif self.track.guards_every_step:  # it must not move before the model has bars
                self.rounds.add_missing_calibration(batch, states[index])
            elif not batch.full:
                states[index] = self._label_next_step(calculator, walker, states[index], batch, rng)
        has_moved = [walker.for_next_round() for walker in walkers] != before
        if batch.room and not batch.jobs and not has_moved and not self.finished:
            raise AseUqError(
                "MD cannot go on: there is no model, and the start is in the calibration set. "
                "Pass training structures, or start from another"
            )
        return self.rounds.commit(batch, walkers, states, own_file=self._trajectory_file())

    def _has_ended(self, walker: Walker) -> bool:
        return walker.done or walker.step >= self.settings.steps

    def _trajectory_file(self) -> str | None:
        records = self.rounds.records
        return self._dynamics_file or (records[-1].plan.own_file if records else None)

    def _dynamics(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        rng: np.random.Generator,
    ) -> Any:
        """Return dynamics that go on from the walker, after refusing any that cannot be used."""
        atoms.calc = calculator
        dynamics = dynamics_at(self.make_dynamics, atoms, walker, rng, self._trajectory_file())
        self._dynamics_file = trajectory_file(dynamics)
        moving_images(dynamics)  # refuses what a guard could not watch
        if self.settings.thermostat is None and hasattr(dynamics, "dt"):
            check_large_enough(atoms)
        if has_bias(atoms):
            self._check_bias()
        if self.settings.bias and not hasattr(dynamics, "dt"):
            raise InputError("bias is for MD with a thermostat, not for an optimiser")
        self._check_same_dynamics(dynamics)
        return dynamics

    def _check_same_dynamics(self, dynamics: Any) -> None:
        """Store the class and the time step of the dynamics, or refuse others than the folder's.

        The temperature is not compared, since a factory may well raise it from call to call.
        """
        folder = self.run.folder
        found = {"dynamics": type(dynamics).__name__, "dt": getattr(dynamics, "dt", None)}
        may_change = ["dt"] if blow_up_marker(folder).exists() else []
        if self.settings.thermostat:  # the `MDSettings` have been compared already
            may_change = list(found)
        folder.agree("md", found, may_change)

    def _check_bias(self) -> None:
        """Refuse dynamics whose bias could not be carried through a stop, from any start."""
        if self._bias_is_checked:
            return
        rng = np.random.default_rng(0)

        def make(calculator: UncertainCalculator, atoms: Atoms) -> Any:
            return self.side_run(calculator, rng, atoms)

        for atoms in self.starts:
            check_bias_is_static(make, atoms, min(self.settings.steps, self._choices.segment_steps))
        self._bias_is_checked = True

    def _label_next_step(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        batch: Batch,
        rng: np.random.Generator,
    ) -> Atoms:
        """Take one unguarded step, add it to the batch, and return the atoms to go on from.

        Every step is labelled like this until there are enough calibration structures for a bar. An
        untrained model takes no step, so the start itself is labelled.
        """
        if calculator.potential.trained:
            dynamics = self._dynamics(calculator, walker, atoms, rng)
            try:
                dynamics.run(steps=1)
            except GeometryError as error:
                raise blow_up_error(dynamics, str(error)) from error
            if has_blown_up(atoms, dynamics):
                raise blow_up_error(dynamics)
            walker.step += 1
            walker.state = state_reader(dynamics)()
        else:
            try:  # dynamics that cannot work must cost no label
                self._dynamics(calculator, walker, atoms.copy(), rng)
            except NotFittedError:  # they have asked for forces before they could be looked at
                self._check_bias()
        training = len(self.run.training()) + batch.count(TRAINING)
        calibration = len(self.run.calibration(None)) + batch.count(CALIBRATION)
        is_training_due = self._choices.calibration_per_training * training <= calibration
        role = TRAINING if is_training_due or not calculator.potential.trained else CALIBRATION
        batch.add(Job(atoms), role, "step")
        return atoms.copy()

    def _run_segment(
        self,
        calculator: UncertainCalculator,
        index: int,
        walker: Walker,
        atoms: Atoms,
        batch: Batch,
        rng: np.random.Generator,
    ) -> Atoms:
        """Run a walker under the guard, add its frames to the batch, and return its new atoms."""
        earlier_jobs = len(batch.jobs)
        first_step = walker.step
        trust_start = first_step > 0 or batch.holds(atoms)
        dynamics = self._dynamics(self._with_bias(calculator), walker, atoms, rng)
        audit_steps = [] if batch.full else self._audit_steps(index, first_step)
        steps = self._last_step_of_segment(first_step, audit_steps) - first_step
        segment = Segment(self.guard, atoms, dynamics, set(audit_steps), self.run.needed, rng)
        with unchanging_bias(atoms, dynamics), self.track.writing(index, walker) as on_step:
            segment.run(steps, on_step, trust_start)
        walker.step = segment.step
        walker.done = segment.converged
        walker.state = segment.state
        next_atoms = segment.trusted

        is_large = is_too_large(atoms, batch.max_atoms)
        offender = segment.offender
        if offender is not None:
            # Biased frames are no fair sample, so they must not calibrate.
            fair_frames = [] if self.settings.bias else segment.samples
            self.rounds.add_stop(batch, calculator, offender, fair_frames)
            batch.reasons.append(segment.reason)
        if offender is not None and segment.moved and not is_large:
            if segment.step == first_step and batch.holds(offender):
                # Not one step was trusted. Take the labelled one, or the run would stand still.
                walker.step = first_step + 1
                next_atoms = offender
                walker.state = state_reader(dynamics)()
            is_stalled = segment.step - first_step < self._choices.stalled_steps
            self._add_scouted(batch, calculator, segment, is_stalled)

        for frame in segment.audited:
            batch.add(random_cell(frame, batch.max_atoms, rng), self._random_frame_role, "audit")
        if not is_large and self._is_calibration_due(batch):
            samples = segment.samples
            if self.settings.bias:
                samples = self._unbiased_frames(calculator, index, rng)
            if samples:
                batch.add(Job(samples[0]), CALIBRATION, "draw")
        if offender is not None:
            walker.reason = segment.reason
            walker.labels = len(batch.jobs) - earlier_jobs
        return next_atoms

    def _with_bias(self, calculator: UncertainCalculator) -> UncertainCalculator:
        """Return the calculator that moves the atoms, with the uncertainty bias if there is one."""
        if not self.settings.bias:
            return calculator
        return BiasedCalculator.around(calculator, self.settings.bias, self._bias_choices)

    def _last_step_of_segment(self, first_step: int, audit_steps: list[int]) -> int:
        last_step = min(self.settings.steps, first_step + self._choices.segment_steps)
        if len(audit_steps) == self._choices.audits_per_segment:
            return min(last_step, audit_steps[-1])
        return last_step

    def _is_calibration_due(self, batch: Batch) -> bool:
        """Tell whether random frames have fallen under their share of the labels."""
        kinds = self.rounds.kinds + batch.kinds
        random_frames = kinds.count("draw")
        if not self.settings.bias:
            random_frames += kinds.count("audit")
        return random_frames < self._calibration_share * (random_frames + kinds.count("stop"))

    @property
    def _calibration_share(self) -> float:
        return self.run.settings["calibration_share"]

    @property
    def _random_frame_role(self) -> str:
        """Random frames calibrate, unless a bias has made them an unfair sample."""
        return TRAINING if self.settings.bias else CALIBRATION

    def _add_scouted(
        self, batch: Batch, calculator: UncertainCalculator, segment: Segment, stalled: bool
    ) -> None:
        """Add frames from beyond a stop: the farther one if it is not trusted, and both if stalled.

        Neighbouring steps teach little, and calibrate the bars for a region too small to move in.
        Frames from further on widen that region, and save rounds.
        """
        scouted = segment.scout(self._scout_choices) if self._calibration_share else []
        for frame, role in zip(scouted, (TRAINING, self._random_frame_role), strict=False):
            frame.calc = calculator
            if stalled or (frame is scouted[0] and self.guard.objection(frame)):
                batch.add(Job(frame), role, "scout")

    def _unbiased_frames(
        self, calculator: UncertainCalculator, index: int, rng: np.random.Generator
    ) -> list[Atoms]:
        """Return one random trusted frame, if there is any, of a side run without the bias."""
        atoms = without_labels(self.starts[index])
        segment = Segment(self.guard, atoms, self.side_run(calculator, rng, atoms), (), 1, rng)
        segment.run(min(self._choices.unbiased_steps, self.settings.steps), lambda *_: None, True)
        return segment.samples

    def _audit_steps(self, walker: int, after: int) -> list[int]:
        """Return the walker's next audited steps. They are fixed in advance by the seed alone."""
        rng = np.random.default_rng([self.run.settings["seed"], walker])
        step = 0
        steps = list[int]()
        while self.settings.audit_rate and len(steps) < self._choices.audits_per_segment:
            step += int(rng.geometric(self.settings.audit_rate))
            if step > after:
                steps.append(step)
        return steps
