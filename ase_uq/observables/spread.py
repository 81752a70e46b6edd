"""`Spread`: a result together with plausible variants of it, from which error bars follow.

The variants come from the members of a model (see `sampling`), or from the noise of the reference.
Anything that is derived from the result gets its bar from the same derivation on each variant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Any, Generic, TypeVar

import numpy as np

from ase_uq.uncertainty.estimate import Estimate

Value = TypeVar("Value")
Derived = TypeVar("Derived")


@dataclass(frozen=True)
class Spread(Generic[Value]):
    """A result, and variants of it that are as likely to be right."""

    value: Value
    variants: Sequence[Value]
    """Without any, nothing bounds the error."""
    factor: float
    """It turns the root mean square change over the variants into a bar."""
    reason: str
    """What the bar rests on, or why there is none."""
    alpha: float | None
    """The share of errors that may lie outside the bar, or None if that was never measured."""

    @classmethod
    def of_noise(
        cls, value: Value, variants: Sequence[Value], reason: str, alpha: float
    ) -> Spread[Value]:
        """Return the spread whose variants each have one draw of normal noise."""
        return cls(value, variants, NormalDist().inv_cdf(1 - alpha / 2), reason, alpha)

    def without_bar(self, reason: str) -> Spread[Value]:
        """Return the same result with an infinite bar, for this reason."""
        return replace(self, variants=(), reason=reason)

    def map(self, function: Callable[[Value], Derived]) -> Spread[Derived]:
        """Return the spread of what a function makes of the result."""
        variants = [function(variant) for variant in self.variants]
        return Spread(function(self.value), variants, self.factor, self.reason, self.alpha)

    def estimate(self, function: Callable[[Value], Any], unit: str) -> Estimate:
        """Return the number or the array that a function makes of the result, with its bar."""
        derived = self.map(function)
        value = np.asarray(derived.value, dtype=float)
        bar = np.full(value.shape, np.inf)
        if self.variants:
            changes = np.array(derived.variants) - value
            bar = self.factor * np.sqrt(np.mean(changes**2, axis=0))
        return Estimate(value, np.where(np.isnan(bar), np.inf, bar), self.reason, self.alpha, unit)
