"""How far some structures lie from the training set. None of this needs their labels."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import REACH, Deviations, Potential, Prediction
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.neighbors import Pairs, all_pairs
from ase_uq.uncertainty.shift import Estimates, Growth, Strangeness
from ase_uq.uncertainty.training_set import TrainingLatents


class Distances:
    """S predicted structures with A atoms in all. Each measure is computed when it is first read.

    ``neighbors`` is how many training latents a distance is averaged over, and ``device`` is where
    the searches run.
    """

    def __init__(
        self,
        potential: Potential,
        training: TrainingLatents,
        neighbors: int,
        frames: Sequence[Atoms],
        predictions: Sequence[Prediction],
        device: str = "cpu",
    ) -> None:
        self.potential, self.training, self.space = potential, training, training.space
        self.frames, self.predictions = frames, predictions
        self.neighbors, self.device = neighbors, device
        self.sizes = np.array([len(atoms) for atoms in frames])
        """(S,) atom counts."""
        self.numbers = _joined([atoms.arrays["numbers"] for atoms in frames])
        """(A,) atomic numbers."""

    def averages(self, values: np.ndarray) -> np.ndarray:
        """Average values (A, ...) over the atoms of each structure."""
        if len(self.sizes) == 1:  # the case of MD, where microseconds count
            return np.add.reduce(values, dtype=float, keepdims=True) / len(values)
        totals = np.add.reduceat(values, np.cumsum(self.sizes) - self.sizes, dtype=float)
        return (totals.T / self.sizes).T

    @cached_property
    def judged(self) -> np.ndarray:
        """(A,): false for the fixed atoms of a model that was not trained on them."""
        return _joined([self.potential.judged_atoms(atoms) for atoms in self.frames])

    @cached_property
    def latents(self) -> np.ndarray:
        """(A, D)."""
        both = zip(self.frames, self.predictions, strict=True)
        return _joined(
            [self.potential.latents(a) if own.latents is None else own.latents for a, own in both]
        )

    @cached_property
    def means(self) -> np.ndarray:
        """(S, D): each structure's mean latent."""
        return self.averages(self.latents)

    @cached_property
    def nearest(self) -> np.ndarray:
        """(S,): the mean distance to the nearest training structures, the paper's d."""
        return self.space.structure_distances(self.means, self.neighbors, self.device)

    @cached_property
    def mahalanobis(self) -> np.ndarray:
        """(S,): of the mean latents, from those of the training set."""
        return self.space.structure_mahalanobis(self.means)

    @cached_property
    def atom_nearest(self) -> np.ndarray:
        """(A,): the mean distance to the nearest training atoms of the same element."""
        return self.space.atom_distances(self._points, self.numbers, self.neighbors, self.device)

    @cached_property
    def atom_mahalanobis(self) -> np.ndarray:
        """(A,): from the training atoms of the same element."""
        return self.space.atom_mahalanobis(self._points, self.numbers)

    @cached_property
    def pairs(self) -> Pairs:
        """At least the pairs that the measures need, with the atoms numbered through all."""
        around, at_hand = self.training.surroundings, self.predictions[0].pairs
        reach = REACH if around is None else float(around.reach)
        enough = len(self.frames) == 1 and max(self.potential.pair_range, REACH) >= reach
        return at_hand if at_hand is not None and enough else all_pairs(self.frames, reach)

    @cached_property
    def strangeness(self) -> Strangeness:
        """How unlike the training set the atoms' surroundings are, whatever the model sees."""
        assert self.training.surroundings is not None
        return self.training.surroundings.strangeness(self.numbers, self.sizes, self.pairs)

    def estimates(self, growth: Growth) -> Estimates:
        """Return the errors that are to be expected this far outside the calibration data."""
        found = growth.estimates(self.strangeness, self.atom_nearest, self.frames, self.pairs)
        if not any(least := [own.least_bar for own in self.predictions]):
            return found
        more = np.maximum(least - found.energies, 0)
        shares = found.shares + np.repeat(more / self.sizes, self.sizes)
        return found._replace(energies=found.energies + more, shares=shares)

    @cached_property
    def volumes(self) -> np.ndarray:
        """(S,) in Å³; NaN where no stress is defined."""
        return np.array([a.cell.volume if has_stress(a) else np.nan for a in self.frames])

    @cached_property
    def deviations(self) -> Deviations:
        """The potential's own standard deviations."""
        return deviations_of(self.potential, self.frames, self.predictions)

    @cached_property
    def in_features(self) -> Distances:
        """The same structures, with GMP features in the place of latents."""
        assert self.training.features is not None
        other = Distances(
            self.potential, self.training, self.neighbors, self.frames, [], self.device
        )
        other.space = self.training.features
        other.latents = _joined(self.potential.all_features(self.frames))
        return other

    @cached_property
    def _points(self) -> np.ndarray:
        return self.space.standardised(self.latents, "atom")


def deviations_of(
    potential: Potential, frames: Sequence[Atoms], predictions: Sequence[Prediction]
) -> Deviations:
    """Return the standard deviations of predicted structures, which need no calibration."""
    both = zip(frames, predictions, strict=True)
    columns = zip(*(own.deviations or potential.deviations(a) for a, own in both), strict=True)
    joined: list[Any] = [None if own[0] is None else _joined(own) for own in columns]
    return Deviations(*joined)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)
