"""Mean pressure and energy of copper at 600 K, from models that are visibly off.

The models learn from EMT plus a weak Lennard-Jones term. Plain EMT is the reference.
"""

import tempfile
import warnings
from functools import partial

import numpy as np
from ase import Atoms, units
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.calculators.mixing import SumCalculator
from common import cached, trained
from corpus.sampling import labelled
from properties import crystal

from ase_uq import GMPPotential, UncertainCalculator, thermal_average
from ase_uq.dynamics import langevin

KELVIN = 600
MODELS = 5
DRAWS = 4


def observable(atoms: Atoms) -> list[float]:
    """Return the pressure in GPa and the energy in eV."""
    return [-atoms.get_stress()[:3].mean() / units.GPa, atoms.get_potential_energy()]


def run(calculator: object, count: int, seed: int) -> list[Atoms]:
    atoms = crystal()
    atoms.calc = calculator
    (dynamics := langevin(atoms, KELVIN, 5, 0.03, np.random.default_rng(seed))).run(100)
    return [atoms.copy() for _ in range(count) if dynamics.run(8)]


def skewed() -> SumCalculator:
    return SumCalculator([EMT(), LennardJones(sigma=2.5, epsilon=0.003, rc=4.8, smooth=True)])


def main() -> None:
    frames = cached("averages-reference", lambda: labelled(run(EMT(), 2000, 99), EMT))
    truth = np.mean(list(map(observable, frames)), axis=0)
    rows = []
    for seed in range(MODELS):
        own = cached(
            f"averages-{seed}", lambda s=seed: labelled([a.copy() for a in frames[s::25]], skewed)
        )
        potential = trained("averages", GMPPotential(seed=seed), own[20:], max_steps=400)[0]
        calculator = UncertainCalculator(potential).calibrate(own[:20], own[20:])
        for draw in range(DRAWS):
            path = run(calculator, 200, 10 * seed + draw)
            average = partial(thermal_average, calculator, path, observable, temperature=KELVIN)
            with tempfile.TemporaryDirectory() as folder:
                corrected = average(oracle=EMT, labels=30, seed=draw, directory=folder)
            rows.append(
                [abs(average().value - truth), abs(corrected.value - truth), corrected.uncertainty]
            )
    for name, (before, after, bars) in zip(
        ("pressure", "energy"), np.transpose(rows, (2, 1, 0)), strict=True
    ):
        print(
            f"{name}: {np.sum(after <= bars)} of {len(rows)} covered (target 80%); the mean error "
            f"goes from {before.mean():.3g} to {after.mean():.3g} (half), "
            f"under a bar of {bars.mean():.3g}"
        )


if __name__ == "__main__":
    warnings.simplefilter("once")
    main()
