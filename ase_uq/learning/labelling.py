"""Running a round's jobs, and committing each result as it arrives."""

from __future__ import annotations

import shutil
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import CancelledError, Executor, as_completed
from dataclasses import dataclass

from ase_uq.errors import AseUqError, AseUqWarning
from ase_uq.learning.folder import Job, RunFolder
from ase_uq.learning.jobs import Result, run_job, stored_result
from ase_uq.learning.oracles import Oracle


@dataclass(frozen=True)
class Labeller:
    """Without an oracle, a structure's own label is used; without an executor, this process."""

    oracle: Oracle | None
    executor: Executor | None
    time_limit: float | None

    def label(self, folder: RunFolder, jobs: Sequence[Job], essential: bool = False) -> None:
        """Give every job a label or a recorded failure. ``essential`` runs need some label."""
        done = folder.labels.keys() | folder.failures.keys()
        for job, result in self._results(folder, [job for job in jobs if job.number not in done]):
            folder.commit(job, result)
        failures = folder.failures
        failed = [job.number for job in jobs if job.number in failures]
        if failed and not folder.labels and (essential or len(jobs) > 1):
            # Most likely the set-up is wrong. Forget the failures, so that a mended one is tried.
            for job in jobs:
                shutil.rmtree(
                    last := folder.path / "jobs" / f"failed-{job.number:06d}", ignore_errors=True
                )
                if folder.job_path(job).exists():
                    folder.job_path(job).rename(last)
            (folder.path / "failures.json").unlink()
            raise AseUqError(
                f"all {len(jobs)} jobs of the first round failed, the first with: "
                f"{failures[failed[0]]}. Mend that, and run this again"
            )
        if failed:
            warnings.warn(
                f"{len(failed)} of {len(jobs)} jobs failed and stay out of training (job "
                f"{failed[0]}: {failures[failed[0]]}); see {folder.path / 'failures.json'}",
                AseUqWarning,
                stacklevel=2,
            )

    def _results(self, folder: RunFolder, jobs: Sequence[Job]) -> Iterator[tuple[Job, Result]]:
        futures, lost = {}, None
        try:
            for job in jobs:
                path = folder.job_path(job)
                if self.oracle is None:
                    yield job, Result.of(job.atoms)
                elif result := stored_result(path):
                    yield job, result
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
        if lost is not None:
            raise AseUqError(
                f"the executor lost a job ({type(lost).__name__}: {lost}). Finished labels are "
                "kept: run this again to go on. For other processes, the oracle must be a class "
                "or a function that they can import"
            ) from lost
