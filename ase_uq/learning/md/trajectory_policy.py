"""On-the-fly learning whose goal is one continuous trajectory, as in `run_md` with an oracle.

Wherever the guard objects, structures are labelled and the model is retrained before the run goes
on. At the end, random frames are labelled as an audit, which measures the trajectory's true errors.
The atoms are moved by ASE (`run_in_ase`), or by LAMMPS, which calls `learn_at`.

The oracle is the reference calculator. The bars are a "promise" if their coverage is proved for
this run's frames, and otherwise an estimate. ``run.needed`` is the fewest calibration structures
that give a finite bar.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import GUARD_ERROR, without_labels
from ase_uq.data.reading import stream_structures
from ase_uq.errors import InputError, RunFolderError
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import objection
from ase_uq.guard.trajectories import MODEL_ID, model_id
from ase_uq.learning.checking import Sample
from ase_uq.learning.md import report
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.md.settings import MDSettings
from ase_uq.learning.md.summarizing import LAST_STEP, describe_check, md_summary
from ase_uq.learning.md.tracks import UserTrajectory
from ase_uq.learning.md.walkers import Walkers
from ase_uq.learning.run import learning_form
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import CALIBRATION
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord, Walker
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Work
from ase_uq.potentials.base import as_trainable
from ase_uq.reference.jobs import Job
from ase_uq.uncertainty.conformal.quantile import scores_needed

AUDIT_STAGE = "audit"
"""The ``stage`` of the last round, which labels random frames of the trajectory."""
AUDIT_RANDOM_STREAM = 2**29
"""Joins the seed that draws those frames, to keep its random numbers apart from all others."""


@dataclass(frozen=True)
class TrajectoryAuditChoices(StoredChoices):
    """How much of the label budget is kept for the final audit. Both were set by hand."""

    reserved_labels: int = 3
    """An audit takes as many frames as bars need if it can, but finishing the run comes first."""
    least_budget_factor: int = 2
    """None are kept unless the budget is over this factor times the labels that bars need."""


@dataclass
class TrustedFrames:
    """What the audit and the report need of the frames that the guard trusted."""

    drawn: Reservoir[Job]
    """Random frames, or small cells from them. Each has its step and its model in ``info``."""
    bars: list[report.FrameBars] = field(default_factory=list)
    """The force bars of every frame, for the plot and the table."""


def check_can_learn_on_the_fly(calc: UncertainCalculator, max_labels: int | None) -> None:
    """Refuse a model or a budget with which no run could get past a stop."""
    calc.model.require_calibration()
    as_trainable(learning_form(calc.potential))
    needed = scores_needed(calc.settings.alpha)
    if max_labels is not None and max_labels <= needed:
        raise InputError(
            f"a retrained model needs {needed} labels for its bars and some to learn from, so "
            f"--max-labels must be over {needed}"
        )


class TrajectoryPolicy:
    """Chooses the rounds of one trajectory. Every model is kept, since the frames name them."""

    def __init__(self, work: Work, guard: Guard, max_labels: int | None) -> None:
        self.work = work
        self._run = work.run
        self._guard = guard
        self._rounds = Rounds(work.run, max_labels)
        self._choices = work.folder.choices(TrajectoryAuditChoices)
        self._next_round: Callable[[], MDPlan | None] = lambda: None

    def begin_round(self) -> MDPlan | None:
        """Commit the next plan, or return None if there is nothing to learn for now."""
        # A model that came without its data may first need labels that show the oracle's zero.
        batch = self._rounds.energy_zero_batch(self._room)
        if not batch.jobs:
            return self._next_round()
        last = self._rounds.records[-1].plan
        walkers = [walker.for_next_round() for walker in last.walkers]
        return self._rounds.commit(batch, walkers, self._run.folder.walkers(last))

    def finish_round(self, plan: MDPlan) -> None:
        """Close a round whose jobs are done."""
        if plan.stage == AUDIT_STAGE:
            self._finish_audit(plan)
        else:
            # Training on two energy zeros would spoil what the model knows.
            room = self._room - len(plan.jobs)
            needs_zero_labels = bool(self._rounds.energy_zero_batch(room).jobs)
            self._rounds.finish(plan, postpones=needs_zero_labels)

    def run_in_ase(self, settings: MDSettings, atoms: Atoms, track: UserTrajectory) -> Summary:
        """Run to the last step, or as far as the budget allows."""
        walkers = Walkers(self._rounds, settings.make_thermostat(), [atoms], settings, track)

        def next_plan() -> MDPlan | None:
            latest = self._rounds.recent_records
            last = latest[-1].plan if latest else None
            # A round without jobs gets nowhere if the guard stopped it, or if there are no bars.
            is_stuck = last and not last.jobs and (last.reasons or not self._run.model.calibrated)
            if walkers.finished or self._rounds.stall or (is_stuck and not self._room):
                return None
            return walkers.begin_round(self._room)

        with self.work.on("md"):
            self.work.folder.agree("md", {"engine": "ase"})
            walkers.store_settings()
            self._run_rounds(next_plan)
            frames = self._read_trusted_frames(track)
            return self._audit_and_report(frames, *walkers.committed_state(), walkers.finished)

    def begin_in(self, engine: str) -> None:
        """Prepare the folder for an engine other than ASE, and finish any round left by a kill."""
        with self.work.on("md"):
            self.work.folder.agree("md", {"engine": engine})
            self.work.folder.remember("md", {"max_labels": self._rounds.max_labels})
            self.work.folder.remember("md", {"strain_tolerance": self._guard.strain_tolerance})
            self._run_rounds(lambda: None)

    def learn_at(self, atoms: Atoms, limits: dict[str, float], frames: TrustedFrames) -> None:
        """Learn until a structure is within the limits, or until no more labels are to be had."""

        def next_plan() -> MDPlan | None:
            model = self._run.model
            atoms.calc = model
            cause = "the model has too few labels for bars"
            if model.calibrated:
                found = objection(atoms, limits)
                cause = found.cause if found else ""
            if not cause or not self._room or self._rounds.stall:
                return None
            batch = self._rounds.new_batch(self._room)
            batch.reasons.append(cause)
            if model.calibrated:
                trusted = [job.atoms for job in frames.drawn.items]
                self._rounds.add_stop(batch, model, atoms.copy(), trusted)
            self._rounds.add_missing_calibration(batch, atoms.copy())
            if not batch.jobs:  # the label of the structure itself was not enough
                self._rounds.add_rattled_copies(batch, atoms)
            walker = Walker(atoms.info["step"], reason=cause, labels=len(batch.jobs))
            # The engine keeps the state. The atoms are stored only to measure an energy jump on.
            states = [atoms.copy()] if self._run.may_have_another_zero else []
            return self._rounds.commit(batch, [walker], states)

        with self.work.on("md"):
            self._run_rounds(next_plan)

    def conclude(self, frames: TrustedFrames, step: int, finished: bool) -> Summary:
        """Audit and summarise the run of an engine other than ASE, which has reached ``step``."""
        with self.work.on("md"):
            return self._audit_and_report(frames, [Walker(step)], [], finished)

    def figures(self, summary: Summary, stopped: bool) -> dict[str, Any]:
        """Return the run's figures and files, as ``summary.json`` has them."""
        return report.figures(summary, stopped, self.work.folder.path, self.work.model_path)

    @property
    def _room(self) -> int:
        """The number of labels that are left for learning, besides those kept for the audit."""
        max_labels = self._rounds.max_labels
        least_budget = self._choices.least_budget_factor * self._run.needed
        can_spare = max_labels is None or max_labels > least_budget
        reserved = self._choices.reserved_labels if can_spare else 0
        return max(self._rounds.room - reserved, 0)

    def _run_rounds(self, next_round: Callable[[], MDPlan | None]) -> None:
        """Run an open round, and then those that ``next_round`` begins."""
        self._next_round = next_round
        for _ in self.work.rounds(self):
            pass

    def _rounds_by_model(self) -> dict[str, int]:
        """Return the round of each model that may have made a frame, by its `model_id`."""
        folder = self.work.folder
        numbers = range(len(folder.records), -1, -1)
        saved = [number for number in numbers if (folder.round_path(number) / "model.uq").exists()]
        return {model_id(self._run.load(number)): number for number in saved}

    def _read_trusted_frames(self, track: UserTrajectory) -> TrustedFrames:
        """Read the trajectory for the bars of its frames, and for a random sample to audit."""
        rng = np.random.default_rng([self._run.settings["seed"], AUDIT_RANDOM_STREAM])
        frames = TrustedFrames(Reservoir(self._run.needed, rng))
        if track.output.last is None:
            return frames
        models = self._rounds_by_model()
        for atoms in stream_structures([track.output.path]):
            bars = atoms.arrays.get("force_uncertainty", atoms.info.get("force_uncertainty", 0))
            expected = float(atoms.info.get(GUARD_ERROR, np.nan))
            frame_model = atoms.info.get(MODEL_ID, "")
            step = int(atoms.info["step"])
            frames.bars.append(report.FrameBars(step, expected, float(np.max(bars)), frame_model))
            if atoms.info.get("trusted") and frame_model in models:
                frames.drawn.offer(lambda: Job(without_labels(atoms)))  # noqa: B023
        return frames

    def _audit_and_report(
        self, frames: TrustedFrames, walkers: list[Walker], states: Sequence[Atoms], finished: bool
    ) -> Summary:
        """Audit the run, write its tables and its plot, and return its summary."""
        audit = self._audit(frames, walkers, states)
        check = audit.check if audit else None
        remark = "There were no labels or no frames for an audit, so the error is not measured"
        promise = False
        steps = []
        if audit and check:
            remark, promise = self._verdict(self._rounds.sample(audit.plan), check)
            steps = [int(self.work.store.jobs[job].atoms.info["step"]) for job in check.jobs]
        summary = md_summary(
            self.work,
            self._rounds,
            LAST_STEP if finished else None,
            check,
            steps=walkers[0].step,
            walkers=list(states),
            promise=promise,
            remark=remark,
        )
        place = self.work.folder.path
        report.write_tables(place, self.figures(summary, not finished), frames.bars)
        report.draw(place, summary, frames.bars, self._rounds.records, steps)
        return summary

    def _verdict(self, sample: Sample, check: Check) -> tuple[str, bool]:
        """Return the audit's result as text, and whether the bars are a promise for this run."""
        what = "small cells from audited frames" if sample.has_small_cells else "audited frames"
        reasons = self._why_no_promise(sample)
        verdict = "The latest model's bars are a promise for the frames of this run"
        if reasons:
            verdict = f"That is an estimate, since {' and '.join(reasons)}"
        return f"{describe_check(check, what)}. {verdict}", not reasons

    def _audit(
        self, frames: TrustedFrames, walkers: list[Walker], states: Sequence[Atoms]
    ) -> MDRecord | None:
        """Return the round that audits the run up to this step, and make it if there is none."""
        last = next((record for record in self._rounds.records[::-1] if record.plan.jobs), None)
        if last and last.plan.stage == AUDIT_STAGE and last.plan.step == walkers[0].step:
            return last
        batch = self._rounds.new_batch(min(self._rounds.room, self._run.needed))
        for job in frames.drawn.items:
            batch.add(job, CALIBRATION, "check")
        if not batch.jobs:
            return None
        self._rounds.commit(batch, walkers, states, stage=AUDIT_STAGE)
        self._run_rounds(lambda: None)
        return self._rounds.records[-1]

    def _why_no_promise(self, sample: Sample) -> list[str]:
        """Return the reasons why the audit gives only an estimate, and no conformal guarantee."""
        reasons = sample.why_no_promise(self._run.settings["alpha"])
        first = self._run.first
        if model_id(first) != model_id(self._run.model):
            reasons.append("the model learned from the run")
        elif first.calibration.shipped_for:
            # The first model's calibration came with the package.
            reasons.append("a pretrained model needs further labels for its energy zero")
        return reasons

    def _finish_audit(self, plan: MDPlan) -> None:
        """Compare each audited label with the model that made its frame, and close the round.

        If the audit is a fair sample for an unchanged model, its labels alone calibrate that model.
        """
        run = self._run
        sample = self._rounds.sample(plan)
        if not sample.labelled:
            self._rounds.finish(plan)
            return
        models = self._rounds_by_model()
        model_ids = [job.atoms.info.get(MODEL_ID, model_id(run.model)) for job in sample.labelled]
        lost = set(model_ids) - models.keys()
        if lost:
            raise RunFolderError(f"the model {min(lost)} is missing from {run.folder.path}")
        tolerance = self._guard.limits(run.load(0)).get("force_error")
        check = sample.check([run.load(models[name]) for name in model_ids], tolerance)
        if not self._why_no_promise(sample):
            run.calibrate_alone(plan, sample.as_calibration())
        self._rounds.finish(plan, check=check)
