"""`Labelling`: the user's options for reference calculations, and running jobs under them.

A job is one single-point calculation. It runs in this process, or on the user's executor. The
`LabelStore` of a run folder holds one `Labelling`, and hands it the jobs that have no label yet.
"""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, as_completed
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ase.io.formats import ioformats

from ase_uq.errors import AseUqError, InputError
from ase_uq.reference.jobs import Job, JobResult, stored_result
from ase_uq.reference.oracles import as_oracle
from ase_uq.reference.running import forget_start, run_job, was_cut_short
from ase_uq.runtime.sizes import check_max_atoms

REMEMBERED_OPTIONS = ("max_atoms", "format", "write_options")
"""The options that a run folder stores, so that a later call may leave them out."""


@dataclass(frozen=True)
class Labelling:
    """How labels are obtained. `ActiveLearner` describes each option in full.

    The ``oracle`` makes the reference calculator, and ``time_limit`` (s) and ``max_atoms`` limit
    one job. Without an oracle, ASE writes the inputs in this ``format``, with these
    ``write_options``. A folder remembers the last three, so None there means "as before".
    """

    oracle: Any = None
    executor: Executor | None = None
    time_limit: float | None = None
    max_atoms: int | None = None
    format: str | None = None
    write_options: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "oracle", as_oracle(self.oracle))
        if self.time_limit is not None and not (self.time_limit > 0 and hasattr(os, "fork")):
            raise InputError("time_limit must be above zero, and needs Linux or macOS")
        check_max_atoms(self.max_atoms)
        format = self.format
        if format is not None and (format not in ioformats or not ioformats[format].can_write):
            raise InputError(f"ASE cannot write the format {format!r}; see: ase info --formats")

    @property
    def remembered(self) -> dict[str, Any]:
        """Those of the options that a run remembers, as far as they are given."""
        options = {name: getattr(self, name) for name in REMEMBERED_OPTIONS}
        return {name: value for name, value in options.items() if value is not None}

    def after(self, earlier: Mapping[str, Any]) -> Labelling:
        """Return it with the `remembered` options of an earlier call in the place of None."""
        options = dict(earlier)
        earlier_format = options.get("format", self.format)
        if self.format is not None and self.format != earlier_format:
            options["write_options"] = {}  # they were meant for the other format's writer
        return replace(self, **options | self.remembered)

    def need_oracle(self, work: str) -> None:
        """Refuse work that cannot wait for labels that are computed by hand."""
        if self.oracle is None:
            raise InputError(f"{work} needs an oracle (--oracle) to label its frames")

    def run(self, jobs: Sequence[tuple[Job, Path]]) -> Iterator[tuple[Job, JobResult]]:
        """Run each job in its folder, and yield the results as they arrive."""
        # A job that kills a shared pool ends the other jobs in it too. Any job that was cut short
        # before may have been the cause, so those run one by one.
        interrupted = [(job, folder) for job, folder in jobs if was_cut_short(folder)]
        others = [(job, folder) for job, folder in jobs if not was_cut_short(folder)]
        try:
            yield from self._run_together(others)
            for job_and_folder in interrupted:
                yield from self._run_together([job_and_folder])
        except KeyboardInterrupt:
            for _, folder in jobs:
                forget_start(folder)
            raise

    def _run_together(self, jobs: Sequence[tuple[Job, Path]]) -> Iterator[tuple[Job, JobResult]]:
        """Run jobs at the same time if there is an executor, and else one after another."""
        futures = {}
        executor_error: BaseException | None = None
        try:
            for job, folder in jobs:
                arguments = self.oracle, job.atoms.copy(), folder, self.time_limit, job.settings
                finished = stored_result(folder)
                if finished:
                    yield job, finished
                elif self.executor is None:
                    yield job, run_job(*arguments)
                else:
                    futures[self.executor.submit(run_job, *arguments)] = job
            for future in as_completed(futures):
                try:
                    result = future.result()
                except (Exception, CancelledError) as error:  # a calculator's error is a result
                    executor_error = error
                else:
                    yield futures[future], result
        finally:
            for future in futures:
                future.cancel()
        if isinstance(executor_error, OSError):
            raise executor_error
        if executor_error is not None:
            raise AseUqError(
                f"the executor lost a job ({type(executor_error).__name__}: {executor_error}). "
                "Finished labels are kept: run this again to go on. For other processes, the "
                "oracle must be a class or a function that they can import"
            ) from executor_error
