"""What a round set out to do (`Plan`), and what came of it (`Record`).

A new kind of round gets a subclass of `Plan` and a line in `PLANS`. If it has findings to keep, it
also gets a subclass of `Record` and a line in `RECORDS`. The names of the fields are the keys of
``plan.json`` and ``record.json``, so none can change without a step in `upgrade`.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self


@dataclass(frozen=True, kw_only=True)
class Stored:
    """Goes to JSON and back. A field that was left at its default is not written."""

    def todict(self) -> dict[str, Any]:
        defaults = {entry.name: entry.default for entry in fields(self)}
        return {name: value for name, value in vars(self).items() if value is not defaults[name]}

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        names = {entry.name for entry in fields(cls)}
        return cls(**{name: value for name, value in content.items() if name in names})


@dataclass(frozen=True, kw_only=True)
class Plan(Stored):
    """A round's choice of jobs. `RunFolder.begin` fills in the last three fields."""

    task: str
    keys: Sequence[int] = ()
    """The `structure_keys` of the jobs, by which no structure is chosen twice."""
    round: int = 0
    jobs: Sequence[int] = ()
    """Their numbers in the folder's store. Several rounds may ask for the same job."""
    roles: Sequence[str] = ()
    """For each job, whether its label trains or calibrates."""


@dataclass(frozen=True, kw_only=True)
class PoolPlan(Plan):
    pool_indices: list[int]
    flagged: float | None
    """The share of the unlabelled pool that is novel to the model, if that is calibrated."""
    request: list[Any] | None = None
    """The arguments of `ActiveLearner.propose`, by which a repeated call is known."""


@dataclass(frozen=True, kw_only=True)
class SearchPlan(Plan):
    search: str
    """Tells this search from the others in the folder."""


@dataclass(frozen=True, kw_only=True)
class ScreenPlan(Plan):
    question: str
    """Tells this screening from the others in the folder."""
    indices: list[int]
    """Of the jobs among the candidates."""
    shortlist: list[int] | None
    """What they were drawn from at random, the likeliest first; None in a round of learning."""


@dataclass(frozen=True, kw_only=True)
class AmendPlan(Plan):
    dropped: list[int] | None = None
    """The jobs whose labels are withdrawn. It is None when failed jobs are run again."""
    effort: str | None = None


@dataclass
class Walker:
    """Where one trajectory stands, besides its atoms."""

    step: int = 0
    done: bool = False
    trajectory_bytes: int = 0
    state: dict[str, Any] = field(default_factory=dict)
    """That of the thermostat and the barostat."""
    reason: str = ""
    """Why the guard stopped it in this round, if it did."""
    labels: int = 0
    """The jobs that this stop has cost."""

    def todict(self) -> dict[str, Any]:
        """Leave out the two fields on a stop, if there was none."""
        left_out = () if self.reason else ("reason", "labels")
        return {name: value for name, value in vars(self).items() if name not in left_out}

    def for_next_round(self) -> Walker:
        """Return a copy that stands in the same place, and has not been stopped."""
        return replace(self, reason="", labels=0)


@dataclass(frozen=True, kw_only=True)
class MDPlan(Plan):
    kinds: list[str]
    """Why each job was chosen: "step", "stop", "scout", "audit", "draw", "zero" or "check"."""
    reasons: list[str]
    """Why the guard stopped each walker that it did."""
    walkers: Sequence[Walker]
    step: int
    """The sum over the walkers."""
    own_file: str | None
    """The trajectory that the user's dynamics write."""
    stage: str | None = None
    """See `ModelPolicy`. An `TrajectoryPolicy` run ends with an ``"audit"``."""
    objections: int | None = None
    broke_off: bool | None = None
    """For a check: how often the guard objected to the fresh runs, and whether one ended early."""

    def todict(self) -> dict[str, Any]:
        return super().todict() | {"walkers": [walker.todict() for walker in self.walkers]}

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        walkers = [Walker(**walker) for walker in content["walkers"]]
        return super().fromdict({**content, "walkers": walkers})


@dataclass(frozen=True, kw_only=True)
class Retraining(Stored):
    """The data of the model after a round."""

    training: int
    calibration: int
    """These two count structures."""
    batch_energy_mae: float | None
    batch_force_mae: float | None
    """The errors on the new training structures before they were learned, in eV and eV/Å."""
    retired: list[int]
    """The jobs that no longer calibrate. The first calibration set counts from -n to -1."""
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
    failed: int | None = None
    """These two count the jobs of the whole run so far."""
    calibration_energy_mae: float | None = None
    calibration_force_error: float | None = None

    def todict(self) -> dict[str, Any]:
        """The file is flat: the fields of the plan and the retraining lie beside the others."""
        content = super().todict()
        plan = content.pop("plan").todict()
        retraining = content.pop("retraining").todict() if self.retraining else {}
        return plan | retraining | content

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        retraining = Retraining.fromdict(content) if "training" in content else None
        return super().fromdict({**content, "plan": as_plan(content), "retraining": retraining})


@dataclass(frozen=True, kw_only=True)
class Check(Stored):
    """What was measured on random frames of a run. `Summary` describes the errors and coverages."""

    jobs: list[int]
    largest: list[float]
    """Each job's largest force error, in eV/Å."""
    tolerance: float | None
    missed: bool
    """Whether any of those errors is over the tolerance."""
    broke_off: bool
    energy_mae: float
    energy_coverage: float
    force_mae: float | None = None
    force_coverage: float | None = None
    force_error: float | None = None


@dataclass(frozen=True, kw_only=True)
class MDRecord(Record):
    plan: MDPlan
    audits: list[float]
    """For each audit of this round, the share of its bars that held."""
    audit_coverage: float | None
    """The mean of those shares over the whole run."""
    alpha: float
    """The α that audits have moved the target to."""
    true_shares: list[float]
    """For each stop, the true force error over what the guard expected."""
    stop_errors: list[float]
    """And that error itself, in eV/Å."""
    harmless: bool | None = None
    """For a rehearsal: whether the guard objected only to small errors."""
    check: Check | None = None
    energy_jumps: list[float] | None = None
    """If the model took the oracle's energy zero: by how many eV each walker's energy changed."""

    def todict(self) -> dict[str, Any]:
        return super().todict() | ({"check": self.check.todict()} if self.check else {})

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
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
}
RECORDS: dict[str, type[Record]] = {"md": MDRecord}
"""By task. One that is not listed has a plain `Plan` or `Record`."""


def as_plan(content: Mapping[str, Any]) -> Plan:
    if content["task"] == "manual" and "pool_indices" not in content:
        return Plan.fromdict(content)  # a round for late results chooses nothing from a pool
    return PLANS.get(content["task"], Plan).fromdict(content)


def as_record(content: Mapping[str, Any]) -> Record:
    return RECORDS.get(content["task"], Record).fromdict(content)
