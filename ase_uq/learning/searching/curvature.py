"""Whether a point of rest is a minimum or a saddle, from a few labels beside it.

The surrogate gives a Hessian. Each label makes it exact along one direction, and the next is taken
along the softest mode that no label has covered yet, as in Davidson's method.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from ase import units
from scipy.linalg import eigh

from ase_uq.data.labels import Example
from ase_uq.learning.searching.motions import Motions
from ase_uq.learning.searching.search import Ended, Search

PROBE, MOST_PROBES = 0.04, 14
"""The length of a step in Å, and how many may be taken."""
FLAT = 0.04
"""eV/Å². A mode is unstable if it curves down by more. Residual forces blur anything less."""
COVERED, RESOLVED = 0.6, 0.95
"""The share of a stable mode, and of an unstable one, that the steps must span."""
SOFTEST = 8
"""So many modes are looked at for one that a symmetry has kept the search from."""
WAVE_NUMBER = units._hbar * units.m / np.sqrt(units._e * units._amu) / units.invcm
"""cm⁻¹ for a curvature of 1 eV/Å² and a mass of 1 u."""


class Curvature(NamedTuple):
    unstable: np.ndarray
    """(K, D): the directions that lead down, the steepest first."""
    lowest: float
    """eV/Å²."""
    frequency: float
    """Of the lowest vibration in cm⁻¹; negative if it is imaginary."""


def curvature_at(
    search: Search, label: Example, motions: Motions, surrogate: Any, wanted: int
) -> Curvature:
    """Label steps from a point, until it is clear whether just ``wanted`` modes are unstable."""
    if not (size := motions.basis.shape[1]):
        return Curvature(np.empty((0, 0)), np.inf, np.nan)
    guess = motions.hessian(surrogate)
    steps = np.empty((0, size))
    misses = np.empty((0, size))
    at_rest = motions.gradient(label.atoms) - motions.gradient(label.atoms, surrogate)
    hidden = _hidden_by_symmetry(guess, [motions.way_to(own.atoms) for own in search.known])
    for _ in range(MOST_PROBES + 1):
        hessian, span = _corrected(guess, steps, misses)
        values, modes = np.linalg.eigh(hessian)
        squares, vibrations = eigh(hessian, motions.masses)
        count = int(np.sum(values < -FLAT))
        checks = [(mode, RESOLVED) for mode in modes.T[: min(count, wanted + 1)]]
        if count <= wanted:
            checks = [(hidden, COVERED)] * bool(hidden.any()) + checks
            checks += [(mode, COVERED) for mode in modes.T[count:][: 1 + bool(hidden.any())]]
            checks += [(vibrations[:, 0], RESOLVED)] * count
        lacking = [
            rest
            for mode, share in checks
            if (rest := mode - span @ (span.T @ mode)) @ rest > (1 - share) * (mode @ mode)
        ]
        if not lacking:
            frequency = WAVE_NUMBER * np.sign(squares[0]) * np.sqrt(abs(squares[0]))
            return Curvature(modes.T[:count], float(values[0]), float(frequency))
        direction = lacking[0] * np.sign(lacking[0] @ np.cos(np.arange(size)))
        if len(steps) == MOST_PROBES:
            break
        for sign in (1, -1):
            step = sign * PROBE * direction / np.linalg.norm(direction)
            if probe := search.label([motions.moved(step)])[0]:
                miss = motions.gradient(probe.atoms) - motions.gradient(probe.atoms, surrogate)
                steps = np.vstack([steps, motions.way_to(probe.atoms)])
                misses = np.vstack([misses, miss - at_rest])
                break
    raise Ended("the forces are small, but the curvature stays unclear; are they noisy?")


def _corrected(
    guess: np.ndarray, steps: np.ndarray, misses: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nearest Hessian that meets the labels, and their orthonormal span (D, P)."""
    span, lengths = np.linalg.qr(steps.T)
    change = misses.T @ np.linalg.pinv(lengths) if len(steps) else span
    within = span.T @ change
    both = change @ span.T - span @ within @ span.T / 2
    return guess + both + both.T, span


def _hidden_by_symmetry(hessian: np.ndarray, ways: list[np.ndarray]) -> np.ndarray:
    """Return a mix (D,) of the soft modes along which no label lies, or zeros."""
    values, modes = (own[..., :SOFTEST] for own in np.linalg.eigh(hessian))
    _, spreads, axes = np.linalg.svd(np.array(ways) @ modes)
    unexplored = axes[np.sum(spreads > 1e-3) :]
    # A few labels leave some modes out by chance too. A symmetry leaves out whole ones.
    if not (abs(np.array(ways) @ modes).max(axis=0) < 1e-3).any():
        return np.zeros(len(hessian))
    weights = np.cos(2.4 * np.arange(len(values))) + 1.5
    weights /= np.sqrt(np.maximum(values, 0) + 0.5)
    return modes @ (unexplored.T @ (unexplored @ weights))
