"""Exact distances to the nearest of a set of points.

Real latents spread along a few principal axes. Distance along the leading ones is therefore a tight
lower bound on the whole distance. Points are packed into leaves by a k-d split of those axes; a
query skips the leaves whose box is too far, bounds the points of the rest, and measures only the
few that may be nearest. Nothing is kept from one query to the next.
"""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ase_uq.runtime.compiling import vectorised
from ase_uq.runtime.devices import torch_device
from ase_uq.runtime.threads import in_parts, one_blas_thread

TREE_DIMENSIONS = 4
"""Up to this width, pykdtree wins on a set without groups (benchmarks/timed/search.py)."""
LEAF = 64
_SLOTS = LEAF - 1
HEAD = 16
"""Coordinates in a bound: the leading principal components, and the length of the rest."""
_BOX_AXES = 12
_FIRST_LEAVES = 3
_SAMPLE = 50_000
_ROUNDING = 2e-5
"""Covers the float32 error of a bound, as a share of a query's length plus the distance."""


class _Index(NamedTuple):
    """G groups with L leaves in all."""

    centres: np.ndarray
    """(G, D)."""
    axes: np.ndarray
    """(G, HEAD - 1, D): orthonormal rows, or zeros beyond D."""
    starts: np.ndarray
    """(G + 1,): the first leaf of each group."""
    rows: np.ndarray
    """(L, LEAF): the index of each point, or -1."""
    heads: np.ndarray
    """(L, HEAD, LEAF)."""
    boxes: np.ndarray
    """(2, box axes, L): each leaf's lowest and highest coordinates."""


class NeighborSearch:
    """Exact Euclidean search among ``points`` (n, D), which are kept as float32.

    With ``groups`` (n,), numbered from 0 with none empty, a query is held against one group only.
    """

    def __init__(self, points: np.ndarray, groups: np.ndarray | None = None) -> None:
        self.points = np.ascontiguousarray(points, dtype=np.float32)
        self.groups = groups

    def __getstate__(self) -> dict[str, Any]:
        return {"points": self.points, "groups": self.groups}  # a KDTree cannot be pickled

    def mean_distance(
        self,
        queries: np.ndarray,
        neighbors: int,
        groups: np.ndarray | None = None,
        device: str = "cpu",
    ) -> np.ndarray:
        """Return each query's mean distance (q,) to its nearest points, or to all if fewer."""
        queries = np.ascontiguousarray(queries, dtype=float)
        neighbors = min(neighbors, len(self.points))
        if device != "cpu":
            return self.by_torch(queries, neighbors, groups, device)
        if self.groups is None and self.points.shape[1] <= TREE_DIMENSIONS:
            return self.by_tree(queries, neighbors)
        return self.by_bounds(queries, neighbors, groups)

    def by_tree(self, queries: np.ndarray, neighbors: int) -> np.ndarray:
        found = self._tree.query(queries, k=neighbors)[0].reshape(len(queries), -1).mean(axis=1)
        return np.where(np.isfinite(queries).all(axis=1), found, np.nan)

    def by_bounds(
        self, queries: np.ndarray, neighbors: int, groups: np.ndarray | None = None
    ) -> np.ndarray:
        index = self._index
        means = np.empty(len(queries))
        own = np.zeros(len(queries), np.int64) if groups is None else groups
        in_parts(
            lambda at: _search(queries[at], own[at], self.points, *index, neighbors, means[at]),
            len(queries),
            least=200,
        )
        return means

    def by_torch(
        self, queries: np.ndarray, neighbors: int, groups: np.ndarray | None, device: str
    ) -> np.ndarray:
        """Measure every point in float64, which suits a GPU."""
        import torch

        where = torch_device(device)
        means = np.empty(len(queries))
        for group in [0] if groups is None else np.unique(groups).tolist():
            if (device, group) not in self._moved:
                own = self.points if self.groups is None else self.points[self.groups == group]
                self._moved[device, group] = torch.tensor(own, dtype=torch.float64, device=where)
            points = self._moved[device, group]
            found = []
            rows = slice(None) if groups is None else groups == group
            for block in torch.tensor(queries[rows], device=where).split(1 + 2**24 // len(points)):
                count = min(neighbors, len(points))
                nearest = torch.cdist(block, points).topk(count, largest=False).indices
                # cdist expands the square, which loses the digits of a short distance.
                found.append((block[:, None] - points[nearest]).norm(dim=2).mean(dim=1))
            means[rows] = torch.cat(found).cpu().numpy()
        return means

    @cached_property
    def _moved(self) -> dict[tuple[str, int], Any]:
        return {}

    @cached_property
    def _tree(self) -> Any:
        from pykdtree.kdtree import KDTree

        return KDTree(self.points.astype(float))

    @cached_property
    def _index(self) -> _Index:
        groups = np.zeros(len(self.points), int) if self.groups is None else self.groups
        with one_blas_thread:
            parts = [
                _leaves(self.points, np.flatnonzero(groups == group))
                for group in range(groups.max() + 1)
            ]
        centres, axes, rows, heads = zip(*parts, strict=True)
        starts = np.cumsum([0, *map(len, rows)])
        packed = np.concatenate(heads)
        corners = packed[:, :_BOX_AXES].min(axis=2).T, packed[:, :_BOX_AXES].max(axis=2).T
        boxes = np.array(corners, order="C")
        return _Index(np.array(centres), np.array(axes), starts, np.vstack(rows), packed, boxes)


def _leaves(points: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the centre, axes, rows and heads of one group."""
    sample = points[members[:: 1 + len(members) // _SAMPLE]].astype(float)
    centre = sample.mean(axis=0)
    axes = np.zeros((HEAD - 1, points.shape[1]))
    leading = np.linalg.eigh((sample - centre).T @ (sample - centre))[1].T[::-1][: HEAD - 1]
    axes[: len(leading)] = leading
    heads = _heads(points, members, centre, axes)
    order = np.arange(len(members))
    pending = [(0, len(members))]
    while pending:
        start, stop = pending.pop()
        if stop - start > LEAF:
            own = order[start:stop]
            widest = heads[own[:: 1 + len(own) // 256], :_BOX_AXES].var(axis=0).argmax()
            half = LEAF * ((len(own) + 2 * LEAF - 1) // (2 * LEAF))
            own[:] = own[np.argpartition(heads[own, widest], half)]
            pending += [(start, start + half), (start + half, stop)]
    # The last leaf is filled with copies of a point, which keep its box tight and are never taken.
    spare = (0, -len(order) % LEAF)
    rows = np.pad(members[order], spare, constant_values=-1).reshape(-1, LEAF)
    packed = heads[np.pad(order, spare, mode="edge")].reshape(-1, LEAF, HEAD).swapaxes(1, 2)
    return centre, axes, rows, np.ascontiguousarray(packed)


@vectorised
def _project(
    point: np.ndarray, centre: np.ndarray, axes: np.ndarray, rest: np.ndarray, head: np.ndarray
) -> float:
    """Fill ``head``, and return the point's distance from the centre. ``rest`` (D,) is scratch."""
    whole = 0.0
    for axis in range(len(rest)):
        rest[axis] = point[axis] - centre[axis]
        whole += rest[axis] * rest[axis]
    left = whole
    for row in range(HEAD - 1):
        along = 0.0
        for axis in range(len(rest)):
            along += rest[axis] * axes[row, axis]
        head[row] = along
        left -= along * along
    head[HEAD - 1] = np.sqrt(max(left, 0.0))
    return np.sqrt(whole)


@vectorised
def _heads(
    points: np.ndarray, members: np.ndarray, centre: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    heads = np.empty((len(members), HEAD), np.float32)
    rest = np.empty(len(centre))
    for slot in range(len(members)):
        _project(points[members[slot]], centre, axes, rest, heads[slot])
    return heads


@vectorised
def _box_gaps(head: np.ndarray, boxes: np.ndarray, start: int, gaps: np.ndarray) -> None:
    """Fill ``gaps`` with the squared distances to the boxes from ``start`` on."""
    gaps[:] = 0
    for axis in range(_BOX_AXES):
        value = head[axis]
        stop = start + len(gaps)
        lows = boxes[0, axis, start:stop]
        highs = boxes[1, axis, start:stop]
        for leaf in range(len(gaps)):
            below = lows[leaf] - value
            above = value - highs[leaf]
            gap = below if below > above else above
            gap = gap if gap > 0 else np.float32(0)
            gaps[leaf] += gap * gap


@vectorised
def _visit(
    query: np.ndarray,
    head: np.ndarray,
    length: float,
    points: np.ndarray,
    rows: np.ndarray,
    heads: np.ndarray,
    leaf: int,
    scratch: np.ndarray,
    nearest: np.ndarray,
    limit: float,
) -> float:
    """Merge a leaf into the sorted squares ``nearest``; return the new limit on a bound."""
    keys = scratch[0]
    ordered = scratch[1]
    hopeful = 0
    narrow = np.float32(limit).view(np.int32) | _SLOTS
    for slot in range(LEAF):
        bound = np.float32(0)
        for axis in range(HEAD):
            step = heads[leaf, axis, slot] - head[axis]
            bound += step * step
        # Positive floats sort like their bits. The last few give way to the slot's number.
        keys[slot] = np.float32(bound).view(np.int32) & ~_SLOTS | slot
        hopeful += int(keys[slot] <= narrow)
    if not hopeful:
        return limit
    # Likeliest first, so that few are measured. Ranking by counting has no branch to mispredict.
    hopeful = 0
    for slot in range(LEAF):
        scratch[2, hopeful] = keys[slot]
        hopeful += int(keys[slot] <= narrow)
    for place in range(hopeful):
        key = scratch[2, place]
        rank = np.int32(0)
        for slot in range(LEAF):
            rank = np.int32(rank + (keys[slot] < key))
        ordered[rank] = key
    last = len(nearest) - 1
    for place in range(hopeful):
        if ordered[place] > narrow:
            break
        row = rows[leaf, ordered[place] & _SLOTS]
        if row < 0:
            continue
        squared = 0.0
        for axis in range(len(query)):
            squared += (query[axis] - points[np.uintp(row), axis]) ** 2
        if squared < nearest[last]:
            at = last
            while at and nearest[at - 1] > squared:
                nearest[at] = nearest[at - 1]
                at -= 1
            nearest[at] = squared
            limit = (np.sqrt(nearest[last]) * (1 + _ROUNDING) + _ROUNDING * length) ** 2
            narrow = np.float32(limit).view(np.int32) | _SLOTS
    return limit


@vectorised
def _search(
    queries: np.ndarray,
    groups: np.ndarray,
    points: np.ndarray,
    centres: np.ndarray,
    axes: np.ndarray,
    starts: np.ndarray,
    rows: np.ndarray,
    heads: np.ndarray,
    boxes: np.ndarray,
    count: int,
    means: np.ndarray,
) -> None:
    nearest = np.empty(count)
    rest = np.empty(queries.shape[1])
    head = np.empty(HEAD, np.float32)
    scratch = np.empty((3, LEAF), np.int32)
    room = np.empty(len(rows), np.float32)
    for row in range(len(queries)):
        query = queries[row]
        group = groups[row]
        length = _project(query, centres[group], axes[group], rest, head)
        if not length < 1e15:  # NaN, or so far that float32 squares would overflow
            means[row] = length
            continue
        start = starts[group]
        gaps = room[: starts[group + 1] - start]
        _box_gaps(head, boxes, start, gaps)
        nearest[:] = limit = np.inf
        # The closest boxes go first, and give a limit that rules out most of the others.
        for _ in range(min(_FIRST_LEAVES, len(gaps))):
            leaf = 0
            least = np.float32(np.inf)
            for other in range(len(gaps)):
                if gaps[other] < least:
                    leaf = other
                    least = gaps[other]
            if least <= limit:
                limit = _visit(
                    query, head, length, points, rows, heads, start + leaf, scratch, nearest, limit
                )
            gaps[leaf] = np.nan
        for leaf in range(len(gaps)):
            if gaps[leaf] <= limit:
                limit = _visit(
                    query, head, length, points, rows, heads, start + leaf, scratch, nearest, limit
                )
        total = 0.0
        found = 0
        for squared in nearest:
            if squared < np.inf:
                total = total + np.sqrt(squared)
                found = found + 1
        means[row] = total / found
