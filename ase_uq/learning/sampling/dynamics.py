"""Learning during MD: run under guard, label where it stops, retrain, and go on."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import as_example
from ase_uq.data.writing import frame_writer
from ase_uq.dynamics import Thermostat
from ase_uq.errors import AseUqError
from ase_uq.guard.guard import Guard
from ase_uq.learning.run import Run, digest
from ase_uq.learning.sampling.segment import Segment
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.model.groups import GROUPS
from ase_uq.structures.identity import structure_keys

SEGMENT_STEPS = 5000
"""Progress is committed at least this often."""
AUDITS_PER_SEGMENT = 4
ADAPTATION_RATE = 0.02
"""γ of adaptive conformal inference (Gibbs and Candès, arXiv:2106.00170)."""
MAX_FAILURES_IN_A_ROW = 5
STALLED = 10
"""A segment of fewer steps than this sends out a scout."""
NEIGHBORS = 3
"""Labels from stops are far apart. Averaged over ten neighbours, a frame would stay novel after
its label was learned, and more would be bought right beside it."""


@dataclass
class Walker:
    """Where one trajectory stands, besides its atoms."""

    step: int = 0
    done: bool = False
    trajectory_bytes: int = 0


@dataclass
class _Batch:
    """What the walkers want labelled in one round."""

    room: int
    taken: set[int]
    chosen: list[tuple[Atoms, str]] = field(default_factory=list)
    keys: list[int] = field(default_factory=list)
    kinds: list[str] = field(default_factory=list)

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

    @property
    def records(self) -> list[dict[str, Any]]:
        return [record for record in self.run.folder.records if record["task"] == "md"]

    def walkers(self) -> tuple[list[Walker], list[Atoms]]:
        """Return where the walkers stand after the last finished round, and their atoms."""
        if not self.records:
            return [Walker() for _ in self.starts], [without_labels(atoms) for atoms in self.starts]
        last = self.records[-1]
        return [Walker(**walker) for walker in last["walkers"]], self.run.folder.walkers(last)

    @property
    def finished(self) -> bool:
        return all(walker.done or walker.step >= self.steps for walker in self.walkers()[0])

    @property
    def alpha(self) -> float:
        """The α that audits have moved the target to."""
        return self.records[-1]["alpha"] if self.records else self.run.settings["alpha"]

    def settings(self) -> dict[str, Any]:
        """Return what a resumed run must have in common with this one."""
        limits = {name: str(limit) for name, limit in vars(self.guard).items()}
        thermostat = vars(self.make_dynamics) if isinstance(self.make_dynamics, Thermostat) else {}
        return thermostat | {"atoms": digest(self.starts), "audit_rate": self.audit_rate, **limits}

    def room(self, max_labels: int | None) -> int:
        """Return how many more jobs the budget allows."""
        spent = sum(len(record["roles"]) for record in self.records)
        return sys.maxsize if max_labels is None else max(max_labels - spent, 0)

    def begin_round(self, room: int) -> dict[str, Any]:
        """Move each walker on until it needs a label, and commit a plan of up to ``room`` jobs."""
        run, folder = self.run, self.run.folder
        known = run.initial_keys.tolist()
        batch = _Batch(
            room, {*known, *(key for record in folder.records for key in record["keys"])}
        )
        calculator = run.load()
        if calculator.calibrated:
            fewest = min(calculator.group_quantiles(group).count for group in GROUPS)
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
            elif len(batch.chosen) < room:
                states[index] = self._one_step(calculator, walker, states[index], batch, rng)
        if not batch.chosen and walkers == self.walkers()[0]:
            raise AseUqError(
                "MD cannot go on: there is no model, and the start is in the calibration set. "
                "Pass training structures, or start from another"
            )
        plan = {
            "task": "md",
            "keys": batch.keys,
            "kinds": batch.kinds,
            "walkers": [asdict(walker) for walker in walkers],
            "step": sum(walker.step for walker in walkers),
        }
        return folder.begin(plan, batch.chosen, states)

    def finish_round(self, plan: Mapping[str, Any]) -> None:
        """Learn from the audits and the other labels of a round."""
        run, folder = self.run, self.run.folder
        labels, alpha, covered = folder.labels, self.alpha, []
        for job, kind in zip(folder.jobs(plan), plan["kinds"], strict=True):
            if kind == "audit" and job.number in labels:
                covered.append(_coverage(job.atoms, labels[job.number].atoms, run.settings))
                alpha += ADAPTATION_RATE * (run.settings["alpha"] - (1 - covered[-1]))
        audits = [share for record in self.records for share in record["audits"]] + covered
        # The model and its territory move on, so each two new draws retire the oldest structure.
        bought = [kind for record in (*self.records, plan) for kind in record["kinds"]]
        draws = bought.count("draw") + bought.count("audit")
        retire = max(0, min(draws // 2, len(run.calibration(None)) - 2 * run.needed))
        coverage = float(np.mean(audits)) if audits else None
        run.finish(plan, retire, NEIGHBORS, audits=covered, alpha=alpha, audit_coverage=coverage)
        asked = [record for record in self.records if record["roles"]][-MAX_FAILURES_IN_A_ROW:]
        if (
            plan["roles"]
            and len(asked) == MAX_FAILURES_IN_A_ROW
            and not any(r["labelled"] for r in asked)
        ):
            raise AseUqError(
                f"the last {MAX_FAILURES_IN_A_ROW} rounds got no label, most recently because "
                f"{folder.failures[plan['first_job']]}. Run this again to try further"
            )

    def _dynamics(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        rng: np.random.Generator,
    ) -> Any:
        atoms.calc, momenta = calculator, atoms.get_momenta()
        dynamics = self.make_dynamics(atoms)
        # Not the temperature: a factory may well raise it from call to call.
        self.run.folder.agree(
            "md", {"dynamics": type(dynamics).__name__, "dt": getattr(dynamics, "dt", None)}
        )
        if walker.step:
            atoms.set_momenta(
                momenta, apply_constraint=False
            )  # the factory may have drawn new ones
        dynamics.nsteps = walker.step
        if hasattr(dynamics, "rng"):
            # A fixed seed would replay the same kicks after each stop; none would spoil a resume.
            dynamics.rng = rng
        return dynamics

    def _one_step(
        self,
        calculator: UncertainCalculator,
        walker: Walker,
        atoms: Atoms,
        batch: _Batch,
        rng: np.random.Generator,
    ) -> Atoms:
        """With too few scores for a bar, every step is labelled; the model only bridges them."""
        if calculator.potential.trained:
            self._dynamics(calculator, walker, atoms, rng).run(steps=1)
            walker.step += 1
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
        batch: _Batch,
        rng: np.random.Generator,
    ) -> Atoms:
        """Run one segment, and return the state to go on from."""
        dynamics, start = self._dynamics(calculator, walker, atoms, rng), walker.step
        path = self.run.folder.path / f"walker-{index}.extxyz"
        if path.exists():
            os.truncate(path, walker.trajectory_bytes)  # what a killed round had added
        audits = self._audit_steps(index, start) if len(batch.chosen) < batch.room else []
        last = min(
            self.steps, start + SEGMENT_STEPS, *audits[AUDITS_PER_SEGMENT - 1 :][:1] or [self.steps]
        )
        segment = Segment(self.guard, atoms, dynamics, set(audits), rng)
        with frame_writer(path, append=True) as write:
            segment.run(last - start, write, self.interval)
        walker.trajectory_bytes = path.stat().st_size
        walker.step, walker.done = segment.step, segment.converged
        state = segment.trusted
        if segment.offender is not None:
            batch.add(segment.offender, TRAINING, "stop")
            if segment.step == start and batch.holds(segment.offender):
                # Not one step was trusted. Take the labelled one, or the run would stand still.
                walker.step, state = start + 1, segment.offender
            if segment.step - start < STALLED and self.run.settings["calibration_share"]:
                # Neighbouring steps teach little, and calibrate the bars for a region too small
                # to move in. Frames from further on widen it.
                for frame, role in zip(segment.scout(), (TRAINING, CALIBRATION), strict=False):
                    batch.add(frame, role, "scout")
        for frame in segment.audited:
            batch.add(frame, CALIBRATION, "audit")
        bought = [kind for record in self.records for kind in record["kinds"]] + batch.kinds
        fair, share = (
            bought.count("draw") + bought.count("audit"),
            self.run.settings["calibration_share"],
        )
        if segment.sample is not None and fair < share * (fair + bought.count("stop")):
            batch.add(segment.sample, CALIBRATION, "draw")
        return state

    def _audit_steps(self, walker: int, after: int) -> list[int]:
        """Return the next audited steps. They are fixed in advance, whatever the run does."""
        rng, step, steps = (
            np.random.default_rng([self.run.settings["seed"], walker]),
            0,
            list[int](),
        )
        while self.audit_rate and len(steps) < AUDITS_PER_SEGMENT:
            step += int(rng.geometric(self.audit_rate))
            if step > after:
                steps.append(step)
        return steps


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
