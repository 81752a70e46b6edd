"""The error scales that need no fit: one distance from the training data, or a constant.

An error scale guesses an error's size, and calibration turns it into a bar. Each class is a value
of ``scale=``. Latents are the network's last-layer vectors. In shapes, S counts the structures and
A all their atoms.
"""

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
        """Return each structure's latent distance (S,)."""
        return signals.nearest

    def forces(self, signals: Signals) -> np.ndarray:
        """Return each atom's latent distance (A,)."""
        return signals.atom_nearest


class FeatureScale(Scale):
    """The mean distance to the nearest training data among GMP features, the network's inputs."""

    name = "feature"
    needs = "features"

    def energy(self, signals: Signals) -> np.ndarray:
        """Return each structure's feature distance (S,)."""
        return signals.in_features.nearest

    def forces(self, signals: Signals) -> np.ndarray:
        """Return each atom's feature distance (A,)."""
        return signals.in_features.atom_nearest


class MahalanobisScale(Scale):
    """The Mahalanobis distance of the last hidden layer."""

    name = "mahalanobis"

    def energy(self, signals: Signals) -> np.ndarray:
        """Return each structure's Mahalanobis distance (S,)."""
        return signals.mahalanobis

    def forces(self, signals: Signals) -> np.ndarray:
        """Return each atom's Mahalanobis distance (A,)."""
        return signals.atom_mahalanobis


class ElementScale(Scale):
    """A constant scale, which gives one force bar for all atoms of an element."""

    name = "element"

    def energy(self, signals: Signals) -> np.ndarray:
        """Return ones (S,)."""
        return np.ones(len(signals.sizes))

    def forces(self, signals: Signals) -> np.ndarray:
        """Return ones (A,)."""
        return np.ones(len(signals.numbers))


class ConstantScale(ElementScale):
    """The same bar everywhere: the baseline that any other scale has to beat."""

    name = "constant"
    # All elements share one force factor.
    quantiles = PooledQuantiles


class LatentLikelihood(LatentScale):
    """Gaussian bars of variance a + b d² in the latent distance d, with no conformal step."""

    name = "nll-latent"
    quantiles = LikelihoodQuantiles


class FeatureLikelihood(FeatureScale):
    """Gaussian bars of variance a + b d² in the feature distance d, with no conformal step."""

    name = "nll-feature"
    quantiles = LikelihoodQuantiles
