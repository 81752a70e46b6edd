"""Teach a QM9 model fluorine, from a pool in which it is rare. Needs the ``qm9`` extra.

    python examples/learn_fluorine.py [TRAINING_STEPS]

It takes about two minutes, and writes the folder fluorine-run. Stop it and start it again as you
like: it goes on where it was.
"""

import sys

import numpy as np

from ase_uq import ActiveLearner, GMPPotential, UncertainCalculator, evaluate
from ase_uq.datasets import qm9

steps = int(sys.argv[1]) if sys.argv[1:] else 3000
molecules = qm9()
molecules = [molecules[index] for index in np.random.default_rng(0).permutation(len(molecules))]
without = [atoms for atoms in molecules if "F" not in atoms.symbols]
with_fluorine = [atoms for atoms in molecules if "F" in atoms.symbols]
training = without[:4000]
calibration = without[4000:4500]
old_test = without[4500:5000]
pool = without[5000:8000] + with_fluorine[:300]
new_test = with_fluorine[300:800]

potential = GMPPotential(seed=0).fit(training, max_steps=steps)
calc = UncertainCalculator(potential).calibrate(calibration, training=training)
print("Before, a fluorinated molecule has a bar of", calc.get_property("uncertainty", new_test[0]))

# With no oracle, the pool's own labels stand in for DFT.
learner = ActiveLearner(
    calc,
    training=training,
    calibration=calibration,
    directory="fluorine-run",
    fit_options={"max_steps": steps // 2},
)
print(learner.learn_from_pool(pool, rounds=3, batch_size=80))
print(sum("F" in atoms.symbols for atoms in learner.labelled), "of them hold fluorine.")
evaluation = evaluate(learner.calculator, new_test)
print(f"\nWith fluorine. {evaluation.summary()}")
print(f"\nWithout. {evaluate(learner.calculator, old_test).summary()}")
