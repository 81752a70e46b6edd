"""Learning from a pool for users who run the reference calculations themselves.

A round then has two halves: `propose` chooses structures and writes them out, and `add_labels`
takes the results and retrains. `ActiveLearner` has a method of the same name for each.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ase import Atoms

from ase_uq.data.reading import Source
from ase_uq.data.theory import check_one_level
from ase_uq.errors import InputError
from ase_uq.learning.pool.pool import Pool
from ase_uq.learning.run import Run, digest
from ase_uq.learning.storage.records import Plan, PoolPlan
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job


def propose(run: Run, pool: Pool, count: int, strategy: str) -> list[Atoms]:
    """Choose ``count`` structures, write out those that have no label, and return them.

    If the unfinished round was begun with the same arguments, its structures are given again.
    """
    folder = run.folder
    request = [digest(pool.frames), int(count), strategy]
    plan = folder.open_plan()
    is_repeated = isinstance(plan, PoolPlan) and plan.request == request
    if plan is not None and not is_repeated:
        run.close(run.learn(plan))  # results for its structures can still be added later
        plan = None
    plan = plan or pool.begin_round("manual", count, strategy, request=request)
    if plan is None:
        raise InputError("every structure of the pool has been labelled or proposed")
    labels = folder.store.labels
    jobs = [job for job in folder.jobs(plan) if job.number not in labels]
    if not jobs:  # other tasks in this folder have already labelled them all
        run.close(run.learn(plan))
        return propose(run, pool, count, strategy)
    return [folder.store.write_out(job) for job in jobs]


def add_labels(run: Run, source: Source, reading: Mapping[str, Any]) -> int:
    """Store results, retrain if they are of a pool's structures, and return how many were new."""
    folder = run.folder
    plan = folder.open_plan()
    plans = [past for past in (*folder.plans, plan) if past and past.task == "manual"]
    proposed = {number for past in plans for number in past.jobs}

    def check_level_of_theory(labelled: list[Job]) -> None:
        # A search takes a model of any level, and does not retrain it.
        if any(job.number in proposed for job in labelled):
            frames = [*run.training(), *(job.atoms for job in labelled)]
            check_one_level(frames, run.model.potential.level_of_theory)

    added = {job.number for job in folder.store.hand_in(source, reading, check_level_of_theory)}
    # Labels that look wrong are held back. Those of a pool are checked when they are learned.
    folder.store.examine(sorted(added - proposed), Judge(run.model))
    # After a kill, the same results are no longer new, but no model has learned them.
    learned = {number for record in folder.records for number in record.labelled}
    if (proposed & folder.store.usable.keys()) - learned:
        run.close(run.learn(plan or folder.begin(Plan(task="manual"), [])))
    return len(added)
