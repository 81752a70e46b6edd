"""Whether labels cover the directions of a scan or of finite differences, and which to label next.

A label says nothing of a direction that it does not lie along. The stress under a stretch, say,
tests no shear constant. So `ActiveLearner.learn_property` groups the structures that a function
evaluates into clusters, and requires labels along each direction from a cluster's centre.

A structure is a point here, whose D coordinates are its positions and its cell vectors.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.structures.identity import kind_of


@dataclass(frozen=True)
class DirectionCoverageSettings(StoredChoices):
    """When points belong together, and when a direction counts as labelled. Set by hand."""

    link_length: float = 3.0
    """Two points are in one cluster if a chain of steps joins them, none of which is longer than
    this many times the median distance from a point to its nearest neighbour."""
    label_range: float = 2.0
    """Labels further than this many radii from a cluster's centre do not count for it."""
    central_share: float = 0.1
    """A point within this share of the radius from the centre lies along no direction."""
    weakest_direction: float = 0.2
    """The labels span a direction if their unit vectors have a larger singular value along it."""
    unspanned_share: float = 0.25
    """A point lies along a new direction if more than this share of the square of its unit vector
    is outside that span."""


class PointCluster:
    """Points that lie together, such as one scan, or the displacements around one structure."""

    def __init__(self, frames: Sequence[Atoms], settings: DirectionCoverageSettings) -> None:
        self.frames = frames
        self._settings = settings
        points = _coordinates(frames)
        self._centre = points.mean(axis=0)
        self._radius = max(np.linalg.norm(points - self._centre, axis=1).max(), 1e-9)

    def is_spanned(self, frames: Sequence[Atoms], labelled: Sequence[Atoms]) -> bool:
        """Tell whether ``labelled`` structures lie along the direction of each of these frames."""
        largest = self._unspanned_shares(frames, labelled).max()
        return bool(largest <= self._settings.unspanned_share)

    def least_known(
        self, frames: Sequence[Atoms], labelled: Sequence[Atoms], count: int
    ) -> list[Atoms]:
        """Choose up to ``count`` frames: first along new directions, then furthest from labels."""
        remaining = list(frames)
        known = list(labelled)
        chosen: list[Atoms] = []
        while remaining and len(chosen) < count:
            scores = self._unspanned_shares(remaining, known)
            if scores.max() <= self._settings.unspanned_share:
                scores = cdist(_coordinates(remaining), _coordinates(known)).min(axis=1)
            best = int(scores.round(6).argmax())  # so that no rounding error decides a tie
            atoms = remaining.pop(best)
            chosen.append(atoms)
            known.append(atoms)
        return chosen

    def _unspanned_shares(self, frames: Sequence[Atoms], labelled: Sequence[Atoms]) -> np.ndarray:
        """Return for each frame the share, from 0 to 1, of its direction that no near label has."""
        offsets = self._offsets(labelled) if labelled else np.empty((0, len(self._centre)))
        offsets = offsets[np.linalg.norm(offsets, axis=1) <= self._settings.label_range]
        if not len(offsets):
            return np.ones(len(frames))
        _, singular_values, axes = np.linalg.svd(self._directions(offsets), full_matrices=False)
        span = axes[singular_values > self._settings.weakest_direction]
        directions = self._directions(self._offsets(frames))
        return np.sum(directions**2, axis=1) - np.sum((directions @ span.T) ** 2, axis=1)

    def _offsets(self, frames: Sequence[Atoms]) -> np.ndarray:
        """Return the vectors (frames, D) from the centre, in units of the cluster's radius."""
        return (_coordinates(frames) - self._centre) / self._radius

    def _directions(self, offsets: np.ndarray) -> np.ndarray:
        """Return the unit vectors of some offsets, or zeros for those near the centre."""
        lengths = np.linalg.norm(offsets, axis=1, keepdims=True)
        unit_vectors = offsets / np.maximum(lengths, 1e-300)
        return np.where(lengths > self._settings.central_share, unit_vectors, 0.0)


def clusters_of(
    frames: Sequence[Atoms], settings: DirectionCoverageSettings
) -> Iterator[PointCluster]:
    """Group a function's points, so that a minimum's displacements stand apart from a saddle's."""
    by_kind = defaultdict(list)
    for atoms in frames:
        by_kind[kind_of(atoms)].append(atoms)
    for alike in by_kind.values():
        distances = cdist(_coordinates(alike), _coordinates(alike))
        nearest_column = min(1, len(alike) - 1)  # column 0 is a point's distance from itself
        usual_step = np.median(np.sort(distances, axis=1)[:, nearest_column])
        count, cluster_of = connected_components(distances <= settings.link_length * usual_step)
        for cluster in range(count):
            members = np.flatnonzero(cluster_of == cluster)
            yield PointCluster([alike[index] for index in members], settings)


def _coordinates(frames: Sequence[Atoms]) -> np.ndarray:
    return np.array([np.append(atoms.positions, atoms.cell.array) for atoms in frames])
