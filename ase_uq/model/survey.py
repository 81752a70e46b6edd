"""Running a potential over many structures, a chunk at a time, and gathering its evidence."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from ase import Atoms

from ase_uq.latent.space import LatentSpace
from ase_uq.model.distances import Evidence
from ase_uq.potentials.base import REACH, Deviations, Potential, Prediction
from ase_uq.structures.neighbors import Pairs, all_pairs

CHUNK_ATOMS = 8192
T = TypeVar("T")
F = TypeVar("F")


class Survey:
    """Some structures and their predictions. It computes the rest if a scale asks for it."""

    def __init__(
        self, potential: Potential, frames: Sequence[Atoms], predictions: Sequence[Prediction]
    ) -> None:
        self.potential, self.frames, self.predictions = potential, frames, predictions
        self._pairs = predictions[0].pairs if len(frames) == 1 else None
        self._deviations: Deviations | None = None
        self._feature_space: LatentSpace | None = None

    def evidence(
        self, space: LatentSpace, features: LatentSpace | None, neighbors: int, device: str = "cpu"
    ) -> Evidence:
        """Hold the structures against the reference latents, and the reference features if any."""
        potential, self._feature_space = self.potential, features
        latents = [
            potential.latents(atoms) if own.latents is None else own.latents
            for atoms, own in zip(self.frames, self.predictions, strict=True)
        ]
        numbers = [atoms.numbers for atoms in self.frames]
        if potential.free_atoms_only:
            judged = _joined([potential.judged_atoms(atoms) for atoms in self.frames])
        else:
            judged = np.ones(sum(map(len, numbers)), dtype=bool)
        return Evidence(
            space,
            neighbors,
            np.array(list(map(len, numbers))),
            _joined(numbers),
            _joined(latents),
            judged,
            self,
            device,
        )

    def pairs(self) -> Pairs:
        if self._pairs is None:
            self._pairs = all_pairs(self.frames, REACH)
        return self._pairs

    def deviations(self) -> Deviations:
        if self._deviations is None:
            columns = zip(*map(self.potential.deviations, self.frames), strict=True)
            joined: list[Any] = [None if own[0] is None else _joined(own) for own in columns]
            self._deviations = Deviations(*joined)
        return self._deviations

    def in_features(self, evidence: Evidence) -> Evidence:
        assert self._feature_space is not None
        features = _joined(self.potential.all_features(self.frames))
        return replace(evidence, space=self._feature_space, latents=features)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)
