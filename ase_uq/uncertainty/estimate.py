"""`Estimate`: a value with its bar."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ase_uq.errors import InputError

ROUNDING = 1e-14


@dataclass(frozen=True)
class Estimate:
    """A value and the half-width of its interval, as numbers or as arrays of one shape.

    >>> print(Estimate(0.8312, 0.043, "from the posterior", 0.1, "eV"))
    0.83 ± 0.04 eV (90%, estimate)
    """

    value: Any
    uncertainty: Any
    reason: str
    """What the bar rests on."""
    alpha: float | None = 0.1
    """The share of errors that may lie outside the bar, or None if that was never measured."""
    unit: str = ""
    model_error: Any = None
    sampling_error: Any = None
    """For a thermal average, these two are the parts of the bar."""
    kind: Literal["promise", "estimate"] = "estimate"
    labels: int | None = None
    converged: bool | None = None
    """For `ActiveLearner.learn_property`: the reference's calls, and whether they confirmed it."""

    @property
    def basis(self) -> str:
        """The kind of the bar, and then what it rests on."""
        return f"{self.kind}: {self.reason}"

    def __post_init__(self) -> None:
        for name in ("value", "uncertainty", "model_error", "sampling_error"):
            if (values := getattr(self, name)) is None:
                continue
            if name != "value":  # nothing is known better than its rounding
                values = np.maximum(values, ROUNDING * np.fmax(np.abs(self.value), 1))
            object.__setattr__(self, name, values if np.ndim(values) else float(values))

    def __str__(self) -> str:
        values, bars = np.broadcast_arrays(self.value, self.uncertainty)
        text = ", ".join(map(rounded, values.ravel(), bars.ravel()))
        text = f"[{text}]" if values.ndim else text
        if self.labels is not None:
            doubt = f"; not converged: {self.reason}" * (not self.converged)
            return f"{text} {self.unit}".strip() + f", {self.labels} labels{doubt}"
        level = "not calibrated" if self.alpha is None else f"{100 * (1 - self.alpha):g}%"
        notes = f"{level}, {self.kind}"
        if self.sampling_error is not None and not values.ndim:
            notes += f"; model ± {self.model_error:.2g}, sampling ± {self.sampling_error:.2g}"
        return f"{text} {self.unit}".strip() + f" ({notes})"


def rounded(value: float, bar: float) -> str:
    """Give the bar one digit, or two if it begins with 1 or 2, and end the value there."""
    if not 0 < bar < math.inf:
        return f"{value:.6g} ± {bar:g}"
    decimals = -math.floor(math.log10(bar / 2.95))
    if decimals > 9:
        return f"{value:.9g} ± {bar:.1g}"
    return " ± ".join(f"{round(own, decimals) + 0:.{max(decimals, 0)}f}" for own in (value, bar))


def as_numbers(value: Any, source: str) -> np.ndarray:
    """Return what a user's function gave, as real numbers."""
    numbers = np.asarray(value)
    if numbers.dtype.kind == "c" and not numbers.imag.any():
        numbers = numbers.real  # as ASE gives frequencies
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"{source} must return real numbers, not {value!r:.60}")
    return numbers.astype(float)
