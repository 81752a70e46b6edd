"""`IBUQDeepONet`: from a function at fixed sensors to another function, with its deviation."""

from __future__ import annotations

import math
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

LOG_DEVIATIONS = (-7.0, 3.0)


def harmonic_features(points: Tensor, order: int) -> Tensor:
    """Return y, sin 2ʰπy and cos 2ʰπy for h below ``order``: (P, D) becomes (P, D·(2·order+1))."""
    angles = (points[:, :, None] * math.pi * 2 ** torch.arange(order)).flatten(1)
    return torch.cat([points, angles.sin(), angles.cos()], dim=1)


class BranchAndTrunk(nn.Module):
    """(μ, log σ)(y, z) = Σ bᵢ(z) tᵢ(y), with a basis of its own for each of the two."""

    points: Tensor
    """(P, D): where the training outputs are given."""

    def __init__(
        self, latent_size: int, width: int, terms: int, order: int, points: tuple[int, int]
    ) -> None:
        super().__init__()
        self.order = order
        self.branch = perceptron(latent_size, width, width, 2 * terms)
        self.trunk = perceptron(points[1] * (2 * order + 1), width, width, 2 * terms)
        self.register_buffer("points", torch.zeros(points, dtype=torch.float64))

    def unit(self, points: Tensor) -> Tensor:
        """Map the box of the training points to [0, 1] along each axis."""
        low, high = self.points.aminmax(dim=0)
        return (points - low) / torch.where(high > low, high - low, 1.0)

    def at(self, unit_points: Tensor) -> Decoder:
        """Return the decoder for these points (P, D)."""
        for_mean, for_spread = self.trunk(harmonic_features(unit_points, self.order)).chunk(2, -1)

        def decode(z: Tensor) -> tuple[Tensor, Tensor]:
            mean, spread = self.branch(z).chunk(2, dim=-1)
            return mean @ for_mean.T, (spread @ for_spread.T).clamp(*LOG_DEVIATIONS).exp()

        return decode


class IBUQDeepONet(Estimator):
    """A DeepONet with a bottleneck in its branch (Guo et al., arXiv:2302.03271).

    Parameters
    ----------
    basis_size
        Terms in the sum of branch times trunk.
    harmonics
        The order of the trunk's harmonic features. With 0 it reads the coordinates alone.
    batch_size, batch_points
        Functions in a step, and points of each.

    The other settings are those of `IBUQRegressor`.
    """

    _warm_up = 0.2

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
            axes = np.meshgrid(*(np.linspace(0, 1, size) for size in y.shape[1:]), indexing="ij")
            points = np.stack(axes, axis=-1).reshape(-1, y.ndim - 1)
        points = _checked_points(points)
        if len(points) != y[0].size:
            raise InputError(f"there are {len(points)} points, and {y[0].size} values in each y")
        shapes = {"outputs": list(y.shape[1:]), "dimensions": points.shape[1]}
        with as_input_errors():
            shapes["grid"] = list(np.shape(x)[1:])
        self._train(_flat(x), y.reshape(len(y), -1), shapes, points=points)
        return self

    def predict(self, x: Any, return_std: bool = False, points: Any = None) -> Any:
        """Return the mean, and with ``return_std`` the standard deviation too.

        Both are shaped like y, or are (n, P) at other ``points`` (P, D).
        """
        inputs = self._inputs(x)
        decoder = _decoder(self.model_)
        shape = self.shapes_["outputs"]
        where = decoder.points
        if points is not None:
            where = torch.tensor(_checked_points(points))
            shape = [len(where)]
            if where.shape[1] != decoder.points.shape[1]:
                raise InputError(
                    f"points must have {decoder.points.shape[1]} coordinates, not {where.shape[1]}"
                )
        with torch.no_grad():
            moments = self._moments(inputs, decoder.at(decoder.unit(where)), len(where))
        mean, deviation = (values.reshape(-1, *shape) for values in moments)
        return (mean, deviation) if return_std else mean

    @classmethod
    def _archive(cls) -> Archive:
        return Archive("ase-uq IBUQDeepONet", version=1, suffix=".ibuq")

    def _inputs(self, x: Any) -> Tensor:
        inputs = super()._inputs(_flat(x))
        grid = self.shapes_["grid"]
        if len(grid) > 1 and np.ndim(x) > 2 and list(np.shape(x)[1:]) != grid:
            raise InputError(f"each input must have the shape {tuple(grid)}, not {np.shape(x)[1:]}")
        return inputs

    def _build(self, shapes: dict[str, Any]) -> Model:
        points = math.prod(shapes["outputs"]), shapes["dimensions"]
        encoder = Encoder(
            shapes["inputs"], self.latent_size, self.width, self.tau, self.couplings, draws=32
        )
        sizes = self.latent_size, self.width, self.basis_size, self.harmonics
        return Model(encoder, BranchAndTrunk(*sizes, points), 1)

    def _scaled(self, model: Model, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        return model.inputs.fit(x), model.outputs.fit(y, axis=None)

    def _batch(self, model: Model, y: Tensor, rows: Tensor) -> tuple[Tensor, Decoder]:
        decoder = _decoder(model)
        columns = torch.randint(y.shape[1], (self.batch_points,))
        return y[rows[:, None], columns], decoder.at(decoder.unit(decoder.points[columns]).float())


def _decoder(model: Model) -> BranchAndTrunk:
    assert isinstance(model.decoder, BranchAndTrunk)
    return model.decoder


def _flat(x: Any) -> Any:
    with as_input_errors():
        return np.reshape(x, (len(x), -1)) if np.ndim(x) > 2 else x


def _checked_points(points: Any) -> np.ndarray:
    with as_input_errors():
        values = check_array(
            np.atleast_1d(points), dtype=np.float64, ensure_2d=False, input_name="points"
        )
    return np.array(values).reshape(len(values), -1)
