"""What every task of a learner goes through: the folder's lock, its open round, and its records."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

from ase_uq.errors import InputError, RunFolderError
from ase_uq.learning.md.rounds import Planner
from ase_uq.learning.run import Run
from ase_uq.learning.storage import history
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.records import AmendPlan, MDPlan, Plan, Record, SearchPlan
from ase_uq.learning.summary import Summary
from ase_uq.potentials.base import Supplied
from ase_uq.reference.labeller import Labeller
from ase_uq.reference.same_oracle import same_oracle

CALLS = {"pool": "learn_from_pool", "md": "learn_from_md", "manual": "add_labels"}
"""The tasks that retrain, and the call that finishes an open round of each."""
ROUNDS_PER_PICTURE = 25
"""MD and searches have many quick rounds, and the picture takes longer than one."""


class Work:
    """The rounds of one run folder. ``callback`` gets each round's row of the history."""

    def __init__(
        self,
        folder: RunFolder,
        labeller: Labeller,
        supplied: Supplied,
        callback: Callable[[dict[str, Any]], None] | None,
    ) -> None:
        self.folder, self.labeller, self._callback = folder, labeller, callback
        self.run = Run(folder, self._after_round, supplied)
        self.obstacle: str | None = None
        """Why the model cannot learn. It can still search."""
        self._rounds_drawn = 0

    @property
    def model_path(self) -> Path:
        return self.folder.model_path(len(self.folder.records))

    @contextmanager
    def on(self, task: str, asks_oracle: bool = True) -> Iterator[None]:
        """Hold the folder for a task. An open round of another task is finished, or refused."""
        with self.folder.open():
            plan = self.folder.open_plan()
            if isinstance(plan, AmendPlan):
                self._finish_amending(plan)
            elif isinstance(plan, SearchPlan):  # a search runs its jobs when it comes to them again
                self.run.close(Record(plan=plan, labelled=[]))
            elif plan and plan.task != task:
                call = CALLS.get(plan.task, plan.task)
                raise RunFolderError(f"round {plan.round} is not finished; call {call} first")
            try:
                with same_oracle(self.folder, self.labeller) if asks_oracle else nullcontext():
                    yield
            finally:
                if self.folder.records:
                    self._write_history(picture=True)

    def need_oracle(self, work: str) -> None:
        if self.labeller.oracle is None:
            raise InputError(f"{work} needs an oracle (--oracle) to label its frames")

    def check_it_can_learn(self) -> None:
        if self.obstacle:
            raise InputError(self.obstacle + ", in a new folder" * self.folder.started)

    def label(self, plan: Plan) -> None:
        untrained = not self.run.model.potential.trained
        self.labeller.label(self.folder, self.folder.jobs(plan), essential=untrained)

    def rounds(self, planner: Planner) -> Iterator[Path]:
        """Run rounds of MD, an open one first. After each, yield the model that it began with."""
        while plan := self.folder.open_plan() or planner.begin_round():
            assert isinstance(plan, MDPlan)  # `on` has refused any other
            before = self.model_path
            self.label(plan)
            planner.finish_round(plan)
            yield before

    def amend(
        self, reason: str, dropped: list[int] | None = None, effort: str | None = None
    ) -> Summary:
        """Make a round that buys nothing, and learns from the labels as they now stand."""
        plan = AmendPlan(task="amend", keys=[], dropped=dropped, effort=effort)
        self._finish_amending(self.folder.begin(plan, []))
        return self.summary(reason)

    def summary(self, reason: str, finished: bool = True, **md: Any) -> Summary:
        folder, model = self.folder, self.run.model
        if model.calibrated and (caveats := model.calibration.caveats):
            md["remark"] = ". Note that ".join(filter(None, [md.get("remark"), *caveats]))
        return Summary(
            reason, finished, len(folder.records), len(folder.labels), len(folder.failures), **md
        )

    def _finish_amending(self, plan: AmendPlan) -> None:
        if self.obstacle:
            self.run.close(Record(plan=plan, labelled=[]))
        else:
            self.run.close(self.run.learn(plan, effort=plan.effort or "usual"))

    def _after_round(self, record: Record) -> None:
        is_slow = record.plan.task in ("pool", "manual")
        self._write_history(picture=is_slow or record.plan.round % ROUNDS_PER_PICTURE == 0)
        if self._callback:
            self._callback(history.row_of(record))

    def _write_history(self, picture: bool) -> None:
        records, place = self.folder.records, self.folder.path
        history.write_table(records, place / "history.csv")
        if picture and len(records) != self._rounds_drawn:
            history.draw_learning_curve(records, place / "learning-curve.png")
            self._rounds_drawn = len(records)
