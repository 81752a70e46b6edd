"""Train an IB-UQ potential on copper, and watch its confidence fall as one atom is pushed away."""

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT

from ase_uq import IBUQPotential, UncertainCalculator, read_dataset, split

rng = np.random.default_rng(0)
structures = []
for _ in range(120):
    atoms = bulk("Cu", a=rng.uniform(3.55, 3.7), cubic=True).repeat((2, 2, 1))
    atoms.rattle(rng.uniform(0.02, 0.12), rng=rng)
    atoms.calc = EMT()  # in the place of DFT
    structures.append(atoms)

training, calibration = split(read_dataset(structures), (0.7, 0.3))
potential = IBUQPotential(seed=0).fit(training, max_steps=400)
calc = UncertainCalculator(potential).calibrate(calibration, training=training)

print("shift (Å)  confidence  force bar (eV/Å)  true error")
for shift in (0.1, 0.3, 0.5, 0.7, 0.9):
    atoms = bulk("Cu", cubic=True).repeat(2)
    atoms.positions[0] += shift * np.array([1, 1, 0]) / 2**0.5
    atoms.calc = calc
    confidence = calc.get_property("confidence", atoms)[0]
    bar = calc.get_property("force_uncertainty", atoms)[0]
    error = np.linalg.norm(atoms.get_forces()[0] - EMT().get_forces(atoms)[0])
    print(f"{shift:9} {confidence:11.2f} {bar:17.3f} {error:11.3f}")
