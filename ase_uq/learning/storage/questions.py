"""Run folders for tasks that need labels but train no model there, such as an audit.

Such a task is called a question. The functions here find a folder whose labels a question can
reuse, lock it, and record the jobs that the question asks for.

A job is one calculation with the oracle, which is the reference calculator, and a label is its
result.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from ase_uq.errors import OtherOracleError, RunFolderError
from ase_uq.learning.storage.folder import AnyPlan, RunFolder
from ase_uq.learning.storage.records import Record
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.same_oracle import is_known, same_oracle
from ase_uq.storage.files import free_name

FINISHING_METHODS = {
    "pool": "learn_from_pool",
    "md": "learn_from_md",
    "manual": "add_labels",
    "build": "build_potential (ase-uq build)",
    "free-energy": "free_energy_profile (ase-uq free-energy)",
    "melting-point": "melting_point (ase-uq melting-point)",
}
"""For each task that retrains, the call that finishes an open round of it."""
UNTRAINED_TASKS = ("audit", "screen", "relax", "neb", "property", "phonons", "thermo")
"""The tasks that train no model. They ask for their labels again when they resume, so a round that
they left unfinished can simply be closed."""


def default_folder(
    name: str, labelling: Labelling, is_related: Callable[[RunFolder], bool]
) -> RunFolder:
    """Return the folder for a question, where the user has named none.

    It is the first existing folder whose name starts with ``name``, which ``is_related`` accepts,
    and whose labels are from this oracle. If there is none, it is a new folder.
    """
    # By pattern, so that a folder that was deleted does not hide the later ones.
    folders = [RunFolder(path, labelling) for path in sorted(Path().glob(f"{name}*"))]
    folders = [folder for folder in folders if folder.started]
    if labelling.oracle is not None:
        # Folders that know this oracle come first, since the others must repeat a job to test it.
        folders.sort(key=lambda folder: not is_known(folder.store))
    for folder in folders:
        with suppress(OtherOracleError), folder.open():
            if is_related(folder):
                with same_oracle(folder.store):
                    return folder
    return RunFolder(free_name(name), labelling)


def holds_any(folder: RunFolder, jobs: Sequence[Job]) -> bool:
    """Tell whether the folder has asked for one of these jobs, or for none at all so far."""
    return not folder.store.jobs or any(folder.store.find(jobs))


@contextmanager
def asking(folder: RunFolder) -> Iterator[None]:
    """Lock the folder for a question, and refuse it if a round of learning is unfinished.

    The caller then stores the question's settings.
    """
    with folder.open():
        plan = folder.open_plan()
        if plan and plan.task not in UNTRAINED_TASKS:
            raise unfinished_round_error(plan.round, plan.task)
        if plan:
            folder.finish(Record(plan=plan))
        yield


def add_round(folder: RunFolder, plan: AnyPlan, jobs: Sequence[Job]) -> AnyPlan:
    """Record a finished round that only chooses jobs, and return its plan with their numbers."""
    plan = folder.begin(plan, jobs)
    folder.finish(Record(plan=plan))
    return plan


def unfinished_round_error(round: int, task: str) -> RunFolderError:
    """Return the error for work that must wait until a round of learning is finished."""
    call = FINISHING_METHODS.get(task, "any method of its ActiveLearner")
    return RunFolderError(f"round {round} is not finished; call {call} first")
