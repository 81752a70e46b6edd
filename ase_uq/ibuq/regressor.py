"""`IBUQRegressor`: a mean and a standard deviation for tabular data."""

from __future__ import annotations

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


class GaussianDecoder(nn.Module):
    """From latents (..., k) to the mean and the standard deviation (..., outputs)."""

    def __init__(self, latent_size: int, width: int, outputs: int) -> None:
        super().__init__()
        self.layers = perceptron(latent_size, width, width, 2 * outputs)

    def forward(self, z: Tensor) -> tuple[Tensor, Tensor]:
        mean, raw = self.layers(z).chunk(2, dim=-1)
        return mean, nn.functional.softplus(raw) + 1e-3


class IBUQRegressor(MultiOutputMixin, RegressorMixin, Estimator):
    """Regression whose deviation grows away from the data (Guo et al., arXiv:2302.03271).

    Inputs and outputs are standardised inside. The deviation includes the noise of the labels.

    Parameters
    ----------
    beta
        The weight of the information penalty. More closes the gate nearer to the data.
    tau
        The penalty acts on inputs with this many times the variance of the data.
    latent_size, width
        The size of the code, and of the two hidden layers of each network.
    couplings
        Layers of the GIN that models the inputs. With none, it is a Gaussian.
    mixup
        The α of Mixup. About 0.005 helps with a few dozen points; 0 turns it off.
    max_steps, batch_size, learning_rate
        For Adam, with cosine decay.
    seed, random_state
        Fix the whole fit. The second is scikit-learn's name, and wins if it is given.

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
        with as_input_errors():
            y = check_array(
                [y] if np.isscalar(y) else y, dtype=np.float64, ensure_2d=False, input_name="y"
            )
        self._train(x, y.reshape(len(y), -1), {"outputs": list(y.shape[1:])})
        return self

    def predict(self, x: Any, return_std: bool = False) -> Any:
        """Return the mean, shaped like y, and with ``return_std`` the standard deviation too."""
        inputs = self._inputs(x)
        moments = self._moments(inputs, self.model_.decoder, len(self.model_.outputs.mean))
        mean, deviation = (values.reshape(-1, *self.shapes_["outputs"]) for values in moments)
        return (mean, deviation) if return_std else mean

    @classmethod
    def _archive(cls) -> Archive:
        return Archive("ase-uq IBUQRegressor", version=1, suffix=".ibuq")

    def _build(self, shapes: dict[str, Any]) -> Model:
        (outputs,) = shapes["outputs"] or [1]
        encoder = Encoder(
            shapes["inputs"], self.latent_size, self.width, self.tau, self.couplings, draws=256
        )
        return Model(encoder, GaussianDecoder(self.latent_size, self.width, outputs), outputs)

    def _scaled(self, model: Model, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        return model.inputs.fit(x), model.outputs.fit(y)

    def _batch(self, model: Model, y: Tensor, rows: Tensor) -> tuple[Tensor, Decoder]:
        return y[rows], model.decoder
