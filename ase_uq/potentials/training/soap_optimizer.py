"""The SOAP optimiser (Vyas et al., arXiv:2409.11321), which trains the built-in potential.

It is unrelated to the SOAP descriptor, and torch does not ship it. It is Adam in the eigenbasis of
each weight matrix's gradient covariance. The potential's input features are strongly correlated,
and on them it reaches in seconds an error that Adam needs minutes for.

The eigenbases are found on a second core while the steps go on. They are taken over at fixed
steps, so the result does not depend on the number of cores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ase_uq.runtime.devices import Arrays
from ase_uq.runtime.threads import in_background


@dataclass(frozen=True)
class SoapSettings:
    """The optimiser's constants. They were set by hand."""

    beta1: float = 0.95
    """Adam's β₁: the share of the mean gradient that is kept from one step to the next."""
    beta2: float = 0.99
    """Adam's β₂: the same for the mean squared gradient."""
    covariance_beta: float = 0.995
    """The same for the gradient covariances, whose eigenvectors are the bases."""
    epsilon: float = 1e-8
    """Adam's ε, which keeps the update finite where the gradient is zero."""
    max_interval: int = 100
    """The most steps between two updates of the bases. Early in a fit they come more often."""
    gradients_per_interval: int = 25
    """About this many gradients of an interval enter the covariances, which bounds their cost."""


SOAP = SoapSettings()


class Parameter:
    """A weight matrix, or a stack of them, with the optimiser's state for it.

    ``values`` are trained in place, on ``device``. ``decay`` multiplies the weight decay, and may
    differ by row. ``rate`` multiplies the learning rate.
    """

    def __init__(self, values: np.ndarray, decay: Any, device: Arrays, rate: float = 1.0) -> None:
        self.values = device.put(np.array(values))
        self.decay = device.put(np.array(decay))
        self.device = device
        self.rate = rate
        self.mean = 0 * self.values
        """Adam's running mean of the gradient, in the eigenbases."""
        self.mean_square = 0 * self.values
        """Adam's running mean of the squared gradient, in the eigenbases."""
        self.bases = [device.put(np.eye(size)) for size in values.shape[-2:]]
        """The eigenvectors of the two `covariances`."""
        self.covariances: list[Any] = [0.0, 0.0]
        """The running means of G Gᵀ and Gᵀ G, for the gradient G."""
        self.recent_gradients: list[Any] = []
        """The gradients that will enter the covariances at their next update."""


class SoapOptimizer:
    """Updates parameters in place, with decoupled weight decay."""

    def __init__(self, parameters: Sequence[Parameter], weight_decay: float) -> None:
        self._parameters = parameters
        self._decay = weight_decay
        self._steps = 0
        self._next_refresh = 1
        self._interval = 1
        self._pending: Callable[[], list[Any]] | None = None

    def step(self, gradients: Sequence[Any], rate: float) -> None:
        """Take one step at this learning rate, given one gradient for each parameter."""
        self._steps += 1
        stride = max(1, self._interval // SOAP.gradients_per_interval)
        if (self._next_refresh - self._steps) % stride == 0:
            for parameter, gradient in zip(self._parameters, gradients, strict=True):
                parameter.recent_gradients.append(gradient)
        if self._steps == self._next_refresh:
            self._refresh_bases()
        bias_correction = (1 - SOAP.beta2**self._steps) ** 0.5 / (1 - SOAP.beta1**self._steps)
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            row_basis, column_basis = parameter.bases
            rotated = _transposed(row_basis) @ gradient @ column_basis
            parameter.mean *= SOAP.beta1
            parameter.mean += (1 - SOAP.beta1) * rotated
            parameter.mean_square *= SOAP.beta2
            parameter.mean_square += (1 - SOAP.beta2) * rotated * rotated
            root_mean_square = parameter.device.library.sqrt(parameter.mean_square)
            update = parameter.mean / (root_mean_square + SOAP.epsilon)
            update *= rate * parameter.rate * bias_correction
            parameter.values *= 1 - rate * parameter.rate * self._decay * parameter.decay
            parameter.values -= row_basis @ update @ _transposed(column_basis)

    def _refresh_bases(self) -> None:
        """Take over the bases that were begun an interval ago, and begin the next."""
        self._adopt_pending_bases()
        kept_share = SOAP.covariance_beta**self._interval
        recent = [parameter.recent_gradients for parameter in self._parameters]
        for parameter in self._parameters:
            parameter.recent_gradients = []
        self._pending = in_background(partial(_new_bases, self._parameters, recent, kept_share))
        if self._steps == 1:
            self._adopt_pending_bases()
        self._interval = min(1 + self._steps // 2, SOAP.max_interval)
        self._next_refresh += self._interval

    def _adopt_pending_bases(self) -> None:
        """Wait for the new eigenbases, and rotate Adam's running means into them."""
        found = self._pending() if self._pending else []
        self._pending = None
        for parameter, (bases, (left, right)) in zip(self._parameters, found, strict=False):
            parameter.bases = bases
            parameter.mean = left @ parameter.mean @ _transposed(right)
            parameter.mean_square = (
                (left * left) @ parameter.mean_square @ _transposed(right * right)
            )


def _new_bases(parameters: Sequence[Parameter], recent: list[Any], kept_share: float) -> list[Any]:
    """Update each parameter's covariances with its ``recent`` gradients.

    Return, for each, the two new eigenbases and the rotations into them from the present ones.
    """
    found = []
    for parameter, gradients in zip(parameters, recent, strict=True):
        library = parameter.device.library
        transposes = [_transposed(gradient) for gradient in gradients]
        bases = []
        for side, matrices in enumerate((gradients, transposes)):
            joined = library.concatenate(matrices, -1)
            added = joined @ _transposed(joined) * ((1 - kept_share) / len(matrices))
            parameter.covariances[side] = kept_share * parameter.covariances[side] + added
            bases.append(library.linalg.eigh(parameter.covariances[side])[1])
        rotations = [
            _transposed(new) @ old for new, old in zip(bases, parameter.bases, strict=True)
        ]
        found.append((bases, rotations))
    return found


def _transposed(matrices: Any) -> Any:
    return matrices.swapaxes(-1, -2)
