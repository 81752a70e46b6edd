"""Fitting weights to energies, forces and stress with torch. Prediction never imports this."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch

from ase_uq.errors import AseUqError
from ase_uq.potentials.training.batches import Batch, joined_batches
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.soap_optimizer import SoapOptimizer
from ase_uq.runtime.threads import one_torch_thread

WARM_UP_STEPS = 50
FORCE_KNEE, ENERGY_KNEE = 0.05, 0.01
"""Errors under this share of the energy unit count quadratically, larger ones linearly."""
Outputs = tuple[torch.Tensor, torch.Tensor | None, torch.Tensor | None]
"""The atoms' energies (N,), and if asked for the forces (N, 3) and the virials (S, 3, 3)."""


class Differentiable(Protocol):
    """What can be trained here."""

    unit: float
    """The energy in eV that its outputs are multiples of."""
    baseline: np.ndarray
    """(119,) reference energies in eV, which its outputs leave out."""
    matrices: list[torch.Tensor]
    decaying: list[torch.Tensor]
    """For each matrix, a column that is 1 in the rows with weight decay, and otherwise 0."""

    def outputs(self, batch: Batch, derivatives: bool, training: bool) -> Outputs: ...

    def weights(self) -> Any:
        """Return a copy of the present weights."""


@dataclass(frozen=True)
class Schedule:
    """The budget and the settings of one fit; see `GMPPotential.fit`."""

    budget: Budget
    learning_rate: float
    weight_decay: float
    energy_weight: float
    force_weight: float
    stress_weight: float


class Trainer:
    """Runs one fit. ``best`` always holds the weights with the lowest validation loss so far."""

    def __init__(self, network: Differentiable, schedule: Schedule) -> None:
        self.network, self.schedule, self.best = network, schedule, network.weights()
        self.history: list[dict[str, float]] = []

    def run(self, batches: Iterator[Batch], validation: Sequence[Batch]) -> None:
        """Train until the budget is spent."""
        with one_torch_thread(), torch.enable_grad():
            self._descend(batches, list(joined_batches(validation)))

    def _descend(self, batches: Iterator[Batch], validation: list[Batch]) -> None:
        schedule, matrices = self.schedule, self.network.matrices
        decays = [schedule.weight_decay * rows for rows in self.network.decaying]
        optimiser = SoapOptimizer(matrices, decays)
        for step, rate, checkpoint in schedule.budget.steps(WARM_UP_STEPS):
            loss = self._loss(next(batches), training=True)
            if not loss.isfinite():
                raise AseUqError(f"training diverged at step {step}; lower learning_rate")
            optimiser.step(torch.autograd.grad(loss, matrices), rate * schedule.learning_rate)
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
            self.best = self.network.weights()

    def _loss(self, batch: Batch, training: bool) -> torch.Tensor:
        """Return the loss, with all errors in the network's energy unit (per Å for forces)."""
        schedule, unit = self.schedule, self.network.unit
        with_forces = ~np.isnan(batch.forces[:, 0]) & (schedule.force_weight > 0)
        with_stress = ~np.isnan(batch.virials[:, 0, 0]) & (schedule.stress_weight > 0)
        derivatives = bool(with_forces.any() or with_stress.any())
        energies, forces, virials = self.network.outputs(batch, derivatives, training)

        def tensor(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.nan_to_num(values).astype(np.float32)).to(energies.device)

        sizes, owners = tensor(batch.sizes), torch.from_numpy(batch.owners).to(energies.device)
        wanted = (batch.energies - batch.totals(self.network.baseline[batch.numbers])) / unit
        errors = tensor(-wanted).index_add(0, owners, energies)
        loss = schedule.energy_weight * _huber(errors.square() / sizes, ENERGY_KNEE).mean()
        if forces is not None and with_forces.any():
            squares = (forces - tensor(batch.forces / unit)).square().sum(1)
            terms = _huber(squares, FORCE_KNEE) * tensor(with_forces)
            loss = loss + schedule.force_weight * terms.mean()
        if virials is not None and with_stress.any():
            squares = (virials - tensor(batch.virials / unit)).square().sum((1, 2))
            terms = _huber(squares / sizes, FORCE_KNEE) * tensor(with_stress)
            loss = loss + schedule.stress_weight * terms.mean()
        return loss


def _huber(squares: torch.Tensor, knee: float) -> torch.Tensor:
    return (squares + knee**2).sqrt() - knee
