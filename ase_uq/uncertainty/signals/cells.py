"""Sizes that the training set did not have, although each atom in them may look familiar."""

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

LARGER = 1.3
"""How many times more atoms make a larger cell."""
NARROW_CELL, WIDE_CELL = 8.0, 10.5
"""Å. A cell of the second width shows what any larger one is like."""
RECURRING = 10
"""Structures of each size, on average, from which the sizes are no accident."""


@signal
def larger_cell(signals: Signals) -> np.ndarray:
    """(S,) from 0 to 1: the cell is larger than those of the training set, which were narrow.

    There an atom's far neighbours were images of each other, and never moved apart.
    """
    cells = signals.training.references["cells"]
    stop = 0
    larger = np.zeros(len(signals.frames))
    for index, atoms in enumerate(signals.frames):
        stop += len(atoms)
        if (
            cells.narrowness
            and signals.sizes[index] > LARGER * cells.largest
            and any(atoms.pbc.tolist())
        ):
            # A cell that is only repeated has no more different atoms than before.
            own = _different(signals.bonding[stop - len(atoms) : stop])[: cells.largest + 2]
            different = len(_different(np.concatenate(signals.shared(own))))
            larger[index] = cells.narrowness * (different > cells.largest + 1)
    return larger


@signal
def other_molecule(signals: Signals) -> np.ndarray:
    """(S,): 1 for a molecule or cluster of a new size, if the training set had only a few sizes."""
    cells = signals.training.references["cells"]
    both = zip(signals.sizes.tolist(), signals.frames, strict=True)
    new = [size not in cells.counts and not atoms.pbc.any() for size, atoms in both]
    return np.array(new) * cells.few_sizes


@dataclass(frozen=True)
class Cells(Reference):
    name = "cells"

    sizes: np.ndarray
    """The atom counts that occur, in order."""
    few_sizes: np.ndarray
    """(): 1 if they recur, and else 0."""
    narrowness: np.ndarray
    """(): from 0 if the widest cell is wide, to 1."""
    volumes: np.ndarray
    """(2,): the least and most Å³ an atom; NaN if no stress is defined."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        sizes = np.unique([len(atoms) for atoms in frames])
        few_sizes = float(RECURRING * len(sizes) <= len(frames))
        narrowness = np.interp(max(map(_width, frames)), (NARROW_CELL, WIDE_CELL), (1, 0))
        volumes = [a.cell.volume / len(a) for a in frames if has_stress(a)] or [np.nan]
        extremes = np.array([min(volumes), max(volumes)])
        return cls(sizes, np.array(few_sizes), np.array(narrowness), extremes)

    @cached_property
    def counts(self) -> frozenset[int]:
        return frozenset(self.sizes.tolist())

    @cached_property
    def largest(self) -> int:
        return max(self.counts)

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        return cls(
            checked(arrays, "sizes", (None,), "i"),
            checked(arrays, "few_sizes", ()),
            checked(arrays, "narrowness", ()),
            checked(arrays, "volumes", (2,), finite=False),
        )


def _different(values: np.ndarray) -> np.ndarray:
    ordered = np.sort(values)
    return ordered[np.diff(ordered, prepend=-np.inf) > 1e-7]


def _width(atoms: Atoms) -> float:
    """Return the least distance in Å between opposite faces of a cell; zero for a molecule."""
    if not atoms.pbc.any():
        return 0.0
    return float(1 / np.linalg.norm(inverse_lattice(atoms), axis=0).max())
