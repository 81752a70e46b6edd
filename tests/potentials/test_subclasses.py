"""A subclass that overrides `predict` is heard in every way to predict."""

from dataclasses import replace

import numpy as np
import pytest
from ase.calculators.emt import EMT

from ase_uq import CalculatorPotential, CorrectedPotential, EnsemblePotential, GMPPotential


class Halving:
    def predict(self, atoms):
        prediction = super().predict(atoms)
        return replace(prediction, forces=prediction.forces / 2)


class HalvedGMP(Halving, GMPPotential):
    pass


class HalvedCalculator(Halving, CalculatorPotential):
    pass


class HalvedEnsemble(Halving, EnsemblePotential):
    pass


class HalvedCorrection(Halving, CorrectedPotential):
    pass


def wrapped_emt():
    return CalculatorPotential(EMT())


BUILDERS = {
    "gmp": lambda frames: HalvedGMP().fit(frames, max_steps=3),
    "calculator": lambda frames: HalvedCalculator(EMT()),
    "ensemble": lambda frames: HalvedEnsemble([wrapped_emt(), wrapped_emt()]),
    "correction": lambda frames: HalvedCorrection(wrapped_emt()).fit(frames, max_steps=3),
}


@pytest.mark.filterwarnings("ignore::ase_uq.AseUqWarning")
@pytest.mark.parametrize("name", BUILDERS)
def test_batches_and_stress_go_through_the_overridden_predict(name, alloy_sets):
    potential = BUILDERS[name](alloy_sets[0][:5])
    atoms = alloy_sets[2][0]
    expected = super(Halving, potential).predict(atoms).forces / 2
    assert abs(expected).max() > 0
    completed = [potential.predict_with_stress(atoms), *potential.complete_all([atoms])]
    for prediction in [*potential.predict_all([atoms]), *completed]:
        np.testing.assert_allclose(prediction.forces, expected)
    assert [prediction.stress.shape for prediction in completed] == [(6,), (6,)]
    assert potential.all_latents([atoms])[0].shape[0] == len(atoms)
    assert "predict_all" not in vars(type(potential))
