"""Unguarded runs of each model, with their true force errors.

A guard would have stopped at the first frame that it objects to, so one record serves every rule.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculationFailed
from common import cached

from ase_uq import UncertainCalculator
from ase_uq.dynamics import langevin
from corpus import case_of, potential_of

TOLERANCE = 1.0
"""eV/Å. A run ends once an atom's force is this far off."""
HEATED_RUNS = 2
HEATED_STEPS = 3000
STEADY_STEPS = 600
STEADY_WARMTH = (1.0, 1.3)
"""Times the temperature of the training runs."""


class Run(NamedTuple):
    heated: bool
    frames: list[Atoms]
    errors: np.ndarray
    """The largest true force error of each frame in eV/Å, as last measured."""


def runs_of(name: str, effort: str) -> list[Run]:
    """Return the runs of one model, or none if its reference is too slow for that."""

    def record() -> list[Run]:
        heated = [_run(name, effort, seed, 1.0, True) for seed in range(HEATED_RUNS)]
        warmths = enumerate(STEADY_WARMTH, HEATED_RUNS)
        return heated + [_run(name, effort, seed, warmth, False) for seed, warmth in warmths]

    return cached(f"corpus-runs-{name}-{effort}", record) if case_of(name).reference else []


def _run(name: str, effort: str, seed: int, warmth: float, heated: bool) -> Run:
    """A solid is heated by 5 K a step and a molecule by 2, with the true error at every step."""
    case = case_of(name)
    atoms = case.held_out[-1 - seed].copy()
    reference = case.reference()
    atoms.calc = UncertainCalculator(potential_of(name, effort))
    timestep, rate = (4.0, 5) if atoms.pbc.any() else (0.5, 2)
    dynamics = langevin(atoms, warmth * case.kelvin, timestep, 0.02, np.random.default_rng(seed))
    frames = []
    errors = []
    error = 0.0
    for step, _ in enumerate(dynamics.irun(HEATED_STEPS if heated else STEADY_STEPS)):
        if heated or step % 10 == 0:
            try:
                error = np.linalg.norm(
                    reference.get_forces(atoms) - atoms.get_forces(), axis=1
                ).max()
            except CalculationFailed:
                break
        frames.append(Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc))
        errors.append(error)
        if error > TOLERANCE:
            break
        if heated:
            dynamics.set_temperature(temperature_K=case.kelvin + rate * step)
    return Run(heated, frames, np.array(errors))
