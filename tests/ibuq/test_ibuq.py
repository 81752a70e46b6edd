"""The parts of IB-UQ that know nothing of atoms."""

import subprocess
import sys

import numpy as np
import pytest
import torch
from chance import RISK
from helpers import SEED
from scipy import stats
from sklearn.exceptions import NotFittedError
from sklearn.utils.estimator_checks import check_estimator

from ase_uq import InputError, ModelFileError
from ase_uq.ibuq import IBUQDeepONet, IBUQRegressor
from ase_uq.ibuq.bottleneck import Bottleneck
from ase_uq.ibuq.deeponet import harmonic_features
from ase_uq.ibuq.density import WideDensity
from ase_uq.ibuq.nets import mixup, seeded

GRID = np.linspace(0, 1, 20)


def wave(count, seed):
    rng = np.random.default_rng(SEED + seed)
    x = rng.uniform(-1, 1, (count, 2))
    return x, 50 + 10 * np.sin(2 * x[:, 0]) * x[:, 1] + rng.normal(0, 0.5, count)


def antiderivatives(count, seed, frequencies=(1, 2, 3)):
    weights = np.random.default_rng(SEED + seed).normal(size=(count, 3))
    k = np.c_[list(frequencies)]
    return weights @ np.cos(k * GRID), weights @ (np.sin(k * GRID) / k)


@pytest.fixture(scope="module")
def regressor():
    return IBUQRegressor(max_steps=700, seed=SEED).fit(*wave(400, 0))


@pytest.fixture(scope="module")
def operator():
    return IBUQDeepONet(max_steps=700, seed=SEED).fit(*antiderivatives(500, 0))


@pytest.mark.slow
def test_the_deviation_is_honest_on_the_data_and_grows_away_from_them(regressor):
    x, y = wave(500, 1)
    mean, near = regressor.predict(x, return_std=True)
    assert np.sqrt(np.mean((mean - y) ** 2)) < 1
    assert np.mean(abs(mean - y) < 2 * near) > 0.9
    for shift in (10, 1e3, 1e30):
        assert regressor.predict(x + shift, return_std=True)[1].min() > 2 * near.mean()
        assert regressor.confidence(x + shift).max() == 0
    assert regressor.confidence(x).mean() > 0.3


@pytest.mark.slow
def test_an_operator_is_learned_and_doubted_on_rougher_functions(operator):
    x, y = antiderivatives(100, 1)
    mean, near = operator.predict(x, return_std=True)
    assert np.sqrt(np.mean((mean - y) ** 2)) < 0.1 * y.std()
    assert np.mean(abs(mean - y) < 2 * near) > 0.9
    rough = antiderivatives(100, 1, (9, 14, 20))[0]
    assert operator.predict(rough, return_std=True)[1].mean() > 5 * near.mean()
    np.testing.assert_allclose(operator.predict(x, points=GRID[3:5]), mean[:, 3:5])


def test_the_flow_keeps_volume_and_samples_at_its_temperature():
    with seeded(SEED):
        u = torch.randn(2000, 2)
        density = WideDensity(2, tau=9.0, couplings=2)
        density.fit(torch.stack([u[:, 0], u[:, 0] ** 2 + 0.3 * u[:, 1]], dim=1), steps=150)
        for point in u[:5]:
            jacobian = torch.autograd.functional.jacobian(density.flow(), point)
            assert float(torch.linalg.det(jacobian)) == pytest.approx(1, abs=1e-4)
        squares = density(density.sample(2000))[1] / 9
    assert stats.kstest(squares.numpy(), "chi2", (2,)).pvalue > RISK


def test_the_penalty_is_the_gaussian_divergence_when_the_marginal_is_normal():
    with seeded(SEED):
        options = {"couplings": 0, "draws": 8, "first_logit": 0.0}
        bottleneck = Bottleneck([WideDensity(1, 4.0, 0)], 2, 4, **options)
        code = torch.tensor([1.5, -0.5])
        confidence = torch.tensor([0.9, 0.3])
        penalty = bottleneck.penalty(code.expand(50_000, 2), confidence.expand(50_000, 2))
    normal = torch.distributions.Normal
    exact = torch.distributions.kl_divergence(
        normal(confidence * code, 1 - confidence), normal(0, 1)
    )
    assert float(penalty) == pytest.approx(float(exact.sum()), abs=0.02)


def test_mixup_blends_inputs_and_outputs_alike():
    with seeded(SEED):
        x = torch.randn(200, 3)
        blended, y = mixup(x, 2 * x[:, :1] + 1, 0.5)
    assert not torch.allclose(blended, x)
    torch.testing.assert_close(y, 2 * blended[:, :1] + 1)


def test_harmonic_features():
    found = harmonic_features(torch.tensor([[0.25]]), 2)[0]
    np.testing.assert_allclose(found, [0.25, 0.5**0.5, 1, 0.5**0.5, 0], atol=1e-6)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.slow
def test_it_keeps_the_conventions_of_scikit_learn():
    small = IBUQRegressor(max_steps=40, couplings=0, learning_rate=0.03, latent_size=2, width=16)
    results = check_estimator(small, on_fail=None)
    assert len(results) > 40
    assert [result["check_name"] for result in results if result["status"] == "failed"] == []


@pytest.mark.parametrize("kind", [IBUQRegressor, IBUQDeepONet])
class TestBoth:
    def test_a_seed_repeats_and_leaves_global_state_alone(self, kind):
        (x, y) = antiderivatives(30, 0)
        state = torch.get_rng_state()
        first, again, other = (kind(max_steps=5, seed=s).fit(x, y).predict(x) for s in (1, 1, 2))
        np.testing.assert_array_equal(first, again)
        assert not np.allclose(first, other)
        assert torch.equal(state, torch.get_rng_state())

    def test_a_saved_model_predicts_the_same(self, kind, tmp_path):
        (x, y) = antiderivatives(30, 0)
        path = tmp_path / "model.uq"
        (model := kind(max_steps=5).fit(x, y)).save(path)
        np.testing.assert_array_equal(kind.load(path).predict(x, True), model.predict(x, True))
        with pytest.raises(ModelFileError, match="holds 'ase-uq IBUQ"):
            (IBUQDeepONet if kind is IBUQRegressor else IBUQRegressor).load(path)

    def test_constant_columns_work_and_bad_input_is_explained(self, kind):
        x, y = antiderivatives(30, 0)
        x[:, 2] = 7
        with pytest.raises(NotFittedError, match="call fit first"):
            kind().predict(x)
        model = kind(max_steps=5).fit(x, y)
        assert np.isfinite(model.predict(x, return_std=True)).all()
        for call, message in (
            (lambda: model.fit(x, y[1:]), "30 rows and y has 29"),
            (lambda: model.fit(x * np.nan, y), "NaN"),
            (lambda: model.fit(x, y + np.inf), "infinity"),
            (lambda: model.predict(x[:, 1:]), "19 features"),
            (lambda: kind(tau=0.5).fit(x, y), "tau must be"),
        ):
            with pytest.raises(InputError, match=message):
                call()


@pytest.mark.slow
def test_it_imports_no_ase():
    script = "import sys; from ase_uq.ibuq import IBUQDeepONet; print('ase' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "False\n"
