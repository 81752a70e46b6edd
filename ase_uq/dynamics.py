"""The Langevin dynamics that the commands run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin
from ase.md.langevinbaoab import LangevinBAOAB
from ase.md.velocitydistribution import thermalize_momenta

from ase_uq.errors import InputError, check_counts

CELL_PERIOD, STIFFNESS = 500.0, 100.0
"""The cell breathes, and is damped, in about this many fs if the bulk modulus is that many GPa."""


def langevin(
    atoms: Atoms,
    temperature: float,
    timestep: float | None = None,
    friction: float = 0.01,
    rng: np.random.Generator | None = None,
    *,
    pressure: float | None = None,
) -> Langevin | LangevinBAOAB:
    """Return dynamics at ``temperature`` (K), with ``timestep`` in fs and ``friction`` in 1/fs.

    Atoms at rest are given thermal momenta. The default step is 0.5 fs with hydrogen, else 2 fs.
    With a ``pressure`` in GPa, the cell changes its volume and keeps its shape.
    """
    rng = rng or np.random.default_rng()
    if pressure is not None and not atoms.pbc.all():
        raise InputError("constant pressure needs a cell that is periodic in all three directions")
    if not atoms.get_momenta().any():
        thermalize_momenta(atoms, temperature, rng=rng)
    step = (timestep or (0.5 if atoms.get_masses().min() < 4 else 2.0)) * units.fs
    if pressure is None:
        return Langevin(
            atoms,
            step,
            temperature_K=temperature,
            friction=friction / units.fs,
            fixcm=False,
            rng=rng,
        )
    period = CELL_PERIOD * units.fs
    return LangevinBAOAB(
        atoms,
        step,
        temperature_K=temperature,
        externalstress=-pressure * units.GPa,
        hydrostatic=True,
        T_tau=units.fs / friction,
        P_tau=period,
        P_mass=9
        * 15
        * len(atoms)
        * STIFFNESS
        * units.GPa
        * (period / 2 / np.pi) ** 2,  # 15 Å³ each
        rng=rng,
    )


@dataclass(frozen=True)
class Thermostat:
    """A maker of `langevin` dynamics for `ActiveLearner.learn_from_md`, which records its settings.

    With a ``final_temperature``, the temperature changes evenly to that over ``ramp_steps``.
    """

    temperature: float
    timestep: float | None = None
    friction: float = 0.01
    pressure: float | None = None
    final_temperature: float | None = None
    ramp_steps: int | None = None

    def __post_init__(self) -> None:
        if (self.final_temperature is None) != (self.ramp_steps is None):
            raise InputError("a ramp needs both final_temperature and ramp_steps")
        if self.ramp_steps is not None:
            check_counts(ramp_steps=self.ramp_steps)

    def __call__(self, atoms: Atoms, rng: np.random.Generator | None = None) -> Any:
        # This seed gives only the first momenta: the learner seeds the thermostat itself.
        own = self.temperature, self.timestep, self.friction, rng or np.random.default_rng(0)
        dynamics = langevin(atoms, *own, pressure=self.pressure)
        if self.final_temperature is not None:
            ramp = ([0, self.ramp_steps], [self.temperature, self.final_temperature])
            step = dynamics.step

            # Before the step and not in an observer, so that a resumed run is right at once.
            def ramped(*arguments: Any) -> Any:
                dynamics.set_temperature(temperature_K=np.interp(dynamics.nsteps, *ramp))  # type: ignore[arg-type]
                return step(*arguments)

            dynamics.step = ramped  # type: ignore[method-assign]
        return dynamics
