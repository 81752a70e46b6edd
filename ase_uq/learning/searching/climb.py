"""Climbing from near a saddle point to the saddle itself: up along one mode, down along all others.

A band (see `band`) finds the neighbourhood of the saddle, and this finishes the job. Each round
takes Newton steps on the search's surrogate within a trust radius, and labels where they end. Once
the reference's forces are small, a few more labels confirm that exactly one mode is unstable.

A label (an `Example`) is a structure with the reference's energy and forces. The surrogate is a
Gaussian process through the labels so far. In shapes, N counts the atoms, and D the directions in
which they may move (see `Motions`).
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example
from ase_uq.learning.searching.curvature import curvature_at
from ase_uq.learning.searching.motions import Motions, MotionSettings
from ase_uq.learning.searching.search import (
    NEGLIGIBLE_MOVE,
    SearchFromStarts,
    max_displacement,
    max_norm,
    total_energy,
)
from ase_uq.learning.searching.surrogate import Surrogate, SurrogateSettings
from ase_uq.learning.storage.choices import StoredChoices


@dataclass(frozen=True)
class SaddleClimbSettings(StoredChoices):
    """How a climb steps, and when it gives up. Values with no reason given were set by hand."""

    max_labels: int = 30
    """A climb is given up after this many labels. The count restarts after a `kick`."""
    max_rise: float = 0.5
    """eV. It is also given up this far above its start."""
    first_radius: float = 0.15
    """Å. The first trust radius, which is how far an atom may move in one round."""
    largest_radius: float = 0.3
    """Å. The trust radius grows no further."""
    smallest_radius: float = 0.05
    """Å. Poor predictions shrink it no further."""
    radius_growth: float = 1.4
    """The factor on the radius after a round whose gradient the surrogate predicted well."""
    radius_shrinkage: float = 0.6
    """The factor after a round in which it did not."""
    tolerated_miss: float = 0.5
    """eV/Å. A prediction is good if it errs by less than this, or than the previous gradient."""
    kick: float = 0.3
    """Å that an atom is pushed away from a saddle with more than one unstable mode."""
    kick_along_path: float = 0.5
    """That push has this much along the path for each unit across it, so that it follows no line
    of symmetry."""
    newton_steps: int = 40
    """The most Newton steps on the surrogate in one round."""
    newton_damping: float = 0.7
    """The share of the full Newton step that is taken."""
    longest_newton_step: float = 0.04
    """Å that an atom may move in one of those steps."""
    softest_curvature: float = 0.2
    """eV/Å². Softer modes count as this stiff, which bounds the steps along them."""
    fmax_divisor: float = 10.0
    """The steps end when the surrogate's forces are under the search's fmax divided by this."""
    unstable_overlap: float = 0.3
    """If more than this share of the uphill direction's length lies along unstable modes, only that
    part of it is climbed."""


class Saddle(NamedTuple):
    """A first-order saddle point."""

    label: Example
    """The structure, with the reference's results."""
    mode: np.ndarray
    """The unstable mode (N, 3), of length 1."""
    frequency: float
    """The magnitude of its imaginary frequency in cm⁻¹."""


def surrogate_around(search: SearchFromStarts, atoms: Atoms, frames: list[Atoms]) -> Surrogate:
    """Fit a surrogate to the labels nearest to a structure, for use there and at the ``frames``."""
    settings = SurrogateSettings.of(search.folder)
    labels = search.labels_nearest_first(atoms)
    return Surrogate(labels, [atoms, *frames], settings.fit.saddle_kernel, settings, search.prior)


def climb(
    search: SearchFromStarts, start: Example, uphill: np.ndarray, floor: float
) -> Saddle | None:
    """Return a saddle with one unstable mode, or None if there is none near the ``start``.

    ``uphill`` (N, 3) is the rough direction of that mode. The saddle must lie above the energy
    ``floor`` in eV.
    """
    settings = search.folder.choices(SaddleClimbSettings)
    current = start
    radius = settings.first_radius
    labels_before = len(search.known_labels)
    while len(search.known_labels) - labels_before < settings.max_labels:
        if not floor < total_energy(current) < total_energy(start) + settings.max_rise:
            return None
        motions = Motions(current.atoms, search.folder.choices(MotionSettings))
        surrogate = surrogate_around(search, current.atoms, [])
        if max_norm(current.atoms.get_forces()) < search.fmax:
            # ``wanted`` is the number of unstable modes to confirm.
            curvature = curvature_at(search, current, motions, surrogate, wanted=1)
            unstable = curvature.unstable
            if len(unstable) == 0:
                return None
            if len(unstable) == 1:
                return Saddle(current, motions.cartesian(unstable[0]), -curvature.frequency)
            atoms = _kicked_off_hilltop(motions, unstable, uphill, settings)
            labels_before = len(search.known_labels)
        else:
            fmax = search.fmax / settings.fmax_divisor
            atoms, uphill = _newton_steps(motions, surrogate, uphill, radius, fmax, settings)
        if max_displacement(atoms, current.atoms) < NEGLIGIBLE_MOVE:
            return None

        predicted_gradient = motions.gradient(atoms, surrogate)
        label = search.label([atoms])[0]
        if not label:
            radius /= 2
            continue
        miss = np.linalg.norm(motions.gradient(label.atoms) - predicted_gradient)
        previous_gradient = np.linalg.norm(motions.gradient(current.atoms))
        radius = _next_radius(radius, float(miss), float(previous_gradient), settings)
        current = label
    return None


def _next_radius(
    radius: float, miss: float, previous_gradient: float, settings: SaddleClimbSettings
) -> float:
    """Return the trust radius after the surrogate has missed a gradient by ``miss`` in eV/Å."""
    if miss < max(previous_gradient, settings.tolerated_miss):
        return min(settings.radius_growth * radius, settings.largest_radius)
    return max(settings.radius_shrinkage * radius, settings.smallest_radius)


def _kicked_off_hilltop(
    motions: Motions, unstable: np.ndarray, uphill: np.ndarray, settings: SaddleClimbSettings
) -> Atoms:
    """Push a higher-order saddle across the path, in the plane of its two most unstable modes."""
    along_path = (unstable @ motions.basis.T @ uphill.ravel())[:2]
    across_path = np.array([along_path[1], -along_path[0]])
    direction = (across_path + settings.kick_along_path * along_path) @ unstable[:2]
    return motions.moved(settings.kick * direction / max_norm(motions.cartesian(direction)))


def _newton_steps(
    motions: Motions,
    surrogate: Surrogate,
    uphill: np.ndarray,
    radius: float,
    fmax: float,
    settings: SaddleClimbSettings,
) -> tuple[Atoms, np.ndarray]:
    """Step towards the surrogate's saddle. Return the end, and the mode (N, 3) that was climbed."""
    mode, inverse_hessian = _mode_and_inverse_hessian(motions, surrogate, uphill, settings)
    total = np.zeros(len(mode))
    for _ in range(settings.newton_steps):
        gradient = motions.gradient(motions.moved(total), surrogate)
        is_converged = max_norm(motions.cartesian(gradient)) < fmax
        if is_converged or max_norm(motions.cartesian(total)) > radius:
            break
        reflected = gradient - 2 * mode * (mode @ gradient)  # so that it leads up along the mode
        step = -settings.newton_damping * inverse_hessian @ reflected
        shortening = min(1, settings.longest_newton_step / max_norm(motions.cartesian(step)))
        total = total + step * shortening
    return motions.moved(total), motions.cartesian(mode)


def _mode_and_inverse_hessian(
    motions: Motions, surrogate: Surrogate, uphill: np.ndarray, settings: SaddleClimbSettings
) -> tuple[np.ndarray, np.ndarray]:
    """Return the unit direction (D,) to climb, and the inverse Hessian (D, D) for the steps.

    In that Hessian the direction is decoupled from all others, and every curvature is positive.
    """
    curvatures, modes = np.linalg.eigh(motions.hessian(surrogate))
    overlaps = modes.T @ motions.basis.T @ uphill.ravel()
    is_unstable = curvatures < 0
    unstable_part = np.linalg.norm(overlaps[is_unstable])
    if unstable_part > settings.unstable_overlap * np.linalg.norm(overlaps):
        overlaps *= is_unstable
    mode = modes @ overlaps / np.linalg.norm(overlaps)

    hessian = (modes * curvatures) @ modes.T
    along = np.outer(mode, mode)
    across = np.eye(len(mode)) - along
    curvatures, modes = np.linalg.eigh(across @ hessian @ across + along * (mode @ hessian @ mode))
    inverse = (modes / np.maximum(abs(curvatures), settings.softest_curvature)) @ modes.T
    return mode, inverse
