"""How much of a learned correction applies to each atom: all near the labels, and none far off.

`CorrectedPotential` adds a small network to a base potential. Far from its training data that
network is worse than no correction, so each atom's term is multiplied by a smooth share. The share
follows the Mahalanobis distance of the atom's features from those of the labelled atoms.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.gmp.expansion import Expansion
from ase_uq.potentials.base import Prediction
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.neighbors import Pairs, find_pairs, forces_and_virials


@dataclass(frozen=True)
class FadingSettings:
    """Where a correction begins to fade, and how fast. The values were set by hand."""

    feature_count: int = 80
    """An atom's distance is measured on only this many leading features of the network."""
    ridge: float = 1e-2
    """The share of the mean variance that is added to each feature's, to regularise them."""
    edge_factor: float = 1.2
    """Fading begins at this many times the largest distance expected among the labelled atoms."""
    edge_margin: float = 1.0
    """A Mahalanobis distance that is added to that edge."""
    error_rise: float = 5.0
    """At twice the edge, the network's error is taken to be up by this many held-out errors."""
    min_error_ratio: float = 0.1
    """The held-out error counts as at least this share of the base's, so fading never stops."""
    max_left_out: int = 12
    """At most this many structures are left out in turn, to see how far out a new one lies."""


FADING = FadingSettings()


@dataclass(frozen=True)
class Fading(NamedArrays):
    """An atom's share is 1 / (1 + x²), where x is the network's added error over the base's error.

    That is the best weight for two independent errors. The added error follows the root mean square
    of the Mahalanobis distances of the atom and its neighbours within the cutoff. Neighbours thus
    fade together, as they should: the labels fix only the sum of their energies.
    """

    groups: np.ndarray
    """(119,): each element's group. An element without labels takes the last, which pools all."""
    centres: np.ndarray
    """(groups, features): the mean features of each group."""
    whitening: np.ndarray
    """(groups, features, features): the inverse Cholesky factor of each group's covariance."""
    atom_edge: np.ndarray
    """The distance up to which an atom's share is 1."""
    steepness: np.ndarray
    """The factor in x = steepness · (distance / atom_edge - 1). Zero switches fading off."""

    @classmethod
    def fitted(cls, network: GMPPotential, frames: Sequence[Atoms], error_ratio: float) -> Fading:
        """Fit the fading to the frames that the network was trained on.

        ``error_ratio`` is the network's held-out error, divided by that of the base.
        """
        features = [
            network.all_features([atoms])[0][:, : FADING.feature_count].copy() for atoms in frames
        ]
        steepness = np.array(cls.steepness_for(error_ratio))

        def fitted_to(rows: Sequence[int]) -> Fading:
            numbers = np.concatenate([frames[row].numbers for row in rows])
            values = np.concatenate([features[row] for row in rows])
            groups, centres, whitening = _group_statistics(numbers, values)
            return cls(groups, centres, whitening, np.array(1.0), steepness)

        def largest_distance(fading: Fading, row: int) -> float:
            return fading.distances(network, frames[row]).around.max()

        rows = range(len(frames))
        on_all = fitted_to(rows)
        distances = [largest_distance(on_all, row) for row in rows]
        # With few labels, a new structure of the same kind lies further out than they do.
        left_out = rows[:: 1 + len(frames) // FADING.max_left_out] if len(frames) > 1 else ()
        ratios = []
        for row in left_out:
            on_others = fitted_to([other for other in rows if other != row])
            ratios.append(largest_distance(on_others, row) / distances[row])
        edge = max(distances) * max(float(np.median(ratios or [1])), 1)
        return replace(on_all, atom_edge=np.array(FADING.edge_factor * edge + FADING.edge_margin))

    @staticmethod
    def steepness_for(error_ratio: float) -> float:
        """Return the steepness for a network with this held-out error over the base's."""
        return FADING.error_rise * max(error_ratio, FADING.min_error_ratio)

    def including(self, earlier: Fading) -> Fading:
        """Return a copy whose unfaded region also covers that of an earlier fit of the network."""
        centres = self.centres.copy()
        whitening = self.whitening.copy()
        is_in_both = (self.groups < len(centres) - 1) & (earlier.groups < len(earlier.centres) - 1)
        for row, old in zip(self.groups[is_in_both], earlier.groups[is_in_both], strict=True):
            root = np.linalg.inv(whitening[row])
            old_root = np.linalg.inv(earlier.whitening[old]) * earlier.atom_edge / self.atom_edge
            gap = earlier.centres[old] - centres[row]
            # The sum of the two ellipsoids and of the way between them holds both.
            covariance = root @ root.T + old_root @ old_root.T + np.outer(gap, gap)
            centres[row] += gap / 2
            whitening[row] = np.linalg.inv(np.linalg.cholesky(covariance))
        return replace(self, centres=centres, whitening=whitening)

    def switched_off(self) -> Fading:
        """Return a copy that gives every atom the share 1, however far it is from the labels."""
        return replace(self, steepness=np.array(0.0))

    def faded(
        self, network: GMPPotential, atoms: Atoms, zeros: np.ndarray
    ) -> tuple[Prediction, np.ndarray]:
        """Return the sum of share · (network's energy - zero) over the atoms, and the shares (N,).

        ``zeros`` (N,) are the energies in eV that do not fade. The prediction's
        ``energies`` are those without the shares.
        """
        distances = self.distances(network, atoms)
        x = self.steepness * np.maximum(distances.around / self.atom_edge - 1, 0)
        shares = 1 / (1 + x * x)
        pairs = distances.expansion.pairs
        energies, latents, gradients = network.model.pair_gradients(
            atoms.numbers, pairs, "cpu", shares, shares=network.model.shares([atoms])
        )
        energies = energies - zeros
        if x.any():  # the shares depend on the positions too
            slopes = -2 * x * shares**2 * self.steepness / self.atom_edge
            gradients = gradients + distances.pair_gradients(energies * slopes)
        forces, virials = forces_and_virials(*pairs, gradients, len(atoms))
        stress = None
        if has_stress(atoms):
            stress = full_3x3_to_voigt_6_stress(virials.sum(axis=0)) / atoms.cell.volume
        prediction = Prediction(float(shares @ energies), latents, forces, energies, stress, pairs)
        return prediction, shares

    def distances(self, network: GMPPotential, atoms: Atoms) -> Distances:
        """Measure how far the atoms are from the labelled ones."""
        cutoff = network.descriptor.cutoff
        pairs = find_pairs(atoms, cutoff)
        expansion = network.model.inputs.expand(atoms.numbers, pairs)
        groups = self.groups[atoms.numbers]
        offsets = expansion.features[:, : FADING.feature_count] - self.centres[groups]
        slopes = np.empty(offsets.shape)
        with one_blas_thread:
            for group in np.unique(groups):
                whitening = self.whitening[group]
                slopes[groups == group] = offsets[groups == group] @ whitening.T @ whitening
        squares = (offsets * slopes).sum(axis=1) + 1e-12
        inside = 1 - (pairs.distances() / cutoff) ** 2
        weights = inside**3
        weight_slopes = -6 * inside**2 / cutoff**2
        weight_sums = _with_neighbors(np.ones(len(atoms)), pairs, weights)
        around = np.sqrt(_with_neighbors(squares, pairs, weights) / weight_sums)
        return Distances(
            expansion, squares, 2 * slopes, weights, weight_slopes, weight_sums, around
        )

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Fading:
        """Rebuild the fading from the arrays of a model file, checking their shapes."""
        centres = checked(arrays, "centres", (None, None))
        count, width = centres.shape
        return cls(
            groups=checked(arrays, "groups", (ELEMENTS,), "i"),
            centres=centres,
            whitening=checked(arrays, "whitening", (count, width, width)),
            atom_edge=checked(arrays, "atom_edge", ()),
            steepness=checked(arrays, "steepness", ()),
        )


class Distances(NamedTuple):
    """Mahalanobis distances of N atoms with P pairs, and what their derivatives need."""

    expansion: Expansion
    """The network's features, with the pairs that they were computed from."""
    squares: np.ndarray
    """(N,): each atom's squared distance, before any averaging."""
    slopes: np.ndarray
    """(N, F): the derivatives of that square by the atom's first F features."""
    weights: np.ndarray
    """(P,): (1 - r² / cutoff²)³, the weight of each atom of a pair in the other's average."""
    weight_slopes: np.ndarray
    """(P,) in 1/Å²: times the pair's vector, the gradient of its weight."""
    weight_sums: np.ndarray
    """(N,): the sum of an atom's weights, with 1 for itself."""
    around: np.ndarray
    """(N,): the weighted root mean square of the distances of an atom and its neighbours."""

    def pair_gradients(self, by_around: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂around (N,) into ∂E/∂d for each pair vector d, shape (P, 3)."""
        pairs = self.expansion.pairs
        by_sum = by_around / (2 * self.around * self.weight_sums)
        by_square = _with_neighbors(by_sum, pairs, self.weights)
        by_feature = np.zeros(self.expansion.features.shape)
        by_feature[:, : FADING.feature_count] = by_square[:, None] * self.slopes
        pulls = self.squares[pairs.ends[:, ::-1]] - self.around[pairs.ends] ** 2
        by_weight = (by_sum[pairs.ends] * pulls).sum(axis=1)
        through_weights = (by_weight * self.weight_slopes)[:, None] * pairs.vectors
        return self.expansion.pair_gradients(by_feature) + through_weights


def _group_statistics(
    numbers: np.ndarray, values: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the groups, centres and whitening of atoms (N,) with these features (N, F)."""
    elements, atom_groups = np.unique(numbers, return_inverse=True)
    groups = np.full(ELEMENTS, len(elements))
    groups[elements] = np.arange(len(elements))
    parts = [values[atom_groups == group] for group in range(len(elements))]
    parts.append(values)  # the pooled group
    centres = np.array([part.mean(axis=0) for part in parts])
    whitening = []
    for part, centre in zip(parts, centres, strict=True):
        covariance = (part - centre).T @ (part - centre) / len(part)
        # A group with few atoms gets a larger ridge.
        ridge = (FADING.ridge + 1 / len(part)) * np.trace(covariance) / len(centre) + 1e-8
        regularised = covariance + ridge * np.eye(len(centre))
        whitening.append(np.linalg.inv(np.linalg.cholesky(regularised)))
    return groups, centres, np.array(whitening)


def _with_neighbors(values: np.ndarray, pairs: Pairs, weights: np.ndarray) -> np.ndarray:
    """Add to each atom's value (N,) those of its neighbours, times the pairs' weights (P,)."""
    theirs = weights[:, None] * values[pairs.ends[:, ::-1]]
    return values + np.bincount(pairs.ends.ravel(), theirs.ravel(), len(values))
