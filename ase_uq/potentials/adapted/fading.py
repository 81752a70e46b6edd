"""How much of a correction applies to each atom: all of it near the labels, and none far off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, replace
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

WIDTH, RIDGE = 80, 1e-2
"""So many of a network's first features describe an atom, with this share of variance added."""
ROOM, RISE = 1.2, 5.0
"""The edge lies that far outside the labelled atoms. For each edge's length beyond it, a
network's error is taken to rise by this many usual errors."""
LEFT_OUT = 12
"""At most so many structures are left out in turn, to see how far a new one lies."""


@dataclass(frozen=True)
class Fading(NamedArrays):
    """An atom's share is 1 / (1 + x²), where x is the network's added error over the base's error.

    That is the best weight for two independent errors. The added error follows the root mean square
    of the Mahalanobis distances of the atom and its neighbours within the cutoff. Neighbours thus
    fade together, as they should: the labels fix only the sum of their energies.
    """

    groups: np.ndarray
    """(119,): each element's row. An element without labels takes the last, which is of all."""
    centres: np.ndarray
    whitening: np.ndarray
    atom_edge: np.ndarray
    """The distance up to which an atom's share is 1."""
    steepness: np.ndarray

    @classmethod
    def fitted(cls, network: GMPPotential, frames: Sequence[Atoms], error_ratio: float) -> Fading:
        """``error_ratio`` is the network's held-out error over the base's."""
        features = [own[:, :WIDTH].copy() for a in frames for own in network.all_features([a])]
        steepness = np.array(cls.steepness_for(error_ratio))

        def around(rows: Sequence[int]) -> Fading:
            numbers = np.concatenate([frames[row].numbers for row in rows])
            spread = _spread(numbers, np.concatenate([features[row] for row in rows]))
            return cls(*spread, np.array(1.0), steepness)

        def furthest(fading: Fading, row: int) -> float:
            return fading.distances(network, frames[row]).around.max()

        rows = range(len(frames))
        whole = around(rows)
        inside = [furthest(whole, row) for row in rows]
        # With few labels, a new structure of the same kind lies further out than they do.
        tried = rows[:: 1 + len(frames) // LEFT_OUT] if len(frames) > 1 else ()
        ratios = [furthest(around([*rows[:i], *rows[i + 1 :]]), i) / inside[i] for i in tried]
        edge = max(inside) * max(float(np.median(ratios or [1])), 1)
        return replace(whole, atom_edge=np.array(ROOM * edge + 1))

    @staticmethod
    def steepness_for(error_ratio: float) -> float:
        return RISE * max(error_ratio, 0.1)

    def including(self, earlier: Fading) -> Fading:
        """Return a copy that also reaches as far as an earlier one of the same network did."""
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

        ``zeros`` (119,) are in eV. The prediction's ``energies`` are those without the shares.
        """
        found = self.distances(network, atoms)
        x = self.steepness * np.maximum(found.around / self.atom_edge - 1, 0)
        shares = 1 / (1 + x * x)
        pairs = found.expansion.pairs
        energies, latents, gradients = network.model.pair_gradients(
            atoms.numbers, pairs, own=shares
        )
        energies = energies - zeros[atoms.numbers]
        if x.any():
            slopes = -2 * x * shares**2 * self.steepness / self.atom_edge
            gradients = gradients + found.pair_gradients(energies * slopes)
        forces, virials = forces_and_virials(*pairs, gradients, len(atoms))
        stress = None
        if has_stress(atoms):
            stress = full_3x3_to_voigt_6_stress(virials.sum(axis=0)) / atoms.cell.volume
        return Prediction(
            float(shares @ energies), latents, forces, energies, stress, pairs
        ), shares

    def distances(self, network: GMPPotential, atoms: Atoms) -> Distances:
        """Measure how far the atoms are from the labelled ones."""
        cutoff = network.descriptor.cutoff
        pairs = find_pairs(atoms, cutoff)
        expansion = network.model.inputs.expand(atoms.numbers, pairs)
        groups = self.groups[atoms.numbers]
        offsets = expansion.features[:, :WIDTH] - self.centres[groups]
        slopes = np.empty(offsets.shape)
        with one_blas_thread:
            for group in np.unique(groups):
                own = self.whitening[group]
                slopes[groups == group] = offsets[groups == group] @ own.T @ own
        squares = (offsets * slopes).sum(axis=1) + 1e-12
        inside = 1 - (pairs.distances() / cutoff) ** 2
        weights = inside**3
        falls = -6 * inside**2 / cutoff**2
        counts = _with_neighbors(np.ones(len(atoms)), pairs, weights)
        around = np.sqrt(_with_neighbors(squares, pairs, weights) / counts)
        return Distances(expansion, squares, 2 * slopes, weights, falls, counts, around)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Fading:
        count, width = checked(arrays, "centres", (None, None)).shape
        shapes = (count, width), (count, width, width), (), ()
        rest = (
            checked(arrays, own.name, s) for own, s in zip(fields(cls)[1:], shapes, strict=True)
        )
        return cls(checked(arrays, "groups", (ELEMENTS,), "i"), *rest)


class Distances(NamedTuple):
    """Mahalanobis distances of N atoms with P pairs, and what their derivatives need."""

    expansion: Expansion
    squares: np.ndarray
    """(N,): each atom's own squared distance."""
    slopes: np.ndarray
    """(N, WIDTH): its derivatives by the features."""
    weights: np.ndarray
    """(P,): how much the two atoms count for each other."""
    falls: np.ndarray
    """(P,) in 1/Å²: times the pair's vector, the gradient of its weight."""
    counts: np.ndarray
    """(N,): the sum of an atom's weights, with 1 for itself."""
    around: np.ndarray
    """(N,): the weighted root mean square."""

    def pair_gradients(self, by_around: np.ndarray) -> np.ndarray:
        """Turn ∂E/∂around (N,) into ∂E/∂d for each pair vector d, shape (P, 3)."""
        pairs = self.expansion.pairs
        by_sum = by_around / (2 * self.around * self.counts)
        by_square = _with_neighbors(by_sum, pairs, self.weights)
        by_feature = np.zeros(self.expansion.features.shape)
        by_feature[:, :WIDTH] = by_square[:, None] * self.slopes
        pulls = self.squares[pairs.ends[:, ::-1]] - self.around[pairs.ends] ** 2
        by_weight = (by_sum[pairs.ends] * pulls).sum(axis=1)
        of_weights = (by_weight * self.falls)[:, None] * pairs.vectors
        return self.expansion.pair_gradients(by_feature) + of_weights


def _spread(numbers: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the groups, centres and whitening of atoms (N,) with these features (N, WIDTH)."""
    elements, own = np.unique(numbers, return_inverse=True)
    groups = np.full(ELEMENTS, len(elements))
    groups[elements] = np.arange(len(elements))
    parts = [*(values[own == group] for group in range(len(elements))), values]
    centres = np.array([part.mean(axis=0) for part in parts])
    whitening = []
    for part, centre in zip(parts, centres, strict=True):
        covariance = (part - centre).T @ (part - centre) / len(part)
        ridge = (RIDGE + 1 / len(part)) * np.trace(covariance) / len(centre) + 1e-8
        whitening.append(
            np.linalg.inv(np.linalg.cholesky(covariance + ridge * np.eye(len(centre))))
        )
    return groups, centres, np.array(whitening)


def _with_neighbors(values: np.ndarray, pairs: Pairs, weights: np.ndarray) -> np.ndarray:
    """Add to each atom's value (N,) those of its neighbours, times the pairs' weights (P,)."""
    theirs = weights[:, None] * values[pairs.ends[:, ::-1]]
    return values + np.bincount(pairs.ends.ravel(), theirs.ravel(), len(values))
