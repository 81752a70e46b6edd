"""The folder of a question that needs labels but trains no model there, as an audit does."""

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

CALLS = {"pool": "learn_from_pool", "md": "learn_from_md", "manual": "add_labels"}
"""The tasks that retrain, and the call that finishes an open round of each."""
UNTRAINED_TASKS = ("audit", "screen", "relax", "neb", "property")
"""These ask for their labels again when they resume, so an open round of theirs needs no work."""


def default_folder(
    name: str, labelling: Labelling, is_related: Callable[[RunFolder], bool]
) -> RunFolder:
    """Return an earlier folder of this name that is related and has this oracle, or a new one."""
    # By pattern, so that a folder that was deleted does not hide the later ones.
    folders = [RunFolder(path, labelling) for path in sorted(Path().glob(f"{name}*"))]
    folders = [folder for folder in folders if folder.started]
    if labelling.oracle is not None:
        folders.sort(key=lambda folder: not is_known(folder.store))  # a known one costs no job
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
    """Hold the folder for a question. The caller then stores its settings."""
    with folder.open():
        plan = folder.open_plan()
        if plan and plan.task not in UNTRAINED_TASKS:
            raise unfinished(plan.round, plan.task)
        if plan:
            folder.finish(Record(plan=plan))
        yield


def add_round(folder: RunFolder, plan: AnyPlan, jobs: Sequence[Job]) -> AnyPlan:
    """Commit a whole round that only chooses jobs."""
    plan = folder.begin(plan, jobs)
    folder.finish(Record(plan=plan))
    return plan


def unfinished(round: int, task: str) -> RunFolderError:
    """Return the error for work that must wait until a round of learning is finished."""
    call = CALLS.get(task, "any method of its ActiveLearner")
    return RunFolderError(f"round {round} is not finished; call {call} first")
