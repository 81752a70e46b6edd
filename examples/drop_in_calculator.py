"""Train on a file of labelled structures, then use the model like any ASE calculator.

    python examples/drop_in_calculator.py

EMT stands in for DFT here. It writes copper.extxyz and copper.uq in the present folder.
"""

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.filters import FrechetCellFilter
from ase.io import write
from ase.optimize import BFGS

from ase_uq import GMPPotential, UncertainCalculator, evaluate, read_dataset, split

rng = np.random.default_rng(0)
structures = []
for _ in range(200):
    atoms = bulk("Cu", a=rng.uniform(3.5, 3.75), cubic=True).repeat((2, 2, 1))
    atoms.rattle(rng.uniform(0.01, 0.18), rng=rng)
    atoms.calc = EMT()
    atoms.get_stress()
    structures.append(atoms)
write("copper.extxyz", structures)

training, calibration, test = split(read_dataset("copper.extxyz"), (0.6, 0.2, 0.2), seed=0)
potential = GMPPotential(seed=0).fit(training, max_steps=1000)
calc = UncertainCalculator(potential, alpha=0.1).calibrate(calibration, training=training)
calc.save("copper.uq")
print(evaluate(calc, test).summary())

atoms = bulk("Cu", a=3.7, cubic=True)
atoms.calc = calc = UncertainCalculator.load("copper.uq")
BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=0.001)
print(f"\nRelaxed lattice constant: {atoms.cell[0, 0]:.3f} Å")
print(f"Energy: {atoms.get_potential_energy():.4f} ± {calc.get_property('uncertainty'):.4f} eV")
print(f"EMT:    {EMT().get_potential_energy(atoms):.4f} eV")
force = np.linalg.norm(atoms.get_forces(), axis=1)
bar = calc.get_property("force_uncertainty", atoms)
print(f"Largest force: {force.max():.3f} ± {bar.max():.3f} eV/Å (bars are for 90% coverage)")
print(f"Out of distribution: {calc.get_property('out_of_distribution')}")
