"""The learned inputs of the built-in model during training, with the gradients of their weights.

These weights stay on the CPU, where the kernels run, even if the network is trained on a GPU.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs
from ase_uq.potentials.gmp_snn.radial_weights import RadialWeights
from ase_uq.potentials.training.soap_optimizer import Parameter
from ase_uq.runtime.devices import Arrays
from ase_uq.structures.neighbors import Pairs


@dataclass(frozen=True)
class LearnedInputRates:
    """How the optimiser treats a model with learned inputs. The values were set by hand."""

    radial_rate: float = 1.5
    """The factor on the learning rate for the core of the radial weights."""
    code_rate: float = 0.1
    """The factor on the learning rate for the elements' codes."""
    decay_factor: float = 1.5
    """The factor on the weight decay, since such a model has more freedom."""


LEARNED_RATES = LearnedInputRates()


class _TrainedRadial:
    """A trainable copy of `RadialWeights`. Only the codes of the ``elements`` are trained."""

    def __init__(self, start: RadialWeights, elements: np.ndarray) -> None:
        cpu = Arrays("cpu")
        codes = Parameter(start.codes[:, elements], 0.0, cpu, LEARNED_RATES.code_rate)
        core = Parameter(start.core, LEARNED_RATES.decay_factor, cpu, LEARNED_RATES.radial_rate)
        mixing = Parameter(start.mixing, 0.0, cpu)
        self.parameters = [codes, core, mixing]
        self.weights = RadialWeights(start.codes.astype(np.float32), core.values, mixing.values)
        self._elements = elements

    def update(self) -> None:
        """Copy the latest codes into `weights`. The core and the mixing are trained in place."""
        self.weights.codes[:, self._elements] = self.parameters[0].values

    def gradients(self, present: np.ndarray, by_w: np.ndarray, by_u: np.ndarray) -> list[Any]:
        """Turn derivatives by W, for the ``present`` elements, and by U into the parameters'."""
        by_codes, by_core = self.weights.gradients(present, by_w)
        return [by_codes[:, self._elements], by_core, by_u]

    def result(self) -> RadialWeights:
        """Return a copy of the present weights."""
        self.update()
        return RadialWeights(*map(np.copy, self.weights))


class TrainedInputs:
    """A trainable copy of `LearnedInputs` in float32, for a model of these ``elements``."""

    def __init__(self, start: LearnedInputs, elements: np.ndarray) -> None:
        self._start = start
        self._receiver = _TrainedRadial(start.weights, elements)
        self.parameters = list(self._receiver.parameters)
        live = replace(start, weights=self._receiver.weights)
        if start.messages:
            cpu = Arrays("cpu")
            self._sender = _TrainedRadial(start.messages.sender, elements)
            self._mixing = Parameter(start.messages.mixing, LEARNED_RATES.decay_factor, cpu)
            self._radial = Parameter(start.messages.radial, LEARNED_RATES.decay_factor, cpu)
            self.parameters += [*self._sender.parameters, self._mixing, self._radial]
            live = replace(live, messages=replace(start.messages, sender=self._sender.weights))
        self._basis: Any = live.basis_in(np.float32)

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Any:
        """Return the `Expansion` of a batch under the optimiser's latest weights."""
        self._receiver.update()
        if self._start.messages:
            self._sender.update()
            self._basis.receiver.reread_weights()
            self._basis.sender.reread_weights()
            self._basis.set_weights(self._mixing.values, self._radial.values)
        else:
            self._basis.reread_weights()
        return self._basis.expand(numbers, pairs)

    def gradients(self, expansion: Any, by_features: np.ndarray, with_forces: bool) -> list[Any]:
        """Turn a loss's derivative by the features (N, F) into those by the `parameters`."""
        present = expansion.whole.elements
        by_w, by_u, by_received = expansion.whole.weight_gradients(by_features, with_forces)
        gradients = self._receiver.gradients(present, by_w, by_u)
        if self._start.messages:
            by_w, by_u, by_mixing, by_radial = expansion.message_gradients(by_received, with_forces)
            gradients += [*self._sender.gradients(present, by_w, by_u), by_mixing, by_radial]
        return gradients

    def result(self) -> LearnedInputs:
        """Return the inputs with a copy of the present weights."""
        messages = self._start.messages
        if messages:
            messages = replace(
                messages,
                sender=self._sender.result(),
                mixing=self._mixing.values.copy(),
                radial=self._radial.values.copy(),
            )
        return replace(self._start, weights=self._receiver.result(), messages=messages)
