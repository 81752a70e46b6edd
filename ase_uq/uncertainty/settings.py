"""The choices that define a bar."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from ase_uq.errors import InputError
from ase_uq.uncertainty.conformal.quantiles import Rules
from ase_uq.uncertainty.scales import SCALES

NEED_RECALIBRATION = ("neighbors", "scale", "explained_variance")
"""Changing one of these changes the scores themselves. The rest act on stored scores."""


@dataclass(frozen=True)
class Settings:
    """See `UncertainCalculator` for their meaning."""

    alpha: float
    ood_quantile: float
    neighbors: int
    scale: str
    force_coverage: str
    unseen_elements: str
    energy_score: str
    explained_variance: float | None

    def changed(self, changes: dict[str, Any]) -> Settings:
        """Return these settings with some of them changed."""
        if unknown := changes.keys() - vars(self).keys():
            raise InputError(f"unknown setting {min(unknown)!r}; there are {', '.join(vars(self))}")
        return replace(self, **changes)

    @property
    def rules(self) -> Rules:
        """The settings that act on stored errors."""
        return Rules(self.alpha, self.ood_quantile, self.force_coverage, self.energy_score)

    def __post_init__(self) -> None:
        for name in (
            "alpha",
            "ood_quantile",
            *["explained_variance"] * (self.explained_variance is not None),
        ):
            value = getattr(self, name)
            if not isinstance(value, Real) or not 0 < float(value) < 1:
                raise InputError(f"{name} must lie between 0 and 1, not {value!r}")
            object.__setattr__(self, name, float(value))  # NumPy scalars are not JSON
        if not isinstance(self.neighbors, Integral) or self.neighbors < 1:
            raise InputError(f"neighbors must be a whole number from 1 up, not {self.neighbors!r}")
        object.__setattr__(self, "neighbors", int(self.neighbors))
        for name, choices in (
            ("scale", ("auto", *SCALES)),
            ("force_coverage", ("atom", "structure")),
            ("unseen_elements", ("infinite", "distance")),
            ("energy_score", ("per_atom", "total")),
        ):
            if getattr(self, name) not in choices:
                raise InputError(
                    f"{name} must be {' or '.join(map(repr, choices))}, not {getattr(self, name)!r}"
                )
