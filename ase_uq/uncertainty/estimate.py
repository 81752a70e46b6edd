"""A value with its error bar, as derived quantities return it, and how the two are printed."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from ase_uq.errors import InputError

ROUNDING = 1e-14
"""The relative rounding error of a value. No bar is narrower than this."""
TWO_DIGITS_BELOW = 2.95
"""A bar is printed with two digits if its leading digits, rounded, are below 3.0."""
MOST_DECIMALS = 9
"""A bar that needs more decimals than this is printed with an exponent."""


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
    """For a thermal average, the part of the bar that comes from the potential."""
    sampling_error: Any = None
    """For a thermal average, the part of the bar that comes from the finite run."""
    kind: Literal["promise", "estimate"] = "estimate"
    """A "promise" has guaranteed coverage, and an "estimate" does not."""
    labels: int | None = None
    """For `ActiveLearner.learn_property`, the number of reference calculations."""
    converged: bool | None = None
    """For `ActiveLearner.learn_property`, whether those calculations confirmed the value."""

    @property
    def basis(self) -> str:
        """The kind of the bar, and then what it rests on."""
        return f"{self.kind}: {self.reason}"

    def __post_init__(self) -> None:
        for name in ("value", "uncertainty", "model_error", "sampling_error"):
            values = getattr(self, name)
            if values is None:
                continue
            if name != "value":  # nothing is known better than its rounding
                values = np.maximum(values, ROUNDING * np.fmax(np.abs(self.value), 1))
            object.__setattr__(self, name, values if np.ndim(values) else float(values))

    def __str__(self) -> str:
        values, bars = np.broadcast_arrays(self.value, self.uncertainty)
        text = ", ".join(map(rounded, values.ravel(), bars.ravel()))
        if values.ndim:
            text = f"[{text}]"
        text = f"{text} {self.unit}".strip()
        if self.labels is not None:
            text += f", {self.labels} labels"
            if not self.converged:
                text += f"; not converged: {self.reason}"
            return text
        if np.isinf(bars).all():
            return f"{text} ({self.reason})"
        level = "not calibrated" if self.alpha is None else f"{100 * (1 - self.alpha):g}%"
        notes = f"{level}, {self.kind}"
        if self.sampling_error is not None and not values.ndim:
            notes += f"; model ± {self.model_error:.2g}, sampling ± {self.sampling_error:.2g}"
        return f"{text} ({notes})"


def rounded(value: float, bar: float) -> str:
    """Return "value ± bar", with the value rounded to the last digit of the bar.

    The bar gets one significant digit, or two if it begins with 1 or 2.
    """
    if not 0 < bar < math.inf:
        return f"{value:.6g} ± {bar:g}"
    decimals = -math.floor(math.log10(bar / TWO_DIGITS_BELOW))
    if decimals > MOST_DECIMALS:
        return f"{value:.9g} ± {bar:.1g}"
    places = max(decimals, 0)
    # Adding zero turns -0.0 into 0.0.
    return " ± ".join(f"{round(number, decimals) + 0:.{places}f}" for number in (value, bar))


def as_numbers(value: Any, source: str) -> np.ndarray:
    """Return the result of a user's function as real numbers. An error names it ``source``."""
    numbers = np.asarray(value)
    if numbers.dtype.kind == "c" and not numbers.imag.any():
        numbers = numbers.real  # as ASE gives frequencies
    if numbers.dtype.kind not in "biuf":
        raise InputError(f"{source} must return real numbers, not {value!r:.60}")
    return numbers.astype(float)
