"""Running a round's jobs, and committing each result as it arrives."""

from __future__ import annotations

import os
import shutil
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor, as_completed
from dataclasses import dataclass
from pathlib import Path

from ase_uq.errors import AseUqError, AseUqWarning, InputError
from ase_uq.learning.storage.folder import Job, JobResult, RunFolder, stored_result
from ase_uq.reference.jobs import forget_start, result_of, run_job, was_cut_short
from ase_uq.reference.oracles import Oracle


@dataclass(frozen=True)
class Labeller:
    """Without an oracle, a structure's own label is used; without an executor, this process."""

    oracle: Oracle | None
    executor: Executor | None
    time_limit: float | None

    def __post_init__(self) -> None:
        if self.time_limit is not None and not (self.time_limit > 0 and hasattr(os, "fork")):
            raise InputError("time_limit must be above zero, and needs Linux or macOS")

    def label(self, folder: RunFolder, jobs: Sequence[Job], essential: bool = False) -> None:
        """Give every job a label or a recorded failure. ``essential`` runs need some label."""
        done = folder.labels.keys() | folder.failures.keys()
        waiting, news = [job for job in jobs if job.number not in done], not folder.labels
        # A job that kills a shared pool takes its neighbours along, so suspects run one by one.
        suspects = [job.number for job in waiting if was_cut_short(folder.job_path(job))]
        groups = [[job for job in waiting if job.number not in suspects]]
        groups += [[job] for job in waiting if job.number in suspects]
        try:
            for job, result in (found for own in groups for found in self._results(folder, own)):
                folder.commit(job, result)
                for note in result.notes if news else ():
                    warnings.warn(f"job {job.number}: {note}", AseUqWarning, stacklevel=2)
                news &= not result.notes
        except KeyboardInterrupt:
            for job in waiting:
                forget_start(folder.job_path(job))
            raise
        failures = folder.failures
        failed = [job.number for job in jobs if job.number in failures]
        if self._looks_broken(folder, jobs, failed, essential):
            # Forget the failures, so that a mended set-up is tried on the same structures.
            forget_failures(folder, jobs)
            raise AseUqError(
                f"all {len(jobs)} jobs of round {jobs[0].round} failed, the first with: "
                f"{failures[failed[0]]}. Mend that, and run this again to retry them"
            )
        if failed:
            warnings.warn(
                f"{len(failed)} of {len(jobs)} jobs failed and stay out of training (job "
                f"{failed[0]}: {failures[failed[0]]}); see {folder.path / 'failures.json'}",
                AseUqWarning,
                stacklevel=2,
            )

    def _looks_broken(
        self, folder: RunFolder, jobs: Sequence[Job], failed: list[int], essential: bool
    ) -> bool:
        """A whole batch failing points to the set-up. A second time, it may be the structures."""
        if not jobs or len(failed) < len(jobs) or self.oracle is None:
            return False
        if not folder.labels:
            return essential or len(jobs) > 1
        return len(jobs) > 3 and not _first_try(folder, jobs[0]).exists()

    def _results(self, folder: RunFolder, jobs: Sequence[Job]) -> Iterator[tuple[Job, JobResult]]:
        futures, lost = {}, None
        try:
            for job in jobs:
                path = folder.job_path(job)
                if result := stored_result(path):
                    yield job, result
                elif self.oracle is None:
                    if job.atoms.calc is None:
                        raise InputError(
                            f"round {job.round} needs the oracle that it was begun with"
                        )
                    yield job, result_of(job.atoms)
                elif self.executor is None:
                    yield job, run_job(self.oracle, job.atoms, path, self.time_limit)
                else:
                    arguments = self.oracle, job.atoms.copy(), path, self.time_limit
                    futures[self.executor.submit(run_job, *arguments)] = job
            for future in as_completed(futures):
                try:
                    result = future.result()
                except (Exception, CancelledError) as error:  # a job's own errors are results
                    lost = error
                else:
                    yield futures[future], result
        finally:
            for future in futures:
                future.cancel()
        if isinstance(lost, OSError):
            raise lost
        if lost is not None:
            raise AseUqError(
                f"the executor lost a job ({type(lost).__name__}: {lost}). Finished labels are "
                "kept: run this again to go on. For other processes, the oracle must be a class "
                "or a function that they can import"
            ) from lost


def forget_failures(folder: RunFolder, jobs: Sequence[Job]) -> None:
    """Set the files of failed jobs aside, so that the jobs can run again."""
    for job in jobs:
        shutil.rmtree(_first_try(folder, job), ignore_errors=True)
        if folder.job_path(job).exists():
            folder.job_path(job).rename(_first_try(folder, job))
    folder.forget_failures([job.number for job in jobs])


def _first_try(folder: RunFolder, job: Job) -> Path:
    return folder.job_path(job).with_suffix(".failed")
