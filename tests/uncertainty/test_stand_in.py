"""A correction of format 2 that stands in for its base, after it has been loaded."""

from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import FIXTURES, SEED, labelled

from ase_uq import AseUqWarning, UncertainCalculator
from ase_uq.potentials.adapted.correction import Correction
from ase_uq.uncertainty.file import MODEL
from ase_uq.uncertainty.upgrade import StandIn

STRENGTH = 0.75


@pytest.fixture
def calculator(tmp_path):
    header, arrays = MODEL.read(FIXTURES / "models-2/corrected.uq", lambda *contents: contents)
    header["potential"]["settings"]["form"] = [0.0, STRENGTH, 0.5]
    header["calibration"] = None
    replace(MODEL, version=2).write(tmp_path / "old.uq", header, arrays)
    with pytest.warns(AseUqWarning, match="stands in for its base"):
        return UncertainCalculator.load(tmp_path / "old.uq")


@pytest.fixture
def frames():
    rng = np.random.default_rng(SEED)
    crystals = [bulk("Cu", cubic=True) for _ in range(5)]
    for atoms in crystals:
        atoms.rattle(0.08, rng=rng)
    return [labelled(atoms, EMT()) for atoms in crystals]


def assert_stands_in(potential, atoms):
    of_network = potential.correction.network.predict(atoms).forces
    of_base = potential.base.predict(atoms).forces
    expected = STRENGTH * of_network + (1 - STRENGTH) * of_base
    np.testing.assert_allclose(potential.predict(atoms).forces, expected, atol=1e-5)


def test_it_is_the_same_when_saved_again(calculator, frames, tmp_path):
    calculator.save(tmp_path / "again.uq")
    again = UncertainCalculator.load(tmp_path / "again.uq").potential
    assert again.fingerprint == calculator.potential.fingerprint
    assert_stands_in(again, frames[0])


def test_it_trains_on_as_it_is_until_a_restart(calculator, frames):
    potential = calculator.potential
    potential.retrain(frames, [0], max_steps=3)
    assert type(potential.correction) is StandIn
    assert_stands_in(potential, frames[0])
    potential.retrain(frames, [0], restart=True, max_steps=3)
    assert type(potential.correction) is Correction
