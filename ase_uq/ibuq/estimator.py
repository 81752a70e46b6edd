"""What the regressor and the DeepONet share: checks, scaling, the training loop and files."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager
from numbers import Integral, Real
from typing import Any, Self

import numpy as np
import torch
from sklearn import exceptions
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import validate_data
from torch import Tensor, nn

from ase_uq.errors import InputError
from ase_uq.errors import NotFittedError as OwnNotFittedError
from ase_uq.ibuq.density import FLOW_STEPS
from ase_uq.ibuq.encoder import Decoder, Encoder
from ase_uq.ibuq.nets import arrays_of, minimise, mixup, restore, seeded
from ase_uq.runtime.threads import one_torch_thread
from ase_uq.storage.archive import Archive
from ase_uq.storage.files import PathLike

MAX_INPUTS = 20_000
FARTHEST = 1e6
"""Deviations from the training mean. The gate is long shut there, so inputs are clipped to it."""
_WHOLE = {
    "latent_size": (1, 256),
    "width": (1, 4096),
    "couplings": (0, 32),
    "basis_size": (1, 1024),
    "harmonics": (0, 16),
    "batch_size": (1, 10**6),
    "batch_points": (1, 10**6),
    "max_steps": (1, math.inf),
    "seed": (0, 2**32 - 1),
}
_LEAST = {"beta": 0.0, "tau": 1.0, "mixup": 0.0, "learning_rate": 1e-12}
_VALUES_AT_ONCE = 2**22


class NotFittedError(OwnNotFittedError, exceptions.NotFittedError):
    """Both this project's error and scikit-learn's."""


class Scaling(nn.Module):
    """The mean and standard deviation of each column."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(size, dtype=torch.float64))

    def fit(self, values: np.ndarray, axis: int | None = 0) -> Tensor:
        """Measure the values (n, size), or with no ``axis`` all as one; return them as float32."""
        mean = values.mean(axis=axis)
        scale = values.std(axis=axis)
        self.mean[:] = torch.tensor(mean)
        self.scale[:] = torch.tensor(np.where(scale > 1e-12 * abs(mean), scale, 1.0))
        return self(values).float()

    def forward(self, values: np.ndarray) -> Tensor:
        standard = (torch.from_numpy(np.array(values)) - self.mean) / self.scale
        return standard.clamp(-FARTHEST, FARTHEST)


class Model(nn.Module):
    """Everything that is fitted."""

    def __init__(self, encoder: Encoder, decoder: nn.Module, outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.inputs = Scaling(encoder.anchors.shape[1])
        self.outputs = Scaling(outputs)


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Make the refusals of scikit-learn's checks this project's own."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


class Estimator(BaseEstimator):
    """Subclasses hold the settings, and give `_build` and `_batch`."""

    beta: float
    mixup: float
    batch_size: int
    max_steps: int
    learning_rate: float
    seed: int
    random_state: Any
    model_: Model
    shapes_: dict[str, Any]
    """JSON values that, with the settings, fix the shape of every array."""
    _warm_up = 0.0
    """The share of the steps over which β rises."""

    def confidence(self, x: Any) -> np.ndarray:
        """Return the mean of m for each input (n,): near 1 on the data, and 0 far from them."""
        inputs = self._inputs(x)
        with torch.no_grad():
            return self.model_.encoder.bottleneck.confidence(inputs).mean(dim=1).numpy()

    def save(self, path: PathLike) -> None:
        """Write the fitted model to one file, which holds no code."""
        self._require_fit()
        names = getattr(self, "feature_names_in_", None)
        header = {
            "settings": self._fitted_with,
            "shapes": self.shapes_,
            "feature_names": None if names is None else list(names),
        }
        self._archive().write(path, header, arrays_of(self.model_))

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Open a file that `save` wrote."""

        def build(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
            estimator = cls(**header["settings"])
            settings = estimator._settings()
            shapes = header["shapes"]
            if len(arrays["inputs.mean"]) != shapes["inputs"] or shapes["inputs"] > MAX_INPUTS:
                raise ValueError("its shapes disagree")
            with seeded(0):
                model = estimator._build(shapes).double()
            restore(model, arrays)
            estimator.model_ = model
            estimator.shapes_ = shapes
            estimator._fitted_with = settings
            estimator.n_features_in_ = shapes["inputs"]
            if header["feature_names"] is not None:
                estimator.feature_names_in_ = np.array(header["feature_names"], dtype=object)
            return estimator

        return cls._archive().read(path, build)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @classmethod
    def _archive(cls) -> Archive:
        raise NotImplementedError

    def _build(self, shapes: dict[str, Any]) -> Model:
        """Return an untrained model."""
        raise NotImplementedError

    def _scaled(self, model: Model, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        """Fit the model's scalings, and return the standardised data."""
        raise NotImplementedError

    def _batch(self, model: Model, y: Tensor, rows: Tensor) -> tuple[Tensor, Decoder]:
        """Return the targets of one step, and the decoder that predicts them."""
        raise NotImplementedError

    def _settings(self) -> dict[str, Any]:
        """Return the settings, checked, as JSON values, with the seed that applies."""
        settings = self.get_params()
        if (state := settings.pop("random_state")) is not None:
            drawn = not isinstance(state, Integral)
            settings["seed"] = check_random_state(state).randint(2**31) if drawn else state
        for name, value in settings.items():
            low, high = _WHOLE.get(name) or (_LEAST[name], 1e6)
            kind = Integral if name in _WHOLE else Real
            if not isinstance(value, kind) or not low <= float(value) <= high:
                what = "a whole number" if name in _WHOLE else "a number"
                raise InputError(f"{name} must be {what} from {low:g} to {high:g}, not {value!r}")
        return {name: (int if name in _WHOLE else float)(settings[name]) for name in settings}

    def _train(self, x: Any, y: np.ndarray, shapes: dict[str, Any], **buffers: np.ndarray) -> None:
        """Fit to inputs (n, size) and checked outputs (n, outputs); a failure changes nothing."""
        settings = self._settings()
        with as_input_errors():
            values = validate_data(type(self)(), x, dtype=np.float64, ensure_min_samples=2)
        if len(values) != len(y):
            raise InputError(f"x has {len(values)} rows and y has {len(y)}")
        if values.shape[1] > MAX_INPUTS:
            raise InputError(f"x has {values.shape[1]:,} columns; the limit is {MAX_INPUTS:,}")
        shapes = shapes | {"inputs": values.shape[1]}
        with seeded(settings["seed"]):
            model = self._build(shapes)
            for name, content in buffers.items():
                model.decoder.get_buffer(name).copy_(torch.tensor(content))
            inputs, outputs = self._scaled(model, values, y)
            model.encoder.prepare(inputs, min(FLOW_STEPS, self.max_steps))

            def loss(done: float) -> Tensor:
                rows = torch.randint(len(inputs), (self.batch_size,))
                targets, decoder = self._batch(model, outputs, rows)
                beta = self.beta * (done / self._warm_up if done < self._warm_up else 1)
                return model.encoder.loss(*mixup(inputs[rows], targets, self.mixup), decoder, beta)

            minimise(model, loss, np.arange(self.max_steps) / self.max_steps, self.learning_rate)
        validate_data(self, x, dtype=np.float64)  # records the columns
        self.model_ = model.double()
        self.shapes_ = shapes
        self._fitted_with = settings

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")

    def _inputs(self, x: Any) -> Tensor:
        self._require_fit()
        with as_input_errors():
            return self.model_.inputs(validate_data(self, x, dtype=np.float64, reset=False))

    def _moments(self, inputs: Tensor, decoder: Decoder, outputs: int) -> list[np.ndarray]:
        """Return the mean and the deviation (n, outputs) in the units of y."""
        encoder = self.model_.encoder
        scaling = self.model_.outputs
        rows = max(1, _VALUES_AT_ONCE // (len(encoder.bottleneck.noise) * max(outputs, 64)))
        with torch.no_grad(), one_torch_thread():
            parts = [encoder.moments(part, decoder) for part in inputs.split(rows)]
        mean, deviation = map(torch.cat, zip(*parts, strict=True))
        return [(mean * scaling.scale + scaling.mean).numpy(), (deviation * scaling.scale).numpy()]
