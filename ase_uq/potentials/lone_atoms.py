"""Giving a lone atom its stated energy, which a network trained on bonded atoms cannot know.

An atom's neighbour density is ρ = Σ (1 - r / cutoff)³. As it falls from half the lowest in training
to zero, a smooth step adds what the network's energy lacks. The step is zero on the training data.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ase_uq.structures.neighbors import Pairs

MIN_ONSET_DENSITY = 0.01
"""Keeps the step gentle where the training data hold atoms that are all but alone."""


def neighbor_densities(pairs: Pairs, count: int, cutoff: float) -> np.ndarray:
    """Return ρ (N,)."""
    terms = (1 - pairs.distances() / cutoff) ** 3
    return np.bincount(pairs.ends.ravel(), np.repeat(terms, 2), count)


class LoneAtoms(NamedTuple):
    """Both are (119,), by atomic number."""

    gaps: np.ndarray
    """The stated energy of a lone atom less the network's, in eV; zero where none is stated."""
    onsets: np.ndarray
    """The density under which the step sets in."""

    def energies(
        self,
        numbers: np.ndarray,
        pairs: Pairs,
        cutoff: float,
        pair_gradients: np.ndarray,
        own: np.ndarray | None,
    ) -> np.ndarray | float:
        """Return the step's energies (N,), and add its part to ∂E/∂d (P, 3), weighed by ``own``."""
        gaps = self.gaps[numbers] * (1 if own is None else own)
        onsets = self.onsets[numbers]
        t = np.minimum(neighbor_densities(pairs, len(numbers), cutoff) / onsets, 1)
        if t.min() == 1:
            return 0.0
        slopes = -30 * (t * (1 - t)) ** 2 * gaps / onsets
        r = pairs.distances()
        along = slopes[pairs.ends].sum(axis=1) * -3 * (1 - r / cutoff) ** 2 / cutoff
        pair_gradients += (along / r)[:, None] * pairs.vectors
        return gaps * (1 - t**3 * (10 - 15 * t + 6 * t**2))
