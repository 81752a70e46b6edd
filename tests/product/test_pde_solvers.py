"""The solvers that label the operator benchmarks, against exact and refined solutions."""

import runpy
from types import SimpleNamespace

import numpy as np
from helpers import ROOT, SEED

pdes = SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks/pdes.py")))
X = pdes.GRID[:, None]
T = pdes.GRID


def test_diffusion_of_one_mode_is_exact():
    rate = pdes.DIFFUSION * (2 * np.pi) ** 2
    found = pdes.diffusion_reaction(np.sin(2 * np.pi * X.T), reaction=0)[0]
    np.testing.assert_allclose(
        found, np.sin(2 * np.pi * X) * -np.expm1(-rate * T) / rate, atol=1e-4
    )


def test_reaction_far_from_the_walls_follows_its_riccati_equation():
    root = np.sqrt(pdes.REACTION)
    found = pdes.diffusion_reaction(np.ones((1, 101)))[0, 50]
    np.testing.assert_allclose(found, np.tan(root * T) / root, atol=2e-4)


def test_diffusion_reaction_agrees_with_a_finer_grid():
    sources = pdes.random_functions(5, 0.2, np.random.default_rng(SEED))
    coarse, fine = (pdes.diffusion_reaction(sources, refine) for refine in (1, 4))
    assert np.sqrt(np.mean((coarse - fine) ** 2)) < 5e-4


def test_advection_at_a_linear_speed_is_exact():
    entered = T - np.log1p(X)
    start = (1 + X) * np.exp(-T) - 1
    exact = np.where(entered > 0, np.sin(np.pi * entered / 2), np.sin(np.pi * start))
    np.testing.assert_allclose(pdes.advection(1 + X.T)[0], exact, atol=1e-5)


def test_random_functions_have_their_correlation_length():
    values = pdes.random_functions(80_000, 0.3, np.random.default_rng(SEED))
    expected = np.exp(-0.5 * (pdes.GRID / 0.3) ** 2)
    np.testing.assert_allclose(values[:, 0] @ values / len(values), expected, atol=0.03)
