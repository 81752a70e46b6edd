"""`screen`: the candidates under a threshold, or the lowest, for few calls of the reference."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import (
    as_frames,
    attached_results,
    check_structure,
    is_prediction,
    naming,
    with_results,
)
from ase_uq.data.reading import Source, read_dataset, read_structures
from ase_uq.errors import InputError, RunFolderError
from ase_uq.learning.pool import manual
from ase_uq.learning.run import digest
from ase_uq.learning.screening import result
from ase_uq.learning.screening.candidates import Candidates, Quantity, energy, value_of
from ase_uq.learning.screening.regression import Regression
from ase_uq.learning.screening.result import Screening
from ase_uq.learning.screening.strategies import Strategy
from ase_uq.learning.sizes import MOST, check_sizes
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING, RunFolder
from ase_uq.learning.storage.records import Record, ScreenPlan
from ase_uq.reference.labeller import Labeller
from ase_uq.reference.oracles import Oracle, as_oracle
from ase_uq.reference.same_oracle import folder_for, same_oracle
from ase_uq.storage.files import PathLike

FOLDER = "ase-uq-screen"


def screen(
    calc: UncertainCalculator,
    candidates: Source,
    quantity: Quantity | None = None,
    *,
    below: float | None = None,
    lowest: int | None = None,
    oracle: Oracle | str | None = None,
    max_labels: int = 100,
    seed: int = 0,
    directory: PathLike | None = None,
    executor: Executor | None = None,
    time_limit: float | None = None,
    results: Source | None = None,
    format: str = "extxyz",
    write_options: Mapping[str, Any] | None = None,
    **reading: Any,
) -> Screening:
    """Select the candidates whose quantity is low by the reference, with few calls of it.

    Parameters
    ----------
    calc
        Any model, calibrated or not. Its α is the share of false picks that is allowed.
    candidates
        Files or a list. Each is taken as it is, and not relaxed.
    quantity
        Gets a candidate with the results of one single point attached, and returns a number. The
        default is its energy.
    below, lowest
        Give one. On average, at most a share α of those selected ``below`` a value are not under
        it. The ``lowest`` so many are an estimate.
    oracle, executor, time_limit
        As for `ActiveLearner`. Without an oracle, the candidates' own labels are read. If they have
        none, the structures to label are written out in ``format``, with ``write_options``.
    directory
        Keeps the labels; the same call resumes. The default is ``ase-uq-screen``, with a number
        for each other question.
    results
        Your own single points of the structures that were written out. ``reading`` goes to
        `read_dataset`, for these or else for the candidates' own labels.
    """
    if not isinstance(calc, UncertainCalculator):
        raise InputError(f"calc must be an UncertainCalculator, not {type(calc).__name__}")
    check_sizes(max_labels=max_labels, lowest=lowest)
    if (below is None) == (lowest is None):
        raise InputError("give either below or lowest")
    if below is not None and not (isinstance(below, Real) and np.isfinite(float(below))):
        raise InputError(f"below must be a number, not {below!r}")
    if not callable(quantity := quantity or energy):
        raise InputError("quantity must be a function that takes Atoms and returns a number")
    manual.check_format(format)
    labeller = Labeller(as_oracle(oracle), executor, time_limit)
    own_labels = labeller.oracle is None and results is None
    frames = _checked(candidates, own_labels, reading, lowest or 1)
    own_labels = own_labels and _all_are_labelled(frames)
    found = Candidates.of(calc, frames, quantity)
    question = {"below": str(below), "lowest": str(lowest), "seed": seed}
    question |= {"alpha": calc.settings.alpha, "model": "#" + calc.potential.fingerprint}
    question["candidates and quantity"] = digest(frames, text=f"{np.median(found.predicted):.3g}")
    question["labels"] = digest([], map(energy, frames)) if own_labels else "#"
    folder = folder_for("screen", question, labeller, FOLDER, directory)
    if results is not None and not folder.started:
        raise InputError("to add results, name the directory that the structures were written to")
    with folder.open():
        folder.agree("screen", question)
        with same_oracle(folder, labeller):
            if plan := folder.open_plan():
                folder.finish(Record(plan=plan))
            jobs = [
                job for plan in folder.plans for job in folder.jobs(plan) if results is not None
            ]
            for job, own in manual.matched_results(folder, jobs, results, reading) if jobs else ():  # type: ignore[arg-type]
                folder.commit(job, own)
            writing = None if own_labels else (format, write_options or {})
            labels = _Labels(folder, labeller, frames, quantity, max_labels, seed, writing)
            rng = np.random.default_rng(seed)
            strategy = Strategy(Regression(found), labels, calc.settings.alpha, rng)
            try:
                chosen = strategy.lowest(lowest) if lowest else strategy.below(float(below or 0))
            except _Waiting as pause:
                note, count = manual.waiting_note(pause.frames), len(folder.labels)
                return Screening([], count, note, folder.path, [], pause.frames)
        rows = result.rows_of(frames, found.predicted, chosen.belief.means, labels.truths)
        result.write(folder.path, rows, chosen.selected, below)
    table = [rows[index] for index in chosen.selected]
    return Screening(chosen.selected, len(labels.tried), chosen.basis, folder.path, table)


def _checked(
    source: Source, with_labels: bool, reading: Mapping[str, Any], fewest: int
) -> list[Atoms]:
    if with_labels:
        frames = read_dataset(source, **{"require_labels": False, **reading})
    else:
        frames = read_structures(source, reading.get("elements"))
    if not fewest <= len(frames := as_frames(frames, "candidate")) <= MOST["candidates"]:
        raise InputError(
            f"there must be from {fewest} to {MOST['candidates']:,} candidates, not {len(frames):,}"
        )
    for index, atoms in enumerate(frames):
        with naming(f"candidate {index}"):
            check_structure(atoms)
    return frames


def _all_are_labelled(frames: Sequence[Atoms]) -> bool:
    energies = [attached_results(atoms).get("energy") for atoms in frames]
    has = [
        own is not None and not is_prediction(a, own)
        for a, own in zip(frames, energies, strict=True)
    ]
    if any(has) and not all(has):
        raise InputError(
            f"candidate {has.index(False)} has no label, and there is no oracle to give one. To "
            "label them yourself, leave out the labels of the others"
        )
    return all(has)


class _Waiting(Exception):
    def __init__(self, frames: list[Atoms]) -> None:
        self.frames = frames


@dataclass
class _Labels:
    """The `Labels` of a strategy, in a run folder. ``writing`` is None for the candidates' own."""

    folder: RunFolder
    labeller: Labeller
    frames: Sequence[Atoms]
    quantity: Quantity
    room: int
    seed: int
    writing: tuple[str, Mapping[str, Any]] | None
    truths: dict[int, float] = field(default_factory=dict)
    tried: list[int] = field(default_factory=list)
    _rounds: int = 0

    def earlier_round(self) -> bool:
        """A test that is followed by more labels becomes a round of learning."""
        plans = self._stored
        is_the_test = len(plans) == 1 and plans[0].shortlist is not None
        if not plans or (is_the_test and len(plans[0].indices) >= self.room):
            return False
        self._take(plans[0])
        return True

    def learn(self, indices: Sequence[int]) -> None:
        if self._stored:
            raise RunFolderError(f"{self.folder.path} has spent more; give it its max_labels again")
        self._take(self._begun(list(map(int, indices)), None))

    def draw(self, shortlist: Sequence[int]) -> tuple[list[int], list[int]]:
        if plans := self._stored:
            plan = plans[0]
        elif shortlist and self.room:
            rng = np.random.default_rng([self.seed, self._rounds])
            plan = self._begun(rng.permutation(shortlist)[: self.room].tolist(), list(shortlist))
        else:
            return [], []
        self._take(plan)
        return plan.indices, plan.shortlist or []

    @property
    def _stored(self) -> list[ScreenPlan]:
        return [plan for plan in self.folder.plans if isinstance(plan, ScreenPlan)][self._rounds :]

    def _begun(self, indices: list[int], shortlist: list[int] | None) -> ScreenPlan:
        frames, role = [self.frames[i] for i in indices], CALIBRATION if shortlist else TRAINING
        jobs = [
            (with_results(without_labels(a), {} if self.writing else attached_results(a)), role)
            for a in frames
        ]
        plan = self.folder.begin(
            ScreenPlan(task="screen", indices=indices, shortlist=shortlist), jobs
        )
        self.folder.finish(Record(plan=plan))
        return plan

    def _take(self, plan: ScreenPlan) -> None:
        folder, jobs = self.folder, self.folder.jobs(plan)
        if self.writing is None:
            self.labeller.label(folder, jobs)
        elif waiting := manual.label_or_write(
            folder, self.labeller, jobs, not self.tried, *self.writing
        ):
            raise _Waiting(waiting)
        labels = folder.labels
        for index, job in zip(plan.indices, jobs, strict=True):
            if job.number in labels:
                with naming(f"the label of candidate {index}"):
                    results = labels[job.number].atoms.calc.results
                    self.truths[index] = value_of(self.quantity, self.frames[index], results)
        self.tried += plan.indices
        self.room, self._rounds = max(self.room - len(jobs), 0), self._rounds + 1
