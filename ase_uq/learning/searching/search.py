"""What a relaxation and a band share: rounds of a few labels, kept in the run folder."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from ase import Atoms
from ase.io import jsonio

from ase_uq.data.labels import Example, as_example, check_structure, naming
from ase_uq.errors import AseUqError, InputError
from ase_uq.learning.run import Run, digest
from ase_uq.learning.storage.folder import TRAINING
from ase_uq.learning.storage.records import Plan, Record, SearchPlan
from ase_uq.potentials.base import Potential
from ase_uq.structures.geometry import charge_and_spin, fixed_atoms
from ase_uq.structures.identity import structure_keys

MOST_FREE_ATOMS = 1000
MOST_FAILURES = 4
"""In a row."""
Proposal = tuple[list[Atoms], list[Atoms]]
"""The structures to label, of which there are none at the end, and a state to go on from."""


class Search(ABC):
    """One search. A folder may hold many, which are told apart by their starts and ``options``."""

    task: ClassVar[str]

    def __init__(self, run: Run, starts: Sequence[Atoms], fmax: float, options: object = None):
        if not 0 < fmax < np.inf:
            raise InputError(f"fmax must be above zero, not {fmax}")
        for index, atoms in enumerate(starts):
            with naming(f"image {index}" if starts[1:] else "the start"):
                check_structure(atoms)
        if (free := np.sum(~fixed_atoms(starts[0]))) > MOST_FREE_ATOMS:
            raise InputError(
                f"{self.task} takes up to {MOST_FREE_ATOMS} free atoms, and there are {free}"
            )
        if run.max_atoms and len(starts[0]) > run.max_atoms:
            raise InputError(
                f"{self.task} needs labels of the whole structure, and its {len(starts[0])} atoms "
                f"are over max_atoms ({run.max_atoms})"
            )
        self.run, self.starts, self.fmax = run, starts, fmax
        first = starts[0]
        held = [(type(own).__name__, _settings(own)) for own in first.constraints]
        state = first.get_initial_magnetic_moments().tolist(), first.get_initial_charges().tolist()
        rest = held, charge_and_spin(first), state, first.numbers.tolist(), options
        self.name = digest(starts, text=repr(rest))
        self.reason = "the label budget is spent"

    @abstractmethod
    def propose(self) -> Proposal:
        """Say what to label next. At the end, set ``reason``."""

    @property
    def plans(self) -> list[SearchPlan]:
        """Those of this search's finished rounds."""
        searches = (plan for plan in self.run.folder.plans if isinstance(plan, SearchPlan))
        return [plan for plan in searches if plan.search == self.name]

    @property
    def prior(self) -> Potential | None:
        """The learner's model, if it knows these elements."""
        potential = self.run.model.potential
        known = potential.elements is None or potential.elements >= set(self.starts[0].numbers)
        return potential if potential.trained and known and potential.conservative else None

    def results(self) -> list[Example | None]:
        """Return the label of each job so far, or None where it failed."""
        folder, found = self.run.folder, list[Example | None]()
        labels = folder.labels
        for job in (job for plan in self.plans for job in folder.jobs(plan)):
            if labelled := labels.get(job.number):
                job.atoms.calc = labelled.atoms.calc  # the database does not keep every constraint
            found.append(as_example(job.atoms) if labelled else None)
            if labelled and "forces" not in labelled.atoms.calc.results:
                raise InputError(f"{self.task} needs forces, and job {job.number} gave none")
        return found

    def begin_round(self, room: int) -> SearchPlan | None:
        """Commit a plan of up to ``room`` jobs, or return None if the search is over."""
        chosen, state = self.propose()
        if not chosen or room < 1:
            return None
        keys = structure_keys(chosen[:room]).tolist()
        plan = SearchPlan(task=self.task, search=self.name, keys=keys)
        return self.run.folder.begin(plan, [(atoms, TRAINING) for atoms in chosen[:room]], state)

    def finish_round(self, plan: Plan) -> None:
        """Close the round. The model is left as it is, and later rounds train on the labels."""
        self.run.close(Record(plan=plan, labelled=[]))
        if len(latest := self.results()[-MOST_FAILURES:]) == MOST_FAILURES and not any(latest):
            cause = self.run.folder.failures[plan.first_job]
            raise AseUqError(f"the last {MOST_FAILURES} jobs failed, the latest because {cause}")

    def is_new(self, atoms: Atoms) -> bool:
        """Tell whether this structure has not had its turn."""
        return all(structure_keys([atoms])[0] not in plan.keys for plan in self.plans)


def _settings(constraint: Any) -> str:
    """Describe a constraint. Its ``repr`` may leave settings out, or hold its place in memory."""
    try:
        return jsonio.encode(constraint.todict())
    except (AttributeError, NotImplementedError):
        return repr(constraint)


def largest(vectors: np.ndarray) -> float:
    """Return the length of the longest of some vectors (..., 3)."""
    return float(np.linalg.norm(vectors, axis=-1).max())
