"""A wrapped calculator keeps its bars only while it is the one that was calibrated."""

import numpy as np
import pytest
import torch
from ase.calculators.emt import EMT
from wrappers import Hidden, lennard_jones, wrapped

from ase_uq import (
    AseUqWarning,
    CalculatorPotential,
    InputError,
    ModelFileError,
    NotCalibratedError,
    UncertainCalculator,
)


@pytest.mark.parametrize("other", [{"weight": 1.12}, {"head": "b"}])
def test_weights_that_the_hash_misses_are_told_by_behaviour(alloy_sets, tmp_path, other):
    wrapped(Hidden(), alloy_sets).save(path := tmp_path / "model.uq")
    assert UncertainCalculator.load(path, calculator=Hidden()).calibrated
    with pytest.raises(ModelFileError, match=r"other weights or settings.*forces by"):
        UncertainCalculator.load(path, calculator=Hidden(**other))


def test_a_noisy_calculator_is_still_itself(alloy_sets, tmp_path):
    wrapped(Hidden(noise=0.003), alloy_sets).save(tmp_path / "model.uq")
    assert UncertainCalculator.load(
        tmp_path / "model.uq", calculator=Hidden(noise=0.0031)
    ).calibrated


@pytest.mark.parametrize(
    "change",
    [
        lambda own: setattr(own, "head", "b"),
        lambda own: torch.nn.init.constant_(own.predictor.model.weight, 1.32),
    ],
)
def test_such_a_change_in_place_gives_new_forces_and_no_bars(alloy_sets, change):
    calc = wrapped(inner := Hidden(), alloy_sets)
    atoms = alloy_sets[2][0]
    before = calc.get_forces(atoms)
    change(inner)
    np.testing.assert_allclose(calc.get_forces(atoms), 1.2 * before, 1e-6)
    with pytest.raises(NotCalibratedError, match="changed after"):
        calc.get_property("uncertainty", atoms)


def test_new_parameters_give_new_forces(alloy_sets):
    calc = wrapped(inner := lennard_jones(), alloy_sets)
    atoms = alloy_sets[2][0]
    before = calc.get_forces(atoms)
    inner.set(epsilon=0.8)
    np.testing.assert_allclose(calc.get_forces(atoms), 4 * before)


def test_offsets_outlive_a_setting_that_voids_the_bars(alloy_sets, tmp_path):
    calc = wrapped(lennard_jones(), alloy_sets)
    atoms = alloy_sets[2][0]
    energy, bar = (calc.get_property(name, atoms) for name in ("energy", "uncertainty"))
    calc.set(neighbors=5)
    with pytest.warns(AseUqWarning, match="without error bars"):
        calc.save(tmp_path / "model.uq")
    loaded = UncertainCalculator.load(tmp_path / "model.uq", calculator=lennard_jones())
    assert (loaded.get_potential_energy(atoms), loaded.calibrated) == (energy, False)
    loaded.set(alpha=0.01)
    with pytest.raises(InputError, match="too few"):
        loaded.set(neighbors=10)
    with pytest.warns(AseUqWarning, match="without error bars"):
        loaded.save(tmp_path / "model.uq")
    loaded = UncertainCalculator.load(tmp_path / "model.uq", calculator=lennard_jones())
    loaded.set(neighbors=10, alpha=0.1)
    assert loaded.get_property("uncertainty", atoms) == bar


def test_an_equivariant_layer_is_refused(alloy_sets):
    class Vectors(EMT):
        def __init__(self):
            super().__init__()
            self.model = torch.nn.ModuleList([torch.nn.Identity(), torch.nn.Identity()])

        def calculate(self, *arguments):
            super().calculate(*arguments)
            scalars = np.tanh(np.outer(self.results["energies"], np.arange(1, 61)))
            self.model[0](torch.tensor(np.c_[scalars, 0.1 * self.results["forces"]]))
            self.model[1](torch.tensor(scalars))

    with pytest.raises(InputError, match=r"'model\.0' is not invariant"):
        wrapped(Vectors(), alloy_sets, layer="model.0")
    assert wrapped(Vectors(), alloy_sets, layer="model.1").calibrated


def test_two_wrappers_of_one_calculator_keep_their_results_apart(copper):
    class Charged(EMT):
        def calculate(self, atoms, *arguments):
            super().calculate(atoms, *arguments)
            self.results["free_energy"] += 10 * atoms.info.get("charge", 0)

    shared = Charged()
    first = CalculatorPotential(shared)
    second = CalculatorPotential(shared)
    ion = copper.copy()
    ion.info["charge"] = 1
    energies = [
        own.predict(a).energy for own, a in ((first, copper), (second, ion), (first, copper))
    ]
    assert energies[0] == energies[2] == pytest.approx(energies[1] - 10)
