"""What all searches share: a few labels at a time, kept in the run folder.

A search is a plain program that asks for labels. To resume, it runs again from its start, and gets
the stored label wherever it asks for the same structure.
"""

from __future__ import annotations

import copy
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.io import jsonio

from ase_uq.data.labels import Example, as_example, check_structure, naming, with_results
from ase_uq.errors import GeometryError, InputError
from ase_uq.learning.pool.manual import waiting_note
from ase_uq.learning.run import Run, digest
from ase_uq.learning.storage.folder import TRAINING, Job
from ase_uq.learning.storage.records import Record, SearchPlan
from ase_uq.potentials.base import Potential
from ase_uq.structures.geometry import charge_and_spin, fixed_atoms
from ase_uq.structures.identity import structure_keys

MOST_FREE_ATOMS = 1000
MOST_FAILURES = 4
"""In a row."""
SAME = 1e-3
"""Å. A stored label stands for a structure this close, as another machine may ask for."""
Labelling = Callable[[Sequence[Job], bool], list[Atoms]]
"""Runs jobs, which may be essential. Without an oracle, it returns those that it wrote out."""


class Ended(Exception):
    """The search cannot go on, for this reason."""


class Search(ABC):
    """One search. A folder may hold many, which are told apart by their ``name``."""

    task: ClassVar[str]
    name: str

    def __init__(self, run: Run) -> None:
        self.run, self.reason, self.converged = run, "", False
        self.known: list[Example] = []
        """The labels that it has come to so far, the latest last."""
        self.waiting: list[Atoms] = []
        self._jobs: list[Job] = []
        self._reached = self._failures = 0

    @abstractmethod
    def search(self) -> None:
        """Run until it has converged, or raise `Ended`."""

    @abstractmethod
    def outcome(self) -> Any:
        """Return the result, or the best state so far."""

    @property
    def labels(self) -> int:
        """The reference calls of this search."""
        return len(self._jobs) - len(self.waiting)

    def result(self, labelling: Labelling, most: int) -> Any:
        """Search with up to ``most`` jobs in all. The caller holds the folder's lock."""
        self._labelling, self._most = labelling, most
        try:
            self.find_jobs()
            self.search()
            self.reason, self.converged = "converged", True
        except Ended as ended:
            self.reason = str(ended)
        return self.outcome()

    def find_jobs(self) -> None:
        """Take up the earlier jobs under this `name`."""
        folder = self.run.folder
        plans = (plan for plan in folder.plans if isinstance(plan, SearchPlan))
        self._jobs = [
            job for plan in plans if plan.search == self.name for job in folder.jobs(plan)
        ]

    def label(self, frames: Sequence[Atoms]) -> list[Example | None]:
        """Return the label of each structure, or None where its job failed."""
        try:
            for atoms in frames:
                check_structure(atoms)
        except GeometryError as error:
            raise Ended(f"it has led to a structure in which {error}") from None
        folder, places = self.run.folder, list(map(self._stored, frames))
        new = [atoms for atoms, place in zip(frames, places, strict=True) if place is None]
        stored = [place for place in places if place is not None]
        passed = self._jobs[self._reached : min(stored, default=len(self._jobs))]
        affordable, plan = new[: max(self._most - len(self._jobs), 0)], None
        if affordable:
            keys = structure_keys(affordable).tolist()
            plan = SearchPlan(task=self.task, search=self.name, keys=keys)
            plan = folder.begin(plan, [(atoms.copy(), TRAINING) for atoms in affordable])
            stored += range(len(self._jobs), len(self._jobs) + len(affordable))
            self._jobs += folder.jobs(plan)
        self.waiting = self._labelling([self._jobs[place] for place in stored], not self.known)
        if plan:
            self.run.close(Record(plan=plan, labelled=[]))
        self._reached = max([self._reached + len(passed), *(place + 1 for place in stored)])
        # Labels of an earlier call that went another way are of use all the same.
        self.known += filter(None, (self._example(job, frames[0]) for job in passed))
        fresh = iter(stored[len(frames) - len(new) :])
        places = [next(fresh, None) if place is None else place for place in places]
        asked = [
            (self._jobs[at], own) for at, own in zip(places, frames, strict=True) if at is not None
        ]
        found = [self._example(*own) for own in asked]
        self.known += filter(None, found)
        if self.waiting:
            raise Ended(waiting_note(self.waiting))
        if len(found) < len(frames):
            raise Ended("the label budget is spent")
        self._failures = 0 if any(found) else self._failures + len(found)
        if self._failures >= MOST_FAILURES:
            cause = folder.failures.get(asked[-1][0].number, "its label was dropped")
            raise Ended(f"the last {self._failures} jobs failed, the latest because {cause}")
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

    def _stored(self, atoms: Atoms) -> int | None:
        for place in range(self._reached, len(self._jobs)):
            own = self._jobs[place].atoms
            if kind_of(own) == kind_of(atoms) and gap(own, atoms) < SAME:
                return place
        return None

    def _example(self, job: Job, asked: Atoms) -> Example | None:
        if not (labelled := self.run.folder.labels.get(job.number)):
            return None
        if "forces" not in labelled.atoms.calc.results:
            raise InputError(f"{self.task} needs forces, and job {job.number} gave none")
        atoms = with_results(job.atoms, labelled.atoms.calc.results)
        if kind_of(atoms) == kind_of(asked):  # a file holds only ASE's own constraints
            atoms.constraints = copy.deepcopy(asked.constraints)
        return as_example(atoms)


class SearchFromStarts(Search):
    """A search on one system, which ends at a force of ``fmax`` in eV/Å."""

    def __init__(self, run: Run, starts: Sequence[Atoms], fmax: float, options: object = None):
        super().__init__(run)
        if not 0 < fmax < np.inf:
            raise InputError(f"fmax must be above zero, not {fmax}")
        for index, atoms in enumerate(starts):
            with naming(f"image {index}" if starts[1:] else "the start"):
                self.check_can_be_labelled(atoms)
        self.starts, self.fmax, first = starts, fmax, starts[0]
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


def kind_of(atoms: Atoms) -> tuple[Any, ...]:
    """Return what structures share that differ only in their geometry."""
    moments, charges = atoms.get_initial_magnetic_moments(), atoms.get_initial_charges()
    arrays = atoms.numbers.astype(int), atoms.pbc, moments.round(6), charges.round(6)
    return *(own.tobytes() for own in arrays), *sorted(charge_and_spin(atoms).items())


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
