"""The figures of an evaluation."""

from __future__ import annotations

from dataclasses import dataclass, field

import numpy as np

from ase_uq.evaluation.metrics import Coverage
from ase_uq.evaluation.quality import BarQuality


@dataclass(frozen=True)
class Subset:
    """How the two bars cover some of the test errors."""

    bar: Coverage
    constant_bar: Coverage


@dataclass(frozen=True)
class Quantity:
    """Errors in eV or eV/Å (by component for forces), and how the two bars did."""

    mae: float
    rmse: float
    bar: BarQuality
    constant_bar: BarQuality
    by_element: dict[str, Subset]
    by_size: dict[str, Subset]
    by_distance: dict[str, Subset]


@dataclass(frozen=True)
class Details:
    """What the plots need."""

    energy: dict[str, np.ndarray]
    """``errors``, ``distances``, ``bars`` and ``curve``, and the ``constant_`` last two."""
    forces: dict[str, np.ndarray] | None
    labels: np.ndarray
    """(S,) in eV, like the signed ``residuals``."""
    residuals: np.ndarray
    sizes: np.ndarray
    numbers: list[np.ndarray]
    calibration_distances: np.ndarray
    cutoff: float


@dataclass(frozen=True)
class Figures:
    """All that was measured. ``out_of_distribution`` is the share of flagged structures."""

    structures: int
    reused: int
    """Of those, how many the model has seen, or repeat an earlier one."""
    calibration_structures: int
    alpha: float
    scale: str
    force_coverage: str
    out_of_distribution: float
    ood_quantile: float
    infinite_bars: int
    energy: Quantity
    forces: Quantity | None
    details: Details = field(repr=False, compare=False)
