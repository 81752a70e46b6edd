"""Walkers in ASE: run under guard, and propose labels where that stops."""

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
from ase_uq.learning.md.bias import BiasedCalculator
from ase_uq.learning.md.integrators import (
    TimeStepError,
    blow_up,
    dynamics_at,
    has_blown_up,
    silence,
    state_reader,
    trajectory_file,
)
from ase_uq.learning.md.restraints import check_bias_is_static, has_bias, unchanging_bias
from ase_uq.learning.md.rounds import Batch, Rounds
from ase_uq.learning.md.segment import Segment
from ase_uq.learning.md.settings import MDSettings, blow_up_marker
from ase_uq.learning.md.tracks import Track
from ase_uq.learning.places import is_too_large, random_cell
from ase_uq.learning.run import digest
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import MDPlan, Walker
from ase_uq.reference.jobs import Job
from ase_uq.structures.identity import kind_of
from ase_uq.structures.supercells import check_large_enough

SEGMENT_STEPS = 5000
"""Progress is committed at least this often."""
AUDITS_PER_SEGMENT = 4
PLAIN_STEPS = 500
"""Of a side run without the bias, which gives a frame to calibrate on."""
STALLED = 10
"""After a segment of fewer steps than this, a scout's frames are labelled even if trusted."""


@dataclass
class Walkers:
    """Moves each walker until it needs a label. See `ActiveLearner.learn_from_md`."""

    rounds: Rounds
    make_dynamics: Callable[[Atoms], Any]
    starts: Sequence[Atoms]
    settings: MDSettings
    track: Track
    _own_file: str | None = field(default=None, init=False)
    """The trajectory that the user's dynamics write."""
    _bias_is_checked: bool = field(default=False, init=False)

    def __post_init__(self) -> None:
        self.run = self.rounds.run
        self.guard = self.settings.make_guard()

    def where(self) -> tuple[list[Walker], list[Atoms]]:
        """Return where the walkers stand after the last finished round, and their atoms.

        Every run goes on from here, after a stop as after a kill.
        """
        walkers = [Walker() for _ in self.starts]
        states = [without_labels(atoms) for atoms in self.starts]
        if records := self.rounds.records:
            # They are copies, since a round moves them on.
            walkers = [walker.for_next_round() for walker in records[-1].plan.walkers]
            stored = self.run.folder.walkers(records[-1].plan)
            for atoms, start in zip(stored, states, strict=True):
                atoms.constraints = start.constraints  # a file holds only ASE's own kinds
            states = stored
        return walkers, list(map(self.track.catch_up, walkers, states))

    @property
    def finished(self) -> bool:
        """Whether every walker has come to its end."""
        return all(map(self._has_ended, self.where()[0]))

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
        return self.rounds.commit(batch, *self.where(), own_file=self._file(), **fields)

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
        """Return dynamics from step 0, which leave no trace in the user's own files."""
        atoms.calc = calculator
        dynamics = dynamics_at(self.make_dynamics, atoms, Walker(), rng, self._file())
        silence(dynamics)
        return dynamics

    def _begin_round(self, batch: Batch) -> MDPlan:
        run = self.run
        folder = self.run.folder
        calculator = self.rounds.working_model()
        walkers, states = self.where()
        before = [replace(walker) for walker in walkers]
        for index, walker in enumerate(walkers):
            if self._has_ended(walker):
                continue
            rng = np.random.default_rng([run.settings["seed"], index, len(folder.records)])
            if calculator.calibrated:
                states[index] = self._guarded(calculator, index, walker, states[index], batch, rng)
            elif self.track.whole:
                self.rounds.add_lacking(batch, states[index])
            elif not batch.full:
                states[index] = self._one_step(calculator, walker, states[index], batch, rng)
        if (
            batch.room
            and not batch.jobs
            and [walker.for_next_round() for walker in walkers] == before
            and not self.finished
        ):
            raise AseUqError(
                "MD cannot go on: there is no model, and the start is in the calibration set. "
                "Pass training structures, or start from another"
            )
        return self.rounds.commit(batch, walkers, states, own_file=self._file())

    def _has_ended(self, walker: Walker) -> bool:
        return walker.done or walker.step >= self.settings.steps

    def _file(self) -> str | None:
        records = self.rounds.records
        return self._own_file or (records[-1].plan.own_file if records else None)

    def _dynamics(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        rng: np.random.Generator,
    ) -> Any:
        atoms.calc = calculator
        dynamics = dynamics_at(self.make_dynamics, atoms, walker, rng, self._file())
        self._own_file = trajectory_file(dynamics)
        moving_images(dynamics)  # refuses what a guard could not watch
        if self.settings.thermostat is None and hasattr(dynamics, "dt"):
            check_large_enough(atoms)
        if has_bias(atoms):
            self._check_bias()
        if self.settings.bias and not hasattr(dynamics, "dt"):
            raise InputError("bias is for MD with a thermostat, not for an optimiser")
        # Not the temperature: a factory may well raise it from call to call.
        folder = self.run.folder
        found = {"dynamics": type(dynamics).__name__, "dt": getattr(dynamics, "dt", None)}
        free = ["dt"] if blow_up_marker(folder).exists() else []
        if self.settings.thermostat:  # its settings say it all
            free = list(found)
        folder.agree("md", found, free)
        return dynamics

    def _check_bias(self) -> None:
        """Refuse dynamics whose bias could not be carried through a stop, from any start."""
        if self._bias_is_checked:
            return
        rng = np.random.default_rng(0)

        def make(calculator: UncertainCalculator, atoms: Atoms) -> Any:
            return self.side_run(calculator, rng, atoms)

        for atoms in self.starts:
            check_bias_is_static(make, atoms, min(self.settings.steps, SEGMENT_STEPS))
        self._bias_is_checked = True

    def _one_step(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        batch: Batch,
        rng: np.random.Generator,
    ) -> Atoms:
        """With too few scores for a bar, every step is labelled; the model only bridges them."""
        if calculator.potential.trained:
            dynamics = self._dynamics(calculator, walker, atoms, rng)
            try:
                dynamics.run(steps=1)
            except GeometryError as error:
                raise blow_up(dynamics, str(error)) from error
            if has_blown_up(atoms, dynamics):
                raise blow_up(dynamics)
            walker.step += 1
            walker.state = state_reader(dynamics)()
        else:
            try:  # dynamics that cannot work must cost no label
                self._dynamics(calculator, walker, atoms.copy(), rng)
            except NotFittedError:  # they have asked for forces before they could be looked at
                self._check_bias()
        training = len(self.run.training()) + batch.count(TRAINING)
        calibration = len(self.run.calibration(None)) + batch.count(CALIBRATION)
        role = (
            TRAINING
            if 2 * training <= calibration or not calculator.potential.trained
            else CALIBRATION
        )
        batch.add(Job(atoms), role, "step")
        return atoms.copy()

    def _guarded(
        self,
        calculator: UncertainCalculator,
        index: int,
        walker: Walker,
        atoms: Atoms,
        batch: Batch,
        rng: np.random.Generator,
    ) -> Atoms:
        """Run one segment, and return the state to go on from."""
        moving = (
            BiasedCalculator.around(calculator, self.settings.bias)
            if self.settings.bias
            else calculator
        )
        earlier_jobs = len(batch.jobs)
        trust_start = walker.step > 0 or batch.holds(atoms)
        dynamics = self._dynamics(moving, walker, atoms, rng)
        start = walker.step
        audits = [] if batch.full else self._audit_steps(index, start)
        last = min(self.settings.steps, start + SEGMENT_STEPS, *audits[AUDITS_PER_SEGMENT - 1 :])
        segment = Segment(self.guard, atoms, dynamics, set(audits), self.run.needed, rng)
        with unchanging_bias(atoms, dynamics), self.track.writing(index, walker) as on_step:
            segment.run(last - start, on_step, trust_start)
        walker.step = segment.step
        walker.done = segment.converged
        walker.state = segment.state
        state = segment.trusted
        large = is_too_large(atoms, batch.max_atoms)
        if (offender := segment.offender) is not None:
            self.rounds.add_stop(
                batch, calculator, offender, [] if self.settings.bias else segment.samples
            )
            batch.reasons.append(segment.reason)
        if offender is not None and segment.moved and not large:
            if segment.step == start and batch.holds(offender):
                # Not one step was trusted. Take the labelled one, or the run would stand still.
                walker.step = start + 1
                state = offender
                walker.state = state_reader(dynamics)()
            self._add_scouted(batch, calculator, segment, stalled=segment.step - start < STALLED)
        for frame in segment.audited:
            batch.add(random_cell(frame, batch.max_atoms, rng), self._fair_role, "audit")
        bought = self.rounds.kinds + batch.kinds
        fair = bought.count("draw") + bought.count("audit") * (not self.settings.bias)
        if not large and fair < self._share * (fair + bought.count("stop")):
            samples = (
                self._plain_frames(calculator, index, rng)
                if self.settings.bias
                else segment.samples
            )
            for frame in samples[:1]:
                batch.add(Job(frame), CALIBRATION, "draw")
        if offender is not None:
            walker.reason = segment.reason
            walker.labels = len(batch.jobs) - earlier_jobs
        return state

    @property
    def _share(self) -> float:
        return self.run.settings["calibration_share"]

    @property
    def _fair_role(self) -> str:
        return TRAINING if self.settings.bias else CALIBRATION

    def _add_scouted(
        self, batch: Batch, calculator: UncertainCalculator, segment: Segment, stalled: bool
    ) -> None:
        """Neighbouring steps teach little, and calibrate the bars for a region too small to move
        in. Frames from further on widen it, and save rounds."""
        scouted = segment.scout() if self._share else []
        for frame, role in zip(scouted, (TRAINING, self._fair_role), strict=False):
            frame.calc = calculator
            if stalled or (frame is scouted[0] and self.guard.objection(frame)):
                batch.add(Job(frame), role, "scout")

    def _plain_frames(
        self, calculator: UncertainCalculator, index: int, rng: np.random.Generator
    ) -> list[Atoms]:
        atoms = without_labels(self.starts[index])
        segment = Segment(self.guard, atoms, self.side_run(calculator, rng, atoms), (), 1, rng)
        segment.run(min(PLAIN_STEPS, self.settings.steps), lambda *_: None, True)
        return segment.samples

    def _audit_steps(self, walker: int, after: int) -> list[int]:
        """Return the next audited steps. They are fixed in advance, whatever the run does."""
        rng = np.random.default_rng([self.run.settings["seed"], walker])
        step = 0
        steps = list[int]()
        while self.settings.audit_rate and len(steps) < AUDITS_PER_SEGMENT:
            step += int(rng.geometric(self.settings.audit_rate))
            if step > after:
                steps.append(step)
        return steps
