"""A round in two halves, for people who run their reference calculations themselves."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ase.io
from ase import Atoms
from ase.io.formats import ioformats

from ase_uq.data.example import ACCEPTED
from ase_uq.data.labels import naming
from ase_uq.data.reading import Source, read_dataset
from ase_uq.data.theory import MIX_ACCEPTED, THEORY_KEYS, check_one_level
from ase_uq.data.writing import frame_writer
from ase_uq.errors import AseUqWarning, GeometryError, InputError
from ase_uq.learning.pool.pool import Pool
from ase_uq.learning.run import Run, digest
from ase_uq.learning.storage.folder import Job, JobResult, RunFolder
from ase_uq.learning.storage.records import Plan, PoolPlan, SearchPlan
from ase_uq.reference.jobs import result_of
from ase_uq.reference.labeller import Labeller
from ase_uq.reference.matching import Matcher, in_proposed_order
from ase_uq.storage.files import replacing
from ase_uq.structures.identity import structure_keys

_OF_LABELS = (*THEORY_KEYS, MIX_ACCEPTED, ACCEPTED)


def propose(
    run: Run, pool: Pool, count: int, strategy: str, format: str, writing: Mapping[str, Any]
) -> list[Atoms]:
    """Begin a round, or repeat the open one, and write its structures."""
    check_format(format)
    folder, request = run.folder, [digest(pool.frames), int(count), strategy]
    plan = folder.open_plan()
    repeated = isinstance(plan, PoolPlan) and plan.request == request
    if plan is not None and not repeated:
        run.close(run.learn(plan))  # its structures stay open for later results
        plan = None
    plan = plan or pool.begin_round("manual", count, strategy, request=request)
    if plan is None:
        raise InputError("every structure of the pool has been labelled or proposed")
    return write_jobs(folder, folder.jobs(plan), format, writing)


def check_format(format: str) -> None:
    if format not in ioformats or not ioformats[format].can_write:
        raise InputError(f"ASE cannot write the format {format!r}; see: ase info --formats")


def write_jobs(
    folder: RunFolder, jobs: Sequence[Job], format: str, writing: Mapping[str, Any]
) -> list[Atoms]:
    """Write each job's structure, and return them with ``job`` and ``file`` in their ``info``."""
    for job in jobs:
        job.atoms.info["job"] = job.number
        path = folder.round_path(job.round) / "proposed" / f"job-{job.number:06d}.{format}"
        path.parent.mkdir(exist_ok=True)
        with naming(f"job {job.number}"):
            write_structure(path, job.atoms, format, writing)
        job.atoms.info["file"] = str(path)
    return [job.atoms for job in jobs]


def label_or_write(
    folder: RunFolder,
    labeller: Labeller,
    jobs: Sequence[Job],
    essential: bool,
    format: str,
    writing: Mapping[str, Any],
) -> list[Atoms]:
    """Run the jobs. Without an oracle, write out those that have no result, and return them."""
    if labeller.oracle is not None:
        labeller.label(folder, jobs, essential)
    done = folder.labels.keys() | folder.failures.keys() | folder.dropped
    return write_jobs(folder, [job for job in jobs if job.number not in done], format, writing)


def waiting_note(waiting: Sequence[Atoms]) -> str:
    place = Path(waiting[0].info["file"]).parent
    if len(waiting) == 1:
        return f"{waiting[0].info['file']} waits for a single point"
    return f"{len(waiting)} structures in {place} wait for a single point"


def write_structure(path: Path, atoms: Atoms, format: str, writing: Mapping[str, Any]) -> None:
    """Write the input of one reference calculation."""
    with replacing(path) as scratch:
        try:
            if format == "extxyz" and not writing:
                with frame_writer(scratch, append=True) as write:
                    write(atoms)
            else:
                ase.io.write(scratch, atoms, format=format, **writing)
        except (RuntimeError, ValueError, KeyError, TypeError) as error:
            raise InputError(
                f"cannot write it as {format}: {error}. Options for the writer, such as "
                "pseudopotentials, go in write_options (--write-options)"
            ) from error


def add_labels(run: Run, source: Source, reading: Mapping[str, Any]) -> tuple[int, int]:
    """Commit results and close the round; return how many were new, and how many still lack."""
    folder = run.folder
    plan = folder.open_plan()
    plans = [past for past in (*folder.plans, plan) if past and past.task == "manual"]
    searches = [past for past in folder.plans if isinstance(past, SearchPlan)]
    jobs = [job for past in (*plans, *searches) for job in folder.jobs(past)]
    if not jobs:
        raise InputError(f"nothing has been proposed in {folder.path}; call propose first")
    results = matched_results(folder, jobs, source, reading)
    frames = [job.atoms for job, result in results if result.labels]
    # A search takes a model of any level, and does not retrain it.
    proposed = {number for past in plans for number in past.job_numbers}
    retrains = any(job.number in proposed for job, result in results if result.labels)
    if retrains:
        check_one_level([*run.training(), *frames], run.model.potential.level_of_theory)
    else:
        check_one_level([job.atoms for job in folder.labels.values()] + frames, by_energy=False)
    if retrains and plan is None:
        plan = folder.begin(Plan(task="manual", keys=[]), [])
    for job, result in results:
        folder.commit(job, result)
    done = folder.labels
    labels_before = folder.records[-1].labels if folder.records else None
    if plan is not None and len(done) > (labels_before or 0):
        run.close(run.learn(plan))
    return len(frames), len({job.number for job in jobs} - done.keys() - folder.dropped)


def matched_results(
    folder: RunFolder, jobs: Sequence[Job], source: Source, reading: Mapping[str, Any]
) -> list[tuple[Job, JobResult]]:
    """Read results, and pair each new one with its job. One that is of no job is refused."""
    match, dropped = Matcher(jobs), folder.dropped
    done = set(folder.labels) | dropped
    rejected: list[tuple[InputError, Atoms | None]] = []
    frames = read_dataset(source, **reading, on_error=lambda *error: rejected.append(error))
    if not frames and not rejected:
        raise InputError("there are no results to add")

    results: list[tuple[Job, JobResult]] = []
    strangers, known = [], set(structure_keys(job.atoms for job in folder.labels.values()).tolist())
    for index, atoms in enumerate(frames):
        matches = match(atoms)
        if not matches:
            strangers.append(index)
        elif matches[0].number in dropped:
            message = f"left out the result of job {matches[0].number}, which was dropped"
            warnings.warn(message, AseUqWarning, stacklevel=3)
        elif (key := int(structure_keys([atoms])[0])) not in known and (
            job := next((job for job in matches if job.number not in done), None)
        ):
            known.add(key)
            done.add(job.number)
            own = in_proposed_order(atoms, job.atoms)
            own.info |= {k: v for k, v in atoms.info.items() if str(k).lower() in _OF_LABELS}
            results.append((replace(job, atoms=own), result_of(own)))
    if strangers:
        raise InputError(
            f"result {strangers[0]} ({frames[strangers[0]].get_chemical_formula()}) is none of the "
            f"proposed structures ({len(strangers)} such in all), so nothing was added. Results "
            "must be single points: was it relaxed, or is it from another run?"
        )
    for error, frame in rejected:
        warnings.warn(f"left out: {error}", AseUqWarning, stacklevel=3)
        if frame is not None and not isinstance(error, GeometryError):
            results += [
                (job, JobResult(cause=str(error)))
                for job in match(frame)[:1]
                if job.number not in done
            ]
    return results
