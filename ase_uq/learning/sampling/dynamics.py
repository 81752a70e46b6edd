"""Learning during MD: run under guard, label where it stops, retrain, and go on."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import as_example
from ase_uq.data.writing import frame_writer
from ase_uq.dynamics import KINDS, Thermostat
from ase_uq.errors import AseUqError, GeometryError, InputError
from ase_uq.guard.guard import Guard
from ase_uq.learning.run import Run, digest
from ase_uq.learning.sampling.bias import BiasedCalculator
from ase_uq.learning.sampling.fresh_runs import FreshRuns, true_shares
from ase_uq.learning.sampling.integrators import (
    TimeStepError,
    blow_up,
    go_on,
    has_blown_up,
    made,
    silence,
    state_reader,
    trajectory_file,
)
from ase_uq.learning.sampling.segment import Segment
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord, Walker
from ase_uq.learning.storage.upgrade import missing_md_settings
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.groups import GROUPS

SEGMENT_STEPS = 5000
"""Progress is committed at least this often."""
AUDITS_PER_SEGMENT = 4
ADAPTATION_RATE = 0.02
"""γ of adaptive conformal inference (Gibbs and Candès, arXiv:2106.00170)."""
MAX_FAILURES_IN_A_ROW = 5
PLAIN_STEPS = 500
"""Of a side run without the bias, which gives a frame to calibrate on."""
STALLED = 10
"""After a segment of fewer steps than this, a scout's frames are labelled even if trusted."""
NEIGHBORS = 3
"""Labels from stops are far apart. Averaged over ten neighbours, a frame would stay novel after
its label was learned, and more would be bought right beside it."""


@dataclass
class Batch:
    """What the walkers want labelled in one round."""

    room: int
    taken: set[int]
    chosen: list[tuple[Atoms, str]] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)
    reasons: list[str] = field(default_factory=list)
    """Why the guard stopped each walker that it did."""

    def add(self, atoms: Atoms, role: str, kind: str) -> None:
        key = int(structure_keys([atoms])[0])
        if len(self.chosen) < self.room and key not in self.taken:
            self.taken.add(key)
            self.chosen.append((atoms, role))
            self.keys.append(key)
            self.kinds.append(kind)

    def holds(self, atoms: Atoms) -> bool:
        """Tell whether this frame is to be labelled, or has had its turn."""
        return int(structure_keys([atoms])[0]) in self.taken

    def count(self, role: str) -> int:
        return sum(own == role for _, own in self.chosen)


@dataclass
class OnTheFly:
    """Plans and closes rounds. See `ActiveLearner.learn_from_md` for the arguments."""

    run: Run
    make_dynamics: Callable[[Atoms], Any]
    starts: Sequence[Atoms]
    steps: int
    guard: Guard
    audit_rate: float
    interval: int
    bias: float = 0.0
    _own_file: str | None = field(default=None, init=False)
    """The trajectory that the user's dynamics write."""

    def __post_init__(self) -> None:
        if isinstance(self.make_dynamics, Thermostat) and self.make_dynamics.kind is None:
            stored = self.run.folder.settings.get("md", {})
            kind = (stored | missing_md_settings(stored)).get("thermostat", KINDS[0])
            self.make_dynamics = replace(self.make_dynamics, kind=kind)

    @property
    def records(self) -> list[MDRecord]:
        return [record for record in self.run.folder.records if isinstance(record, MDRecord)]

    def walkers(self) -> tuple[list[Walker], list[Atoms]]:
        """Return where the walkers stand after the last finished round, and their atoms."""
        if not self.records:
            return [Walker() for _ in self.starts], [without_labels(atoms) for atoms in self.starts]
        plan = self.records[-1].plan
        # They are copies, since a round moves them on.
        return [replace(walker) for walker in plan.walkers], self.run.folder.walkers(plan)

    @property
    def finished(self) -> bool:
        return all(walker.done or walker.step >= self.steps for walker in self.walkers()[0])

    @property
    def alpha(self) -> float:
        """The α that audits have moved the target to."""
        return self.records[-1].alpha if self.records else self.run.settings["alpha"]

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

    @property
    def spent(self) -> int:
        """The jobs so far."""
        return sum(len(record.plan.roles) for record in self.records)

    def agree(self, settings: Mapping[str, Any]) -> None:
        """Hold settings against the stored ones. After a blow-up, the time step may change."""
        folder = self.run.folder
        marker = folder.path / f".blew-up-{len(folder.records)}"
        folder.agree("md", missing_md_settings(folder.settings.get("md", {})))
        folder.agree("md", settings, free=["dt", "timestep"] * marker.exists())

    def new_batch(self, room: int) -> Batch:
        taken = {key for plan in self.run.folder.plans for key in plan.keys}
        return Batch(room, taken.union(self.run.initial_keys.tolist()))

    def commit(
        self,
        batch: Batch,
        walkers: Sequence[Walker],
        states: Sequence[Atoms],
        stage: str | None = None,
        fresh_runs: FreshRuns | None = None,
    ) -> MDPlan:
        """Begin a round with these jobs. Those of a check were drawn from ``fresh_runs``."""
        plan = MDPlan(
            task="md",
            keys=batch.keys,
            kinds=batch.kinds,
            reasons=batch.reasons,
            walkers=walkers,
            step=sum(walker.step for walker in walkers),
            own_file=self._trajectory_file(),
            stage=stage,
            objections=len(fresh_runs.offenders) if fresh_runs else None,
            broke_off=fresh_runs.broke_off if fresh_runs else None,
        )
        return self.run.folder.begin(plan, batch.chosen, states)

    def begin_round(self, room: int) -> MDPlan:
        """Move each walker on until it needs a label, and commit a plan of up to ``room`` jobs."""
        try:
            return self._begin_round(self.new_batch(room))
        except TimeStepError:
            (self.run.folder.path / f".blew-up-{len(self.run.folder.records)}").touch()
            raise

    def _begin_round(self, batch: Batch) -> MDPlan:
        run, folder = self.run, self.run.folder
        calculator = UncertainCalculator.of(run.model.model)
        if calculator.calibrated:
            fewest = min(calculator.model.quantiles(group).count for group in GROUPS)
            calculator.set(
                alpha=float(np.clip(self.alpha, 1 / (fewest + 1), max(0.5, run.settings["alpha"])))
            )
        walkers, states = self.walkers()
        for index, walker in enumerate(walkers):
            if walker.done or walker.step >= self.steps:
                continue
            rng = np.random.default_rng([run.settings["seed"], index, len(folder.records)])
            if calculator.calibrated:
                states[index] = self._guarded(calculator, index, walker, states[index], batch, rng)
            elif len(batch.chosen) < batch.room:
                states[index] = self._one_step(calculator, walker, states[index], batch, rng)
        if not batch.chosen and walkers == self.walkers()[0]:
            raise AseUqError(
                "MD cannot go on: there is no model, and the start is in the calibration set. "
                "Pass training structures, or start from another"
            )
        return self.commit(batch, walkers, states)

    def finish_round(
        self,
        plan: MDPlan,
        effort: str = "brief",
        retire: Collection[int] | None = None,
        guard_factor: float = 1.0,
        harmless: bool | None = None,
        check: Check | None = None,
    ) -> None:
        """Learn from the audits and the other labels of a round. See `Run.learn` and `MDRecord`."""
        run, labels, alpha = self.run, self.run.folder.labels, self.alpha
        covered, stops = [], []
        for job, kind in zip(run.folder.jobs(plan), plan.kinds, strict=True):
            if kind == "stop" and job.number in labels:
                stops.append(labels[job.number].atoms)
            if kind == "audit" and job.number in labels:
                covered.append(_coverage(job.atoms, labels[job.number].atoms, run.settings))
                alpha += ADAPTATION_RATE * (run.settings["alpha"] - (1 - covered[-1]))
        audits = [share for record in self.records for share in record.audits] + covered
        shares = true_shares(run.model, stops)
        retire = self._due_to_retire(plan) if retire is None else retire
        learned = run.learn(plan, retire, NEIGHBORS, effort, guard_factor)
        record = MDRecord(
            **vars(learned),
            audits=covered,
            audit_coverage=float(np.mean(audits)) if audits else None,
            alpha=alpha,
            true_shares=shares,
            harmless=harmless,
            check=check,
        )
        run.close(record)
        asked = [record for record in self.records if record.plan.roles][-MAX_FAILURES_IN_A_ROW:]
        all_failed = not any(record.labelled for record in asked)
        if plan.roles and len(asked) == MAX_FAILURES_IN_A_ROW and all_failed:
            raise AseUqError(
                f"the last {MAX_FAILURES_IN_A_ROW} rounds got no label, most recently because "
                f"{run.folder.failures[plan.first_job]}. Run this again to try further"
            )

    def _due_to_retire(self, plan: MDPlan) -> list[int]:
        """The model and its territory move on, so two new draws retire the oldest structure."""
        bought = self._kinds_bought() + plan.kinds
        due = (bought.count("draw") + bought.count("audit")) // 2 - len(self.run.retired)
        kept = list(self.run.calibration_by_job())
        return kept[: max(0, min(due, len(kept) - 2 * self.run.needed))]

    def _kinds_bought(self) -> list[str]:
        return [kind for record in self.records for kind in record.plan.kinds]

    def side_run(
        self, calculator: UncertainCalculator, rng: np.random.Generator, atoms: Atoms
    ) -> Any:
        """Return dynamics from step 0, which leave no trace in the user's own files."""
        atoms.calc = calculator
        silence(dynamics := made(self.make_dynamics, atoms, rng, self._trajectory_file()))
        return dynamics

    def _trajectory_file(self) -> str | None:
        return self._own_file or (self.records[-1].plan.own_file if self.records else None)

    def _dynamics(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        rng: np.random.Generator,
    ) -> Any:
        atoms.calc, momenta = calculator, atoms.get_momenta()
        dynamics = made(self.make_dynamics, atoms, rng, self._trajectory_file())
        self._own_file = trajectory_file(dynamics)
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
        path = self.run.folder.path / f"walker-{index}.extxyz"
        if path.exists():
            os.truncate(path, walker.trajectory_bytes)  # what a killed round had added
        audits = self._audit_steps(index, start) if len(batch.chosen) < batch.room else []
        last = min(
            self.steps, start + SEGMENT_STEPS, *audits[AUDITS_PER_SEGMENT - 1 :][:1] or [self.steps]
        )
        segment = Segment(self.guard, atoms, dynamics, set(audits), rng)
        with frame_writer(path, append=True) as write:
            segment.run(last - start, write, self.interval, trust_start)
        walker.trajectory_bytes = path.stat().st_size
        walker.step, walker.done, walker.state = segment.step, segment.converged, segment.state
        state, share = segment.trusted, self.run.settings["calibration_share"]
        fair_role = TRAINING if self.bias else CALIBRATION
        if segment.offender is not None:
            batch.add(segment.offender, TRAINING, "stop")
            batch.reasons.append(segment.reason)
        if segment.offender is not None and segment.moved:
            if segment.step == start and batch.holds(segment.offender):
                # Not one step was trusted. Take the labelled one, or the run would stand still.
                walker.step, state = start + 1, segment.offender
                walker.state = state_reader(dynamics)()
            # Neighbouring steps teach little, and calibrate the bars for a region too small to move
            # in. Frames from further on widen it, and save rounds.
            stalled, scouted = segment.step - start < STALLED, segment.scout() if share else []
            for frame, role in zip(scouted, (TRAINING, fair_role), strict=False):
                frame.calc = calculator
                if stalled or (frame is scouted[0] and self.guard.objection(frame)):
                    batch.add(frame.copy(), role, "scout")
        for frame in segment.audited:
            batch.add(frame, fair_role, "audit")
        bought = self._kinds_bought() + batch.kinds
        fair = bought.count("draw") + bought.count("audit") * (not self.bias)
        if fair < share * (fair + bought.count("stop")):
            sample = self._plain_frame(calculator, index, rng) if self.bias else segment.sample
            if sample is not None:
                batch.add(sample, CALIBRATION, "draw")
        return state

    def _plain_frame(
        self, calculator: UncertainCalculator, index: int, rng: np.random.Generator
    ) -> Atoms | None:
        atoms = without_labels(self.starts[index])
        segment = Segment(self.guard, atoms, self.side_run(calculator, rng, atoms), (), rng)
        segment.run(min(PLAIN_STEPS, self.steps), lambda _: None, PLAIN_STEPS, True)
        return segment.sample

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


def _coverage(predicted: Atoms, labelled: Atoms, settings: Mapping[str, Any]) -> float:
    """Return the share of an audit's force bars that held, or else whether the energy's did."""
    truth, bars = as_example(labelled), predicted.info
    if truth.forces is None or "audit_force_uncertainty" not in bars:
        return float(
            abs(predicted.calc.results["energy"] - truth.energy) <= bars["audit_uncertainty"]
        )
    errors = np.linalg.norm(predicted.calc.results["forces"] - truth.forces, axis=1)
    held = (errors <= bars["audit_force_uncertainty"])[bars["audit_force_uncertainty"] >= 0]
    return float(held.all() if settings["force_coverage"] == "structure" else held.mean())
