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
    most_samples: int = 2400
    """A longer run is thinned to this many samples of each window, which bounds the cost."""
    narrowing: float = 0.7
    """The window at a point has this share of the others' width, which makes it more normal."""
    reach: float = 8.0
    """Samples further than this many widths from a point do not count for it."""
    least_overlap: float = 0.03
    """Neighbouring windows need this element of MBAR's overlap matrix, as is customary."""
    passage_reach: float = 0.24
    """A passage takes a replica up or down by this factor times the root of the number of looks,
    in windows. Replicas walk at random, so any run then has about ten such passages or more."""
    longest_passage: int = 8
    """It is never more windows than this."""
    fewest_passages: int = 2
    """Each stretch of windows needs this many passages in each direction."""


PROFILE = ProfileSettings()


class UmbrellaProfile:
    """The free energy, in kT, of the ``values`` (T, K) from windows in ascending order."""

    def __init__(
        self, coordinate: Coordinate, values: np.ndarray, centres: np.ndarray, widths: np.ndarray
    ) -> None:
        self._coordinate = coordinate
        self._centres = centres
        self._widths = widths
        values = values[:: -(-len(values) // PROFILE.most_samples)]
        values = values[len(values) % PROFILE.blocks :]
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
        return np.transpose([self._at(point, self._log_weights) for point in points])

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

    def _at(self, point: float, log_weights: np.ndarray) -> np.ndarray:
        order = np.argsort(self.means)
        width = PROFILE.narrowing * np.interp(point, self.means[order], self._widths[order])
        pulls = (self._centres - self.means) / self._widths**2
        pull = np.interp(point, self.means[order], pulls[order])
        gaps = self._coordinate.gap(self.samples.ravel(), point)
        is_near = abs(gaps) < PROFILE.reach * width
        gaps = gaps[is_near]
        # The bias of this window is zero at the point itself.
        in_window = log_weights[:, is_near] + pull * gaps - (gaps / width) ** 2 / 2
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


def impassable_stretch(replicas: np.ndarray) -> tuple[int, int] | None:
    """Return the first and last window of the stretch that replicas do not pass, if there is one.

    ``replicas`` (T, K) says which was in each window. Windows may overlap in the coordinate and
    still hold different structures, if a slow motion is missing from it. No replica then passes.
    """
    count = replicas.shape[1]
    span = min(
        int(PROFILE.passage_reach * np.sqrt(len(replicas))), PROFILE.longest_passage, count - 1
    )
    paths = np.argsort(replicas, axis=1).T
    blocked = []
    for first in range(count - span if span else 0):
        changes = [np.diff(path[(path == first) | (path == first + span)]) for path in paths]
        passages = np.concatenate(changes)
        if min((passages > 0).sum(), (passages < 0).sum()) < PROFILE.fewest_passages:
            blocked.append(first)
    return (blocked[0], blocked[-1] + span) if blocked else None


def _solved(biases: np.ndarray, guess: np.ndarray) -> Any:
    """Return pymbar's solution for the ``biases`` (K, T·K) in kT."""
    # pymbar advertises JAX as it is imported, and warns of windows that we judge ourselves.
    logging.getLogger("pymbar").setLevel(logging.ERROR)
    from pymbar import MBAR

    counts = np.full(len(biases), biases.shape[1] // len(biases))
    protocol = [{"method": "adaptive", "tol": 1e-6, "options": {"min_sc_iter": 0, "maxiter": 200}}]
    with one_blas_thread:
        return MBAR(biases, counts, initial_f_k=guess, solver_protocol=protocol)
