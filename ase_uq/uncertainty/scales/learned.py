"""The learned error scale: a bounded power law in several distances, times a term that grows.

    scale = level · Π bounded(dₖ)^wₖ · max(1, d / knee),    all wₖ ≥ 0

The scale guesses an error's size, and calibration turns it into a bar. The dₖ are latent and
Mahalanobis distances from the training set, the knee is a high quantile of the distances in the
fit, and the level depends on the element. The powers make the bar sharp among data like the
calibration set. They level off just outside it, where a Mahalanobis distance can grow a hundredfold
with little harm. From the knee on, the bar grows in proportion to the latent distance d, as that of
Hu et al. (arXiv:2208.08337) does. It never falls when any distance rises.

The constants here are part of the meaning of a saved model. In shapes, S counts structures, A all
their atoms, and 119 is a table by atomic number.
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
"""How far the logarithm of a distance goes on, smoothly, past the range that was seen."""


@dataclass(frozen=True)
class PowerLawFit:
    """How the power law is fitted. All were set by hand."""

    force_quantiles: tuple[float, float, float] = (0.01, 0.9, 0.99)
    """The quantiles of a distance that are its lowest value, the knee and its highest value."""
    energy_quantiles: tuple[float, float, float] = (0.01, 0.99, 0.99)
    """The same for the law of the energies."""
    fewest_rows: int = 20
    """An element with fewer rows takes the range of distances of all elements together."""
    prior_power: float = 0.25
    """The power that each distance has before any errors are seen."""
    power_stiffness: float = 5.0
    """The inverse variance of the Gaussian prior on a power."""
    level_stiffness: float = 0.5
    """The inverse variance of the Gaussian prior on an element's logarithmic level."""
    highest_power: float = 3.0
    """The upper bound on a power."""
    level_bounds: tuple[float, float] = (-20, 20)
    """The bounds on a logarithmic level."""
    least_error: float = 1e-9
    """eV or eV/Å, added to each error so that none is zero."""


FIT = PowerLawFit()


@dataclass(frozen=True)
class PowerLaw:
    """The fitted law for rows of K distances, of which the first is the unbounded d.

    A row is an atom or a structure. Its group selects its ranges: an atom's group is its atomic
    number, and all structures are in group 0.
    """

    powers: np.ndarray
    """The power (K,) of each distance."""
    ranges: np.ndarray
    """The logarithms (groups, 3, K) of the lowest, the knee and the highest distance."""
    levels: np.ndarray
    """What each element adds to the logarithm of the scale, (119,)."""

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
        """Fit the law to absolute ``errors`` (rows,), with mild priors.

        ``shares`` (rows, 119) are the atomic fractions of each row. Forces maximise the likelihood
        of exponential errors. Energies, which come with their atom ``counts``, minimise the mean
        bar times the mean score instead. They are few and have long tails, and the likelihood would
        give a wider mean bar than a constant's.
        """
        from scipy.optimize import minimize

        width = distances.shape[1]
        known = ~np.isnan(errors)
        quantiles = FIT.force_quantiles if counts is None else FIT.energy_quantiles
        ranges = _log_ranges(distances, groups, quantiles)
        present = np.flatnonzero(shares[known].any(axis=0))
        levels = np.zeros(ELEMENTS)
        # The parameters are the powers, the levels of the elements present, and a free constant.
        prior = np.r_[np.full(width, FIT.prior_power), np.zeros(len(present) + 1)]
        if not known.any():
            return cls(prior[:width], ranges, levels)
        terms = _log_terms(distances, groups, ranges)[known]
        design = np.c_[terms[:, :width], shares[known][:, present], np.ones(len(terms))]
        targets = (errors[known] + FIT.least_error) * np.exp(-terms[:, width])
        targets /= np.mean(targets * np.exp(-design @ prior))
        stiffness = np.r_[
            np.full(width, FIT.power_stiffness), np.full(len(present), FIT.level_stiffness), 0
        ]

        def loss_and_gradient(parameters: np.ndarray) -> tuple[float, np.ndarray]:
            log_scales = design @ parameters
            prior_gradient = stiffness * (parameters - prior)
            scores = targets * np.exp(-log_scales)
            if counts is None:
                loss = np.sum(log_scales + scores)
                slopes = 1 - scores
            else:
                bars = counts[known] * np.exp(log_scales + terms[:, width])
                loss = len(log_scales) * np.log(bars.sum() * scores.sum())
                slopes = bars / bars.mean() - scores / scores.mean()
            prior_loss = prior_gradient @ (parameters - prior) / 2
            return loss + prior_loss, slopes @ design + prior_gradient

        bounds = [(0, FIT.highest_power)] * width + [FIT.level_bounds] * (len(present) + 1)
        best = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=bounds).x
        levels[present] = best[width:-1]
        return cls(best[:width], ranges, levels)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray], width: int) -> PowerLaw:
        """Check the arrays of a model file, and build a law of ``width`` distances from them."""
        return cls(
            checked(arrays, "powers", (width,)),
            checked(arrays, "ranges", (ELEMENTS, 3, width)),
            checked(arrays, "levels", (ELEMENTS,)),
        )


class LearnedScale(Scale):
    """The error scale with one fitted power law for energies and one for forces."""

    name = "learned"
    needs = "labels"

    def __init__(self, energy: PowerLaw, forces: PowerLaw) -> None:
        self._energy = energy
        self._forces = forces

    def energy(self, signals: Signals) -> np.ndarray:
        """Return the scale (S,) of each structure's energy error per atom."""
        levels = signals.averages(self._energy.levels[signals.numbers])
        return self._energy.scales(
            _structure_distances(signals), np.zeros_like(signals.sizes), levels
        )

    def forces(self, signals: Signals) -> np.ndarray:
        """Return the scale (A,) of each atom's force error."""
        levels = self._forces.levels[signals.numbers]
        return self._forces.scales(_atom_distances(signals), signals.numbers, levels)

    @classmethod
    def fitted(cls, signals: Signals, energy_errors: np.ndarray, force_errors: np.ndarray) -> Self:
        """Fit both laws to the absolute errors (S,) and (A,) of some calibration structures."""
        elements = signals.numbers[:, None] == np.arange(ELEMENTS)
        groups = signals.numbers
        sizes = signals.sizes
        shares = signals.averages(elements)
        return cls(
            PowerLaw.fitted(
                _structure_distances(signals),
                np.zeros_like(sizes),
                shares,
                energy_errors / sizes,
                sizes,
            ),
            PowerLaw.fitted(_atom_distances(signals), groups, elements, force_errors),
        )

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the numbers of both laws, for a model file."""
        return prefixed("energy", vars(self._energy)) | prefixed("forces", vars(self._forces))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Rebuild the scale from what `arrays` returned."""
        return cls(
            # A structure has two distances, and an atom has four.
            PowerLaw.from_arrays(under("energy", arrays), 2),
            PowerLaw.from_arrays(under("forces", arrays), 4),
        )


def _log_ranges(
    distances: np.ndarray, groups: np.ndarray, quantiles: tuple[float, float, float]
) -> np.ndarray:
    """Return `PowerLaw.ranges`: these quantiles of the logarithms of each group's distances."""
    pooled = np.quantile(np.log(distances), quantiles, axis=0)
    ranges = np.tile(pooled, (ELEMENTS, 1, 1))
    for group in np.flatnonzero(np.bincount(groups) >= FIT.fewest_rows):
        ranges[group] = np.quantile(np.log(distances[groups == group]), quantiles, axis=0)
    return ranges


def _structure_distances(signals: Signals) -> np.ndarray:
    """Return (S, 2): each structure's latent distance d and its Mahalanobis distance."""
    distances = np.empty((len(signals.sizes), 2))
    distances[:, 0] = signals.nearest
    distances[:, 1] = signals.mahalanobis
    return distances


def _atom_distances(signals: Signals) -> np.ndarray:
    """Return (A, 4): the latent and the Mahalanobis distance around each atom, then at it.

    The first two are root mean squares over the atom and its neighbours.
    """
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
    """Evaluate the law for each row of distances."""
    terms = _log_terms(distances, groups, ranges)
    out = np.empty(len(terms))
    for row in range(len(terms)):
        value = terms[row, -1] + levels[row]
        for column in range(len(powers)):
            value += powers[column] * terms[row, column]
        out[row] = np.exp(value)
    return out


@compiled
def _log_terms(distances: np.ndarray, groups: np.ndarray, ranges: np.ndarray) -> np.ndarray:
    """Return (rows, K + 1): the bounded ln(dₖ / knee), and then ln max(1, d / knee)."""
    count, width = distances.shape
    terms = np.empty((count, width + 1))
    for row in range(count):
        group = groups[row]
        for column in range(width):
            lowest = ranges[group, 0, column]
            knee = ranges[group, 1, column]
            highest = ranges[group, 2, column]
            value = np.log(distances[row, column])
            if column == 0:  # comparisons in this order let NaN through
                terms[row, width] = 0.0 if value < knee else value - knee
            past_highest = value - highest
            if value < lowest:
                past_highest = lowest - highest
            elif past_highest > 0:
                past_highest = OVERSHOOT * np.tanh(past_highest / OVERSHOOT)
            terms[row, column] = past_highest + highest - knee
    return terms
