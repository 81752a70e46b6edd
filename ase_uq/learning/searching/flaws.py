"""What labels show of their reference's flaws: noise, and a stress that is not the energy's slope.

With plane waves at a finite cutoff, the printed stress differs from the slope of the printed energy
by a nearly constant pressure, the Pulay stress. Energies also jump where the k-mesh changes. A
surface that is forced through such labels bends wildly between them.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import units
from scipy.linalg import cho_solve

from ase_uq.data.labels import Example


@dataclass(frozen=True)
class FlawSettings:
    """When a flaw counts as shown."""

    evidence: float = 9.0
    """What a flaw must gain in twice the log-likelihood, which is three standard deviations."""
    usual_pulay: float = 5.0 * units.GPa
    """eV/Å³. The prior's width, so that a jump between two close volumes is no huge pressure."""
    energy_noises: tuple[float, ...] = tuple(np.geomspace(1e-4, 0.3, 15))
    """eV. The noise levels that are tried."""
    worth_a_word: float = 0.05 * units.GPa
    """eV/Å³. Less Pulay stress moves no lattice constant by 0.001 Å."""


SETTINGS = FlawSettings()


class Flaws(NamedTuple):
    """Each is zero unless the labels show it."""

    pulay: float = 0.0
    """eV/Å³ on the diagonal of the printed stress, beyond the slope of the energy."""
    energy_noise: float = 0.0
    """eV."""
    force_noise: float = 0.0
    """eV/Å on each component."""


def pulay_note(pulay: float) -> str:
    """Return what the user should know of this Pulay stress in eV/Å³, or nothing if it is small."""
    if abs(pulay) < SETTINGS.worth_a_word:
        return ""
    return (
        f"the reference's stress is {pulay / units.GPa:+.2g} GPa from the slope of its energy. "
        "Cells follow the stress. With plane waves this is Pulay stress, and a higher cutoff "
        "removes it"
    )


def force_noise(labels: Sequence[Example]) -> float:
    """Return the noise in eV/Å that the net forces show. A field's constant pull does not count."""
    if len(labels) < 2:
        return 0.0
    net_forces = np.array([np.asarray(label.forces).sum(axis=0) for label in labels])
    return float(np.sqrt(net_forces.var(axis=0, ddof=1).mean() / len(labels[0].atoms)))


def energy_flaws(
    factor: Any, targets: np.ndarray, per_pulay: np.ndarray, count: int
) -> tuple[float, float]:
    """Return the Pulay stress (eV/Å³) and the noise (eV) that reconcile energies with gradients.

    ``factor`` is the Cholesky factor of a Gaussian process's covariance over R rows, of which the
    first ``count`` are energies. ``targets`` (R,) are its data, and ``per_pulay`` (R,) is what a
    Pulay stress of one adds to them.
    """
    if count < 2:
        return 0.0, 0.0
    precision = cho_solve(factor, np.eye(len(targets), count))
    # The energies less what the gradients imply, and the covariance of that.
    covariance = np.linalg.inv(precision[:count])
    misses = covariance @ (targets @ precision)
    effect = covariance @ (per_pulay @ precision)
    # A surface that is rougher than the kernel expects shows in its gradients too.
    of_gradients = targets @ cho_solve(factor, targets) - misses @ precision[:count] @ misses
    covariance *= max(of_gradients / (len(targets) - count), 1.0)

    def fitted(spread: float, noise: float) -> tuple[float, float, float]:
        whole = covariance + spread**2 * np.outer(effect, effect) + noise**2 * np.eye(count)
        weights = np.linalg.solve(whole, misses)
        cost = misses @ weights + np.linalg.slogdet(whole)[1]
        cost += SETTINGS.evidence * (bool(spread) + bool(noise))
        return float(cost), float(spread**2 * effect @ weights), noise

    noises = (0.0, *SETTINGS.energy_noises)
    fits = [fitted(spread, noise) for spread in (0.0, SETTINGS.usual_pulay) for noise in noises]
    _, pulay, noise = min(fits)
    return pulay, noise
