"""Training the information bottleneck of `IBUQPotential` with torch, on a finished network.

The bottleneck itself is `ase_uq.ibuq.atomic.AtomicBottleneck`. This module feeds it the features,
latents and errors of a `GMPModel`, and lets torch differentiate through the compiled kernels. Atoms
are judged in groups: one for each trained element, and a pooled group for any other element. Each
group has a density of its training features. Training penalises the information that the bottleneck
passes about artificial atoms, drawn from that density with ``tau`` times its variance. The "usual
errors" are the model's RMS errors on its training data.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ase_uq.data.composition import representative
from ase_uq.gmp.expansion import Expansion
from ase_uq.ibuq.atomic import AtomicBottleneck, AtomInputs
from ase_uq.ibuq.nets import arrays_of, minimise, seeded
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs
from ase_uq.potentials.gmp_snn.model import SCALING, GMPModel
from ase_uq.potentials.training.batches import TrainingBatch, endless_draws, joined_batches
from ase_uq.potentials.training.budget import Budget
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import Pairs, forces_and_virials, pair_shifts


@dataclass(frozen=True)
class BottleneckTraining:
    """The constants for training the bottleneck. They were set by hand."""

    learning_rate: float = 5e-3
    """The optimiser's learning rate."""
    penalty_warm_up: float = 0.2
    """The share of the budget over which the information penalty rises to its full weight."""
    atoms_per_step: int = 128
    """About this many training atoms make a batch."""
    min_batch_size: int = 2
    """The fewest structures in a batch."""
    penalty_atoms: int = 64
    """How many artificial atoms the penalty is measured on in each step."""
    pooled_share: float = 0.05
    """The share of the training atoms that is put in the pooled group, so that it is trained."""
    max_features: int = 112
    """The densities see this many of the learned features. Their cost grows as its square."""
    min_energy_spread: float = 0.05
    """In the network's energy unit: the least spread assumed for a group's per-atom energies."""
    min_error: float = 1e-5
    """eV and eV/Å. The least usual error, since a model can fit a few structures exactly."""


BOTTLENECK = BottleneckTraining()


class TrainedBottleneck:
    """The bottleneck of one model. It is in float64, so that the error bars are invariant."""

    def __init__(self, model: GMPModel, latent_size: int, tau: float, seed: int) -> None:
        self._seed = seed
        self._pooled = len(model.elements)
        self._groups = np.full(ELEMENTS, self._pooled)
        self._groups[model.elements] = np.arange(self._pooled)
        self._numbers = np.append(model.elements, model.elements[0])
        """An atomic number for each group. The pooled group borrows the first element's."""
        feature_count = _density_width(model)
        # The last row of a layer is its bias.
        last_layer_width = len(model.weights.layers[-1]) - 1
        with seeded(seed):
            self._net = AtomicBottleneck(
                self._pooled + 1, feature_count, last_layer_width, latent_size, tau
            ).double()

    def prepare(self, model: GMPModel, structures: Sequence[TrainingBatch]) -> None:
        """Fit the densities, and measure the usual errors, on a sample of the structures."""
        numbers = [structure.numbers for structure in structures]
        count = math.ceil(SCALING.sample_atoms / _mean_atom_count(structures))
        chosen = representative(numbers, count, np.random.default_rng(self._seed))
        parts = []
        energy_errors = []
        force_errors = []
        for batch in joined_batches([structures[index] for index in chosen]):
            results = _NetworkResults(
                model, batch.numbers, batch.pairs, self._groups[batch.numbers]
            )
            parts.append(results.atoms)
            energies, forces = results.errors(batch)
            energy_errors.append(energies / batch.sizes)
            force_errors.append(forces[~np.isnan(forces)])
        groups, *tensors = zip(*parts, strict=True)
        sample = AtomInputs(np.concatenate(groups), *map(torch.cat, tensors))
        min_spread = BOTTLENECK.min_energy_spread * model.weights.unit
        with seeded(self._seed):
            self._net.prepare(sample, least_spread=min_spread)
        for index, errors in enumerate(map(np.concatenate, (energy_errors, force_errors))):
            # With no force labels, the force σ is never trained, and stays near the energy unit.
            usual = np.sqrt(np.mean(errors**2)) if len(errors) else model.weights.unit
            self._net.usual_errors[index] = max(usual, BOTTLENECK.min_error)

    def train(
        self, model: GMPModel, structures: Sequence[TrainingBatch], beta: float, budget: Budget
    ) -> None:
        """Minimise the misfit plus ``beta`` times the penalty. The network stays as it is."""
        rng = np.random.default_rng(self._seed)
        net = self._net
        size = math.ceil(BOTTLENECK.atoms_per_step / _mean_atom_count(structures))
        size = max(size, BOTTLENECK.min_batch_size)
        batches = map(TrainingBatch.join, endless_draws(structures, [], size, rng))

        def loss(done: float) -> Tensor:
            batch = next(batches)
            pooled = rng.random(len(batch.numbers)) < BOTTLENECK.pooled_share
            groups = np.where(pooled, self._pooled, self._groups[batch.numbers])
            results = _NetworkResults(model, batch.numbers, batch.pairs, groups)

            def forces(weights: Tensor) -> Tensor:
                gradient = weights[:, None] * torch.from_numpy(results.gradient)
                return Derivatives.apply(gradient, results.expansion, batch)[0]

            owners = torch.from_numpy(batch.owners)
            energy_errors, force_errors = map(torch.from_numpy, results.errors(batch))
            misfit = net.misfit(results.atoms, owners, energy_errors, force_errors, forces)
            wide = self._widened_atoms(model, np.sort(rng.choice(groups, BOTTLENECK.penalty_atoms)))
            warm_up = min(1, done / BOTTLENECK.penalty_warm_up)
            return misfit + beta * warm_up * net.penalty(wide)

        with seeded(self._seed):
            minimise(net, loss, budget.shares(), BOTTLENECK.learning_rate)

    def arrays(self) -> dict[str, np.ndarray]:
        """Return the bottleneck's weights, as `Gate` and model files take them."""
        return arrays_of(self._net)

    def _widened_atoms(self, model: GMPModel, groups: np.ndarray) -> AtomInputs:
        """Draw one atom's features from the wide distribution of each of these sorted groups."""
        counts = zip(*np.unique(groups, return_counts=True), strict=True)
        features = torch.cat([self._net.densities[group].sample(n) for group, n in counts])
        numbers = self._numbers[groups]
        # The features that the densities do not see are set to their element's mean.
        all_features = np.c_[features.numpy(), model.inputs.centres[numbers, features.shape[1] :]]
        output = model.network(numbers, all_features, gradient=False)
        latents = torch.from_numpy(output.latents)
        energies = torch.from_numpy(output.energies)
        return AtomInputs(groups, features, latents, energies)


def _mean_atom_count(structures: Sequence[TrainingBatch]) -> float:
    return float(np.mean([len(structure.numbers) for structure in structures]))


def _density_width(model: GMPModel) -> int:
    """Return how many of the leading features the densities see."""
    learned = isinstance(model.inputs, LearnedInputs)
    return min(model.inputs.size, BOTTLENECK.max_features) if learned else model.inputs.size


class _NetworkResults:
    """The bare network's results for some atoms, without the repulsive core."""

    def __init__(
        self, model: GMPModel, numbers: np.ndarray, pairs: Pairs, groups: np.ndarray
    ) -> None:
        self._model = model
        self._numbers = numbers
        self.expansion = model.inputs.expand(numbers, pairs)
        output = model.network(numbers, self.expansion.features, gradient=True)
        self.gradient = output.gradient
        features = torch.from_numpy(self.expansion.features[:, : _density_width(model)])
        latents = torch.from_numpy(output.latents)
        energies = torch.from_numpy(output.energies)
        self.atoms = AtomInputs(groups, features, latents, energies)

    def forces(self, weights: np.ndarray) -> np.ndarray:
        """Return the forces (N, 3) of the atoms' energies, each times its weight (N,)."""
        gradients = self.expansion.pair_gradients(weights[:, None] * self.gradient)
        return forces_and_virials(*self.expansion.pairs, gradients, len(weights))[0]

    def errors(self, batch: TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors of the energies (S,), and of the forces (N, 3) or NaN."""
        # The baseline is each element's reference energy.
        energies = self.atoms.energies.numpy() + self._model.baseline[self._numbers]
        forces = batch.forces
        if not np.isnan(forces).all():
            forces = self.forces(np.ones(len(forces))) - forces
        return batch.totals(energies) - batch.energies, forces


class Derivatives(torch.autograd.Function):
    """Forces (N, 3) and virials (S, 3, 3) from ∂E/∂features, by the compiled kernels."""

    @staticmethod
    def forward(
        context: Any, gradient: torch.Tensor, expansion: Expansion, batch: TrainingBatch
    ) -> Any:
        """Return the forces and the virials that this gradient (N, F) gives."""
        context.expansion = expansion
        context.batch = batch
        context.like = gradient.new_empty(0)
        by_pair = expansion.pair_gradients(gradient.detach().cpu().numpy())
        forces, virials = forces_and_virials(*batch.pairs, by_pair, len(gradient))
        return tuple(torch.from_numpy(v).to(gradient) for v in (forces, batch.totals(virials)))

    @staticmethod
    def backward(context: Any, *weights: torch.Tensor) -> Any:
        """Turn a loss's derivatives by forces and virials into that by the gradient."""
        by_force, by_virial = (np.ascontiguousarray(w.cpu().numpy(), dtype=float) for w in weights)
        batch: TrainingBatch = context.batch
        shifts = pair_shifts(*batch.pairs, by_force, by_virial[batch.owners])
        changes = torch.from_numpy(context.expansion.feature_changes(shifts))
        return changes.to(context.like), None, None
