"""Error bars and warnings for one structure."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ase_uq.conformal.scales import SCALES, Evidence
from ase_uq.conformal.scores import Quantiles

BARS = ("uncertainty", "force_uncertainty", "latent_distance", "out_of_distribution", "novelty")
PER_ATOM_BARS = ("force_uncertainty", "novelty")


@dataclass(frozen=True)
class Bars:
    """One property for each name in `BARS`. Each searches only as much as it needs."""

    evidence: Evidence
    quantiles: Quantiles

    @property
    def unseen(self) -> np.ndarray:
        """The atoms (N,) that get an infinite bar because their element was never trained on."""
        return ~self.quantiles.trusted[self.evidence.numbers]

    @property
    def uncertainty(self) -> float:
        if self.unseen.any():
            return np.inf
        scale = SCALES[self.quantiles.settings.scale].energy(self.evidence)
        return float(
            self.quantiles.energy_bars(np.array(scale), np.array(len(self.evidence.numbers)))
        )

    @property
    def force_uncertainty(self) -> np.ndarray:
        scales = SCALES[self.quantiles.settings.scale].forces(self.evidence)
        return self.quantiles.force_bars(scales, self.evidence.numbers)

    @property
    def latent_distance(self) -> float:
        return self.evidence.distance

    @property
    def out_of_distribution(self) -> bool:
        return bool(self.unseen.any() or not self.evidence.distance <= self.quantiles.distance)

    @property
    def novelty(self) -> np.ndarray:
        return self.evidence.atom_distances / self.quantiles.atom_distance[self.evidence.numbers]
