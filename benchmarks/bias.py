"""Biased MD against plain MD, from acetylacetone's closed form, judged on its dihedral scan (xTB).

Each run may spend 150 labels in 8,000 steps.
"""

import sys
import tempfile

import numpy as np
from common import DATA, report
from corpus.sampling import labelled
from systems import xtb

from ase_uq import ActiveLearner, Guard, read_dataset
from ase_uq.dynamics import Thermostat

KINDS = {"biased, 300 K": (300, 0.3), "plain, 300 K": (300, 0.0), "plain, 1000 K": (1000, 0.0)}


def measure(seed: int) -> dict[str, float]:
    frames = read_dataset(DATA / "molecules/acac_test_dihedral.extxyz.gz")
    scan = labelled([atoms.copy() for atoms in frames], xtb)
    truth = np.array([atoms.get_potential_energy() for atoms in scan])
    results = {}
    for name, (kelvin, bias) in KINDS.items():
        with tempfile.TemporaryDirectory() as folder:
            learner = ActiveLearner(oracle=xtb, directory=folder, seed=seed)
            options = {
                "steps": 8000,
                "max_labels": 150,
                "bias": bias,
                "guard": Guard(tolerance=0.7),
            }
            summary = learner.learn_from_md(Thermostat(kelvin), scan[truth.argmin()], **options)
            errors = [learner.calculator.get_potential_energy(atoms) for atoms in scan] - truth
        results[f"{name}: MAE, eV"] = abs(errors - errors[truth.argmin()]).mean()
        results[f"{name}: labels"] = summary.labels
        print(name, summary, results[f"{name}: MAE, eV"], flush=True)
    return results


if __name__ == "__main__":
    report("bias", measure, sys.argv[1:])
