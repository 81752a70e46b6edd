"""The trained SingleNN in NumPy: atom energies, their gradient and latents, in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from ase_uq.potentials.gmp_snn.inputs import InputMap, element_codes
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs
from ase_uq.runtime.devices import torch_device
from ase_uq.runtime.threads import one_blas_thread

Inputs = InputMap | LearnedInputs
LINEAR_SHARE = 0.1
"""Scales the linear path, so that one learning rate suits it and the layers."""
_ROOM_BELOW, _ROOM_ABOVE = 1.0, 5.0


@dataclass(frozen=True)
class Weights:
    """What training changes. With inputs x and SiLU activations, an atom's energy in eV is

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
    """Return random weights that predict nearly zero."""
    layers = [
        np.vstack([rng.normal(0, 0.8 / math.sqrt(rows), (rows, columns)), np.zeros(columns)])
        for rows, columns in pairwise([inputs.size, *hidden, 1])
    ]
    layers[-1] *= 0.1
    codes = element_codes(inputs.descriptor)
    embedding = codes @ rng.normal(0, 0.5 / math.sqrt(codes.shape[1]), (codes.shape[1], hidden[0]))
    return Weights(tuple(layers), embedding, np.zeros(inputs.size), unit)


class NetworkOutput(NamedTuple):
    energies: np.ndarray
    """(N,) in eV."""
    latents: np.ndarray
    """The last hidden activations, (N, D)."""
    gradient: np.ndarray
    """Each energy's derivative by its atom's features, (N, F); empty unless asked for."""


class _Parts(NamedTuple):
    centres: Any
    matrices: Any
    biases: Any
    output: Any
    linear: Any


class Network:
    """Evaluates `Weights` on raw features, with the centring and projection folded in."""

    def __init__(self, inputs: Inputs, weights: Weights) -> None:
        first, *middle, last = (np.asarray(layer, dtype=float) for layer in weights.layers)
        self._parts = _Parts(
            inputs.centres,
            [inputs.project(first[:-1]), *(layer[:-1] for layer in middle)],
            [first[-1] + weights.embedding, *(layer[-1] for layer in middle)],
            weights.unit * last[:-1, 0],
            weights.unit * LINEAR_SHARE * inputs.project(np.asarray(weights.linear, dtype=float)),
        )
        self._offset = float(weights.unit * last[-1, 0])

    def __call__(
        self, numbers: np.ndarray, features: np.ndarray, gradient: bool, device: str = "cpu"
    ) -> NetworkOutput:
        if device != "cpu":
            return self.by_torch(numbers, features, gradient, device)
        with one_blas_thread:
            return self._block(np, self._parts, numbers, features, gradient)

    def along_latents(
        self, numbers: np.ndarray, features: np.ndarray, weights: np.ndarray
    ) -> NetworkOutput:
        """Return the latents, and the gradient of weights times latents, not of the energy."""
        with one_blas_thread:
            return self._block(np, self._parts, numbers, features, True, weights)

    def by_torch(
        self, numbers: np.ndarray, features: np.ndarray, gradient: bool, device: str
    ) -> NetworkOutput:
        """The same arithmetic, in float64 on a torch device."""
        import torch

        move = partial(torch.tensor, device=torch_device(device))
        parts = (list(map(move, p)) if isinstance(p, list) else move(p) for p in self._parts)
        output = self._block(torch, _Parts(*parts), move(numbers), move(features), gradient)
        return NetworkOutput(*(values.cpu().numpy() for values in map(torch.as_tensor, output)))

    def _block(
        self,
        library: Any,
        parts: _Parts,
        numbers: Any,
        features: Any,
        gradient: bool,
        weights: Any = None,
    ) -> NetworkOutput:
        hidden = centred = features - parts.centres[numbers]
        slopes = []
        for matrix, bias in zip(parts.matrices, parts.biases, strict=True):
            hidden = hidden @ matrix
            hidden += bias[numbers] if bias.ndim == 2 else bias
            logistic = library.tanh(0.5 * hidden)  # which cannot overflow
            logistic += 1
            logistic *= 0.5
            hidden *= logistic
            if gradient:
                slope = 1 - logistic
                slope *= hidden
                slope += logistic
                slopes.append(slope)
        energies = hidden @ parts.output + centred @ parts.linear + self._offset
        if not gradient:
            return NetworkOutput(energies, hidden, hidden[:, :0])
        back = parts.output if weights is None else weights
        for matrix, slope in zip(parts.matrices[::-1], slopes[::-1], strict=True):
            slope *= back
            back = slope @ matrix.T
        if weights is None:
            back += parts.linear
        return NetworkOutput(energies, hidden, back)


def saturated(energies: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """Level off energies (N,) far outside their training ``ranges`` (N, 2); also return the slope.

    A hole in the network then has a bottom, a few eV down, instead of feeding an explosion.
    """
    inside = np.minimum(
        np.maximum(energies, ranges[:, 0] - _ROOM_BELOW), ranges[:, 1] + _ROOM_ABOVE
    )
    excess = energies - inside
    if not excess.any():
        return energies, 1.0
    room = np.where(excess < 0, _ROOM_BELOW, _ROOM_ABOVE)
    bend = np.tanh(excess / room)
    return inside + room * bend, 1 - bend**2
