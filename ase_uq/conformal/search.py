"""Exact nearest-neighbour distances, and thinning of a set of points."""

from __future__ import annotations

import math
from functools import cached_property
from typing import Any

import numpy as np
from numba import njit

from ase_uq.threads import one_blas_thread

TREE_DIMENSIONS = 16
"""Up to this width a k-d tree wins. Above it, one matrix product does (benchmarks/speed.py)."""
_PRODUCT_SIZE = 1 << 21
_THINNING_DIMENSIONS, _THINNING_PART = 16, 8192
_compiled = njit(cache=True, nogil=True, fastmath={"reassoc", "contract"})


class NeighborSearch:
    """Exact Euclidean search among ``points`` (n, D), which are kept as float32."""

    def __init__(self, points: np.ndarray) -> None:
        self.points = np.ascontiguousarray(points, dtype=np.float32)

    def __len__(self) -> int:
        return len(self.points)

    def __getstate__(self) -> dict[str, Any]:
        return {"points": self.points}  # a KDTree cannot be pickled

    def mean_distance(self, queries: np.ndarray, neighbors: int) -> np.ndarray:
        """Return each query's mean distance (q,) to its nearest points, or to all if fewer."""
        queries = np.ascontiguousarray(queries, dtype=float)
        neighbors = min(neighbors, len(self))
        if self.points.shape[1] <= TREE_DIMENSIONS:
            return self.by_tree(queries, neighbors)
        return self.by_product(queries, neighbors)

    def by_tree(self, queries: np.ndarray, neighbors: int) -> np.ndarray:
        found = self._tree.query(queries, k=neighbors)[0].reshape(len(queries), -1).mean(axis=1)
        return np.where(np.isfinite(queries).all(axis=1), found, np.nan)

    def by_product(self, queries: np.ndarray, neighbors: int) -> np.ndarray:
        means = np.empty(len(queries))
        step = max(16, _PRODUCT_SIZE // len(self))
        with one_blas_thread, np.errstate(over="ignore", invalid="ignore"):
            for start in range(0, len(queries), step):
                block = queries[start : start + step]
                products = block.astype(np.float32) @ self._columns
                means[start : start + step] = _refine(
                    block, self.points, self._squares, products, neighbors
                )
        return means

    @cached_property
    def _tree(self) -> Any:
        from pykdtree.kdtree import KDTree

        return KDTree(self.points.astype(float))

    @cached_property
    def _columns(self) -> np.ndarray:
        return np.ascontiguousarray(self.points.T)

    @cached_property
    def _squares(self) -> np.ndarray:
        squares = np.einsum("ij,ij->i", self.points, self.points, dtype=float)
        return squares * (1 - _rounding(self.points.shape[1]))


@_compiled
def _rounding(dimensions: int) -> float:
    """Bound the float32 error of 2 p·q, as a share of |p|² + |q|²."""
    return (dimensions + 4) * 2.0**-23


@_compiled
def _refine(
    queries: np.ndarray, points: np.ndarray, squares: np.ndarray, products: np.ndarray, count: int
) -> np.ndarray:
    """Use the rounded products as lower bounds, and measure only the points that may be nearest."""
    means, nearest = np.empty(len(queries)), np.empty(count)
    for row in range(len(queries)):
        query, own = queries[row], 0.0
        for value in query:
            own += value * value
        if not own < np.inf:
            means[row] = own
            continue
        own *= 1 - _rounding(len(query))
        nearest[:] = limit = np.inf
        for point in range(len(points)):
            if squares[point] - 2.0 * products[row, point] > limit:
                continue
            squared = 0.0
            for axis in range(len(query)):
                squared += (query[axis] - points[point, axis]) ** 2
            if squared < nearest[count - 1]:
                slot = count - 1
                while slot and nearest[slot - 1] > squared:
                    nearest[slot] = nearest[slot - 1]
                    slot -= 1
                nearest[slot] = squared
                limit = nearest[count - 1] - own
        total = 0.0
        for squared in nearest:
            total += np.sqrt(squared)
        means[row] = total / count
    return means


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
        points, reduced = points[kept], reduced[kept]
    return points[_farthest(reduced.T.copy(), count)]


@_compiled
def _farthest(columns: np.ndarray, count: int) -> np.ndarray:
    size = columns.shape[1]
    chosen, gaps = np.zeros(count, np.int64), np.full(size, np.inf, np.float32)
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
                widest, chosen[pick] = gaps[point], point
    return chosen
