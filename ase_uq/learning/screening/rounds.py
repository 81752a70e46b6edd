"""Getting the labels that a screening's strategy asks for, and storing its rounds in the folder.

A round is a list of candidates. It is stored before its jobs run, so that a later call can replay
it. Candidates with the same structure share one job.

A job is one calculation with the reference, and a label is its result. A label that looks wrong is
"held back": it is stored, but not used. A round is either for learning, or it is the final test,
which is a random draw from a shortlist of promising candidates.
"""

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


class WaitingForLabels(Exception):
    """These structures were written out for the user, and the screening needs their results."""

    def __init__(self, frames: list[Atoms]) -> None:
        self.frames = frames


@dataclass
class ScreeningRounds:
    """The `LabelSource` of one screening. Candidates are known by their index in ``frames``."""

    folder: RunFolder
    question: str
    """The name that tells this screening's rounds from others in the folder."""
    frames: Sequence[Atoms]
    quantity: Quantity
    judge: Judge
    """It checks each new label, and may hold it back."""
    use_attached_labels: bool
    """Whether the results that the candidates carry are read in place of reference calls."""
    max_labels: int
    seed: int
    true_values: dict[int, float] = field(default_factory=dict)
    """The reference's value of the quantity, for each candidate that has a usable label."""
    _jobs: dict[int, Job] = field(default_factory=dict)
    """The job of each candidate that has been tried."""
    _rounds_taken: int = 0
    """How many of the stored rounds this call has taken in."""

    def __post_init__(self) -> None:
        self._store = self.folder.store
        self._by_structure = JobIndex()
        for index, atoms in enumerate(self.frames):
            self._by_structure.add(Job(atoms, number=index))
        if not self._plans and self._store.labels:
            self._add_round_of_stored_labels()

    @property
    def tried(self) -> list[int]:
        """The candidates that were asked for, even if the job failed or the label is held back."""
        return list(self._jobs)

    @property
    def reference_calls(self) -> int:
        """The number of jobs so far, without those that another task had asked for before."""
        rounds = {plan.round for plan in self._plans}
        return len({job.number for job in self._jobs.values() if job.round in rounds})

    @property
    def budget_left(self) -> int:
        """The number of jobs that may still be run."""
        return max(self.max_labels - self.reference_calls, 0)

    @property
    def has_stored_test(self) -> bool:
        """Whether the only stored round left is a random draw that has spent the budget.

        If the budget has been raised since, that draw counts as a round of learning instead.
        """
        remaining = self._plans[self._rounds_taken :]
        if len(remaining) != 1:
            return False
        (plan,) = remaining
        return bool(plan.shortlist) and len(plan.indices) >= self.budget_left

    def replay_round(self) -> bool:
        """Take in the next stored round of learning, and tell whether there was one."""
        if self._rounds_taken == len(self._plans) or self.has_stored_test:
            return False
        self._take_next_round()
        return True

    def label(self, indices: Sequence[int]) -> None:
        """Label these candidates in a new round."""
        self._add_round([int(index) for index in indices], shortlist=None)
        self._take_next_round()

    def draw(self, shortlist: Sequence[int]) -> tuple[list[int], list[int]]:
        """Spend the rest of the budget on a random draw from the shortlist.

        Return the drawn candidates and the shortlist. A stored test takes the place of both.
        """
        if not self.has_stored_test:
            if not shortlist or not self.budget_left:
                return [], []
            rng = np.random.default_rng([self.seed, self._rounds_taken])
            drawn = rng.permutation(shortlist)[: self.budget_left].tolist()
            self._add_round(drawn, list(shortlist))
        plan = self._take_next_round()
        return plan.indices, plan.shortlist or []

    def notes(self, source_indices: Sequence[int]) -> list[str]:
        """Return sentences for the user on jobs that failed and labels that are held back.

        ``source_indices`` are the candidates' indices in the user's source.
        """
        notes = []
        failures = self._store.failures
        failed = [
            source_indices[index] for index, job in self._jobs.items() if job.number in failures
        ]
        if failed:
            candidates = listed(sorted(failed)).replace("frame", "candidate")
            notes.append(
                f"{len(failed)} jobs failed ({candidates}), and the same call retries them"
            )
        numbers = {job.number for job in self._jobs.values()}
        held_back = {
            number: cause for number, cause in self._store.held_back.items() if number in numbers
        }
        if held_back:
            notes.append(f"Note that {held_back_note(held_back, self.folder.path)}")
        return notes

    @property
    def _plans(self) -> list[ScreenPlan]:
        """The stored rounds of this screening."""
        plans = (plan for plan in self.folder.plans if isinstance(plan, ScreenPlan))
        return [plan for plan in plans if plan.question == self.question]

    def _copies(self, index: int) -> list[int]:
        """Return all candidates that have the structure of this one, including itself."""
        return [job.number for job in self._by_structure.like(Job(self.frames[index]))]

    def _job_for(self, index: int, role: str = TRAINING) -> Job:
        """Return a candidate's job, which already holds the results if attached labels are used."""
        atoms = without_labels(self.frames[index])
        if not self.use_attached_labels:
            return Job(atoms, role=role)
        atoms.info |= level_as_read(self.frames[index])
        labelled = with_results(atoms, attached_results(self.frames[index]))
        # Copies of one structure may carry different results, so each is a separate job.
        return Job(labelled, repeat=self._copies(index).index(index), role=role)

    def _add_round_of_stored_labels(self) -> None:
        """Begin with the candidates that other tasks in the folder have labelled already."""
        labels = self._store.usable
        jobs = self._store.find([Job(atoms) for atoms in self.frames])
        labelled = [index for index, job in enumerate(jobs) if job and job.number in labels]
        if labelled:
            self._add_round(labelled, shortlist=None)

    def _add_round(self, indices: list[int], shortlist: list[int] | None) -> None:
        """Store a round of learning or, with the ``shortlist`` that it was drawn from, a test."""
        role = CALIBRATION if shortlist else TRAINING
        plan = ScreenPlan(
            task="screen", question=self.question, indices=indices, shortlist=shortlist
        )
        add_round(self.folder, plan, [self._job_for(index, role) for index in indices])

    def _take_next_round(self) -> ScreenPlan:
        """Get the labels of the next stored round, with one retry of any jobs that have failed."""
        plan = self._plans[self._rounds_taken]
        jobs = [replace(self._job_for(index), round=plan.round) for index in plan.indices]
        by_hand = not self.use_attached_labels
        # With ``essential``, even one failed job is an error if the folder has no label at all.
        delivery = self._store.request(jobs, self.judge, essential=not self._jobs, by_hand=by_hand)
        if delivery.failed and self._store.labelling.oracle:
            delivery = self._store.request(jobs, self.judge, retry=True)
        if delivery.waiting:
            raise WaitingForLabels(delivery.waiting)
        for index, job in zip(plan.indices, delivery.jobs, strict=True):
            sharing_the_job = [index] if self.use_attached_labels else self._copies(index)
            for candidate in sharing_the_job:
                self._jobs[candidate] = job
        self._rounds_taken += 1
        self._update_true_values()
        return plan

    def _update_true_values(self) -> None:
        """Add the values of new labels, and remove those of labels that are now held back."""
        labels = self._store.usable
        for index, job in self._jobs.items():
            if job.number not in labels:
                self.true_values.pop(index, None)
            elif index not in self.true_values:
                with naming(f"the label of candidate {index}"):
                    results = labels[job.number].results
                    self.true_values[index] = value_of(self.quantity, self.frames[index], results)
