"""The bookkeeping that every task of active learning shares.

A task is one use of a run folder, such as learning from a pool, learning during MD, or a search.
`Work` sets up the folder's first model, holds its lock during a task, deals with a round that an
earlier process left unfinished ("open"), and writes the history. `ActiveLearner` and the workflows
drive it, and the retraining itself is left to `Run`.

The oracle is the reference calculator, and a job is one calculation with it. To "amend" a run is to
retrain after labels were dropped, accepted or retried.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import naming
from ase_uq.data.reading import Source
from ase_uq.errors import InputError
from ase_uq.learning.places import check_can_be_labelled
from ase_uq.learning.pool import manual
from ase_uq.learning.run import Run
from ase_uq.learning.searching.search import Search
from ase_uq.learning.start import check_fit_options, start, why_it_cannot_learn
from ase_uq.learning.storage import history
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import UNTRAINED_TASKS, unfinished_round_error
from ase_uq.learning.storage.records import AmendPlan, Plan, Record
from ase_uq.learning.summary import Summary
from ase_uq.potentials.base import Supplied
from ase_uq.reference.checks import Judge
from ase_uq.reference.same_oracle import same_oracle
from ase_uq.runtime.sizes import check_sizes

ROUNDS_PER_PLOT = 25
"""MD and searches redraw the learning curve this rarely, since that takes longer than a round."""
Callback = Callable[[dict[str, Any]], None]
"""A function that is called with each finished round's row of the history."""


class Policy(Protocol):
    """Decides the rounds of a task: of learning during MD, or of building a potential."""

    def begin_round(self) -> Plan | None:
        """Commit the next plan, or return None at the end."""

    def finish_round(self, plan: Any) -> None:
        """Close a round whose jobs are done. The plan is of the kind that `begin_round` gives."""


@dataclass(frozen=True)
class Start:
    """The model, data and settings that a run starts from.

    `ActiveLearner` describes the fields. None stands for the value that the folder has stored.
    """

    calc: UncertainCalculator | None = None
    training: Iterable[Atoms] | None = None
    calibration: Iterable[Atoms] | None = None
    fit_options: Mapping[str, Any] | None = None
    calibration_share: float | None = None
    seed: int | None = None
    needs_data: bool = True
    """Whether a trained model must come with its labelled structures. If not, structures like them
    are generated from the model itself; see ``recall/``."""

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
    """Runs the rounds of any task in one run folder.

    ``first`` is what the run starts from, and ``callback`` gets each round's row of the history.
    """

    def __init__(self, folder: RunFolder, first: Start, callback: Callback | None = None) -> None:
        self.folder = folder
        self.store = folder.store
        self._start_arguments = first
        self._callback = callback
        self._rounds_plotted = 0
        self.waiting: list[Atoms] = []
        """The structures of the open round that were written out, and have no result yet."""
        supplied = first.calc.potential.supplied() if first.calc else Supplied()
        self.run = Run(folder, self._after_round, supplied)
        self.why_it_cannot_learn: str | None = None
        """The reason why the model cannot be retrained, if any. It can still serve a search."""
        if first.calc and first.needs_data and not first.has_data:
            self.why_it_cannot_learn = why_it_cannot_learn(first.calc)
        if not self.why_it_cannot_learn:
            check_fit_options(first.fit_options or {}, first.calc)
            check_sizes(max_steps=(first.fit_options or {}).get("max_steps"))
        # The user may only want to amend the labels of an audit, which needs no first model.
        may_only_amend = folder.started and first.calc is None and not first.has_data
        if self.has_model or not (self.why_it_cannot_learn or may_only_amend):
            self._set_up_folder()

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
            self._set_up_folder()

    def prepare_to_learn(self, starts: Sequence[Atoms] = ()) -> None:
        """Refuse a model that cannot learn, or starting frames of MD that could not be labelled."""
        if self.why_it_cannot_learn and self.has_model:
            raise InputError(f"{self.why_it_cannot_learn}, in a new folder")
        if self.why_it_cannot_learn:
            raise InputError(self.why_it_cannot_learn)
        self.need_model()
        for index, atoms in enumerate(starts):
            with naming(f"starting frame {index}"):
                check_can_be_labelled(atoms, self.run.max_atoms)
                self.store.labelling.check_covers(atoms)
        self.run.check_states(starting=starts)

    @contextmanager
    def on(self, task: str, asks_oracle: bool = True) -> Iterator[None]:
        """Lock the folder for a task, and write the history when the task ends.

        An open round that needs no new labels is finished first. An open round of another task of
        learning is refused. With ``asks_oracle``, the oracle must be the one that gave the folder's
        labels.
        """
        with self.folder.open():
            plan = self.folder.open_plan()
            if isinstance(plan, AmendPlan):
                self._finish_amending(plan)
            elif plan and plan.task in UNTRAINED_TASKS:
                self._close_without_learning(plan)
            elif plan and plan.task != task:
                raise unfinished_round_error(plan.round, plan.task)
            try:
                with same_oracle(self.store) if asks_oracle else nullcontext():
                    yield
            finally:
                if self.folder.records and self.has_model:
                    self._write_history(plot=True)

    def label(self, plan: Plan, by_hand: bool = False) -> None:
        """Have the jobs of a round labelled. With ``by_hand``, they may be left `waiting`."""
        is_untrained = not self.run.model.potential.trained
        jobs = self.folder.jobs(plan)
        # With ``essential``, even one failed job is an error if the folder has no label at all.
        delivery = self.store.request(jobs, self.run.judge, essential=is_untrained, by_hand=by_hand)
        self.waiting = delivery.waiting

    def rounds(self, policy: Policy, by_hand: bool = False) -> Iterator[Path]:
        """Run the rounds that the policy chooses, beginning with an open one.

        After each round, yield the file of the model that the round began with. With ``by_hand``,
        this ends at a round whose jobs are `waiting` for the user.
        """
        while True:
            plan = self.folder.open_plan() or policy.begin_round()
            if not plan:
                return
            model_before = self.model_path
            self.label(plan, by_hand)
            if self.waiting:
                return
            policy.finish_round(plan)
            yield model_before

    def search(self, max_labels: int | None, kind: Callable[..., Search], *arguments: Any) -> Any:
        """Run or resume a search, and return its result.

        ``kind`` is the class of the search, such as `Relaxation`. It gets the run and the
        ``arguments``.
        """
        check_sizes(max_labels=max_labels)
        self.need_model()
        search = kind(self.run, *arguments)
        with self.on(search.task):
            return search.result(sys.maxsize if max_labels is None else max_labels)

    def add_labels(self, source: Source, reading: Mapping[str, Any]) -> Summary:
        """Store results that the user computed for any task. ``reading`` goes to `read_dataset`."""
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
        """Run a round that asks for no new label, and retrains on the labels as they now stand.

        The labels of the ``dropped`` jobs are withdrawn first. ``effort`` goes to `Run.learn`, and
        ``reason`` to the summary.
        """
        plan = AmendPlan(task="amend", keys=[], dropped=dropped, effort=effort)
        self._finish_amending(self.folder.begin(plan, []))
        return self.summary(reason)

    def summary(self, reason: str, finished: bool = True, **md: Any) -> Summary:
        """Return where the run stands. ``md`` holds further fields of `Summary`, mostly for MD."""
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

    def _set_up_folder(self) -> None:
        """Store the first model and its data, or check the arguments against the stored ones."""
        first = self._start_arguments
        settings: dict[str, Any] = {
            "fit_options": first.fit_options,
            "calibration_share": first.calibration_share,
            "seed": first.seed,
        }
        if self.why_it_cannot_learn and not self.has_model:
            settings["cannot_learn"] = self.why_it_cannot_learn
        start(
            self.folder, first.calc, first.training, first.calibration, settings, first.needs_data
        )
        self.why_it_cannot_learn = self.run.settings.get("cannot_learn")

    def _finish_amending(self, plan: AmendPlan) -> None:
        if plan.dropped:
            self.store.drop(plan.dropped)
        if self.why_it_cannot_learn or not self.has_model:
            self._close_without_learning(plan)
        else:
            self.run.close(self.run.learn(plan, effort=plan.effort or "usual"))

    def _close_without_learning(self, plan: Plan) -> None:
        if self.has_model:
            self.run.close(Record(plan=plan, labelled=[]))
        else:
            self.folder.finish(Record(plan=plan))

    def _after_round(self, record: Record) -> None:
        has_slow_rounds = record.plan.task in ("pool", "manual")
        self._write_history(plot=has_slow_rounds or record.plan.round % ROUNDS_PER_PLOT == 0)
        if self._callback:
            self._callback(history.row_of(record))

    def _write_history(self, plot: bool) -> None:
        records = self.folder.records
        history.write_table(records, self.folder.path / "history.csv")
        if plot and len(records) != self._rounds_plotted:
            history.draw_learning_curve(records, self.folder.path / "learning-curve.png")
            self._rounds_plotted = len(records)
