"""How much of three signals makes the bar on a derived quantity, for a model without a posterior.

Two signals are the random errors of `pair_errors`, which depend on pairs and on angles. The third
is the gap to a more accurate model, the partner, which SevenNet-0 has in SevenNet-l3i5. Each kind
of quantity has a weight for each, and its bar is the root of the sum of the weighted squares.
benchmarks/fit_derived.py fits the weights, and writes them to ``error_mix.json``.
"""

from __future__ import annotations

import json
import math
from functools import cache
from pathlib import Path
from statistics import NormalDist
from typing import NamedTuple

from ase_uq.potentials.base import Potential
from ase_uq.potentials.pretrained.calculator import CalculatorPotential
from ase_uq.uncertainty.model import CalibratedModel

WEIGHTS_FILE = Path(__file__).with_name("error_mix.json")
FITTED_MODEL = "sevennet"
"""The pretrained model whose weights were fitted."""
PARTNER = "sevennet-l3i5"
FITTED_ALPHA = 0.1
DIFFERENCE = "energy difference"
"""The kind of quantity whose coverage has also been measured for other models."""


class ErrorMix(NamedTuple):
    """The weights of the signals for one model and one kind of quantity."""

    pair_weight: float
    angle_weight: float
    gap_weight: float
    partner: Potential | None
    alpha: float | None
    """The share of errors outside the bar, or None if that was never measured."""

    @classmethod
    def of(cls, model: CalibratedModel, kind: str | None) -> ErrorMix:
        """Return the mix for a kind that has weights. Any other gets the largest of them."""
        is_fitted = model.calibration.shipped_for and _name_of(model.potential) == FITTED_MODEL
        by_kind = _weights()["with partner" if is_fitted else "alone"]
        largest = [max(column) for column in zip(*by_kind.values(), strict=True)]
        pair_weight, angle_weight, gap_weight = by_kind.get(kind, largest)
        alpha = model.settings.alpha
        # The pair potential follows the model's α by itself, through its bars.
        normal = NormalDist()
        gap_weight *= normal.inv_cdf(1 - alpha / 2) / normal.inv_cdf(1 - FITTED_ALPHA / 2)
        is_measured = kind == DIFFERENCE or (is_fitted and kind in by_kind)
        partner = _partner() if gap_weight else None
        return cls(pair_weight, angle_weight, gap_weight, partner, alpha if is_measured else None)

    def bar(self, of_pairs: float, of_angles: float, gap: float) -> float:
        """Return the bar on a quantity with these signals."""
        return math.hypot(
            self.pair_weight * of_pairs, self.angle_weight * of_angles, self.gap_weight * gap
        )

    @property
    def reason(self) -> str:
        """What a bar with this mix rests on."""
        gap = f", and the gap to {PARTNER}" if self.partner else ""
        measured = "" if self.alpha else ". Its coverage could not be measured on any data"
        return f"random errors of the size of the model's bars{gap}{measured}"


def _name_of(potential: Potential) -> str | None:
    return potential.packaged_name if isinstance(potential, CalculatorPotential) else None


@cache
def _weights() -> dict[str, dict[str | None, list[float]]]:
    return json.loads(WEIGHTS_FILE.read_text(encoding="utf-8"))


@cache
def _partner() -> Potential:
    return CalculatorPotential(PARTNER)
