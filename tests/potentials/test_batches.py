"""Pretrained networks in batches, against their packages' own calculators."""

import numpy as np
import pytest
from ase import Atoms
from networks import assert_batches_match, mixed_structures

from ase_uq import CalculatorPotential, InputError

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="module", params=["chgnet", pytest.param("sevennet", marks=pytest.mark.slow)])
def potential(request):
    pytest.importorskip({"sevennet": "sevenn"}.get(request.param, request.param))
    return CalculatorPotential(request.param)


def test_a_batch_gives_what_single_calls_do(potential, monkeypatch):
    fingerprint = potential.fingerprint
    frames = mixed_structures()
    assert_batches_match(potential, frames)
    monkeypatch.setattr(potential.tunable(), "batch_sizes", {"cpu": 50})
    assert_batches_match(potential, frames[:4])
    assert potential.fingerprint == fingerprint
    assert potential.predict_all([]) == []
    with pytest.raises(InputError, match="does not know Og"):
        potential.predict_all([frames[0], Atoms("Og")])


def test_other_latents_and_changed_calculators_keep_their_results(potential):
    atoms = mixed_structures()[3]
    calculator = potential.calculator
    plain = CalculatorPotential(calculator, layer="gmp")
    assert plain.predict_all([atoms])[0].latents is None
    assert plain.all_latents([atoms])[0].shape == (2, 32)

    class Shifted(type(calculator)):
        def calculate(self, *arguments):
            super().calculate(*arguments)
            self.results["free_energy"] = self.results["energy"] = self.results["energy"] + 1

    shifted = object.__new__(Shifted)
    vars(shifted).update(vars(calculator), results={})
    found = CalculatorPotential(shifted).predict_all([atoms])[0]
    assert found.energy == pytest.approx(potential.predict(atoms).energy + 1, abs=1e-4)


def test_the_convolution_and_its_derivatives_are_those_of_e3nn():
    o3 = pytest.importorskip("e3nn.o3")
    torch = pytest.importorskip("torch")
    from ase_uq.potentials.pretrained.networks.convolution import Convolution

    paths = [(0, 1, 0), (1, 0, 1), (1, 1, 2), (1, 1, 3)]
    product = o3.TensorProduct(
        "3x0e + 2x1o",
        "0e + 1o",
        "3x1o + 2x1o + 2x0e + 2x2e",
        [(*path, "uvu", True) for path in paths],
        shared_weights=False,
    ).double()
    ends = np.array([[0, 1], [0, 2], [1, 1]])
    inputs = [
        torch.randn(shape, dtype=torch.double, requires_grad=True)
        for shape in ((3, 9), (6, 4), (3, 9))
    ]
    convolution = Convolution(product, torch.double)
    receivers, senders = torch.tensor(np.concatenate([ends, ends[:, ::-1]]).T)
    messages = product(inputs[0][senders], inputs[1], inputs[2].repeat(2, 1))
    expected = messages.new_zeros(3, 27).index_add(0, receivers, messages)
    torch.testing.assert_close(convolution(*inputs, ends), expected)
    for check in (torch.autograd.gradcheck, torch.autograd.gradgradcheck):
        assert check(lambda *own: convolution(*own, ends), inputs)
