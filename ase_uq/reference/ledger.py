"""`Ledger`: the files in which a run folder keeps the outcome of its reference calculations.

A job is one such calculation, and its result is a label. The files are:

- ``requests/``: all jobs that were asked for.
- ``jobs/``: a working folder for each job, in which it leaves its result.
- ``labels.db``: the labels, as an ASE database.
- ``failures.json``: the cause of each failed job.
- ``held-back.json``: why a label looks wrong and is not used, or null once the user accepts it.
- ``dropped.json``: the jobs whose labels the user has withdrawn.

`LabelStore` builds on this class, and decides which jobs to run.
"""

from __future__ import annotations

import shutil
import sqlite3
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ase.db

from ase_uq.data.labels import TEACHER, with_results
from ase_uq.errors import InputError
from ase_uq.reference.job_list import JobList
from ase_uq.reference.jobs import Job, JobResult, result_of, stored_result
from ase_uq.storage.files import free_name, read_json, replacing, write_json


class Ledger:
    """Reads and writes a run folder's jobs and labels. A writer must hold the folder's lock."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.job_list = JobList(path / "requests")
        self._labels: dict[int, Job] = {}
        self._rows: dict[int, int] = {}
        """The row of ``labels.db`` that holds each job's label."""

    @property
    def jobs(self) -> dict[int, Job]:
        """Every job that was asked for, by its number."""
        return self.job_list.all()

    @property
    def labels(self) -> dict[int, Job]:
        """The jobs that have a label, which their atoms carry. Some may be `held_back`."""
        dropped = self.dropped
        rows = sorted(self.all_labels.items())
        return {number: job for number, job in rows if number not in dropped}

    @property
    def all_labels(self) -> dict[int, Job]:
        """All jobs that have a label, by number, even if that was `dropped`."""
        if (self.path / "labels.db").exists():
            jobs = self.jobs
            last_row = max(self._rows.values(), default=0)
            for row in self._database().select(f"id>{last_row}", sort="id"):
                atoms = row.toatoms()
                atoms.info = dict(row.data)
                self._labels[row.job] = replace(jobs[row.job], atoms=atoms)
                self._rows[row.job] = row.id
        return self._labels

    @property
    def usable(self) -> dict[int, Job]:
        """The `labels` that are not held back, and so may be used."""
        held_back = self.held_back
        return {number: job for number, job in self.labels.items() if number not in held_back}

    @property
    def failures(self) -> dict[int, str]:
        """The cause of each failed job."""
        return self._read_by_job("failures.json")

    @property
    def held_back(self) -> dict[int, str]:
        """Why each doubtful label is not used, unless the user has accepted or dropped it."""
        dropped = self.dropped
        causes = self._read_by_job("held-back.json")
        return {
            number: cause for number, cause in causes.items() if cause and number not in dropped
        }

    @property
    def accepted(self) -> set[int]:
        """The jobs whose doubtful labels the user has vouched for."""
        return {
            number for number, cause in self._read_by_job("held-back.json").items() if not cause
        }

    @property
    def dropped(self) -> set[int]:
        """The jobs whose labels the user has withdrawn."""
        return set(read_json(self.path / "dropped.json"))

    def job_path(self, job: Job) -> Path:
        """Return the job's working folder."""
        return self.path / "jobs" / f"{job.number:06d}"

    def commit(self, results: Sequence[tuple[Job, JobResult]]) -> None:
        """Store the jobs' labels or failures. A new label replaces the job's earlier one."""
        labelled = [(job, result) for job, result in results if result.labels]
        replaced = [job.number for job, _ in labelled if job.number in self._rows]
        path = self.path / "labels.db"
        if labelled and path.exists():
            self._write_rows(path, labelled, replaced)
        elif labelled:
            # A new database is moved into place whole, as making it takes several commits.
            with replacing(path) as scratch:
                self._write_rows(scratch, labelled, replaced)
        failed = {job.number: result.cause for job, result in results if not result.labels}
        self._update_by_job("failures.json", failed, removed=[job.number for job, _ in labelled])
        self._update_by_job("held-back.json", {}, removed=replaced)

    def hold_back(self, causes: Mapping[int, str]) -> None:
        """Keep these jobs' labels from every model and answer."""
        self._update_by_job("held-back.json", causes)

    def accept(self, numbers: Collection[int]) -> None:
        """Release labels that were held back. No check questions them again."""
        unknown = set(numbers) - self._read_by_job("held-back.json").keys()
        if unknown:
            raise InputError(f"the label of job {min(unknown)} is not held back")
        self._update_by_job("held-back.json", dict.fromkeys(numbers))

    def drop(self, numbers: Iterable[int]) -> None:
        """Withdraw these jobs' labels for good."""
        write_json(self.path / "dropped.json", sorted({*self.dropped, *numbers}))

    def set_aside(self, jobs: Sequence[Job]) -> None:
        """Move the files of the jobs' last try out of the way, so that they can run again."""
        for job in jobs:
            if self.job_path(job).exists():
                shutil.rmtree(self.earlier_try(job), ignore_errors=True)
                self.job_path(job).rename(self.earlier_try(job))
        self._update_by_job("failures.json", {}, removed=[job.number for job in jobs])

    def earlier_try(self, job: Job) -> Path:
        """Return where `set_aside` puts a job's files."""
        return self.job_path(job).with_suffix(".failed")

    def restore(self) -> None:
        """Commit the results that a kill kept from the database, or that the database has lost."""
        path = self.path / "labels.db"
        jobs = self.jobs
        try:
            settled = set(self.all_labels)
        except (sqlite3.DatabaseError, OSError, KeyError, ValueError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise
            path.rename(free_name(f"{path}.damaged"))
            self._labels.clear()
            self._rows.clear()
            settled = set()
        settled |= self.dropped | self.failures.keys()
        results = []
        for job in (job for number, job in jobs.items() if number not in settled):
            result = stored_result(self.job_path(job))
            if result is None and job.results:
                result = result_of(job.atoms)
            if result is not None:
                results.append((job, result))
        self.commit(results)

    def _write_rows(
        self, path: Path, labelled: Sequence[tuple[Job, JobResult]], replaced: Sequence[int]
    ) -> None:
        """Add labels to the database at ``path``, and delete the old rows of ``replaced`` jobs."""
        with self._database(path) as database:
            for job, result in labelled:
                info = job.atoms.info | dict(result.info)
                if result.teacher:
                    # A machine-learned model stood in for the reference, and the label keeps its
                    # name.
                    info[TEACHER] = result.teacher
                keys = {"job": job.number, "round": job.round, "role": job.role}
                database.write(with_results(job.atoms, result.labels or {}), keys, data=info)
        if replaced:
            self._database(path).delete([self._rows[number] for number in replaced])

    def _database(self, path: Path | None = None) -> Any:
        # ASE's lock file would stay behind after a kill; the folder's own lock does its job.
        return ase.db.connect(path or self.path / "labels.db", use_lock_file=False)

    def _read_by_job(self, name: str) -> dict[int, Any]:
        """Read a JSON file that maps job numbers to values. A missing file counts as empty."""
        return {int(number): value for number, value in read_json(self.path / name).items()}

    def _update_by_job(
        self, name: str, added: Mapping[int, Any], removed: Iterable[int] = ()
    ) -> None:
        """Add and remove entries in such a file, and write it only if that changes it."""
        before = self._read_by_job(name)
        after = before | dict(added)
        for number in removed:
            after.pop(number, None)
        if after != before:
            write_json(self.path / name, after)
