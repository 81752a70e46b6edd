"""The list of all reference calculations (jobs) that a run folder has asked for.

It can quickly find the jobs that ask for the same calculation as a new one, so that no structure is
paid for twice.
"""

from __future__ import annotations

import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.reference.jobs import Job
from ase_uq.storage.frames import read_frames, write_frames
from ase_uq.structures.identity import kind_of

POSITION_TOLERANCE = 1e-5
"""Structures whose coordinates differ by less than this, in Å, count as the same. A text file may
round them by that much."""
JOB_INFO_KEY = "ase_uq_job"
"""The key of ``atoms.info`` under which a stored structure holds the other fields of its job."""


class JobList:
    """The jobs in ``requests/``. Each file there is one batch, named for its first job."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._jobs: dict[int, Job] = {}
        self._index = JobIndex()

    def all(self) -> dict[int, Job]:
        """Return the jobs by their numbers, which count from 1."""
        while frames := read_frames(self._file(len(self._jobs) + 1)):
            for atoms in frames:
                fields = json.loads(atoms.info.pop(JOB_INFO_KEY))
                job = Job(atoms, **fields)
                self._jobs[job.number] = job
                self._index.add(job)
        return self._jobs

    def like(self, job: Job) -> list[Job]:
        """Return the jobs that ask for the same calculation, among those that `all` has read."""
        return self._index.like(job)

    def add(self, jobs: Sequence[Job]) -> None:
        """Store jobs that are numbered on from the last one."""
        if not jobs:
            return
        frames = []
        for job in jobs:
            atoms = job.atoms.copy()
            atoms.calc = job.atoms.calc
            fields = {name: value for name, value in vars(job).items() if name != "atoms"}
            fields["settings"] = _in_json_types(job.settings)
            atoms.info[JOB_INFO_KEY] = json.dumps(fields)
            frames.append(atoms)
        self._path.mkdir(exist_ok=True)
        write_frames(self._file(jobs[0].number), frames)

    def _file(self, first_job: int) -> Path:
        return self._path / f"{first_job:06d}.traj"


class JobIndex:
    """Finds the jobs that ask for the same calculation, without comparing a job with each."""

    def __init__(self) -> None:
        self._bins: dict[Any, list[Job]] = defaultdict(list)

    def add(self, job: Job) -> None:
        """Add a job to the index."""
        self._bins[_kind(job), _geometry_bin(job.atoms)].append(job)

    def like(self, job: Job) -> list[Job]:
        """Return those with this job's structure, settings and repeat number, the oldest first."""
        return sorted(self._like(job), key=lambda found: found.number)

    def _like(self, job: Job) -> Iterator[Job]:
        kind = _kind(job)
        centre = _geometry_bin(job.atoms)
        coordinates = _coordinates(job.atoms)
        for neighboring_bin in (centre - 1, centre, centre + 1):
            for other in self._bins.get((kind, neighboring_bin), ()):
                if abs(_coordinates(other.atoms) - coordinates).max() < POSITION_TOLERANCE:
                    yield other


def is_same_job(job: Job, atoms: Atoms) -> bool:
    """Tell whether the job is of this very structure, with its charge, spin and moments."""
    index = JobIndex()
    index.add(job)
    return bool(index.like(replace(job, atoms=atoms)))


def _kind(job: Job) -> tuple[Any, ...]:
    """Return all that two jobs must have exactly in common to be the same calculation."""
    # `kind_of` gives the elements, periodicity, charge and spin. A job's ``repeat`` is above zero
    # if it asks on purpose for the same calculation again.
    return kind_of(job.atoms), settings_text(job), job.repeat


def settings_text(job: Job) -> str:
    """Return a text that is the same for all jobs with the same settings."""
    return json.dumps(_in_json_types(job.settings), sort_keys=True)


def _in_json_types(settings: Any) -> Any:
    """Return settings in JSON's types, in which arrays and tuples are lists."""
    return json.loads(json.dumps(dict(settings), default=lambda value: value.tolist()))


def _coordinates(atoms: Atoms) -> np.ndarray:
    return np.append(atoms.positions, atoms.cell.array)


def _geometry_bin(atoms: Atoms) -> int:
    """Return a bin number that differs by one at most between two structures that are the same.

    It is a weighted mean of the coordinates, in units of the tolerance.
    """
    coordinates = _coordinates(atoms)
    weights = np.sin(np.arange(1.0, len(coordinates) + 1) ** 2)  # uneven, so no symmetry cancels
    return int(weights @ coordinates / abs(weights).sum() // POSITION_TOLERANCE)
