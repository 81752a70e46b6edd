"""How much of a correction applies to a structure: all of it near the labels, and none far off."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.potentials.base import Prediction
from ase_uq.potentials.gmp_snn.potential import GMPPotential
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, NamedArrays, checked
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.neighbors import find_pairs, forces_and_virials

WIDTH, RIDGE = 80, 1e-2
"""So many of a network's first features describe an atom, with this share of variance added."""
ROOM, RISE = 1.2, 5.0
"""The edge lies that far outside the labelled structures. For each edge's length beyond it, a
network's error is taken to rise by this many usual errors."""


@dataclass(frozen=True)
class Fading(NamedArrays):
    """The share is 1 / (1 + x²), where x is the network's added error over the base's error.

    That is the best weight for two independent errors. The added error follows the root mean square
    of the atoms' Mahalanobis distances, so a repeated cell gets the same share.
    """

    groups: np.ndarray
    """(119,): each element's row. An element without labels takes the last, which is of all."""
    centres: np.ndarray
    whitening: np.ndarray
    edge: np.ndarray
    steepness: np.ndarray

    @classmethod
    def fitted(cls, network: GMPPotential, frames: Sequence[Atoms], error_ratio: float) -> Fading:
        """``error_ratio`` is the network's held-out error over the base's."""
        values = np.concatenate(
            [own[:, :WIDTH].copy() for a in frames for own in network.all_features([a])]
        )
        elements, own = np.unique(np.concatenate([a.numbers for a in frames]), return_inverse=True)
        groups = np.full(ELEMENTS, len(elements))
        groups[elements] = np.arange(len(elements))
        parts = [*(values[own == group] for group in range(len(elements))), values]
        centres, whitening = np.array([part.mean(axis=0) for part in parts]), []
        for part, centre in zip(parts, centres, strict=True):
            covariance = (part - centre).T @ (part - centre) / len(part)
            ridge = (RIDGE + 1 / len(part)) * np.trace(covariance) / len(centre) + 1e-8
            whitening.append(
                np.linalg.inv(np.linalg.cholesky(covariance + ridge * np.eye(len(centre))))
            )
        bare = cls(groups, centres, np.array(whitening), np.array(1.0), np.array(0.0))
        pieces = np.split(values, np.cumsum([len(atoms) for atoms in frames])[:-1])
        edge = max(bare._distance(a.numbers, v)[0] for a, v in zip(frames, pieces, strict=True))
        return cls(
            groups,
            centres,
            bare.whitening,
            np.array(ROOM * edge + 1),
            np.array(cls.steepness_for(error_ratio)),
        )

    @staticmethod
    def steepness_for(error_ratio: float) -> float:
        return RISE * max(error_ratio, 0.1)

    def share(self, network: GMPPotential, atoms: Atoms) -> tuple[float, Prediction | None]:
        """Return the share. Where it varies, also return it as an energy, with its derivatives."""
        pairs = find_pairs(atoms, network.descriptor.cutoff)
        expansion = network.model.inputs.expand(atoms.numbers, pairs)
        features = expansion.features
        distance, slopes = self._distance(atoms.numbers, features[:, :WIDTH])
        if (x := self.steepness * (distance / self.edge - 1)) <= 0:
            return 1.0, None
        share, weights = float(1 / (1 + x * x)), np.zeros(features.shape)
        weights[:, :WIDTH] = -2 * x * share**2 * self.steepness / self.edge * slopes
        forces, virials = forces_and_virials(*pairs, expansion.pair_gradients(weights), len(atoms))
        stress = None
        if has_stress(atoms):
            stress = full_3x3_to_voigt_6_stress(virials.sum(axis=0)) / atoms.cell.volume
        return share, Prediction(share, None, forces, stress=stress)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Fading:
        count, width = checked(arrays, "centres", (None, None)).shape
        shapes = (count, width), (count, width, width), (), ()
        rest = (
            checked(arrays, own.name, s) for own, s in zip(fields(cls)[1:], shapes, strict=True)
        )
        return cls(checked(arrays, "groups", (ELEMENTS,), "i"), *rest)

    def _distance(self, numbers: np.ndarray, values: np.ndarray) -> tuple[float, np.ndarray]:
        """Return it, and its derivatives by the values."""
        groups, slopes = self.groups[numbers], np.empty(values.shape)
        offsets = values - self.centres[groups]
        with one_blas_thread:
            for group in np.unique(groups):
                own = self.whitening[group]
                slopes[groups == group] = offsets[groups == group] @ own.T @ own
        distance = float(np.sqrt(np.vdot(offsets, slopes) / len(values) + 1e-12))
        return distance, slopes / len(values) / distance
