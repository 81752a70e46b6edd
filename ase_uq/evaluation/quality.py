"""Measuring the quality of one kind of error bar, for energies or for forces, on a test set.

`TestedBars` holds the bars and what they cover at every stated level. `Trial` compares them with
the true errors, and sums that up as a `BarQuality`.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ase_uq.errors import InputError
from ase_uq.evaluation import metrics
from ase_uq.evaluation.metrics import LEVELS, Coverage
from ase_uq.uncertainty.conformal.quantiles import Rules
from ase_uq.uncertainty.conformal.scores import CalibrationErrors


@dataclass(frozen=True)
class BarQuality(Coverage):
    """The coverage of one kind of bar, with its widths and other measures of its quality.

    Widths are half-widths in eV for energies, and radii in eV/Å for forces. The widths, the pinball
    loss and the rank correlation leave out infinite bars. `metrics` defines the measures.
    """

    mean_width: float
    median_width: float
    sharpness: float
    """The root mean square width."""
    pinball_loss: float
    rank_correlation: float
    miscalibration_area: float
    needed_factor: float = 1.0
    """Multiplied by this, the bars would cover just the stated share."""


class TestedBars(NamedTuple):
    """One kind of bar, computed for the n structures or the n atoms of a test set."""

    bars: np.ndarray
    """(n,): the bars at the model's α."""
    covered: np.ndarray
    """(n, levels): whether the bar covers the error, at each of `LEVELS` other than 0 and 1."""

    @classmethod
    def of(
        cls, errors: np.ndarray, bars_at: Callable[[float], np.ndarray], alpha: float
    ) -> TestedBars:
        """Compare absolute errors (n,) with the bars that ``bars_at(α)`` gives at each level."""
        covered = np.ones((len(errors), len(LEVELS) - 2), dtype=bool)
        with suppress(InputError):  # levels too high to calibrate have infinite bars, which cover
            for column, level in enumerate(LEVELS[1:-1]):
                covered[:, column] = errors <= bars_at(1 - level)
        return cls(bars_at(alpha), covered)


@dataclass(frozen=True)
class Trial:
    """The comparison of one kind of bar with the true errors of a test set."""

    scores: CalibrationErrors
    """The absolute errors and latent distances of the test structures and their atoms."""
    tried: TestedBars
    rules: Rules
    """The bars' α, and whether forces are covered atom by atom or a whole structure at once."""
    forces: bool
    """Whether these are the force bars of the labelled atoms, and not the energy bars."""

    @cached_property
    def rows(self) -> np.ndarray:
        """The indices of the structures, or of the atoms with force labels, that are judged."""
        scores = self.scores
        return np.flatnonzero(~np.isnan(scores.force_errors if self.forces else scores.distances))

    @cached_property
    def owners(self) -> np.ndarray:
        """The index of the structure that each of the `rows` belongs to."""
        return self.scores.owners[self.rows] if self.forces else self.rows

    @cached_property
    def errors(self) -> np.ndarray:
        """The absolute error of each of the `rows`, in eV or eV/Å."""
        return (self.scores.force_errors if self.forces else self.scores.energy_errors)[self.rows]

    @cached_property
    def distances(self) -> np.ndarray:
        """The latent distance of each of the `rows` from the training set."""
        return (self.scores.atom_distances if self.forces else self.scores.distances)[self.rows]

    @cached_property
    def bars(self) -> np.ndarray:
        """The bar of each of the `rows` at the model's α, in eV or eV/Å."""
        return self.tried.bars[self.rows]

    @cached_property
    def curve(self) -> np.ndarray:
        """The observed coverage at each of `LEVELS`."""
        observed = []
        for covered_at_level in self.tried.covered[self.rows].T:
            covered, _ = self._counted_units(covered_at_level, self.owners)
            observed.append(covered.mean())
        return np.array([0, *observed, 1])

    def coverage(self, chosen: np.ndarray | slice = slice(None)) -> Coverage:
        """Return the coverage at the model's α, of all `rows` or of those in a mask."""
        covered = self.errors <= self.bars
        return Coverage.of(*self._counted_units(covered[chosen], self.owners[chosen]))

    def quality(self, per_atom: bool = False) -> BarQuality:
        """Return all measures. ``per_atom`` divides errors and bars by the number of atoms."""
        finite = np.isfinite(self.bars)
        divisors = self.scores.sizes[self.owners] if per_atom else 1
        errors = (self.errors / divisors)[finite]
        bars = (self.bars / divisors)[finite]
        any_finite = finite.any()
        alpha = self.rules.alpha
        return BarQuality(
            **vars(self.coverage()),
            mean_width=float(bars.mean()) if any_finite else np.inf,
            median_width=float(np.median(bars)) if any_finite else np.inf,
            sharpness=float(np.sqrt(np.mean(bars**2))) if any_finite else np.inf,
            pinball_loss=metrics.pinball_loss(errors, bars, alpha) if any_finite else np.inf,
            rank_correlation=metrics.rank_correlation(errors, bars) if any_finite else 0.0,
            miscalibration_area=metrics.miscalibration_area(LEVELS, self.curve),
            needed_factor=self._needed_factor(),
        )

    def _needed_factor(self) -> float:
        """Return the factor on the bars with which they would cover just 1 - α of the errors."""
        ratios = self.errors / np.maximum(self.bars, metrics.TINY)
        if self._covers_whole_structures:
            _, first_atoms = np.unique(self.owners, return_index=True)
            ratios = np.maximum.reduceat(ratios, first_atoms)
        return float(np.quantile(ratios, 1 - self.rules.alpha, method="inverted_cdf"))

    @property
    def _covers_whole_structures(self) -> bool:
        return self.forces and self.rules.force_coverage == "structure"

    def _counted_units(
        self, covered: np.ndarray, owners: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each counted unit is covered, and the structure that it belongs to.

        The units are the rows as given, or whole structures if all their atoms must be covered.
        """
        if not self._covers_whole_structures:
            return covered, owners
        structures = np.unique(owners)
        return ~np.isin(structures, owners[~covered]), structures
