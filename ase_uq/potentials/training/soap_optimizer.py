"""The SOAP optimiser (Vyas et al., arXiv:2409.11321), which torch does not ship.

It is Adam in the eigenbasis of each weight matrix's gradient covariance. GMP features are strongly
correlated, and on them it reaches in seconds an error that Adam needs minutes for.

The eigenbases are found on a second core while the steps go on. They are taken over at fixed
steps, so the result does not depend on the number of cores.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ase_uq.runtime.devices import Arrays
from ase_uq.runtime.threads import in_background

MOMENTUM = 0.95
MEMORY = 0.99
SHAPE_MEMORY = 0.995
LONGEST_INTERVAL = 100
"""Steps between two eigenbases. Early on there are fewer."""
SAMPLES = 25
"""Gradients of an interval that enter the covariances."""


class Parameter:
    """A matrix, or a stack of them, that is trained in place, with the optimiser's state for it.

    ``decay`` is its share of the weight decay, also by row, and ``rate`` that of the learning rate.
    """

    def __init__(self, values: np.ndarray, decay: Any, on: Arrays, rate: float = 1.0) -> None:
        self.values = on.put(np.array(values))
        self.decay = on.put(np.array(decay))
        self.on = on
        self.rate = rate
        self.mean, self.square = 0 * self.values, 0 * self.values
        self.bases = [on.put(np.eye(size)) for size in values.shape[-2:]]
        self.covariances: list[Any] = [0.0, 0.0]
        self.recent: list[Any] = []


class SoapOptimizer:
    """Updates parameters in place, with decoupled weight decay."""

    def __init__(self, parameters: Sequence[Parameter], weight_decay: float) -> None:
        self._parameters = parameters
        self._decay = weight_decay
        self._steps = 0
        self._due = 1
        self._interval = 1
        self._pending: Callable[[], list[Any]] | None = None

    def step(self, gradients: Sequence[Any], rate: float) -> None:
        self._steps += 1
        if (self._due - self._steps) % max(1, self._interval // SAMPLES) == 0:
            for own, gradient in zip(self._parameters, gradients, strict=True):
                own.recent.append(gradient)
        if self._steps == self._due:
            self._refresh()
        correction = (1 - MEMORY**self._steps) ** 0.5 / (1 - MOMENTUM**self._steps)
        for own, gradient in zip(self._parameters, gradients, strict=True):
            rows, columns = own.bases
            rotated = _turned(rows) @ gradient @ columns
            own.mean *= MOMENTUM
            own.mean += (1 - MOMENTUM) * rotated
            own.square *= MEMORY
            own.square += (1 - MEMORY) * rotated * rotated
            update = own.mean / (own.on.library.sqrt(own.square) + 1e-8)
            update *= rate * own.rate * correction
            own.values *= 1 - rate * own.rate * self._decay * own.decay
            own.values -= rows @ update @ _turned(columns)

    def _refresh(self) -> None:
        """Take over the bases that were begun an interval ago, and begin the next."""
        self._adopt()
        memory = SHAPE_MEMORY**self._interval
        recent = [own.recent for own in self._parameters]
        for own in self._parameters:
            own.recent = []
        self._pending = in_background(partial(_new_bases, self._parameters, recent, memory))
        if self._steps == 1:
            self._adopt()
        self._interval = min(1 + self._steps // 2, LONGEST_INTERVAL)
        self._due += self._interval

    def _adopt(self) -> None:
        """Move to new eigenbases, and carry Adam's averages along."""
        found = self._pending() if self._pending else []
        self._pending = None
        for own, (bases, (left, right)) in zip(self._parameters, found, strict=False):
            own.bases, own.mean = bases, left @ own.mean @ _turned(right)
            own.square = (left * left) @ own.square @ _turned(right * right)


def _new_bases(parameters: Sequence[Parameter], recent: list[Any], memory: float) -> list[Any]:
    """Return each parameter's two eigenbases, and the turns to them from its present ones."""
    found = []
    for own, gradients in zip(parameters, recent, strict=True):
        library = own.on.library
        bases = []
        for side, parts in enumerate((gradients, list(map(_turned, gradients)))):
            wide = library.concatenate(parts, -1)
            covariance = wide @ _turned(wide) * ((1 - memory) / len(parts))
            own.covariances[side] = covariance = memory * own.covariances[side] + covariance
            bases.append(library.linalg.eigh(covariance)[1])
        found.append(
            (bases, [_turned(new) @ old for new, old in zip(bases, own.bases, strict=True)])
        )
    return found


def _turned(matrices: Any) -> Any:
    return matrices.swapaxes(-1, -2)
