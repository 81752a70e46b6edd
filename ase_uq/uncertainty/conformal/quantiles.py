"""The factors that turn error scales into bars."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np

from ase_uq.storage.arrays import ELEMENTS
from ase_uq.uncertainty.conformal.quantile import (
    conformal_quantile,
    hierarchical_quantile,
    require_scores,
    scores_needed,
)
from ase_uq.uncertainty.conformal.scores import CalibrationErrors


@dataclass(frozen=True)
class Rules:
    """How quantiles are taken. See `UncertainCalculator` for the meaning of each."""

    alpha: float
    ood_quantile: float
    force_coverage: str
    energy_score: str


class Quantiles:
    """The factors that turn scales into bars, and the edges of the distribution.

    ``trusted`` (119,) is false for elements whose bars are infinite anyway. They are left out,
    so that the stated coverage holds for the finite bars.
    """

    def __init__(self, scores: CalibrationErrors, rules: Rules, trusted: np.ndarray) -> None:
        self._scores = scores
        self.rules = rules
        self.trusted = trusted
        self._atoms = trusted[scores.numbers]
        self._structures = np.bincount(scores.owners, ~self._atoms, len(scores)) == 0

    def check(self) -> None:
        """Raise `InputError` if there are too few scores for an energy bar."""
        which = "" if self._structures.all() else " made of elements seen in training"
        require_scores(self.count, self.rules.alpha, f"calibration structures{which}")

    @property
    def count(self) -> int:
        """How many structures have a finite energy bar to score."""
        return int(self._structures.sum())

    @cached_property
    def has_forces(self) -> bool:
        """Whether enough structures have force labels for a force bar."""
        labelled = self._scores.owners[self._atoms & ~np.isnan(self._scores.force_errors)]
        return len(np.unique(labelled)) >= scores_needed(self.rules.alpha)

    def energy_bars(self, scales: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the bars (S,) in eV of structures with these scales and atom counts."""
        return self.energy * scales * self.energy_sizes(sizes)

    def energy_sizes(self, sizes: np.ndarray) -> np.ndarray | int:
        """Return what an energy error is divided by, for structures with these atom counts."""
        return sizes if self.rules.energy_score == "per_atom" else 1

    def force_bars(self, scales: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return the bars (A,) in eV/Å of atoms with these scales and atomic numbers."""
        return np.where(self.trusted[numbers], self._force_radii(scales, numbers), np.inf)

    def _force_radii(self, scales: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self.forces[numbers] * scales

    def _labelled_atoms(self) -> np.ndarray:
        """Return the mask (A,) of the atoms with a force score; too few are refused."""
        usable = self._atoms & ~np.isnan(self._scores.force_errors)
        count = len(np.unique(self._scores.owners[usable]))
        require_scores(count, self.rules.alpha, "calibration structures with force labels")
        return usable

    @cached_property
    def usual_force_error(self) -> float:
        """The force error (eV/Å) that nine in ten calibration atoms stay under."""
        return float(np.nanquantile(self._scores.force_errors[self._atoms], 0.9))

    @cached_property
    def usual_force_factors(self) -> np.ndarray:
        """(119,): turn the force scale into an error that nine in ten stay under, at any α."""
        values = self._scores.force_errors / self._scores.force_scales
        return self._force_table(
            lambda own: float(np.quantile(values[own], 0.9)), self._labelled_atoms(), 0.1
        )

    @cached_property
    def usual_stress_factor(self) -> float:
        """The same for the stress scale."""
        return float(np.quantile(self._stress_scores, 0.9))

    @cached_property
    def energy(self) -> float:
        """Multiplies the energy scale (and the atom count, if the score is per atom)."""
        scores = self._scores
        values = scores.energy_errors / scores.energy_scales / self.energy_sizes(scores.sizes)
        return self._of_structures(values, self._structures)

    @cached_property
    def forces(self) -> np.ndarray:
        """Multiplies the force scale; (119,) by atomic number."""
        scores = self._scores
        values = scores.force_errors / scores.force_scales
        usable = self._labelled_atoms()
        if self.rules.force_coverage == "atom":
            return self._force_table(partial(self._of_atoms, values), usable, self.rules.alpha)
        worst = np.full(len(scores), -np.inf)
        np.maximum.at(worst, scores.owners[usable], values[usable])
        return np.full(ELEMENTS, self._of_structures(worst, worst >= 0))

    @cached_property
    def has_stress(self) -> bool:
        """Whether enough structures have stress labels for a stress bar."""
        return len(self._stress_scores) >= scores_needed(self.rules.alpha)

    def require_stress(self) -> None:
        """Raise `InputError` if there are too few scores for a stress bar."""
        what = "calibration structures with stress labels"
        require_scores(len(self._stress_scores), self.rules.alpha, what)

    @cached_property
    def stress(self) -> float:
        """Multiplies the stress scale."""
        self.require_stress()
        values = self._scores.stress_errors / self._scores.stress_scales
        return self._of_structures(values, self._structures & ~np.isnan(values))

    @cached_property
    def usual_stress_error(self) -> float:
        """The stress error (eV/Å³) that nine in ten calibration structures stay under, or zero."""
        errors = self._scores.stress_errors[self._structures]
        return float(np.nanquantile(errors, 0.9)) if len(self._stress_scores) else 0.0

    @cached_property
    def _stress_scores(self) -> np.ndarray:
        values = (self._scores.stress_errors / self._scores.stress_scales)[self._structures]
        return values[~np.isnan(values)]

    @cached_property
    def alpha_factor(self) -> float:
        """What turns an error that nine in ten stay under into one for this α."""
        scores = self._scores
        errors = scores.force_errors[self._atoms] if self.has_forces else scores.energy_errors
        own, usual = np.nanquantile(errors, [1 - self.rules.alpha, 0.9])
        return float(own / usual) if usual > 0 else 1.0

    @cached_property
    def distance(self) -> float:
        """The latent distance beyond which a structure is out of distribution."""
        distances = self._scores.distances
        kept = distances[self._structures] if self._structures.any() else distances
        # With room for rounding, so that the structure that sets the cutoff is inside it.
        return _quantile_or_largest(kept, 1 - self.rules.ood_quantile) * (1 + 1e-6)

    @cached_property
    def atom_distance(self) -> np.ndarray:
        """The latent distance at which an atom's novelty is 1; (119,) by atomic number."""
        judged = ~np.isnan(self._scores.atom_distances)
        usable = judged & self._atoms if (judged & self._atoms).any() else judged
        distances = self._scores.atom_distances
        alpha = 1 - self.rules.ood_quantile
        return self._by_element(
            lambda own: _quantile_or_largest(distances[own], alpha), usable, alpha
        )

    def _force_table(
        self, quantile: Callable[[np.ndarray], float], usable: np.ndarray, alpha: float
    ) -> np.ndarray:
        """Return `_by_element`, with no less than the pooled quantile for an element of few runs.

        However many frames those runs have, their scores may all be small by chance. Large ones
        are still heeded, since the pool would hide an element that the model is poor at.
        """
        scores = self._scores
        table = self._by_element(quantile, usable, alpha)
        pooled = quantile(usable)
        units = scores.independent[scores.owners]
        for number in np.unique(scores.numbers[usable]):
            holding = np.unique(units[usable & (scores.numbers == number)])
            if len(holding) < scores_needed(alpha):
                table[number] = max(table[number], pooled)
        return table

    def _of_atoms(self, values: np.ndarray, chosen: np.ndarray) -> float:
        """Return the quantile of the values (A,) where the mask (A,) is true."""
        units = self._scores.independent[self._scores.owners[chosen]]
        return hierarchical_quantile(values[chosen], units, self.rules.alpha)

    def _of_structures(self, values: np.ndarray, chosen: np.ndarray) -> float:
        """The same for values (S,)."""
        require_scores(int(chosen.sum()), self.rules.alpha, "calibration scores")
        units = self._scores.independent[chosen]
        return hierarchical_quantile(values[chosen], units, self.rules.alpha)

    def _by_element(
        self, quantile: Callable[[np.ndarray], float], usable: np.ndarray, alpha: float
    ) -> np.ndarray:
        """Return each element's quantile, or the pooled one if too few structures hold it."""
        scores = self._scores
        table = np.full(ELEMENTS, quantile(usable))
        for number in np.unique(scores.numbers[usable]):
            own = usable & (scores.numbers == number)
            if len(np.unique(scores.owners[own])) >= scores_needed(alpha):
                table[number] = quantile(own)
        return table


class PooledQuantiles(Quantiles):
    """One force factor for all elements."""

    def _force_table(
        self, quantile: Callable[[np.ndarray], float], usable: np.ndarray, alpha: float
    ) -> np.ndarray:
        return np.full(ELEMENTS, quantile(usable))


def _quantile_or_largest(values: np.ndarray, alpha: float) -> float:
    """For the distance cutoffs, which promise no coverage and so need not refuse a small set."""
    enough = len(values) >= scores_needed(alpha)
    return conformal_quantile(values, alpha) if enough else float(values.max())
