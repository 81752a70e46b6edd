"""The structures that distances are measured from, and the energy offsets fitted on them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.latent.space import LatentSpace
from ase_uq.model.distances import Evidence
from ase_uq.model.scales.table import METHODS
from ase_uq.model.settings import Settings
from ase_uq.model.survey import Survey
from ase_uq.potentials.base import Potential, State
from ase_uq.potentials.chunks import checked_latents, in_chunks
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under


@dataclass(frozen=True)
class TrainingLatents:
    """It belongs to the weights with this ``fingerprint``."""

    fingerprint: str
    space: LatentSpace
    features: LatentSpace | None
    """The same for GMP features, if the scale needs it."""
    keys: np.ndarray
    """`structure_keys` of the reference structures."""
    offsets: np.ndarray
    """(119,) in eV, added to each atom's energy by atomic number."""
    explained_variance: float | None
    set_aside: bool = False
    """Whether it was taken from calibration data, and not given as the training set."""

    @classmethod
    def of(
        cls, potential: Potential, frames: Sequence[Atoms], keys: np.ndarray, settings: Settings
    ) -> TrainingLatents:
        def space(rows: Iterable[np.ndarray]) -> LatentSpace:
            numbers = [atoms.numbers for atoms in frames]
            latents = [own.astype(np.float32) for own in rows]
            return LatentSpace.from_latents(latents, numbers, settings.explained_variance)

        latent, features = space(checked_latents(potential, frames, "training")), None
        if needs_features(settings):
            chunks = in_chunks(frames)
            features = space(own for _, chunk in chunks for own in potential.all_features(chunk))
        offsets = np.zeros(ELEMENTS)
        return cls(
            potential.fingerprint, latent, features, keys, offsets, settings.explained_variance
        )

    def evidence(self, survey: Survey, settings: Settings, device: str = "cpu") -> Evidence:
        return survey.evidence(self.space, self.features, settings.neighbors, device)

    def state(self) -> State:
        arrays = prefixed("space", self.space.arrays) | {"keys": self.keys, "offsets": self.offsets}
        if self.features is not None:
            arrays |= prefixed("features", self.features.arrays)
        return {"fingerprint": self.fingerprint, "set_aside": self.set_aside}, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], settings: Settings
    ) -> TrainingLatents:
        features = under("features", arrays)
        return cls(
            header["fingerprint"],
            LatentSpace(under("space", arrays)),
            LatentSpace(features) if features or needs_features(settings) else None,
            checked(arrays, "keys", (None,), "i"),
            checked(arrays, "offsets", (ELEMENTS,)),
            settings.explained_variance,
            bool(header["set_aside"]),
        )


def needs_features(settings: Settings) -> bool:
    return settings.scale in METHODS and METHODS[settings.scale].scale.needs == "features"
