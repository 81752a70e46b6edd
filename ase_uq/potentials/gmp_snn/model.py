"""`GMPModel`: all fitted numbers of the built-in potential, and the energy that they define.

An atom's energy is its element's reference energy plus the output of a neural network on its
Gaussian multipole (GMP) features. Three safeguards act only outside the training data: the output
levels off beyond its training range, a repulsive core takes over at short distances, and an
isolated atom gets its stated energy. In shapes, N counts atoms, P pairs, and D the latents, which
are the values of the network's last hidden layer.

If the data call for it, the network also sees each atom's share of the charge and spin (`states`),
and a Coulomb energy is added (`charges`). Methods take those ``shares`` as (N, 3), or as None for a
model of one state.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.gmp.expansion import Expansion, Invariants
from ase_uq.gmp.messages import Ghosts
from ase_uq.potentials.coulomb import WIDTHS_PER_CUTOFF
from ase_uq.potentials.gmp_snn.charges import FixedCharges, LearnedCharges
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.learned_inputs import InputShape, LearnedInputs
from ase_uq.potentials.gmp_snn.network import (
    CompiledNetwork,
    Inputs,
    NetworkOutput,
    Weights,
    initial_weights,
    saturated,
)
from ase_uq.potentials.gmp_snn.states import StateInputs
from ase_uq.potentials.lone_atoms import MIN_ONSET_DENSITY, LoneAtoms, neighbor_densities
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.repulsion import Contacts, core_radii, shortest_distances
from ase_uq.potentials.training.batches import (
    NO_PAIRS,
    STATE_SIZE,
    TrainingBatch,
    joined_batches,
    shares_of,
    states_of,
)
from ase_uq.storage.arrays import ELEMENTS, checked, prefixed, under
from ase_uq.structures.neighbors import Pairs, closer_than, forces_and_virials


@dataclass(frozen=True)
class ScalingSettings:
    """How a model's scales are taken from its training data. The values were set by hand."""

    sample_atoms: int = 10_000
    """The scaling of the inputs is fitted on about this many atoms."""
    unit_per_force: float = 1.3
    """Å. The network's energy unit is at least this times the mean absolute force component."""
    min_unit: float = 0.02
    """eV. The smallest energy unit, for data whose energies hardly vary."""
    onset_fraction: float = 0.5
    """The isolated-atom term begins at this fraction of the lowest neighbour density seen. That
    density is a smooth count of an atom's neighbours; see `lone_atoms`."""
    max_unseen_density: float = 1.0
    """An element never seen with a neighbour takes the lowest density of all, up to this."""


SCALING = ScalingSettings()


@dataclass(frozen=True)
class GMPModel:
    """The weights and tables of one model. Tables with 119 rows are indexed by atomic number.

    It is immutable: each stage of a fit returns a changed copy.
    """

    inputs: Inputs
    """The map from a structure to the network's inputs."""
    weights: Weights
    """The weights of the network."""
    elements: np.ndarray
    """The atomic numbers that were trained on."""
    baseline: np.ndarray
    """(119,) reference energies in eV."""
    ranges: np.ndarray
    """(119, 2): the lowest and highest network energy of an atom in training, in eV."""
    shortest: np.ndarray
    """(119, 119): the shortest distances in training, in Å."""
    lone: LoneAtoms | None = None
    """The term for isolated atoms, if the user gave their energies."""
    pulay: PulayStress = field(default_factory=PulayStress)
    """The constant gap between the labels' stress and the slope of their energy. It belongs to a
    whole cell, so per-atom virials leave it out."""
    states: StateInputs | None = None
    """How the charge and spin enter, if the data hold several."""
    charges: FixedCharges | LearnedCharges | None = None
    """The charges of the long-range term, if there is one."""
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
        several_states: bool,
        rng: np.random.Generator,
    ) -> GMPModel:
        """Return a model with random weights, and scalings that suit these structures.

        Reference energies that are not ``given`` (eV by atomic number) are fitted. Without a
        ``shape``, the inputs are fixed GMP features.
        """
        numbers = [structure.numbers for structure in structures]
        sizes = np.array([len(atomic_numbers) for atomic_numbers in numbers])
        energies = np.concatenate([structure.energies for structure in structures])
        labelled = _rows_with_energy(structures)
        states = StateInputs.without_effect(structures, hidden[0]) if several_states else None
        states, energies = _refitted(states, structures, energies)
        baseline = energies_by_element([numbers[i] for i in labelled], energies[labelled], given)
        remainders = energies - [baseline[atomic_numbers].sum() for atomic_numbers in numbers]
        # Given reference energies leave the binding energy, which becomes the output's bias.
        binding = remainders[labelled].sum() / sizes[labelled].sum()
        # The network's outputs are multiples of this unit: the energy left to learn, over √N.
        unit = np.mean((abs(remainders - binding * sizes) / np.sqrt(sizes))[labelled])
        if with_forces:
            forces = np.concatenate([structure.forces for structure in structures])
            unit = max(unit, SCALING.unit_per_force * np.nanmean(abs(forces)))

        chosen = representative(numbers, math.ceil(SCALING.sample_atoms / sizes.mean()), rng)
        sample = TrainingBatch.join([structures[index] for index in chosen])
        inputs: Inputs
        if shape:
            inputs = LearnedInputs.fitted(descriptor, shape, sample.numbers, sample.pairs, rng)
        else:
            inputs = InputMap.fitted(descriptor, sample.numbers, sample.pairs)
        weights = initial_weights(inputs, hidden, max(float(unit), SCALING.min_unit), rng)
        weights.layers[-1][-1] = binding / weights.unit
        return cls(
            inputs,
            weights,
            elements=np.unique(np.concatenate(numbers)),
            baseline=baseline,
            ranges=np.zeros((ELEMENTS, 2)),
            shortest=np.full((ELEMENTS, ELEMENTS), np.inf),
            states=states,
        )

    def extended(self, structures: Sequence[TrainingBatch], given: Mapping[int, float]) -> GMPModel:
        """Return a copy to train further on these structures, with refitted reference energies.

        The inputs and weights stay, and so do the reference energies of the ``given`` elements.
        """
        numbers = [structure.numbers for structure in structures]
        missing = []
        for chunk in joined_batches(structures):
            atom_energies = self._saturated_energies(chunk) + self.baseline[chunk.numbers]
            missing.append(chunk.energies - chunk.totals(atom_energies + self._of_states(chunk)))
        states, remainders = _refitted(self.states, structures, np.concatenate(missing))
        labelled = _rows_with_energy(structures)
        change = energies_by_element(
            [numbers[i] for i in labelled],
            remainders[labelled],
            dict.fromkeys(given, 0.0),
        )
        elements = np.union1d(self.elements, np.concatenate(numbers))
        return replace(self, baseline=self.baseline + change, elements=elements, states=states)

    def bounded(self, structures: Sequence[TrainingBatch]) -> GMPModel:
        """Return a copy whose energy limits and repulsive core lie just outside these data."""
        low = np.full(ELEMENTS, np.inf)
        high = np.full(ELEMENTS, -np.inf)
        shortest = self.shortest
        for chunk in joined_batches(structures):
            energies = self.forward(chunk.numbers, chunk.pairs, chunk.shares).energies
            np.minimum.at(low, chunk.numbers, energies)
            np.maximum.at(high, chunk.numbers, energies)
            shortest = np.minimum(shortest, shortest_distances(chunk.numbers, chunk.pairs))
        # An element that is absent gets the range of all atoms.
        ranges = np.where(np.isfinite(low)[:, None], np.c_[low, high], [low.min(), high.max()])
        states = self.states.knowing(structures) if self.states else None
        return replace(self, ranges=ranges, shortest=shortest, states=states)

    def with_lone_atoms(
        self, structures: Sequence[TrainingBatch], given: Mapping[int, float]
    ) -> GMPModel:
        """Return a copy that gives isolated atoms the ``given`` energies, in eV by element."""
        if not given:
            return replace(self, lone=None)
        lowest = np.full(ELEMENTS, np.inf)
        cutoff = self.inputs.descriptor.cutoff
        for chunk in joined_batches(structures):
            densities = neighbor_densities(chunk.pairs, len(chunk.numbers), cutoff)
            np.minimum.at(lowest, chunk.numbers, np.where(densities > 0, densities, np.inf))
        lowest[np.isinf(lowest)] = min(lowest.min(), SCALING.max_unseen_density)
        numbers = np.intersect1d(list(given), self.inputs.descriptor.densities.numbers)
        gaps = np.zeros(ELEMENTS)
        plain = replace(self, lone=None)
        if len(numbers):
            neutral = np.zeros((len(numbers), STATE_SIZE))
            predicted = plain.evaluate(numbers, NO_PAIRS, shares=neutral)[0]
            gaps[numbers] = [given[number] for number in numbers] - predicted
        onsets = np.maximum(SCALING.onset_fraction * lowest, MIN_ONSET_DENSITY)
        return replace(self, lone=LoneAtoms(gaps, onsets))

    @property
    def has_ions(self) -> bool:
        """Whether an atom without neighbours may be an ion, so that `lone` is not for it."""
        return bool(self.states or self.charges)

    @property
    def has_messages(self) -> bool:
        """Whether the atoms pass messages."""
        return isinstance(self.inputs, LearnedInputs) and self.inputs.messages is not None

    @property
    def cloud_width(self) -> float:
        """The width σ in Å of the clouds that carry the `charges`."""
        return self.inputs.descriptor.cutoff / WIDTHS_PER_CUTOFF

    def shares(self, frames: Sequence[Atoms]) -> np.ndarray | None:
        """Return each atom's share (N, 3) of its structure's state, if the model sees that."""
        if not self.states:
            return None
        return shares_of(states_of(frames), np.array([len(atoms) for atoms in frames]))

    def forward(
        self,
        numbers: np.ndarray,
        pairs: Pairs,
        shares: np.ndarray | None = None,
        ghosts: Ghosts | None = None,
    ) -> NetworkOutput:
        """Return the bare network's energies and latents, without reference or safeguards."""
        energies, latents = self._empty_outputs(len(numbers))

        def fill(rows: slice, block: Invariants) -> None:
            shifts = self._shifts(numbers, shares, rows)
            output = self.network(numbers[rows], block.features, False, "cpu", shifts)
            energies[rows], latents[rows], _ = output

        self._expand(numbers, pairs, ghosts).in_blocks(fill)
        return NetworkOutput(energies, latents, latents[:, :0])

    def evaluate(
        self, numbers: np.ndarray, pairs: Pairs, device: str = "cpu", **options: Any
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return the atoms' energies (N,), latents (N, D), forces (N, 3) and virials (N, 3, 3).

        They lack the Coulomb energy. The ``options`` are those of `pair_gradients`.
        """
        energies, latents, gradients = self.pair_gradients(numbers, pairs, device, **options)
        return energies, latents, *forces_and_virials(*pairs, gradients, len(numbers))

    def pair_gradients(
        self,
        numbers: np.ndarray,
        pairs: Pairs,
        device: str = "cpu",
        atom_weights: np.ndarray | None = None,
        *,
        shares: np.ndarray | None = None,
        by_latents: np.ndarray | None = None,
        ghosts: Ghosts | None = None,
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the atoms' energies (N,), their latents (N, D), and ∂E/∂d (P, 3).

        d are the pair vectors. E is the sum of the atoms' energies, each times its weight in
        ``atom_weights`` (N,). In LAMMPS an atom of another process has weight 0: it is only a
        neighbour, and its results mean nothing. Messages reach it through the ``ghosts``.
        ``by_latents`` (N, D) is the derivative of a further energy, whose gradient is added.
        """
        close = closer_than(*pairs, numbers, self._core_radii)
        contacts = Contacts(numbers, pairs, self._core_radii, close) if len(close) else None
        energies, latents = self._empty_outputs(len(numbers))
        network = self.network

        def feature_gradients(rows: slice, features: np.ndarray) -> np.ndarray:
            shifts = self._shifts(numbers, shares, rows)
            raw, latents[rows], gradient = network(numbers[rows], features, True, device, shifts)
            energies[rows], slopes = saturated(raw, self.ranges[numbers[rows]])
            if atom_weights is not None and (atom_weights[rows] != 1).any():
                slopes = slopes * atom_weights[rows]
            if contacts:
                # ``kept`` is the share of the network energy that the repulsive core leaves.
                slopes = slopes * contacts.kept[rows]
            if isinstance(slopes, np.ndarray):
                gradient = gradient * slopes[:, None]
            if by_latents is not None:
                further = network.along_latents(numbers[rows], features, by_latents[rows], shifts)
                gradient = gradient + further.gradient
            return gradient

        gradients = self._expand(numbers, pairs, ghosts).pair_gradients_in_blocks(
            feature_gradients, whole=device != "cpu"
        )
        if contacts:
            # In the core, an atom's network energy fades to the middle of its training range, and
            # not to zero.
            middle = self.ranges[numbers].mean(axis=1)
            energies = middle + contacts.apply(energies - middle, gradients, atom_weights)
        if self.lone and not self.has_ions:
            cutoff = self.inputs.descriptor.cutoff
            energies += self.lone.energies(numbers, pairs, cutoff, gradients, atom_weights)
        if self.states:
            energies += shares @ self.states.energies
        return energies + self.baseline[numbers], latents, gradients

    def along_latents(
        self, numbers: np.ndarray, pairs: Pairs, weights: np.ndarray, shares: np.ndarray | None
    ) -> tuple[np.ndarray, ...]:
        """Return what `evaluate` does, for energies that are weights (N, D) times latents."""
        latents = self._empty_outputs(len(numbers))[1]

        def feature_gradients(rows: slice, features: np.ndarray) -> np.ndarray:
            shifts = self._shifts(numbers, shares, rows)
            output = self.network.along_latents(numbers[rows], features, weights[rows], shifts)
            latents[rows] = output.latents
            return output.gradient

        gradients = self._expand(numbers, pairs, None).pair_gradients_in_blocks(
            feature_gradients, whole=False
        )
        derivatives = forces_and_virials(*pairs, gradients, len(numbers))
        return (weights * latents).sum(axis=1), latents, *derivatives

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays for a model file. Their order enters the fingerprint."""
        weights = self.weights
        arrays = {
            **self.inputs.arrays(),
            **{f"layer{index}": layer for index, layer in enumerate(weights.layers)},
            "embedding": weights.embedding,
            "linear": weights.linear,
            "unit": np.array(weights.unit),
            "elements": self.elements,
            "baseline": self.baseline,
            "ranges": self.ranges,
            "shortest": self.shortest,
        }
        if self.lone:
            arrays["lone_atoms"] = np.array(self.lone)
        if self.states:
            arrays |= prefixed("states", self.states.arrays())
        if self.charges:
            arrays |= prefixed("charges", self.charges.arrays())
        return arrays | self.pulay.arrays()

    @classmethod
    def from_arrays(
        cls,
        descriptor: GMPDescriptor,
        shape: InputShape | None,
        hidden: Sequence[int],
        arrays: Mapping[str, np.ndarray],
    ) -> GMPModel:
        """Rebuild a model from what `arrays` returned, checking the shape of every array."""
        inputs: Inputs
        if shape:
            inputs = LearnedInputs.from_arrays(descriptor, shape, arrays)
        else:
            inputs = InputMap.from_arrays(descriptor, arrays)
        layers = tuple(
            checked(arrays, f"layer{index}", (rows + 1, columns))
            for index, (rows, columns) in enumerate(pairwise([inputs.size, *hidden, 1]))
        )
        weights = Weights(
            layers,
            embedding=checked(arrays, "embedding", (ELEMENTS, hidden[0])),
            linear=checked(arrays, "linear", (inputs.size,)),
            unit=float(checked(arrays, "unit", ())),
        )
        elements = checked(arrays, "elements", (None,), "i")
        baseline = checked(arrays, "baseline", (ELEMENTS,))
        ranges = checked(arrays, "ranges", (ELEMENTS, 2))
        shortest = checked(arrays, "shortest", (ELEMENTS, ELEMENTS), finite=False)
        lone = None
        if "lone_atoms" in arrays:
            lone = LoneAtoms(*checked(arrays, "lone_atoms", (2, ELEMENTS)))
        pulay = PulayStress.from_arrays(arrays)
        states = None
        if under("states", arrays):
            states = StateInputs.from_arrays(under("states", arrays), hidden[0])
        charges: FixedCharges | LearnedCharges | None = None
        if "charges/readout" in arrays:
            charges = LearnedCharges(checked(arrays, "charges/readout", (hidden[-1] + 1,)))
        elif under("charges", arrays):
            charges = FixedCharges.from_arrays(under("charges", arrays))
        tables = elements, baseline, ranges, shortest
        return cls(inputs, weights, *tables, lone, pulay, states, charges)

    def _expand(self, numbers: np.ndarray, pairs: Pairs, ghosts: Ghosts | None) -> Expansion:
        """Compute the features in the precision `dtype`. Only messages need any ``ghosts``."""
        if ghosts is None:
            return self._basis.expand(numbers, pairs)
        return self._basis.expand(numbers, pairs, ghosts)

    def _shifts(
        self, numbers: np.ndarray, shares: np.ndarray | None, rows: slice
    ) -> np.ndarray | None:
        """Return what the state adds to the first layer of these atoms, if the model sees it."""
        if not self.states:
            return None
        assert shares is not None
        return self.states.shifts(numbers[rows], shares[rows])

    def _of_states(self, batch: TrainingBatch) -> np.ndarray | float:
        """Return the part (N,) of the atoms' energies that is linear in the state."""
        return batch.shares @ self.states.energies if self.states else 0.0

    def _empty_outputs(self, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Allocate the energies and the latents of ``count`` atoms."""
        return np.empty(count), np.empty((count, len(self.weights.layers[-1]) - 1))

    def _saturated_energies(self, batch: TrainingBatch) -> np.ndarray:
        """Return the energies (N,) of the network, levelled off, and of any learned charges."""
        raw, latents, _ = self.forward(batch.numbers, batch.pairs, batch.shares)
        energies = saturated(raw, self.ranges[batch.numbers])[0]
        if isinstance(self.charges, LearnedCharges):
            energies += self.charges.coulomb(batch.frames, latents, self.cloud_width)[0].energies
        return energies

    @cached_property
    def network(self) -> CompiledNetwork:
        """The weights in the form that the compiled kernels evaluate."""
        return CompiledNetwork(self.inputs, self.weights, self.dtype)

    @cached_property
    def _basis(self) -> Any:
        """The radial tables and products that give the features, in the precision `dtype`."""
        inputs = self.inputs
        if self.dtype == np.float64 or not isinstance(inputs, LearnedInputs):
            return inputs.basis
        return inputs.basis_in(self.dtype)

    @cached_property
    def _core_radii(self) -> np.ndarray:
        return np.minimum(core_radii(self.shortest), self.inputs.descriptor.cutoff)


def _refitted(
    states: StateInputs | None, structures: Sequence[TrainingBatch], missing: np.ndarray
) -> tuple[StateInputs | None, np.ndarray]:
    """Let the states explain what they can of ``missing`` energies (S,); also return the rest."""
    if states is None:
        return None, missing
    labelled = _rows_with_energy(structures)
    refitted = states.with_fitted_energies([structures[i] for i in labelled], missing[labelled])
    all_states = np.concatenate([structure.states for structure in structures])
    return refitted, missing - all_states @ (refitted.energies - states.energies)


def _rows_with_energy(structures: Sequence[TrainingBatch]) -> np.ndarray:
    """Return the indices of the structures whose energy has a weight in the loss."""
    return np.flatnonzero([structure.weights[0, 0] for structure in structures])
