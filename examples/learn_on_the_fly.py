"""Learn 2-fluoroethanol during MD, from one structure and no model. Needs the ``xtb`` extra.

    python examples/learn_on_the_fly.py [MAX_LABELS]

It takes a few minutes, and writes the folder fluoroethanol-run. Look at learning-curve.png
and walker-0.extxyz there.
"""

import sys

from ase import units
from ase.build import molecule
from ase.md.langevin import Langevin
from tblite.ase import TBLite

from ase_uq import ActiveLearner

atoms = molecule("CH3CH2OH")
atoms[7].symbol = "F"
atoms.set_distance(0, 7, 1.39, fix=0)


def make_dynamics(atoms):
    return Langevin(atoms, 0.5 * units.fs, temperature_K=500, friction=0.01 / units.fs, fixcm=False)


learner = ActiveLearner(
    oracle=lambda: TBLite(method="GFN2-xTB", verbosity=0),
    directory="fluoroethanol-run",
    callback=lambda row: print(f"step {row['step']:5}: {row['labels']} labels"),
)
max_labels = int(sys.argv[1]) if sys.argv[1:] else 200
summary = learner.learn_from_md(
    make_dynamics, atoms, steps=10_000, max_labels=max_labels, audit_rate=0.003
)
print(summary)
print("The model is", learner.model_path)
