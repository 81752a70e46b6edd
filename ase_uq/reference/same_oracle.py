"""Keeping a folder to one oracle: one that looks new must give a stored label again."""

from __future__ import annotations

import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import units

from ase_uq.data.labels import with_results
from ase_uq.errors import OtherOracleError, RunFolderError
from ase_uq.learning.storage.folder import Job, JobResult, RunFolder, stored_result
from ase_uq.reference.jobs import run_job
from ase_uq.reference.labeller import Labeller
from ase_uq.reference.signature import Signature
from ase_uq.storage.files import PathLike, free_name

ENERGY, ENERGY_PER_ATOM, FORCE, STRESS = 1e-3, 1e-4, 0.01, 0.1
"""How far one converged calculation may differ between machines, in eV, eV/Å and GPa."""


@contextmanager
def same_oracle(folder: RunFolder, labeller: Labeller) -> Iterator[None]:
    """Refuse an oracle that would not have given the labels of this open folder."""
    if labeller.oracle is None:
        yield
        return
    signature = Signature(labeller.oracle)
    if not signature.is_among(folder.signatures):
        jobs = _telling_jobs(folder)
        _compare(folder, labeller, jobs)
        # With no label to go by, nothing says that the earlier oracles were the same.
        folder.store_signatures([*(folder.signatures if jobs else []), signature.todict()])
    try:
        yield
    finally:
        # An oracle that counts its calls, or keeps a cache, looks new after its own work.
        if not (signature := Signature(labeller.oracle)).is_among(known := folder.signatures):
            folder.store_signatures([*known, signature.todict()])


def folder_for(
    task: str, settings: Mapping[str, Any], labeller: Labeller, name: str, given: PathLike | None
) -> RunFolder:
    """Return the ``given`` folder, or else an earlier one of this ``name`` with these settings and
    this oracle, or else a new one."""
    if given is not None:
        if (folder := RunFolder(given)).started and task not in folder.settings:
            other = "a learning run" if "learner" in folder.settings else "other work"
            raise RunFolderError(f"{folder.path} holds {other}; give the {task} a new folder")
        return folder
    # By pattern, so that a folder that was deleted does not hide the later ones.
    folders = map(RunFolder, sorted(Path().glob(f"{name}*")))
    earlier = [own for own in folders if own.started and own.settings.get(task) == settings]
    if labeller.oracle is not None:
        signature = Signature(labeller.oracle)
        earlier.sort(key=lambda own: not signature.is_among(own.signatures))  # that costs no job
    for folder in earlier:
        with suppress(OtherOracleError), folder.open(), same_oracle(folder, labeller):
            return folder
    return RunFolder(free_name(name))


def _compare(folder: RunFolder, labeller: Labeller, jobs: list[Job]) -> None:
    for job in jobs:
        result = _repeated(folder, labeller, job)
        if result.labels is None:
            raise RunFolderError(
                f"the oracle had to repeat job {job.number}, to show that it is the one of "
                f"{folder.path}, and failed with: {result.cause}. Mend that, or use a new folder"
            )
        if gap := _difference(job.atoms.calc.results, result.labels, len(job.atoms)):
            raise OtherOracleError(
                f"{folder.path} holds the labels of another oracle: on job {job.number}, this one "
                f"differs by {gap}. Use a new folder, or the oracle that the run began with"
            )


def _telling_jobs(folder: RunFolder) -> list[Job]:
    """Return the cheapest labelled jobs that have all elements. Large forces tell the most."""
    jobs = folder.labels
    for job in folder.jobs(plan) if (plan := folder.open_plan()) else ():
        # A worker may have finished it after the driver was killed.
        result = stored_result(folder.job_path(job))
        if result and result.labels:
            jobs.setdefault(job.number, replace(job, atoms=with_results(job.atoms, result.labels)))

    def rank(job: Job) -> tuple[int, float]:
        return len(job.atoms), -_largest(job.atoms.calc.results.get("forces", 0.0))

    chosen, elements = [], set[int]()
    for job in sorted(jobs.values(), key=rank):
        if not elements.issuperset(job.atoms.numbers):
            elements.update(job.atoms.numbers)
            chosen.append(job)
    return chosen


def _repeated(folder: RunFolder, labeller: Labeller, job: Job) -> JobResult:
    assert labeller.oracle is not None
    place = folder.path / "repeats" / folder.job_path(job).name
    shutil.rmtree(place, ignore_errors=True)  # its result may be that of yet another oracle
    arguments = labeller.oracle, job.atoms.copy(), place, labeller.time_limit
    if labeller.executor is None:
        return run_job(*arguments)
    return labeller.executor.submit(run_job, *arguments).result()


def _difference(stored: Mapping[str, Any], new: Mapping[str, Any], atoms: int) -> str | None:
    """Say in what two labels of one structure differ, if they do."""
    limits = {
        "energy": (max(ENERGY, ENERGY_PER_ATOM * atoms), 1.0, "eV"),
        "forces": (FORCE, 1.0, "eV/Å"),
        "stress": (STRESS, units.GPa, "GPa"),
    }
    for name, (limit, unit, symbol) in limits.items():
        if name in stored and name in new:
            gap = _largest(np.subtract(stored[name], new[name])) / unit
            if gap > limit:
                return f"{gap:.3g} {symbol} in the {name}"
    return None


def _largest(values: Any) -> float:
    return float(np.abs(np.nan_to_num(values)).max())
