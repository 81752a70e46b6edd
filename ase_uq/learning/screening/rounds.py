"""The rounds of one screening, which get its strategy the labels that it asks for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from ase import Atoms

from ase_uq.data.keys import level_as_read, without_labels
from ase_uq.data.labels import attached_results, naming, with_results
from ase_uq.data.suspects import listed
from ase_uq.learning.screening.candidates import Quantity, value_of
from ase_uq.learning.storage.folder import CALIBRATION, TRAINING, RunFolder
from ase_uq.learning.storage.questions import add_round
from ase_uq.learning.storage.records import ScreenPlan
from ase_uq.reference.checks import Judge
from ase_uq.reference.job_list import JobIndex
from ase_uq.reference.jobs import Job
from ase_uq.reference.store import held_back_note


class Waiting(Exception):
    """These structures were written out, and the screening needs their results."""

    def __init__(self, frames: list[Atoms]) -> None:
        self.frames = frames


@dataclass
class ScreeningRounds:
    """The `Labels` of a strategy. Candidates are known by their index in ``frames``."""

    folder: RunFolder
    question: str
    frames: Sequence[Atoms]
    quantity: Quantity
    judge: Judge
    bring_labels: bool
    """Whether the candidates' own labels are read, as if they were bought."""
    max_labels: int
    seed: int
    truths: dict[int, float] = field(default_factory=dict)
    _jobs: dict[int, Job] = field(default_factory=dict)
    """The job of each candidate that has been tried."""
    _rounds_taken: int = 0

    def __post_init__(self) -> None:
        self._store = self.folder.store
        self._alike = JobIndex()
        for index, atoms in enumerate(self.frames):
            self._alike.add(Job(atoms, number=index))
        if not self._plans and self._store.labels:
            self._add_known_labels()

    @property
    def tried(self) -> list[int]:
        """The candidates that it has asked for, whatever came of that."""
        return list(self._jobs)

    @property
    def bought(self) -> int:
        """The jobs so far that no other question had asked for."""
        rounds = {plan.round for plan in self._plans}
        return len({job.number for job in self._jobs.values() if job.round in rounds})

    @property
    def room(self) -> int:
        """The jobs that the budget has left."""
        return max(self.max_labels - self.bought, 0)

    @property
    def has_test(self) -> bool:
        """A random draw that a larger budget can add to counts as a round of learning."""
        plans = self._plans[self._rounds_taken :]
        return len(plans) == 1 and bool(plans[0].shortlist) and len(plans[0].indices) >= self.room

    def earlier_round(self) -> bool:
        """Take in the next stored round of learning, and tell whether there was one."""
        if self._rounds_taken == len(self._plans) or self.has_test:
            return False
        self._take_next_round()
        return True

    def learn(self, indices: Sequence[int]) -> None:
        """Label these candidates."""
        self._add_round([int(index) for index in indices], None)
        self._take_next_round()

    def draw(self, shortlist: Sequence[int]) -> tuple[list[int], list[int]]:
        """Label random ones with all that is left. Return them and the shortlist, as stored."""
        if not self.has_test:
            if not shortlist or not self.room:
                return [], []
            rng = np.random.default_rng([self.seed, self._rounds_taken])
            self._add_round(rng.permutation(shortlist)[: self.room].tolist(), list(shortlist))
        plan = self._take_next_round()
        return plan.indices, plan.shortlist or []

    def notes(self, places: Sequence[int]) -> list[str]:
        """Name the candidates that lack a label. ``places`` are their indices in the source."""
        notes = []
        failures = self._store.failures
        failed = [places[index] for index, job in self._jobs.items() if job.number in failures]
        if failed:
            candidates = listed(sorted(failed)).replace("frame", "candidate")
            notes.append(
                f"{len(failed)} jobs failed ({candidates}), and the same call retries them"
            )
        numbers = {job.number for job in self._jobs.values()}
        held_back = {n: cause for n, cause in self._store.held_back.items() if n in numbers}
        if held_back:
            notes.append(f"Note that {held_back_note(held_back, self.folder.path)}")
        return notes

    @property
    def _plans(self) -> list[ScreenPlan]:
        plans = (plan for plan in self.folder.plans if isinstance(plan, ScreenPlan))
        return [plan for plan in plans if plan.question == self.question]

    def _copies(self, index: int) -> list[int]:
        """Return all candidates that have the structure of this one."""
        return [job.number for job in self._alike.like(Job(self.frames[index]))]

    def _job(self, index: int, role: str = TRAINING) -> Job:
        atoms = without_labels(self.frames[index])
        if not self.bring_labels:
            return Job(atoms, role=role)
        atoms.info |= level_as_read(self.frames[index])
        labelled = with_results(atoms, attached_results(self.frames[index]))
        return Job(labelled, repeat=self._copies(index).index(index), role=role)

    def _add_known_labels(self) -> None:
        """Begin with the labels that other questions have bought."""
        labels = self._store.usable
        found = self._store.find([Job(atoms) for atoms in self.frames])
        known = [index for index, job in enumerate(found) if job and job.number in labels]
        if known:
            self._add_round(known, None)

    def _add_round(self, indices: list[int], shortlist: list[int] | None) -> None:
        role = CALIBRATION if shortlist else TRAINING
        plan = ScreenPlan(
            task="screen", question=self.question, indices=indices, shortlist=shortlist
        )
        add_round(self.folder, plan, [self._job(index, role) for index in indices])

    def _take_next_round(self) -> ScreenPlan:
        plan = self._plans[self._rounds_taken]
        jobs = [replace(self._job(index), round=plan.round) for index in plan.indices]
        by_hand = not self.bring_labels
        delivery = self._store.request(jobs, self.judge, essential=not self._jobs, by_hand=by_hand)
        if delivery.failed and self._store.labelling.oracle:
            delivery = self._store.request(jobs, self.judge, retry=True)
        if delivery.waiting:
            raise Waiting(delivery.waiting)
        for index, job in zip(plan.indices, delivery.jobs, strict=True):
            for copy in [index] if self.bring_labels else self._copies(index):
                self._jobs[copy] = job
        self._rounds_taken += 1
        self._update_truths()
        return plan

    def _update_truths(self) -> None:
        """New labels may also have cast doubt on earlier ones."""
        labels = self._store.usable
        for index, job in self._jobs.items():
            if job.number not in labels:
                self.truths.pop(index, None)
            elif index not in self.truths:
                with naming(f"the label of candidate {index}"):
                    results = labels[job.number].results
                    self.truths[index] = value_of(self.quantity, self.frames[index], results)
