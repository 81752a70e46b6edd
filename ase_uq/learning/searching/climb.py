"""From near a saddle to the saddle itself: up along one mode, and down along all others."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example
from ase_uq.learning.searching.curvature import curvature_at
from ase_uq.learning.searching.motions import Motions
from ase_uq.learning.searching.search import SearchFromStarts, gap, largest, total_energy
from ase_uq.learning.searching.surrogate import PASS, Surrogate

MOST_LABELS, HIGHEST_RISE = 30, 0.5
"""A climb is given up after so many labels, or so many eV over its start."""
FIRST_MOVE, LONGEST_MOVE, KICK = 0.15, 0.3, 0.3
"""Å that an atom may move in one round, and that it is pushed off a hilltop."""
STEPS, STEP, SOFTEST = 40, 0.04, 0.2
"""On the surrogate: the steps, the longest in Å, and the least eV/Å² that a mode counts with."""


class Saddle(NamedTuple):
    label: Example
    mode: np.ndarray
    """(N, 3), of length 1."""
    frequency: float
    """cm⁻¹, without its i."""


def surrogate_around(search: SearchFromStarts, atoms: Atoms, frames: list[Atoms]) -> Surrogate:
    labels = sorted(search.known, key=lambda own: gap(own.atoms, atoms))
    return Surrogate(labels, [atoms, *frames], PASS, search.prior)


def climb(
    search: SearchFromStarts, start: Example, uphill: np.ndarray, floor: float
) -> Saddle | None:
    """Return a saddle with one unstable mode, or None if there is none near here.

    ``uphill`` (N, 3) is about its direction. It must lie over the energy ``floor``.
    """
    here = start
    limit = FIRST_MOVE
    first = len(search.known)
    while len(search.known) - first < MOST_LABELS:
        if not floor < total_energy(here) < total_energy(start) + HIGHEST_RISE:
            return None
        motions = Motions(here.atoms)
        surrogate = surrogate_around(search, here.atoms, [])
        if largest(here.atoms.get_forces()) < search.fmax:
            found = curvature_at(search, here, motions, surrogate, wanted=1)
            if not len(found.unstable):
                return None
            along = found.unstable @ motions.basis.T @ uphill.ravel()
            if len(along) == 1:
                return Saddle(here, motions.in_space(found.unstable[0]), -found.frequency)
            # A hilltop. The way down is across the path, and not along a line of symmetry.
            aside = (along[1::-1] * [1, -1] + 0.5 * along[:2]) @ found.unstable[:2]
            atoms = motions.moved(KICK * aside / largest(motions.in_space(aside)))
            first = len(search.known)
        else:
            atoms, uphill = _step(motions, surrogate, uphill, limit, search.fmax / 10)
        if gap(atoms, here.atoms) < 1e-4:
            return None
        expected = motions.gradient(atoms, surrogate)
        if not (new := search.label([atoms])[0]):
            limit /= 2
            continue
        miss = np.linalg.norm(motions.gradient(new.atoms) - expected)
        good = miss < np.linalg.norm(motions.gradient(here.atoms)).clip(0.5)
        here = new
        limit = min(1.4 * limit, LONGEST_MOVE) if good else max(0.6 * limit, 0.05)
    return None


def _step(
    motions: Motions, surrogate: Surrogate, uphill: np.ndarray, limit: float, fmax: float
) -> tuple[Atoms, np.ndarray]:
    """Take Newton's steps on the surrogate. Return their end, and the mode that they climbed."""
    values, modes = np.linalg.eigh(motions.hessian(surrogate))
    overlaps = modes.T @ motions.basis.T @ uphill.ravel()
    if (values < 0).any() and np.linalg.norm(overlaps[values < 0]) > 0.3 * np.linalg.norm(overlaps):
        overlaps *= values < 0
    mode = modes @ overlaps / np.linalg.norm(overlaps)
    # The Hessian with that direction apart from all others, and every curvature made positive.
    across = np.eye(len(mode)) - np.outer(mode, mode)
    hessian = (modes * values) @ modes.T
    values, modes = np.linalg.eigh(
        across @ hessian @ across + np.outer(mode, mode) * (mode @ hessian @ mode)
    )
    inverse = (modes / np.maximum(abs(values), SOFTEST)) @ modes.T
    way = np.zeros(len(mode))
    for _ in range(STEPS):
        gradient = motions.gradient(motions.moved(way), surrogate)
        if largest(motions.in_space(gradient)) < fmax or largest(motions.in_space(way)) > limit:
            break
        step = -0.7 * inverse @ (gradient - 2 * mode * (mode @ gradient))
        way = way + step * min(1, STEP / largest(motions.in_space(step)))
    return motions.moved(way), motions.in_space(mode)
