"""`Labelling`: the user's options for reference calculations, and running jobs under them.

A job is one single-point calculation. It runs in this process, or on the user's executor. The
`LabelStore` of a run folder holds one `Labelling`, and hands it the jobs that have no label yet.
"""

from __future__ import annotations

import os
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError, Executor, as_completed
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.io.formats import ioformats

from ase_uq.errors import AseUqError, InputError
from ase_uq.reference.inputs.base import KPTS, DFTInput
from ase_uq.reference.inputs.codes import read_input
from ase_uq.reference.inputs.oracle import InputOracle
from ase_uq.reference.jobs import Job, JobResult, stored_result
from ase_uq.reference.oracles import NamedOracle, as_oracle
from ase_uq.reference.progress import Progress
from ase_uq.reference.running import forget_start, run_job, was_cut_short
from ase_uq.reference.writing import write_input
from ase_uq.runtime.sizes import check_max_atoms

REMEMBERED_OPTIONS = ("max_atoms", "format", "write_options")
"""The options that a run folder stores, so that a later call may leave them out."""


@dataclass(frozen=True)
class Labelling:
    """How labels are obtained. `ActiveLearner` describes each option in full.

    The ``oracle`` makes the reference calculator, and ``time_limit`` (s) and ``max_atoms`` limit
    one job. Without an oracle, ASE writes the inputs in this ``format``, with these
    ``write_options``. The format may also be the path of a DFT input, of which each job then gets a
    copy. A folder remembers the last three, so None there means "as before".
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
        if self.format is not None:
            object.__setattr__(self, "format", _checked_format(os.fspath(self.format)))
        if self.write_options and self.format is not None and self.format not in ioformats:
            raise InputError(f"write_options are for ASE's writers; edit {self.format} instead")

    @cached_property
    def dft_input(self) -> DFTInput | None:
        """The user's input from which the jobs are made, whether they run or are written out."""
        if self.oracle is not None:
            return self.oracle.input if isinstance(self.oracle, InputOracle) else None
        if self.format is None or self.format in ioformats:
            return None
        return read_input(self.format)

    def by_hand(self) -> Labelling:
        """Return it for jobs that the user submits. An oracle must be an input, which is copied."""
        if self.oracle is None:
            return self
        if self.dft_input is None:
            raise InputError(
                "to propose structures, leave out the oracle, or name a DFT input there"
            )
        return replace(self, oracle=None, format=str(self.dft_input.path), write_options={})

    def check_can_start(self) -> None:
        """Refuse an input whose program or files are missing where the jobs are to run."""
        if not isinstance(self.oracle, InputOracle):
            return
        if self.executor is None:
            self.oracle.check_can_start()
        else:
            self.executor.submit(self.oracle.check_can_start).result()

    def check_covers(self, atoms: Atoms) -> None:
        """Refuse a structure that the input cannot describe, such as one with a new element."""
        if self.dft_input is not None:
            self.dft_input.files(atoms, self.dft_input.meshed(atoms).mesh)
        elif isinstance(self.oracle, NamedOracle):
            self.oracle.check_covers(atoms)

    def in_state_of_input(self, atoms: Atoms) -> Atoms:
        """Return the structure with any charge or spin that the input would give it.

        The labels state those, so a model that learns from them takes only structures that do too.
        """
        added = self.dft_input.state_it_adds(atoms) if self.dft_input else {}
        if not added:
            return atoms
        stated = atoms.copy()
        stated.info.update(added)
        return stated

    def write(self, stem: Path, job: Job) -> Path:
        """Write a job out for the user to run, and return its file or its folder."""
        if self.dft_input is not None:
            self.dft_input.write(stem, job.atoms, job.settings)
            return stem
        if KPTS in job.settings and self.format is None:
            raise InputError(
                "it has the k-mesh of a DFT input. Name that input again: as the oracle to run the "
                "job, or as the format (--format) to write it out"
            )
        format = self.format or "extxyz"
        path = stem.with_name(f"{stem.name}.{format}")
        write_input(path, job.atoms, format, {**(self.write_options or {}), **job.settings})
        return path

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
        progress = Progress(len(jobs))
        try:
            for batch in (others, *([job_and_folder] for job_and_folder in interrupted)):
                with closing(self._run_together(batch)) as results:
                    for job_and_result in results:
                        progress.count_job()
                        yield job_and_result
        except KeyboardInterrupt:
            for _, folder in jobs:
                forget_start(folder)
            raise

    def _run_together(
        self, jobs: Sequence[tuple[Job, Path]]
    ) -> Generator[tuple[Job, JobResult], None, None]:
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


def _checked_format(format: str) -> str:
    """Return the name of a format that ASE writes, or the absolute path of a DFT input."""
    if format in ioformats and ioformats[format].can_write:
        return format
    path = Path(format).expanduser()
    # An input that a folder remembers may be gone. That matters only once a job is written.
    if format not in ioformats and (path.exists() or path.is_absolute()):
        return str(path.absolute())
    raise InputError(
        f"{format!r} is neither a DFT input nor a format that ASE writes; see: ase info --formats"
    )
