"""The compiled products and network, against NumPy and torch, and in single precision."""

from dataclasses import replace

import numpy as np
import pytest
from ase.build import bulk
from helpers import SEED

from ase_uq.gmp.matrices import in_panels, multiply
from ase_uq.potentials.gmp_snn.network import CompiledNetwork, initial_weights
from ase_uq.structures.neighbors import find_pairs


def alloy():
    atoms = bulk("Cu", a=3.65, cubic=True).repeat(2)
    atoms.symbols[[1, 9, 20]] = "Ag"
    atoms.rattle(0.06, seed=SEED)
    return atoms.numbers, find_pairs(atoms, 5.5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-13), (np.float32, 1e-5)])
def test_products_of_any_row_count_are_numpys(dtype, tolerance):
    rng = np.random.default_rng(SEED)
    counts = np.arange(15)
    matrices = rng.normal(size=(15, 7, 19))
    values = rng.normal(size=(105, 7)).astype(dtype)
    panels = in_panels(matrices, dtype)
    out = np.ones((106, panels.shape[1] * panels.shape[3]), dtype)
    multiply(values, 0, panels, 0, counts, out, 0, True)
    expected = np.einsum("ri,rio->ro", values, matrices.repeat(counts, axis=0))
    np.testing.assert_allclose(out[:105, :19], 1 + expected, atol=tolerance)
    assert (out[105] == 1).all()


@pytest.mark.parametrize("hidden", [(1,), (13, 30), (64, 64, 64)])
@pytest.mark.parametrize("size", [1, 300])  # the larger goes far into both tails of SiLU
def test_the_network_is_torchs(calc, hidden, size):
    inputs = calc.potential.model.inputs
    (numbers, pairs) = alloy()
    weights = initial_weights(inputs, hidden, 1.0, rng := np.random.default_rng(SEED))
    network = CompiledNetwork(inputs, replace(weights, linear=rng.normal(size=inputs.size)))
    features = size * inputs.expand(numbers, pairs).features
    expected = network.by_torch(numbers, features, True, "cpu")
    for found, own in zip(network(numbers, features, True), expected, strict=True):
        np.testing.assert_allclose(found, own, rtol=1e-10, atol=1e-10 * size)


def test_single_precision_differs_only_by_its_rounding(calc):
    model = calc.potential.model
    single, double = (own.evaluate(*alloy()) for own in (replace(model, dtype=np.float32), model))
    assert not np.array_equal(single[2], double[2])
    for found, own in zip(single, double, strict=True):
        np.testing.assert_allclose(found, own, atol=5e-5)
