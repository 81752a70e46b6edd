"""Unguarded MD with each model of the corpus, recorded with the true force errors.

The guard's rule is fitted and judged on these records. A guard would have stopped at the first
frame that it objects to, so one record serves every rule. A heated run gets hotter until the model
fails, and shows whether a guard stops in time. A steady run shows whether it stops needlessly.
"""

from __future__ import annotations

from dataclasses import dataclass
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


@dataclass(frozen=True)
class RecordedRuns:
    """The Langevin runs of each model. The values were set by hand."""

    heated_runs: int = 2
    heated_steps: int = 3000
    """The most steps of a heated run. Its true error is measured at each of them."""
    steady_temperature_factors: tuple[float, ...] = (1.0, 1.3)
    """There is one steady run at each of these multiples of the training temperature."""
    steady_steps: int = 600
    steady_measuring_interval: int = 10
    """The steps from one measurement of the true error to the next, in a steady run."""
    solid_timestep: float = 4.0
    """fs."""
    solid_heating_rate: float = 5
    """K per step."""
    molecule_timestep: float = 0.5
    """fs."""
    molecule_heating_rate: float = 2
    """K per step."""
    friction: float = 0.02
    """1/fs."""


RUNS = RecordedRuns()


class Run(NamedTuple):
    """The record of one run, with a frame for each step."""

    heated: bool
    frames: list[Atoms]
    errors: np.ndarray
    """The largest true force error of each frame in eV/Å, as last measured."""


def runs_of(name: str, effort: str) -> list[Run]:
    """Return the runs of one model, or none if its reference is too slow for that."""

    def record() -> list[Run]:
        runs = [_run(name, effort, seed, 1.0, heated=True) for seed in range(RUNS.heated_runs)]
        for seed, factor in enumerate(RUNS.steady_temperature_factors, start=RUNS.heated_runs):
            runs.append(_run(name, effort, seed, factor, heated=False))
        return runs

    if case_of(name).reference is None:
        return []
    return cached(f"corpus-runs-{name}-{effort}", record)


def _run(name: str, effort: str, seed: int, temperature_factor: float, heated: bool) -> Run:
    """Run one model from a held-out frame, until the steps are used up or its forces are wrong."""
    case = case_of(name)
    atoms = case.held_out[-1 - seed].copy()
    reference = case.reference()
    atoms.calc = UncertainCalculator(potential_of(name, effort))
    is_solid = atoms.pbc.any()
    timestep = RUNS.solid_timestep if is_solid else RUNS.molecule_timestep
    heating_rate = RUNS.solid_heating_rate if is_solid else RUNS.molecule_heating_rate
    kelvin = temperature_factor * case.kelvin
    dynamics = langevin(atoms, kelvin, timestep, RUNS.friction, np.random.default_rng(seed))
    frames = []
    errors = []
    error = 0.0
    for step, _ in enumerate(dynamics.irun(RUNS.heated_steps if heated else RUNS.steady_steps)):
        if heated or step % RUNS.steady_measuring_interval == 0:
            try:
                force_errors = reference.get_forces(atoms) - atoms.get_forces()
            except CalculationFailed:
                break
            error = np.linalg.norm(force_errors, axis=1).max()
        frames.append(Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc))
        errors.append(error)
        if error > TOLERANCE:
            break
        if heated:
            dynamics.set_temperature(temperature_K=case.kelvin + heating_rate * step)
    return Run(heated, frames, np.array(errors))
