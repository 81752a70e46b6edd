"""Walkers in ASE: run under guard, and propose labels where that stops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.dynamics import KINDS, Thermostat
from ase_uq.errors import AseUqError, GeometryError, InputError, NotFittedError
from ase_uq.guard.guard import Guard
from ase_uq.guard.observer import moving_images
from ase_uq.learning.md.bias import BiasedCalculator
from ase_uq.learning.md.integrators import (
    TimeStepError,
    blow_up,
    go_on,
    has_blown_up,
    made,
    silence,
    state_reader,
    trajectory_file,
)
from ase_uq.learning.md.rounds import Batch, Rounds
from ase_uq.learning.md.segment import Segment
from ase_uq.learning.md.tracks import Track
from ase_uq.learning.measuring import with_its_bars
from ase_uq.learning.places import is_too_large, random_cell
from ase_uq.learning.run import Run, digest
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import MDPlan, Walker
from ase_uq.learning.storage.upgrade import missing_md_settings
from ase_uq.uncertainty.groups import GROUPS

SEGMENT_STEPS = 5000
"""Progress is committed at least this often."""
AUDITS_PER_SEGMENT = 4
PLAIN_STEPS = 500
"""Of a side run without the bias, which gives a frame to calibrate on."""
STALLED = 10
"""After a segment of fewer steps than this, a scout's frames are labelled even if trusted."""


@dataclass
class OnTheFly:
    """Plans the rounds of some walkers. See `ActiveLearner.learn_from_md` for the arguments."""

    run: Run
    make_dynamics: Callable[[Atoms], Any]
    starts: Sequence[Atoms]
    steps: int
    guard: Guard
    track: Track
    audit_rate: float = 0.0
    bias: float = 0.0
    _own_file: str | None = field(default=None, init=False)
    """The trajectory that the user's dynamics write."""

    def __post_init__(self) -> None:
        self.rounds = Rounds(self.run)
        if isinstance(self.make_dynamics, Thermostat) and self.make_dynamics.kind is None:
            stored = self.run.folder.settings.get("md", {})
            kind = (stored | missing_md_settings(stored)).get("thermostat", KINDS[0])
            self.make_dynamics = replace(self.make_dynamics, kind=kind)

    def walkers(self) -> tuple[list[Walker], list[Atoms]]:
        """Return where the walkers stand after the last finished round, and their atoms."""
        walkers, states = [Walker() for _ in self.starts], list(map(without_labels, self.starts))
        if records := self.rounds.records:
            # They are copies, since a round moves them on.
            walkers = [replace(walker) for walker in records[-1].plan.walkers]
            stored = self.run.folder.walkers(records[-1].plan)
            for own, start in zip(stored, states, strict=True):
                own.constraints = start.constraints  # a file holds only ASE's own kinds
            states = stored
        return walkers, list(map(self.track.catch_up, walkers, states))

    @property
    def finished(self) -> bool:
        return all(walker.done or walker.step >= self.steps for walker in self.walkers()[0])

    def settings(self) -> dict[str, Any]:
        """Return what a resumed run must have in common with this one."""
        limits = {name: str(limit) for name, limit in vars(self.guard).items()}
        thermostat = vars(self.make_dynamics) if isinstance(self.make_dynamics, Thermostat) else {}
        # None would mean "as stored", and let a resume drop a ramp or a barostat.
        thermostat = {name: "none" if own is None else own for name, own in thermostat.items()}
        if thermostat:
            thermostat["thermostat"] = thermostat.pop("kind")
        own = {"atoms": digest(self.starts), "audit_rate": self.audit_rate, "bias": self.bias}
        return thermostat | own | limits

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Hold settings against the stored ones. After a blow-up, the time step may change."""
        folder = self.run.folder
        marker = folder.path / f".blew-up-{len(folder.records)}"
        folder.agree("md", missing_md_settings(folder.settings.get("md", {})))
        folder.agree("md", settings, free=["dt", "timestep"] * marker.exists())

    def commit(self, batch: Batch, **fields: Any) -> MDPlan:
        """Begin a round in which the walkers stay where they are."""
        return self.rounds.commit(batch, *self.walkers(), own_file=self._file(), **fields)

    def begin_round(self, room: int) -> MDPlan:
        """Move each walker on until it needs a label, and commit a plan of up to ``room`` jobs."""
        try:
            return self._begin_round(self.rounds.new_batch(room))
        except TimeStepError:
            (self.run.folder.path / f".blew-up-{len(self.run.folder.records)}").touch()
            raise

    def side_run(
        self, calculator: UncertainCalculator, rng: np.random.Generator, atoms: Atoms
    ) -> Any:
        """Return dynamics from step 0, which leave no trace in the user's own files."""
        atoms.calc = calculator
        silence(dynamics := made(self.make_dynamics, atoms, rng, self._file()))
        return dynamics

    def _begin_round(self, batch: Batch) -> MDPlan:
        run, folder = self.run, self.run.folder
        calculator = UncertainCalculator.of(run.model.model)
        if calculator.calibrated:
            fewest = min(calculator.model.quantiles(group).count for group in GROUPS)
            widest = max(0.5, run.settings["alpha"])
            calculator.set(alpha=float(np.clip(self.rounds.alpha, 1 / (fewest + 1), widest)))
        walkers, states = self.walkers()
        for index, walker in enumerate(walkers):
            if walker.done or walker.step >= self.steps:
                continue
            rng = np.random.default_rng([run.settings["seed"], index, len(folder.records)])
            if calculator.calibrated:
                states[index] = self._guarded(calculator, index, walker, states[index], batch, rng)
            elif self.track.whole:
                self.rounds.add_lacking(batch, states[index])
            elif not batch.full:
                states[index] = self._one_step(calculator, walker, states[index], batch, rng)
        if batch.room and not batch.chosen and walkers == self.walkers()[0] and not self.finished:
            raise AseUqError(
                "MD cannot go on: there is no model, and the start is in the calibration set. "
                "Pass training structures, or start from another"
            )
        return self.rounds.commit(batch, walkers, states, own_file=self._file())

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
        atoms.calc, momenta = calculator, atoms.get_momenta()
        dynamics = made(self.make_dynamics, atoms, rng, self._file())
        self._own_file = trajectory_file(dynamics)
        moving_images(dynamics)  # refuses what a guard could not watch
        if self.bias and not hasattr(dynamics, "dt"):
            raise InputError("bias is for MD with a thermostat, not for an optimiser")
        # Not the temperature: a factory may well raise it from call to call.
        self.agree({"dynamics": type(dynamics).__name__, "dt": getattr(dynamics, "dt", None)})
        if walker.step:
            go_on(dynamics, atoms, momenta, walker.state)
        dynamics.nsteps = walker.step
        return dynamics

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
            walker.step, walker.state = walker.step + 1, state_reader(dynamics)()
        else:
            with suppress(NotFittedError):  # dynamics that cannot work must cost no label
                self._dynamics(calculator, walker, atoms.copy(), rng)
        training = len(self.run.training()) + batch.count(TRAINING)
        calibration = len(self.run.calibration(None)) + batch.count(CALIBRATION)
        role = (
            TRAINING
            if 2 * training <= calibration or not calculator.potential.trained
            else CALIBRATION
        )
        batch.add(atoms.copy(), role, "step")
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
        moving = BiasedCalculator.around(calculator, self.bias) if self.bias else calculator
        trust_start = walker.step > 0 or batch.holds(atoms)
        dynamics, start = self._dynamics(moving, walker, atoms, rng), walker.step
        audits = [] if batch.full else self._audit_steps(index, start)
        last = min(
            self.steps, start + SEGMENT_STEPS, *audits[AUDITS_PER_SEGMENT - 1 :][:1] or [self.steps]
        )
        segment = Segment(self.guard, atoms, dynamics, set(audits), self.run.needed, rng)
        with self.track.writing(index, walker) as on_step:
            segment.run(last - start, on_step, trust_start)
        walker.step, walker.done, walker.state = segment.step, segment.converged, segment.state
        state, large = segment.trusted, is_too_large(atoms, batch.max_atoms)
        if (offender := segment.offender) is not None:
            self.rounds.add_stop(batch, calculator, offender, [] if self.bias else segment.samples)
            batch.reasons.append(segment.reason)
        if offender is not None and segment.moved and not large:
            if segment.step == start and batch.holds(offender):
                # Not one step was trusted. Take the labelled one, or the run would stand still.
                walker.step, state = start + 1, offender
                walker.state = state_reader(dynamics)()
            self._add_scouted(batch, calculator, segment, stalled=segment.step - start < STALLED)
        for frame in segment.audited:
            cell = random_cell(frame, batch.max_atoms, rng)
            batch.add(with_its_bars(calculator, cell), self._fair_role, "audit")
        bought = self.rounds.kinds + batch.kinds
        fair = bought.count("draw") + bought.count("audit") * (not self.bias)
        if not large and fair < self._share * (fair + bought.count("stop")):
            samples = self._plain_frames(calculator, index, rng) if self.bias else segment.samples
            for frame in samples[:1]:
                batch.add(frame, CALIBRATION, "draw")
        return state

    @property
    def _share(self) -> float:
        return self.run.settings["calibration_share"]

    @property
    def _fair_role(self) -> str:
        return TRAINING if self.bias else CALIBRATION

    def _add_scouted(
        self, batch: Batch, calculator: UncertainCalculator, segment: Segment, stalled: bool
    ) -> None:
        """Neighbouring steps teach little, and calibrate the bars for a region too small to move
        in. Frames from further on widen it, and save rounds."""
        scouted = segment.scout() if self._share else []
        for frame, role in zip(scouted, (TRAINING, self._fair_role), strict=False):
            frame.calc = calculator
            if stalled or (frame is scouted[0] and self.guard.objection(frame)):
                batch.add(frame.copy(), role, "scout")

    def _plain_frames(
        self, calculator: UncertainCalculator, index: int, rng: np.random.Generator
    ) -> list[Atoms]:
        atoms = without_labels(self.starts[index])
        segment = Segment(self.guard, atoms, self.side_run(calculator, rng, atoms), (), 1, rng)
        segment.run(min(PLAIN_STEPS, self.steps), lambda *_: None, True)
        return segment.samples

    def _audit_steps(self, walker: int, after: int) -> list[int]:
        """Return the next audited steps. They are fixed in advance, whatever the run does."""
        rng = np.random.default_rng([self.run.settings["seed"], walker])
        step = 0
        steps = list[int]()
        while self.audit_rate and len(steps) < AUDITS_PER_SEGMENT:
            step += int(rng.geometric(self.audit_rate))
            if step > after:
                steps.append(step)
        return steps


def stored_guard(settings: Mapping[str, Any]) -> Guard:
    """Return the guard whose limits `OnTheFly.settings` stored as text."""
    names = vars(Guard())
    given = {name: text for name, text in settings.items() if name in names and text != "None"}
    # The settings are compared as text, so a limit of 2 must not come back as 2.0.
    limits = {name: int(text) if text.isdigit() else float(text) for name, text in given.items()}
    return Guard(**limits)
