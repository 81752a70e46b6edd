"""All the numbers of one GMP+SNN model, and the energy that they define."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise

import numpy as np

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.gmp.expansion import Basis, Invariants
from ase_uq.gmp.learned import LearnedBasis
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs, InputShape
from ase_uq.potentials.gmp_snn.network import (
    Inputs,
    CompiledNetwork,
    NetworkOutput,
    Weights,
    initial_weights,
    saturated,
)
from ase_uq.potentials.lone_atoms import MIN_ONSET_DENSITY, LoneAtoms, neighbor_densities
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.repulsion import Contacts, core_radii, shortest_distances
from ase_uq.potentials.training.batches import NO_PAIRS, TrainingBatch, joined_batches
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, closer_than, forces_and_virials

SAMPLE_ATOMS = 10_000
"""The inputs' scaling is fitted on about this many atoms."""


@dataclass(frozen=True)
class GMPModel:
    """Tables with 119 rows are indexed by atomic number."""

    inputs: Inputs
    weights: Weights
    elements: np.ndarray
    """The atomic numbers that were trained on."""
    baseline: np.ndarray
    """(119,) reference energies in eV."""
    ranges: np.ndarray
    """(119, 2): the lowest and highest network energy of an atom in training, in eV."""
    shortest: np.ndarray
    """(119, 119): the shortest distances in training, in Å."""
    lone: LoneAtoms | None = None
    """If reference energies were given."""
    pulay: PulayStress = field(default_factory=PulayStress)
    """It belongs to a whole cell, so the atoms' virials leave it out."""
    dtype: type = np.float64
    """The precision of the network and of learned inputs. It is not saved."""

    @classmethod
    def untrained(
        cls,
        descriptor: GMPDescriptor,
        shape: InputShape | None,
        hidden: Sequence[int],
        structures: Sequence[TrainingBatch],
        given: Mapping[int, float],
        with_forces: bool,
        rng: np.random.Generator,
    ) -> GMPModel:
        """Fit the scalings and the reference energies that are not ``given``; draw the weights.

        Without a ``shape``, the inputs are fixed GMP features.
        """
        numbers = [structure.numbers for structure in structures]
        energies = np.concatenate([structure.energies for structure in structures])
        true = np.flatnonzero([structure.weights[0, 0] for structure in structures])
        baseline = energies_by_element([numbers[i] for i in true], energies[true], given)
        sizes = np.array([len(own) for own in numbers])
        left = energies - [baseline[own].sum() for own in numbers]
        offset = left[true].sum() / sizes[true].sum()  # what given references leave: the binding
        unit = np.mean((abs(left - offset * sizes) / np.sqrt(sizes))[true])
        if with_forces:
            unit = max(unit, 1.3 * np.nanmean(abs(np.concatenate([s.forces for s in structures]))))
        chosen = representative(numbers, math.ceil(SAMPLE_ATOMS / sizes.mean()), rng)
        sample = TrainingBatch.join([structures[index] for index in chosen])
        inputs: Inputs = (
            LearnedInputs.fitted(descriptor, shape, sample.numbers, sample.pairs, rng)
            if shape
            else InputMap.fitted(descriptor, sample.numbers, sample.pairs)
        )
        weights = initial_weights(inputs, hidden, max(float(unit), 0.02), rng)
        weights.layers[-1][-1] = offset / weights.unit
        unknown = np.zeros((ELEMENTS, 2)), np.full((ELEMENTS, ELEMENTS), np.inf)
        return cls(inputs, weights, np.unique(np.concatenate(numbers)), baseline, *unknown)

    def extended(self, structures: Sequence[TrainingBatch], given: Mapping[int, float]) -> GMPModel:
        """Prepare to train on: keep the inputs and weights, and refit the reference energies."""
        numbers = [structure.numbers for structure in structures]
        left = [
            chunk.energies - chunk.totals(self._bounded(chunk) + self.baseline[chunk.numbers])
            for chunk in joined_batches(structures)
        ]
        true = np.flatnonzero([structure.weights[0, 0] for structure in structures])
        own = [numbers[i] for i in true], np.concatenate(left)[true]
        change = energies_by_element(*own, dict.fromkeys(given, 0.0))
        elements = np.union1d(self.elements, np.concatenate(numbers))
        return replace(self, baseline=self.baseline + change, elements=elements)

    def bounded(self, structures: Sequence[TrainingBatch]) -> GMPModel:
        """Set the safety limits just outside these structures."""
        low = np.full(ELEMENTS, np.inf)
        high = np.full(ELEMENTS, -np.inf)
        shortest = self.shortest
        for chunk in joined_batches(structures):
            energies = self.forward(chunk.numbers, chunk.pairs).energies
            np.minimum.at(low, chunk.numbers, energies)
            np.maximum.at(high, chunk.numbers, energies)
            shortest = np.minimum(shortest, shortest_distances(chunk.numbers, chunk.pairs))
        ranges = np.where(np.isfinite(low)[:, None], np.c_[low, high], [low.min(), high.max()])
        return replace(self, ranges=ranges, shortest=shortest)

    def with_lone_atoms(self, structures: Sequence[TrainingBatch], given: Mapping[int, float]) -> GMPModel:
        """Give lone atoms the ``given`` energies, and leave these structures' as they are."""
        if not given:
            return replace(self, lone=None)
        lowest = np.full(ELEMENTS, np.inf)
        cutoff = self.inputs.descriptor.cutoff
        for chunk in joined_batches(structures):
            densities = neighbor_densities(chunk.pairs, len(chunk.numbers), cutoff)
            np.minimum.at(lowest, chunk.numbers, np.where(densities > 0, densities, np.inf))
        lowest[np.isinf(lowest)] = min(lowest.min(), 1.0)
        numbers = np.intersect1d(list(given), self.inputs.descriptor.densities.numbers)
        gaps = np.zeros(ELEMENTS)
        plain = replace(self, lone=None)
        if len(numbers):
            gaps[numbers] = [given[z] for z in numbers] - plain.evaluate(numbers, NO_PAIRS)[0]
        return replace(self, lone=LoneAtoms(gaps, np.maximum(lowest / 2, MIN_ONSET_DENSITY)))

    def forward(self, numbers: np.ndarray, pairs: Pairs) -> NetworkOutput:
        """Return the network's own energies and latents."""
        energies, latents = self._room(len(numbers))

        def fill(rows: slice, own: Invariants) -> None:
            energies[rows], latents[rows], _ = self.network(numbers[rows], own.features, False)

        self.inputs.expand(numbers, pairs).in_blocks(fill)
        return NetworkOutput(energies, latents, latents[:, :0])

    def evaluate(
        self, numbers: np.ndarray, pairs: Pairs, device: str = "cpu"
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the atoms' energies (N,), latents (N, D), forces (N, 3) and virials (N, 3, 3)."""
        energies, latents, gradients = self.pair_gradients(numbers, pairs, device)
        return energies, latents, *forces_and_virials(*pairs, gradients, len(numbers))

    def pair_gradients(
        self, numbers: np.ndarray, pairs: Pairs, device: str = "cpu", own: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the atoms' energies (N,), their latents (N, D), and ∂E/∂d (P, 3).

        E is the sum of the atoms' energies, each times its weight in ``own`` (N,). An atom of
        another process has weight 0: it is only a neighbour, and its results mean nothing.
        """
        close = closer_than(*pairs, numbers, self._radii)
        contacts = Contacts(numbers, pairs, self._radii, close) if len(close) else None
        energies, latents = self._room(len(numbers))

        def respond(rows: slice, features: np.ndarray) -> np.ndarray:
            raw, latents[rows], gradient = self.network(numbers[rows], features, True, device)
            energies[rows], slopes = saturated(raw, self.ranges[numbers[rows]])
            if own is not None and (own[rows] != 1).any():
                slopes = slopes * own[rows]
            if contacts:
                slopes = slopes * contacts.kept[rows]
            return gradient * slopes[:, None] if isinstance(slopes, np.ndarray) else gradient

        gradients = self._basis.expand(numbers, pairs).swept(respond, whole=device != "cpu")
        if contacts:
            # What fades is the energy above the middle of the range, so the core starts level.
            middle = self.ranges[numbers].mean(axis=1)
            energies = middle + contacts.apply(energies - middle, gradients, own)
        if self.lone:
            cutoff = self.inputs.descriptor.cutoff
            energies += self.lone.energies(numbers, pairs, cutoff, gradients, own)
        return energies + self.baseline[numbers], latents, gradients

    def along_latents(
        self, numbers: np.ndarray, pairs: Pairs, weights: np.ndarray
    ) -> tuple[np.ndarray, ...]:
        """Return what `evaluate` does, for energies that are weights (N, D) times latents."""
        latents = self._room(len(numbers))[1]

        def respond(rows: slice, features: np.ndarray) -> np.ndarray:
            own = self.network.along_latents(numbers[rows], features, weights[rows])
            latents[rows] = own.latents
            return own.gradient

        gradients = self._basis.expand(numbers, pairs).swept(respond, whole=False)
        derivatives = forces_and_virials(*pairs, gradients, len(numbers))
        return (weights * latents).sum(axis=1), latents, *derivatives

    def arrays(self) -> dict[str, np.ndarray]:
        weights = self.weights
        return {
            **self.inputs.arrays(),
            **{f"layer{index}": layer for index, layer in enumerate(weights.layers)},
            "embedding": weights.embedding,
            "linear": weights.linear,
            "unit": np.array(weights.unit),
            "elements": self.elements,
            "baseline": self.baseline,
            "ranges": self.ranges,
            "shortest": self.shortest,
            **({"lone_atoms": np.array(self.lone)} if self.lone else {}),
            **self.pulay.arrays(),
        }

    @classmethod
    def from_arrays(
        cls,
        descriptor: GMPDescriptor,
        shape: InputShape | None,
        hidden: Sequence[int],
        arrays: Mapping[str, np.ndarray],
    ) -> GMPModel:
        inputs: Inputs = (
            LearnedInputs.from_arrays(descriptor, shape, arrays)
            if shape
            else InputMap.from_arrays(descriptor, arrays)
        )
        size = inputs.size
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
            LoneAtoms(*checked(arrays, "lone_atoms", (2, ELEMENTS)))
            if "lone_atoms" in arrays
            else None,
            PulayStress.from_arrays(arrays),
        )

    def _room(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        return np.empty(count), np.empty((count, len(self.weights.layers[-1]) - 1))

    def _bounded(self, batch: TrainingBatch) -> np.ndarray:
        energies = self.forward(batch.numbers, batch.pairs).energies
        return saturated(energies, self.ranges[batch.numbers])[0]

    @cached_property
    def network(self) -> CompiledNetwork:
        return CompiledNetwork(self.inputs, self.weights, self.dtype)

    @cached_property
    def _basis(self) -> Basis | LearnedBasis:
        inputs = self.inputs
        if self.dtype == np.float64 or not isinstance(inputs, LearnedInputs):
            return inputs.basis
        return inputs.basis_of(inputs.weights, self.dtype)

    @cached_property
    def _radii(self) -> np.ndarray:
        return np.minimum(core_radii(self.shortest), self.inputs.descriptor.cutoff)
