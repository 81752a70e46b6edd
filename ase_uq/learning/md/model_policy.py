"""Learning a model from MD, which is the work behind `ActiveLearner.learn_from_md`.

Walkers first explore under the guard, and the frames that stop them are learned. The model is then
trained at length and run afresh from the starts. Random frames of those fresh runs measure its
errors and calibrate its bars.

A walker is one MD trajectory from one of the user's starts. An "offender" is a frame that the guard
objects to. ``run.needed`` is the fewest calibration structures that give a finite error bar.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.dynamics import Thermostat
from ase_uq.guard.guard import Guard
from ase_uq.learning.md.bias import last_layer_of
from ase_uq.learning.md.fresh_runs import FreshRunChoices, FreshRuns
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.md.settings import (
    MDSettings,
    changeable_settings,
    continued,
    settings_of_dynamics,
    settings_of_guard,
)
from ase_uq.learning.md.summarizing import LAST_STEP, describe_check, md_summary
from ase_uq.learning.md.tracks import WalkerFiles
from ase_uq.learning.md.walkers import Walkers
from ase_uq.learning.places import cells_at_worst, is_too_large
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING, RunFolder
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Work
from ase_uq.reference.jobs import Job

LEARNING_TOLERANCE = 0.7
"""eV/Å. The default tolerance while learning.

It is tighter than that of ``Guard()``, so that the finished model runs inside that.
"""
FRESH_RUN_RANDOM_STREAM = 2**31
"""Joins the seed of the fresh runs' random numbers, to keep them apart from all others."""


@dataclass(frozen=True)
class FinalCheckChoices(StoredChoices):
    """How the final model is tested on fresh runs. Values without a reason were set by hand."""

    check_labels: int = 29
    """With this many labelled frames, a 90% bar covers 90% on average, give or take 5 points."""
    budget_parts: int = 3
    """The check gets at most one in this many labels of the budget."""
    fewest_runs: int = 3
    """The fewest fresh runs. There is also at least one from each start."""
    fewest_offenders: int = 3
    """Fewer objections in the fresh runs are not worth a rehearsal; the check measures them."""
    most_offenders: int = 8
    """The most frames that one rehearsal labels."""
    most_rehearsals: int = 6
    """After this many rehearsals, the check is made whatever the guard says."""
    most_checks: int = 3
    """A model that misses the tolerance in this many checks is not improved further."""
    harmless_share: float = 0.5
    """Rehearsals end once the guard objects only to errors under this share of its tolerance."""


@dataclass(frozen=True)
class GuardRelaxation(StoredChoices):
    """How far the true errors at past stops may lower the errors that the guard expects."""

    recent_stops: int = 19
    """How many of the latest stops give their ratio of true to expected error. A new stop exceeds
    the largest of 19 such ratios in one case of 20."""
    safety_margin: float = 1.25
    """The factor on the largest of those ratios. It was set by hand."""
    least_factor: float = 0.5
    """The expected errors are never scaled by less than this. It was set by hand."""

    def factor(self, ratios: Sequence[float]) -> float:
        """Return the factor that the ratios of true to expected error justify, oldest first."""
        if len(ratios) < self.recent_stops:
            return 1.0
        largest = max(ratios[-self.recent_stops :])
        return float(np.clip(self.safety_margin * largest, self.least_factor, 1.0))


def settings_for(
    folder: RunFolder, given: Mapping[str, Any], starts: Sequence[Atoms]
) -> MDSettings:
    """Resolve the ``given`` MD settings against those that the run folder has stored."""
    changeable = [*changeable_settings(folder), "interval"]
    values = continued(given, folder.section("md"), folder.path, changeable)
    return MDSettings.resolved(values, starts, LEARNING_TOLERANCE)


def learn_a_model(
    work: Work,
    make_dynamics: Callable[[Atoms], Any],
    starts: Sequence[Atoms],
    guard: Guard | None,
    options: Mapping[str, Any],
) -> Summary:
    """Run `ActiveLearner.learn_from_md`. ``options`` are further fields of the `MDSettings`."""
    given = {**settings_of_dynamics(make_dynamics), **settings_of_guard(guard), **options}
    settings = settings_for(work.folder, given, starts)
    for start in starts:
        settings.check_can_run(start)
    if isinstance(make_dynamics, Thermostat):
        make_dynamics = settings.make_thermostat()
    work.store.labelling.need_oracle("learning from MD")
    work.prepare_to_learn(starts)
    if settings.bias:
        last_layer_of(work.run.model.potential)  # refuses a model that cannot be biased
    track = WalkerFiles(work.folder.path, settings.interval)
    with work.on("md"):
        rounds = Rounds(work.run, settings.max_labels)
        policy = ModelPolicy(Walkers(rounds, make_dynamics, starts, settings, track))
        policy.walkers.store_settings()
        first_model = work.model_path
        for previous_model in work.rounds(policy):
            if previous_model not in (first_model, work.model_path):
                previous_model.unlink()  # hundreds of them would fill the disk
        return policy.summary(work)


@dataclass
class ModelPolicy:
    """Decides the rounds that lead to a model. It reads only the records, so a resume agrees.

    A round's ``stage`` is None while the walkers explore. The later stages are:

    - "polish": it labels nothing, and trains at length.
    - "rehearsal": the guard objected to fresh runs, and those frames are learned.
    - "check": random frames of fresh runs test the final model and then calibrate it.
    """

    walkers: Walkers

    def __post_init__(self) -> None:
        self._rounds = self.walkers.rounds
        self._run = self.walkers.run
        self._choices = self._run.folder.choices(FinalCheckChoices)
        self._fresh_run_choices = self._run.folder.choices(FreshRunChoices)
        self._relaxation = self._run.folder.choices(GuardRelaxation)

    @property
    def reserve(self) -> int:
        """The number of labels that are kept for the check, or 0 if its share would give no bar."""
        size = max(self._choices.check_labels, self._run.needed)
        if self._rounds.max_labels is not None:
            size = min(size, self._rounds.max_labels // self._choices.budget_parts)
        return 0 if size < self._run.needed or self.optimising else size

    @property
    def optimising(self) -> bool:
        """Whether the user's dynamics are an optimiser, and not MD."""
        stored = self._run.folder.section("md")
        # Only MD has a time step, "dt".
        return "dynamics" in stored and "dt" not in stored

    @property
    def check(self) -> Check | None:
        """What was measured on fresh runs of the latest model."""
        records = [record for record in self._run.folder.records if record.retraining]
        return records[-1].check if records and isinstance(records[-1], MDRecord) else None

    def begin_round(self) -> MDPlan | None:
        """Commit the next plan, or return None at the end."""
        walkers = self.walkers
        room = self._rounds.room
        reserve = self.reserve
        if not walkers.finished and self._rounds.stall:
            return None
        if not walkers.finished and room > reserve:
            return walkers.begin_round(room - reserve)
        if not reserve or room < reserve or not self._run.model.calibrated:
            return None
        return self._begin_final_stage(spare=room - reserve)

    def finish_round(self, plan: MDPlan) -> None:
        """Close a round whose jobs are done."""
        rounds = self._rounds
        if plan.stage == "polish":
            return rounds.finish(plan, effort="full", retire=self._spare_calibration())
        sample = rounds.sample(plan)
        fewest = self._run.needed if plan.stage == "check" else 1
        if plan.stage is None or len(sample.labelled) < fewest:
            return rounds.finish(plan)
        model = self._run.model
        tolerance = self.walkers.guard.limits(model).get("force_error")
        check = sample.check([model] * len(sample.labelled), tolerance, bool(plan.broke_off))
        if plan.stage == "rehearsal":
            share = self._choices.harmless_share
            harmless = tolerance is not None and max(check.largest) < share * tolerance
            return rounds.finish(plan, effort="usual", harmless=harmless)
        guard_factor = 1.0 if check.missed or check.broke_off else self._guard_factor()
        return rounds.finish(plan, check=check, guard_factor=guard_factor)

    def summary(self, work: Work) -> Summary:
        """Return the summary of the run, with the errors that its check has measured."""
        walkers, states = self.walkers.committed_state()
        reached = LAST_STEP if self.walkers.finished else None
        if all(walker.done for walker in walkers):
            reached = "the optimiser converged on the model"
        steps = sum(walker.step for walker in walkers)
        fields = {"steps": steps, "walkers": states, "remark": self._remark()}
        return md_summary(work, self._rounds, reached, self.check, **fields)

    def _remark(self) -> str:
        """Return the sentence with which the summary says how well the model's error is known."""
        if self.optimising:
            return (
                "That is at ASE's default fmax; relax takes yours, and has the reference confirm it"
            )
        if not self.walkers.finished and self._rounds.stall:
            return ""
        if not self.check:
            cause = "The budget did not allow a test on fresh runs"
            if self.reserve and not self._run.model.calibrated:
                cause = "The run was too short for a test on fresh runs"
            return f"{cause}, so the error is not measured"
        text = describe_check(self.check, "frames of fresh runs")
        text += ", and are now calibrated on those frames"
        objections = self._rounds.records[-1].plan.objections
        if objections:
            times = "once" if objections == 1 else f"{objections} times"
            text += f". The guard objected {times} in those runs"
        return text

    def _begin_final_stage(self, spare: int) -> MDPlan | None:
        """Commit a polish, a rehearsal or a check, with ``spare`` labels beyond the `reserve`."""
        choices = self._choices
        stages = self._stages_since_exploring()
        check = self.check
        if check and (not check.missed or stages.count("check") >= choices.most_checks):
            return None
        if check or (not stages and (self._run.bought(TRAINING) or self._spare_calibration())):
            return self.walkers.commit(self._rounds.new_batch(0), stage="polish")
        was_harmless = self._rounds.records[-1].harmless
        if was_harmless or stages.count("rehearsal") >= choices.most_rehearsals:
            return self._plan_from_fresh_runs(spare=0)
        return self._plan_from_fresh_runs(min(spare, choices.most_offenders))

    def _plan_from_fresh_runs(self, spare: int) -> MDPlan | None:
        """Make fresh runs, and commit a rehearsal of up to ``spare`` labels, or else the check."""
        walkers = self.walkers
        run = self._run
        seed = [run.settings["seed"], FRESH_RUN_RANDOM_STREAM, len(run.folder.records)]
        rng = np.random.default_rng(seed)
        calculator = UncertainCalculator.of(run.model.model)
        starts = [without_labels(atoms) for atoms in walkers.starts]
        runs = FreshRuns(
            guard=walkers.guard,
            make_dynamics=partial(walkers.side_run, calculator, rng),
            starts=starts,
            steps=walkers.settings.steps,
            sample_size=self.reserve,
            rng=rng,
            choices=self._fresh_run_choices,
        )
        runs.run(max(self._choices.fewest_runs, len(starts)), most_offenders=spare or np.inf)
        batch = self._rounds.new_batch(spare)
        if runs.broke_off or len(runs.offenders) >= self._choices.fewest_offenders:
            for atoms in runs.offenders:
                # This is the whole frame, or a small cell cut from it if it is too large.
                cells = cells_at_worst(
                    calculator, atoms, run.max_atoms, count=1, choices=self._rounds.place_choices
                )
                batch.add(cells[0], TRAINING, "stop")
        if batch.jobs:
            return walkers.commit(batch, stage="rehearsal")
        return self._plan_check(runs)

    def _plan_check(self, runs: FreshRuns) -> MDPlan | None:
        """Commit random frames of the fresh runs as the check, unless they are too few for bars."""
        run = self._run
        # One run may stay in one conformation for all its length, so the bars need many runs. The
        # places of a large structure are varied enough already.
        if not is_too_large(runs.starts[0], run.max_atoms):
            runs.run(run.needed + 1)
        batch = self._rounds.new_batch(self.reserve)
        for atoms in runs.sample:
            batch.add(Job(atoms), CALIBRATION, "check")
        if len(batch.jobs) < run.needed:
            return None
        return self.walkers.commit(
            batch, stage="check", objections=len(runs.offenders), broke_off=runs.broke_off
        )

    def _spare_calibration(self) -> list[int]:
        """Return the calibration jobs that a polish moves to the training set.

        It leaves only the fewest that give bars. The oldest go first, and then those with the
        largest errors in a failed check.
        """
        kept = self._run.calibration_by_job()
        last = self._rounds.records[-1].check
        errors = dict(zip(last.jobs, last.largest, strict=True)) if last else {}
        return sorted(kept, key=lambda job: -errors.get(job, np.inf))[: -self._run.needed]

    def _guard_factor(self) -> float:
        """Return the factor on the guard's expected errors that the latest stops justify."""
        ratios = [ratio for record in self._rounds.records for ratio in record.true_shares]
        return self._relaxation.factor(ratios)

    def _stages_since_exploring(self) -> list[str]:
        """Return the stages of the rounds since the walkers last moved."""
        stages: list[str] = []
        for record in self._rounds.records:
            stages = [*stages, record.plan.stage] if record.plan.stage else []
        return stages
