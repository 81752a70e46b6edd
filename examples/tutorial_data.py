"""Write the folder of reference results that docs/tutorial.md starts from.

EMT stands in for DFT, so the labels are model-labelled, and take seconds.
"""

from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from ase.calculators.singlepoint import SinglePointCalculator

rng = np.random.default_rng(0)
crystal = bulk("Cu", a=3.6, cubic=True).repeat(2)


def result(kind: str) -> Atoms:
    atoms = crystal.copy()
    if kind != "bulk":
        if kind == "hop":  # a neighbour on its way into the vacancy
            atoms.positions[1] *= rng.uniform(0.4, 1)
        del atoms[0]
    atoms.set_cell(atoms.cell @ (np.eye(3) + rng.normal(0, 0.008, (3, 3))), scale_atoms=True)
    atoms.rattle(rng.uniform(0.01, 0.13), rng=rng)
    atoms.info["config_type"] = kind
    labels = {name: EMT().get_property(name, atoms) for name in ("energy", "forces", "stress")}
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


Path("my_dft").mkdir(exist_ok=True)
for kind in ("bulk", "vacancy", "hop"):
    ase.io.write(f"my_dft/{kind}.extxyz", [result(kind) for _ in range(100)])
ase.io.write("start.extxyz", crystal)
print("Wrote my_dft/ and start.extxyz")
