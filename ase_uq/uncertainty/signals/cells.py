"""Signals for a cell or a molecule of a size that the training set did not have.

Each atom in such a structure may look familiar, so no latent distance notices it. A signal is a
quantity that hints at the error and needs no label. In shapes, S counts the structures.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Potential
from ase_uq.storage.arrays import checked
from ase_uq.structures.geometry import has_stress, inverse_lattice
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.training_set import Reference


@dataclass(frozen=True)
class CellLimits:
    """When a structure counts as being of a new size. All were set by hand."""

    larger_ratio: float = 1.3
    """A larger cell has more than this many times the atoms of the largest training structure."""
    narrow_width: float = 8.0
    """Å. Training cells up to this width count as fully narrow."""
    wide_width: float = 10.5
    """Å. A training cell of this width shows what any larger one is like."""
    structures_per_size: int = 10
    """With this many training structures of each size on average, the sizes are no accident."""
    same_bonding: float = 1e-7
    """Atoms whose `bonding` differs by no more than this rounding are taken as equivalent."""


CELL_LIMITS = CellLimits()


@signal
def larger_cell(signals: Signals) -> np.ndarray:
    """How far (S,), from 0 to 1, a cell is larger than narrow training cells.

    In a narrow cell, an atom's far neighbours were periodic images of each other, and never moved
    apart. The model has then not seen what they do in a larger one.
    """
    cells = signals.training.references["cells"]
    stop = 0
    larger = np.zeros(len(signals.frames))
    for index, atoms in enumerate(signals.frames):
        stop += len(atoms)
        if (
            cells.narrowness
            and signals.sizes[index] > CELL_LIMITS.larger_ratio * cells.largest
            and any(atoms.pbc.tolist())
        ):
            # A cell that is only repeated has no more distinct atoms than before. Atoms are told
            # apart by their ``bonding``, a smooth count of their neighbours.
            bonding = signals.bonding[stop - len(atoms) : stop]
            in_this_process = _distinct(bonding)[: cells.largest + 2]
            # In LAMMPS, ``shared`` gathers the values of all MPI ranks.
            distinct = len(_distinct(np.concatenate(signals.shared(in_this_process))))
            if distinct > cells.largest + 1:
                larger[index] = cells.narrowness
    return larger


@signal
def other_molecule(signals: Signals) -> np.ndarray:
    """1 for a molecule or cluster of a new size if the training set had few sizes, else 0; (S,)."""
    cells = signals.training.references["cells"]
    sizes_and_frames = zip(signals.sizes.tolist(), signals.frames, strict=True)
    is_new = [size not in cells.counts and not atoms.pbc.any() for size, atoms in sizes_and_frames]
    return np.array(is_new) * cells.few_sizes


@dataclass(frozen=True)
class Cells(Reference):
    """The sizes of the training structures."""

    name = "cells"

    sizes: np.ndarray
    """The distinct atom counts, in ascending order."""
    few_sizes: np.ndarray
    """A scalar that is 1 if the same few sizes recur, and 0 otherwise."""
    narrowness: np.ndarray
    """A scalar from 0, if the widest cell is wide, to 1, if it is narrow."""
    volumes: np.ndarray
    """The least and the most volume per atom (2,) in Å³; NaN if no stress is defined."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Measure the sizes of the training structures."""
        sizes = np.unique([len(atoms) for atoms in frames])
        few_sizes = float(CELL_LIMITS.structures_per_size * len(sizes) <= len(frames))
        widths = (CELL_LIMITS.narrow_width, CELL_LIMITS.wide_width)
        narrowness = np.interp(max(map(_width, frames)), widths, (1, 0))
        volumes = [atoms.cell.volume / len(atoms) for atoms in frames if has_stress(atoms)]
        if not volumes:
            volumes = [np.nan]
        extremes = np.array([min(volumes), max(volumes)])
        return cls(sizes, np.array(few_sizes), np.array(narrowness), extremes)

    @cached_property
    def counts(self) -> frozenset[int]:
        """The atom counts that occur, as a set."""
        return frozenset(self.sizes.tolist())

    @cached_property
    def largest(self) -> int:
        """The atom count of the largest training structure."""
        return max(self.counts)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""
        return cls(
            checked(arrays, "sizes", (None,), "i"),
            checked(arrays, "few_sizes", ()),
            checked(arrays, "narrowness", ()),
            checked(arrays, "volumes", (2,), finite=False),
        )


def _distinct(values: np.ndarray) -> np.ndarray:
    """Return the values in order, without those that repeat another to within rounding."""
    ordered = np.sort(values)
    is_new = np.ones(len(ordered), dtype=bool)
    is_new[1:] = ordered[1:] - ordered[:-1] > CELL_LIMITS.same_bonding
    return ordered[is_new]


def _width(atoms: Atoms) -> float:
    """Return the least distance in Å between opposite faces of a cell; zero for a molecule."""
    if not atoms.pbc.any():
        return 0.0
    return float(1 / np.linalg.norm(inverse_lattice(atoms), axis=0).max())
