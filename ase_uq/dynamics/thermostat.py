"""`Thermostat` and `langevin`, which set up ASE dynamics at a temperature and maybe a pressure.

They choose the time step, draw the first momenta, and combine a heat bath from `baths.py` with
either velocity Verlet or the barostat of `barostat.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta

from ase_uq.dynamics.barostat import Barostat, CellState
from ase_uq.dynamics.baths import Bussi, BussiBath, ConstantEnergy, LangevinBath, stop_drift
from ase_uq.dynamics.strains import CELL_SHAPES
from ase_uq.errors import InputError, check_counts

THERMOSTAT_KINDS = ("bussi", "langevin", "nve")
"""The choices of thermostat. The first is the default."""
DEFAULT_FRICTION = 0.01
"""1/fs. The rate at which the atoms exchange heat with the bath, for a coupling time of 100 fs."""


@dataclass(frozen=True)
class TimestepSettings:
    """The default time step, which must resolve the fastest vibration."""

    with_hydrogen: float = 0.5
    """fs, for structures with hydrogen, whose bonds vibrate fastest."""
    without_hydrogen: float = 2.0
    """fs, for all other structures."""
    hydrogen_mass_limit: float = 4
    """u. Lighter atoms count as hydrogen, which takes in deuterium and tritium."""


TIMESTEPS = TimestepSettings()


def langevin(
    atoms: Atoms,
    temperature: float,
    timestep: float | None = None,
    friction: float = DEFAULT_FRICTION,
    rng: np.random.Generator | None = None,
    *,
    pressure: float | None = None,
    cell_shape: str | None = None,
) -> Langevin | Barostat:
    """Return Langevin dynamics at ``temperature`` (K), with ``friction`` (1/fs) on every atom.

    The friction slows diffusion; the default of `Thermostat` does not.
    Atoms at rest are given thermal momenta. The default step is 0.5 fs with hydrogen, else 2 fs.
    With a ``pressure`` in GPa, the cell moves too; see `Thermostat` for the ``cell_shape``.
    """
    _check_cell_shape(cell_shape, pressure)
    rng = rng or np.random.default_rng()
    _thermalize_if_at_rest(atoms, temperature, rng)
    step = _timestep_in_ase_units(atoms, timestep)
    if pressure is None:
        return Langevin(
            atoms,
            step,
            temperature_K=temperature,
            friction=friction / units.fs,
            fixcm=False,
            rng=rng,
        )
    bath = LangevinBath(atoms, temperature, friction)
    return Barostat(atoms, step, bath, rng, pressure, cell_shape or CELL_SHAPES[0])


@dataclass(frozen=True)
class DynamicsState:
    """What a run must remember, besides positions, momenta and cell, to go on after a stop."""

    step: int = 0
    cell: CellState | None = None
    """The state of the barostat. With None, the cell starts at rest."""


@dataclass(frozen=True)
class Thermostat:
    """A factory of MD: call it with atoms, or hand it to `ActiveLearner.learn_from_md`.

    The arguments are those of `langevin`. With a ``final_temperature``, the temperature changes
    evenly to that over ``ramp_steps``. The ``kind`` is one of these:

    - ``"bussi"`` scales all velocities together, at the rate ``friction``, which leaves transport
      as it is. The centre of mass rests, unless atoms are fixed. See `BussiBath`.
    - ``"langevin"`` is `langevin`.
    - ``"nve"`` keeps the energy. The temperature gives only the first momenta.

    With a ``pressure`` in GPa, the ``cell_shape`` is one of these:

    - ``"auto"`` is free while the matter is solid, and is held while it flows.
    - ``"free"`` always follows the stress. Like ``"auto"``, it holds an axis through vacuum.
    - ``"fixed"`` scales all three axes by one factor.

    For either argument, None means the first choice, or the one that a resumed run began with.
    """

    temperature: float
    timestep: float | None = None
    friction: float = DEFAULT_FRICTION
    pressure: float | None = None
    final_temperature: float | None = None
    ramp_steps: int | None = None
    kind: str | None = None
    cell_shape: str | None = None

    def __post_init__(self) -> None:
        _check_cell_shape(self.cell_shape, self.pressure)
        if self.kind not in (None, *THERMOSTAT_KINDS):
            raise InputError(
                f"the thermostat must be {' or '.join(THERMOSTAT_KINDS)}, not {self.kind!r}"
            )
        if (self.final_temperature is None) != (self.ramp_steps is None):
            raise InputError("a ramp needs both final_temperature and ramp_steps")
        if self.ramp_steps is not None:
            check_counts(ramp_steps=self.ramp_steps)
        if self.kind == "nve" and (self.pressure, self.final_temperature) != (None, None):
            raise InputError(
                "nve keeps the energy and the cell: leave out the pressure and the ramp"
            )
        if self.kind != "nve" and not self.friction > 0:
            raise InputError("the friction must be above zero; for no thermostat, choose nve")

    def __call__(
        self,
        atoms: Atoms,
        rng: np.random.Generator | None = None,
        state: DynamicsState = DynamicsState(),
    ) -> Any:
        """Return dynamics for these atoms, which go on from the ``state``."""
        dynamics = self._at_first_temperature(atoms, rng or np.random.default_rng(0))
        dynamics.nsteps = state.step
        if self.pressure is not None and state.cell is not None:
            dynamics.state = state.cell
        if self.final_temperature is not None:
            self._add_temperature_ramp(dynamics)
        return dynamics

    def _add_temperature_ramp(self, dynamics: Any) -> None:
        """Make the dynamics set their temperature before each step.

        An observer would set it only after a step, so a resumed run would begin at the wrong one.
        """
        steps: list[Any] = [0, self.ramp_steps]
        temperatures: list[Any] = [self.temperature, self.final_temperature]
        plain_step = dynamics.step

        def ramped_step(*arguments: Any) -> Any:
            dynamics.set_temperature(temperature_K=np.interp(dynamics.nsteps, steps, temperatures))
            return plain_step(*arguments)

        dynamics.step = ramped_step

    def _at_first_temperature(self, atoms: Atoms, rng: np.random.Generator) -> Any:
        if self.kind == "langevin":
            return langevin(
                atoms,
                self.temperature,
                self.timestep,
                self.friction,
                rng,
                pressure=self.pressure,
                cell_shape=self.cell_shape,
            )
        stop_drift(atoms)
        _thermalize_if_at_rest(atoms, self.temperature, rng)
        stop_drift(atoms)
        step = _timestep_in_ase_units(atoms, self.timestep)
        if self.kind == "nve":
            return ConstantEnergy(atoms, step)
        bath = BussiBath(atoms, self.temperature, self.friction)
        if self.pressure is None:
            return Bussi(atoms, step, bath, rng)
        return Barostat(atoms, step, bath, rng, self.pressure, self.cell_shape or CELL_SHAPES[0])


def usual_timestep(atoms: Atoms) -> float:
    """Return the default time step in fs, which is shorter if there is hydrogen."""
    if atoms.get_masses().min() < TIMESTEPS.hydrogen_mass_limit:
        return TIMESTEPS.with_hydrogen
    return TIMESTEPS.without_hydrogen


def _timestep_in_ase_units(atoms: Atoms, timestep: float | None) -> float:
    return (timestep or usual_timestep(atoms)) * units.fs


def _thermalize_if_at_rest(atoms: Atoms, temperature: float, rng: np.random.Generator) -> None:
    if atoms.get_kinetic_energy() < 1e-20:  # taking a drift away leaves rounding errors
        thermalize_momenta(atoms, temperature, rng=rng)


def _check_cell_shape(cell_shape: str | None, pressure: float | None) -> None:
    if cell_shape not in (None, *CELL_SHAPES):
        raise InputError(f"the cell shape must be {' or '.join(CELL_SHAPES)}, not {cell_shape!r}")
    if cell_shape is not None and pressure is None:
        raise InputError("the cell moves only at constant pressure, so a cell shape needs one")
