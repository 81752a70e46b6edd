"""The order of learning during MD: explore, polish, run afresh, and calibrate on those runs."""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import partial

import numpy as np

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.learning.md.fresh_runs import RUNS, FreshRuns
from ase_uq.learning.md.walkers import OnTheFly
from ase_uq.learning.measuring import true_errors
from ase_uq.learning.places import cells_at_worst, is_too_large
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING
from ase_uq.learning.storage.records import Check, MDPlan, MDRecord

CHECK_LABELS = 29
"""With this many scores, a 90% bar covers 90% on average, give or take 5 points."""
MOST_OFFENDERS, MOST_REHEARSALS, MOST_CHECKS = 8, 6, 3
STOPS, MARGIN, LEAST_CAUTION = 19, 1.25, 0.5
"""A new stop has a larger share than all of so many in one case of twenty."""
HARMLESS = 0.5
"""If the guard objected only to errors under this share of its tolerance, learning is over."""


@dataclass
class Campaign:
    """Chooses each round from the records alone, so a resumed run makes the same choices.

    A round's ``stage`` is None while the walkers explore. Then comes a ``"polish"``, which trains
    at length. Fresh runs follow: a ``"rehearsal"`` if the guard objects and its frames are learned,
    and else a ``"check"``, whose random frames calibrate the final model.
    """

    md: OnTheFly
    max_labels: int | None

    @property
    def room(self) -> int:
        """The labels that are left."""
        most = sys.maxsize if self.max_labels is None else self.max_labels
        return max(most - self.md.rounds.spent, 0)

    @property
    def reserve(self) -> int:
        """The labels that are kept for the check; none if they would be over a third."""
        wanted = max(CHECK_LABELS, needed := self.md.run.needed)
        size = wanted if self.max_labels is None else min(wanted, self.max_labels // 3)
        return size * (size >= needed and not self.optimising)

    @property
    def optimising(self) -> bool:
        stored = self.md.run.folder.settings["md"]
        return "dynamics" in stored and "dt" not in stored

    @property
    def check(self) -> Check | None:
        """What was measured on fresh runs of the latest model."""
        records = self.md.run.folder.records
        return records[-1].check if records and isinstance(records[-1], MDRecord) else None

    def begin_round(self) -> MDPlan | None:
        """Commit the next plan, or return None at the end."""
        md, room, reserve = self.md, self.room, self.reserve
        if not md.finished and md.rounds.stall:
            return None
        if not md.finished and room > reserve:
            return md.begin_round(room - reserve)
        stages = self._stages()
        if not reserve or room < reserve or not md.run.model.calibrated:
            return None
        if self.check and (not self.check.missed or stages.count("check") >= MOST_CHECKS):
            return None
        if self.check or (not stages and (md.run.bought(TRAINING) or self._spare_calibration())):
            return md.commit(md.rounds.new_batch(0), stage="polish")
        settled = md.rounds.records[-1].harmless or stages.count("rehearsal") >= MOST_REHEARSALS
        return self._afresh(spare=0 if settled else min(room - reserve, MOST_OFFENDERS))

    def finish_round(self, plan: MDPlan) -> None:
        rounds, run = self.md.rounds, self.md.run
        if plan.stage is None:
            return rounds.finish(plan)
        if plan.stage == "polish":
            return rounds.finish(plan, effort="full", retire=self._spare_calibration())
        labels = run.folder.labels
        jobs = [job for job in plan.job_numbers if job in labels]
        if len(jobs) < (run.needed if plan.stage == "check" else 1):
            return rounds.finish(plan)
        errors = true_errors([run.model] * len(jobs), [labels[job].atoms for job in jobs])
        tolerance = self.md.guard.limits(run.model).get("force_error", np.inf)
        if plan.stage == "rehearsal":
            harmless = max(errors["largest"]) < HARMLESS * tolerance < np.inf
            return rounds.finish(plan, effort="usual", harmless=harmless)
        check = Check(
            **errors,
            jobs=jobs,
            tolerance=tolerance if tolerance < np.inf else None,
            missed=max(errors["largest"]) > tolerance,
            broke_off=bool(plan.broke_off),
        )
        guard_factor = 1.0 if check.missed or check.broke_off else self._guard_factor()
        return rounds.finish(plan, check=check, guard_factor=guard_factor)

    def _afresh(self, spare: int) -> MDPlan | None:
        """Make fresh runs, and commit a rehearsal of up to ``spare`` labels, or else the check."""
        md, run = self.md, self.md.run
        rng = np.random.default_rng([run.settings["seed"], 2**31, len(run.folder.records)])
        calculator = UncertainCalculator.of(run.model.model)
        make, starts = partial(md.side_run, calculator, rng), list(map(without_labels, md.starts))
        runs = FreshRuns(md.guard, make, starts, md.steps, self.reserve, rng)
        runs.run(max(RUNS, len(starts)), spare or np.inf)
        batch = md.rounds.new_batch(spare)
        # A few passing objections are not worth more runs: the check measures what they mean.
        for atoms in runs.offenders if runs.broke_off or len(runs.offenders) >= RUNS else ():
            batch.add(cells_at_worst(calculator, atoms, run.max_atoms, 1)[0], TRAINING, "stop")
        if batch.chosen:
            return md.commit(batch, stage="rehearsal")
        # One run may stay in one shape for all its length, so the bars need many. The places of a
        # large structure are many already.
        if not is_too_large(starts[0], run.max_atoms):
            runs.run(run.needed + 1)
        batch = md.rounds.new_batch(self.reserve)
        for atoms in runs.sample:
            batch.add(atoms, CALIBRATION, "check")
        if len(batch.chosen) < run.needed:
            return None
        found = {"objections": len(runs.offenders), "broke_off": runs.broke_off}
        return md.commit(batch, stage="check", **found)

    def _spare_calibration(self) -> list[int]:
        """Return all but the fewest that give bars: the oldest, or after a miss the worst."""
        kept, last = self.md.run.calibration_by_job(), self.md.rounds.records[-1].check
        errors = dict(zip(last.jobs, last.largest, strict=True)) if last else {}
        return sorted(kept, key=lambda job: -errors.get(job, np.inf))[: -self.md.run.needed]

    def _guard_factor(self) -> float:
        """The labels of the latest stops show how far the guard overstates this system's errors."""
        shares = [share for record in self.md.rounds.records for share in record.true_shares]
        if len(shares) < STOPS:
            return 1.0
        return float(np.clip(MARGIN * max(shares[-STOPS:]), LEAST_CAUTION, 1.0))

    def _stages(self) -> list[str]:
        """Return those of the rounds since the walkers last moved."""
        stages: list[str] = []
        for record in self.md.rounds.records:
            stages = [*stages, record.plan.stage] if record.plan.stage else []
        return stages
