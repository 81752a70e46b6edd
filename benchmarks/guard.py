"""The guard against the true force error, and the stability of unguarded MD.

Runs are recorded unguarded. A guard would have stopped at the first frame that it objects to, so
one record serves every tolerance. Name training runs to score only those.
"""

import sys
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from ase.md.langevinbaoab import LangevinBAOAB
from common import cached
from systems import ALLOY, COPPER, FLEXIBLE, MOLECULE, System

from ase_uq import Guard, UncertainCalculator

SYSTEMS = (MOLECULE, FLEXIBLE, COPPER, ALLOY)
TOLERANCES = (0.3, 1.0)
HEATED = 4
STEADY = 3
STEPS = 1500
"""Runs for each training run, and the steps of a steady one. A fourth, of 500 atoms, has 300."""
STRAIN = 0.0025
"""It takes 1 GPa in copper."""


class Record(NamedTuple):
    frames: list[Atoms]
    errors: np.ndarray
    """The true error of each frame, as last measured."""


def record(
    system: System, seed: int, calculator: UncertainCalculator, run: int, heated: bool
) -> Record:
    """Run until the end, or until an atom's force is 1 eV/Å off.

    A molecule is heated by 1 K a step, and a solid by 5. Steady runs are ever warmer, from the
    system's run temperature. The reference is asked at every step of a heated run, and at every
    tenth of the others.
    """
    large = run == STEADY and not heated
    atoms = system.build(5) if large else system.sample(40, 101)[-1 - run].copy()
    if not atoms.pbc.any():  # another run may be in a conformer that the model has never seen
        atoms = system.sample(system.training_frames // 5, 101 + 2 * seed)[-1 - run].copy()
    atoms.calc = calculator
    reference = system.reference()
    frames = []
    errors = [0.0]
    start = system.run_temperature * (1 if heated or large else 1 + run / 3)
    dynamics = system.langevin(atoms, start, 5000 + 100 * heated + run)
    for step, _ in enumerate(dynamics.irun(20_000 if heated else 300 if large else STEPS)):
        error = errors[-1]
        if step % 10 == 0 or heated:
            error = np.linalg.norm(reference.get_forces(atoms) - atoms.get_forces(), axis=1).max()
        frames.append(Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=atoms.pbc))
        errors.append(error)
        if error > max(TOLERANCES):
            break
        if heated:
            dynamics.set_temperature(temperature_K=start + step * (5 if atoms.pbc.any() else 1))
    return Record(frames, np.array(errors[1:]))


def records(system: System, seed: int) -> tuple[list[Record], list[Record]]:
    calculator = system.calculator(seed)
    solid = system.build().pbc.any()
    heated = [record(system, seed, calculator, run, True) for run in range(HEATED)]
    return heated, [record(system, seed, calculator, run, False) for run in range(STEADY + solid)]


def stops(calculator: UncertainCalculator, run: Record) -> list[int]:
    """Return how many frames each tolerance trusts."""
    trusted = []
    step = 0
    for tolerance in TOLERANCES:
        while step < len(run.frames):
            (atoms := run.frames[step]).calc = calculator
            if Guard(tolerance=tolerance).objection(atoms):
                break
            step += 1
        trusted.append(step)
    return trusted


def squeezed(system: System, seed: int, stress: bool, rate: float) -> tuple[int, float]:
    """Change the pressure by ``rate`` GPa a step. Return the stop and the worst error so far."""
    atoms = system.sample(40, 101)[-1].copy()
    reference = system.reference()
    errors = []
    atoms.calc = system.calculator(seed, stress)
    options = {
        "hydrostatic": True,
        "T_tau": 100 * units.fs,
        "P_tau": 1000 * units.fs,
        "rng": seed,
        "P_mass": 7e4,
    }
    dynamics = LangevinBAOAB(atoms, 5 * units.fs, temperature_K=600, externalstress=0.0, **options)

    def follow() -> None:
        errors.append(abs((atoms.get_stress() - reference.get_stress(atoms))[:3].mean()))
        dynamics.externalstress = -rate * dynamics.nsteps * units.GPa

    dynamics.attach(follow)
    outcome = Guard(strain_tolerance=STRAIN).run(dynamics, 1000)
    return outcome.step, max(errors[: outcome.step], default=0.0) / units.GPa


def main(seeds: list[int]) -> None:
    for system in SYSTEMS:
        heated = []
        steady = []
        for seed in seeds:
            both = cached(f"guard-{system.name}-{seed}", partial(records, system, seed))
            calculator = system.calculator(seed)
            for kept, runs in zip((heated, steady), both, strict=True):
                kept += [(run, stops(calculator, run)) for run in runs]
        worst = np.array([run.errors.max() for run, _ in steady])
        print(
            f"{system.name}: {np.sum(worst <= 1)} of {len(worst)} unguarded steady runs stay under "
            f"1 eV/Å (worst {worst.max():.3f})"
        )
        for index, tolerance in enumerate(TOLERANCES):
            reached = np.array([run.errors[: own[index]].max(initial=0) for run, own in heated])
            good = [
                own[index] == len(run.frames)
                for run, own in steady
                if run.errors.max() < tolerance / 3
            ]
            print(
                f"  tolerance {tolerance}: {np.sum(reached <= tolerance)} of {len(heated)} heated "
                f"runs stop in time (target 90%), the median at "
                f"{np.median(reached) / tolerance:.2f} of it (0.1); {sum(good)} of {len(good)} "
                "runs under a third of it finish (90%)"
            )
    for system in (COPPER, ALLOY):
        for stress in (True, False):
            ends = [squeezed(system, seeds[0], stress, rate) for rate in (0.05, -0.02)]
            print(
                f"{system.name}, {'with' if stress else 'without'} stress labels, "
                "squeezed and stretched:",
                *(f"step {step}, {error:.2f} GPa off (target 2);" for step, error in ends),
            )


if __name__ == "__main__":
    main([int(seed) for seed in sys.argv[1:]] or [0, 1, 2])
