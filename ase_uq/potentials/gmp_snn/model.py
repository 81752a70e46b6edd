"""All the numbers of one GMP+SNN model, and the energy that they define."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.network import (
    Network,
    NetworkOutput,
    Weights,
    initial_weights,
    saturated,
)
from ase_uq.potentials.repulsion import Contacts, core_radii, shortest_distances
from ase_uq.potentials.training.batches import Batch, joined_batches
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, forces_and_virials

SAMPLE_ATOMS = 30_000
"""The inputs' scaling is fitted on about this many atoms."""


@dataclass(frozen=True)
class GMPModel:
    """Tables with 119 rows are indexed by atomic number."""

    inputs: InputMap
    weights: Weights
    elements: np.ndarray
    """The atomic numbers that were trained on."""
    baseline: np.ndarray
    """(119,) reference energies in eV."""
    ranges: np.ndarray
    """(119, 2): the lowest and highest network energy of an atom in training, in eV."""
    shortest: np.ndarray
    """(119, 119): the shortest distances in training, in Å."""

    @classmethod
    def untrained(
        cls,
        descriptor: GMPDescriptor,
        hidden: Sequence[int],
        structures: Sequence[Batch],
        given: Mapping[int, float],
        with_forces: bool,
        rng: np.random.Generator,
    ) -> GMPModel:
        """Fit the scalings and the reference energies that are not ``given``; draw the weights."""
        numbers = [structure.numbers for structure in structures]
        energies = np.concatenate([structure.energies for structure in structures])
        baseline = energies_by_element(numbers, energies, given)
        sizes = np.array([len(own) for own in numbers])
        left = energies - [baseline[own].sum() for own in numbers]
        offset = left.sum() / sizes.sum()  # what given references leave: the mean binding energy
        unit = np.mean(abs(left - offset * sizes) / np.sqrt(sizes))
        if with_forces:
            unit = max(unit, 1.3 * np.nanmean(abs(np.concatenate([s.forces for s in structures]))))
        chosen = representative(numbers, math.ceil(SAMPLE_ATOMS / sizes.mean()), rng)
        sample = Batch.join([structures[index] for index in chosen])
        inputs = InputMap.fitted(descriptor, sample.numbers, sample.pairs)
        weights = initial_weights(inputs, hidden, max(float(unit), 0.02), rng)
        weights.layers[-1][-1] = offset / weights.unit
        unknown = np.zeros((ELEMENTS, 2)), np.full((ELEMENTS, ELEMENTS), np.inf)
        return cls(inputs, weights, np.unique(np.concatenate(numbers)), baseline, *unknown)

    def extended(self, structures: Sequence[Batch], given: Mapping[int, float]) -> GMPModel:
        """Prepare to train on: keep the inputs and weights, and refit the reference energies."""
        numbers = [structure.numbers for structure in structures]
        left = [
            chunk.energies - chunk.totals(self._bounded(chunk) + self.baseline[chunk.numbers])
            for chunk in joined_batches(structures)
        ]
        change = energies_by_element(numbers, np.concatenate(left), dict.fromkeys(given, 0.0))
        elements = np.union1d(self.elements, np.concatenate(numbers))
        return replace(self, baseline=self.baseline + change, elements=elements)

    def trained(self, weights: Weights, structures: Sequence[Batch]) -> GMPModel:
        """Take the new weights, and set the safety limits just outside these structures."""
        model, chunks = replace(self, weights=weights), joined_batches(structures)
        low, high, shortest = np.full(ELEMENTS, np.inf), np.full(ELEMENTS, -np.inf), self.shortest
        for chunk in chunks:
            energies = model.forward(chunk.numbers, chunk.pairs).energies
            np.minimum.at(low, chunk.numbers, energies)
            np.maximum.at(high, chunk.numbers, energies)
            shortest = np.minimum(shortest, shortest_distances(chunk.numbers, chunk.pairs))
        ranges = np.where(np.isfinite(low)[:, None], np.c_[low, high], [low.min(), high.max()])
        return replace(model, ranges=ranges, shortest=shortest)

    def forward(self, numbers: np.ndarray, pairs: Pairs) -> NetworkOutput:
        """Return the network's own energies and latents."""
        return self.network(numbers, self.inputs.expand(numbers, pairs).features, gradient=False)

    def evaluate(
        self, numbers: np.ndarray, pairs: Pairs, device: str = "cpu"
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the atoms' energies (N,), latents (N, D), forces (N, 3) and virials (N, 3, 3)."""
        contacts = Contacts(numbers, pairs, self._radii)
        energies = np.empty(len(numbers))
        latents = np.empty((len(numbers), len(self.weights.layers[-1]) - 1))

        def respond(rows: slice, features: np.ndarray) -> np.ndarray:
            own, latents[rows], gradient = self.network(numbers[rows], features, True, device)
            energies[rows], slopes = saturated(own, self.ranges[numbers[rows]])
            if contacts:
                slopes = slopes * contacts.kept[rows]
            return gradient * slopes[:, None] if isinstance(slopes, np.ndarray) else gradient

        gradients = self.inputs.basis.expand(numbers, pairs).swept(respond, whole=device != "cpu")
        if contacts:
            # What fades is the energy above the middle of the range, so the core starts level.
            middle = self.ranges[numbers].mean(axis=1)
            energies = middle + contacts.apply(energies - middle, gradients)
        derivatives = forces_and_virials(*pairs, gradients, len(numbers))
        return energies + self.baseline[numbers], latents, *derivatives

    def arrays(self) -> dict[str, np.ndarray]:
        inputs, weights = self.inputs, self.weights
        return {
            "mixing": inputs.mixing,
            "centres": inputs.centres,
            "projection": inputs.projection,
            **{f"layer{index}": layer for index, layer in enumerate(weights.layers)},
            "embedding": weights.embedding,
            "linear": weights.linear,
            "unit": np.array(weights.unit),
            "elements": self.elements,
            "baseline": self.baseline,
            "ranges": self.ranges,
            "shortest": self.shortest,
        }

    @classmethod
    def from_arrays(
        cls, descriptor: GMPDescriptor, hidden: Sequence[int], arrays: Mapping[str, np.ndarray]
    ) -> GMPModel:
        size, widths = descriptor.size, len(descriptor.sigmas)
        inputs = InputMap(
            descriptor,
            checked(arrays, "mixing", (max(descriptor.orders) + 1, widths, widths)),
            checked(arrays, "centres", (ELEMENTS, size)),
            checked(arrays, "projection", (size, size)),
        )
        shapes = enumerate(pairwise([size, *hidden, 1]))
        weights = Weights(
            tuple(
                checked(arrays, f"layer{i}", (rows + 1, columns)) for i, (rows, columns) in shapes
            ),
            checked(arrays, "embedding", (ELEMENTS, hidden[0])),
            checked(arrays, "linear", (size,)),
            float(checked(arrays, "unit", ())),
        )
        return cls(
            inputs,
            weights,
            checked(arrays, "elements", (None,), "i"),
            checked(arrays, "baseline", (ELEMENTS,)),
            checked(arrays, "ranges", (ELEMENTS, 2)),
            checked(arrays, "shortest", (ELEMENTS, ELEMENTS), finite=False),
        )

    def _bounded(self, batch: Batch) -> np.ndarray:
        energies = self.forward(batch.numbers, batch.pairs).energies
        return saturated(energies, self.ranges[batch.numbers])[0]

    @cached_property
    def network(self) -> Network:
        return Network(self.inputs, self.weights)

    @cached_property
    def _radii(self) -> np.ndarray:
        return np.minimum(core_radii(self.shortest), self.inputs.descriptor.cutoff)
