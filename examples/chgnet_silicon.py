"""Give pretrained CHGNet error bars from DFT results on silicon, then crush a crystal under guard.

    python examples/chgnet_silicon.py my_silicon.extxyz

It needs the ``chgnet`` extra, and 18 or more labelled structures; a hundred are better.
"""

import sys

from ase import units
from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.optimize import FIRE

from ase_uq import CalculatorPotential, Guard, UncertainCalculator, read_dataset

calc = UncertainCalculator(CalculatorPotential("chgnet"))
calc.calibrate(read_dataset(sys.argv[1]))
calc.save("chgnet.uq")

atoms = bulk("Si", cubic=True)
atoms.rattle(0.05, seed=0)
atoms.calc = calc
print(f"Energy: {atoms.get_potential_energy():.3f} ± {calc.get_property('uncertainty'):.3f} eV")
print("Force bars in eV/Å:", calc.get_property("force_uncertainty", atoms).round(2))

crushed = FrechetCellFilter(atoms, scalar_pressure=200 * units.GPa)
outcome = Guard(max_novelty=3).run(FIRE(crushed, logfile=None), steps=100)
print(f"At {atoms.get_volume() / len(atoms):.1f} Å³ an atom, the compression {outcome}")
