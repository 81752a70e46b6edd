"""Approximate search on faiss's HNSW graph, for very many references."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np

from ase_uq.runtime.optional import require

LINKS, BUILD_BEAM, SEARCH_BEAM = 16, 40, 48


class ApproximateSearch:
    """Like `NeighborSearch`, but it may miss a neighbour and so give a longer distance.

    The graph is not stored, since faiss trusts what it reads. It is built at the first query, on
    one thread, which makes it the same graph that calibration used.
    """

    def __init__(self, points: np.ndarray) -> None:
        self.points = np.ascontiguousarray(points, dtype=np.float32)

    def __getstate__(self) -> dict[str, Any]:
        return {"points": self.points}

    def mean_distance(
        self, queries: np.ndarray, neighbors: int, groups: None = None, device: str = "cpu"
    ) -> np.ndarray:
        """Return each query's mean distance (q,) to the nearest points found, on the CPU."""
        usable = abs(queries).max(axis=1) < 1e15
        rounded = np.where(usable[:, None], queries, 0).astype(np.float32)
        squares, rows = self._graph.search(rounded, min(neighbors, len(self.points)))
        means = np.sqrt(squares.astype(float)).mean(axis=1, where=rows >= 0)
        return np.where(usable, means, abs(queries).max(axis=1))

    @cached_property
    def _graph(self) -> Any:
        faiss = require("faiss", "faiss")
        graph, threads = (
            faiss.IndexHNSWFlat(self.points.shape[1], LINKS),
            faiss.omp_get_max_threads(),
        )
        graph.hnsw.efConstruction, graph.hnsw.efSearch = BUILD_BEAM, SEARCH_BEAM
        faiss.omp_set_num_threads(1)
        try:
            graph.add(self.points)
        finally:
            faiss.omp_set_num_threads(threads)
        return graph
