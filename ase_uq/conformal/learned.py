"""The learned error scale: a bounded power law in several distances, times a term that grows.

    scale = level · Π bounded(dₖ)^wₖ · max(1, d / knee),    all wₖ ≥ 0

The powers make the bar sharp among data like the calibration set. They level off just outside it,
where a Mahalanobis distance can grow a hundredfold with little harm. From there on the bar grows in
proportion to the latent distance d, as the paper's does. It never falls when any distance rises.
The constants here are part of the meaning of a saved model.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
from numba import njit

from ase_uq.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.conformal.evidence import Evidence
from ase_uq.conformal.scales import Scale

OVERSHOOT = 0.5
"""The logarithm of a distance goes on this far, smoothly, past the range that was seen."""
_RANGE, _KNEE = (0.01, 0.99), 0.9
_FEWEST = 20
"""Rows of one element that give it its own range."""
_POWER_PRIOR, _LEVEL_PRIOR, _HIGHEST_POWER = 5.0, 0.5, 3.0


@dataclass(frozen=True)
class PowerLaw:
    """For rows of K distances, of which the first is the d that grows without bound."""

    powers: np.ndarray
    """(K,)."""
    ranges: np.ndarray
    """(groups, 3, K): logarithms of the lowest, the knee and the highest distance."""
    levels: np.ndarray
    """(119,): each element's share of the logarithm of the scale."""

    def logs(self, distances: np.ndarray, groups: np.ndarray) -> np.ndarray:
        """Return the logarithms (rows,) of the scales, without the levels."""
        return _terms(distances, groups, self.ranges) @ np.append(self.powers, 1.0)

    @classmethod
    def fitted(
        cls, distances: np.ndarray, groups: np.ndarray, shares: np.ndarray, errors: np.ndarray
    ) -> PowerLaw:
        """Maximise the likelihood of exponential errors, which mild priors keep defined.

        ``shares`` (rows, 119) says how much of each row is of each element.
        """
        from scipy.optimize import minimize

        def spans(rows: np.ndarray) -> np.ndarray:
            return np.quantile(np.log(rows), [_RANGE[0], _KNEE, _RANGE[1]], axis=0)

        width, known = distances.shape[1], ~np.isnan(errors)
        ranges = np.tile(spans(distances), (ELEMENTS, 1, 1))
        for group in np.flatnonzero(np.bincount(groups) >= _FEWEST):
            ranges[group] = spans(distances[groups == group])
        present, levels = np.flatnonzero(shares[known].any(axis=0)), np.zeros(ELEMENTS)
        prior = np.r_[np.full(width, 1 / width), np.zeros(len(present) + 1)]
        if not known.any():
            return cls(prior[:width], ranges, levels)
        terms = _terms(distances, groups, ranges)[known]
        design = np.c_[terms[:, :width], shares[known][:, present], np.ones(len(terms))]
        sizes = (errors[known] + 1e-9) * np.exp(-terms[:, width])
        sizes /= np.mean(sizes * np.exp(-design @ prior))
        stiffness = np.r_[np.full(width, _POWER_PRIOR), np.full(len(present), _LEVEL_PRIOR), 0]

        def misfit(values: np.ndarray) -> tuple[float, np.ndarray]:
            logs, pull = design @ values, stiffness * (values - prior)
            ratios = sizes * np.exp(-logs)
            return np.sum(logs + ratios) + pull @ (values - prior) / 2, (1 - ratios) @ design + pull

        bounds = [(0, _HIGHEST_POWER)] * width + [(-20, 20)] * (len(present) + 1)
        best = minimize(misfit, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
        levels[present] = best[width:-1]
        return cls(best[:width], ranges, levels)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], width: int) -> PowerLaw:
        return cls(
            checked(arrays, "powers", (width,)),
            checked(arrays, "ranges", (ELEMENTS, 3, width)),
            checked(arrays, "levels", (ELEMENTS,)),
        )


class LearnedScale(Scale):
    """One law for energies and one for forces."""

    needs = "labels"

    def __init__(self, energy: PowerLaw, forces: PowerLaw) -> None:
        self._energy, self._forces = energy, forces

    def energy(self, evidence: Evidence) -> np.ndarray:
        law, groups = self._energy, np.zeros_like(evidence.sizes)
        logs = law.logs(_of_structures(evidence), groups)
        return np.exp(logs + evidence.averages(law.levels[evidence.numbers]))

    def forces(self, evidence: Evidence) -> np.ndarray:
        law = self._forces
        return np.exp(
            law.logs(_of_atoms(evidence), evidence.numbers) + law.levels[evidence.numbers]
        )

    @classmethod
    def fitted(
        cls, evidence: Evidence, energy_errors: np.ndarray, force_errors: np.ndarray
    ) -> Self:
        elements, groups = evidence.numbers[:, None] == np.arange(ELEMENTS), evidence.numbers
        per_atom, shares = energy_errors / evidence.sizes, evidence.averages(elements)
        return cls(
            PowerLaw.fitted(
                _of_structures(evidence), np.zeros_like(evidence.sizes), shares, per_atom
            ),
            PowerLaw.fitted(_of_atoms(evidence), groups, elements, force_errors),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return prefixed("energy", vars(self._energy)) | prefixed("forces", vars(self._forces))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(
            PowerLaw.from_arrays(under("energy", arrays), 3),
            PowerLaw.from_arrays(under("forces", arrays), 4),
        )


def _own(evidence: Evidence) -> np.ndarray:
    own = np.empty((len(evidence.numbers), 2))
    own[:, 0], own[:, 1] = evidence.atom_distances, evidence.atom_mahalanobis
    return own


def _of_structures(evidence: Evidence) -> np.ndarray:
    """Return (S, 3): the paper's d, and the root mean squares of the atoms' two distances."""
    atoms = np.sqrt(evidence.averages(np.square(_own(evidence))))
    return np.concatenate([evidence.distances[:, None], atoms], axis=1)


def _of_atoms(evidence: Evidence) -> np.ndarray:
    """Return (A, 4): the latent and the Mahalanobis distance around each atom, then its own."""
    own = _own(evidence)
    return np.concatenate([evidence.around(own), own], axis=1)


@njit(cache=True, nogil=True, error_model="numpy")
def _terms(distances: np.ndarray, groups: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return (rows, K + 1): the bounded logarithms, and then that of the growing term."""
    count, width = distances.shape
    terms = np.empty((count, width + 1))
    for row in range(count):
        own = ranges[groups[row]]
        for column in range(width):
            value = np.log(distances[row, column])
            if column == 0:  # comparisons in this order let NaN through
                terms[row, width] = 0.0 if value < own[1, 0] else value - own[1, 0]
            past = value - own[2, column]
            if value < own[0, column]:
                past = own[0, column] - own[2, column]
            elif past > 0:
                past = OVERSHOOT * np.tanh(past / OVERSHOOT)
            terms[row, column] = past + own[2, column] - own[1, column]
    return terms
