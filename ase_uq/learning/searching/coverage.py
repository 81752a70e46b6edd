"""Which of a function's points the labels can speak for, and which to label next.

A label says nothing of a direction that it does not lie along. The stress under a stretch, say,
tests no shear constant.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from ase_uq.structures.identity import kind_of


@dataclass(frozen=True)
class CoverageSettings:
    """When points belong together, and when a direction counts as labelled."""

    link: float = 3.0
    """Points are in one cloud if a chain of steps joins them, each of up to so many usual steps."""
    reach: float = 2.0
    """Labels further than so many radii from a cloud's centre do not speak for it."""
    central: float = 0.1
    """A point within this share of the radius from the centre lies along no direction."""
    weakest_direction: float = 0.2
    """The labels span a direction if their unit vectors reach this far along it."""
    unspanned: float = 0.25
    """A point is along a new direction if more than this share of its square lies outside that."""


SETTINGS = CoverageSettings()


class Cloud:
    """Points that lie together, such as one scan, or the displacements around one structure."""

    def __init__(self, frames: Sequence[Atoms]) -> None:
        self.frames = frames
        points = _coordinates(frames)
        self._centre = points.mean(axis=0)
        self._radius = max(np.linalg.norm(points - self._centre, axis=1).max(), 1e-9)

    def is_spanned(self, frames: Sequence[Atoms], labelled: Sequence[Atoms]) -> bool:
        """Tell whether labels lie along the direction of each of these of its frames."""
        return bool(self._novelty(frames, labelled).max() <= SETTINGS.unspanned)

    def least_known(
        self, frames: Sequence[Atoms], labelled: Sequence[Atoms], count: int
    ) -> list[Atoms]:
        """Choose some of its frames: first along new directions, then the furthest from labels."""
        left = list(frames)
        known = list(labelled)
        chosen: list[Atoms] = []
        while left and len(chosen) < count:
            scores = self._novelty(left, known)
            if scores.max() <= SETTINGS.unspanned:
                scores = cdist(_coordinates(left), _coordinates(known)).min(axis=1)
            chosen.append(left.pop(int(scores.round(6).argmax())))  # rounding must break no tie
            known.append(chosen[-1])
        return chosen

    def _novelty(self, frames: Sequence[Atoms], labelled: Sequence[Atoms]) -> np.ndarray:
        """Return (S,), from 0 to 1: how much of each frame's direction no near label lies along."""
        offsets = self._offsets(labelled) if labelled else np.empty((0, len(self._centre)))
        offsets = offsets[np.linalg.norm(offsets, axis=1) <= SETTINGS.reach]
        if not len(offsets):
            return np.ones(len(frames))
        _, lengths, axes = np.linalg.svd(_directions(offsets), full_matrices=False)
        span = axes[lengths > SETTINGS.weakest_direction]
        directions = _directions(self._offsets(frames))
        return np.sum(directions**2, axis=1) - np.sum((directions @ span.T) ** 2, axis=1)

    def _offsets(self, frames: Sequence[Atoms]) -> np.ndarray:
        """Return the ways (S, D) from the centre, in radii."""
        return (_coordinates(frames) - self._centre) / self._radius


def clouds_of(frames: Sequence[Atoms]) -> Iterator[Cloud]:
    """Divide a function's points, so that a minimum's displacements stand apart from a saddle's."""
    kinds = defaultdict(list)
    for atoms in frames:
        kinds[kind_of(atoms)].append(atoms)
    for alike in kinds.values():
        distances = cdist(_coordinates(alike), _coordinates(alike))
        usual_step = np.median(np.sort(distances, axis=1)[:, min(1, len(alike) - 1)])
        count, owners = connected_components(distances <= SETTINGS.link * usual_step)
        for cloud in range(count):
            yield Cloud([alike[index] for index in np.flatnonzero(owners == cloud)])


def _coordinates(frames: Sequence[Atoms]) -> np.ndarray:
    return np.array([np.append(atoms.positions, atoms.cell.array) for atoms in frames])


def _directions(offsets: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
    return np.where(lengths > SETTINGS.central, offsets / np.maximum(lengths, 1e-300), 0.0)
