"""The surface energy of Cu(111) from a corrected model, as the slab grows.

    python size_consistency.py [MODEL]

The base is a Lennard-Jones potential, and the labels are EMT's for 12 rattled crystals. MODEL is a
file that an earlier release made from that base, and is measured too.

Target: under 0.01 J/m² between 32 and 64 layers, and parts beyond the cutoff add up.
"""

import sys

import numpy as np
from ase import Atoms, units
from ase.build import bulk, fcc111
from ase.calculators.calculator import BaseCalculator
from ase.calculators.emt import EMT
from ase.calculators.lj import LennardJones
from ase.cluster import Icosahedron

from ase_uq import CalculatorPotential, CorrectedPotential, UncertainCalculator, read_dataset

LAYERS = (4, 8, 16, 32, 64)


def pairs() -> LennardJones:
    return LennardJones(sigma=2.33, epsilon=0.15, rc=6, smooth=True)


def crystals(count: int, seed: int) -> list[Atoms]:
    rng = np.random.default_rng(seed)
    frames = []
    for _ in range(count):
        atoms = bulk("Cu", cubic=True, a=rng.uniform(3.55, 3.67)) * 2
        atoms.rattle(rng.uniform(0.02, 0.1), rng=rng)
        atoms.calc = EMT()
        atoms.get_stress()
        frames += read_dataset([atoms])
    return frames


def measure(title: str, calculator: BaseCalculator) -> None:
    energy = calculator.get_potential_energy
    found = []
    for layers in LAYERS:
        slab = fcc111("Cu", (1, 1, layers), a=3.6, vacuum=8)
        excess = energy(slab) - layers * energy(bulk("Cu", a=3.6))
        found.append(excess / units.J / (2 * slab.cell.area(2) / units.m**2))
    large, small = (Icosahedron("Cu", shells) for shells in (3, 2))
    small.translate([25, 0, 0])
    gap = energy(large + small) - energy(large) - energy(small)
    print(
        f"{title}: {', '.join(f'{own:.3f}' for own in found)} J/m² for {LAYERS} layers; the last "
        f"two differ by {abs(found[-1] - found[-2]):.0e}; two distant clusters by {abs(gap):.0e} eV"
    )


if __name__ == "__main__":
    measure("EMT", EMT())
    measure("base", pairs())
    potential = CorrectedPotential(CalculatorPotential(pairs())).fit(crystals(12, 0), max_steps=60)
    measure("corrected", UncertainCalculator(potential))
    for path in sys.argv[1:]:
        measure(path, UncertainCalculator.load(path, calculator=pairs()))
