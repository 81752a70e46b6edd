"""The run folder, which holds the whole state of a run. docs/file-formats.md describes it.

``run.json`` has the settings, in one section for each task that has used the folder.
``initial-*.traj`` are the data that the run began with. Each round has a folder in ``rounds/``,
which gets a plan (the jobs for the reference), then perhaps a model, and at last a record. A round
with a plan and no record is "open".

Every step is committed by one atomic write, so a run that is killed anywhere can go on.

A walker is one MD trajectory of a learning run.
"""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from ase import Atoms
from ase.io import jsonio

from ase_uq.errors import RunFolderError
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.records import Plan, Record, as_plan, as_record
from ase_uq.learning.storage.upgrade import upgrade_files, upgraded_settings
from ase_uq.reference.jobs import Job
from ase_uq.reference.labelling import Labelling
from ase_uq.reference.store import LabelStore
from ase_uq.storage.files import PathLike, read_json, write_json
from ase_uq.storage.frames import read_frames, write_frames
from ase_uq.storage.lock import locked

FORMAT = "ase-uq run"
"""The name by which ``run.json`` is recognised."""
FORMAT_VERSION = 4
"""The version of the folder's layout. ``upgrade.py`` converts older ones."""
TRAINING = "training"
CALIBRATION = "calibration"
"""The two roles of a labelled structure: it trains the model, or it calibrates the bars."""
RECALLED = "recalled"
"""The name of the model-labelled structures that stand in for training data which were not
given."""
TRAJECTORIES = "trajectories"
"""The folder with the MD runs of `diffusion` and its like. It may be there before any task."""
LOCK_PATIENCE = 0.2
"""Seconds to wait for the folder's lock, before the folder counts as in use."""
AnyPlan = TypeVar("AnyPlan", bound=Plan)
Choices = TypeVar("Choices", bound=StoredChoices)
PlanOrRecord = TypeVar("PlanOrRecord", Plan, Record)


class RunFolder:
    """Reads and writes one run's files. Changes are made inside `open`, which holds the lock.

    Its ``store`` holds the jobs and their labels. Its rounds say which task asked for which job.
    """

    def __init__(self, path: PathLike, labelling: Labelling | None = None) -> None:
        self.path = Path(path).expanduser().absolute()
        labelling = (labelling or Labelling()).after(self.section("labelling"))
        self.store = LabelStore(self.path, labelling)
        self._records: list[Record] = []
        self._choices: dict[str, Any] = {}

    @contextmanager
    def open(self) -> Iterator[None]:
        """Hold the lock, and bring the files up to date after a kill or an older release."""
        if not self.started and self.path.is_dir():
            run_prefixes = (".", "initial-", "rounds", TRAJECTORIES)
            if any(not entry.name.startswith(run_prefixes) for entry in self.path.iterdir()):
                raise RunFolderError(f"{self.path} holds other files; give the run a new folder")
        self.path.mkdir(parents=True, exist_ok=True)
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(self.path / ".lock", patience=LOCK_PATIENCE))
            except TimeoutError:
                raise RunFolderError(f"{self.path} is in use by another running process") from None
            if self.started:
                self._upgrade()
                self._restore_labels()
            yield

    # Settings

    @property
    def started(self) -> bool:
        """Whether any task has stored its settings in this folder."""
        return (self.path / "run.json").exists()

    @property
    def settings(self) -> dict[str, Any]:
        """The settings of all tasks, by the name of their section."""
        if not self.started:
            return {}
        header = self._header()
        if header["format_version"] < FORMAT_VERSION:
            return upgraded_settings(header["settings"], self.path)
        return header["settings"]

    def section(self, name: str) -> dict[str, Any]:
        """Return one section of the settings, which is empty until it is stored."""
        return self.settings.get(name, {})

    def agree(self, section: str, values: Mapping[str, Any], free: Sequence[str] = ()) -> None:
        """Store settings, and refuse any that differ from those already stored.

        A value of None stands for the stored one. The settings named in ``free`` may change.
        """
        stored = self.section(section)
        given = {name: value for name, value in _as_json(values).items() if value is not None}
        for name, value in given.items():
            if name not in free and stored.get(name, value) != value:
                # Data are stored as digests, which would tell a reader nothing.
                change = "" if str(value).startswith("#") else f" ({stored[name]}, not {value})"
                raise RunFolderError(
                    f"the run in {self.path} was started with other settings: {name}{change}. "
                    "Resume it with the same ones, or use a new folder"
                )
        self.remember(section, given)

    def remember(self, section: str, values: Mapping[str, Any]) -> None:
        """Store settings in the place of earlier values, and the labelling options with them."""
        before = self.settings
        after = before | {
            section: before.get(section, {}) | _as_json(values),
            "labelling": _as_json(self.store.labelling.remembered),
        }
        if after != before:
            self._write_settings(after)

    def choices(self, kind: type[Choices]) -> Choices:
        """Return an algorithm's settings as this run first used them. Each round stores them."""
        name = kind.__name__
        if name not in self._choices:
            self._choices[name] = kind.from_stored(self.section("choices").get(name, {}))
        return self._choices[name]

    # The data that the run started from

    def store_initial(self, role: str, frames: Sequence[Atoms]) -> None:
        """Store the structures of one role that the first model was made from."""
        write_frames(self.path / f"initial-{role}.traj", frames)

    @cached_property
    def initial(self) -> dict[str, list[Atoms]]:
        """The structures that the first model was made from, under `TRAINING` and `CALIBRATION`."""
        roles = (TRAINING, CALIBRATION)
        return {role: read_frames(self.path / f"initial-{role}.traj") for role in roles}

    def store_recalled(self, frames: Sequence[Atoms]) -> None:
        """Keep the structures that stand in for training data which were not given."""
        self.store_initial(RECALLED, frames)
        self.remember(RECALLED, {"count": len(frames)})

    def recalled(self) -> list[Atoms]:
        """Return the structures that `store_recalled` has stored."""
        path = self.path / f"initial-{RECALLED}.traj"
        if self.section(RECALLED).get("count") and not path.exists():
            raise RunFolderError(f"{path} is missing, and the run would forget. Put it back")
        return read_frames(path)

    # Rounds: a plan, then labels, then a model, then a record

    def round_path(self, number: int) -> Path:
        """Return the folder of a round."""
        return self.path / "rounds" / f"{number:04d}"

    def model_path(self, number: int) -> Path:
        """Return the model after this round: the one that it made, or the last one before it."""
        paths = (self.round_path(earlier) / "model.uq" for earlier in range(number, -1, -1))
        return next((path for path in paths if path.exists()), self.round_path(0) / "model.uq")

    @property
    def records(self) -> list[Record]:
        """The records of the finished rounds, from round 1."""
        while (path := self.round_path(len(self._records) + 1) / "record.json").exists():
            self._records.append(_read_round(path, as_record))
        return self._records

    @property
    def plans(self) -> list[Plan]:
        """The plans of the finished rounds, from round 1."""
        return [record.plan for record in self.records]

    def open_plan(self) -> Plan | None:
        """Return the plan of the round that was begun and not finished, if there is one."""
        path = self.round_path(len(self.records) + 1) / "plan.json"
        return _read_round(path, as_plan) if path.exists() else None

    def begin(
        self,
        plan: AnyPlan,
        jobs: Sequence[Job],
        states: Sequence[Atoms] = (),
        after_failure: bool = False,
    ) -> AnyPlan:
        """Open the next round with these jobs, and return its plan with their numbers and roles.

        ``states`` are the atoms of the MD walkers, from which they go on after the round. With
        ``after_failure``, a structure whose job has failed gets a new job.
        """
        self._store_choices()
        number = len(self.records) + 1
        stored = self.store.register([replace(job, round=number) for job in jobs], after_failure)
        plan = replace(
            plan,
            round=number,
            jobs=[job.number for job in stored],
            roles=[job.role for job in jobs],
        )
        shutil.rmtree(self.round_path(number), ignore_errors=True)  # a begin that was cut short
        self.round_path(number).mkdir(parents=True)
        write_frames(self.round_path(number) / "walkers.traj", states)
        write_json(self.round_path(number) / "plan.json", plan.todict())
        return plan

    def jobs(self, plan: Plan) -> list[Job]:
        """Return the jobs that a round asks for."""
        stored = self.store.jobs
        return [stored[number] for number in plan.jobs]

    def walkers(self, plan: Plan) -> list[Atoms]:
        """Return the atoms of the MD walkers that were stored with a round's plan."""
        return read_frames(self.round_path(plan.round) / "walkers.traj")

    def finish(self, record: Record) -> None:
        """Commit the end of a round."""
        self._store_choices()
        write_json(self.round_path(record.plan.round) / "record.json", record.todict())

    def _store_choices(self) -> None:
        self.remember("choices", {name: asdict(chosen) for name, chosen in self._choices.items()})

    def _header(self) -> dict[str, Any]:
        header = read_json(self.path / "run.json")
        if header.get("format") != FORMAT or header["format_version"] > FORMAT_VERSION:
            raise RunFolderError(
                f"{self.path} was written by a newer ase-uq, or by another program"
            )
        return header

    def _write_settings(self, settings: Mapping[str, Any]) -> None:
        header = {"format": FORMAT, "format_version": FORMAT_VERSION, "settings": settings}
        write_json(self.path / "run.json", header)

    def _upgrade(self) -> None:
        header = self._header()
        if header["format_version"] < FORMAT_VERSION:
            upgrade_files(self.path, header["settings"])
            self._write_settings(self.settings)

    def _restore_labels(self) -> None:
        """Recover labels from the jobs' folders, and refuse a folder that has lost some."""
        self.store.restore()
        used = {number for record in self.records for number in record.labelled}
        lost = used - self.store.all_labels.keys() - self.store.dropped
        if lost:
            raise RunFolderError(
                f"{self.path / 'labels.db'} is missing or damaged, and job {min(lost)} left no "
                "other copy of its label. Put the file back from a backup"
            )
        asked = {number for plan in self.plans for number in plan.jobs}
        if not asked <= self.store.jobs.keys():
            raise RunFolderError(f"{self.path / 'requests'} lacks files; put it back from a backup")


def _as_json(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the values as they will come back from the file."""
    return json.loads(json.dumps(dict(values), default=_to_json_type))


def _to_json_type(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    return dict(value) if isinstance(value, Mapping) else jsonio.default(value)


def _read_round(path: Path, parse: Callable[[dict[str, Any]], PlanOrRecord]) -> PlanOrRecord:
    """Read a round's plan or record with ``parse``, and report a damaged file as such."""
    try:
        return parse(read_json(path))
    except (KeyError, TypeError) as error:  # a field is missing
        raise RunFolderError(f"{path} is damaged: {error}") from None
