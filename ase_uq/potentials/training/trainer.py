"""Fitting the network's weights with torch. Prediction never imports this module."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ase_uq.errors import AseUqError
from ase_uq.gmp.expansion import Expansion
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE, Weights
from ase_uq.potentials.training.batches import Batch, joined_batches
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.soap_optimizer import SoapOptimizer
from ase_uq.runtime.devices import torch_device
from ase_uq.runtime.threads import one_torch_thread
from ase_uq.structures.neighbors import forces_and_virials, pair_shifts

WARM_UP_STEPS = 50
FORCE_KNEE, ENERGY_KNEE = 0.05, 0.01
"""Errors under this share of the energy unit count quadratically, larger ones linearly."""


@dataclass(frozen=True)
class Schedule:
    """The budget and the settings of one fit; see `GMPPotential.fit`."""

    budget: Budget
    learning_rate: float
    weight_decay: float
    energy_weight: float
    force_weight: float
    stress_weight: float
    dropout: float
    device: str
    seed: int


class Trainer:
    """Runs one fit. ``best`` always holds the weights with the lowest validation loss so far."""

    def __init__(
        self,
        inputs: InputMap,
        weights: Weights,
        baseline: np.ndarray,
        elements: np.ndarray,
        schedule: Schedule,
    ) -> None:
        """``baseline`` (119,) holds the reference energies, and ``elements`` those to train."""
        self.inputs, self.baseline, self.elements, self.schedule = (
            inputs,
            baseline,
            elements,
            schedule,
        )
        self._device = torch_device(schedule.device)
        self._masks = torch.Generator().manual_seed(schedule.seed)
        self.best = self._start = weights
        self.history: list[dict[str, float]] = []
        first, *rest = weights.layers
        # The embedding is trained as rows of the first layer, with a one-hot input.
        matrices = [np.vstack([first[:-1], weights.embedding[elements], first[-1]]), *rest]
        self._matrices = [
            self._tensor(m).requires_grad_() for m in (*matrices, weights.linear[:, None])
        ]
        self._one_hot = self._tensor(np.eye(len(baseline))[:, elements])
        self._projection = self._tensor(inputs.projection)

    def run(self, batches: Iterator[Batch], validation: Sequence[Batch]) -> None:
        """Train until the budget is spent."""
        with one_torch_thread(), torch.enable_grad():
            self._descend(batches, list(joined_batches(validation)))

    def _descend(self, batches: Iterator[Batch], validation: list[Batch]) -> None:
        schedule, decays = self.schedule, []
        for matrix in self._matrices:
            decays.append(matrix.new_full((len(matrix), 1), schedule.weight_decay))
        for decay in decays[:-1]:
            decay[-1] = 0
        decays[0][self.inputs.descriptor.size :] = 0
        optimiser = SoapOptimizer(self._matrices, decays)
        for step, rate, checkpoint in schedule.budget.steps(WARM_UP_STEPS):
            loss = self._loss(next(batches), training=True)
            if not loss.isfinite():
                raise AseUqError(f"training diverged at step {step}; lower learning_rate")
            optimiser.step(torch.autograd.grad(loss, self._matrices), rate * schedule.learning_rate)
            if checkpoint:
                self._checkpoint(step, validation)

    def _checkpoint(self, step: int, validation: list[Batch]) -> None:
        record = {"step": float(step)}
        if validation:
            losses = [self._loss(batch, training=False).item() for batch in validation]
            record["validation_loss"] = np.average(
                losses, weights=[len(b.sizes) for b in validation]
            )
            self.schedule.budget.note = f"validation loss {record['validation_loss']:.4f}"
        self.history.append(record)
        if min(self.history[::-1], key=lambda past: past.get("validation_loss", 0)) is record:
            first, *rest, linear = (m.detach().cpu().numpy().copy() for m in self._matrices)
            size, embedding = self.inputs.descriptor.size, self._start.embedding.copy()
            embedding[self.elements] = first[size:-1]
            layers = (np.vstack([first[:size], first[-1]]), *rest)
            self.best = Weights(layers, embedding, linear[:, 0], self._start.unit)

    def _loss(self, batch: Batch, training: bool) -> torch.Tensor:
        """Return the loss, with all errors in the network's energy unit (per Å for forces)."""
        schedule, unit = self.schedule, self._start.unit
        with_forces = ~np.isnan(batch.forces[:, 0]) & (schedule.force_weight > 0)
        with_stress = ~np.isnan(batch.virials[:, 0, 0]) & (schedule.stress_weight > 0)
        derivatives = bool(with_forces.any() or with_stress.any())
        if batch.features is None:
            expansion = self.inputs.expand(batch.numbers, batch.pairs)
            features = self._tensor(expansion.features - self.inputs.centres[batch.numbers])
        else:
            features = torch.from_numpy(batch.features).to(self._device)
        energies = self._energies(features.requires_grad_(derivatives), batch.numbers, training)

        sizes, owners = self._tensor(batch.sizes), torch.from_numpy(batch.owners).to(self._device)
        wanted = self._tensor((batch.energies - batch.totals(self.baseline[batch.numbers])) / unit)
        errors = (-wanted).index_add(0, owners, energies)
        loss = schedule.energy_weight * _huber(errors.square() / sizes, ENERGY_KNEE).mean()
        if derivatives:
            gradient = torch.autograd.grad(energies.sum(), features, create_graph=training)[0]
            forces, virials = Derivatives.apply(gradient, expansion, batch)
            if with_forces.any():
                errors = forces - self._tensor(np.nan_to_num(batch.forces) / unit)
                terms = _huber(errors.square().sum(1), FORCE_KNEE) * self._tensor(with_forces)
                loss = loss + schedule.force_weight * terms.mean()
            if with_stress.any():
                errors = virials - self._tensor(np.nan_to_num(batch.virials) / unit)
                terms = _huber(errors.square().sum((1, 2)) / sizes, FORCE_KNEE) * self._tensor(
                    with_stress
                )
                loss = loss + schedule.stress_weight * terms.mean()
        return loss

    def _energies(
        self, features: torch.Tensor, numbers: np.ndarray, training: bool
    ) -> torch.Tensor:
        *layers, last, linear = self._matrices
        inputs = features @ self._projection
        hidden = torch.cat([inputs, self._one_hot[numbers]], dim=1)
        for layer in layers:
            hidden = torch.nn.functional.silu(torch.addmm(layer[-1], hidden, layer[:-1]))
            if training and (rate := self.schedule.dropout):
                kept = torch.rand(hidden.shape, generator=self._masks) >= rate
                hidden = hidden * kept.to(hidden) / (1 - rate)
        output = torch.addmm(last[-1], hidden, last[:-1])
        return output.addmm(inputs, linear, alpha=LINEAR_SHARE)[:, 0]

    def _tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.from_numpy(np.array(values, dtype=np.float32, order="C")).to(self._device)


class Derivatives(torch.autograd.Function):
    """Forces (N, 3) and virials (S, 3, 3) from ∂E/∂features, by the compiled kernels."""

    @staticmethod
    def forward(context: Any, gradient: torch.Tensor, expansion: Expansion, batch: Batch) -> Any:
        context.expansion, context.batch, context.like = expansion, batch, gradient.new_empty(0)
        by_pair = expansion.pair_gradients(gradient.detach().cpu().numpy())
        forces, virials = forces_and_virials(*batch.pairs, by_pair, len(gradient))
        return tuple(torch.from_numpy(v).to(gradient) for v in (forces, batch.totals(virials)))

    @staticmethod
    def backward(context: Any, *weights: torch.Tensor) -> Any:
        by_force, by_virial = (np.ascontiguousarray(w.cpu().numpy(), dtype=float) for w in weights)
        batch: Batch = context.batch
        shifts = pair_shifts(*batch.pairs, by_force, by_virial[batch.owners])
        changes = torch.from_numpy(context.expansion.feature_changes(shifts))
        return changes.to(context.like), None, None


def _huber(squares: torch.Tensor, knee: float) -> torch.Tensor:
    return (squares + knee**2).sqrt() - knee
