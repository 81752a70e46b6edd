"""What the model says of each candidate, and the numbers that tell candidates apart."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.composition import element_counts
from ase_uq.data.keys import without_labels
from ase_uq.data.labels import naming, with_results
from ase_uq.errors import InputError
from ase_uq.potentials.chunks import in_chunks, naming_frames, shown
from ase_uq.structures.neighbors import all_pairs
from ase_uq.uncertainty.estimate import as_numbers

Quantity = Callable[[Atoms], Any]
REACH, SPACING, CHANNELS = 6.0, 0.2, 10
"""Of the distribution of distances: its range and its resolution in Å, and how many it has for the
pairs of elements. More pairs than that are mixed."""


def energy(atoms: Atoms) -> float:
    return atoms.get_potential_energy()


def energy_per_atom(atoms: Atoms) -> float:
    """Return a candidate's energy in eV for one atom."""
    return atoms.get_potential_energy() / len(atoms)


def value_of(quantity: Quantity, atoms: Atoms, results: Mapping[str, Any]) -> float:
    """Return the quantity of a candidate that has these results."""
    try:
        value = as_numbers(quantity(with_results(atoms, results)), "quantity")
    except PropertyNotImplementedError as error:
        raise InputError(
            f"quantity gets the results of one single point, and must not move the atoms ({error})"
        ) from error
    if value.size != 1 or not np.isfinite(value).all():
        raise InputError(f"quantity must return one finite number, not {value!r:.60}")
    return value.item()


@dataclass(frozen=True)
class Candidates:
    """S structures."""

    frames: Sequence[Atoms]
    predicted: np.ndarray
    """(S,): the quantity by the model."""
    features: dict[str, np.ndarray]
    """Each is (S, width)."""

    @classmethod
    def of(
        cls, calc: UncertainCalculator, frames: Sequence[Atoms], quantity: Quantity
    ) -> Candidates:
        counts = element_counts([atoms.numbers for atoms in frames])
        elements = np.flatnonzero(counts.any(axis=0))
        codes = _codes(elements)
        predicted = []
        latents = []
        distances = []
        for start, chunk in in_chunks(shown(frames, "screening")):
            bare = list(map(without_labels, chunk))
            predictions = naming_frames(
                calc.potential.complete_all, bare, "candidate", count(start)
            )
            results = calc.model.results(bare, predictions).values
            for index, atoms, own in zip(count(start), chunk, results, strict=False):
                with naming(f"candidate {index}"):
                    predicted.append(value_of(quantity, atoms, own))
            if all(own.latents is not None for own in predictions):
                latents += [np.mean(own.latents, axis=0, dtype=np.float32) for own in predictions]  # type: ignore[arg-type]
            distances.append(_distances(bare, codes))
        counts = counts[:, elements].astype(np.float32)
        features = {
            "model": np.array(predicted)[:, None],
            "counts": counts,
            "shares": counts / counts.sum(axis=1, keepdims=True),
            "distances": np.concatenate(distances),
        }
        features |= {"latents": np.array(latents)} if len(latents) == len(frames) else {}
        return cls(frames, np.array(predicted), features)


def _codes(elements: np.ndarray) -> np.ndarray:
    """Return (119, 119, up to `CHANNELS`): how a pair of each two elements counts."""
    first, second = (elements[own] for own in np.triu_indices(len(elements)))
    rows = np.eye(len(first))
    if len(first) > CHANNELS:
        rows = np.random.default_rng(0).normal(size=(len(first), CHANNELS))
    codes = np.zeros((119, 119, rows.shape[1]))
    codes[first, second] = codes[second, first] = rows
    return codes


def _distances(frames: Sequence[Atoms], codes: np.ndarray) -> np.ndarray:
    """Return (S, width): a smooth histogram of the distances, for each atom of a structure."""
    sizes = np.array(list(map(len, frames)))
    pairs = all_pairs(frames, REACH)
    numbers = np.concatenate([atoms.numbers for atoms in frames])
    lengths = pairs.distances()
    owners = np.repeat(np.arange(len(sizes)), sizes)[pairs.ends[:, 0]]
    bins = round(REACH / SPACING)
    lower, above = np.divmod(lengths / SPACING, 1)
    places = owners * (bins + 1) + lower.astype(int)
    weights = codes[*numbers[pairs.ends].T].T * (1 - (lengths / REACH) ** 2) ** 2 / sizes[owners]
    columns = [
        sum(
            np.bincount(places + up, own * share, len(sizes) * (bins + 1))
            for up, share in enumerate((1 - above, above))
        )
        for own in weights
    ]
    return np.hstack([own.reshape(len(sizes), -1) for own in columns], dtype=np.float32)  # type: ignore[union-attr]
