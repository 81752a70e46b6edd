"""The scales that are one distance, or none."""

from __future__ import annotations

import numpy as np

from ase_uq.uncertainty.conformal.baselines import LikelihoodQuantiles
from ase_uq.uncertainty.conformal.quantiles import PooledQuantiles
from ase_uq.uncertainty.scales.base import Scale
from ase_uq.uncertainty.signals import Signals


class LatentScale(Scale):
    """The mean distance to the nearest training latents (Hu et al., arXiv:2208.08337)."""

    name = "latent"

    def energy(self, signals: Signals) -> np.ndarray:
        return signals.nearest

    def forces(self, signals: Signals) -> np.ndarray:
        return signals.atom_nearest


class FeatureScale(Scale):
    """The same distance among GMP features."""

    name = "feature"
    needs = "features"

    def energy(self, signals: Signals) -> np.ndarray:
        return signals.in_features.nearest

    def forces(self, signals: Signals) -> np.ndarray:
        return signals.in_features.atom_nearest


class MahalanobisScale(Scale):
    """The Mahalanobis distance of the last hidden layer."""

    name = "mahalanobis"

    def energy(self, signals: Signals) -> np.ndarray:
        return signals.mahalanobis

    def forces(self, signals: Signals) -> np.ndarray:
        return signals.atom_mahalanobis


class ElementScale(Scale):
    """One bar for all atoms of an element."""

    name = "element"

    def energy(self, signals: Signals) -> np.ndarray:
        return np.ones(len(signals.sizes))

    def forces(self, signals: Signals) -> np.ndarray:
        return np.ones(len(signals.numbers))


class ConstantScale(ElementScale):
    """The same bar everywhere: the baseline that any other scale has to beat."""

    name = "constant"
    quantiles = PooledQuantiles


class LatentLikelihood(LatentScale):
    name = "nll-latent"
    quantiles = LikelihoodQuantiles


class FeatureLikelihood(FeatureScale):
    name = "nll-feature"
    quantiles = LikelihoodQuantiles
