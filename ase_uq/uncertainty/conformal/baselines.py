"""Error bars that assume Gaussian errors, as baselines for the conformal ones.

They replace the conformal quantile by that of a normal distribution, and promise no coverage. In
shapes, S counts the structures and A all their atoms.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ase_uq.uncertainty.conformal.quantiles import Quantiles

LOG_RATIO_BOUNDS = (-15, 15)
"""The range of ln(b d² / a) that `variance_law` searches, at the median distance d."""


class RawQuantiles(Quantiles):
    """Takes the error scale as the standard deviation of a Gaussian, without calibrating it."""

    def energy_bars(self, scales: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the bars (S,) in eV, given the deviations per atom and the atom counts."""
        return self._gaussian_radii[0] * scales * sizes

    def _force_radii(self, scales: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        return self._gaussian_radii[1] * scales

    @cached_property
    def _gaussian_radii(self) -> np.ndarray:
        """The radii (2,) that hold 1 - α of a standard normal in one and in three dimensions."""
        from scipy.special import chdtri

        alpha = self.rules.alpha
        scores = self._scores
        # A bar for all atoms at once takes them as independent, in a structure of the mean size.
        atoms = scores.sizes.mean() if self.rules.force_coverage == "structure" else 1
        return np.sqrt(chdtri([1, 3], [alpha, 1 - (1 - alpha) ** (1 / atoms)]))


class LikelihoodQuantiles(RawQuantiles):
    """The negative log-likelihood (NLL) method of Hu et al., arXiv:2208.08337.

    The variance of an error is σ² = a + b d², where d is the error scale, a distance from the
    training data. The numbers a and b are fitted by maximum likelihood.
    """

    def energy_bars(self, scales: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the bars (S,) in eV of structures with these distances and atom counts."""
        a, b = self._energy_variance
        return self._gaussian_radii[0] * np.sqrt(a + b * scales**2) * self.energy_sizes(sizes)

    def _force_radii(self, scales: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        a, b = self._force_variance
        return self._gaussian_radii[1] * np.sqrt(a + b * scales**2)

    @cached_property
    def _energy_variance(self) -> tuple[float, float]:
        """The coefficients a and b for the energy."""
        scores = self._scores
        kept = self._trusted_structures
        errors = scores.energy_errors / self.energy_sizes(scores.sizes)
        return variance_law(errors[kept] ** 2, scores.energy_scales[kept])

    @cached_property
    def _force_variance(self) -> tuple[float, float]:
        """The coefficients a and b for one component of a force."""
        scores = self._scores
        kept = self._labelled_atoms()
        # A third of the squared length of an error belongs to each component.
        return variance_law(scores.force_errors[kept] ** 2 / 3, scores.force_scales[kept])


def variance_law(squares: np.ndarray, distances: np.ndarray) -> tuple[float, float]:
    """Return the a, b ≥ 0 for which the variance a + b d² makes these squared errors likeliest."""
    from scipy.optimize import minimize_scalar

    median_square = np.median(distances) ** 2

    # For a given ratio b / a, the best a is known in closed form, so only the ratio is searched.
    def relative_variance(log_ratio: float) -> np.ndarray:
        return 1 + np.exp(log_ratio) * distances**2 / median_square

    def negative_log_likelihood(log_ratio: float) -> float:
        variances = relative_variance(log_ratio)
        return np.log(np.mean(squares / variances) + 1e-300) + np.mean(np.log(variances))

    log_ratio = minimize_scalar(
        negative_log_likelihood, bounds=LOG_RATIO_BOUNDS, method="bounded"
    ).x
    a = float(np.mean(squares / relative_variance(log_ratio)))
    return a, a * np.exp(log_ratio) / median_square
