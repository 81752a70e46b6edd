"""`IBUQDeepONet`: learns an operator from one function to another, with a standard deviation.

The input function is given by its values at fixed sensors. The information bottleneck of
`encoder.py` turns those into a latent z. The output function at a point y is then Σ bᵢ(z) tᵢ(y),
where a "branch" network gives the coefficients b and a "trunk" network the basis functions t.
Training, checks and files are those of `estimator.py`.
"""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from sklearn.utils import check_array
from torch import Tensor, nn

from ase_uq.errors import InputError
from ase_uq.ibuq.encoder import Decoder, Encoder
from ase_uq.ibuq.estimator import Estimator, Model, as_input_errors
from ase_uq.ibuq.nets import perceptron
from ase_uq.storage.archive import Archive


@dataclass(frozen=True)
class DeepONetSettings:
    """The choices that are not arguments of `IBUQDeepONet`. They were set by hand."""

    log_deviation_range: tuple[float, float] = (-7.0, 3.0)
    """The bounds on log σ, with σ in standard deviations of the training outputs."""
    draws: int = 32
    """How many samples of the bottleneck's noise a prediction averages over."""
    warm_up_share: float = 0.2
    """The share of the training steps over which the information penalty's weight rises from 0."""


DEEPONET = DeepONetSettings()


def harmonic_features(points: Tensor, order: int) -> Tensor:
    """Return the trunk's inputs: each coordinate y, and sin 2ʰπy and cos 2ʰπy for h < ``order``.

    P points in D dimensions, shape (P, D), give the shape (P, D·(2·order + 1)).
    """
    angles = (points[:, :, None] * math.pi * 2 ** torch.arange(order)).flatten(1)
    return torch.cat([points, angles.sin(), angles.cos()], dim=1)


class BranchAndTrunk(nn.Module):
    """The decoder of a DeepONet: the mean μ and log σ at a point y are each a sum Σ bᵢ(z) tᵢ(y).

    The two have separate sums of ``terms`` terms. ``order`` is that of `harmonic_features`, and
    ``points`` is the shape (P, D) of the training points.
    """

    points: Tensor
    """(P, D): the coordinates of the P points at which the training outputs are given."""

    def __init__(
        self, latent_size: int, width: int, terms: int, order: int, points: tuple[int, int]
    ) -> None:
        super().__init__()
        self.order = order
        self.branch = perceptron(latent_size, width, width, 2 * terms)
        _, dimensions = points
        self.trunk = perceptron(dimensions * (2 * order + 1), width, width, 2 * terms)
        self.register_buffer("points", torch.zeros(points, dtype=torch.float64))

    def to_unit_box(self, points: Tensor) -> Tensor:
        """Rescale points (P, D) so that the training points span [0, 1] along each axis."""
        low, high = self.points.aminmax(dim=0)
        return (points - low) / torch.where(high > low, high - low, 1.0)

    def decoder_at(self, unit_points: Tensor) -> Decoder:
        """Return the function from latents to μ and σ at these points (P, D) of the unit box."""
        basis = self.trunk(harmonic_features(unit_points, self.order))
        mean_basis, deviation_basis = basis.chunk(2, dim=-1)

        def decode(z: Tensor) -> tuple[Tensor, Tensor]:
            mean_coefficients, deviation_coefficients = self.branch(z).chunk(2, dim=-1)
            mean = mean_coefficients @ mean_basis.T
            log_deviation = deviation_coefficients @ deviation_basis.T
            return mean, log_deviation.clamp(*DEEPONET.log_deviation_range).exp()

        return decode


class IBUQDeepONet(Estimator):
    """A DeepONet with a bottleneck in its branch (Guo et al., arXiv:2302.03271).

    Parameters
    ----------
    basis_size
        The number of terms in the sum of branch times trunk.
    harmonics
        The order of the trunk's harmonic features. With 0 it reads the coordinates alone.
    batch_size, batch_points
        How many functions a training step uses, and at how many points of each.

    The other settings are those of `IBUQRegressor`.
    """

    _warm_up_share = DEEPONET.warm_up_share

    def __init__(
        self,
        *,
        beta: float = 0.3,
        tau: float = 4.0,
        latent_size: int = 8,
        width: int = 64,
        basis_size: int = 32,
        harmonics: int = 3,
        couplings: int = 0,
        mixup: float = 0.0,
        max_steps: int = 3000,
        batch_size: int = 64,
        batch_points: int = 128,
        learning_rate: float = 4e-3,
        seed: int = 0,
        random_state: Any = None,
    ) -> None:
        self.beta = beta
        self.tau = tau
        self.latent_size = latent_size
        self.width = width
        self.basis_size = basis_size
        self.harmonics = harmonics
        self.couplings = couplings
        self.mixup = mixup
        self.max_steps = max_steps
        self.learning_rate = learning_rate
        self.batch_size = batch_size
        self.batch_points = batch_points
        self.seed = seed
        self.random_state = random_state

    def fit(self, x: Any, y: Any, points: Any = None) -> Self:
        """Train on input functions (n, sensors) and output functions (n, ...).

        Inputs on a grid, (n, a, b), are flattened. ``points`` (P, D) are the coordinates of the P
        values of one output, in the order of ``y[0].ravel()``. By default each axis of y after the
        first is an even grid from 0 to 1.
        """
        with as_input_errors():
            y = check_array(np.atleast_1d(y), dtype=np.float64, allow_nd=True, input_name="y")
        if points is None:
            points = _even_grid(y.shape[1:])
        points = _checked_points(points)
        if len(points) != y[0].size:
            raise InputError(f"there are {len(points)} points, and {y[0].size} values in each y")
        shapes = {"outputs": list(y.shape[1:]), "dimensions": points.shape[1]}
        with as_input_errors():
            shapes["grid"] = list(np.shape(x)[1:])
        self._train(_flattened(x), y.reshape(len(y), -1), shapes, points=points)
        return self

    def predict(self, x: Any, return_std: bool = False, points: Any = None) -> Any:
        """Return the mean, and with ``return_std`` the standard deviation too.

        Both are shaped like y, or are (n, P) at other ``points`` (P, D).
        """
        inputs = self._standardised_inputs(x)
        network = _decoder_of(self.model_)
        if points is None:
            coordinates = network.points
            shape = self.shapes_["outputs"]
        else:
            coordinates = torch.tensor(_checked_points(points))
            shape = [len(coordinates)]
        dimensions = network.points.shape[1]
        if coordinates.shape[1] != dimensions:
            raise InputError(
                f"points must have {dimensions} coordinates, not {coordinates.shape[1]}"
            )
        with torch.no_grad():
            decoder = network.decoder_at(network.to_unit_box(coordinates))
            results = self._mean_and_deviation(inputs, decoder, len(coordinates))
        mean, deviation = (values.reshape(-1, *shape) for values in results)
        return (mean, deviation) if return_std else mean

    @classmethod
    def _archive(cls) -> Archive:
        return Archive("ase-uq IBUQDeepONet", version=1, suffix=".ibuq")

    def _standardised_inputs(self, x: Any) -> Tensor:
        inputs = super()._standardised_inputs(_flattened(x))
        grid = self.shapes_["grid"]
        if len(grid) > 1 and np.ndim(x) > 2 and list(np.shape(x)[1:]) != grid:
            raise InputError(f"each input must have the shape {tuple(grid)}, not {np.shape(x)[1:]}")
        return inputs

    def _untrained_model(self, shapes: dict[str, Any]) -> Model:
        points_shape = math.prod(shapes["outputs"]), shapes["dimensions"]
        encoder = Encoder(
            shapes["inputs"],
            self.latent_size,
            self.width,
            self.tau,
            self.couplings,
            draws=DEEPONET.draws,
        )
        decoder = BranchAndTrunk(
            self.latent_size, self.width, self.basis_size, self.harmonics, points_shape
        )
        return Model(encoder, decoder, outputs=1)  # one scaling serves all points

    def _fit_scalings(self, model: Model, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        return model.inputs.fit(x), model.outputs.fit(y, axis=None)

    def _targets_and_decoder(self, model: Model, y: Tensor, rows: Tensor) -> tuple[Tensor, Decoder]:
        network = _decoder_of(model)
        columns = torch.randint(y.shape[1], (self.batch_points,))
        unit_points = network.to_unit_box(network.points[columns]).float()
        return y[rows[:, None], columns], network.decoder_at(unit_points)


def _even_grid(shape: tuple[int, ...]) -> np.ndarray:
    """Return the coordinates (P, D) of a grid of this shape that spans [0, 1] along each axis."""
    axes = np.meshgrid(*(np.linspace(0, 1, size) for size in shape), indexing="ij")
    return np.stack(axes, axis=-1).reshape(-1, len(shape))


def _decoder_of(model: Model) -> BranchAndTrunk:
    assert isinstance(model.decoder, BranchAndTrunk)
    return model.decoder


def _flattened(x: Any) -> Any:
    """Return inputs on a grid, (n, a, b, ...), as rows (n, sensors). Others stay as they are."""
    with as_input_errors():
        return np.reshape(x, (len(x), -1)) if np.ndim(x) > 2 else x


def _checked_points(points: Any) -> np.ndarray:
    """Return coordinates, given as (P,) or (P, D), as a new array (P, D) of finite numbers."""
    with as_input_errors():
        values = check_array(
            np.atleast_1d(points), dtype=np.float64, ensure_2d=False, input_name="points"
        )
    return np.array(values).reshape(len(values), -1)
