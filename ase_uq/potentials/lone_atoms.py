"""A term that gives an isolated atom the reference energy which the user stated for it.

A network that was trained on bonded atoms cannot know that energy, so the built-in potential adds
this term. An atom's neighbour density is ρ = Σ (1 - r / cutoff)³ over its neighbours. As ρ falls
from half the lowest value in training to zero, a smooth step adds the missing energy. The step is
zero on the training data.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ase_uq.structures.neighbors import Pairs

MIN_ONSET_DENSITY = 0.01
"""The lowest ρ at which the step may begin. It keeps the step gentle where the training data hold
atoms that are almost isolated."""


def neighbor_densities(pairs: Pairs, count: int, cutoff: float) -> np.ndarray:
    """Return the neighbour density ρ of each of ``count`` atoms. ``cutoff`` is in Å."""
    terms = (1 - pairs.distances() / cutoff) ** 3
    return np.bincount(pairs.ends.ravel(), np.repeat(terms, 2), count)


class LoneAtoms(NamedTuple):
    """The height and the onset of the step. Both arrays are (119,), by atomic number."""

    gaps: np.ndarray
    """The stated energy of an isolated atom minus the network's, in eV; zero if none is stated."""
    onsets: np.ndarray
    """The neighbour density below which the step begins."""

    def energies(
        self,
        numbers: np.ndarray,
        pairs: Pairs,
        cutoff: float,
        pair_gradients: np.ndarray,
        atom_weights: np.ndarray | None,
    ) -> np.ndarray | float:
        """Return the step's energy (N,) in eV for each atom, or 0.0 if no atom is that isolated.

        Its derivative by the pair vectors is added to ``pair_gradients`` (P, 3) in place.
        ``atom_weights`` (N,) multiply the atoms' energies, and None stands for all ones.
        """
        gaps = self.gaps[numbers] * (1 if atom_weights is None else atom_weights)
        onsets = self.onsets[numbers]
        t = np.minimum(neighbor_densities(pairs, len(numbers), cutoff) / onsets, 1)
        if t.min() == 1:
            return 0.0
        # The step is 1 - t³ (10 - 15t + 6t²), and its slope is -30 t² (1 - t)².
        by_density = -30 * (t * (1 - t)) ** 2 * gaps / onsets
        r = pairs.distances()
        by_distance = by_density[pairs.ends].sum(axis=1) * -3 * (1 - r / cutoff) ** 2 / cutoff
        pair_gradients += (by_distance / r)[:, None] * pairs.vectors
        return gaps * (1 - t**3 * (10 - 15 * t + 6 * t**2))
