"""Labelled structures with their neighbour lists, and the ways of batching them for training.

One structure and a batch of many have the same type, `TrainingBatch`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import numpy as np
from ase import Atoms
from ase.stress import voigt_6_to_full_3x3_stress

from ase_uq.data.example import Example, loss_weights
from ase_uq.potentials.coulomb import Coulomb
from ase_uq.structures.electronic_state import charge_and_unpaired
from ase_uq.structures.neighbors import Pairs, find_pairs, joined_pairs


@dataclass(frozen=True)
class BatchSettings:
    """How training data are split and drawn. The values were set by hand."""

    max_validation_structures: int = 500
    """The limit on the validation set, which is evaluated at every checkpoint."""
    evaluation_atoms: int = 2000
    """Atoms in a batch that is only evaluated. This bounds the memory."""
    emphasis_period: int = 4
    """One in this many drawn structures is an emphasised one, such as a newly labelled frame."""


BATCHING = BatchSettings()
NO_PAIRS = Pairs(np.empty((0, 2), np.int32), np.empty((0, 3)))
"""An empty neighbour list."""
STATE_SIZE = 3
"""A state is the positive charge, the negative charge and the number of unpaired electrons."""
T = TypeVar("T")


def states_of(frames: Sequence[Atoms]) -> np.ndarray:
    """Return the state (S, 3) of each structure. At most one of its two charges is not zero."""
    pairs = map(charge_and_unpaired, frames)
    return np.array(
        [(max(charge, 0), max(-charge, 0), unpaired) for charge, unpaired in pairs], float
    )


def shares_of(states: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """Divide the states (S, 3) evenly among the atoms of their structures, as (N, 3)."""
    return np.repeat(states / sizes[:, None], sizes, axis=0)


@dataclass(frozen=True)
class TrainingBatch:
    """S labelled structures with N atoms in all. Missing forces and virials are NaN."""

    frames: tuple[Atoms, ...]
    """The structures themselves."""
    states: np.ndarray
    """(S, 3): their charges and spins; see `states_of`."""
    numbers: np.ndarray
    """(N,) atomic numbers."""
    pairs: Pairs
    """The neighbour list, in which the atoms are numbered through all structures."""
    sizes: np.ndarray
    """(S,) atom counts."""
    energies: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å."""
    virials: np.ndarray
    """(S, 3, 3): stress times volume, in eV."""
    volumes: np.ndarray
    """(S,) in Å³, or NaN for a structure without a stress label."""
    weights: np.ndarray
    """(S, 3): the weights of each structure's energy, forces and stress in the loss."""
    features: np.ndarray | None = None
    """(N, F): the centred descriptor of each atom, in float32. It replaces the pairs in a fit to
    energies alone."""
    coulomb: Coulomb | None = None
    """The energy of the model's fixed charges, if it has any."""

    @classmethod
    def of(cls, example: Example, cutoff: float) -> TrainingBatch:
        """Return a batch of one structure, with its pairs within ``cutoff`` Å."""
        atoms = example.atoms
        virial = np.full((3, 3), np.nan)
        if example.stress is not None:
            virial = voigt_6_to_full_3x3_stress(example.stress) * atoms.cell.volume
        return cls(
            (atoms,),
            states_of([atoms]),
            atoms.numbers.copy(),
            find_pairs(atoms, cutoff),
            np.array([len(atoms)]),
            np.array([example.energy]),
            np.full((len(atoms), 3), np.nan) if example.forces is None else example.forces,
            virial[None],
            np.array([np.nan if example.stress is None else atoms.cell.volume]),
            loss_weights(atoms)[None],
        )

    @classmethod
    def join(cls, batches: Sequence[TrainingBatch]) -> TrainingBatch:
        """Concatenate several batches into one."""

        def joined(name: str) -> np.ndarray:
            return np.concatenate([getattr(batch, name) for batch in batches])

        if batches[0].features is None:
            atom_counts = [len(batch.numbers) for batch in batches]
            pairs = joined_pairs([batch.pairs for batch in batches], atom_counts)
            features = None
        else:
            pairs = NO_PAIRS
            features = joined("features")
        parts = [batch.coulomb for batch in batches if batch.coulomb]
        return cls(
            frames=tuple(atoms for batch in batches for atoms in batch.frames),
            states=joined("states"),
            numbers=joined("numbers"),
            pairs=pairs,
            sizes=joined("sizes"),
            energies=joined("energies"),
            forces=joined("forces"),
            virials=joined("virials"),
            volumes=joined("volumes"),
            weights=joined("weights"),
            features=features,
            coulomb=Coulomb(*map(np.concatenate, zip(*parts, strict=True))) if parts else None,
        )

    @property
    def total_charges(self) -> np.ndarray:
        """The charge (S,) of each structure."""
        return self.states[:, 0] - self.states[:, 1]

    @property
    def shares(self) -> np.ndarray:
        """Each atom's share (N, 3) of the state of its structure."""
        return shares_of(self.states, self.sizes)

    @property
    def owners(self) -> np.ndarray:
        """The structure (N,) that each atom belongs to."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def totals(self, per_atom: np.ndarray) -> np.ndarray:
        """Add up values (N, ...) over each structure's atoms."""
        return np.add.reduceat(per_atom, np.cumsum(self.sizes) - self.sizes)


def joined_batches(structures: Sequence[TrainingBatch]) -> Iterator[TrainingBatch]:
    """Yield all structures in order, joined into batches of a size that suits evaluation."""
    start = 0
    gathered = 0
    for stop, structure in enumerate(structures, 1):
        gathered += len(structure.numbers)
        if gathered >= BATCHING.evaluation_atoms or stop == len(structures):
            yield TrainingBatch.join(structures[start:stop])
            start = stop
            gathered = 0


def hold_out(
    structures: Sequence[TrainingBatch],
    kept: Sequence[int],
    fraction: float,
    rng: np.random.Generator,
) -> tuple[list[TrainingBatch], list[TrainingBatch]]:
    """Split the structures into a training set and a validation set of this ``fraction``.

    The ``kept`` indices stay in the training set, and so does one structure with each element.
    """
    structure_of_element = {
        number: index
        for index, structure in enumerate(structures)
        for number in set(structure.numbers.tolist())
    }
    free = np.setdiff1d(np.arange(len(structures)), [*kept, *structure_of_element.values()])
    size = min(int(fraction * len(structures)), BATCHING.max_validation_structures)
    held = set(rng.permutation(free)[:size].tolist())
    training = [structure for index, structure in enumerate(structures) if index not in held]
    return training, [structures[index] for index in sorted(held)]


def endless_draws(
    items: Sequence[T], emphasised: Sequence[T], size: int, rng: np.random.Generator
) -> Iterator[list[T]]:
    """Yield random lists of ``size`` items for ever, in shuffled passes over the items.

    If ``emphasised`` is not empty, one draw in each ``emphasis_period`` comes from there.
    """

    def shuffled(source: Sequence[T]) -> Iterator[T]:
        while True:
            yield from (source[index] for index in rng.permutation(len(source)))

    usual = shuffled(items)
    period = BATCHING.emphasis_period
    sources = [usual] * period
    if emphasised:
        sources[0] = shuffled(emphasised)
    for start in count(0, size):
        yield [next(sources[slot % period]) for slot in range(start, start + size)]
