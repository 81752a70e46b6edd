"""What a round set out to do (`Plan`), and what came of it (`Record`).

A new kind of round gets a subclass of `Plan` and a line in `PLANS`. If it has findings to keep, it
also gets a subclass of `Record` and a line in `RECORDS`. The names of the fields are the keys of
``plan.json`` and ``record.json``, so none can change without a step in `upgrade`.

A round is one cycle of active learning: choosing structures, labelling them with the oracle (the
reference calculator), and perhaps retraining.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Stored:
    """A dataclass that goes to JSON and back. A field that is at its default is not written."""

    def todict(self) -> dict[str, Any]:
        """Return the content of the JSON file."""
        defaults = {entry.name: entry.default for entry in fields(self)}
        return {name: value for name, value in vars(self).items() if value is not defaults[name]}

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        """Make an instance from the content of a JSON file, and ignore keys that are no fields."""
        names = {entry.name for entry in fields(cls)}
        return cls(**{name: value for name, value in content.items() if name in names})


@dataclass(frozen=True, kw_only=True)
class Plan(Stored):
    """A round's choice of jobs, which are calculations of the reference.

    `RunFolder.begin` fills in ``round``, ``jobs`` and ``roles``.
    """

    task: str
    """The kind of round, such as ``"pool"``, ``"md"`` or ``"audit"``."""
    keys: Sequence[int] = ()
    """The `structure_keys` of the jobs, by which no structure is chosen twice."""
    round: int = 0
    """The round's number, from 1."""
    jobs: Sequence[int] = ()
    """The jobs' numbers in the folder's store. Several rounds may ask for the same job."""
    roles: Sequence[str] = ()
    """For each job, whether its label trains or calibrates."""


@dataclass(frozen=True, kw_only=True)
class PoolPlan(Plan):
    """The plan of a round that chooses from a pool of candidate structures."""

    pool_indices: list[int]
    """The index in the pool of each job's structure."""
    flagged: float | None
    """The share of the unlabelled pool that is novel to the model, if that is calibrated."""
    request: list[Any] | None = None
    """The arguments of `ActiveLearner.propose`, by which a repeated call is recognised."""


@dataclass(frozen=True, kw_only=True)
class SearchPlan(Plan):
    """The plan of a round of a relaxation, a NEB or the search for a property."""

    search: str
    """The name that distinguishes this search from the others in the folder."""


@dataclass(frozen=True, kw_only=True)
class ScreenPlan(Plan):
    """The plan of a round that screens candidate structures."""

    question: str
    """The name that distinguishes this screening from the others in the folder."""
    indices: list[int]
    """The index of each job's structure among the candidates."""
    shortlist: list[int] | None
    """The candidates that the jobs were drawn from at random, the most promising first. It is None
    in a round that chose its jobs to learn from."""


@dataclass(frozen=True, kw_only=True)
class AmendPlan(Plan):
    """The plan of a round that retrains after labels were dropped, accepted or retried."""

    dropped: list[int] | None = None
    """The jobs whose labels are withdrawn. It is None when failed jobs are run again."""
    effort: str | None = None
    """How long to retrain; see `Run.learn`. None stands for ``"usual"``."""


@dataclass(frozen=True, kw_only=True)
class BuildPlan(Plan):
    """The plan of a round of `build_potential`."""

    stage: str
    """``"training"``, ``"held out"``, ``"repair"`` or ``"end"``."""
    objections: Sequence[str] = ()
    """At the end: what the guard had against the run of a large cell, if anything."""
    tolerance: float | None = None
    """At the end: the guard's tolerance in that run, in eV/Å."""


@dataclass(frozen=True, kw_only=True)
class StatePlan(Plan):
    """The plan of a round of `free_energy_profile` or of `melting_point`."""

    question: str
    """The name that distinguishes this calculation from the others in the folder."""
    stage: str
    """``"training"``, ``"held out"``, ``"repair"`` or ``"correction"``."""
    model: str = ""
    """For a correction: the fingerprint of the model whose run the frames are from."""


@dataclass
class Walker:
    """The state of one MD trajectory (a walker) after a round, apart from its atoms."""

    step: int = 0
    """The steps that it has taken."""
    done: bool = False
    """Whether its dynamics have converged, as an optimiser's do."""
    trajectory_bytes: int = 0
    """The length of its trajectory file, to which a resumed run cuts that back."""
    state: dict[str, Any] = field(default_factory=dict)
    """The internal state of its thermostat and barostat."""
    reason: str = ""
    """Why the guard stopped it in this round, if it did."""
    labels: int = 0
    """The jobs that this stop has cost."""

    def todict(self) -> dict[str, Any]:
        """Return the content for the JSON file. Only a stopped walker has the last two fields."""
        left_out = () if self.reason else ("reason", "labels")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def for_next_round(self) -> Walker:
        """Return a copy that stands in the same place, and has not been stopped."""
        return replace(self, reason="", labels=0)


@dataclass(frozen=True, kw_only=True)
class MDPlan(Plan):
    """The plan of a round of learning during MD, with the state that the walkers go on from."""

    kinds: list[str]
    """Why each job was chosen.

    - ``"step"``: a step of MD, while the model has no bars yet.
    - ``"stop"``: a frame that the guard objected to.
    - ``"scout"``: a frame from a copy of the run that went on beyond a stop.
    - ``"audit"``: a random trusted step, to test its bars.
    - ``"draw"``: a random frame for calibration.
    - ``"zero"``: a structure that the first model knows well, to find the oracle's energy zero.
    - ``"check"``: a random frame of the final check.
    """
    reasons: list[str]
    """Why the guard stopped each walker that it did."""
    walkers: Sequence[Walker]
    """The state of each trajectory."""
    step: int
    """The MD steps so far, summed over the walkers."""
    own_file: str | None
    """The trajectory file that the user's dynamics write, if they write one."""
    stage: str | None = None
    """None while the walkers explore. `ModelPolicy` then has a ``"polish"`` (a long training), any
    ``"rehearsal"`` (fresh runs that the guard objects to) and a ``"check"`` on random frames.
    `TrajectoryPolicy` ends with an ``"audit"``."""
    objections: int | None = None
    """For a check: how often the guard objected to the fresh runs."""
    broke_off: bool | None = None
    """For a check: whether one of the fresh runs ended early."""

    def todict(self) -> dict[str, Any]:
        """Return the content of the JSON file, with the walkers as dictionaries."""
        return super().todict() | {"walkers": [walker.todict() for walker in self.walkers]}

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        """Make the plan and its walkers from the content of a JSON file."""
        walkers = [Walker(**walker) for walker in content["walkers"]]
        return super().fromdict({**content, "walkers": walkers})


@dataclass(frozen=True, kw_only=True)
class Retraining(Stored):
    """The data that the model had after a round, and its errors on that round's new labels."""

    training: int
    """The number of training structures."""
    calibration: int
    """The number of calibration structures."""
    batch_energy_mae: float | None
    """The mean absolute error in eV on the new training structures, before they were learned."""
    batch_force_mae: float | None
    """The same for their forces, in eV/Å."""
    retired: list[int]
    """The jobs that no longer calibrate. The n initial calibration structures count as -n to -1."""
    learned: list[int]
    """Those of them that the last training took in. In an older folder, some may be missing."""


@dataclass(frozen=True, kw_only=True)
class Record(Stored):
    """A finished round. `Run.close` fills in the last four fields, where the run has a model."""

    plan: Plan
    labelled: Sequence[int] = ()
    """The jobs whose labels a model first used in this round."""
    retraining: Retraining | None = None
    labels: int | None = None
    """The number of labels in the whole run so far."""
    failed: int | None = None
    """The number of failed jobs in the whole run so far."""
    calibration_energy_mae: float | None = None
    """The mean absolute error of the energies of the calibration set, in eV."""
    calibration_force_error: float | None = None
    """The mean length of the force errors on the calibration set, in eV/Å."""

    def todict(self) -> dict[str, Any]:
        """Return the content of the JSON file, flat with the plan's and retraining's fields."""
        content = super().todict()
        plan = content.pop("plan").todict()
        retraining = content.pop("retraining").todict() if self.retraining else {}
        return plan | retraining | content

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        """Make the record, its plan and its retraining from the flat content of a JSON file."""
        retraining = Retraining.fromdict(content) if "training" in content else None
        return super().fromdict({**content, "plan": as_plan(content), "retraining": retraining})


@dataclass(frozen=True, kw_only=True)
class Check(Stored):
    """What was measured on random frames of a run. `Summary` describes the errors and coverages."""

    jobs: list[int]
    """The numbers of the jobs that labelled the frames."""
    largest: list[float]
    """Each job's largest force error, in eV/Å."""
    tolerance: float | None
    """The largest force error that passes, in eV/Å, if there is such a limit."""
    missed: bool
    """Whether any of those errors is over the tolerance."""
    broke_off: bool
    """Whether one of the runs that the frames were drawn from ended early."""
    energy_mae: float
    energy_coverage: float
    force_mae: float | None = None
    force_coverage: float | None = None
    force_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class MDRecord(Record):
    """A finished round of learning during MD.

    An audit here is a random trusted step that was labelled to test its bars. A stop is a frame
    that the guard objected to.
    """

    plan: MDPlan
    audits: list[float]
    """For each audit of this round, the share of its bars that held."""
    audit_coverage: float | None
    """The mean of those shares over the whole run."""
    alpha: float
    """The working miscoverage α, which the audits move up or down from the user's."""
    true_shares: list[float]
    """For each stop, the true force error over what the guard expected."""
    stop_errors: list[float]
    """For each stop, the true force error in eV/Å."""
    harmless: bool | None = None
    """For a rehearsal: whether the guard objected only to small errors."""
    check: Check | None = None
    """What the final check measured, if this round was one."""
    energy_jumps: list[float] | None = None
    """If the model took the oracle's energy zero: by how many eV each walker's energy changed."""

    def todict(self) -> dict[str, Any]:
        """Return the content of the JSON file, with any check as a dictionary."""
        content = super().todict()
        if self.check:
            content["check"] = self.check.todict()
        return content

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        """Make the record and any check from the content of a JSON file."""
        check = Check.fromdict(content["check"]) if "check" in content else None
        return super().fromdict({**content, "check": check})


PLANS: dict[str, type[Plan]] = {
    "pool": PoolPlan,
    "manual": PoolPlan,
    "md": MDPlan,
    "relax": SearchPlan,
    "neb": SearchPlan,
    "property": SearchPlan,
    "screen": ScreenPlan,
    "amend": AmendPlan,
    "build": BuildPlan,
    "free-energy": StatePlan,
    "melting-point": StatePlan,
}
"""The class of the plans of each task. A task that is not listed has a plain `Plan`."""
RECORDS: dict[str, type[Record]] = {"md": MDRecord}
"""The class of the records of each task. A task that is not listed has a plain `Record`."""


def as_plan(content: Mapping[str, Any]) -> Plan:
    """Return the plan that the content of a ``plan.json`` or a ``record.json`` describes."""
    if content["task"] == "manual" and "pool_indices" not in content:
        return Plan.fromdict(content)  # a round for late results chooses nothing from a pool
    return PLANS.get(content["task"], Plan).fromdict(content)


def as_record(content: Mapping[str, Any]) -> Record:
    """Return the record that the content of a ``record.json`` describes."""
    return RECORDS.get(content["task"], Record).fromdict(content)
