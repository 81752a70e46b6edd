"""Error bars and warnings."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ase_uq.conformal.scores import Quantiles
from ase_uq.model.distances import Evidence
from ase_uq.model.scales.base import Scale

BARS = ("uncertainty", "force_uncertainty", "latent_distance", "out_of_distribution", "novelty")
DEVIATIONS = ("energy_deviation", "force_deviation", "confidence")
"""A potential's own, without calibration."""
PER_ATOM = ("force_uncertainty", "novelty", "force_deviation", "confidence")


@dataclass(frozen=True)
class AllBars:
    """An array (S,) or (A,) for each name in `BARS`. Each searches only as much as it needs."""

    evidence: Evidence
    scale: Scale
    quantiles: Quantiles

    @cached_property
    def unseen(self) -> np.ndarray:
        """The atoms (A,) that get an infinite bar because their element was never trained on."""
        return ~self.quantiles.trusted[self.evidence.numbers]

    @cached_property
    def any_unseen(self) -> bool:
        return bool(np.count_nonzero(self.unseen))

    @cached_property
    def uncertainty(self) -> np.ndarray:
        bars = self.quantiles.energy_bars(self.scale.energy(self.evidence), self.evidence.sizes)
        if self.any_unseen:
            bars[self._holds_unseen()] = np.inf
        return bars

    @cached_property
    def force_uncertainty(self) -> np.ndarray:
        return self.quantiles.force_bars(self.scale.forces(self.evidence), self.evidence.numbers)

    @property
    def latent_distance(self) -> np.ndarray:
        return self.evidence.distances

    @property
    def out_of_distribution(self) -> np.ndarray:
        far = ~(self.evidence.distances <= self.quantiles.distance)
        return far | self._holds_unseen() if self.any_unseen else far

    @cached_property
    def novelty(self) -> np.ndarray:
        return self.evidence.atom_distances / self.quantiles.atom_distance[self.evidence.numbers]

    def _holds_unseen(self) -> np.ndarray:
        return self.evidence.averages(self.unseen) > 0


class Bars:
    """The bars of one structure as attributes, each computed when it is first read."""

    uncertainty: float
    force_uncertainty: np.ndarray
    latent_distance: float
    out_of_distribution: bool
    novelty: np.ndarray

    def __init__(self, evidence: Evidence, scale: Scale, quantiles: Quantiles) -> None:
        self.evidence, self.quantiles = evidence, quantiles
        self.arrays = AllBars(evidence, scale, quantiles)

    def __getattr__(self, name: str) -> Any:
        if name not in BARS:
            raise AttributeError(name)
        return self.get(name)

    def get(self, name: str) -> Any:
        """Return one of `BARS`."""
        values = getattr(self.arrays, name)
        return values.copy() if name in PER_ATOM else values.item()
