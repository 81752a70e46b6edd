"""Training follows the weights that the data state."""

import pytest
from helpers import SEED, energy_mae, force_mae, with_labels

from ase_uq import GMPPotential, read_dataset

pytestmark = pytest.mark.filterwarnings("ignore:.*keep it, not")


def test_weights_are_followed(cases):
    frames, test = (
        read_dataset(cases / "zero-weight.extxyz"),
        read_dataset(cases / "copper-test.extxyz"),
    )
    frames[0].calc.results["energy"], frames[0].info["config_energy_weight"] = 500.0, 0
    potential = GMPPotential(seed=SEED).fit(frames, max_steps=100, batch_size=8)
    assert force_mae(potential, test) < 0.03
    assert energy_mae(potential, test) < 0.02
    twins = [with_labels(frames[1], energy=energy) for energy in (0.0, 1.0)]
    twins[1].info["config_weight"] = 5
    assert GMPPotential(seed=SEED).fit(twins, max_steps=80).predict(frames[1]).energy > 0.9
