"""True labels are not held back because they are unusual, or because the model is poor."""

import numpy as np
from ase import units
from ase.build import add_adsorbate, bulk, fcc100
from ase.calculators.emt import EMT
from ase.calculators.mixing import LinearCombinationCalculator
from helpers import SEED, labelled

from ase_uq import CalculatorPotential, UncertainCalculator
from ase_uq.reference.checks import Judge
from ase_uq.reference.jobs import Job


def scaled_emt(factor):
    return UncertainCalculator(CalculatorPotential(LinearCombinationCalculator([EMT()], [factor])))


def doubts(frames, model=None):
    return Judge(model).doubts({n: Job(atoms, number=n) for n, atoms in enumerate(frames, 1)})


def walk():
    atoms = bulk("Cu", cubic=True).repeat((2, 1, 1))
    frames = []
    for step in range(6):
        atoms.rattle(0.04, seed=SEED + step)
        frames.append(labelled(atoms.copy(), EMT()))
    return frames


def test_near_energies_show_whether_the_model_or_the_labels_have_the_wrong_sign(monkeypatch):
    # The bonds are made to speak against the labels, as stretched bonds do.
    monkeypatch.setattr("ase_uq.data.label_outliers.bond_correlation", lambda _: (-1.0, 50))
    frames = walk()
    assert doubts(frames, scaled_emt(-1.0)) == {}
    for atoms in frames:
        atoms.calc.results["forces"] *= -1
    causes = doubts(frames, scaled_emt(1.0))
    assert len(causes) == len(frames)
    assert all("wrong sign" in cause for cause in causes.values())


def test_a_smooth_curve_of_stresses_stands_against_a_soft_model():
    frames = [labelled(bulk("Cu", a=a), EMT()) for a in (3.49, 3.585, 3.589, 3.59)]
    assert doubts(frames, scaled_emt(0.3)) == {}
    frames[0].calc.results["stress"][:3] -= 12 * units.GPa
    assert "the stress is" in doubts(frames, scaled_emt(0.3))[1]


def test_a_bound_adatom_is_no_outlier_among_loose_ones():
    frames = []
    for height in (*np.linspace(5.0, 5.5, 6), 0.9, 1.7):
        atoms = fcc100("Cu", (2, 2, 2), vacuum=8)
        add_adsorbate(atoms, "Au", height, "hollow")
        frames.append(labelled(atoms, EMT()))
    assert doubts(frames) == {}
