"""The few operations of torch_scatter and torch_sparse that GemNet-OC uses, in plain torch.

Those two packages need a compiler. Where they are installed, they are used instead. The names and
signatures here are theirs, since fairchem calls them.
"""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def broadcast(index: Tensor, values: Tensor, dim: int) -> Tensor:
    """Expand an index along ``dim`` to the shape of the values."""
    if index.dim() == 1:
        index = index.view([1] * (dim % values.dim()) + [-1])
    return index.view(*index.shape, *[1] * (values.dim() - index.dim())).expand_as(values)


def scatter(
    src: Tensor,
    index: Tensor,
    dim: int = -1,
    out: Tensor | None = None,
    dim_size: Any = None,
    reduce: str = "sum",
) -> Tensor:
    """Reduce the values that share an index; where there are none, the result is zero."""
    if out is None:
        shape = list(src.shape)
        if dim_size is None and index.numel():
            shape[dim] = int(index.max()) + 1
        else:
            shape[dim] = int(dim_size or 0)
        out = src.new_zeros(shape)
    if reduce not in ("sum", "add"):
        name = {"mean": "mean", "max": "amax", "min": "amin"}[reduce]
        return out.scatter_reduce(dim, broadcast(index, src, dim), src, name, include_self=False)
    if index.dim() == 1:
        return out.index_add_(dim, index, src)
    return out.scatter_add_(dim, broadcast(index, src, dim), src)


def segment_coo(
    src: Tensor, index: Tensor, out: Tensor | None = None, dim_size: Any = None, reduce: str = "sum"
) -> Tensor:
    """Reduce the values that share an index, along the last dimension of ``index``."""
    return scatter(src, index, index.dim() - 1, out, dim_size, reduce)


def segment_csr(src: Tensor, indptr: Tensor, reduce: str = "sum") -> Tensor:
    """Reduce the slices ``src[indptr[i] : indptr[i + 1]]``."""
    index = torch.repeat_interleave(indptr.diff())
    return scatter(src[int(indptr[0]) : int(indptr[-1])], index, 0, None, len(indptr) - 1, reduce)


class SparseTensor:
    """A sparse matrix with entries sorted by row and column. One position may hold several."""

    def __init__(
        self,
        row: Tensor,
        col: Tensor,
        value: Tensor,
        sparse_sizes: tuple[Any, Any],
        is_sorted: bool = False,
    ) -> None:
        self._sizes = int(sparse_sizes[0]), int(sparse_sizes[1])
        if not is_sorted:
            order = torch.argsort(row * self._sizes[1] + col, stable=True)
            row = row[order]
            col = col[order]
            value = value[order]
        self._row = row
        self._col = col
        self._value = value

    @property
    def storage(self) -> SimpleNamespace:
        """An object whose methods ``row``, ``col`` and ``value`` return the entries."""
        return SimpleNamespace(
            row=lambda: self._row, col=lambda: self._col, value=lambda: self._value
        )

    def coo(self) -> tuple[Tensor, Tensor, Tensor]:
        """Return the rows, the columns and the values of the entries."""
        return self._row, self._col, self._value

    def sparse_sizes(self) -> tuple[int, int]:
        """Return the numbers of rows and of columns."""
        return self._sizes

    def set_value_(self, value: Tensor, layout: str = "coo") -> SparseTensor:
        """Replace the values of the entries in place, and return the matrix."""
        self._value = value
        return self

    def __getitem__(self, rows: Tensor) -> SparseTensor:
        """Return these rows, in this order."""
        counts = torch.bincount(self._row, minlength=self._sizes[0])
        starts = (counts.cumsum(0) - counts)[rows]
        lengths = counts[rows]
        row = torch.repeat_interleave(lengths)
        new_starts = lengths.cumsum(0) - lengths
        entries = torch.arange(len(row), device=row.device) + (starts - new_starts)[row]
        sizes = len(rows), self._sizes[1]
        return SparseTensor(row, self._col[entries], self._value[entries], sizes, is_sorted=True)


def supply_missing() -> None:
    """Make ``import torch_scatter`` and ``import torch_sparse`` work."""
    # First, or torch_geometric would take these few operations for the whole packages.
    import_module("torch_geometric")
    contents: dict[str, list[Any]] = {
        "torch_scatter": [scatter, segment_coo, segment_csr],
        "torch_scatter.utils": [broadcast],
        "torch_sparse": [SparseTensor],
    }
    for name, members in contents.items():
        try:
            import_module(name)
        except ModuleNotFoundError:
            sys.modules[name] = module_from_spec(ModuleSpec(name, None, is_package=True))
            vars(sys.modules[name]).update({member.__name__: member for member in members})
