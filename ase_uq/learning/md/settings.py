"""`MDSettings`: the conditions of an MD run, which are resolved once and kept by every resume."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from ase import Atoms

from ase_uq.dynamics.strains import CELL_SHAPES, Strains
from ase_uq.dynamics.thermostat import FRICTION, KINDS, Thermostat, usual_timestep
from ase_uq.errors import InputError, RunFolderError
from ase_uq.guard.guard import Guard
from ase_uq.guard.tolerance import FORCE_TOLERANCE
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.upgrade import upgraded_frame_settings
from ase_uq.runtime.sizes import BUDGET, check_sizes
from ase_uq.structures.supercells import ONCE, Repeat, check_large_enough

BUDGETS = ("steps", "max_labels")
"""The settings that any resume may change."""
LIMITS = ("max_uncertainty", "max_force_uncertainty", "max_novelty", "tolerance")
"""With none of these, a run has the default tolerance."""
GUARD = (*LIMITS, "strain_tolerance")
FRAME_KEYS: dict[str, tuple[str, Callable[[Any], Any]]] = {
    "thermostat": ("thermostat", str),
    "timestep": ("timestep_fs", float),
    "temperature": ("thermostat_K", float),
    "final_temperature": ("final_thermostat_K", float),
    "ramp_steps": ("ramp_steps", int),
    "friction": ("friction_per_fs", float),
    "pressure": ("barostat_GPa", float),
    "cell_shape": ("barostat_shape", str),
    "repeat": ("cell_repeats", lambda text: tuple(map(int, text.split("x")))),
    "alpha": ("bar_alpha", float),
    "force_coverage": ("bar_coverage", str),
    "tolerance": ("guard_tolerance", float),
    "strain_tolerance": ("guard_strain_tolerance", float),
    "max_uncertainty": ("guard_max_uncertainty", float),
    "max_force_uncertainty": ("guard_max_force_bar", float),
    "max_novelty": ("guard_max_novelty", float),
    "interval": ("frame_interval", int),
    "seed": ("thermostat_seed", int),
    "steps": ("last_step", int),
}
"""For each setting that a trajectory's frames state: its key in their ``info``, and its type."""


@dataclass(frozen=True, kw_only=True)
class MDSettings:
    """Everything that decides a run besides its model and its start. None means "not in use"."""

    thermostat: str | None = KINDS[0]
    """It is None for dynamics that the user makes, to which the next seven do not apply."""
    temperature: float = 300.0
    """K."""
    final_temperature: float | None = None
    ramp_steps: int | None = None
    timestep: float | None = None
    """fs."""
    friction: float = FRICTION
    """1/fs."""
    pressure: float | None = None
    """GPa."""
    cell_shape: str | None = None
    tolerance: float | None = None
    strain_tolerance: float | None = None
    max_uncertainty: float | None = None
    max_force_uncertainty: float | None = None
    max_novelty: float | None = None
    """These five are the limits of the `Guard`. No strain tolerance means the model's default."""
    alpha: float | None = None
    force_coverage: str | None = None
    seed: int = 0
    """These three are for a single trajectory. Walkers take them from their learner."""
    repeat: Repeat = ONCE
    """How often `run_md` has repeated the cell that it was given."""
    interval: int = 10
    """Steps between two saved frames."""
    steps: int = 10_000
    max_labels: int | None = BUDGET
    audit_rate: float = 0.0
    bias: float = 0.0

    def __post_init__(self) -> None:
        check_sizes(steps=self.steps, interval=self.interval, max_labels=self.max_labels)
        if not 0 <= self.audit_rate <= 1:
            raise InputError(f"audit_rate must be from 0 to 1, not {self.audit_rate}")
        if not 0 <= self.bias <= 2:
            raise InputError(f"bias must be from 0 to 2, not {self.bias}")

    @classmethod
    def resolved(
        cls, values: Mapping[str, Any], starts: Collection[Atoms], tolerance: float
    ) -> Self:
        """Fill in the defaults. ``tolerance`` (eV/Å) serves where no limit at all is named."""
        values = {name: value for name, value in values.items() if name in _names()}
        if all(values.get(name) is None for name in LIMITS):
            values["tolerance"] = tolerance
        if values.get("thermostat", cls.thermostat) is not None:
            if values.get("timestep") is None:
                values["timestep"] = min(map(usual_timestep, starts))
            if values.get("final_temperature") is not None and values.get("ramp_steps") is None:
                values["ramp_steps"] = values.get("steps", cls.steps)
            if values.get("pressure") is not None and values.get("cell_shape") is None:
                values["cell_shape"] = CELL_SHAPES[0]
        values["repeat"] = tuple(values.get("repeat") or ONCE)
        return cls(**values)

    def check_can_run(self, start: Atoms) -> None:
        """Refuse a start that these dynamics cannot move, before anything is stored or bought."""
        if self.thermostat is None:
            return
        self.make_thermostat()
        check_large_enough(start)
        if self.pressure is not None and self.cell_shape is not None:
            Strains.of(start, self.pressure, self.cell_shape)

    def check_all_are_used(self, given: Collection[str]) -> None:
        """Refuse any of the ``given`` settings that a run in these dynamics would ignore."""
        if self.thermostat == "nve" and "friction" in given:
            raise InputError("nve has no thermostat, so leave out the friction (--friction)")
        for name in ("cell_shape", "strain_tolerance"):
            if self.pressure is None and name in given:
                raise InputError(f"{_flag(name)} is for a cell that moves, so it needs --pressure")

    def make_thermostat(self) -> Thermostat:
        """Return the maker of the run's dynamics."""
        return Thermostat(
            temperature=self.temperature,
            timestep=self.timestep,
            friction=self.friction,
            pressure=self.pressure,
            final_temperature=self.final_temperature,
            ramp_steps=self.ramp_steps,
            kind=self.thermostat,
            cell_shape=self.cell_shape,
        )

    def make_guard(self) -> Guard:
        """Return the run's guard."""
        return Guard(**{name: getattr(self, name) for name in GUARD})

    def store(self, folder: RunFolder) -> None:
        """Keep them in a run folder, which must be open."""
        folder.remember("md", asdict(self))

    def for_frames(self) -> dict[str, Any]:
        """Return them by their keys in a frame's ``info``."""
        stated = {key: getattr(self, name) for name, (key, _) in FRAME_KEYS.items()}
        stated["cell_repeats"] = None if self.repeat == ONCE else "x".join(map(str, self.repeat))
        if self.thermostat == "nve":  # the temperature has done its work at the start
            stated |= {"thermostat_K": None, "friction_per_fs": None}
        return stated


def of_frame(frame: Atoms) -> dict[str, Any]:
    """Return the settings that a trajectory's frame holds a resume to."""
    stated = {
        name: convert(frame.info[key]) if key in frame.info else None
        for name, (key, convert) in FRAME_KEYS.items()
    }
    stated = upgraded_frame_settings(stated, frame.info)
    stated["repeat"] = stated.get("repeat") or ONCE
    always_in_use = ("temperature", "friction", "steps")
    return {
        name: value
        for name, value in stated.items()
        if value is not None or name not in always_in_use
    }


def of_dynamics(make_dynamics: Any) -> dict[str, Any]:
    """Return the settings that a maker of dynamics fixes."""
    if not isinstance(make_dynamics, Thermostat):
        return {"thermostat": None}
    given = asdict(make_dynamics)
    given["thermostat"] = given.pop("kind")
    may_be_left_open = ("thermostat", "timestep", "cell_shape")
    return {
        name: value
        for name, value in given.items()
        if value is not None or name not in may_be_left_open
    }


def of_guard(guard: Guard | None) -> dict[str, Any]:
    """Return the settings that a guard fixes."""
    if guard is None:
        return {}
    limits = {name: getattr(guard, name) for name in GUARD}
    if guard.tolerance is None and not guard.given_limits:
        limits["tolerance"] = FORCE_TOLERANCE
    return limits


def continued(
    given: Mapping[str, Any],
    stored: Mapping[str, Any],
    place: object,
    changeable: Collection[str] = BUDGETS,
) -> dict[str, Any]:
    """Return the settings of a resume: the ``stored`` ones of the run in ``place``, and the given.

    A given one that differs is refused, unless it is ``changeable``.
    """
    for name in (name for name in given if name in stored and name not in changeable):
        before = _as_text(stored[name])
        if _as_text(given[name]) == before:
            continue
        flag = _flag(name)
        remedy = f"leave out {flag}" if stored[name] is None else f"pass {flag} {before}"
        raise RunFolderError(
            f"the run in {place} was started with other settings: {name} ({stored[name]}, not "
            f"{given[name]}). To resume, {remedy}, as before, or start anew"
        )
    return {name: value for name, value in stored.items() if name in _names()} | dict(given)


def changeable_in(folder: RunFolder) -> list[str]:
    """Return the settings that a resume of this folder may change."""
    return [*BUDGETS, "timestep"] if blow_up_marker(folder).exists() else list(BUDGETS)


def blow_up_marker(folder: RunFolder) -> Path:
    """Return the file that stands while the dynamics blow up right after the last round."""
    return folder.path / f".blew-up-{len(list(folder.path.glob('rounds/*/record.json')))}"


def _names() -> list[str]:
    return [entry.name for entry in fields(MDSettings)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_text(value: Any) -> str:
    """Files keep eight digits, and a limit of 2 is the same as one of 2.0."""
    if value is None:
        return "none"
    if isinstance(value, list | tuple):
        return " ".join(map(_as_text, value))
    return value if isinstance(value, str) else f"{value:.8g}"
