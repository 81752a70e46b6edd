"""`Inquiry`: the labels of a calculation that uses the reference's results as they are.

Phonons and a molecule's frequencies are such calculations. They train no model, and resume by
running again from their start, since the run folder gives each structure its stored label.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence

from ase import Atoms

from ase_uq.data.labels import with_results
from ase_uq.errors import AseUqError, AseUqWarning, InputError
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.questions import add_round, asking, default_folder
from ase_uq.learning.storage.records import Plan
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.same_oracle import same_oracle
from ase_uq.reference.store import held_back_note
from ase_uq.runtime.sizes import check_sizes
from ase_uq.storage.files import PathLike


class Inquiry:
    """Gets every label that a calculation asks for, or raises an error that says why it cannot.

    ``task`` names the calculation in the folder. Without a ``directory``, the folder is the one
    called ``ase-uq-TASK`` that has this oracle. ``max_labels`` is the budget of jobs.
    """

    def __init__(
        self, task: str, labelling: Labelling, directory: PathLike | None, max_labels: int
    ) -> None:
        check_sizes(max_labels=max_labels)
        self._task = task
        self.max_labels = max_labels
        if directory is None:
            self.folder = default_folder(f"ase-uq-{task}", labelling, lambda folder: True)
        else:
            self.folder = RunFolder(directory, labelling)
        self._jobs: dict[int, Job] = {}
        """The jobs that this calculation has used, by their numbers."""

    @property
    def labels(self) -> int:
        """How many jobs it has used, apart from those that a search or another task had bought."""
        rounds = {plan.round for plan in self.folder.plans if plan.task == self._task}
        return sum(job.round in rounds for job in self._jobs.values())

    def label(self, frames: Sequence[Atoms], needs: Sequence[str] = ("forces",)) -> list[Atoms]:
        """Return copies of the structures with the reference's results attached."""
        folder = self.folder
        store = folder.store
        self._check_sizes(frames)
        with asking(folder):
            folder.remember(self._task, {})
            jobs: list[Job] = []
            for atoms in frames:  # one by one, so that each takes the k-mesh of those before
                earlier = [*self._jobs.values(), *jobs]
                jobs += store.with_meshes([Job(atoms.copy(), needs=needs)], earlier)
            new = [job for job, known in zip(jobs, store.find(jobs), strict=True) if known is None]
            if self.labels + len(new) > self.max_labels:
                raise InputError(
                    f"this needs at least {self.labels + len(new)} labels, and max_labels "
                    f"(--max-labels) is {self.max_labels}. Those in {folder.path} are kept"
                )
            with (
                same_oracle(store),
                warnings.catch_warnings(action="ignore", category=AseUqWarning),
            ):
                if new:
                    add_round(folder, Plan(task=self._task), new)
                # No model judges these labels, since it may be wrong in just this quantity.
                delivery = store.request(jobs, Judge(None), essential=True, retry=True)
        if delivery.held_back:
            raise AseUqError(held_back_note(delivery.held_back, folder.path))
        if delivery.failed:
            number = min(delivery.failed)
            raise AseUqError(
                f"{len(delivery.failed)} of {len(jobs)} jobs failed, and each is needed (job "
                f"{number}: {delivery.failed[number]}). Run this again to retry them"
            )
        self._jobs |= {job.number: job for job in delivery.jobs}
        results = [delivery.labels[job.number].results for job in delivery.jobs]
        lacking = {name for result in results for name in needs if name not in result}
        if lacking:
            raise InputError(f"this needs the {min(lacking)}, and the oracle gives none")
        return [with_results(atoms, result) for atoms, result in zip(frames, results, strict=True)]

    def _check_sizes(self, frames: Sequence[Atoms]) -> None:
        max_atoms = self.folder.store.labelling.max_atoms
        largest = max(map(len, frames))
        if max_atoms is not None and largest > max_atoms:
            raise InputError(f"this needs labels of {largest} atoms, and max_atoms is {max_atoms}")
