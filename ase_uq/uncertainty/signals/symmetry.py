"""A signal for how asymmetric an atom's site is.

On a symmetric site, the force vanishes in the model and in the reference alike, and so does its
error. The predicted force cannot tell this: it also vanishes wherever the model has relaxed.

A signal is a quantity that hints at the error and needs no label. Neighbours count out to `REACH`
(4 Å).
"""

from __future__ import annotations

import numpy as np

from ase_uq.potentials.base import REACH
from ase_uq.runtime.compiling import compiled
from ase_uq.uncertainty.signals.base import Signals, signal

GOLDEN_ANGLE = 2.4
"""Radians. A neighbour is weighted by cos(this · atomic number), so no two elements are alike."""
WAVE_NUMBER = 3.0
"""1/Å. A neighbour is weighted by cos(this · distance), which tells near ones from far ones."""


@signal
def asymmetry(signals: Signals) -> np.ndarray:
    """The length of the mean direction from each atom to its neighbours, from 0 to about 1.

    Three means count: a plain one, and two that weigh a neighbour by its element and its distance.
    All are zero on a site whose symmetry allows no force.
    """
    return signals.joined(_asymmetry(*signals.part.pairs, signals.part.numbers))


@compiled
def _asymmetry(ends: np.ndarray, vectors: np.ndarray, numbers: np.ndarray) -> np.ndarray:
    """Return each atom's asymmetry, given pairs (P, 2) and their vectors (P, 3) in Å."""
    sums = np.zeros((len(numbers), 3, 3))
    # The tiny start avoids 0 / 0 for an atom without neighbours.
    weights = np.full(len(numbers), 1e-12)
    for pair in range(len(ends)):
        length = np.sqrt(vectors[pair, 0] ** 2 + vectors[pair, 1] ** 2 + vectors[pair, 2] ** 2)
        if not 0 < length < REACH:
            continue
        weight = (1 - (length / REACH) ** 2) ** 2
        by_distance = np.cos(WAVE_NUMBER * length)
        for side in range(2):
            atom = ends[pair, side]
            by_element = np.cos(GOLDEN_ANGLE * numbers[ends[pair, 1 - side]])
            weights[atom] += weight
            for axis in range(3):
                # The vector points the other way for the second atom of a pair.
                along = (1 - 2 * side) * weight * vectors[pair, axis] / length
                sums[atom, 0, axis] += along
                sums[atom, 1, axis] += along * by_element
                sums[atom, 2, axis] += along * by_distance
    return np.sqrt((sums**2).sum(axis=2).sum(axis=1)) / weights
