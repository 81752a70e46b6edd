"""Every value of ``scale=``, and what makes the learned one safe."""

import numpy as np
import pytest
from chance import assert_covers_over_splits
from crepes import ConformalRegressor
from helpers import SEED, with_labels
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from scipy.spatial.transform import Rotation

from ase_uq import InputError, UncertainCalculator, evaluate
from ase_uq.data.properties import BARS, PER_ATOM
from ase_uq.uncertainty import scales
from ase_uq.uncertainty.conformal.baselines import LikelihoodQuantiles, variance_law
from ase_uq.uncertainty.latent.space import Mahalanobis
from ase_uq.uncertainty.scales.learned import PowerLaw

SCALES = [name for name, kind in scales.SCALES.items() if kind.needs != "deviations"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=8)


@pytest.fixture(scope="module", params=SCALES)
def scaled(request, model_paths, alloy_sets):
    calc = UncertainCalculator.load(model_paths("gmp"))
    return calc.calibrate(alloy_sets[1], training=alloy_sets[0], scale=request.param)


def test_each_scale_covers_and_survives_saving(scaled, alloy_sets, tmp_path):
    scaled.save(tmp_path / "model.uq")
    evaluation = evaluate(UncertainCalculator.load(tmp_path / "model.uq"), alloy_sets[2][:30])
    assert evaluation == evaluate(scaled, alloy_sets[2][:30])
    if isinstance(scaled.quantiles, LikelihoodQuantiles):  # it promises no coverage
        found = evaluate(scaled, alloy_sets[2])
        for bar in (found.energy.bar, found.forces.bar):
            assert bar.coverage > 0.7
            assert bar.needed_factor > 1 / 8
    else:
        assert_covers_over_splits(scaled, alloy_sets[1] + alloy_sets[2])
    for quantity in (evaluation.energy, evaluation.forces):
        assert (quantity.bar == quantity.constant_bar) == (
            evaluation.scale == "constant"
            or (evaluation.scale == "element" and quantity is evaluation.energy)
        )


@seeded
@given(seed=st.integers(0, 299), copies=st.integers(1, 3))
def test_bars_ignore_rotation_translation_order_and_replication(scaled, alloy_sets, seed, copies):
    rng = np.random.default_rng(SEED + seed)
    atoms = alloy_sets[2][seed]
    order = rng.permutation(8 * copies)
    turn = Rotation.from_rotvec(rng.normal(size=3)).as_matrix()
    other = atoms.repeat((1, copies, 1))[order]
    other.positions = other.positions @ turn + rng.normal(0, 9, 3)
    other.cell = other.cell @ turn
    for name in BARS:
        expected = scaled.get_property(name, atoms)
        if name in PER_ATOM:
            expected = np.tile(expected, copies)[order]
        factor = copies if name == "uncertainty" else 1
        np.testing.assert_allclose(scaled.get_property(name, other), factor * expected, 1e-6)


@pytest.mark.parametrize("alpha", [0.05, 0.1, 0.32])
def test_the_papers_intervals_agree_with_crepes(calc, alloy_sets, alpha):
    calc.calibrate(alloy_sets[1], scale="latent", energy_score="total", alpha=alpha)

    def column(name, frames):
        return np.array([calc.get_property(name, atoms) for atoms in frames])

    frames = alloy_sets[1]
    test = alloy_sets[2][:20]
    residuals = [atoms.get_potential_energy() for atoms in frames] - column("energy", frames)
    peer = ConformalRegressor().fit(residuals, sigmas=column("latent_distance", frames))
    energies = column("energy", test)
    bars = column("uncertainty", test)
    expected = peer.predict_int(energies, column("latent_distance", test), confidence=1 - alpha)
    np.testing.assert_allclose(np.c_[energies - bars, energies + bars], expected, atol=1e-10)


def test_the_default_is_learned_only_with_enough_data_and_is_then_sharper(calc, alloy_sets):
    forces = evaluate(calc, alloy_sets[2]).forces
    assert calc.calibration.method == "learned"
    assert forces.bar.pinball_loss < 0.8 * forces.constant_bar.pinball_loss
    assert calc.calibrate(alloy_sets[1][:89]).calibration.method == "latent"
    with pytest.raises(InputError, match="2 more are set aside to fit the error scale"):
        calc.calibrate(alloy_sets[1][:10], scale="learned")


def test_the_learned_scale_never_sees_the_structures_that_set_its_quantile(calc, alloy_sets):
    scored = calc.calibration.errors.energy_errors
    before = calc.calibration.scale.arrays()
    frames = []
    for atoms in alloy_sets[1]:
        label = atoms.get_potential_energy()
        is_scored = abs(abs(calc.get_potential_energy(atoms) - label) - scored).min() < 1e-12
        frames.append(
            with_labels(atoms, energy=label + 10 * is_scored, forces=atoms.get_forces() + is_scored)
        )
    calc.calibrate(frames)
    assert calc.calibration.errors.energy_errors.min() > 9
    np.testing.assert_equal(calc.calibration.scale.arrays(), before)


@seeded
@given(seed=st.integers(0, 1000), trend=st.floats(-2, 2))
def test_a_learned_law_never_shrinks_with_distance_whatever_it_was_shown(seed, trend):
    rng = np.random.default_rng(SEED + seed)
    groups = np.zeros(200, int)
    distances = rng.lognormal(0, 0.4, (200, 3))
    errors = rng.exponential(size=200) * distances[:, 0] ** trend
    law = PowerLaw.fitted(distances, groups, np.eye(119)[groups], errors)
    for column in range(3):
        path = np.ones((200, 3))
        path[:, column] = np.geomspace(1e-3, 1e4, 200)
        logs = np.log(law.scales(path, groups, law.levels[groups]))
        assert np.diff(logs).min() >= 0
        assert logs[-1] - logs[-2] == pytest.approx(np.log(1e7) / 199 * (column == 0), abs=1e-9)


def test_a_learned_law_finds_known_powers():
    rng = np.random.default_rng(SEED)
    groups = np.zeros(100_000, int)
    distances = rng.lognormal(0, 0.4, (100_000, 3))
    errors = rng.exponential(size=100_000) * distances[:, 1] ** 1.5 * distances[:, 2] ** 0.5
    law = PowerLaw.fitted(distances, groups, np.eye(119)[groups], errors)
    np.testing.assert_allclose(law.powers, [0, 1.5, 0.5], atol=0.07)


def test_the_likelihood_fit_finds_a_known_variance():
    rng = np.random.default_rng(SEED)
    distances = rng.uniform(0.1, 4, 200_000)
    errors = rng.normal(0, np.sqrt(0.3 + 2 * distances**2))
    np.testing.assert_allclose(variance_law(errors**2, distances), (0.3, 2), rtol=0.06)


def test_the_mahalanobis_distance_agrees_with_scipy():
    rng = np.random.default_rng(SEED)
    points = rng.normal(size=(5000, 6)) @ (np.eye(6) + 0.3 * rng.normal(size=(6, 6)))
    queries = 3 * rng.normal(size=(9, 6))
    inverse = np.linalg.inv(np.cov(points.T))
    expected = cdist(queries, [points.mean(axis=0)], "mahalanobis", VI=inverse)[:, 0]
    found = Mahalanobis([points])(queries, np.zeros(9, int))
    np.testing.assert_allclose(found, np.hypot(expected, 1), rtol=2e-3)
