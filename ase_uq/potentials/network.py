"""The trained SingleNN in NumPy: atom energies, their gradient and latents, in float64."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from ase_uq.potentials.inputs import InputMap
from ase_uq.threads import one_blas_thread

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
    inputs: InputMap, hidden: Sequence[int], unit: float, rng: np.random.Generator
) -> Weights:
    """Return random weights that predict nearly zero."""
    layers = [
        np.vstack([rng.normal(0, 0.8 / math.sqrt(rows), (rows, columns)), np.zeros(columns)])
        for rows, columns in pairwise([inputs.descriptor.size, *hidden, 1])
    ]
    layers[-1] *= 0.1
    codes = inputs.element_codes()
    embedding = codes @ rng.normal(0, 0.5 / math.sqrt(codes.shape[1]), (codes.shape[1], hidden[0]))
    return Weights(tuple(layers), embedding, np.zeros(inputs.descriptor.size), unit)


class NetworkOutput(NamedTuple):
    energies: np.ndarray
    """(N,) in eV."""
    latents: np.ndarray
    """The last hidden activations, (N, D)."""
    gradient: np.ndarray
    """Each energy's derivative by its atom's features, (N, F); empty unless asked for."""


class Network:
    """Evaluates `Weights` on raw features, with the centring and projection folded in."""

    def __init__(self, inputs: InputMap, weights: Weights) -> None:
        first, *middle, last = (np.asarray(layer, dtype=float) for layer in weights.layers)
        self._centres = inputs.centres
        self._matrices = [inputs.projection @ first[:-1], *(layer[:-1] for layer in middle)]
        self._biases = [first[-1] + weights.embedding, *(layer[-1] for layer in middle)]
        self._output, self._offset = weights.unit * last[:-1, 0], weights.unit * last[-1, 0]
        self._linear = weights.unit * LINEAR_SHARE * inputs.projection @ weights.linear

    def __call__(self, numbers: np.ndarray, features: np.ndarray, gradient: bool) -> NetworkOutput:
        hidden = centred = features - self._centres[numbers]
        slopes = []
        with one_blas_thread:
            for matrix, bias in zip(self._matrices, self._biases, strict=True):
                hidden = hidden @ matrix
                hidden += bias[numbers] if bias.ndim == 2 else bias
                gate = 1 / (1 + np.exp(-np.maximum(hidden, -100)))
                hidden *= gate
                if gradient:
                    slopes.append(gate + hidden * (1 - gate))
            energies = hidden @ self._output + centred @ self._linear + self._offset
            if not gradient:
                return NetworkOutput(energies, hidden, np.empty(0))
            back = self._output
            for matrix, slope in zip(self._matrices[::-1], slopes[::-1], strict=True):
                back = (back * slope) @ matrix.T
        return NetworkOutput(energies, hidden, back + self._linear)


def saturated(energies: np.ndarray, ranges: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
    """Level off energies (N,) far outside their training ``ranges`` (N, 2); also return the slope.

    A hole in the network then has a bottom, a few eV down, instead of feeding an explosion.
    """
    inside = np.clip(energies, ranges[:, 0] - _ROOM_BELOW, ranges[:, 1] + _ROOM_ABOVE)
    excess = energies - inside
    if not excess.any():
        return energies, 1.0
    room = np.where(excess < 0, _ROOM_BELOW, _ROOM_ABOVE)
    bend = np.tanh(excess / room)
    return inside + room * bend, 1 - bend**2
