import os
from pathlib import Path

import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

SUPPORT = Path(__file__).parent
ROOT = SUPPORT.parents[1]
FIXTURES = ROOT / "tests" / "fixtures"
SEED = 1000 * int(os.environ.get("ASE_UQ_TEST_SEED", "0"))
"""Added to the seeds of data, training and dynamics. In steps of 1000, no two runs share one."""

each_backend = pytest.mark.parametrize("backend", ["gmp", "ibuq"])


def labelled(atoms, calculator, **overrides):
    """Return a copy with the calculator's results, or the given values, as labels."""
    results = {
        "energy": calculator.get_potential_energy(atoms),
        "forces": calculator.get_forces(atoms),
    }
    if atoms.pbc.all():
        results["stress"] = calculator.get_stress(atoms)
    return with_labels(atoms, **results | overrides)


def with_labels(atoms, **labels):
    copy = atoms.copy()
    copy.calc = SinglePointCalculator(copy, **labels)
    return copy


def force_mae(potential, frames):
    errors = [potential.predict(a).forces - a.get_forces(apply_constraint=False) for a in frames]
    return np.abs(np.concatenate(errors)).mean()


def energy_mae(potential, frames):
    return np.mean([abs(potential.predict(a).energy - a.get_potential_energy()) for a in frames])
