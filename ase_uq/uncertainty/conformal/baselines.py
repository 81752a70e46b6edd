"""Baselines that assume Gaussian errors. They promise no coverage."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ase_uq.uncertainty.conformal.quantiles import Quantiles


class RawQuantiles(Quantiles):
    """Takes the scale at its word, as a standard deviation."""

    def energy_bars(self, scales: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        return self._radii[0] * scales * sizes

    def _force_radii(self, scales: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self._radii[1] * scales

    @cached_property
    def _radii(self) -> np.ndarray:
        """Of the 1 - α interval and ball of a standard normal, in one and in three dimensions."""
        from scipy.special import chdtri

        alpha = self.rules.alpha
        scores = self._scores
        # For all atoms at once, they are taken as independent, in a structure of the usual size.
        atoms = scores.sizes.mean() if self.rules.force_coverage == "structure" else 1
        return np.sqrt(chdtri([1, 3], [alpha, 1 - (1 - alpha) ** (1 / atoms)]))


class LikelihoodQuantiles(RawQuantiles):
    """The paper's NLL method: σ² = a + b d², with a and b by maximum likelihood."""

    def energy_bars(self, scales: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        a, b = self._energy_variance
        return self._radii[0] * np.sqrt(a + b * scales**2) * self.energy_sizes(sizes)

    def _force_radii(self, scales: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        a, b = self._force_variance
        return self._radii[1] * np.sqrt(a + b * scales**2)

    @cached_property
    def _energy_variance(self) -> tuple[float, float]:
        scores = self._scores
        kept = self._structures
        errors = scores.energy_errors / self.energy_sizes(scores.sizes)
        return variance_law(errors[kept] ** 2, scores.energy_scales[kept])

    @cached_property
    def _force_variance(self) -> tuple[float, float]:
        scores = self._scores
        kept = self._labelled_atoms()
        return variance_law(scores.force_errors[kept] ** 2 / 3, scores.force_scales[kept])


def variance_law(squares: np.ndarray, distances: np.ndarray) -> tuple[float, float]:
    """Return the a, b ≥ 0 for which the variance a + b d² makes these squared errors likeliest."""
    from scipy.optimize import minimize_scalar

    usual = np.median(distances) ** 2

    def shape(logit: float) -> np.ndarray:
        return 1 + np.exp(logit) * distances**2 / usual

    def misfit(logit: float) -> float:
        return np.log(np.mean(squares / shape(logit)) + 1e-300) + np.mean(np.log(shape(logit)))

    logit = minimize_scalar(misfit, bounds=(-15, 15), method="bounded").x
    a = float(np.mean(squares / shape(logit)))
    return a, a * np.exp(logit) / usual
