"""The run folder, which is the whole state of a run. docs/file-formats.md describes it.

Every step is committed by one atomic write, so a run that is killed anywhere can go on.
"""

from __future__ import annotations

import copy
import json
import shutil
import sqlite3
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import ase.db
from ase import Atoms
from ase.constraints import dict2constraint
from ase.io import jsonio
from ase.io.trajectory import Trajectory

from ase_uq.data.labels import TEACHER, with_results
from ase_uq.data.writing import write_trajectory
from ase_uq.errors import RunFolderError
from ase_uq.learning.storage.records import AmendPlan, Plan, Record, as_plan, as_record
from ase_uq.learning.storage.upgrade import has_old_version, upgraded_round
from ase_uq.storage.files import PathLike, free_name, replacing
from ase_uq.storage.lock import locked

FORMAT, FORMAT_VERSION = "ase-uq run", 3
TRAINING, CALIBRATION = "training", "calibration"
RESULT = "ase-uq-result.json"
AnyPlan = TypeVar("AnyPlan", bound=Plan)
PlanOrRecord = TypeVar("PlanOrRecord", Plan, Record)


@dataclass(frozen=True)
class Job:
    """A structure chosen for labelling, and what its label is for."""

    number: int
    round: int
    role: str
    atoms: Atoms


@dataclass(frozen=True)
class JobResult:
    """Labels under ASE's names, or the cause of the failure."""

    labels: dict[str, Any] | None = None
    cause: str | None = None
    notes: Sequence[str] = ()
    """What the user should know about the oracle."""
    teacher: str | None = None
    """The model that stood in for the reference, if one did."""


def stored_result(folder: Path) -> JobResult | None:
    """Return the result that a job left in its folder, if it has finished."""
    return JobResult(**jsonio.read_json(folder / RESULT)) if (folder / RESULT).exists() else None


def _storable(atoms: Atoms) -> Atoms:
    """Leave out the constraints that ASE could not read back, such as the user's own kinds."""

    def comes_back(constraint: Any) -> bool:
        try:
            rebuilt = dict2constraint(jsonio.decode(jsonio.encode(constraint.todict())))
        except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError):
            return False
        return type(rebuilt) is type(constraint)

    own = copy.copy(atoms)
    own.constraints = list(filter(comes_back, atoms.constraints))
    return own


class RunFolder:
    """Reads and writes one run's files. Changes are made inside `open`, which holds the lock."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser().absolute()
        self._labels: dict[int, Job] = {}
        self._last_row = 0
        self._records: list[Record] = []

    @contextmanager
    def open(self) -> Iterator[None]:
        if not self.started and self.path.is_dir():
            own = (".", "initial-", "rounds")
            if any(not entry.name.startswith(own) for entry in self.path.iterdir()):
                raise RunFolderError(f"{self.path} holds other files; give the run a new folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock", patience=0.2))
            except TimeoutError:
                raise RunFolderError(f"{self.path} is in use by another running process") from None
            if self.started:
                self._restore_labels()
            yield

    # Settings

    @property
    def started(self) -> bool:
        return (self.path / "run.json").exists()

    @property
    def settings(self) -> dict[str, Any]:
        content = self._read(self.path / "run.json")
        if content.get("format") != FORMAT or content["format_version"] > FORMAT_VERSION:
            raise RunFolderError(
                f"{self.path} was written by a newer ase-uq, or by another program"
            )
        return content["settings"]

    def agree(self, section: str, values: Mapping[str, Any], free: Sequence[str] = ()) -> None:
        """Store settings, or refuse them if they differ from those stored; None means as stored.

        Those named in ``free`` may change.
        """
        settings = self.settings if self.started else {}
        stored = settings.setdefault(section, {})
        given = {k: v for k, v in json.loads(jsonio.encode(values)).items() if v is not None}
        for name, value in given.items():
            if name in free:
                stored.pop(name, None)
            if stored.get(name, value) != value:
                # Data are stored as digests, which would tell a reader nothing.
                change = "" if str(value).startswith("#") else f" ({stored[name]}, not {value})"
                raise RunFolderError(
                    f"the run in {self.path} was started with other settings: {name}{change}. "
                    "Resume it with the same ones, or use a new folder"
                )
        if not given.keys() <= stored.keys():
            stored.update(given)
            self._write_settings(settings)

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        content = {"format": FORMAT, "format_version": FORMAT_VERSION, "settings": settings}
        self._write(self.path / "run.json", content)

    @property
    def signatures(self) -> list[dict[str, Any]]:
        """Those of the oracles that are known to give this folder's labels."""
        path = self.path / "oracle.json"
        return self._read(path)["signatures"] if path.exists() else []

    def store_signatures(self, signatures: Sequence[Mapping[str, Any]]) -> None:
        self._write(self.path / "oracle.json", {"signatures": signatures})

    # The data that the run started from

    def store_initial(self, role: str, frames: Sequence[Atoms]) -> None:
        write_trajectory(self.path / f"initial-{role}.traj", list(map(_storable, frames)))

    @cached_property
    def initial(self) -> dict[str, list[Atoms]]:
        paths = {role: self.path / f"initial-{role}.traj" for role in (TRAINING, CALIBRATION)}
        return {role: self._read_frames(path) for role, path in paths.items()}

    # Rounds: a plan, then labels, then a model, then a record

    def round_path(self, number: int) -> Path:
        return self.path / "rounds" / f"{number:04d}"

    def model_path(self, number: int) -> Path:
        """Return the model after this round: its own, or the last one before it."""
        paths = (self.round_path(earlier) / "model.uq" for earlier in range(number, -1, -1))
        return next((path for path in paths if path.exists()), self.round_path(0) / "model.uq")

    def job_path(self, job: Job) -> Path:
        return self.path / "jobs" / f"{job.number:06d}"

    @property
    def records(self) -> list[Record]:
        """One for each finished round, from round 1."""
        while (path := self.round_path(len(self._records) + 1) / "record.json").exists():
            self._records.append(self._read_round(path, as_record))
        return self._records

    @property
    def plans(self) -> list[Plan]:
        """Those of the finished rounds."""
        return [record.plan for record in self.records]

    def open_plan(self) -> Plan | None:
        """Return the plan of the round that was begun and not finished, if there is one."""
        path = self.round_path(len(self.records) + 1) / "plan.json"
        return self._read_round(path, as_plan) if path.exists() else None

    def begin(
        self, plan: AnyPlan, chosen: Sequence[tuple[Atoms, str]], states: Sequence[Atoms] = ()
    ) -> AnyPlan:
        """Commit a round's choice of (structure, role), and the walkers' ``states`` after it."""
        if has_old_version(self._read(self.path / "run.json")):
            self._write_settings(self.settings)
        number = len(self.records) + 1
        first_job = sum(len(earlier.roles) for earlier in self.plans) + 1
        plan = replace(plan, round=number, first_job=first_job, roles=[role for _, role in chosen])
        shutil.rmtree(self.round_path(number), ignore_errors=True)  # a begin that was cut short
        self.round_path(number).mkdir(parents=True)
        write_trajectory(
            self.round_path(number) / "selected.traj", [_storable(a) for a, _ in chosen]
        )
        write_trajectory(self.round_path(number) / "walkers.traj", list(map(_storable, states)))
        self._write(self.round_path(number) / "plan.json", plan.todict())
        return plan

    def jobs(self, plan: Plan) -> list[Job]:
        frames = self._read_frames(self.round_path(plan.round) / "selected.traj")
        jobs = zip(plan.job_numbers, plan.roles, frames, strict=True)
        return [Job(number, plan.round, role, atoms) for number, role, atoms in jobs]

    def walkers(self, plan: Plan) -> list[Atoms]:
        return self._read_frames(self.round_path(plan.round) / "walkers.traj")

    def finish(self, record: Record) -> None:
        self._write(self.round_path(record.plan.round) / "record.json", record.todict())

    # Results

    @property
    def labels(self) -> dict[int, Job]:
        """The jobs that have a label, which their atoms carry, by job number."""
        if (self.path / "labels.db").exists():
            for row in self._database().select(f"id>{self._last_row}", sort="id"):
                atoms = row.toatoms()
                atoms.info = dict(row.data)
                self._labels[row.job] = Job(row.job, row.round, row.role, atoms)
                self._last_row = row.id
        dropped = self.dropped
        return {
            number: job for number, job in sorted(self._labels.items()) if number not in dropped
        }

    @property
    def dropped(self) -> set[int]:
        """The jobs whose labels the user has withdrawn."""
        plans = (plan for plan in (*self.plans, self.open_plan()) if isinstance(plan, AmendPlan))
        return {number for plan in plans for number in plan.dropped or ()}

    def labelled(self) -> list[Atoms]:
        """Return copies of the labelled structures, with ``job``, ``round`` and ``role``."""
        frames = []
        for job in self.labels.values():
            frames.append(with_results(job.atoms, job.atoms.calc.results))
            frames[-1].info.update(job=job.number, round=job.round, role=job.role)
        return frames

    @property
    def failures(self) -> dict[int, str]:
        """The cause of each failed job, by job number."""
        path = self.path / "failures.json"
        causes = self._read(path) if path.exists() else {}
        return {int(number): cause for number, cause in causes.items()}

    def commit(self, job: Job, result: JobResult) -> None:
        """Store one job's label or its failure."""
        if result.labels is None:
            self._write(self.path / "failures.json", self.failures | {job.number: result.cause})
            return
        atoms = with_results(job.atoms, result.labels)
        pairs = {"job": job.number, "round": job.round, "role": job.role}
        data = job.atoms.info | ({TEACHER: result.teacher} if result.teacher else {})
        if (self.path / "labels.db").exists():
            self._database().write(atoms, pairs, data=data)
        else:  # making its tables takes several commits
            with replacing(self.path / "labels.db") as scratch:
                self._database(scratch).write(atoms, pairs, data=data)
        self.forget_failures([job.number])

    def forget_failures(self, numbers: Sequence[int]) -> None:
        failures = self.failures
        if failures.keys() & set(numbers):
            kept = {number: cause for number, cause in failures.items() if number not in numbers}
            self._write(self.path / "failures.json", kept)

    def _restore_labels(self) -> None:
        """Put labels that the database has lost back from the jobs' own results."""
        path = self.path / "labels.db"
        try:
            known = set(self.labels)
        except (sqlite3.DatabaseError, OSError, KeyError, ValueError) as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise
            path.rename(free_name(str(path) + ".damaged"))
            known, self._labels, self._last_row = set(), {}, 0
        known |= self.dropped | self.failures.keys()
        used = {number for record in self.records for number in record.labelled}
        for plan in self.plans:
            if known.issuperset(plan.job_numbers):
                continue
            for job in (job for job in self.jobs(plan) if job.number not in known):
                # A pool may bring its labels. What other jobs carry is the model's prediction.
                brought = plan.task in ("pool", "screen") and job.atoms.calc
                pool_label = JobResult(job.atoms.calc.results) if brought else None
                if result := stored_result(self.job_path(job)) or pool_label:
                    self.commit(job, result)
                elif job.number in used:
                    raise RunFolderError(
                        f"{path} is missing or damaged, and job {job.number} left no other copy of "
                        "its label. Put the file back from a backup"
                    )

    def _database(self, path: Path | None = None) -> Any:
        # ASE's lock file would stay behind after a kill; the run's own lock does its job.
        return ase.db.connect(path or self.path / "labels.db", use_lock_file=False)

    def _read_round(
        self, path: Path, typed: Callable[[dict[str, Any]], PlanOrRecord]
    ) -> PlanOrRecord:
        try:
            return typed(upgraded_round(self._read(path)))
        except (KeyError, TypeError) as error:  # a field is missing
            raise RunFolderError(f"{path} is damaged: {error}") from None

    @staticmethod
    def _read(path: Path) -> dict[str, Any]:
        try:
            return json.loads(path.read_bytes())
        except ValueError as error:
            raise RunFolderError(f"{path} is damaged: {error}") from None

    @staticmethod
    def _write(path: Path, content: Mapping[Any, Any]) -> None:
        with replacing(path) as scratch:
            scratch.write_text(json.dumps(content), encoding="utf-8")

    @staticmethod
    def _read_frames(path: Path) -> list[Atoms]:
        if not path.exists():
            return []
        try:
            with Trajectory(path) as trajectory:
                return list(trajectory)
        except (OSError, ValueError, IndexError, AssertionError) as error:
            raise RunFolderError(
                f"{path} is damaged ({error}); put it back from a backup"
            ) from None
