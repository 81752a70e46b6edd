"""`IBUQRegressor`: neural regression on tabular data, with a standard deviation for each result.

It puts a plain Gaussian decoder behind the information bottleneck of `encoder.py`. Training, checks
and files are those of `estimator.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.utils import check_array
from torch import Tensor, nn

from ase_uq.errors import InputError
from ase_uq.ibuq.encoder import Decoder, Encoder
from ase_uq.ibuq.estimator import Estimator, Model, as_input_errors
from ase_uq.ibuq.nets import perceptron
from ase_uq.storage.archive import Archive


@dataclass(frozen=True)
class RegressorSettings:
    """The choices that are not arguments of `IBUQRegressor`. They were set by hand."""

    smallest_deviation: float = 1e-3
    """The lower bound on σ, in standard deviations of y. It keeps the likelihood finite."""
    draws: int = 256
    """How many samples of the bottleneck's noise a prediction averages over."""


REGRESSOR = RegressorSettings()


class GaussianDecoder(nn.Module):
    """A network from the latent of the bottleneck to a normal distribution of each output."""

    def __init__(self, latent_size: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = perceptron(latent_size, width, width, 2 * outputs)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and the standard deviation (..., outputs) for latents (..., size)."""
        mean, raw_deviation = self.layers(z).chunk(2, dim=-1)
        return mean, nn.functional.softplus(raw_deviation) + REGRESSOR.smallest_deviation


class IBUQRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Regression whose deviation grows away from the data (Guo et al., arXiv:2302.03271).

    Inputs and outputs are standardised inside. The deviation includes the noise of the labels.

    Parameters
    ----------
    beta
        The weight of the penalty on the information that the latent keeps about an input. With
        more, confidence falls nearer to the data.
    tau
        The penalty acts on inputs with this many times the variance of the data.
    latent_size, width
        The size of the code, and of the two hidden layers of each network.
    couplings
        Layers of the volume-preserving flow that models the density of the inputs. With none, that
        density is a Gaussian.
    mixup
        The α of Mixup, which trains on blends of two data points. About 0.005 helps with a few
        dozen points; 0 turns it off.
    max_steps, batch_size, learning_rate
        The settings of the Adam optimiser. The learning rate falls to 0 as a cosine.
    seed, random_state
        Either makes the fit reproducible. The second is scikit-learn's name, and wins if given.

    >>> x = np.linspace(-1, 1, 50)[:, None]
    >>> model = IBUQRegressor(max_steps=200).fit(x, x[:, 0] ** 2)
    >>> mean, deviation = model.predict([[0.5], [9.0]], return_std=True)
    >>> bool(deviation[1] > 2 * deviation[0])
    True
    """

    def __init__(
        self,
        *,
        beta: float = 0.3,
        tau: float = 16.0,
        latent_size: int = 8,
        width: int = 32,
        couplings: int = 2,
        mixup: float = 0.0,
        max_steps: int = 2000,
        batch_size: int = 128,
        learning_rate: float = 3e-3,
        seed: int = 0,
        random_state: Any = None,
    ) -> None:
        self.beta = beta
        self.tau = tau
        self.latent_size = latent_size
        self.width = width
        self.couplings = couplings
        self.mixup = mixup
        self.max_steps = max_steps
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.seed = seed
        self.random_state = random_state

    def fit(self, x: Any, y: Any) -> Self:
        """Train on inputs (n, features) and targets (n,) or (n, outputs)."""
        if y is None:
            raise InputError("this regressor requires y to be passed, but the target y is None")
        if np.isscalar(y):
            y = [y]
        with as_input_errors():
            y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        self._train(x, y.reshape(len(y), -1), {"outputs": list(y.shape[1:])})
        return self

    def predict(self, x: Any, return_std: bool = False) -> Any:
        """Return the mean, shaped like y, and with ``return_std`` the standard deviation too."""
        inputs = self._standardised_inputs(x)
        outputs = len(self.model_.outputs.mean)
        results = self._mean_and_deviation(inputs, self.model_.decoder, outputs)
        mean, deviation = (values.reshape(-1, *self.shapes_["outputs"]) for values in results)
        return (mean, deviation) if return_std else mean

    @classmethod
    def _archive(cls) -> Archive:
        return Archive("ase-uq IBUQRegressor", version=1, suffix=".ibuq")

    def _untrained_model(self, shapes: dict[str, Any]) -> Model:
        (outputs,) = shapes["outputs"] or [1]  # a y of shape (n,) is one output
        encoder = Encoder(
            shapes["inputs"],
            self.latent_size,
            self.width,
            self.tau,
            self.couplings,
            draws=REGRESSOR.draws,
        )
        return Model(encoder, GaussianDecoder(self.latent_size, self.width, outputs), outputs)

    def _fit_scalings(self, model: Model, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        return model.inputs.fit(x), model.outputs.fit(y)

    def _targets_and_decoder(self, model: Model, y: Tensor, rows: Tensor) -> tuple[Tensor, Decoder]:
        return y[rows], model.decoder
