"""Running a potential over many structures, a chunk at a time, and gathering its evidence."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
from ase import Atoms
from tqdm import tqdm

from ase_uq.data.labels import naming
from ase_uq.errors import InputError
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


def in_chunks(frames: Iterable[Atoms]) -> Iterator[tuple[int, list[Atoms]]]:
    """Yield lists of a few thousand atoms, each with the index of its first frame."""
    chunk: list[Atoms] = []
    start = count = 0
    for atoms in frames:
        chunk.append(atoms)
        if (count := count + len(atoms)) >= CHUNK_ATOMS:
            yield start, chunk
            chunk, start, count = [], start + len(chunk), 0
    if chunk:
        yield start, chunk


def naming_frames(
    compute: Callable[[Sequence[F]], T], frames: Sequence[F], role: str, indices: Iterable[int]
) -> T:
    """Return ``compute(frames)``. An error names the frame, by its entry in ``indices``."""
    try:
        return compute(frames)
    except InputError:
        for index, frame in zip(indices, frames, strict=False):  # one by one, to find it
            with naming(f"{role} frame {index}".lstrip()):
                compute([frame])
        raise


def checked_latents(
    potential: Potential, frames: Sequence[Atoms], role: str, start: int = 0
) -> Iterator[np.ndarray]:
    """Yield each frame's latents (N, D)."""

    def compute(chunk: Sequence[Atoms]) -> list[np.ndarray]:
        return [finite(own, "latents") for own in potential.all_latents(chunk)]

    for first, chunk in in_chunks(shown(frames, "embedding")):
        yield from naming_frames(compute, chunk, role, itertools.count(start + first))


def finite(values: T, name: str) -> T:
    if not np.isfinite(np.asarray(values)).all():
        raise InputError(f"the potential gives NaN or infinite {name}")
    return values


def shown(items: Sequence[T], what: str) -> Iterable[T]:
    """Show a progress bar on a terminal, once the work has taken a while."""
    return tqdm(items, what, disable=None, leave=False, delay=2)


def _joined(arrays: Sequence[np.ndarray]) -> np.ndarray:
    return np.asarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)
