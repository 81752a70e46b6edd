"""Run MD that stops when the error bars grow.

python examples/drop_in_calculator.py   # makes copper.uq
python examples/guarded_md.py
"""

import numpy as np
from ase import units
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin

from ase_uq import Guard, UncertainCalculator

atoms = bulk("Cu", cubic=True).repeat(2)
atoms.calc = UncertainCalculator.load("copper.uq")
guard = Guard(max_force_uncertainty=0.3)

for temperature in (300, 5000):
    dynamics = Langevin(
        atoms,
        2 * units.fs,
        temperature_K=temperature,
        friction=0.01 / units.fs,
        fixcm=False,
        rng=np.random.default_rng(0),
    )
    outcome = guard.run(dynamics, steps=1000, trajectory=f"md_{temperature}K.extxyz", interval=10)
    print(f"{temperature} K: {outcome}")

trusted = outcome.last_trusted
errors = np.linalg.norm(trusted.get_forces() - EMT().get_forces(trusted), axis=1)
print(f"Largest true force error in the last trusted frame: {errors.max():.2f} eV/Å")
