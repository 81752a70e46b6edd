"""A run that mends itself: it labels and retrains where its guard would stop, and ends audited."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import GUARD_ERROR, without_labels
from ase_uq.data.labels import accepted
from ase_uq.data.reading import stream_structures
from ase_uq.errors import InputError, RunFolderError
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import objection
from ase_uq.guard.trajectories import MODEL_ID, model_id
from ase_uq.learning.learner import ActiveLearner
from ase_uq.learning.md.reservoir import Reservoir
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.md.tracks import OneTrajectory
from ase_uq.learning.md.walkers import OnTheFly
from ase_uq.learning.measuring import true_errors
from ase_uq.learning.mended import FrameBars, Mended
from ase_uq.learning.run import learning_form
from ase_uq.learning.storage.folder import CALIBRATION
from ase_uq.learning.storage.records import Check, MDPlan, Walker
from ase_uq.learning.summary import why_unfinished
from ase_uq.potentials.base import as_trainable
from ase_uq.structures.cutting.cutter import CORE
from ase_uq.uncertainty.conformal.quantile import scores_needed

AUDIT = "audit"
FEWEST_AUDITED = 3
"""An audit takes as many frames as bars need, but finishing the run comes first."""


@dataclass
class _Planner:
    """Begins rounds for as long as ``propose`` has any."""

    rounds: Rounds
    propose: Callable[[], MDPlan | None]
    finish_audit: Callable[[MDPlan], None]

    def begin_round(self) -> MDPlan | None:
        return self.propose()

    def finish_round(self, plan: MDPlan) -> None:
        (self.finish_audit if plan.stage == AUDIT else self.rounds.finish)(plan)


@dataclass
class Course:
    """What a run's audit and its picture need of the frames that were trusted."""

    drawn: Reservoir[Atoms]
    bars: list[FrameBars] = field(default_factory=list)


class Mender(ActiveLearner):
    """An `ActiveLearner` for one run, in ASE (`run_md`) or in another engine (`mend`).

    The model may come without its data. It then goes on from its weights with the new labels
    alone, and its bars know only those.
    """

    _needs_data = False

    def __init__(
        self, calc: UncertainCalculator, guard: Guard, max_labels: int, **options: Any
    ) -> None:
        calc.model.require_calibration()
        as_trainable(learning_form(calc.potential))
        if max_labels <= (needed := scores_needed(calc.settings.alpha)):
            raise InputError(
                f"a retrained model needs {needed} labels for its bars and some to learn from, so "
                f"--max-labels must be over {needed}"
            )
        super().__init__(calc, **options)
        self._work.check_it_can_learn()
        self._guard, self._max_labels, self._md = guard, max_labels, Rounds(self._run)

    def run_md(self, make_dynamics: Any, atoms: Atoms, track: OneTrajectory) -> Mended:
        """Run to the last step of the ``track``, or as far as the budget allows."""
        self._check_starts([atoms])
        md = OnTheFly(self._run, make_dynamics, [atoms], track.steps, self._guard, track)

        def propose() -> MDPlan | None:
            last = self._md.latest[-1].plan if self._md.latest else None
            stuck = last and not last.roles and (last.reasons or not self._run.model.calibrated)
            if md.finished or self._md.stall or (stuck and not self._room):
                return None
            return md.begin_round(self._room)

        with self._work.on("md"):
            md.agree(md.settings() | {"engine": "ase"})
            self._follow(propose)
            course, (walkers, states) = self._course_of(track), md.walkers()
            return self._concluded(course, walkers, states, md.finished)

    def begin(self) -> tuple[int, int, int | None]:
        """For another engine, finish the round that a kill has left open.

        Return what the engine needs to draw a `Course`: the seed, its size and ``max_atoms``.
        """
        with self._work.on("md"):
            self._folder.agree("md", {"engine": "lammps"})
            self._follow(lambda: None)
        return self._run.settings["seed"], self._run.needed, self._run.max_atoms

    def check_start(self, atoms: Atoms) -> None:
        self._check_starts([atoms])

    def mend(self, atoms: Atoms, limits: dict[str, float], course: Course) -> None:
        """Learn until a structure is within the limits, or until no more labels are to be had."""

        def objects() -> str | None:
            atoms.calc = self._run.model
            if not atoms.calc.calibrated:
                return "the model has too few labels for bars"
            return (found := objection(atoms, limits)) and found.cause

        def propose() -> MDPlan | None:
            if not (cause := objects()) or not self._room or self._md.stall:
                return None
            batch = self._md.new_batch(self._room)
            batch.reasons.append(cause)
            if atoms.calc.calibrated:
                self._md.add_stop(batch, atoms.calc, atoms.copy(), course.drawn.items)
            self._md.add_lacking(batch, atoms.copy())
            if not batch.chosen:  # its own label was not enough
                self._md.add_around(batch, atoms)
            return self._md.commit(batch, [Walker(atoms.info["step"])], [])

        with self._work.on("md"):
            self._follow(propose)

    def conclude(self, course: Course, step: int, finished: bool) -> Mended:
        """Audit another engine's run."""
        with self._work.on("md"):
            return self._concluded(course, [Walker(step)], [], finished)

    @property
    def _left(self) -> int:
        return max(self._max_labels - self._md.spent, 0)

    @property
    def _room(self) -> int:
        """The labels that are left besides the fewest for an audit."""
        return max(self._left - FEWEST_AUDITED * (self._max_labels > 2 * self._run.needed), 0)

    def _follow(self, propose: Callable[[], MDPlan | None]) -> None:
        for _ in self._work.rounds(_Planner(self._md, propose, self._finish_audit)):
            pass  # every model is kept, since the frames name them

    def _models(self) -> dict[str, int]:
        """Return the round of each model that may have made a frame, by its `model_id`."""
        folder = self._folder
        numbers = range(len(folder.records), -1, -1)
        saved = [n for n in numbers if (folder.round_path(n) / "model.uq").exists()]
        return {model_id(self._run.load(number)): number for number in saved}

    def _course_of(self, track: OneTrajectory) -> Course:
        rng = np.random.default_rng([self._run.settings["seed"], 2**29])
        course, known = Course(Reservoir(self._run.needed, rng)), self._models()
        for atoms in stream_structures([track.path]) if track.last is not None else ():
            bars = atoms.arrays.get("force_uncertainty", atoms.info.get("force_uncertainty", 0))
            maker = atoms.info.get(MODEL_ID, "")
            errors = float(atoms.info.get(GUARD_ERROR, np.nan)), float(np.max(bars))
            course.bars.append(FrameBars(int(atoms.info["step"]), *errors, maker))
            if atoms.info.get("trusted") and maker in known:
                course.drawn.offer(lambda: without_labels(atoms))  # noqa: B023
        return course

    def _concluded(
        self, course: Course, walkers: list[Walker], states: Sequence[Atoms], finished: bool
    ) -> Mended:
        reason = "MD reached its last step" if finished else why_unfinished(self._md)
        last = next((own for own in self._md.records[::-1] if own.plan.roles), None)
        if not (last and last.plan.stage == AUDIT and last.plan.step == walkers[0].step):
            batch = self._md.new_batch(min(self._left, self._run.needed))
            for atoms in course.drawn.items:
                batch.add(atoms, CALIBRATION, "check")
            last = None
            if batch.chosen:
                self._md.commit(batch, walkers, states, stage=AUDIT)
                self._follow(lambda: None)
                last = self._md.records[-1]
        check = last.check if last else None
        labels = self._folder.labels
        audited = [labels[job].atoms for job in check.jobs] if check else []
        mended = Mended(
            reason=reason,
            finished=finished,
            step=walkers[0].step,
            labels=len(labels),
            failed=len(self._folder.failures),
            stops=sum(bool(own.plan.reasons and own.plan.roles) for own in self._md.records),
            check=check,
            cut=any(CORE in atoms.info for atoms in audited),
            promise=bool(last and check and self._can_promise(last.plan)),
            model=self.model_path,
            picture=self.directory / "run.png",
        )
        steps = [int(atoms.info["step"]) for atoms in audited]
        mended.record(course.bars, self._md.records, steps)
        return mended

    def _can_promise(self, plan: MDPlan) -> bool:
        """The bars of one model that never changed, on enough of the run's own random frames."""
        labels, first = self._folder.labels, self._run.load(0)
        whole = [
            job for job in plan.job_numbers if job in labels and CORE not in labels[job].atoms.info
        ]
        unchanged = model_id(first) == model_id(self._run.model)
        enough = len(whole) == len(plan.roles) >= self._run.needed
        return unchanged and enough and not first.calibration.shipped_for

    def _finish_audit(self, plan: MDPlan) -> None:
        """Judge each frame by the model that made it. Its label then calibrates the last model."""
        run, labels, rounds = self._run, self._folder.labels, self._models()
        jobs = [job for job in plan.job_numbers if job in labels]
        frames = [labels[job].atoms for job in jobs]
        if not frames:
            return self._md.finish(plan)
        if lost := {atoms.info[MODEL_ID] for atoms in frames} - rounds.keys():
            raise RunFolderError(f"the model {min(lost)} is missing from {self.directory}")
        errors = true_errors([run.load(rounds[atoms.info[MODEL_ID]]) for atoms in frames], frames)
        tolerance = self._guard.limits(run.load(0)).get("force_error")
        missed = max(errors["largest"]) > (tolerance or np.inf)
        check = Check(**errors, jobs=jobs, tolerance=tolerance, missed=missed, broke_off=False)
        if self._can_promise(plan):
            run.calibrate_alone(plan, _as_draws(frames))
        return self._md.finish(plan, check=check)


def _as_draws(frames: Sequence[Atoms]) -> list[Atoms]:
    """Return copies that each count as one, however close they lie in the run."""
    copies = accepted(frames)
    for index, atoms in enumerate(copies):
        atoms.info["run"] = index
    return copies
