"""The conformal factors that turn error scales into bars, and the out-of-distribution cutoffs.

A score is a calibration error divided by its error scale. The 1 - α quantile of the scores, times
the scale of a new structure, is that structure's bar. A latent distance is the distance from the
training set among the network's last-layer vectors. "Pooled" means over all elements together. In
shapes, S counts structures, A all their atoms, and 119 is a table by atomic number.
"""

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

USUAL_QUANTILE = 0.9
"""A "usual" error is one that nine in ten stay under, whatever α the user chose."""
USUAL_ALPHA = 0.1
"""The miscoverage rate that belongs to `USUAL_QUANTILE`."""
CUTOFF_ROUNDING = 1e-6
"""Relative room for rounding, so that the structure that sets a cutoff lies inside it."""


@dataclass(frozen=True)
class Rules:
    """The settings that say how quantiles are taken from stored calibration errors."""

    alpha: float
    """The share of errors that may lie outside their bar."""
    ood_quantile: float
    """The share of calibration structures inside the out-of-distribution cutoff."""
    force_coverage: str
    """Whether force bars cover each "atom" by itself, or all atoms of a "structure" at once."""
    energy_score: str
    """Whether the energy error is scored "per_atom" or as a "total"."""


class Quantiles:
    """The conformal factors and the distance cutoffs of one set of calibration errors.

    ``trusted`` (119,) is false for elements whose bars are infinite anyway. Their atoms, and the
    structures that hold them, are left out, so that the stated coverage holds for the finite bars.
    """

    def __init__(self, scores: CalibrationErrors, rules: Rules, trusted: np.ndarray) -> None:
        self._scores = scores
        self.rules = rules
        self.trusted = trusted
        self._trusted_atoms = trusted[scores.numbers]
        self._trusted_structures = (
            np.bincount(scores.owners, ~self._trusted_atoms, len(scores)) == 0
        )

    def check(self) -> None:
        """Raise `InputError` if there are too few scores for an energy bar."""
        which = "" if self._trusted_structures.all() else " made of elements seen in training"
        require_scores(self.count, self.rules.alpha, f"calibration structures{which}")

    @property
    def count(self) -> int:
        """How many structures have a finite energy bar to score."""
        return int(self._trusted_structures.sum())

    @cached_property
    def has_forces(self) -> bool:
        """Whether enough structures have force labels for a force bar."""
        labelled = self._scores.owners[self._trusted_atoms & ~np.isnan(self._scores.force_errors)]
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
        """Return the force bars (A,) in eV/Å as if every element were trusted."""
        return self.forces[numbers] * scales

    def _labelled_atoms(self) -> np.ndarray:
        """Return the mask (A,) of the atoms with a force score; too few are refused."""
        usable = self._trusted_atoms & ~np.isnan(self._scores.force_errors)
        count = len(np.unique(self._scores.owners[usable]))
        require_scores(count, self.rules.alpha, "calibration structures with force labels")
        return usable

    @cached_property
    def usual_force_error(self) -> float:
        """The force error (eV/Å) that nine in ten calibration atoms stay under."""
        return float(np.nanquantile(self._scores.force_errors[self._trusted_atoms], USUAL_QUANTILE))

    @cached_property
    def usual_force_factors(self) -> np.ndarray:
        """The factors (119,) that turn the force scale into a usual error, whatever α is."""
        values = self._scores.force_errors / self._scores.force_scales
        return self._force_table(
            lambda mask: float(np.quantile(values[mask], USUAL_QUANTILE)),
            self._labelled_atoms(),
            USUAL_ALPHA,
        )

    @cached_property
    def usual_stress_factor(self) -> float:
        """The factor that turns the stress scale into a usual error, whatever α is."""
        return float(np.quantile(self._stress_scores, USUAL_QUANTILE))

    @cached_property
    def energy(self) -> float:
        """The factor on the energy scale, and on the atom count if the score is per atom."""
        scores = self._scores
        values = scores.energy_errors / scores.energy_scales / self.energy_sizes(scores.sizes)
        return self._structure_quantile(values, self._trusted_structures)

    @cached_property
    def forces(self) -> np.ndarray:
        """The factor on the force scale for each element, (119,)."""
        scores = self._scores
        values = scores.force_errors / scores.force_scales
        usable = self._labelled_atoms()
        if self.rules.force_coverage == "atom":
            return self._force_table(partial(self._atom_quantile, values), usable, self.rules.alpha)
        worst = np.full(len(scores), -np.inf)
        np.maximum.at(worst, scores.owners[usable], values[usable])
        return np.full(ELEMENTS, self._structure_quantile(worst, worst >= 0))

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
        """The factor on the stress scale."""
        self.require_stress()
        values = self._scores.stress_errors / self._scores.stress_scales
        return self._structure_quantile(values, self._trusted_structures & ~np.isnan(values))

    @cached_property
    def usual_stress_error(self) -> float:
        """The stress error (eV/Å³) that nine in ten calibration structures stay under, or zero."""
        errors = self._scores.stress_errors[self._trusted_structures]
        return float(np.nanquantile(errors, USUAL_QUANTILE)) if len(self._stress_scores) else 0.0

    @cached_property
    def _stress_scores(self) -> np.ndarray:
        values = (self._scores.stress_errors / self._scores.stress_scales)[self._trusted_structures]
        return values[~np.isnan(values)]

    @cached_property
    def alpha_factor(self) -> float:
        """The factor that turns a usual error into a bar at this α."""
        scores = self._scores
        errors = (
            scores.force_errors[self._trusted_atoms] if self.has_forces else scores.energy_errors
        )
        at_alpha, usual = np.nanquantile(errors, [1 - self.rules.alpha, USUAL_QUANTILE])
        return float(at_alpha / usual) if usual > 0 else 1.0

    @cached_property
    def distance(self) -> float:
        """The latent distance beyond which a structure is out of distribution."""
        distances = self._scores.distances
        kept = distances[self._trusted_structures] if self._trusted_structures.any() else distances
        return _quantile_or_largest(kept, 1 - self.rules.ood_quantile) * (1 + CUTOFF_ROUNDING)

    @cached_property
    def atom_distance(self) -> np.ndarray:
        """The latent distance at which an atom's novelty is 1; (119,) by atomic number."""
        judged = ~np.isnan(self._scores.atom_distances)
        usable = judged & self._trusted_atoms if (judged & self._trusted_atoms).any() else judged
        distances = self._scores.atom_distances
        alpha = 1 - self.rules.ood_quantile
        return self._by_element(
            lambda mask: _quantile_or_largest(distances[mask], alpha), usable, alpha
        )

    def _force_table(
        self, quantile: Callable[[np.ndarray], float], usable: np.ndarray, alpha: float
    ) -> np.ndarray:
        """Return each element's force quantile (119,), raised to the pooled one if it has few runs.

        However many frames those MD runs have, their scores may all be small by chance. Large
        scores still count, since pooling would hide an element that the model is poor at.
        ``quantile`` takes a mask (A,) of atoms, and ``usable`` is the mask of all that have a
        score.
        """
        scores = self._scores
        table = self._by_element(quantile, usable, alpha)
        pooled = quantile(usable)
        units = scores.independent[scores.owners]
        for number in np.unique(scores.numbers[usable]):
            runs_with_element = np.unique(units[usable & (scores.numbers == number)])
            if len(runs_with_element) < scores_needed(alpha):
                table[number] = max(table[number], pooled)
        return table

    def _atom_quantile(self, values: np.ndarray, chosen: np.ndarray) -> float:
        """Return the quantile of the chosen values (A,), counting each structure or run once."""
        units = self._scores.independent[self._scores.owners[chosen]]
        return hierarchical_quantile(values[chosen], units, self.rules.alpha)

    def _structure_quantile(self, values: np.ndarray, chosen: np.ndarray) -> float:
        """Return the quantile of the chosen values (S,), counting each run once."""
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
            of_element = usable & (scores.numbers == number)
            if len(np.unique(scores.owners[of_element])) >= scores_needed(alpha):
                table[number] = quantile(of_element)
        return table


class PooledQuantiles(Quantiles):
    """Quantiles with one force factor for all elements."""

    def _force_table(
        self, quantile: Callable[[np.ndarray], float], usable: np.ndarray, alpha: float
    ) -> np.ndarray:
        return np.full(ELEMENTS, quantile(usable))


def _quantile_or_largest(values: np.ndarray, alpha: float) -> float:
    """Return the conformal quantile, or the largest value if there are too few for it.

    This is for the distance cutoffs, which promise no coverage and so need not refuse a small set.
    """
    enough = len(values) >= scores_needed(alpha)
    return conformal_quantile(values, alpha) if enough else float(values.max())
