"""The Mahalanobis distance from a set of points, which weighs every direction by its spread."""

from __future__ import annotations

import numpy as np

from ase_uq.runtime.compiling import vectorised
from ase_uq.runtime.threads import in_parts, one_blas_thread

RIDGE = 1e-5
"""Of the mean variance, added in every direction."""


class Mahalanobis:
    """One ellipsoid for each of the sets of points (n, D)."""

    def __init__(self, sets: list[np.ndarray]) -> None:
        with one_blas_thread:
            self._centres, self._factors = map(np.array, zip(*map(_ellipsoid, sets), strict=True))

    def __call__(self, queries: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the distance (q,) of each query from its set; it is softened to be at least 1."""
        out, queries = np.empty(len(queries)), np.ascontiguousarray(queries, dtype=float)
        in_parts(
            lambda at: _distances(queries[at], sets[at], self._centres, self._factors, out[at]),
            len(queries),
            least=1000,
        )
        return out


def _ellipsoid(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width = points.shape
    centre = points.mean(axis=0, dtype=float)
    chunks = (part - centre for part in np.array_split(points, 1 + count // 20_000))
    covariance = sum(chunk.T @ chunk for chunk in chunks) / count
    # With few points for their width, some directions look empty only by chance.
    share = RIDGE + min(0.01 * (width / count) ** 2, 0.1)
    ridge = share * np.trace(covariance) / width + 1e-10
    lower = np.linalg.cholesky(covariance + ridge * np.eye(width))
    return centre, np.linalg.inv(lower)


@vectorised
def _distances(
    queries: np.ndarray, sets: np.ndarray, centres: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    offset = np.empty(queries.shape[1])
    for row in range(len(queries)):
        centre, factor, squared = centres[sets[row]], factors[sets[row]], 1.0
        for axis in range(len(offset)):
            offset[axis] = queries[row, axis] - centre[axis]
        for axis in range(len(offset)):
            along = 0.0
            for other in range(len(offset)):
                along += factor[axis, other] * offset[other]
            squared += along * along
        out[row] = np.sqrt(squared)
