"""The values of ``scale=``: each is an error scale, and a way from its scores to bars."""

from __future__ import annotations

from typing import NamedTuple

from ase_uq.conformal.baselines import LikelihoodQuantiles, RawQuantiles
from ase_uq.conformal.scores import PooledQuantiles, Quantiles
from ase_uq.model.scales import base as scales
from ase_uq.model.scales.learned import LearnedScale


class Method(NamedTuple):
    scale: type[scales.Scale]
    quantiles: type[Quantiles] = Quantiles


METHODS = {
    "learned": Method(LearnedScale),
    "latent": Method(scales.LatentScale),
    "feature": Method(scales.FeatureScale),
    "mahalanobis": Method(scales.MahalanobisScale),
    "deviation": Method(scales.DeviationScale),
    "constant": Method(scales.ConstantScale, PooledQuantiles),
    "element": Method(scales.ConstantScale),
    "nll-latent": Method(scales.LatentScale, LikelihoodQuantiles),
    "nll-feature": Method(scales.FeatureScale, LikelihoodQuantiles),
    "raw-deviation": Method(scales.DeviationScale, RawQuantiles),
}
