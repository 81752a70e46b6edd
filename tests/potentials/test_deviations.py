"""The potentials with a standard deviation of their own: IB-UQ, ensembles and dropout."""

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress
from chance import assert_covers_over_splits
from helpers import SEED, with_labels
from scipy import stats

from ase_uq import (
    DropoutPotential,
    EnsemblePotential,
    GMPPotential,
    IBUQPotential,
    InputError,
    UncertainCalculator,
    check_potential,
)


@pytest.fixture
def backend():
    return "ibuq"


@pytest.fixture(scope="module", params=[IBUQPotential, EnsemblePotential, DropoutPotential])
def rough(request, alloy_sets):
    training, calibration, _ = alloy_sets
    potential = request.param(seed=SEED).fit(training[:60], max_steps=60)
    return UncertainCalculator(potential).calibrate(calibration, training=training[:60])


def test_recalibrated_deviations_cover(rough, alloy_sets):
    assert rough.calibration.method == "deviation"
    assert_covers_over_splits(rough, alloy_sets[2])
    assert check_potential(rough.potential) == []


def test_every_property_survives_saving_and_batching(rough, alloy_sets, tmp_path):
    rough.save(tmp_path / "model.uq")
    loaded = UncertainCalculator.load(tmp_path / "model.uq")
    frames = alloy_sets[2][:3]
    assert type(loaded.potential) is type(rough.potential)
    for atoms, result in zip(frames, loaded.predict(frames), strict=True):
        for name in rough.implemented_properties:
            expected = rough.get_property(name, atoms)
            np.testing.assert_array_equal(loaded.get_property(name, atoms), expected)
            np.testing.assert_allclose(getattr(result, name), expected, 1e-8, 1e-12)


def test_deviations_are_invariant_and_extensive(rough, alloy_sets):
    atoms = alloy_sets[2][0]
    double = atoms.repeat((1, 2, 1))[::-1]
    double.rotate(50, (1, 2, 3), rotate_cell=True)
    one = rough.potential.deviations(atoms)
    two = rough.potential.deviations(double)
    np.testing.assert_allclose(two.energy, 2 * one.energy, 1e-6)
    np.testing.assert_allclose(two.forces[::-1], np.tile(one.forces, 2), 1e-6)


def test_a_raw_ensemble_bar_is_the_gaussian_interval_of_its_members(water_frames):
    members = [
        GMPPotential(seed=SEED + seed).fit(water_frames[:30], max_steps=20) for seed in range(3)
    ]
    calc = UncertainCalculator(EnsemblePotential(members), scale="raw-deviation", alpha=0.05)
    calc.calibrate(water_frames[30:-1], training=water_frames[:30])
    votes = [member.predict(water_frames[-1]).energy for member in members]
    assert calc.get_potential_energy(water_frames[-1]) == pytest.approx(np.mean(votes))
    expected = stats.norm.ppf(0.975) * np.std(votes, ddof=1)
    assert calc.get_property("uncertainty") == pytest.approx(expected, rel=1e-4)


def test_the_gate_shuts_on_strange_atoms_and_the_forces_stay_conservative(calc, copper):
    usual = calc.get_property("force_deviation")
    assert calc.get_property("confidence").min() > 0.5
    copper.set_distance(0, 1, 1.7)
    assert calc.get_property("confidence")[:2].max() < 0.01
    assert calc.get_property("force_deviation")[:2].min() > 10 * usual.max()
    assert {"confidence", "force_deviation"} <= calc.snapshot().arrays.keys()
    np.testing.assert_allclose(
        copper.get_forces(), calculate_numerical_forces(copper, 1e-5), 0, 1e-5
    )
    np.testing.assert_allclose(copper.get_stress(), calculate_numerical_stress(copper), 1e-5, 1e-6)
    assert np.isfinite(calc.get_property("uncertainty", Atoms("Cu")))


def test_the_bar_is_the_deviation_times_the_quantile(calc, copper):
    factors = calc.get_property("force_uncertainty") / calc.get_property("force_deviation")
    np.testing.assert_allclose(factors, calc.quantiles.forces[29], 1e-5)


def test_the_bottleneck_trains_on_energies_alone(water_frames):
    frames = [with_labels(atoms, energy=atoms.get_potential_energy()) for atoms in water_frames]
    calc = UncertainCalculator(IBUQPotential(seed=SEED).fit(frames[:30], max_steps=100))
    calc.calibrate(frames[30:], training=frames[:30])
    stretched = frames[0].copy()
    stretched.positions *= 1.6
    assert calc.get_property("uncertainty", stretched) > 3 * calc.get_property(
        "uncertainty", frames[0]
    )


def test_misuse_is_explained():
    for make, message in (
        (lambda: UncertainCalculator(GMPPotential(), scale="deviation"), "GMPPotential has none"),
        (lambda: IBUQPotential(tau=0), "tau must be"),
        (lambda: EnsemblePotential([GMPPotential()]), "two or more"),
        (lambda: DropoutPotential(rate=1), "rate must"),
    ):
        with pytest.raises(InputError, match=message):
            make()
