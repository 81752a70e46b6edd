"""What all searches share: a few labels at a time, kept in the run folder.

A search is a plain program that asks for labels. To resume, it runs again from its start, and gets
the stored label wherever it asks for the same structure.
"""

from __future__ import annotations

import warnings
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.io import jsonio

from ase_uq.data.labels import Example, as_example, check_structure, naming, with_results
from ase_uq.errors import GeometryError, InputError, PulayWarning
from ase_uq.learning.run import Run, digest
from ase_uq.learning.searching.flaws import pulay_note
from ase_uq.learning.storage.folder import TRAINING
from ase_uq.learning.storage.records import Record, SearchPlan
from ase_uq.potentials.base import Potential
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.reference.store import held_back_note, waiting_note
from ase_uq.structures.geometry import charge_and_spin, fixed_atoms
from ase_uq.structures.identity import kind_of, structure_keys

MOST_FREE_ATOMS = 1000
MOST_FAILURES = 4
"""In a row."""
SAME = 1e-3
"""Å. A stored label stands for a structure this close, as another machine may ask for."""


class Ended(Exception):
    """The search cannot go on, for this reason."""


class Search(ABC):
    """One search. A folder may hold many, which are told apart by their ``name``."""

    task: ClassVar[str]
    name: str

    def __init__(self, run: Run) -> None:
        self.run = run
        self.reason = ""
        self.converged = False
        self.known: list[Example] = []
        """The labels that it has come to so far, the latest last."""
        self.waiting: list[Atoms] = []
        self.pulay = 0.0
        """The reference's Pulay stress in eV/Å³, as far as the labels have shown one."""
        self._store = run.folder.store
        self._judge = Judge(run.model)  # a search takes a model of any level of theory
        self._plans: list[SearchPlan] = []
        self._jobs: list[Job] = []
        """All that it has asked for, in earlier calls too."""
        self._reached = 0
        """How many of those this call has come to or passed."""
        self._relies_on: set[int] = set()
        self._failures = 0

    @abstractmethod
    def search(self) -> None:
        """Run until it has converged, or raise `Ended`."""

    @abstractmethod
    def outcome(self) -> Any:
        """Return the result, or the best state so far."""

    def needs(self, atoms: Atoms) -> list[str]:
        """Return the results besides the energy that it needs of this structure."""
        return ["forces"]

    @property
    def labels(self) -> int:
        """The reference calls of this search. Labels that the folder held already are free."""
        bought = {job.number for job in self._jobs} - self._borrowed
        return len(bought - {atoms.info["job"] for atoms in self.waiting})

    def result(self, max_labels: int) -> Any:
        """Search with up to so many jobs in all. The caller holds the folder's lock."""
        self._max_labels = max_labels
        try:
            self.find_jobs()
            self.search()
            self.reason = "converged"
            self.converged = True
        except Ended as ended:
            self.reason = str(ended)
        return self.outcome()

    def with_notes(self, reason: str) -> str:
        """Return the reason why it ended, with what the user should know of the reference."""
        note = pulay_note(self.pulay)
        if not note:
            return reason
        warnings.warn(note, PulayWarning, stacklevel=2)
        return f"{reason}. Note that {note}"

    def find_jobs(self) -> None:
        """Take up the earlier jobs under this `name`."""
        folder = self.run.folder
        plans = (plan for plan in folder.plans if isinstance(plan, SearchPlan))
        self._plans = [plan for plan in plans if plan.search == self.name]
        self._jobs = [job for plan in self._plans for job in folder.jobs(plan)]

    def label(self, frames: Sequence[Atoms]) -> list[Example | None]:
        """Return the label of each structure, or None where its job failed."""
        try:
            for atoms in frames:
                check_structure(atoms)
        except GeometryError as error:
            raise Ended(f"it has led to a structure in which {error}") from None
        places = [self._earlier_place(atoms) for atoms in frames]
        first_place = min((place for place in places if place is not None), default=len(self._jobs))
        passed = self._jobs[self._reached : first_place]
        plan = self._begin_round(frames, places)
        asked = [
            (self._jobs[place], atoms)
            for place, atoms in zip(places, frames, strict=True)
            if place is not None
        ]
        jobs = [replace(job, needs=self.needs(atoms)) for job, atoms in asked]
        delivery = self._store.request(jobs, self._judge, essential=not self.known)
        self.waiting = delivery.waiting
        if plan:
            self.run.close(Record(plan=plan, labelled=[]))
        ends = [place + 1 for place in places if place is not None]
        self._reached = max([self._reached + len(passed), *ends])
        # Labels of an earlier call that went another way are of use all the same.
        self.known += filter(None, (self._example(job, frames[0]) for job in passed))
        found = [self._example(job, atoms) for job, atoms in asked]
        self.known += filter(None, found)
        self._relies_on.update(job.number for job in jobs)
        self._check_it_can_go_on(len(frames), jobs, any(found))
        return found

    def prior_for(self, atoms: Atoms) -> Potential | None:
        """Return the learner's model, if it knows these elements."""
        potential = self.run.model.potential
        known = potential.elements is None or potential.elements >= set(atoms.numbers)
        return potential if potential.trained and known and potential.conservative else None

    def check_can_be_labelled(self, atoms: Atoms) -> None:
        check_structure(atoms)
        if (free := np.sum(~fixed_atoms(atoms))) > MOST_FREE_ATOMS:
            raise InputError(
                f"{self.task} takes up to {MOST_FREE_ATOMS} free atoms, and there are {free}"
            )
        if self.run.max_atoms and len(atoms) > self.run.max_atoms:
            raise InputError(
                f"{self.task} needs labels of the whole structure, and its {len(atoms)} atoms "
                f"are over max_atoms ({self.run.max_atoms})"
            )

    @property
    def _borrowed(self) -> set[int]:
        """Those of its jobs that another question of the folder asked for first."""
        rounds = {plan.round for plan in self._plans}
        return {job.number for job in self._jobs if job.round not in rounds}

    def _earlier_place(self, atoms: Atoms) -> int | None:
        """Return where an earlier call asked for this structure, if that still lies ahead."""
        dropped = self._store.dropped
        for place in range(self._reached, len(self._jobs)):
            job = self._jobs[place]
            is_same = kind_of(job.atoms) == kind_of(atoms) and gap(job.atoms, atoms) < SAME
            if is_same and job.number not in dropped:
                return place
        return None

    def _begin_round(self, frames: Sequence[Atoms], places: list[int | None]) -> SearchPlan | None:
        """Give a job and a place to each frame that has none, as far as the budget goes."""
        # Asking for a structure again costs no call, but counts, so that no search loops for ever.
        room = self._max_labels - len(self._jobs) + len(self._borrowed)
        numbers = {job.number for job in self._jobs}
        jobs: list[Job] = []
        for index in [index for index, place in enumerate(places) if place is None]:
            job = Job(frames[index].copy(), needs=self.needs(frames[index]), role=TRAINING)
            (stored,) = self._store.find([job], after_failure=True)
            if stored is None or stored.number in numbers:
                room -= 1
                if room < 0:
                    continue
            places[index] = len(self._jobs) + len(jobs)
            jobs.append(job)
        if not jobs:
            return None
        keys = structure_keys(job.atoms for job in jobs).tolist()
        plan = SearchPlan(task=self.task, search=self.name, keys=keys)
        plan = self.run.folder.begin(plan, jobs, after_failure=True)
        self._plans.append(plan)
        self._jobs += self.run.folder.jobs(plan)
        return plan

    def _check_it_can_go_on(self, wanted: int, jobs: Sequence[Job], got_any: bool) -> None:
        # New labels may also have cast doubt on one that it has been using.
        held_back = self._store.held_back
        doubted = {number: held_back[number] for number in self._relies_on & held_back.keys()}
        if doubted:
            raise Ended(held_back_note(doubted, self._store.path))
        if self.waiting:
            raise Ended(waiting_note(self.waiting))
        if len(jobs) < wanted:
            raise Ended("the label budget is spent")
        self._failures = 0 if got_any else self._failures + len(jobs)
        if self._failures >= MOST_FAILURES:
            cause = self._store.failures[jobs[-1].number]
            raise Ended(f"the last {self._failures} jobs failed, the latest because {cause}")

    def _example(self, job: Job, asked: Atoms) -> Example | None:
        labelled = self._store.usable.get(job.number)
        if not labelled or job.number in {atoms.info["job"] for atoms in self.waiting}:
            return None
        if "forces" not in labelled.results:
            raise InputError(f"{self.task} needs forces, and job {job.number} gave none")
        self._relies_on.add(job.number)
        atoms = job.atoms
        if kind_of(atoms) == kind_of(asked):
            # The job may have the constraints and masses of another question, and a file holds
            # only ASE's own kinds of constraint.
            atoms = asked.copy()
            atoms.positions = job.atoms.positions
            atoms.cell = job.atoms.cell
        return as_example(with_results(atoms, labelled.results))


class SearchFromStarts(Search):
    """A search on one system, which ends at a force of ``fmax`` in eV/Å."""

    def __init__(self, run: Run, starts: Sequence[Atoms], fmax: float, options: object = None):
        super().__init__(run)
        if not 0 < fmax < np.inf:
            raise InputError(f"fmax must be above zero, not {fmax}")
        for index, atoms in enumerate(starts):
            with naming(f"image {index}" if starts[1:] else "the start"):
                self.check_can_be_labelled(atoms)
        self.starts = starts
        self.fmax = fmax
        first = starts[0]
        held = [(type(own).__name__, _settings(own)) for own in first.constraints]
        state = first.get_initial_magnetic_moments().tolist(), first.get_initial_charges().tolist()
        rest = held, charge_and_spin(first), state, first.numbers.tolist(), options
        self.name = digest(starts, text=repr(rest))
        for atoms in starts:
            try:
                atoms.set_positions(atoms.get_positions())  # a constraint may ask for other values
            except (ValueError, RuntimeError) as error:
                raise InputError(f"the constraints cannot be met: {error}") from error

    @property
    def prior(self) -> Potential | None:
        return self.prior_for(self.starts[0])


def _settings(constraint: Any) -> str:
    """Describe a constraint. Its ``repr`` may leave settings out, or hold its place in memory."""
    try:
        return jsonio.encode(constraint.todict())
    except (AttributeError, NotImplementedError):
        return repr(vars(constraint))


def gap(one: Atoms, other: Atoms) -> float:
    """Return the most Å by which an atom or a cell vector differs between two of one kind."""
    cells = (one.cell.array - other.cell.array) * one.pbc[:, None]
    return max(largest(one.positions - other.positions), largest(cells))


def total_energy(label: Example) -> float:
    """Return its energy in eV, with that of the springs among its constraints."""
    held = [own for own in label.atoms.constraints if hasattr(own, "adjust_potential_energy")]
    return label.energy + sum(own.adjust_potential_energy(label.atoms) for own in held)


def largest(vectors: np.ndarray) -> float:
    """Return the length of the longest of some vectors (..., 3)."""
    return float(np.linalg.norm(vectors, axis=-1).max())
