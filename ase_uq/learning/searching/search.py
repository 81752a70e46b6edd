"""The base of all searches: asking the reference for labels, within a budget and resumably.

A search is an ordinary program that calls `Search.label` for a few structures at a time. Each such
call is one round in the run folder. To resume, the search runs again from its start, and gets the
stored label wherever it asks for the same structure. A label is the reference's energy, forces and
perhaps stress for one structure.

A job is one calculation with the reference. A label that looks wrong is "held back" until the user
accepts it, or drops it for good. Between labels, a search moves on a surrogate, which is a Gaussian
process that fits how they differ from a prior model.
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
from ase_uq.errors import GeometryError, InputError, PulayWarning, TooManyAtomsError
from ase_uq.learning.run import Run, digest
from ase_uq.learning.searching.flaws import pulay_note, show_pulay
from ase_uq.learning.storage.folder import TRAINING
from ase_uq.learning.storage.records import Record, SearchPlan
from ase_uq.potentials.base import Potential
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.reference.store import held_back_note, waiting_note
from ase_uq.structures.geometry import charge_and_spin, fixed_atoms
from ase_uq.structures.identity import kind_of, structure_keys

MAX_FREE_ATOMS = 1000
"""A search refuses a structure with more atoms than this that are not fixed."""
MAX_FAILURES_IN_A_ROW = 4
"""A search ends when this many reference jobs have failed with no success between them."""
RESUME_TOLERANCE = 1e-3
"""Å. A stored label is reused for a structure this close, since a search that resumes on another
machine may ask for slightly different positions."""
NEGLIGIBLE_MOVE = 1e-4
"""Å. A step that moves no atom further than this has not led to a new structure."""


class SearchEnded(Exception):
    """The search stops without having converged. The message is the reason for the user."""


class Search(ABC):
    """One search in a run folder. A folder may hold many, which their ``name`` tells apart."""

    task: ClassVar[str]
    """The kind of search, as its rounds record it."""
    name: str
    """A digest of the search's input, by which a later call finds its rounds."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.folder = run.folder
        self.reason = ""
        """Why the search ended."""
        self.converged = False
        self.known_labels: list[Example] = []
        """The labels that this call has received so far, with the latest last."""
        self.waiting: list[Atoms] = []
        """Structures that were written out for the user to compute, and have no result yet."""
        self.pulay = 0.0
        """The reference's Pulay stress in eV/Å³, as far as the labels have shown one."""
        self._store = run.folder.store
        self._judge = Judge(run.model)  # a search takes a model of any level of theory
        self._plans: list[SearchPlan] = []
        self._jobs: list[Job] = []
        """All jobs that the search has asked for, in order, including those of earlier calls."""
        self._jobs_reached = 0
        """How many of those jobs this call has used or skipped."""
        self._jobs_relied_on: set[int] = set()
        """The numbers of the jobs that the result depends on."""
        self._failures_in_a_row = 0

    @abstractmethod
    def search(self) -> None:
        """Run until the search has converged, or raise `SearchEnded`."""

    @abstractmethod
    def outcome(self) -> Any:
        """Return the result, or the best state so far."""

    def needs(self, atoms: Atoms) -> list[str]:
        """Return the results, besides the energy, that the reference must give for a structure."""
        return ["forces"]

    @property
    def reference_calls(self) -> int:
        """The reference calls of this search. Labels that the folder already held do not count."""
        bought = {job.number for job in self._jobs} - self._borrowed_jobs
        return len(bought - {atoms.info["job"] for atoms in self.waiting})

    def result(self, max_labels: int) -> Any:
        """Search with up to ``max_labels`` jobs in all. The caller holds the folder's lock."""
        self._max_labels = max_labels
        try:
            self.load_earlier_jobs()
            self.search()
            self.reason = "converged"
            self.converged = True
        except SearchEnded as ended:
            self.reason = str(ended)
        return self.outcome()

    @property
    def shown_pulay(self) -> float:
        """The surrogate's Pulay stress in eV/Å³, or zero if it may be only a misfit.

        It counts if the energies and stresses of two near labels contradict each other by at least
        half of it.
        """
        if not self.pulay:
            return 0.0
        latest_first = reversed(self._store.usable.values())
        labels = [as_example(job.atoms) for job in latest_first if "stress" in job.results]
        return self.pulay if show_pulay(labels, self.pulay) else 0.0

    def with_pulay_note(self, reason: str) -> str:
        """Add a note to the reason, and warn, if the reference has a notable Pulay stress."""
        note = pulay_note(self.shown_pulay)
        if not note:
            return reason
        warnings.warn(note, PulayWarning, stacklevel=2)
        return f"{reason}. Note that {note}"

    def load_earlier_jobs(self) -> None:
        """Read the rounds and jobs that earlier calls have stored under this search's `name`."""
        plans = (plan for plan in self.folder.plans if isinstance(plan, SearchPlan))
        self._plans = [plan for plan in plans if plan.search == self.name]
        self._jobs = [job for plan in self._plans for job in self.folder.jobs(plan)]

    def label(self, frames: Sequence[Atoms]) -> list[Example | None]:
        """Return the label of each structure, or None where its job failed.

        This raises `SearchEnded` if the budget is spent, or a label is still to come or in doubt.
        """
        try:
            for atoms in frames:
                check_structure(atoms)
        except GeometryError as error:
            raise SearchEnded(f"it has led to a structure in which {error}") from None

        indices = [self._earlier_job_index(atoms) for atoms in frames]
        first_reused = min((i for i in indices if i is not None), default=len(self._jobs))
        skipped = self._jobs[self._jobs_reached : first_reused]
        plan = self._begin_round(frames, indices)
        asked = [
            (self._jobs[index], atoms)
            for index, atoms in zip(indices, frames, strict=True)
            if index is not None
        ]
        jobs = [replace(job, needs=self.needs(atoms)) for job, atoms in asked]
        # With ``essential``, even one failed job is an error if the folder has no label at all.
        delivery = self._store.request(jobs, self._judge, essential=not self.known_labels)
        self.waiting = delivery.waiting
        if plan:
            self.run.close(Record(plan=plan, labelled=[]))

        reached = [index + 1 for index in indices if index is not None]
        self._jobs_reached = max([self._jobs_reached + len(skipped), *reached])
        # The labels of an earlier call that took another route are still useful to the surrogate.
        self.known_labels += filter(None, (self._label_of(job, frames[0]) for job in skipped))
        labels = [self._label_of(job, atoms) for job, atoms in asked]
        self.known_labels += filter(None, labels)
        self._jobs_relied_on.update(job.number for job in jobs)
        self._check_it_can_go_on(len(frames), jobs, any(labels))
        return labels

    def prior_for(self, atoms: Atoms) -> Potential | None:
        """Return the learner's potential, if it can serve as a surrogate's prior for these atoms.

        It must be trained, know the elements, and have forces that are its energy's gradient.
        """
        potential = self.run.model.potential
        knows_elements = potential.elements is None or potential.elements >= set(atoms.numbers)
        if potential.trained and knows_elements and potential.conservative:
            return potential
        return None

    def check_can_be_labelled(self, atoms: Atoms) -> None:
        """Refuse a structure that is invalid, or too large for a search or for the reference."""
        check_structure(atoms)
        self._store.labelling.check_covers(atoms)
        free_atoms = np.sum(~fixed_atoms(atoms))
        if free_atoms > MAX_FREE_ATOMS:
            raise InputError(
                f"{self.task} takes up to {MAX_FREE_ATOMS} free atoms, and there are {free_atoms}"
            )
        if self.run.max_atoms and len(atoms) > self.run.max_atoms:
            raise TooManyAtomsError(
                f"{self.task} needs labels of the whole structure, and its {len(atoms)} atoms "
                f"are over max_atoms ({self.run.max_atoms}); raise that, with --max-atoms"
            )

    @property
    def _borrowed_jobs(self) -> set[int]:
        """The numbers of this search's jobs that another task in the folder asked for first."""
        rounds = {plan.round for plan in self._plans}
        return {job.number for job in self._jobs if job.round not in rounds}

    def _earlier_job_index(self, atoms: Atoms) -> int | None:
        """Return the index of an earlier call's job for this structure, among those not reached."""
        dropped = self._store.dropped
        for index in range(self._jobs_reached, len(self._jobs)):
            job = self._jobs[index]
            is_same = (
                kind_of(job.atoms) == kind_of(atoms)
                and max_displacement(job.atoms, atoms) < RESUME_TOLERANCE
            )
            if is_same and job.number not in dropped:
                return index
        return None

    def _begin_round(self, frames: Sequence[Atoms], indices: list[int | None]) -> SearchPlan | None:
        """Add a job for each frame that has none, as far as the budget allows.

        ``indices`` holds each frame's index in the list of jobs, and is filled in for the new ones.
        Return the plan of the new round, or None if no job was added.
        """
        # Asking for a structure again costs no call, but counts, so that no search loops for ever.
        budget_left = self._max_labels - len(self._jobs) + len(self._borrowed_jobs)
        asked_before = {job.number for job in self._jobs}
        without_job = [frame for frame, index in enumerate(indices) if index is None]
        jobs: list[Job] = []
        for frame in without_job:
            job = Job(frames[frame].copy(), needs=self.needs(frames[frame]), role=TRAINING)
            (job,) = self._store.with_meshes([job], search=[*self._jobs, *jobs])
            (stored,) = self._store.find([job], after_failure=True)
            if stored is None or stored.number in asked_before:
                budget_left -= 1
                if budget_left < 0:
                    continue
            indices[frame] = len(self._jobs) + len(jobs)
            jobs.append(job)
        if not jobs:
            return None
        keys = structure_keys(job.atoms for job in jobs).tolist()
        plan = SearchPlan(task=self.task, search=self.name, keys=keys)
        plan = self.folder.begin(plan, jobs, after_failure=True)
        self._plans.append(plan)
        self._jobs += self.folder.jobs(plan)
        return plan

    def _check_it_can_go_on(self, wanted: int, jobs: Sequence[Job], got_any: bool) -> None:
        """End the search, if need be, after a round in which ``wanted`` frames got ``jobs``."""
        # New labels may also have cast doubt on one that the search has been using.
        held_back = self._store.held_back
        doubted = {number: held_back[number] for number in self._jobs_relied_on & held_back.keys()}
        if doubted:
            raise SearchEnded(held_back_note(doubted, self._store.path))
        if self.waiting:
            raise SearchEnded(waiting_note(self.waiting))
        if len(jobs) < wanted:
            raise SearchEnded("the label budget is spent")
        if got_any:
            self._failures_in_a_row = 0
        else:
            self._failures_in_a_row += len(jobs)
        if self._failures_in_a_row >= MAX_FAILURES_IN_A_ROW:
            cause = self._store.failures[jobs[-1].number]
            raise SearchEnded(
                f"the last {self._failures_in_a_row} jobs failed, the latest because {cause}"
            )

    def _label_of(self, job: Job, asked: Atoms) -> Example | None:
        """Return a job's label, if it is usable, with the constraints of the ``asked`` atoms."""
        labelled = self._store.usable.get(job.number)
        if not labelled or job.number in {atoms.info["job"] for atoms in self.waiting}:
            return None
        if "forces" not in labelled.results:
            raise InputError(f"{self.task} needs forces, and job {job.number} gave none")
        self._jobs_relied_on.add(job.number)
        atoms = job.atoms
        if kind_of(atoms) == kind_of(asked):
            # The job may have the constraints and masses of another task, and a file holds only
            # the kinds of constraint that ASE defines.
            atoms = asked.copy()
            atoms.positions = job.atoms.positions
            atoms.cell = job.atoms.cell
        return as_example(with_results(atoms, labelled.results))


class SearchFromStarts(Search):
    """A search that begins at given structures of one system, as a relaxation or a band does.

    It converges at a largest force of ``fmax`` in eV/Å. ``options`` is anything else that tells it
    from other searches with the same starts; its ``repr`` goes into the name.
    """

    def __init__(self, run: Run, starts: Sequence[Atoms], fmax: float, options: object = None):
        super().__init__(run)
        if not 0 < fmax < np.inf:
            raise InputError(f"fmax must be above zero, not {fmax}")
        for index, atoms in enumerate(starts):
            with naming(f"image {index}" if len(starts) > 1 else "the start"):
                self.check_can_be_labelled(atoms)
        self.starts = starts
        self.fmax = fmax
        self.name = _search_name(starts, options)
        for atoms in starts:
            try:
                atoms.set_positions(atoms.get_positions())  # a constraint may ask for other values
            except (ValueError, RuntimeError) as error:
                raise InputError(f"the constraints cannot be met: {error}") from error

    @property
    def prior(self) -> Potential | None:
        """The learner's potential, if the surrogate of this system can build on it."""
        return self.prior_for(self.starts[0])

    def labels_nearest_first(self, atoms: Atoms) -> list[Example]:
        """Return the known labels in the order of their distance from a structure."""
        return sorted(self.known_labels, key=lambda label: max_displacement(label.atoms, atoms))


def _search_name(starts: Sequence[Atoms], options: object) -> str:
    """Return a digest of the starts, their constraints and electronic state, and the options."""
    first = starts[0]
    constraints = [
        (type(constraint).__name__, _constraint_settings(constraint))
        for constraint in first.constraints
    ]
    moments = first.get_initial_magnetic_moments().tolist()
    charges = first.get_initial_charges().tolist()
    rest = constraints, charge_and_spin(first), (moments, charges), first.numbers.tolist(), options
    return digest(starts, text=repr(rest))


def _constraint_settings(constraint: Any) -> str:
    """Describe a constraint. Its ``repr`` may leave settings out, or hold a memory address."""
    try:
        return jsonio.encode(constraint.todict())
    except (AttributeError, NotImplementedError):
        return repr(vars(constraint))


def max_displacement(one: Atoms, other: Atoms) -> float:
    """Return the most, in Å, that an atom or a periodic cell vector differs between two frames."""
    cell_change = (one.cell.array - other.cell.array) * one.pbc[:, None]
    return max(max_norm(one.positions - other.positions), max_norm(cell_change))


def total_energy(label: Example) -> float:
    """Return a label's energy in eV, plus that of any springs among its constraints."""
    spring_energies = (
        constraint.adjust_potential_energy(label.atoms)
        for constraint in label.atoms.constraints
        if hasattr(constraint, "adjust_potential_energy")
    )
    return label.energy + sum(spring_energies)


def max_norm(vectors: np.ndarray) -> float:
    """Return the length of the longest of some vectors (..., 3)."""
    return float(np.linalg.norm(vectors, axis=-1).max())
