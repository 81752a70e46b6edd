"""The Langevin dynamics that the commands run."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from ase import Atoms, units
from ase.md.langevin import Langevin
from ase.md.velocitydistribution import thermalize_momenta


def langevin(
    atoms: Atoms,
    temperature: float,
    timestep: float | None = None,
    friction: float = 0.01,
    rng: np.random.Generator | None = None,
) -> Langevin:
    """Return dynamics at ``temperature`` (K), with ``timestep`` in fs and ``friction`` in 1/fs.

    Atoms at rest are given thermal momenta. The default step is 0.5 fs with hydrogen, else 2 fs.
    """
    rng = rng or np.random.default_rng()
    if not atoms.get_momenta().any():
        thermalize_momenta(atoms, temperature, rng=rng)
    timestep = timestep or (0.5 if atoms.get_masses().min() < 4 else 2.0)
    return Langevin(
        atoms,
        timestep * units.fs,
        temperature_K=temperature,
        friction=friction / units.fs,
        fixcm=False,
        rng=rng,
    )


@dataclass(frozen=True)
class Thermostat:
    """Makes `langevin` dynamics for `ActiveLearner.learn_from_md`, which records these settings."""

    temperature: float
    timestep: float | None = None
    friction: float = 0.01

    def __call__(self, atoms: Atoms) -> Langevin:
        # This seed gives only the first momenta: the learner seeds the thermostat itself.
        return langevin(
            atoms, self.temperature, self.timestep, self.friction, np.random.default_rng(0)
        )
