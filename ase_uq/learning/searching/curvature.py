"""Telling whether a stationary point is a minimum or a saddle, from a few labels next to it.

A full Hessian from the reference would cost one label for each degree of freedom. Here the search's
surrogate gives a first Hessian. Each probe, a label at a small step from the point, makes it exact
along one direction. The next probe goes along the softest mode that no probe has covered yet, as in
Davidson's method.

A label is the reference's result for one structure, and the surrogate is a Gaussian process through
the labels. In shapes, D counts the directions in which the structure may deform; see `Motions`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import units
from scipy.linalg import eigh

from ase_uq.data.labels import Example
from ase_uq.learning.searching.motions import Motions
from ase_uq.learning.searching.search import Search, SearchEnded
from ase_uq.learning.storage.choices import StoredChoices

WAVE_NUMBER = units._hbar * units.m / np.sqrt(units._e * units._amu) / units.invcm
"""The frequency in cm⁻¹ of a mode with a curvature of 1 eV/Å² and a mass of 1 u."""


@dataclass(frozen=True)
class CurvatureProbeSettings(StoredChoices):
    """How the curvature is probed. Values with no reason given were set by hand."""

    probe_length: float = 0.04
    """Å. The length of the step to a probe."""
    max_probes: int = 14
    """The search ends if the curvature is still unclear after this many probes."""
    flat_curvature: float = 0.04
    """eV/Å². A mode is unstable if it curves down by more. Residual forces blur anything less."""
    stable_coverage: float = 0.6
    """The share of a soft stable mode's squared length that the probes must span."""
    unstable_coverage: float = 0.95
    """The same for an unstable mode."""
    soft_modes: int = 8
    """This many of the softest modes are examined for one that a symmetry has hidden."""
    explored_length: float = 1e-3
    """Å. A direction is unexplored if the labels lie no further than this along it."""
    mixing_angle: float = 2.4
    """Radians. Hidden modes are mixed with weights cos(angle · i) + offset, which are irregular so
    that the mix has no symmetry."""
    mixing_offset: float = 1.5
    """That offset. It keeps every weight above zero."""
    mixing_curvature: float = 0.5
    """eV/Å². Each weight is divided by √(curvature + this), which favours the soft modes."""


class Curvature(NamedTuple):
    """The lowest modes at a stationary point."""

    unstable: np.ndarray
    """(K, D): the directions in which the energy curves down, the steepest first."""
    lowest: float
    """The lowest eigenvalue of the Hessian in eV/Å²."""
    frequency: float
    """The frequency of the lowest vibration in cm⁻¹, which is negative if it is imaginary."""


def curvature_at(
    search: Search, label: Example, motions: Motions, surrogate: Any, wanted: int
) -> Curvature:
    """Probe a stationary point until it is clear whether exactly ``wanted`` modes are unstable."""
    size = motions.basis.shape[1]
    if not size:
        return Curvature(np.empty((0, 0)), np.inf, np.nan)
    settings = search.folder.choices(CurvatureProbeSettings)

    def gradient_error(at: Example) -> np.ndarray:
        return motions.gradient(at.atoms) - motions.gradient(at.atoms, surrogate)

    surrogate_hessian = motions.hessian(surrogate)
    steps = np.empty((0, size))
    errors = np.empty((0, size))
    error_at_point = gradient_error(label)
    explored = np.array([motions.step_to(known.atoms) for known in search.known_labels])
    hidden = _hidden_by_symmetry(surrogate_hessian, explored, settings)
    for _ in range(settings.max_probes + 1):
        hessian, span = _corrected_hessian(surrogate_hessian, steps, errors)
        curvatures, modes = np.linalg.eigh(hessian)
        squared_frequencies, vibrations = eigh(hessian, motions.masses)
        count = int(np.sum(curvatures < -settings.flat_curvature))
        required = _modes_to_cover(modes.T, vibrations[:, 0], hidden, count, wanted, settings)
        direction = _first_uncovered(required, span)
        if direction is None:
            square = squared_frequencies[0]
            frequency = WAVE_NUMBER * np.sign(square) * np.sqrt(abs(square))
            return Curvature(modes.T[:count], float(curvatures[0]), float(frequency))
        if len(steps) == settings.max_probes:
            break
        probe = _probe(search, motions, direction, settings.probe_length)
        if probe:
            steps = np.vstack([steps, motions.step_to(probe.atoms)])
            errors = np.vstack([errors, gradient_error(probe) - error_at_point])
    raise SearchEnded("the forces are small, but the curvature stays unclear; are they noisy?")


def _modes_to_cover(
    modes: np.ndarray,
    lowest_vibration: np.ndarray,
    hidden: np.ndarray,
    unstable_count: int,
    wanted: int,
    settings: CurvatureProbeSettings,
) -> list[tuple[np.ndarray, float]]:
    """Return the directions that the probes must span, each with its share, the most urgent first.

    ``modes`` (D, D) holds the Hessian's eigenvectors as rows, the softest first.
    """
    if unstable_count > wanted:  # one unstable mode too many settles the question
        return [(mode, settings.unstable_coverage) for mode in modes[: wanted + 1]]
    required = []
    stable_count = 1
    if hidden.any():
        required.append((hidden, settings.stable_coverage))
        stable_count = 2
    required += [(mode, settings.unstable_coverage) for mode in modes[:unstable_count]]
    required += [(mode, settings.stable_coverage) for mode in modes[unstable_count:][:stable_count]]
    if unstable_count:  # its frequency is reported
        required.append((lowest_vibration, settings.unstable_coverage))
    return required


def _first_uncovered(
    required: list[tuple[np.ndarray, float]], span: np.ndarray
) -> np.ndarray | None:
    """Return the part outside the probes' span of the first mode that they cover too little."""
    for mode, share in required:
        outside = mode - span @ (span.T @ mode)
        if outside @ outside > (1 - share) * (mode @ mode):
            return outside
    return None


def _probe(
    search: Search, motions: Motions, direction: np.ndarray, length: float
) -> Example | None:
    """Label a step along a direction (D,), or the opposite step if that job fails."""
    # An eigenvector's sign is arbitrary. A fixed vector settles it, so that a resume agrees.
    direction = direction * np.sign(direction @ np.cos(np.arange(len(direction))))
    for sign in (1, -1):
        step = sign * length * direction / np.linalg.norm(direction)
        probe = search.label([motions.moved(step)])[0]
        if probe:
            return probe
    return None


def _corrected_hessian(
    hessian: np.ndarray, steps: np.ndarray, errors: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest Hessian that agrees with P probes, and their orthonormal span (D, P).

    ``steps`` (P, D) lead to the probes, and ``errors`` (P, D) are what the reference's change of
    the gradient along each step has beyond the surrogate's.
    """
    span, triangle = np.linalg.qr(steps.T)
    # Without a probe the span is empty, and so is the change along it.
    change_along_span = errors.T @ np.linalg.pinv(triangle) if len(steps) else span
    within_span = span.T @ change_along_span
    half_update = change_along_span @ span.T - span @ within_span @ span.T / 2
    return hessian + half_update + half_update.T, span


def _hidden_by_symmetry(
    hessian: np.ndarray, explored: np.ndarray, settings: CurvatureProbeSettings
) -> np.ndarray:
    """Return a mix (D,) of the soft modes along which no label lies, or zeros if there is none.

    A search from a symmetric start keeps that symmetry, so it never learns of a mode that breaks
    it. ``explored`` (L, D) are the steps to all labels.
    """
    curvatures, modes = np.linalg.eigh(hessian)
    curvatures = curvatures[: settings.soft_modes]
    modes = modes[:, : settings.soft_modes]
    along_modes = explored @ modes
    # A few labels leave some directions out by chance too. A symmetry leaves out whole modes.
    if not (abs(along_modes).max(axis=0) < settings.explored_length).any():
        return np.zeros(len(hessian))
    _, spreads, axes = np.linalg.svd(along_modes)
    unexplored = axes[np.sum(spreads > settings.explored_length) :]
    weights = np.cos(settings.mixing_angle * np.arange(len(curvatures))) + settings.mixing_offset
    weights /= np.sqrt(np.maximum(curvatures, 0) + settings.mixing_curvature)
    return modes @ (unexplored.T @ (unexplored @ weights))
