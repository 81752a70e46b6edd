"""The order of the cell vectors changes no result, label or training target."""

import numpy as np
import pytest
from ase.build import bulk, fcc111
from ase.calculators.emt import EMT
from ase.calculators.fd import calculate_numerical_stress
from ase.calculators.mixing import SumCalculator

from ase_uq import CalculatorPotential, Potential, Prediction, check_potential
from ase_uq.potentials.pretrained.presets import packaged_calculator
from ase_uq.reference.running import run_job


class SignedEMT(EMT):
    """Divides by a signed volume, as CHGNet does."""

    def calculate(self, *arguments, **options):
        super().calculate(*arguments, **options)
        if "stress" in self.results:
            self.results["stress"] = self.results["stress"] * self.atoms.cell.handedness


def left_handed(atoms):
    swapped = atoms.copy()
    swapped.cell = atoms.cell[[1, 0, 2]]
    assert swapped.cell.handedness == -1
    return swapped


@pytest.mark.parametrize(
    "plain", [bulk("CuAg", "rocksalt", a=4.7), fcc111("Cu", (1, 1, 3), a=3.4, vacuum=4)]
)
def test_a_wrapped_calculator_and_an_oracle_give_the_energys_slope(plain, tmp_path):
    atoms = left_handed(plain)
    atoms.rattle(0.05)
    atoms.calc = EMT()
    slope = calculate_numerical_stress(atoms, 1e-5)
    assert abs(slope).max() > 0.01
    wrapped = CalculatorPotential(SumCalculator([SignedEMT()])).predict_with_stress(atoms)
    labels = run_job(SignedEMT, atoms, tmp_path, None).labels
    for found in (vars(wrapped), labels):
        np.testing.assert_allclose(found["stress"], slope, atol=1e-6)
        np.testing.assert_allclose(found["forces"], atoms.get_forces(), atol=1e-9)
    assert atoms.cell.handedness == -1


def test_check_potential_finds_a_signed_volume():
    class Signed(Potential):
        properties = ("energy", "forces", "stress")

        def predict(self, atoms):
            atoms = atoms.copy()
            atoms.calc = SignedEMT()
            energy = atoms.get_potential_energy()
            stress = atoms.get_stress()
            return Prediction(energy, np.ones((len(atoms), 1)), atoms.get_forces(), stress=stress)

    (fault,) = check_potential(Signed())
    assert "left-handed cell gives other stress" in fault


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["chgnet", "sevennet"])
def test_packaged_models_and_their_training_take_either_hand(name):
    salt = bulk("NaCl", "rocksalt", a=5.3)
    salt.rattle(0.05)
    salt.calc = packaged_calculator(name)
    expected = salt.get_stress()
    potential = CalculatorPotential(name)
    atoms = left_handed(salt)
    network = potential.tunable()
    trained_on = network.forward([network.graph(atoms)], training=True).virials[0].detach()
    np.testing.assert_allclose(trained_on.diag() / salt.cell.volume, expected[:3], atol=1e-4)
    for found in (potential.predict_with_stress(atoms), *potential.complete_all([atoms])):
        np.testing.assert_allclose(found.stress, expected, atol=1e-4)
    assert expected[0] < -0.01
