"""One kind of bar, held against the scores of a test set."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ase_uq.errors import InputError
from ase_uq.evaluation import metrics
from ase_uq.evaluation.metrics import LEVELS, Coverage
from ase_uq.uncertainty.conformal.quantiles import Rules
from ase_uq.uncertainty.conformal.scores import CalibrationErrors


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


class Tried(NamedTuple):
    """One kind of bar, for each structure or each atom of a test set."""

    bars: np.ndarray
    """(rows,) at the model's α."""
    covered: np.ndarray
    """(rows, levels): whether the bar of each of the inner `LEVELS` covers the error."""

    @classmethod
    def of(cls, errors: np.ndarray, bars_at: Callable[[float], np.ndarray], alpha: float) -> Tried:
        covered = np.ones((len(errors), len(LEVELS) - 2), dtype=bool)
        with suppress(InputError):  # too high a level has an infinite bar
            for column, level in enumerate(LEVELS[1:-1]):
                covered[:, column] = errors <= bars_at(1 - level)
        return cls(bars_at(alpha), covered)


@dataclass(frozen=True)
class Trial:
    """The energy bars, or with ``forces`` those of the labelled atoms."""

    scores: CalibrationErrors
    tried: Tried
    rules: Rules
    forces: bool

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
        return self.tried.bars[self.rows]

    @cached_property
    def curve(self) -> np.ndarray:
        """The observed coverage at each of `LEVELS`."""
        columns = self.tried.covered[self.rows].T
        return np.array([0, *(self._counted(own, self.owners)[0].mean() for own in columns), 1])

    def coverage(self, chosen: np.ndarray | slice = slice(None)) -> Coverage:
        covered = self.errors <= self.bars
        return Coverage.of(*self._counted(covered[chosen], self.owners[chosen]))

    def quality(self, per_atom: bool = False) -> BarQuality:
        finite = np.isfinite(self.bars)
        counts = self.scores.sizes[self.owners] if per_atom else 1
        errors = (self.errors / counts)[finite]
        bars = (self.bars / counts)[finite]
        sizes = [np.inf] * 4 + [0.0]
        if finite.any():
            sizes = [bars.mean(), np.median(bars), np.sqrt(np.mean(bars**2))]
            sizes.append(metrics.pinball_loss(errors, bars, self.rules.alpha))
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
        return float(np.quantile(ratios, 1 - self.rules.alpha, method="inverted_cdf"))

    @property
    def _jointly(self) -> bool:
        return self.forces and self.rules.force_coverage == "structure"

    def _counted(self, covered: np.ndarray, owners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not self._jointly:
            return covered, owners
        structures = np.unique(owners)
        return ~np.isin(structures, owners[~covered]), structures
