"""Converting run folders and MD trajectories of earlier releases to the present format.

No other module knows the old formats. A folder of versions 1 to 3 is upgraded in place when it is
first opened. Each step only adds to its files and can be repeated, and the version in ``run.json``
changes last, so an interrupted upgrade does no harm.
"""

from __future__ import annotations

import copy
import hashlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ase import units

from ase_uq.errors import RunFolderError
from ase_uq.guard.tolerance import FORCE_TOLERANCE
from ase_uq.reference.jobs import Job
from ase_uq.reference.ledger import Ledger
from ase_uq.storage.files import read_json, write_json
from ase_uq.storage.frames import read_frames

GUARD_LIMITS = ("max_uncertainty", "max_force_uncertainty", "max_novelty")
"""The names of a guard's limits in the settings of MD, apart from its tolerance."""
OLD_CHOICES = Path(__file__).with_name("old_choices.json")
"""The `StoredChoices` with which a folder of versions 1 to 3 goes on, since it stores none. The
file stays as it is when a default changes."""


def question_name(question: Mapping[str, Any]) -> str:
    """Return the name by which a screening's rounds are known, in old folders as in new ones."""
    text = json.dumps(question, sort_keys=True)
    return "#" + hashlib.sha256(text.encode()).hexdigest()[:16]


def upgraded_settings(old: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """Return the settings of an old folder as version 4 has them."""
    settings = copy.deepcopy(dict(old))
    for section in ("learner", "audit"):
        if "max_atoms" in settings.get(section, {}):
            settings["labelling"] = {"max_atoms": settings[section].pop("max_atoms")}
    if "audit" in settings:
        plans = map(read_json, _round_files(folder, "plan.json"))
        labels = sum(len(plan["roles"]) for plan in plans)
        settings["audit"] = {"seed": settings["audit"]["seed"], "labels": labels or None}
    if "screen" in settings:
        question = settings["screen"]
        call = {name: question.pop(name) for name in ("seed", "alpha")}
        settings["screen"] = {"labels": question["labels"], question_name(question): call}
    if "md" in settings:
        settings["md"] = _upgraded_md(settings["md"])
    settings.setdefault("choices", read_json(OLD_CHOICES))
    return settings


def upgrade_files(folder: Path, old_settings: Mapping[str, Any]) -> None:
    """Give an old folder its list of jobs, and its rounds the fields that they lack."""
    ledger = Ledger(folder)
    for name in ("plan.json", "record.json"):
        for path in _round_files(folder, name):
            try:
                content = _upgraded_round(read_json(path), old_settings)
            except (KeyError, TypeError) as error:
                raise RunFolderError(f"{path} is damaged: {error}") from None
            write_json(path, content)
    for path in _round_files(folder, "plan.json"):
        plan = read_json(path)
        if plan["jobs"] and plan["jobs"][0] not in ledger.jobs:
            ledger.job_list.add(_jobs_of(plan, path.with_name("selected.traj")))
        if plan.get("dropped"):
            ledger.drop(plan["dropped"])


def upgraded_frame_settings(stated: Mapping[str, Any], info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `MDSettings` that a run must keep when it resumes from a trajectory's frame.

    ``stated`` are the settings found in the frame's ``info``, with None for each that it lacks. In
    a present frame, None means that the setting is not in use. The first releases ran only Langevin
    dynamics and stated fewer settings, so those that such a frame could not state are left out.
    Before frames stated the cell's shape, it was always fixed.
    """
    if stated["pressure"] is not None and stated["cell_shape"] is None:
        stated = {**stated, "cell_shape": "fixed"}
    if stated["thermostat"] is not None:
        return dict(stated)
    known = {name: value for name, value in stated.items() if value is not None}
    # A release that named the model also stated any ramp and any pressure.
    if "model_id" in info:
        known = dict.fromkeys(("final_temperature", "ramp_steps", "pressure")) | known
    return known | {"thermostat": "langevin"}


def may_have_unnamed_folder(info: Mapping[str, Any]) -> bool:
    """Tell whether a frame is from a release in which it did not name its run's folder."""
    return "last_step" not in info


def _round_files(folder: Path, name: str) -> Iterator[Path]:
    """Yield the file of this name from each round that has one, in the order of the rounds."""
    paths = (folder / "rounds").glob(f"*/{name}")
    yield from sorted(paths, key=lambda path: int(path.parent.name))


def _jobs_of(plan: Mapping[str, Any], path: Path) -> list[Job]:
    """Return the jobs of an old round, whose structures lay in a file beside its plan."""
    frames = read_frames(path)
    if len(frames) != len(plan["jobs"]):
        raise RunFolderError(f"{path} is missing or damaged; put it back from a backup")
    jobs = []
    for number, role, atoms in zip(plan["jobs"], plan["roles"], frames, strict=True):
        # A pool may bring its labels. What other jobs carried was the model's prediction.
        if plan["task"] not in ("pool", "screen"):
            atoms.calc = None
        core_atoms = atoms.info.pop("core_atoms", None)
        needs = ["forces"] if "search" in plan else []
        jobs.append(Job(atoms, core_atoms, needs, number=number, round=plan["round"], role=role))
    return jobs


def _upgraded_round(content: dict[str, Any], settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the content of a plan or a record, with the fields that older rounds lack."""
    missing: dict[str, Any] = {}
    if "jobs" not in content:
        first_job = content["first_job"]
        missing["jobs"] = list(range(first_job, first_job + len(content["roles"])))
    if "training" in content:
        learned = [number for number in content.get("absorbed", []) if number > 0]
        missing |= {"retired": [], "learned": learned}
    if content["task"] == "md":
        missing |= {"reasons": [], "own_file": None, "true_shares": [], "stop_errors": []}
    if content["task"] == "screen":
        missing["question"] = question_name(settings["screen"])
    if "check" in content:
        content = content | {"check": {"broke_off": False} | content["check"]}
    return missing | content


def _upgraded_md(old: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings of MD in the present form.

    Old folders stored limits as text, wrote "none" for what was not in use, and did not store the
    values that defaults stood for.
    """
    settings = dict(old)
    settings |= {name: None for name, value in old.items() if value in ("none", "None")}
    if settings.get("pressure") is not None:
        settings["cell_shape"] = "fixed"
    if settings.get("dynamics") in ("LangevinBAOAB", "BussiAtPressure"):
        del settings["dynamics"]  # the same function may now make dynamics of another class
    if "friction" in settings:
        settings.setdefault("thermostat", "langevin")
        if settings.get("timestep") is None:
            settings.pop("timestep", None)
            if "dt" in settings:
                settings["timestep"] = round(settings["dt"] / units.fs, 9)
    if "atoms" in settings:
        for name in (*GUARD_LIMITS, "tolerance"):
            settings[name] = None if settings.get(name) is None else float(settings[name])
        if all(settings[name] is None for name in (*GUARD_LIMITS, "tolerance")):
            settings["tolerance"] = FORCE_TOLERANCE
    return settings
