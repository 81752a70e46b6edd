"""Give GemNet-OC error bars from your own DFT results, and relax under guard.

    python examples/gemnet_oc.py GemNet-OC-S2EF-OC20-All my_slabs.extxyz

The first argument is a published name or a checkpoint file. It needs the ``gemnet`` extra.
"""

import sys

from ase.optimize import LBFGS

from ase_uq import GemNetOCPotential, Guard, UncertainCalculator, read_dataset

checkpoint, data = sys.argv[1:]
*calibration, last = read_dataset(data)

potential = GemNetOCPotential(checkpoint, default_tag=1)
calc = UncertainCalculator(potential, explained_variance=0.9).calibrate(calibration)
calc.save("gemnet.uq")

atoms = last.copy()
atoms.calc = calc
print(f"DFT:       {last.get_potential_energy():.3f} eV")
print(f"GemNet-OC: {atoms.get_potential_energy():.3f} ± {calc.get_property('uncertainty'):.3f} eV")
print("Relaxation", Guard().run(LBFGS(atoms, logfile=None), steps=30, fmax=0.05))
