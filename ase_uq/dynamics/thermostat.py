"""`Thermostat` and `langevin`: the makers of the dynamics that the commands run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta

from ase_uq.dynamics.barostat import Barostat, CellState
from ase_uq.dynamics.baths import Bussi, ConstantEnergy, HeatBath, LangevinBath, stop_drift
from ase_uq.dynamics.strains import CELL_SHAPES
from ase_uq.errors import InputError, check_counts

KINDS = ("bussi", "langevin", "nve")
"""The first is the default."""
FRICTION = 0.01
"""1/fs."""


def langevin(
    atoms: Atoms,
    temperature: float,
    timestep: float | None = None,
    friction: float = FRICTION,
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
    _start_moving(atoms, temperature, rng)
    step = _step(atoms, timestep)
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
    """What the dynamics of a `Thermostat` know besides the atoms' positions, momenta and cell."""

    step: int = 0
    cell: CellState | None = None
    """That of the barostat. With None, the cell starts at rest."""


@dataclass(frozen=True)
class Thermostat:
    """A maker of dynamics: call it with atoms, or hand it to `ActiveLearner.learn_from_md`.

    The arguments are those of `langevin`. With a ``final_temperature``, the temperature changes
    evenly to that over ``ramp_steps``. The ``kind`` is one of these:

    - ``"bussi"`` scales all velocities together, at the rate ``friction``, which leaves transport
      as it is. The centre of mass rests, unless atoms are fixed. See `HeatBath`.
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
    friction: float = FRICTION
    pressure: float | None = None
    final_temperature: float | None = None
    ramp_steps: int | None = None
    kind: str | None = None
    cell_shape: str | None = None

    def __post_init__(self) -> None:
        _check_cell_shape(self.cell_shape, self.pressure)
        if self.kind not in (None, *KINDS):
            raise InputError(f"the thermostat must be {' or '.join(KINDS)}, not {self.kind!r}")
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
        dynamics = self._unramped(atoms, rng or np.random.default_rng(0))
        dynamics.nsteps = state.step
        if self.pressure is not None and state.cell is not None:
            dynamics.state = state.cell
        if self.final_temperature is not None:
            ramp = ([0, self.ramp_steps], [self.temperature, self.final_temperature])
            step = dynamics.step

            # Before the step and not in an observer, so that a resumed run is right at once.
            def ramped(*arguments: Any) -> Any:
                dynamics.set_temperature(temperature_K=np.interp(dynamics.nsteps, *ramp))  # type: ignore[arg-type]
                return step(*arguments)

            dynamics.step = ramped
        return dynamics

    def _unramped(self, atoms: Atoms, rng: np.random.Generator) -> Any:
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
        _start_moving(atoms, self.temperature, rng)
        stop_drift(atoms)
        step = _step(atoms, self.timestep)
        if self.kind == "nve":
            return ConstantEnergy(atoms, step)
        bath = HeatBath(atoms, self.temperature, self.friction)
        if self.pressure is None:
            return Bussi(atoms, step, bath, rng)
        return Barostat(atoms, step, bath, rng, self.pressure, self.cell_shape or CELL_SHAPES[0])


def usual_timestep(atoms: Atoms) -> float:
    """Return the default time step in fs, which is shorter if there is hydrogen."""
    return 0.5 if atoms.get_masses().min() < 4 else 2.0


def _step(atoms: Atoms, timestep: float | None) -> float:
    return (timestep or usual_timestep(atoms)) * units.fs


def _start_moving(atoms: Atoms, temperature: float, rng: np.random.Generator) -> None:
    if atoms.get_kinetic_energy() < 1e-20:  # taking a drift away leaves rounding errors
        thermalize_momenta(atoms, temperature, rng=rng)


def _check_cell_shape(cell_shape: str | None, pressure: float | None) -> None:
    if cell_shape not in (None, *CELL_SHAPES):
        raise InputError(f"the cell shape must be {' or '.join(CELL_SHAPES)}, not {cell_shape!r}")
    if cell_shape is not None and pressure is None:
        raise InputError("the cell moves only at constant pressure, so a cell shape needs one")
