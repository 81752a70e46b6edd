"""The training structures as the bars know them."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.labels import Example
from ase_uq.potentials.base import Potential, State
from ase_uq.potentials.chunks import checked_latents, in_chunks
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.structures.identity import structure_keys
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.posterior import TrainingRows, has_last_layer
from ase_uq.uncertainty.shift import Surroundings


@dataclass(frozen=True)
class TrainingLatents:
    """The latents of the training structures, which distances are measured from.

    They are valid for one set of weights, which ``fingerprint`` names.
    """

    fingerprint: str
    space: LatentSpace
    features: LatentSpace | None
    """The same for GMP features, if the scale needs it."""
    keys: np.ndarray
    """`structure_keys` of the structures."""
    offsets: np.ndarray
    """(119,) in eV, added to each atom's energy by atomic number."""
    explained_variance: float | None
    set_aside: bool = False
    """Whether they were taken from calibration data, and not given as the training set."""
    noise: float = 0.0
    """eV/Å: the size of the training labels' force components where symmetry makes them zero."""
    level_of_theory: dict[str, str] | None = None
    """What the labels stated, on which the offsets were fitted."""
    surroundings: Surroundings | None = None
    """Format 1 does not hold them."""
    rows: TrainingRows | None = None
    """For a posterior, if the potential can have one."""

    @classmethod
    def of(
        cls,
        potential: Potential,
        frames: Sequence[Atoms],
        explained_variance: float | None,
        with_features: bool = False,
        keys: np.ndarray | None = None,
    ) -> TrainingLatents:
        """Embed the frames. Their ``keys`` are computed unless they are at hand."""

        means: list[np.ndarray] = []

        def space(rows: Iterable[np.ndarray]) -> LatentSpace:
            numbers, latents = [atoms.numbers for atoms in frames], []
            for own in rows:
                means.append(own.mean(axis=0))
                latents.append(own.astype(np.float32))
            return LatentSpace.from_latents(latents, numbers, explained_variance)

        latent, features = space(checked_latents(potential, frames, "training")), None
        rows = (
            TrainingRows.of(potential, frames, np.array(means))
            if has_last_layer(potential)
            else None
        )
        if with_features:
            chunks = in_chunks(frames)
            features = space(own for _, chunk in chunks for own in potential.all_features(chunk))
        keys = structure_keys(frames) if keys is None else keys
        offsets = np.zeros(ELEMENTS)
        return cls(
            potential.fingerprint, latent, features, keys, offsets, explained_variance, rows=rows
        )

    def state(self) -> State:
        arrays = prefixed("space", self.space.arrays) | {"keys": self.keys, "offsets": self.offsets}
        if self.features is not None:
            arrays |= prefixed("features", self.features.arrays)
        header: dict[str, Any] = {
            "fingerprint": self.fingerprint,
            "set_aside": self.set_aside,
            "noise": self.noise,
        }
        header["level_of_theory"] = self.level_of_theory
        if self.surroundings is not None:
            arrays |= prefixed("surroundings", self.surroundings.arrays())
        if self.rows is not None:
            arrays |= prefixed("rows", self.rows.arrays())
        return header, arrays

    @classmethod
    def from_state(
        cls, header: dict[str, Any], arrays: dict[str, np.ndarray], with_features: bool
    ) -> TrainingLatents:
        features, around = under("features", arrays), under("surroundings", arrays)
        return cls(
            header["fingerprint"],
            LatentSpace(under("space", arrays)),
            LatentSpace(features) if features or with_features else None,
            checked(arrays, "keys", (None,), "i"),
            checked(arrays, "offsets", (ELEMENTS,)),
            header["settings"]["explained_variance"],
            bool(header["set_aside"]),
            float(header.get("noise", 0.0)),
            dict(header.get("level_of_theory") or {}),
            Surroundings.from_arrays(around) if around else None,
            TrainingRows.from_arrays(rows) if (rows := under("rows", arrays)) else None,
        )


def label_noise(potential: Potential, examples: Sequence[Example]) -> float:
    """Return the root mean square of the force labels on atoms whose predicted force vanishes."""
    labelled, found = [own for own in examples if own.forces is not None], [np.empty((0, 3))]
    for start, chunk in in_chunks(own.atoms for own in labelled):
        for own, result in zip(labelled[start:], potential.predict_all(chunk), strict=False):
            if result.forces is not None and own.forces is not None:
                found.append(own.forces[abs(result.forces).max(axis=1) < 1e-4])
    forces = np.concatenate(found)
    return float(np.sqrt(np.mean(forces**2))) if len(forces) else 0.0
