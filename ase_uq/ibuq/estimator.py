"""The scikit-learn base class of `IBUQRegressor` and `IBUQDeepONet`.

It checks settings and data, standardises the data, runs the training loop, and saves and loads
models. The networks themselves are in `encoder.py` and in the two subclasses.
"""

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
from ase_uq.errors import NotFittedError as AseUqNotFittedError
from ase_uq.ibuq.density import INPUT_DENSITY
from ase_uq.ibuq.encoder import Decoder, Encoder
from ase_uq.ibuq.nets import arrays_of, minimise, mixup, restore, seeded
from ase_uq.runtime.threads import one_torch_thread
from ase_uq.storage.archive import Archive
from ase_uq.storage.files import PathLike

MAX_INPUTS = 20_000
"""The most columns that x may have. The density of the inputs holds square matrices this wide."""
MAX_STANDARD_SCORE = 1e6
"""Inputs are clipped to this many standard deviations. The confidence is 0 long before that."""
CONSTANT_COLUMN = 1e-12
"""A column counts as constant if its standard deviation is at most this share of its mean."""
# The subclasses describe each of these settings.
_INTEGER_RANGES = {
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
"""The lowest and the highest allowed value of each setting that is a whole number."""
_REAL_RANGES = {
    "beta": (0.0, 1e6),
    "tau": (1.0, 1e6),
    "mixup": (0.0, 1e6),
    "learning_rate": (1e-12, 1e6),
}
"""The same for the other settings."""
_VALUES_AT_ONCE = 2**22
"""A prediction is split so that no layer holds many more values than this, to bound memory."""
_TYPICAL_LAYER_WIDTH = 64
"""The width that is assumed for that layer, unless there are more outputs."""


class NotFittedError(AseUqNotFittedError, exceptions.NotFittedError):
    """An estimator was used before `fit`. Both this package's and scikit-learn's error catch it."""


class Scaling(nn.Module):
    """Standardises data by the mean and the standard deviation of each column."""

    mean: Tensor
    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(size, dtype=torch.float64))
        self.register_buffer("scale", torch.ones(size, dtype=torch.float64))

    def fit(self, values: np.ndarray, axis: int | None = 0) -> Tensor:
        """Measure the values (n, size), and return them standardised, as float32.

        With ``axis=None``, all columns share one mean and one standard deviation.
        """
        mean = values.mean(axis=axis)
        scale = values.std(axis=axis)
        self.mean[:] = torch.tensor(mean)
        self.scale[:] = torch.tensor(np.where(scale > CONSTANT_COLUMN * abs(mean), scale, 1.0))
        return self(values).float()

    def forward(self, values: np.ndarray) -> Tensor:
        """Return the values (n, size) standardised and clipped, as float64."""
        standard = (torch.from_numpy(np.array(values)) - self.mean) / self.scale
        return standard.clamp(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE)


class Model(nn.Module):
    """Everything that is fitted and saved: the two networks, and the scalings of x and y."""

    def __init__(self, encoder: Encoder, decoder: nn.Module, outputs: int) -> None:
        super().__init__()
        self.encoder = encoder
        self.decoder = decoder
        self.inputs = Scaling(encoder.anchors.shape[1])
        self.outputs = Scaling(outputs)


@contextmanager
def as_input_errors() -> Iterator[None]:
    """Turn the ValueError of a scikit-learn check inside the block into an `InputError`."""
    try:
        yield
    except ValueError as error:
        raise InputError(str(error)) from None


class Estimator(BaseEstimator):
    """An information-bottleneck (IB-UQ) model with scikit-learn's interface.

    A subclass stores its settings in ``__init__``, offers ``fit`` and ``predict``, and implements
    `_archive`, `_untrained_model`, `_fit_scalings` and `_targets_and_decoder`.
    """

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
    _warm_up_share = 0.0
    """The share of the training steps over which β, the weight of the penalty, rises from 0."""

    def confidence(self, x: Any) -> np.ndarray:
        """Return the confidence (n,) of each input: near 1 on the data, and 0 far from them."""
        inputs = self._standardised_inputs(x)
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
        return cls._archive().read(path, cls._from_file_content)

    @classmethod
    def _from_file_content(cls, header: dict[str, Any], arrays: dict[str, np.ndarray]) -> Self:
        estimator = cls(**header["settings"])
        settings = estimator._checked_settings()
        shapes = header["shapes"]
        if len(arrays["inputs.mean"]) != shapes["inputs"] or shapes["inputs"] > MAX_INPUTS:
            raise ValueError("its shapes disagree")
        with seeded(0):  # so that loading leaves the caller's random state alone
            model = estimator._untrained_model(shapes).double()
        restore(model, arrays)
        estimator.model_ = model
        estimator.shapes_ = shapes
        estimator._fitted_with = settings
        estimator.n_features_in_ = shapes["inputs"]
        if header["feature_names"] is not None:
            estimator.feature_names_in_ = np.array(header["feature_names"], dtype=object)
        return estimator

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "model_")

    @classmethod
    def _archive(cls) -> Archive:
        """Return the format of this class's files."""
        raise NotImplementedError

    def _untrained_model(self, shapes: dict[str, Any]) -> Model:
        """Return a model with random weights, for data of these shapes."""
        raise NotImplementedError

    def _fit_scalings(self, model: Model, x: np.ndarray, y: np.ndarray) -> tuple[Tensor, Tensor]:
        """Fit the model's scalings, and return the standardised data."""
        raise NotImplementedError

    def _targets_and_decoder(self, model: Model, y: Tensor, rows: Tensor) -> tuple[Tensor, Decoder]:
        """Return the targets of a training step on these rows, and the decoder for them."""
        raise NotImplementedError

    def _checked_settings(self) -> dict[str, Any]:
        """Return the settings, checked, as JSON values, with the seed that applies."""
        settings = self.get_params()
        random_state = settings.pop("random_state")
        if isinstance(random_state, Integral):
            settings["seed"] = random_state
        elif random_state is not None:
            settings["seed"] = check_random_state(random_state).randint(2**31)
        return {name: _checked_setting(name, value) for name, value in settings.items()}

    def _train(self, x: Any, y: np.ndarray, shapes: dict[str, Any], **buffers: np.ndarray) -> None:
        """Fit to inputs (n, size) and checked outputs (n, outputs). A failure changes nothing.

        ``buffers`` are copied into the decoder's buffers of the same names before training.
        """
        settings = self._checked_settings()
        values = self._checked_training_inputs(x, len(y))
        shapes = shapes | {"inputs": values.shape[1]}
        with seeded(settings["seed"]):
            model = self._untrained_model(shapes)
            for name, content in buffers.items():
                model.decoder.get_buffer(name).copy_(torch.tensor(content))
            inputs, outputs = self._fit_scalings(model, values, y)
            model.encoder.prepare(inputs, min(INPUT_DENSITY.flow_steps, self.max_steps))
            self._minimise_loss(model, inputs, outputs)
        validate_data(self, x, dtype=np.float64)  # records the number and the names of the columns
        self.model_ = model.double()
        self.shapes_ = shapes
        self._fitted_with = settings

    def _checked_training_inputs(self, x: Any, target_count: int) -> np.ndarray:
        # The check records the columns in the estimator that it is given, so it gets a spare one.
        with as_input_errors():
            values = validate_data(type(self)(), x, dtype=np.float64, ensure_min_samples=2)
        if len(values) != target_count:
            raise InputError(f"x has {len(values)} rows and y has {target_count}")
        if values.shape[1] > MAX_INPUTS:
            raise InputError(f"x has {values.shape[1]:,} columns; the limit is {MAX_INPUTS:,}")
        return values

    def _minimise_loss(self, model: Model, inputs: Tensor, outputs: Tensor) -> None:
        """Train the encoder and the decoder on random batches of the standardised data."""

        def loss(done: float) -> Tensor:
            rows = torch.randint(len(inputs), (self.batch_size,))
            targets, decoder = self._targets_and_decoder(model, outputs, rows)
            warm_up = done / self._warm_up_share if done < self._warm_up_share else 1
            mixed_inputs, mixed_targets = mixup(inputs[rows], targets, self.mixup)
            return model.encoder.loss(mixed_inputs, mixed_targets, decoder, self.beta * warm_up)

        minimise(model, loss, np.arange(self.max_steps) / self.max_steps, self.learning_rate)

    def _require_fit(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted yet; call fit first")

    def _standardised_inputs(self, x: Any) -> Tensor:
        self._require_fit()
        with as_input_errors():
            return self.model_.inputs(validate_data(self, x, dtype=np.float64, reset=False))

    def _mean_and_deviation(
        self, inputs: Tensor, decoder: Decoder, outputs: int
    ) -> list[np.ndarray]:
        """Return the mean and the deviation (n, outputs) in the units of y."""
        encoder = self.model_.encoder
        scaling = self.model_.outputs
        draws = len(encoder.bottleneck.noise)
        rows_at_once = max(1, _VALUES_AT_ONCE // (draws * max(outputs, _TYPICAL_LAYER_WIDTH)))
        with torch.no_grad(), one_torch_thread():
            parts = [
                encoder.mean_and_deviation(part, decoder) for part in inputs.split(rows_at_once)
            ]
        mean, deviation = map(torch.cat, zip(*parts, strict=True))
        return [(mean * scaling.scale + scaling.mean).numpy(), (deviation * scaling.scale).numpy()]


def _checked_setting(name: str, value: Any) -> int | float:
    """Return one setting as a plain int or float, or raise `InputError` if it is out of range."""
    is_integer = name in _INTEGER_RANGES
    low, high = _INTEGER_RANGES[name] if is_integer else _REAL_RANGES[name]
    kind = Integral if is_integer else Real
    if not isinstance(value, kind) or not low <= float(value) <= high:
        what = "a whole number" if is_integer else "a number"
        raise InputError(f"{name} must be {what} from {low:g} to {high:g}, not {value!r}")
    number: Any = value
    return int(number) if is_integer else float(number)
