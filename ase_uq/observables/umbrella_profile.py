"""The free energy along a coordinate from umbrella windows, with its sampling error.

The free energy is F(s) = −kT ln p(s), where p is the probability density of the coordinate s. MBAR
(Shirts and Chodera, arXiv:0801.1426, cited from memory) weights the samples. They are then
reweighted to a window whose mean lies at s. Its distribution is nearly normal, which gives p(s)
without the bias of a histogram's bins.

In shapes, T counts the samples of one window, K the windows and P the points of the profile.
"""

from __future__ import annotations

import logging
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp, softmax

from ase_uq.dynamics.coordinates import Coordinate
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.uncertainty.conformal.series import sampling_error


@dataclass(frozen=True)
class ProfileSettings:
    """How the samples are used and judged. The values were set by hand."""

    blocks: int = 24
    """The sampling error comes from leaving out each of this many stretches of the run."""
    most_biases: int = 15_000_000
    """MBAR needs each sample's bias in each window. Beyond this many, which bounds the memory, only
    the first part of each block is used."""
    narrowing: float = 0.7
    """The window at a point has this share of the others' width, which makes it more normal."""
    reach: float = 8.0
    """Samples further than this many widths from a point do not count for it."""
    least_overlap: float = 0.03
    """Neighbouring windows need this element of MBAR's overlap matrix, as is customary."""
    hysteresis_factor: float = 3.0
    """Two runs disagree if they differ by over this factor times their bar, and by over kT."""


PROFILE = ProfileSettings()


class UmbrellaProfile:
    """The free energy, in kT, of the ``values`` (T, K) from windows in ascending order."""

    def __init__(
        self, coordinate: Coordinate, values: np.ndarray, centres: np.ndarray, widths: np.ndarray
    ) -> None:
        self._coordinate = coordinate
        self._centres = centres
        self._widths = widths
        blocks = values[len(values) % PROFILE.blocks :].reshape(PROFILE.blocks, -1, len(centres))
        length = PROFILE.most_biases // (PROFILE.blocks * len(centres) ** 2)
        values = blocks[:, :length].reshape(-1, len(centres))
        self._known: dict[float, np.ndarray] = {}
        self.samples = centres + coordinate.gap(values, centres)
        """(T, K). Those of a dihedral lie near their windows' centres, also beyond 360°."""
        self.means = self.samples.mean(axis=0)
        """(K,): where each window has sampled."""
        self._biases = (coordinate.gap(values.ravel(), centres[:, None]) / widths[:, None]) ** 2 / 2
        self._whole = _solved(self._biases, self._guess())
        matrix = self._whole.compute_overlap()["matrix"] if len(centres) > 1 else np.ones((1, 1))
        self.overlaps = np.diag(matrix, 1)
        """(K − 1,): the overlap of each window with the next."""

    def free_energies(self, points: np.ndarray) -> np.ndarray:
        """Return F / kT at P points: a row from the whole run, and then one without each block."""
        for point in set(points) - self._known.keys():
            self._known[point] = self._at(point)
        return np.transpose([self._known[point] for point in points])

    def _guess(self) -> np.ndarray:
        """Return the windows' free energies (K,) in kT, by integrating their mean forces."""
        slopes = (self._centres - self.means) / self._widths**2
        rises = np.diff(self.means) * (slopes[1:] + slopes[:-1]) / 2
        guess = np.r_[0, rises.cumsum()] + (slopes * self._widths) ** 2 / 2
        return guess - guess[0]

    @cached_property
    def _log_weights(self) -> np.ndarray:
        """The logarithm of each sample's weight: in the whole run, and then without each block.

        Leaving out a block changes little, so one Newton step solves MBAR's equations again.
        """
        offsets = self._whole.f_k
        shares = softmax(offsets[:, None] - self._biases, axis=0)  # of each sample, by window
        hessian = np.diag(shares.sum(axis=1)) - shares @ shares.T
        by_block = shares.reshape(len(offsets), PROFILE.blocks, -1).sum(axis=2)
        surplus = by_block - by_block.mean(axis=1, keepdims=True)
        changes = np.linalg.lstsq(hessian * (1 - 1 / PROFILE.blocks), surplus, rcond=1e-10)[0]
        whole = -logsumexp(offsets[:, None] - self._biases, axis=0)
        without = whole - np.log(np.exp(changes.T) @ shares)
        blocks = np.arange(len(whole)) * PROFILE.blocks // len(whole)
        without[blocks, np.arange(len(whole))] = -np.inf
        return np.vstack([whole, without])

    def _at(self, point: float) -> np.ndarray:
        """Return F / kT at one point, from the window whose mean would lie there."""
        order = np.argsort(self.means)
        width = PROFILE.narrowing * np.interp(point, self.means[order], self._widths[order])
        pulls = (self._centres - self.means) / self._widths**2
        pull = np.interp(point, self.means[order], pulls[order])
        gaps = self._coordinate.gap(self.samples.ravel(), point)
        is_near = abs(gaps) < PROFILE.reach * width
        gaps = gaps[is_near]
        # The bias of this window is zero at the point itself.
        in_window = self._log_weights[:, is_near] + pull * gaps - (gaps / width) ** 2 / 2
        log_mass = logsumexp(in_window, axis=1)
        weights = np.exp(in_window - log_mass[:, None])
        mean = weights @ gaps
        variance = weights @ gaps**2 - mean**2
        return -log_mass + mean**2 / (2 * variance) + np.log(variance) / 2


def jackknife_error(estimates: np.ndarray, alpha: float) -> np.ndarray:
    """Return the half-width (P,) of the 1 − α interval, from the rows of `free_energies`.

    The jackknife's pseudo-values form a time series, so blocks that are correlated count as fewer.
    """
    blocks = len(estimates) - 1
    return sampling_error(blocks * estimates[0] - (blocks - 1) * estimates[1:], alpha)


def hysteresis(one: UmbrellaProfile, other: UmbrellaProfile) -> tuple[float, np.ndarray] | None:
    """Return by how many kT two runs of the same windows disagree, and between which two values.

    It is None if they agree. Windows may overlap in the coordinate and still hold different
    structures, if a slow motion is missing from it. The result then depends on how they were begun.
    """
    points = np.sort(one.means + other.means) / 2
    estimates = [profile.free_energies(points) for profile in (one, other)]
    gaps = estimates[0][0] - estimates[1][0]
    ends = np.sort([gaps.argmin(), gaps.argmax()])
    errors = [jackknife_error(np.diff(rows[:, ends]), 0.1)[0] for rows in estimates]
    size = float(np.ptp(gaps))
    agrees = size < max(PROFILE.hysteresis_factor * np.hypot(*errors), 1)
    return None if agrees else (size, points[ends])


def _solved(biases: np.ndarray, guess: np.ndarray) -> Any:
    """Return pymbar's solution for the ``biases`` (K, T·K) in kT."""
    # pymbar advertises JAX as it is imported, and warns of windows that we judge ourselves.
    logging.getLogger("pymbar").setLevel(logging.ERROR)
    from pymbar import MBAR

    counts = np.full(len(biases), biases.shape[1] // len(biases))
    protocol = [{"method": "adaptive", "tol": 1e-6, "options": {"min_sc_iter": 0, "maxiter": 200}}]
    with one_blas_thread:
        return MBAR(biases, counts, initial_f_k=guess, solver_protocol=protocol)
