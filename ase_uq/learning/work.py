"""What every task of a learner goes through: the folder's lock, its open round, and its records."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import naming
from ase_uq.data.reading import Source
from ase_uq.errors import InputError
from ase_uq.learning.md.rounds import Policy
from ase_uq.learning.places import check_can_be_labelled
from ase_uq.learning.pool import manual
from ase_uq.learning.run import Run
from ase_uq.learning.searching.search import Search
from ase_uq.learning.start import check_fit_options, start, why_it_cannot_learn
from ase_uq.learning.storage import history
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import UNTRAINED_TASKS, unfinished
from ase_uq.learning.storage.records import AmendPlan, MDPlan, Plan, Record
from ase_uq.learning.summary import Summary
from ase_uq.potentials.base import Supplied
from ase_uq.reference.checks import Judge
from ase_uq.reference.same_oracle import same_oracle
from ase_uq.runtime.sizes import check_sizes
from ase_uq.structures.electronic_state import check_one_state

ROUNDS_PER_PICTURE = 25
"""MD and searches have many quick rounds, and the picture takes longer than one."""
Callback = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class Start:
    """What a run starts from. See `ActiveLearner`; None means what the folder has stored."""

    calc: UncertainCalculator | None = None
    training: Iterable[Atoms] | None = None
    calibration: Iterable[Atoms] | None = None
    fit_options: Mapping[str, Any] | None = None
    calibration_share: float | None = None
    seed: int | None = None
    needs_data: bool = True
    """Whether a model must come with its labelled structures, and may not recall them instead."""

    def __post_init__(self) -> None:
        if self.calc is not None and not isinstance(self.calc, UncertainCalculator):
            raise InputError(f"calc must be an UncertainCalculator, not {type(self.calc).__name__}")
        if not 0 <= (self.calibration_share or 0) < 1:
            raise InputError(f"calibration_share must be in [0, 1), not {self.calibration_share}")

    @property
    def has_data(self) -> bool:
        """Whether any labelled structures were given."""
        return self.training is not None or self.calibration is not None


class Work:
    """The rounds of one run folder. ``callback`` gets each round's row of the history."""

    def __init__(self, folder: RunFolder, first: Start, callback: Callback | None = None) -> None:
        self.folder = folder
        self.store = folder.store
        self._first = first
        self._callback = callback
        self._rounds_drawn = 0
        supplied = first.calc.potential.supplied() if first.calc else Supplied()
        self.run = Run(folder, self._after_round, supplied)
        self.obstacle: str | None = None
        """Why the model cannot learn. It can still search."""
        if first.calc and first.needs_data and not first.has_data:
            self.obstacle = why_it_cannot_learn(first.calc)
        if not self.obstacle:
            check_fit_options(first.fit_options or {}, first.calc)
            check_sizes(max_steps=(first.fit_options or {}).get("max_steps"))
        # The user may only want to amend the labels of an audit, which needs no first model.
        may_only_amend = folder.started and first.calc is None and not first.has_data
        if self.has_model or not (self.obstacle or may_only_amend):
            self._start()

    @property
    def has_model(self) -> bool:
        """Whether the folder holds the first model of a run."""
        return bool(self.folder.section("learner"))

    @property
    def model_path(self) -> Path:
        """The file of the latest model."""
        return self.folder.model_path(len(self.folder.records))

    def need_model(self) -> None:
        """Put the first model into the folder, unless it is there."""
        if not self.has_model:
            self._start()

    def prepare_to_learn(self, starts: Sequence[Atoms] = ()) -> None:
        """Refuse a model that cannot learn, or starts of MD that could not be labelled."""
        if self.obstacle:
            raise InputError(
                f"{self.obstacle}, in a new folder" if self.has_model else self.obstacle
            )
        self.need_model()
        for index, atoms in enumerate(starts):
            with naming(f"starting frame {index}"):
                check_can_be_labelled(atoms, self.run.max_atoms)
        potential = self.run.model.potential
        if starts and potential.geometry_only:
            check_one_state(potential.electronic_state, starting=starts)

    @contextmanager
    def on(self, task: str, asks_oracle: bool = True) -> Iterator[None]:
        """Hold the folder for a task. An open round of another task is finished, or refused."""
        with self.folder.open():
            plan = self.folder.open_plan()
            if isinstance(plan, AmendPlan):
                self._finish_amending(plan)
            elif plan and plan.task in UNTRAINED_TASKS:
                self._close_without_learning(plan)
            elif plan and plan.task != task:
                raise unfinished(plan.round, plan.task)
            try:
                with same_oracle(self.store) if asks_oracle else nullcontext():
                    yield
            finally:
                if self.folder.records and self.has_model:
                    self._write_history(picture=True)

    def label(self, plan: Plan) -> None:
        """Get the labels of a round of learning."""
        is_untrained = not self.run.model.potential.trained
        jobs = self.folder.jobs(plan)
        self.store.request(jobs, self.run.judge, essential=is_untrained, by_hand=False)

    def rounds(self, policy: Policy) -> Iterator[Path]:
        """Run rounds of MD, an open one first. After each, yield the model that it began with."""
        while plan := self.folder.open_plan() or policy.begin_round():
            assert isinstance(plan, MDPlan)  # `on` has refused any other
            before = self.model_path
            self.label(plan)
            policy.finish_round(plan)
            yield before

    def search(self, max_labels: int | None, kind: Callable[..., Search], *arguments: Any) -> Any:
        """Run a search of this kind, or resume it, and return its result."""
        check_sizes(max_labels=max_labels)
        self.need_model()
        search = kind(self.run, *arguments)
        with self.on(search.task):
            return search.result(sys.maxsize if max_labels is None else max_labels)

    def add_labels(self, source: Source, reading: Mapping[str, Any]) -> Summary:
        """Take results that the user computed, for any question of the folder."""
        if not self.folder.started:
            raise InputError(f"nothing has been proposed in {self.folder.path}")
        with self.on("manual", asks_oracle=False):
            rounds_before = len(self.folder.records)
            if self.has_model:
                added = manual.add_labels(self.run, source, reading)
            else:
                added = len(self.store.hand_in(source, reading))
            lacking = len(self.store.jobs.keys() - self.store.labels.keys() - self.store.dropped)
            reason = f"added {added} labels, and {lacking} proposed structures have none"
            if added and len(self.folder.records) == rounds_before:
                return self.summary(reason, remark="To go on, ask the question again")
            return self.summary(reason)

    def retry_failed(self) -> Summary:
        """Run the jobs that have no label again, apart from those that the user runs."""
        self.store.labelling.need_oracle("retrying")
        with self.on("amend"):
            settled = self.store.labels.keys() | self.store.dropped
            plans = [plan for plan in self.folder.plans if plan.task != "manual"]
            numbers = sorted({number for plan in plans for number in plan.jobs} - settled)
            judge = Judge(self.run.model if self.has_model else None)
            self.store.request([self.store.jobs[number] for number in numbers], judge, retry=True)
            return self.amend(f"ran {len(numbers)} jobs again")

    def amend(
        self, reason: str, dropped: list[int] | None = None, effort: str | None = None
    ) -> Summary:
        """Make a round that buys nothing, and learns from the labels as they now stand."""
        plan = AmendPlan(task="amend", keys=[], dropped=dropped, effort=effort)
        self._finish_amending(self.folder.begin(plan, []))
        return self.summary(reason)

    def summary(self, reason: str, finished: bool = True, **md: Any) -> Summary:
        """Say where the run stands. ``md`` are the fields that are particular to MD."""
        notes = list(md.pop("notes", ()))
        if self.has_model and self.run.model.calibrated:
            notes += self.run.model.calibration.caveats
        sentences = [md.pop("remark", ""), *(f"Note that {note}" for note in notes)]
        return Summary(
            reason,
            finished,
            rounds=len(self.folder.records),
            labels=len(self.store.labels),
            failed=len(self.store.failures),
            held_back=len(self.store.held_back),
            remark=". ".join(filter(None, sentences)),
            notes=notes,
            **md,
        )

    def _start(self) -> None:
        first = self._first
        settings: dict[str, Any] = {
            "fit_options": first.fit_options,
            "calibration_share": first.calibration_share,
            "seed": first.seed,
        }
        if self.obstacle and not self.has_model:
            settings["cannot_learn"] = self.obstacle
        start(
            self.folder, first.calc, first.training, first.calibration, settings, first.needs_data
        )
        self.obstacle = self.run.settings.get("cannot_learn")

    def _finish_amending(self, plan: AmendPlan) -> None:
        if plan.dropped:
            self.store.drop(plan.dropped)
        if self.obstacle or not self.has_model:
            self._close_without_learning(plan)
        else:
            self.run.close(self.run.learn(plan, effort=plan.effort or "usual"))

    def _close_without_learning(self, plan: Plan) -> None:
        if self.has_model:
            self.run.close(Record(plan=plan, labelled=[]))
        else:
            self.folder.finish(Record(plan=plan))

    def _after_round(self, record: Record) -> None:
        is_slow = record.plan.task in ("pool", "manual")
        self._write_history(picture=is_slow or record.plan.round % ROUNDS_PER_PICTURE == 0)
        if self._callback:
            self._callback(history.row_of(record))

    def _write_history(self, picture: bool) -> None:
        records = self.folder.records
        history.write_table(records, self.folder.path / "history.csv")
        if picture and len(records) != self._rounds_drawn:
            history.draw_learning_curve(records, self.folder.path / "learning-curve.png")
            self._rounds_drawn = len(records)
