"""Thinning a set of points, so that a search among them has a bounded cost."""

from __future__ import annotations

import math

import numpy as np

from ase_uq.runtime.compiling import vectorised

_THINNING_DIMENSIONS = 16
_THINNING_PART = 8192


def thinned(points: np.ndarray, count: int) -> np.ndarray:
    """Return at most ``count`` of the points (n, D), spread evenly so that rare ones are kept.

    This is farthest-point sampling on the leading principal components.
    """
    if len(points) <= count:
        return points
    centred = points - points.mean(axis=0)
    axes = np.linalg.eigh(centred.T @ centred)[1][:, -_THINNING_DIMENSIONS:]
    reduced = (centred @ axes).astype(np.float32)
    # A large set is thinned in parts that fit the cache. What is rare is rare in its part too.
    parts = math.ceil(len(points) / _THINNING_PART)
    if parts > 1:
        each = min(math.ceil(2 * count / parts), len(points) // parts)
        shares = [np.arange(part, len(points), parts) for part in range(parts)]
        kept = np.concatenate([share[_farthest(reduced[share].T.copy(), each)] for share in shares])
        points = points[kept]
        reduced = reduced[kept]
    return points[_farthest(reduced.T.copy(), count)]


@vectorised
def _farthest(columns: np.ndarray, count: int) -> np.ndarray:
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
