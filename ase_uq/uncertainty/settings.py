"""The user's settings for the error bars, and the checks on their values."""

from __future__ import annotations

from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any

from ase_uq.errors import InputError
from ase_uq.uncertainty.conformal.quantiles import Rules
from ase_uq.uncertainty.scales import SCALES

NEED_RECALIBRATION = ("neighbors", "scale", "explained_variance")
"""The settings that change the calibration scores (error over scale). Others only act on them."""


@dataclass(frozen=True)
class Settings:
    """The settings that define a bar. `UncertainCalculator` gives their defaults."""

    alpha: float
    """The share of errors that may lie outside their bar."""
    ood_quantile: float
    """The share of calibration structures inside the out-of-distribution cutoff."""
    neighbors: int
    """The number of nearest training latents that a distance is averaged over."""
    scale: str
    """The name of the error scale, which bars are proportional to, or "auto"."""
    force_coverage: str
    """Whether force bars cover each "atom" by itself, or all atoms of a "structure" at once."""
    unseen_elements: str
    """Whether a new element or composition gets an "infinite" bar, or one by its "distance"."""
    energy_score: str
    """Whether the energy error is scored "per_atom" or as a "total"."""
    explained_variance: float | None
    """The share of the latents' variance that PCA keeps, or None for no PCA."""

    def changed(self, changes: dict[str, Any]) -> Settings:
        """Return these settings with some of them changed."""
        unknown = changes.keys() - vars(self).keys()
        if unknown:
            raise InputError(f"unknown setting {min(unknown)!r}; there are {', '.join(vars(self))}")
        return replace(self, **changes)

    @property
    def rules(self) -> Rules:
        """The settings that act on stored errors."""
        return Rules(self.alpha, self.ood_quantile, self.force_coverage, self.energy_score)

    def __post_init__(self) -> None:
        fractions = ["alpha", "ood_quantile"]
        if self.explained_variance is not None:
            fractions.append("explained_variance")
        for name in fractions:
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
