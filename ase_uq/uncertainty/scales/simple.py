"""The scales that are one distance, or none."""

from __future__ import annotations

import numpy as np

from ase_uq.uncertainty.conformal.baselines import LikelihoodQuantiles
from ase_uq.uncertainty.conformal.quantiles import PooledQuantiles
from ase_uq.uncertainty.distances import Distances
from ase_uq.uncertainty.scales.base import Scale


class LatentScale(Scale):
    """The mean distance to the nearest training latents (Hu et al., arXiv:2208.08337)."""

    name = "latent"

    def energy(self, distances: Distances) -> np.ndarray:
        return distances.nearest

    def forces(self, distances: Distances) -> np.ndarray:
        return distances.atom_nearest


class FeatureScale(Scale):
    """The same distance among GMP features."""

    name, needs = "feature", "features"

    def energy(self, distances: Distances) -> np.ndarray:
        return distances.in_features.nearest

    def forces(self, distances: Distances) -> np.ndarray:
        return distances.in_features.atom_nearest


class MahalanobisScale(Scale):
    """The Mahalanobis distance of the last hidden layer."""

    name = "mahalanobis"

    def energy(self, distances: Distances) -> np.ndarray:
        return distances.mahalanobis

    def forces(self, distances: Distances) -> np.ndarray:
        return distances.atom_mahalanobis


class ElementScale(Scale):
    """One bar for all atoms of an element."""

    name = "element"

    def energy(self, distances: Distances) -> np.ndarray:
        return np.ones(len(distances.sizes))

    def forces(self, distances: Distances) -> np.ndarray:
        return np.ones(len(distances.numbers))


class ConstantScale(ElementScale):
    """The same bar everywhere: the baseline that any other scale has to beat."""

    name, quantiles = "constant", PooledQuantiles


class LatentLikelihood(LatentScale):
    name, quantiles = "nll-latent", LikelihoodQuantiles


class FeatureLikelihood(FeatureScale):
    name, quantiles = "nll-feature", LikelihoodQuantiles
