"""`MDSettings`, the user's conditions for an MD run, and the rules for resuming with them.

The settings are stored in the run folder, and in the ``info`` of every frame of a trajectory. A
resumed run takes them from there, and refuses other values for all but its budgets.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from ase import Atoms

from ase_uq.dynamics.strains import CELL_SHAPES, Strains
from ase_uq.dynamics.thermostat import (
    DEFAULT_FRICTION,
    THERMOSTAT_KINDS,
    Thermostat,
    usual_timestep,
)
from ase_uq.errors import InputError, RunFolderError
from ase_uq.guard.guard import Guard
from ase_uq.guard.tolerance import FORCE_TOLERANCE
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.upgrade import upgraded_frame_settings
from ase_uq.runtime.sizes import BUDGET, check_sizes
from ase_uq.structures.supercells import ONCE, Repeat, check_large_enough

BUDGETS = ("steps", "max_labels")
"""The settings that any resume may change."""
FORCE_AND_BAR_LIMITS = ("max_uncertainty", "max_force_uncertainty", "max_novelty", "tolerance")
"""The limits that the user can name. With none of them, a run has the default tolerance."""
GUARD_SETTINGS = (*FORCE_AND_BAR_LIMITS, "strain_tolerance")
"""The settings that are arguments of the `Guard`."""
STRONGEST_BIAS = 2
"""The largest ``bias`` that is accepted, as a multiple of the model's mean force."""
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

    thermostat: str | None = THERMOSTAT_KINDS[0]
    """The kind of `Thermostat`. With None, the user makes the dynamics, and the fields from here to
    ``cell_shape`` do not apply."""
    temperature: float = 300.0
    """K."""
    final_temperature: float | None = None
    """K, at the end of a linear ramp."""
    ramp_steps: int | None = None
    """The length of that ramp."""
    timestep: float | None = None
    """fs."""
    friction: float = DEFAULT_FRICTION
    """1/fs. The coupling to the heat bath."""
    pressure: float | None = None
    """GPa. With None, the cell is fixed."""
    cell_shape: str | None = None
    """How the cell may deform at constant pressure; see `Thermostat`."""
    tolerance: float | None = None
    """eV/Å. The guard's tolerance on the force error of any atom."""
    strain_tolerance: float | None = None
    """The guard's tolerance on the relative error of a cell length. None is the model's default."""
    max_uncertainty: float | None = None
    """eV. The guard's limit on the energy bar."""
    max_force_uncertainty: float | None = None
    """eV/Å. The guard's limit on the largest force bar."""
    max_novelty: float | None = None
    """The guard's limit on any atom's novelty, which is its scaled distance from the training
    data."""
    alpha: float | None = None
    """The share of errors that the bars may miss. This and the next two fields are for a single
    trajectory; walkers take them from their learner."""
    force_coverage: str | None = None
    """Whether the force bars are to hold for each atom, or for all atoms of a structure at once."""
    seed: int = 0
    """The seed of the thermostat's random numbers."""
    repeat: Repeat = ONCE
    """How often `run_md` has repeated the cell that it was given, along each axis."""
    interval: int = 10
    """Steps between two saved frames."""
    steps: int = 10_000
    """The step at which the run ends."""
    max_labels: int | None = BUDGET
    """The most reference calculations that learning may ask for."""
    audit_rate: float = 0.0
    """The chance that a trusted step is labelled, to test whether its bars held."""
    bias: float = 0.0
    """The size of the pull towards unknown structures, relative to the model's mean force."""

    def __post_init__(self) -> None:
        check_sizes(steps=self.steps, interval=self.interval, max_labels=self.max_labels)
        if not 0 <= self.audit_rate <= 1:
            raise InputError(f"audit_rate must be from 0 to 1, not {self.audit_rate}")
        if not 0 <= self.bias <= STRONGEST_BIAS:
            raise InputError(f"bias must be from 0 to {STRONGEST_BIAS}, not {self.bias}")

    @classmethod
    def resolved(
        cls, values: Mapping[str, Any], starts: Collection[Atoms], tolerance: float
    ) -> Self:
        """Fill in the defaults. ``tolerance`` (eV/Å) serves where no limit at all is named."""
        values = {name: value for name, value in values.items() if name in _setting_names()}
        if all(values.get(name) is None for name in FORCE_AND_BAR_LIMITS):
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
        """Return the `Thermostat` that makes the run's dynamics."""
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
        return Guard(**{name: getattr(self, name) for name in GUARD_SETTINGS})

    def store(self, folder: RunFolder) -> None:
        """Store the settings in a run folder, which must be open."""
        folder.remember("md", asdict(self))

    def for_frames(self) -> dict[str, Any]:
        """Return the settings as entries for a frame's ``info``."""
        stated = {key: getattr(self, name) for name, (key, _) in FRAME_KEYS.items()}
        stated["cell_repeats"] = None if self.repeat == ONCE else "x".join(map(str, self.repeat))
        if self.thermostat == "nve":  # the temperature has done its work at the start
            stated |= {"thermostat_K": None, "friction_per_fs": None}
        return stated


def of_frame(frame: Atoms) -> dict[str, Any]:
    """Return the settings that a trajectory's frame states, which a resumed run must keep."""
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


def settings_of_dynamics(make_dynamics: Any) -> dict[str, Any]:
    """Return the settings that a `Thermostat` fixes. Any other factory of dynamics fixes none."""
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


def settings_of_guard(guard: Guard | None) -> dict[str, Any]:
    """Return the settings that a guard fixes."""
    if guard is None:
        return {}
    limits = {name: getattr(guard, name) for name in GUARD_SETTINGS}
    if guard.tolerance is None and not guard.given_limits:
        limits["tolerance"] = FORCE_TOLERANCE
    return limits


def continued(
    given: Mapping[str, Any],
    stored: Mapping[str, Any],
    place: object,
    changeable: Collection[str] = BUDGETS,
) -> dict[str, Any]:
    """Merge the ``given`` settings with the ``stored`` ones of the resumed run in ``place``.

    A given one that differs is refused, unless it is ``changeable``.
    """
    for name in given:
        if name not in stored or name in changeable:
            continue
        before = _as_text(stored[name])
        if _as_text(given[name]) == before:
            continue
        flag = _flag(name)
        remedy = f"leave out {flag}" if stored[name] is None else f"pass {flag} {before}"
        raise RunFolderError(
            f"the run in {place} was started with other settings: {name} ({stored[name]}, not "
            f"{given[name]}). To resume, {remedy}, as before, or start anew"
        )
    return {name: value for name, value in stored.items() if name in _setting_names()} | dict(given)


def changeable_settings(folder: RunFolder) -> list[str]:
    """Return the settings that a resume of this folder may change."""
    return [*BUDGETS, "timestep"] if blow_up_marker(folder).exists() else list(BUDGETS)


def blow_up_marker(folder: RunFolder) -> Path:
    """Return the path of the file which records that the dynamics blew up after the last round.

    While it exists, a resume may change the time step. Its name holds the number of finished
    rounds, so it lapses with the next one.
    """
    finished_rounds = len(list(folder.path.glob("rounds/*/record.json")))
    return folder.path / f".blew-up-{finished_rounds}"


def _setting_names() -> list[str]:
    return [entry.name for entry in fields(MDSettings)]


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _as_text(value: Any) -> str:
    """Return a setting as text for comparison: to the eight digits of a file, with 2.0 as 2."""
    if value is None:
        return "none"
    if isinstance(value, list | tuple):
        return " ".join(map(_as_text, value))
    return value if isinstance(value, str) else f"{value:.8g}"
