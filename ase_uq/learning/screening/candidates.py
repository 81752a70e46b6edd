"""The candidates of a screening: the model's value for each, and features that tell them apart.

The screened quantity is a function of a structure with the results of one single point, such as its
energy. The features are the input of `regression`, which learns how the reference's value differs
from the model's.
"""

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
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import all_pairs
from ase_uq.uncertainty.estimate import as_numbers

Quantity = Callable[[Atoms], Any]
"""Returns the number to screen by, for a structure with results attached."""


@dataclass(frozen=True)
class DistanceHistogramSettings:
    """The histogram of interatomic distances that describes a candidate. Set by hand."""

    cutoff: float = 6.0
    """Å. The longest distance that counts."""
    bin_width: float = 0.2
    """Å. The resolution of the histogram."""
    max_channels: int = 10
    """Each pair of elements has a histogram to itself, up to this many pairs. More are mixed at
    random into this many, which bounds the number of features."""


HISTOGRAM = DistanceHistogramSettings()


def energy(atoms: Atoms) -> float:
    """Return a candidate's energy in eV. This is the default quantity."""
    return atoms.get_potential_energy()


def energy_per_atom(atoms: Atoms) -> float:
    """Return a candidate's energy in eV per atom."""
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
    """The S structures of a screening, as the model sees them."""

    frames: Sequence[Atoms]
    predicted: np.ndarray
    """(S,): the quantity by the model."""
    features: dict[str, np.ndarray]
    """Arrays (S, width): the predicted quantity, the counts and shares of the elements, the
    histogram of distances and, if the model has them, the mean latent vector of the atoms."""

    @classmethod
    def of(
        cls, calc: UncertainCalculator, frames: Sequence[Atoms], quantity: Quantity
    ) -> Candidates:
        """Run the model on all structures, and compute their features."""
        counts = element_counts([atoms.numbers for atoms in frames])
        elements = np.flatnonzero(counts.any(axis=0))
        channel_weights = _channel_weights(elements)
        predicted = []
        latents = []
        histograms = []
        for start, chunk in in_chunks(shown(frames, "screening")):
            bare = list(map(without_labels, chunk))
            predictions = naming_frames(
                calc.potential.complete_all, bare, "candidate", count(start)
            )
            all_results = calc.model.results(bare, predictions).values
            for index, atoms, results in zip(count(start), chunk, all_results, strict=False):
                with naming(f"candidate {index}"):
                    predicted.append(value_of(quantity, atoms, results))
            for prediction in predictions:
                if prediction.latents is not None:
                    latents.append(np.mean(prediction.latents, axis=0, dtype=np.float32))
            histograms.append(_distance_histograms(bare, channel_weights))
        counts = counts[:, elements].astype(np.float32)
        features = {
            "model": np.array(predicted)[:, None],
            "counts": counts,
            "shares": counts / counts.sum(axis=1, keepdims=True),
            "distances": np.concatenate(histograms),
        }
        if len(latents) == len(frames):
            features["latents"] = np.array(latents)
        return cls(frames, np.array(predicted), features)


def _channel_weights(elements: np.ndarray) -> np.ndarray:
    """Return what a pair of atoms adds to each channel, indexed by its two atomic numbers."""
    first, second = (elements[indices] for indices in np.triu_indices(len(elements)))
    if len(first) > HISTOGRAM.max_channels:
        rows = np.random.default_rng(0).normal(size=(len(first), HISTOGRAM.max_channels))
    else:
        rows = np.eye(len(first))
    # ELEMENTS is the length of a table that is indexed by atomic number.
    weights = np.zeros((ELEMENTS, ELEMENTS, rows.shape[1]))
    weights[first, second] = rows
    weights[second, first] = rows
    return weights


def _distance_histograms(frames: Sequence[Atoms], channel_weights: np.ndarray) -> np.ndarray:
    """Return each structure's histograms of distances, per atom, as rows (S, channels · bins).

    They change smoothly with the positions: a distance is shared between its two nearest bins, and
    its weight fades to zero at the cutoff.
    """
    sizes = np.array(list(map(len, frames)))
    numbers = np.concatenate([atoms.numbers for atoms in frames])
    pairs = all_pairs(frames, HISTOGRAM.cutoff)
    distances = pairs.distances()
    frame_of_pair = np.repeat(np.arange(len(sizes)), sizes)[pairs.ends[:, 0]]

    bins_per_frame = round(HISTOGRAM.cutoff / HISTOGRAM.bin_width) + 1
    total_bins = len(sizes) * bins_per_frame
    bin_in_frame, upper_share = np.divmod(distances / HISTOGRAM.bin_width, 1)
    lower_bin = frame_of_pair * bins_per_frame + bin_in_frame.astype(int)
    fade = (1 - (distances / HISTOGRAM.cutoff) ** 2) ** 2
    first, second = numbers[pairs.ends].T
    by_channel = channel_weights[first, second].T * fade / sizes[frame_of_pair]

    histograms = []
    for weights in by_channel:
        lower = np.bincount(lower_bin, weights * (1 - upper_share), total_bins)
        upper = np.bincount(lower_bin + 1, weights * upper_share, total_bins)
        histograms.append((lower + upper).reshape(len(sizes), -1))
    return np.hstack(histograms, dtype=np.float32)
