"""Training the torch bottleneck of `IBUQPotential` on a GMP model and its compiled kernels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ase_uq.data.composition import representative
from ase_uq.gmp.expansion import Expansion
from ase_uq.ibuq.atomic import AtomicBottleneck, AtomInputs
from ase_uq.ibuq.nets import arrays_of, minimise, seeded
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs
from ase_uq.potentials.gmp_snn.model import SAMPLE_ATOMS, GMPModel
from ase_uq.potentials.training.batches import TrainingBatch, endless_draws, joined_batches
from ase_uq.potentials.training.budget import Budget
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import Pairs, forces_and_virials, pair_shifts

RATE = 5e-3
WARM_UP = 0.2
ATOMS_PER_STEP = 128
WIDE_ATOMS = 64
POOLED_SHARE = 0.05
"""Of the training atoms are judged by the density of all elements, so that it is trained too."""
JUDGED_FEATURES = 112
LEAST_ERROR = 1e-5
"""eV and eV/Å. A model can fit a few structures exactly."""


class TrainedBottleneck:
    """The bottleneck of one model. It is kept in float64, so that bars are invariant."""

    def __init__(self, model: GMPModel, latent_size: int, tau: float, seed: int) -> None:
        self._seed = seed
        self._pooled = len(model.elements)
        self._groups = np.full(ELEMENTS, self._pooled)
        self._groups[model.elements] = np.arange(self._pooled)
        self._numbers = np.append(model.elements, model.elements[0])
        sizes = _judged_width(model), len(model.weights.layers[-1]) - 1, latent_size
        with seeded(seed):
            self._net = AtomicBottleneck(self._pooled + 1, *sizes, tau).double()

    def prepare(self, model: GMPModel, structures: Sequence[TrainingBatch]) -> None:
        """Fit the densities, and measure the usual errors, on a sample of the structures."""
        numbers = [structure.numbers for structure in structures]
        count = math.ceil(SAMPLE_ATOMS / np.mean([len(own) for own in numbers]))
        chosen = representative(numbers, count, np.random.default_rng(self._seed))
        parts = []
        energy_errors = []
        force_errors = []
        for batch in joined_batches([structures[index] for index in chosen]):
            view = _View(model, batch.numbers, batch.pairs, self._groups[batch.numbers])
            parts.append(view.atoms)
            energies, forces = view.errors(batch)
            energy_errors.append(energies / batch.sizes)
            force_errors.append(forces[~np.isnan(forces)])
        groups, *tensors = zip(*parts, strict=True)
        sample = AtomInputs(np.concatenate(groups), *map(torch.cat, tensors))
        with seeded(self._seed):
            self._net.prepare(sample, least_spread=0.05 * model.weights.unit)
        for index, errors in enumerate(map(np.concatenate, (energy_errors, force_errors))):
            # With no force labels, σ_F is never trained, and stays near the model's own unit.
            usual = np.sqrt(np.mean(errors**2)) if len(errors) else model.weights.unit
            self._net.usual_errors[index] = max(usual, LEAST_ERROR)

    def train(
        self, model: GMPModel, structures: Sequence[TrainingBatch], beta: float, budget: Budget
    ) -> None:
        """Minimise the variational objective. The network itself stays as it is."""
        rng = np.random.default_rng(self._seed)
        net = self._net
        size = math.ceil(ATOMS_PER_STEP / np.mean([len(own.numbers) for own in structures]))
        batches = map(TrainingBatch.join, endless_draws(structures, [], max(size, 2), rng))

        def loss(done: float) -> Tensor:
            batch = next(batches)
            pooled = rng.random(len(batch.numbers)) < POOLED_SHARE
            groups = np.where(pooled, self._pooled, self._groups[batch.numbers])
            view = _View(model, batch.numbers, batch.pairs, groups)

            def forces(weights: Tensor) -> Tensor:
                gradient = weights[:, None] * torch.from_numpy(view.gradient)
                return Derivatives.apply(gradient, view.expansion, batch)[0]

            owners, *errors = map(torch.from_numpy, (batch.owners, *view.errors(batch)))
            misfit = net.misfit(view.atoms, owners, errors[0], errors[1], forces)
            wide = self._wide(model, np.sort(rng.choice(groups, WIDE_ATOMS)))
            return misfit + beta * min(1, done / WARM_UP) * net.penalty(wide)

        with seeded(self._seed):
            minimise(net, loss, budget.shares(), RATE)

    def arrays(self) -> dict[str, np.ndarray]:
        return arrays_of(self._net)

    def _wide(self, model: GMPModel, groups: np.ndarray) -> AtomInputs:
        """Draw one atom's features from the wide distribution of each of these sorted groups."""
        counts = zip(*np.unique(groups, return_counts=True), strict=True)
        features = torch.cat([self._net.densities[group].sample(n) for group, n in counts])
        numbers = self._numbers[groups]
        whole = np.c_[features.numpy(), model.inputs.centres[numbers, features.shape[1] :]]
        output = model.network(numbers, whole, gradient=False)
        return AtomInputs(
            groups, features, *map(torch.from_numpy, (output.latents, output.energies))
        )


def _judged_width(model: GMPModel) -> int:
    """Return how many of the leading features the densities see. Their cost grows as its square."""
    learned = isinstance(model.inputs, LearnedInputs)
    return min(model.inputs.size, JUDGED_FEATURES) if learned else model.inputs.size


class _View:
    """The network's own results for some atoms, without the repulsive core."""

    def __init__(
        self, model: GMPModel, numbers: np.ndarray, pairs: Pairs, groups: np.ndarray
    ) -> None:
        self._model = model
        self._numbers = numbers
        self.expansion = model.inputs.expand(numbers, pairs)
        output = model.network(numbers, self.expansion.features, gradient=True)
        self.gradient = output.gradient
        values = self.expansion.features[:, : _judged_width(model)], output.latents, output.energies
        self.atoms = AtomInputs(groups, *map(torch.from_numpy, values))

    def forces(self, weights: np.ndarray) -> np.ndarray:
        """Return the forces (N, 3) of the atoms' energies, each times its weight (N,)."""
        gradients = self.expansion.pair_gradients(weights[:, None] * self.gradient)
        return forces_and_virials(*self.expansion.pairs, gradients, len(weights))[0]

    def errors(self, batch: TrainingBatch) -> tuple[np.ndarray, np.ndarray]:
        """Return the errors of the energies (S,), and of the forces (N, 3) or NaN."""
        energies = self.atoms.energies.numpy() + self._model.baseline[self._numbers]
        forces = batch.forces
        if not np.isnan(forces).all():
            forces = self.forces(np.ones(len(forces))) - forces
        return batch.totals(energies) - batch.energies, forces


class Derivatives(torch.autograd.Function):
    """Forces (N, 3) and virials (S, 3, 3) from ∂E/∂features, by the compiled kernels."""

    @staticmethod
    def forward(context: Any, gradient: torch.Tensor, expansion: Expansion, batch: TrainingBatch) -> Any:
        context.expansion = expansion
        context.batch = batch
        context.like = gradient.new_empty(0)
        by_pair = expansion.pair_gradients(gradient.detach().cpu().numpy())
        forces, virials = forces_and_virials(*batch.pairs, by_pair, len(gradient))
        return tuple(torch.from_numpy(v).to(gradient) for v in (forces, batch.totals(virials)))

    @staticmethod
    def backward(context: Any, *weights: torch.Tensor) -> Any:
        by_force, by_virial = (np.ascontiguousarray(w.cpu().numpy(), dtype=float) for w in weights)
        batch: TrainingBatch = context.batch
        shifts = pair_shifts(*batch.pairs, by_force, by_virial[batch.owners])
        changes = torch.from_numpy(context.expansion.feature_changes(shifts))
        return changes.to(context.like), None, None
