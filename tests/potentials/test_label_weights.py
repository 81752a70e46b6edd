"""Training follows the weights that the data state."""

import pytest
from ase.calculators.emt import EMT
from helpers import SEED, energy_mae, force_mae, labelled, with_labels

from ase_uq import (
    CalculatorPotential,
    CorrectedPotential,
    GMPPotential,
    UncertainCalculator,
    read_dataset,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*keep it, not")


def test_weights_are_followed(cases):
    frames = read_dataset(cases / "zero-weight.extxyz")
    test = read_dataset(cases / "copper-test.extxyz")
    frames[0].calc.results["energy"] = 500.0
    frames[0].info["config_energy_weight"] = 0
    potential = GMPPotential(seed=SEED).fit(frames, max_steps=100, batch_size=8)
    assert force_mae(potential, test) < 0.03
    assert energy_mae(potential, test) < 0.02
    twins = [with_labels(frames[1], energy=energy) for energy in (0.0, 1.0)]
    twins[1].info["config_weight"] = 5
    assert GMPPotential(seed=SEED).fit(twins, max_steps=80).predict(frames[1]).energy > 0.9


def test_a_fit_with_a_weightless_energy_is_calibrated_on_its_very_frames(alloy_sets):
    frames = [labelled(atoms, EMT()) for atoms in alloy_sets[0][:12]]
    frames[0].calc.results["energy"] = 500.0
    frames[0].info["config_energy_weight"] = 0
    potential = CorrectedPotential(CalculatorPotential(EMT()), seed=SEED).fit(frames, max_steps=2)
    calibration = UncertainCalculator(potential).calibrate(frames).calibration
    assert calibration.cross_validated
    assert len(calibration.errors) == 11
    assert calibration.errors.energy_errors.max() < 0.1
