"""Labelled structures prepared for training, and batches of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar

import numpy as np
from ase.stress import voigt_6_to_full_3x3_stress

from ase_uq.data.example import Example, loss_weights
from ase_uq.structures.neighbors import Pairs, find_pairs, joined_pairs

MAX_VALIDATION = 500
NO_PAIRS = Pairs(np.empty((0, 2), np.int32), np.empty((0, 3)))
T = TypeVar("T")


@dataclass(frozen=True)
class TrainingBatch:
    """S structures with N atoms in all. Missing forces and virials are NaN."""

    numbers: np.ndarray
    pairs: Pairs
    sizes: np.ndarray
    """(S,) atom counts."""
    energies: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å."""
    virials: np.ndarray
    """(S, 3, 3): stress times volume, in eV."""
    volumes: np.ndarray
    """(S,) in Å³, where there is a stress."""
    weights: np.ndarray
    """(S, 3): of the energy, the forces and the stress in the loss."""
    features: np.ndarray | None = None
    """(N, F), centred and in float32, in the place of the pairs where no derivative is needed."""

    @classmethod
    def of(cls, example: Example, cutoff: float) -> TrainingBatch:
        atoms = example.atoms
        virial = np.full((3, 3), np.nan)
        if example.stress is not None:
            virial = voigt_6_to_full_3x3_stress(example.stress) * atoms.cell.volume
        return cls(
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
        def of_all(name: str) -> np.ndarray:
            return np.concatenate([getattr(batch, name) for batch in batches])

        labels = map(of_all, ("sizes", "energies", "forces", "virials", "volumes", "weights"))
        if batches[0].features is not None:
            return cls(of_all("numbers"), NO_PAIRS, *labels, features=of_all("features"))  # type: ignore[misc]
        pairs = joined_pairs([b.pairs for b in batches], [len(b.numbers) for b in batches])
        return cls(of_all("numbers"), pairs, *labels)

    @property
    def owners(self) -> np.ndarray:
        """The structure (N,) that each atom belongs to."""
        return np.repeat(np.arange(len(self.sizes)), self.sizes)

    def totals(self, per_atom: np.ndarray) -> np.ndarray:
        """Add up values (N, ...) over each structure's atoms."""
        return np.add.reduceat(per_atom, np.cumsum(self.sizes) - self.sizes)


def joined_batches(structures: Sequence[TrainingBatch], atoms: int = 2000) -> Iterator[TrainingBatch]:
    """Yield all structures in order, joined into batches of about this many atoms."""
    start = gathered = 0
    for stop, structure in enumerate(structures, 1):
        gathered += len(structure.numbers)
        if gathered >= atoms or stop == len(structures):
            yield TrainingBatch.join(structures[start:stop])
            start = stop
            gathered = 0


def hold_out(
    structures: Sequence[TrainingBatch], kept: Sequence[int], fraction: float, rng: np.random.Generator
) -> tuple[list[TrainingBatch], list[TrainingBatch]]:
    """Split into training and validation; ``kept`` indices and every element are trained on."""
    firsts = {
        z: i for i, structure in enumerate(structures) for z in set(structure.numbers.tolist())
    }
    free = np.setdiff1d(np.arange(len(structures)), [*kept, *firsts.values()])
    size = min(int(fraction * len(structures)), MAX_VALIDATION)
    held = set(rng.permutation(free)[:size].tolist())
    training = [structure for index, structure in enumerate(structures) if index not in held]
    return training, [structures[index] for index in sorted(held)]


def endless_draws(
    items: Sequence[T], emphasised: Sequence[T], size: int, rng: np.random.Generator
) -> Iterator[list[T]]:
    """Yield random lists of ``size`` items, every fourth from ``emphasised`` if it has any."""

    def shuffled(source: Sequence[T]) -> Iterator[T]:
        while True:
            yield from (source[index] for index in rng.permutation(len(source)))

    usual = shuffled(items)
    sources = [shuffled(emphasised) if emphasised else usual, usual, usual, usual]
    for start in count(0, size):
        yield [next(sources[slot % 4]) for slot in range(start, start + size)]
