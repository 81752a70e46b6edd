"""The policy whose goal is a model: explore, polish, run afresh, and calibrate on those runs."""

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
from ase_uq.learning.md.bias import differentiable
from ase_uq.learning.md.ending import LAST_STEP, in_words, md_summary
from ase_uq.learning.md.fresh_runs import RUNS, FreshRuns
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.md.settings import (
    MDSettings,
    changeable_in,
    continued,
    of_dynamics,
    of_guard,
)
from ase_uq.learning.md.tracks import WalkerFiles
from ase_uq.learning.md.walkers import Walkers
from ase_uq.learning.places import cells_at_worst, is_too_large
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING, RunFolder
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord
from ase_uq.learning.summary import Summary
from ase_uq.learning.work import Work
from ase_uq.reference.jobs import Job

LEARNING_TOLERANCE = 0.7
"""eV/Å. It is tighter than that of ``Guard()``, so that the finished model runs inside that."""
CHECK_LABELS = 29
"""With this many scores, a 90% bar covers 90% on average, give or take 5 points."""
MOST_OFFENDERS = 8
MOST_REHEARSALS = 6
MOST_CHECKS = 3
STOPS, MARGIN, LEAST_CAUTION = 19, 1.25, 0.5
"""A new stop has a larger share than all of so many in one case of twenty."""
HARMLESS = 0.5
"""If the guard objected only to errors under this share of its tolerance, learning is over."""


def settings_for(
    folder: RunFolder, given: Mapping[str, Any], starts: Sequence[Atoms]
) -> MDSettings:
    """Resolve the ``given`` settings of a campaign against those that its folder has stored."""
    changeable = [*changeable_in(folder), "interval"]
    values = continued(given, folder.section("md"), folder.path, changeable)
    return MDSettings.resolved(values, starts, LEARNING_TOLERANCE)


def learn_a_model(
    work: Work,
    make_dynamics: Callable[[Atoms], Any],
    starts: Sequence[Atoms],
    guard: Guard | None,
    options: Mapping[str, Any],
) -> Summary:
    """Do `ActiveLearner.learn_from_md`. ``options`` are further fields of the `MDSettings`."""
    given = {**of_dynamics(make_dynamics), **of_guard(guard), **options}
    settings = settings_for(work.folder, given, starts)
    for start in starts:
        settings.check_can_run(start)
    if isinstance(make_dynamics, Thermostat):
        make_dynamics = settings.make_thermostat()
    work.store.labelling.need_oracle("learning from MD")
    work.prepare_to_learn(starts)
    if settings.bias:
        differentiable(work.run.model.potential)
    track = WalkerFiles(work.folder.path, settings.interval)
    with work.on("md"):
        rounds = Rounds(work.run, settings.max_labels)
        campaign = ModelPolicy(Walkers(rounds, make_dynamics, starts, settings, track))
        campaign.walkers.store_settings()
        first_model = work.model_path
        for before in work.rounds(campaign):
            if before not in (first_model, work.model_path):
                before.unlink()  # hundreds of them would fill the disk
        return campaign.summary(work)


@dataclass
class ModelPolicy:
    """Chooses each round from the records alone, so a resumed run makes the same choices.

    A round's ``stage`` is None while the walkers explore. Then comes a ``"polish"``, which trains
    at length. Fresh runs follow: a ``"rehearsal"`` if the guard objects and its frames are learned,
    and else a ``"check"``, whose random frames calibrate the final model.
    """

    walkers: Walkers

    def __post_init__(self) -> None:
        self._rounds = self.walkers.rounds
        self._run = self.walkers.run

    @property
    def reserve(self) -> int:
        """The labels that are kept for the check; none if they would be over a third."""
        size = max(CHECK_LABELS, self._run.needed)
        if self._rounds.max_labels is not None:
            size = min(size, self._rounds.max_labels // 3)
        return 0 if size < self._run.needed or self.optimising else size

    @property
    def optimising(self) -> bool:
        """Whether the user's dynamics are an optimiser, and not MD."""
        stored = self._run.folder.section("md")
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
        stages = self._stages()
        if not reserve or room < reserve or not self._run.model.calibrated:
            return None
        if self.check and (not self.check.missed or stages.count("check") >= MOST_CHECKS):
            return None
        if self.check or (not stages and (self._run.bought(TRAINING) or self._spare_calibration())):
            return walkers.commit(self._rounds.new_batch(0), stage="polish")
        settled = self._rounds.records[-1].harmless or stages.count("rehearsal") >= MOST_REHEARSALS
        return self._afresh(spare=0 if settled else min(room - reserve, MOST_OFFENDERS))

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
            harmless = tolerance is not None and max(check.largest) < HARMLESS * tolerance
            return rounds.finish(plan, effort="usual", harmless=harmless)
        guard_factor = 1.0 if check.missed or check.broke_off else self._guard_factor()
        return rounds.finish(plan, check=check, guard_factor=guard_factor)

    def summary(self, work: Work) -> Summary:
        """Say how the campaign ended."""
        walkers, states = self.walkers.where()
        reached = LAST_STEP if self.walkers.finished else None
        if all(walker.done for walker in walkers):
            reached = "the optimiser converged on the model"
        steps = sum(walker.step for walker in walkers)
        fields = {"steps": steps, "walkers": states, "remark": self._remark()}
        return md_summary(work, self._rounds, reached, self.check, **fields)

    def _remark(self) -> str:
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
        text = in_words(self.check, "frames of fresh runs")
        text += ", and are now calibrated on those frames"
        objections = self._rounds.records[-1].plan.objections
        if objections:
            times = "once" if objections == 1 else f"{objections} times"
            text += f". The guard objected {times} in those runs"
        return text

    def _afresh(self, spare: int) -> MDPlan | None:
        """Make fresh runs, and commit a rehearsal of up to ``spare`` labels, or else the check."""
        walkers = self.walkers
        run = self._run
        rng = np.random.default_rng([run.settings["seed"], 2**31, len(run.folder.records)])
        calculator = UncertainCalculator.of(run.model.model)
        make = partial(walkers.side_run, calculator, rng)
        starts = [without_labels(atoms) for atoms in walkers.starts]
        runs = FreshRuns(walkers.guard, make, starts, walkers.settings.steps, self.reserve, rng)
        runs.run(max(RUNS, len(starts)), spare or np.inf)
        batch = self._rounds.new_batch(spare)
        # A few passing objections are not worth more runs: the check measures what they mean.
        for atoms in runs.offenders if runs.broke_off or len(runs.offenders) >= RUNS else ():
            batch.add(cells_at_worst(calculator, atoms, run.max_atoms, 1)[0], TRAINING, "stop")
        if batch.jobs:
            return walkers.commit(batch, stage="rehearsal")
        # One run may stay in one shape for all its length, so the bars need many. The places of a
        # large structure are many already.
        if not is_too_large(starts[0], run.max_atoms):
            runs.run(run.needed + 1)
        batch = self._rounds.new_batch(self.reserve)
        for atoms in runs.sample:
            batch.add(Job(atoms), CALIBRATION, "check")
        if len(batch.jobs) < run.needed:
            return None
        found = {"objections": len(runs.offenders), "broke_off": runs.broke_off}
        return walkers.commit(batch, stage="check", **found)

    def _spare_calibration(self) -> list[int]:
        """Return all but the fewest that give bars: the oldest, or after a miss the worst."""
        kept = self._run.calibration_by_job()
        last = self._rounds.records[-1].check
        errors = dict(zip(last.jobs, last.largest, strict=True)) if last else {}
        return sorted(kept, key=lambda job: -errors.get(job, np.inf))[: -self._run.needed]

    def _guard_factor(self) -> float:
        """The labels of the latest stops show how far the guard overstates this system's errors."""
        shares = [share for record in self._rounds.records for share in record.true_shares]
        if len(shares) < STOPS:
            return 1.0
        return float(np.clip(MARGIN * max(shares[-STOPS:]), LEAST_CAUTION, 1.0))

    def _stages(self) -> list[str]:
        """Return those of the rounds since the walkers last moved."""
        stages: list[str] = []
        for record in self._rounds.records:
            stages = [*stages, record.plan.stage] if record.plan.stage else []
        return stages
