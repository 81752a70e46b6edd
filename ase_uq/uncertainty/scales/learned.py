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

from ase_uq.runtime.compiling import compiled
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.uncertainty.scales.base import Scale
from ase_uq.uncertainty.signals import Signals

OVERSHOOT = 0.5
"""The logarithm of a distance goes on this far, smoothly, past the range that was seen."""
_FORCE_RANGE, _ENERGY_RANGE = (0.01, 0.9, 0.99), (0.01, 0.99, 0.99)
"""The quantiles of a distance that are its lowest value, the knee, and its highest value."""
_FEWEST = 20
"""Rows of one element that give it its own range."""
_POWER_PRIOR = 5.0
_LEVEL_PRIOR = 0.5
_HIGHEST_POWER = 3.0


@dataclass(frozen=True)
class PowerLaw:
    """For rows of K distances, of which the first is the d that grows without bound."""

    powers: np.ndarray
    """(K,)."""
    ranges: np.ndarray
    """(groups, 3, K): logarithms of the lowest, the knee and the highest distance."""
    levels: np.ndarray
    """(119,): each element's share of the logarithm of the scale."""

    def scales(self, distances: np.ndarray, groups: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Return one scale for each row, given its group and its mean of the `levels`."""
        return _scales(distances, groups, levels, self.powers, self.ranges)

    @classmethod
    def fitted(
        cls,
        distances: np.ndarray,
        groups: np.ndarray,
        shares: np.ndarray,
        errors: np.ndarray,
        counts: np.ndarray | None = None,
    ) -> PowerLaw:
        """Fit errors (rows,) with mild priors. ``shares`` (rows, 119) are those of the elements.

        Forces maximise the likelihood of exponential errors. Energies, which come with their atom
        ``counts``, minimise the mean bar times the mean score instead. They are few and have long
        tails, and the likelihood would give a wider mean bar than a constant's.
        """
        from scipy.optimize import minimize

        def spans(rows: np.ndarray) -> np.ndarray:
            return np.quantile(
                np.log(rows), _FORCE_RANGE if counts is None else _ENERGY_RANGE, axis=0
            )

        width = distances.shape[1]
        known = ~np.isnan(errors)
        ranges = np.tile(spans(distances), (ELEMENTS, 1, 1))
        for group in np.flatnonzero(np.bincount(groups) >= _FEWEST):
            ranges[group] = spans(distances[groups == group])
        present = np.flatnonzero(shares[known].any(axis=0))
        levels = np.zeros(ELEMENTS)
        prior = np.r_[np.full(width, 0.25), np.zeros(len(present) + 1)]
        if not known.any():
            return cls(prior[:width], ranges, levels)
        terms = _terms(distances, groups, ranges)[known]
        design = np.c_[terms[:, :width], shares[known][:, present], np.ones(len(terms))]
        sizes = (errors[known] + 1e-9) * np.exp(-terms[:, width])
        sizes /= np.mean(sizes * np.exp(-design @ prior))
        stiffness = np.r_[np.full(width, _POWER_PRIOR), np.full(len(present), _LEVEL_PRIOR), 0]

        def misfit(values: np.ndarray) -> tuple[float, np.ndarray]:
            logs = design @ values
            pull = stiffness * (values - prior)
            ratios = sizes * np.exp(-logs)
            if counts is None:
                value = np.sum(logs + ratios)
                slopes = 1 - ratios
            else:
                bars = counts[known] * np.exp(logs + terms[:, width])
                value = len(logs) * np.log(bars.sum() * ratios.sum())
                slopes = bars / bars.mean() - ratios / ratios.mean()
            return value + pull @ (values - prior) / 2, slopes @ design + pull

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

    name = "learned"
    needs = "labels"

    def __init__(self, energy: PowerLaw, forces: PowerLaw) -> None:
        self._energy = energy
        self._forces = forces

    def energy(self, signals: Signals) -> np.ndarray:
        levels = signals.averages(self._energy.levels[signals.numbers])
        return self._energy.scales(_of_structures(signals), np.zeros_like(signals.sizes), levels)

    def forces(self, signals: Signals) -> np.ndarray:
        levels = self._forces.levels[signals.numbers]
        return self._forces.scales(_of_atoms(signals), signals.numbers, levels)

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        elements = signals.numbers[:, None] == np.arange(ELEMENTS)
        groups = signals.numbers
        sizes = signals.sizes
        shares = signals.averages(elements)
        return cls(
            PowerLaw.fitted(
                _of_structures(signals),
                np.zeros_like(sizes),
                shares,
                energy_errors / sizes,
                sizes,
            ),
            PowerLaw.fitted(_of_atoms(signals), groups, elements, force_errors),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return prefixed("energy", vars(self._energy)) | prefixed("forces", vars(self._forces))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(
            PowerLaw.from_arrays(under("energy", arrays), 2),
            PowerLaw.from_arrays(under("forces", arrays), 4),
        )


def _of_structures(signals: Signals) -> np.ndarray:
    """Return (S, 2): the paper's d, and the Mahalanobis distance."""
    both = np.empty((len(signals.sizes), 2))
    both[:, 0] = signals.nearest
    both[:, 1] = signals.mahalanobis
    return both


def _of_atoms(signals: Signals) -> np.ndarray:
    """Return (A, 4): the root mean squares of the latent and the Mahalanobis distance over each
    atom and those near it, and then the two themselves."""
    distances = np.empty((len(signals.numbers), 4))
    distances[:, 0] = signals.nearby_nearest
    distances[:, 1] = signals.nearby_mahalanobis
    distances[:, 2] = signals.atom_nearest
    distances[:, 3] = signals.atom_mahalanobis
    return distances


@compiled
def _scales(
    distances: np.ndarray,
    groups: np.ndarray,
    levels: np.ndarray,
    powers: np.ndarray,
    ranges: np.ndarray,
) -> np.ndarray:
    terms = _terms(distances, groups, ranges)
    out = np.empty(len(terms))
    for row in range(len(terms)):
        value = terms[row, -1] + levels[row]
        for column in range(len(powers)):
            value += powers[column] * terms[row, column]
        out[row] = np.exp(value)
    return out


@compiled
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
