"""Farthest-point thinning of the training latents, which bounds the cost of a search among them."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ase_uq.runtime.compiling import vectorised


@dataclass(frozen=True)
class ThinningChoices:
    """How farthest-point sampling is kept cheap. All were set by hand."""

    dimensions: int = 16
    """Number of leading principal components along which distances are measured."""
    points_per_part: int = 8192
    """A larger set is first thinned in parts of this size, which fit the processor's cache."""
    oversampling: int = 2
    """The parts together keep this many times the points that are wanted in the end."""


THINNING = ThinningChoices()


def thinned(points: np.ndarray, count: int) -> np.ndarray:
    """Return at most ``count`` of the points (n, D), spread evenly so that rare ones are kept.

    This is farthest-point sampling on the leading principal components.
    """
    if len(points) <= count:
        return points
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, -THINNING.dimensions :]
    reduced = (centred @ axes).astype(np.float32)
    # A point that is rare in the whole set is rare in its part too, so it survives both rounds.
    parts = math.ceil(len(points) / THINNING.points_per_part)
    if parts > 1:
        per_part = min(math.ceil(THINNING.oversampling * count / parts), len(points) // parts)
        part_rows = [np.arange(part, len(points), parts) for part in range(parts)]
        kept = np.concatenate(
            [rows[_farthest_points(reduced[rows].T.copy(), per_part)] for rows in part_rows]
        )
        points = points[kept]
        reduced = reduced[kept]
    return points[_farthest_points(reduced.T.copy(), count)]


@vectorised
def _farthest_points(columns: np.ndarray, count: int) -> np.ndarray:
    """Return the indices of ``count`` points, each the farthest from those before it.

    ``columns`` (dimensions, n) holds the points. The first one is always chosen.
    """
    size = columns.shape[1]
    chosen = np.zeros(count, np.int64)
    gaps = np.full(size, np.inf, np.float32)
    squared = np.empty(size, np.float32)
    for pick in range(1, count):
        squared[:] = 0
        for column in columns:
            centre = column[chosen[pick - 1]]
            for point in range(size):
                squared[point] += (column[point] - centre) * (column[point] - centre)
        gaps[chosen[pick - 1]] = -1
        for point in range(size):
            gaps[point] = squared[point] if squared[point] < gaps[point] else gaps[point]
        widest = np.float32(-1)
        for point in range(size):
            if gaps[point] > widest:
                widest = gaps[point]
                chosen[pick] = point
    return chosen
