"""Estimating the reference's noise and Pulay stress from the labels of a search.

With plane waves at a finite cutoff, the printed stress differs from the slope of the printed energy
by a nearly constant pressure, the Pulay stress. Energies also jump where the k-mesh changes. A
surface that is forced through such labels bends wildly between them, so a search's `Surrogate`
first estimates these flaws, and then allows for them in its fit.

A `Segment` is the straight way between two near labels. Its ``mismatch`` is the change of energy
that their forces and stress predict, less the true change. A smooth surface can explain a mismatch
of up to its ``third_order``.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import units
from scipy.linalg import cho_solve

from ase_uq.data.labels import Example
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.reference.segments import segments_among

SMALLEST_REPORTED_PULAY = 0.05 * units.GPa
"""eV/Å³. The user is not told of less, since it moves no lattice constant by 0.001 Å."""


@dataclass(frozen=True)
class FlawSettings(StoredChoices):
    """When the labels count as evidence of a flaw."""

    evidence: float = 9.0
    """What a flaw must gain in twice the log-likelihood, which is three standard deviations."""
    usual_pulay: float = 5.0 * units.GPa
    """eV/Å³. The width of the prior on the Pulay stress. It keeps a jump of the energy between two
    close volumes from being read as a huge pressure."""
    energy_noises: tuple[float, ...] = tuple(np.geomspace(1e-4, 0.3, 15).tolist())
    """eV. The levels of noise in the energy that are tried."""


class Flaws(NamedTuple):
    """The flaws of a reference. Each is zero unless the labels show it."""

    pulay: float = 0.0
    """eV/Å³. What the diagonal of the printed stress has beyond the slope of the energy."""
    energy_noise: float = 0.0
    """eV. The standard deviation of an energy."""
    force_noise: float = 0.0
    """eV/Å. The standard deviation of a force component."""


def pulay_note(pulay: float) -> str:
    """Return what the user should know of this Pulay stress in eV/Å³, or nothing if it is small."""
    if abs(pulay) < SMALLEST_REPORTED_PULAY:
        return ""
    return (
        f"the reference's stress is {pulay / units.GPa:+.2g} GPa from the slope of its energy. "
        "Cells follow the stress. With plane waves this is Pulay stress, and a higher cutoff "
        "removes it"
    )


def show_pulay(labels: Sequence[Example], pulay: float) -> bool:
    """Tell whether two near labels show at least half of a fitted Pulay stress in eV/Å³.

    Without that, it may be only a surrogate's misfit.
    """
    for segment in segments_among(labels):
        expected = pulay * segment.volume_change
        if abs(expected) > segment.third_order and segment.mismatch / expected > 0.5:
            return True
    return False


def largest_energy_jump(labels: Sequence[Example], pulay: float) -> float:
    """Return the most eV by which the energies of two near labels contradict their slopes.

    A surrogate cannot tell noise from its own misfit between distant labels. Only this much of it
    is surely the reference's.
    """
    jumps = (
        abs(segment.mismatch - pulay * segment.volume_change) - segment.third_order
        for segment in segments_among(labels)
    )
    return max([0.0, *jumps])


def estimate_force_noise(labels: Sequence[Example]) -> float:
    """Return the noise of a force component in eV/Å, from the scatter of the labels' net forces.

    A net force that is the same in all labels, such as that of a field, does not count.
    """
    if len(labels) < 2:
        return 0.0
    net_forces = np.array([np.asarray(label.forces).sum(axis=0) for label in labels])
    return float(np.sqrt(net_forces.var(axis=0, ddof=1).mean() / len(labels[0].atoms)))


def estimate_energy_flaws(
    factor: Any, targets: np.ndarray, per_pulay: np.ndarray, count: int, settings: FlawSettings
) -> tuple[float, float]:
    """Return the Pulay stress (eV/Å³) and the noise (eV) that reconcile energies with gradients.

    ``factor`` is the Cholesky factor of a Gaussian process's covariance over R rows, of which the
    first ``count`` are energies and the rest are gradients. ``targets`` (R,) are its data, and
    ``per_pulay`` (R,) is what a Pulay stress of 1 eV/Å³ adds to them.
    """
    if count < 2:
        return 0.0, 0.0
    precision = cho_solve(factor, np.eye(len(targets), count))
    # The residuals are the energies less what the gradients imply, and this is their covariance.
    covariance = np.linalg.inv(precision[:count])
    residuals = covariance @ (targets @ precision)
    pulay_effect = covariance @ (per_pulay @ precision)
    # A surface that is rougher than the kernel expects shows in the χ² of its gradients too.
    total_misfit = targets @ cho_solve(factor, targets)
    gradient_misfit = total_misfit - residuals @ precision[:count] @ residuals
    covariance *= max(gradient_misfit / (len(targets) - count), 1.0)

    def fit(pulay_width: float, noise: float) -> tuple[float, float, float]:
        """Return the penalised −2 log-likelihood, the likeliest Pulay stress, and the noise."""
        with_flaws = (
            covariance
            + pulay_width**2 * np.outer(pulay_effect, pulay_effect)
            + noise**2 * np.eye(count)
        )
        weights = np.linalg.solve(with_flaws, residuals)
        cost = residuals @ weights + np.linalg.slogdet(with_flaws)[1]
        flaw_count = bool(pulay_width) + bool(noise)
        cost += settings.evidence * flaw_count
        return float(cost), float(pulay_width**2 * pulay_effect @ weights), noise

    widths = (0.0, settings.usual_pulay)
    noises = (0.0, *settings.energy_noises)
    _, pulay, noise = min(fit(width, noise) for width in widths for noise in noises)
    return pulay, noise
