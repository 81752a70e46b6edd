"""The neural network of the built-in potential, on compiled kernels, for prediction.

One network serves all elements, as in the SingleNN architecture. It maps an atom's F features to
its energy, and its last hidden layer gives the D latents. The module `gradients` holds the same
network in the form that is trained.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ase_uq.gmp.matrices import in_panels, multiply
from ase_uq.gmp.simd import lanes
from ase_uq.potentials.gmp_snn.inputs import InputMap, element_codes
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs
from ase_uq.runtime.compiling import compiled, vectorised
from ase_uq.runtime.devices import torch_device

Inputs = InputMap | LearnedInputs
LINEAR_SHARE = 0.1
"""The linear path adds the inputs straight to the energy. This factor scales it, so that one
learning rate suits it and the layers."""
_TAYLOR = np.array([1 / math.factorial(power) for power in range(13, 0, -1)])
"""The coefficients of the series of eˣ - 1, highest power first, for `_activate`."""


@dataclass(frozen=True)
class NetworkSettings:
    """The size of the first weights, and the limits on the output. They were set by hand."""

    weight_gain: float = 0.8
    """The standard deviation of a layer's first weights, times the root of its input count."""
    output_gain: float = 0.1
    """A further factor on the last layer, so that a new network predicts nearly zero."""
    embedding_gain: float = 0.5
    """Like ``weight_gain``, for the map from an element's code to the first layer."""
    margin_below: float = 1.0
    """eV. An atom's energy is left as it is down to this far below its training range. Further down
    it levels off, and falls by at most this much more."""
    margin_above: float = 5.0
    """eV. The same above the training range."""


NETWORK = NetworkSettings()


@dataclass(frozen=True)
class Weights:
    """The trained weights. With inputs x and SiLU activations, an atom's energy in eV is

        unit · (layers(x, Z) + LINEAR_SHARE · x · linear)

    Each layer is (inputs + 1, outputs), with its bias as the last row; the last has one output.
    ``embedding`` (119, first width) is added to the first layer's output, by atomic number.
    """

    layers: tuple[np.ndarray, ...]
    embedding: np.ndarray
    linear: np.ndarray
    unit: float


def initial_weights(
    inputs: Inputs, hidden: Sequence[int], unit: float, rng: np.random.Generator
) -> Weights:
    """Return random weights that predict nearly zero. ``unit`` is the energy unit in eV."""
    layers = []
    for rows, columns in pairwise([inputs.size, *hidden, 1]):
        matrix = rng.normal(0, NETWORK.weight_gain / math.sqrt(rows), (rows, columns))
        layers.append(np.vstack([matrix, np.zeros(columns)]))
    layers[-1] *= NETWORK.output_gain
    codes = element_codes(inputs.descriptor)
    code_size = codes.shape[1]
    scale = NETWORK.embedding_gain / math.sqrt(code_size)
    embedding = codes @ rng.normal(0, scale, (code_size, hidden[0]))
    return Weights(tuple(layers), embedding, np.zeros(inputs.size), unit)


class NetworkOutput(NamedTuple):
    """The network's results for N atoms."""

    energies: np.ndarray
    """(N,) in eV."""
    latents: np.ndarray
    """The last hidden activations, (N, D)."""
    gradient: np.ndarray
    """Each energy's derivative by its atom's features, (N, F); empty unless asked for."""


class _Layer:
    """The map ``values @ matrix + bias``. A bias with several rows is indexed by atomic number."""

    def __init__(self, matrix: np.ndarray, bias: np.ndarray, dtype: Any) -> None:
        self.matrix = matrix
        self.bias = np.atleast_2d(bias)
        self._panels = in_panels(matrix, dtype)
        self._bias = np.zeros((len(self.bias), self._panels[:, 0].size), dtype)
        self._bias[:, : matrix.shape[1]] = bias

    def __call__(self, numbers: np.ndarray, values: np.ndarray) -> np.ndarray:
        out = _affine(numbers, values, self._panels, self._bias)
        return np.ascontiguousarray(out[:, : self.matrix.shape[1]])


class CompiledNetwork:
    """Evaluates `Weights` on raw features, with the centring and projection folded in."""

    def __init__(self, inputs: Inputs, weights: Weights, dtype: Any = np.float64) -> None:
        first, *middle, last = (np.asarray(layer, dtype=float) for layer in weights.layers)
        matrix = inputs.project(first[:-1])
        self._layers = [
            _Layer(matrix, first[-1] + weights.embedding - inputs.centres @ matrix, dtype),
            *(_Layer(layer[:-1], layer[-1], dtype) for layer in middle),
        ]
        linear = weights.unit * LINEAR_SHARE * inputs.project(np.asarray(weights.linear, float))
        self._backward_layers = [
            _Layer(matrix.T, linear, dtype),
            *(_Layer(layer[:-1].T, np.zeros(len(layer) - 1), dtype) for layer in middle),
        ]
        self._offsets = weights.unit * last[-1, 0] - inputs.centres @ linear
        self._output = (weights.unit * last[:-1, 0]).astype(dtype)
        self._linear = linear.astype(dtype)

    def __call__(
        self,
        numbers: np.ndarray,
        features: np.ndarray,
        gradient: bool,
        device: str = "cpu",
        shifts: np.ndarray | None = None,
    ) -> NetworkOutput:
        """Evaluate atoms (N,) with features (N, F), and with ``gradient`` differentiate too.

        ``shifts`` (N, first width) are added to the first layer's sums. They carry the state.
        """
        if device != "cpu":
            return self.by_torch(numbers, features, gradient, device, shifts)
        return self._run(numbers, features, gradient, None, shifts)

    def along_latents(
        self,
        numbers: np.ndarray,
        features: np.ndarray,
        weights: np.ndarray,
        shifts: np.ndarray | None = None,
    ) -> NetworkOutput:
        """Return the latents, and the gradient of weights times latents, not of the energy."""
        return self._run(numbers, features, True, weights, shifts)

    def by_torch(
        self,
        numbers: np.ndarray,
        features: np.ndarray,
        gradient: bool,
        device: str,
        shifts: np.ndarray | None = None,
    ) -> NetworkOutput:
        """Evaluate the same function in float64 on a torch device, such as a GPU."""
        import torch

        to_tensor = partial(torch.tensor, dtype=torch.float64, device=torch_device(device))
        with torch.set_grad_enabled(gradient):
            hidden = inputs = to_tensor(features, requires_grad=gradient)
            for layer in self._layers:
                bias = to_tensor(layer.bias.take(numbers, axis=0, mode="clip"))
                if shifts is not None and layer is self._layers[0]:
                    bias = bias + to_tensor(shifts)
                hidden = torch.nn.functional.silu(hidden @ to_tensor(layer.matrix) + bias)
            energies = hidden @ to_tensor(self._output) + inputs @ to_tensor(self._linear)
            back = torch.autograd.grad(energies.sum(), inputs)[0] if gradient else inputs[:, :0]
        output = (energies + to_tensor(self._offsets[numbers]), hidden, back)
        return NetworkOutput(*(values.detach().cpu().numpy() for values in output))

    def _run(
        self,
        numbers: np.ndarray,
        features: np.ndarray,
        gradient: bool,
        weights: np.ndarray | None,
        shifts: np.ndarray | None,
    ) -> NetworkOutput:
        """Run forward and perhaps back, for the energy or else for ``weights`` · latents."""
        features = np.ascontiguousarray(features, self._linear.dtype)
        hidden = features
        slopes: list[np.ndarray] = []
        for layer in self._layers:
            hidden = layer(numbers, hidden)
            if shifts is not None and not slopes:
                hidden += shifts
            slopes.append(_activate(hidden))
        energies = _dots(hidden, self._output) + _dots(features, self._linear)
        energies += self._offsets[numbers]
        if not gradient:
            return NetworkOutput(energies, hidden, hidden[:, :0])
        back = self._output if weights is None else weights
        for layer, slope in zip(self._backward_layers[::-1], slopes[::-1], strict=True):
            slope *= back
            back = layer(numbers, slope)
        if weights is not None:  # the last product has added the linear path
            back -= self._linear
        return NetworkOutput(energies, hidden, back)


@compiled
def _affine(
    numbers: np.ndarray, values: np.ndarray, panels: np.ndarray, bias: np.ndarray
) -> np.ndarray:
    """Return ``values @ matrix + bias``, for a matrix that `in_panels` has laid out."""
    out = np.empty((len(values), bias.shape[1]), bias.dtype)
    first = np.int64(0)
    for atom in range(len(out)):
        row = min(numbers[atom], len(bias) - 1)
        for k in range(out.shape[1]):
            out[atom, k] = bias[row, k]
    multiply(values, first, panels, first, np.full(1, len(out)), out, first, np.bool_(True))
    return out


@vectorised
def _dots(rows: np.ndarray, vector: np.ndarray) -> np.ndarray:
    """Return ``rows @ vector`` in float64, without waking the threads of BLAS."""
    out = np.empty(len(rows))
    for atom in range(len(rows)):
        total = 0.0
        for k in range(len(vector)):
            total += rows[atom, k] * vector[k]
        out[atom] = total
    return out


@vectorised
def _activate(sums: np.ndarray) -> np.ndarray:
    """Apply SiLU in place, and return its slopes.

    The library's exponential is not vectorised, so e⁻ˣ - 1 is a series for -x/64, whose argument
    is then doubled six times. Beyond |x| = 40 the logistic function is 0 or 1 to rounding. In
    float32, the six highest terms of the series are skipped.
    """
    values = sums.reshape(-1)
    slopes = np.empty(sums.size, sums.dtype)
    real = sums.dtype.type
    for index in range(len(values)):
        x = values[index]
        small = min(max(x, real(-40)), real(40)) * real(-1 / 64)
        expm1 = real(0)
        # A SIMD value has 8 lanes in float64.
        for term in range(0 if lanes(sums) == 8 else 6, len(_TAYLOR)):
            expm1 = (expm1 + real(_TAYLOR[term])) * small
        for _ in range(6):
            expm1 = expm1 * (expm1 + real(2))
        logistic = real(1) / (real(2) + expm1) if x > real(-40) else real(0)
        values[index] = x * logistic
        slopes[index] = logistic + x * logistic * (real(1) - logistic)
    return slopes.reshape(sums.shape)


def saturated(energies: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """Level off energies (N,) far outside their training ``ranges`` (N, 2); also return the slope.

    A false minimum of the network is then only a few eV deep, which keeps MD from exploding.
    """
    lowest = ranges[:, 0] - NETWORK.margin_below
    highest = ranges[:, 1] + NETWORK.margin_above
    inside = np.minimum(np.maximum(energies, lowest), highest)
    excess = energies - inside
    if not excess.any():
        return energies, 1.0
    margin = np.where(excess < 0, NETWORK.margin_below, NETWORK.margin_above)
    squashed = np.tanh(excess / margin)
    return inside + margin * squashed, 1 - squashed**2
