"""Exact k-nearest-neighbour distances among latent vectors, fast enough for every MD step.

Real latents spread along a few principal axes. A point's "head" is its coordinates along the
leading axes, followed by the length of the rest. The distance between two heads is a tight lower
bound on the whole distance.

Points are packed into leaves by a k-d split of those axes. A query skips the leaves whose bounding
box is too far away, bounds the points of the others, and measures only the few that may be nearest.
Nothing is kept from one query to the next. In shapes, n counts the points, q the queries and D
their dimensions.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ase_uq.runtime.compiling import inlined, vectorised
from ase_uq.runtime.devices import torch_device
from ase_uq.runtime.threads import in_parts, one_blas_thread


@dataclass(frozen=True)
class SearchTuning:
    """Choices that set the speed and the memory of a search. The result is exact for any."""

    tree_dimensions: int = 4
    """Without groups, pykdtree is faster up to this dimension (benchmarks/timed/search.py)."""
    points_for_axes: int = 50_000
    """About the most points from which the principal axes are found."""
    points_for_split: int = 256
    """About the most points from which the widest axis of a k-d split is found."""
    queries_per_thread: int = 200
    """Fewest queries that are worth a thread."""
    distances_per_block: int = 2**24
    """About the most distances that torch holds at once."""


TUNING = SearchTuning()

# The compiled kernels read the constants below.
LEAF_SIZE = 64
"""Points in a leaf. It is a power of two, so that a slot's number fills the low bits of a key."""
_SLOT_BITS = LEAF_SIZE - 1
"""The mask of those bits."""
HEAD_SIZE = 16
"""Coordinates in a head: the leading principal components, and the length of the rest."""
_BOX_AXES = 12
"""Leading axes that a leaf's bounding box spans."""
_FIRST_LEAVES = 3
"""Leaves that are visited in order of distance, before the others are taken as they come."""
_ROUNDING = 2e-5
"""Covers the float32 error of a bound, as a share of a query's length plus the distance."""
_LONGEST_QUERY = 1e15
"""Beyond this distance from the centre, float32 squares could overflow."""


class _Index(NamedTuple):
    """The points of G groups, packed into L leaves in all."""

    centres: np.ndarray
    """The mean (G, D) of each group."""
    axes: np.ndarray
    """The principal axes (G, HEAD_SIZE - 1, D): orthonormal rows, or zeros beyond D."""
    starts: np.ndarray
    """The first leaf (G + 1,) of each group, and then L."""
    rows: np.ndarray
    """The index (L, LEAF_SIZE) of the point in each slot, or -1 for an empty slot."""
    heads: np.ndarray
    """The head of the point in each slot, (L, HEAD_SIZE, LEAF_SIZE)."""
    boxes: np.ndarray
    """Each leaf's lowest and highest coordinates, (2, box axes, L)."""


class NeighborSearch:
    """Exact Euclidean search among ``points`` (n, D), which are kept as float32.

    With ``groups`` (n,), numbered from 0 with none empty, a query searches one group only.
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
        if self.groups is None and self.points.shape[1] <= TUNING.tree_dimensions:
            return self.by_tree(queries, neighbors)
        return self.by_bounds(queries, neighbors, groups)

    def by_tree(self, queries: np.ndarray, neighbors: int) -> np.ndarray:
        """Return the mean distances (q,) from pykdtree's k-d tree, which ignores groups."""
        found = self._tree.query(queries, k=neighbors)[0].reshape(len(queries), -1).mean(axis=1)
        return np.where(np.isfinite(queries).all(axis=1), found, np.nan)

    def by_bounds(
        self, queries: np.ndarray, neighbors: int, groups: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the mean distances (q,) from the search by lower bounds."""
        index = self._index
        means = np.empty(len(queries))
        query_groups = np.zeros(len(queries), np.int64) if groups is None else groups
        in_parts(
            lambda part: _search(
                queries[part], query_groups[part], self.points, *index, neighbors, means[part]
            ),
            len(queries),
            least=TUNING.queries_per_thread,
        )
        return means

    def by_torch(
        self, queries: np.ndarray, neighbors: int, groups: np.ndarray | None, device: str
    ) -> np.ndarray:
        """Return the mean distances (q,) by measuring every point in float64, as suits a GPU."""
        import torch

        target = torch_device(device)
        means = np.empty(len(queries))
        for group in [0] if groups is None else np.unique(groups).tolist():
            if (device, group) not in self._points_on_device:
                members = self.points if self.groups is None else self.points[self.groups == group]
                self._points_on_device[device, group] = torch.tensor(
                    members, dtype=torch.float64, device=target
                )
            points = self._points_on_device[device, group]
            found = []
            rows = slice(None) if groups is None else groups == group
            block_size = 1 + TUNING.distances_per_block // len(points)
            for block in torch.tensor(queries[rows], device=target).split(block_size):
                count = min(neighbors, len(points))
                nearest = torch.cdist(block, points).topk(count, largest=False).indices
                # cdist expands the square, which loses the digits of a short distance.
                found.append((block[:, None] - points[nearest]).norm(dim=2).mean(dim=1))
            means[rows] = torch.cat(found).cpu().numpy()
        return means

    @cached_property
    def _points_on_device(self) -> dict[tuple[str, int], Any]:
        """The tensors of points that were already copied, by device and group."""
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
        lows = packed[:, :_BOX_AXES].min(axis=2).T
        highs = packed[:, :_BOX_AXES].max(axis=2).T
        boxes = np.array((lows, highs), order="C")
        return _Index(np.array(centres), np.array(axes), starts, np.vstack(rows), packed, boxes)


def _kd_order(heads: np.ndarray) -> np.ndarray:
    """Return an order of the points in which each run of `LEAF_SIZE` lies close together."""
    order = np.arange(len(heads))
    pending = [(0, len(heads))]
    while pending:
        start, stop = pending.pop()
        if stop - start > LEAF_SIZE:
            branch = order[start:stop]
            sample = branch[:: 1 + len(branch) // TUNING.points_for_split]
            widest = heads[sample, :_BOX_AXES].var(axis=0).argmax()
            # The first half is rounded up to whole leaves, so only the last leaf has empty slots.
            half = LEAF_SIZE * ((len(branch) + 2 * LEAF_SIZE - 1) // (2 * LEAF_SIZE))
            branch[:] = branch[np.argpartition(heads[branch, widest], half)]
            pending += [(start, start + half), (start + half, stop)]
    return order


def _leaves(points: np.ndarray, members: np.ndarray) -> tuple[np.ndarray, ...]:
    """Return the centre, axes, rows and heads of an `_Index` for the points of one group."""
    sample = points[members[:: 1 + len(members) // TUNING.points_for_axes]].astype(float)
    centre = sample.mean(axis=0)
    _, eigenvectors = np.linalg.eigh((sample - centre).T @ (sample - centre))
    leading = eigenvectors.T[::-1][: HEAD_SIZE - 1]
    axes = np.zeros((HEAD_SIZE - 1, points.shape[1]))
    axes[: len(leading)] = leading
    heads = _heads(points, members, centre, axes)
    order = _kd_order(heads)
    # The last leaf is filled with copies of a point, which keep its box tight and are never taken.
    spare = (0, -len(order) % LEAF_SIZE)
    rows = np.pad(members[order], spare, constant_values=-1).reshape(-1, LEAF_SIZE)
    packed = (
        heads[np.pad(order, spare, mode="edge")].reshape(-1, LEAF_SIZE, HEAD_SIZE).swapaxes(1, 2)
    )
    return centre, axes, rows, np.ascontiguousarray(packed)


@vectorised
def _project(
    point: np.ndarray, centre: np.ndarray, axes: np.ndarray, offset: np.ndarray, head: np.ndarray
) -> float:
    """Fill ``head``, and return the point's distance from the centre. ``offset`` is scratch."""
    squared_length = 0.0
    for axis in range(len(offset)):
        offset[axis] = point[axis] - centre[axis]
        squared_length += offset[axis] * offset[axis]
    remainder = squared_length
    for row in range(HEAD_SIZE - 1):
        along = 0.0
        for axis in range(len(offset)):
            along += offset[axis] * axes[row, axis]
        head[row] = along
        remainder -= along * along
    head[HEAD_SIZE - 1] = np.sqrt(max(remainder, 0.0))
    return np.sqrt(squared_length)


@vectorised
def _heads(
    points: np.ndarray, members: np.ndarray, centre: np.ndarray, axes: np.ndarray
) -> np.ndarray:
    """Return the heads (members, HEAD_SIZE) of the points with these indices."""
    heads = np.empty((len(members), HEAD_SIZE), np.float32)
    offset = np.empty(len(centre))
    for slot in range(len(members)):
        _project(points[members[slot]], centre, axes, offset, heads[slot])
    return heads


@vectorised
def _box_gaps(head: np.ndarray, boxes: np.ndarray, start: int, gaps: np.ndarray) -> None:
    """Fill ``gaps`` with the squared distances from a head to the boxes from ``start`` on."""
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


@inlined
def _closest_box(gaps: np.ndarray) -> tuple[int, np.float32]:
    """Return the leaf with the smallest gap that is not NaN, and that gap."""
    closest = 0
    least = np.float32(np.inf)
    for leaf in range(len(gaps)):
        if gaps[leaf] < least:
            closest = leaf
            least = gaps[leaf]
    return closest, least


@inlined
def _sort_keys_up_to(
    limit_key: int, keys: np.ndarray, unsorted: np.ndarray, ordered: np.ndarray
) -> int:
    """Fill ``ordered`` with the keys up to the limit, in ascending order, and return their number.

    ``unsorted`` is scratch. A key's rank is found by counting, which has no branch to mispredict.
    """
    count = 0
    for slot in range(LEAF_SIZE):
        unsorted[count] = keys[slot]
        count += int(keys[slot] <= limit_key)
    for place in range(count):
        key = unsorted[place]
        rank = np.int32(0)
        for slot in range(LEAF_SIZE):
            rank = np.int32(rank + (keys[slot] < key))
        ordered[rank] = key
    return count


@inlined
def _insert_in_order(value: float, ascending: np.ndarray) -> None:
    """Insert a value into a sorted array, whose largest entry drops out."""
    position = len(ascending) - 1
    while position and ascending[position - 1] > value:
        ascending[position] = ascending[position - 1]
        position -= 1
    ascending[position] = value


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
    """Merge the points of one leaf into ``nearest``, the sorted squared distances so far.

    A point whose squared lower bound exceeds ``limit`` cannot be among the nearest. Return the new
    limit. ``length`` is the query's distance from the centre, and ``scratch`` (3, LEAF_SIZE) is
    space for sorting.
    """
    keys = scratch[0]
    ordered = scratch[1]
    candidates = 0
    limit_key = np.float32(limit).view(np.int32) | _SLOT_BITS
    for slot in range(LEAF_SIZE):
        bound = np.float32(0)
        for axis in range(HEAD_SIZE):
            step = heads[leaf, axis, slot] - head[axis]
            bound += step * step
        # Positive floats sort like their bits, so a key is the bound with the slot in its low bits.
        keys[slot] = np.float32(bound).view(np.int32) & ~_SLOT_BITS | slot
        candidates += int(keys[slot] <= limit_key)
    if not candidates:
        return limit
    # The likeliest points go first, so that few are measured.
    candidates = _sort_keys_up_to(limit_key, keys, scratch[2], ordered)
    last = len(nearest) - 1
    for place in range(candidates):
        if ordered[place] > limit_key:
            break
        row = rows[leaf, ordered[place] & _SLOT_BITS]
        if row < 0:
            continue
        squared = 0.0
        for axis in range(len(query)):
            squared += (query[axis] - points[np.uintp(row), axis]) ** 2
        if squared < nearest[last]:
            _insert_in_order(squared, nearest)
            limit = (np.sqrt(nearest[last]) * (1 + _ROUNDING) + _ROUNDING * length) ** 2
            limit_key = np.float32(limit).view(np.int32) | _SLOT_BITS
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
    """Fill ``means`` (q,) with each query's mean distance to its ``count`` nearest points.

    The arguments from ``centres`` to ``boxes`` are the fields of an `_Index`.
    """
    nearest = np.empty(count)
    offset = np.empty(queries.shape[1])
    head = np.empty(HEAD_SIZE, np.float32)
    scratch = np.empty((3, LEAF_SIZE), np.int32)
    all_gaps = np.empty(len(rows), np.float32)
    for row in range(len(queries)):
        query = queries[row]
        group = groups[row]
        length = _project(query, centres[group], axes[group], offset, head)
        if not length < _LONGEST_QUERY:  # written so that NaN takes this branch too
            means[row] = length
            continue
        start = starts[group]
        gaps = all_gaps[: starts[group + 1] - start]
        _box_gaps(head, boxes, start, gaps)
        nearest[:] = np.inf
        limit = np.inf
        # The closest boxes go first, and give a limit that rules out most of the others.
        for _ in range(min(_FIRST_LEAVES, len(gaps))):
            leaf, least = _closest_box(gaps)
            if least <= limit:
                limit = _visit(
                    query, head, length, points, rows, heads, start + leaf, scratch, nearest, limit
                )
            gaps[leaf] = np.nan  # marks the leaf as visited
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
