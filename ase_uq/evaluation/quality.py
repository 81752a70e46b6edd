"""One kind of bar, held against the scores of a test set."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ase_uq.errors import InputError
from ase_uq.evaluation import metrics
from ase_uq.evaluation.metrics import LEVELS, Coverage
from ase_uq.uncertainty.conformal.quantiles import Quantiles
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.shift import Estimates


@dataclass(frozen=True)
class BarQuality(Coverage):
    """Widths are half-widths or radii in eV or eV/Å. All but coverage leave out infinite bars."""

    mean_width: float
    median_width: float
    sharpness: float
    """The root mean square width."""
    pinball_loss: float
    rank_correlation: float
    miscalibration_area: float
    needed_factor: float = 1.0
    """Multiplied by this, the bars would cover just the stated share."""


@dataclass(frozen=True)
class Trial:
    """The energy bars, or with ``forces`` those of the labelled atoms, at any α."""

    scores: CalibrationErrors
    groups: np.ndarray
    """The calibration group (S,) of each test structure."""
    quantiles: Callable[[float, int | None], Quantiles]
    """From α and a group, or None for all."""
    alpha: float
    forces: bool
    foreign: np.ndarray | None = None
    """The structures (S,) of another charge or spin, whose bars are infinite."""
    estimates: Estimates | None = None
    """What widens the bars outside the calibration data."""

    @cached_property
    def rows(self) -> np.ndarray:
        """Which structures, or which atoms, are judged."""
        scores = self.scores
        return np.flatnonzero(~np.isnan(scores.force_errors if self.forces else scores.distances))

    @cached_property
    def owners(self) -> np.ndarray:
        return self.scores.owners[self.rows] if self.forces else self.rows

    @cached_property
    def errors(self) -> np.ndarray:
        return (self.scores.force_errors if self.forces else self.scores.energy_errors)[self.rows]

    @cached_property
    def distances(self) -> np.ndarray:
        return (self.scores.atom_distances if self.forces else self.scores.distances)[self.rows]

    @cached_property
    def bars(self) -> np.ndarray:
        return self.bars_at(self.alpha)

    @cached_property
    def curve(self) -> np.ndarray:
        """The observed coverage at each of `LEVELS`. Too high a level has an infinite bar."""
        observed = np.r_[0.0, np.ones(len(LEVELS) - 1)]
        for index, level in enumerate(LEVELS[1:-1], 1):
            try:
                observed[index] = self._covered(self.bars_at(1 - level), slice(None))[0].mean()
            except InputError:
                break
        return observed

    def bars_at(self, alpha: float) -> np.ndarray:
        scores, bars = self.scores, np.full(len(self.rows), np.inf)
        for group in np.unique(self.groups).tolist():
            quantiles, own = self.quantiles(alpha, group), self.groups[self.owners] == group
            if self.forces:
                values = quantiles.force_bars(scores.force_scales, scores.numbers)[self.rows]
            else:
                values = quantiles.energy_bars(scores.energy_scales, scores.sizes)
                values[scores.owners[~quantiles.trusted[scores.numbers]]] = np.inf
            bars[own] = values[own]
        if self.estimates is not None:
            least = self.estimates.forces if self.forces else self.estimates.energies
            bars = np.maximum(bars, self.quantiles(alpha, None).stretch * least[self.rows])
        return bars if self.foreign is None else np.where(self.foreign[self.owners], np.inf, bars)

    def coverage(self, chosen: np.ndarray | slice = slice(None)) -> Coverage:
        return Coverage.of(*self._covered(self.bars, chosen))

    def quality(self, per_atom: bool = False) -> BarQuality:
        finite, counts = np.isfinite(self.bars), self.scores.sizes[self.owners] if per_atom else 1
        errors, bars = (self.errors / counts)[finite], (self.bars / counts)[finite]
        sizes = [np.inf] * 4 + [0.0]
        if finite.any():
            sizes = [bars.mean(), np.median(bars), np.sqrt(np.mean(bars**2))]
            sizes.append(metrics.pinball_loss(errors, bars, self.alpha))
            sizes.append(metrics.rank_correlation(errors, bars))
        area = metrics.miscalibration_area(LEVELS, self.curve)
        figures: list[Any] = [
            *vars(self.coverage()).values(),
            *map(float, sizes),
            area,
            self._needed_factor(),
        ]
        return BarQuality(*figures)

    def _needed_factor(self) -> float:
        ratios = self.errors / np.maximum(self.bars, 1e-300)
        if self._jointly:
            ratios = np.maximum.reduceat(ratios, np.unique(self.owners, return_index=True)[1])
        return float(np.quantile(ratios, 1 - self.alpha, method="inverted_cdf"))

    @cached_property
    def _jointly(self) -> bool:
        rules = self.quantiles(self.alpha, int(self.groups[0])).rules
        return self.forces and rules.force_coverage == "structure"

    def _covered(
        self, bars: np.ndarray, chosen: np.ndarray | slice
    ) -> tuple[np.ndarray, np.ndarray]:
        covered, owners = (self.errors <= bars)[chosen], self.owners[chosen]
        if not self._jointly:
            return covered, owners
        structures = np.unique(owners)
        return ~np.isin(structures, owners[~covered]), structures
