"""Fitting weights to energies, forces and stress."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ase_uq.errors import AseUqError
from ase_uq.potentials.training.batches import TrainingBatch, joined_batches
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.soap_optimizer import Parameter, SoapOptimizer
from ase_uq.runtime.interrupts import interruptible
from ase_uq.runtime.threads import one_blas_thread

WARM_UP_STEPS = 50
OVERFITTED = 1.25
"""Weights are rejected at this many times the lowest validation loss. A few structures give a noisy
loss, and its very lowest is often from before the learning rate fell."""
FORCE_KNEE, ENERGY_KNEE = 0.05, 0.01
"""Errors under this share of the energy unit count quadratically, larger ones linearly."""
Outputs = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
"""The atoms' energies (N,), and if asked for the forces (N, 3) and the virials (S, 3, 3)."""


class Differentiable(Protocol):
    """What can be trained here."""

    unit: float
    """The energy in eV that its outputs are multiples of."""
    baseline: np.ndarray
    """(119,) reference energies in eV, which its outputs leave out."""
    parameters: list[Parameter]

    def outputs(self, batch: TrainingBatch, derivatives: bool, training: bool) -> Outputs: ...

    def gradients(self, by: Outputs) -> list[Any]:
        """Turn a loss's derivatives by the last `outputs` into those by the parameters."""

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
    """Runs one fit. ``best`` holds the latest weights that the validation set does not reject.

    ``after_checkpoint`` is called with the number of each checkpoint and with its step.
    """

    def __init__(
        self,
        network: Differentiable,
        schedule: Schedule,
        after_checkpoint: Callable[[int, int], None] | None = None,
    ) -> None:
        self._after_checkpoint = after_checkpoint
        self.network = network
        self.schedule = schedule
        self.best = network.weights()
        self.history: list[dict[str, float]] = []
        self._steps = 0

    def run(self, batches: Iterator[TrainingBatch], validation: Sequence[TrainingBatch]) -> None:
        """Train until the budget is spent."""
        with one_blas_thread, np.errstate(all="ignore"):
            try:
                with interruptible():
                    self._descend(batches, list(joined_batches(validation)))
            except KeyboardInterrupt:
                if self._steps and not self.history:  # in a long fit, the first checkpoint is late
                    self._checkpoint(self._steps, [])
                raise

    def _descend(self, batches: Iterator[TrainingBatch], validation: list[TrainingBatch]) -> None:
        schedule = self.schedule
        network = self.network
        optimiser = SoapOptimizer(network.parameters, schedule.weight_decay)
        for step, rate, checkpoint in schedule.budget.steps(WARM_UP_STEPS):
            loss, slopes = self._loss(next(batches), training=True)
            if not loss < 1e15:
                raise AseUqError(f"training diverged at step {step}; lower learning_rate")
            optimiser.step(network.gradients(slopes), rate * schedule.learning_rate)
            self._steps = step
            if checkpoint:
                self._checkpoint(step, validation)
                if self._after_checkpoint:
                    self._after_checkpoint(len(self.history), step)

    def _checkpoint(self, step: int, validation: list[TrainingBatch]) -> None:
        record = {"step": float(step)}
        if validation:
            losses = [self._loss(batch, training=False)[0] for batch in validation]
            record["validation_loss"] = np.average(
                losses, weights=[len(b.sizes) for b in validation]
            )
            self.schedule.budget.note = f"validation loss {record['validation_loss']:.4f}"
        self.history.append(record)
        losses = [past.get("validation_loss", 0.0) for past in self.history]
        if losses[-1] <= OVERFITTED * min(losses):
            self.best = self.network.weights()

    def _loss(self, batch: TrainingBatch, training: bool) -> tuple[float, Outputs]:
        """Return the loss and its derivatives by the outputs. Errors are in the network's unit."""
        schedule = self.schedule
        unit = self.network.unit
        with_forces = ~np.isnan(batch.forces[:, 0]) & (schedule.force_weight > 0)
        with_stress = ~np.isnan(batch.virials[:, 0, 0]) & (schedule.stress_weight > 0)
        derivatives = bool(with_forces.any() or with_stress.any())
        energies, forces, virials = self.network.outputs(batch, derivatives, training)
        errors = batch.totals(energies + self.network.baseline[batch.numbers] / unit)
        errors = (errors - batch.energies / unit)[:, None]
        # Beside forces, the few energies of a batch would swamp them with noise in a large cell.
        sizes = np.maximum(batch.sizes, with_forces.any() * batch.sizes**2 / 4)
        loss, by_energy = _huber(
            errors, sizes, schedule.energy_weight * batch.weights[:, 0], ENERGY_KNEE
        )
        by_energy = by_energy[batch.owners, 0]
        if forces is None or virials is None:
            return loss, (by_energy, None, None)
        errors = np.where(with_forces[:, None], forces - batch.forces / unit, 0)
        of_forces, by_force = _huber(
            errors, 1, schedule.force_weight * batch.weights[batch.owners, 1], FORCE_KNEE
        )
        errors = np.where(with_stress[:, None], (virials - batch.virials / unit).reshape(-1, 9), 0)
        of_stress, by_virial = _huber(
            errors, sizes, schedule.stress_weight * batch.weights[:, 2], FORCE_KNEE
        )
        return loss + of_forces + of_stress, (by_energy, by_force, by_virial.reshape(-1, 3, 3))


def _huber(
    errors: np.ndarray, sizes: Any, weight: np.ndarray, knee: float
) -> tuple[float, np.ndarray]:
    """Return the mean smoothed length of the rows of ``errors`` over √sizes, and its derivative."""
    roots = np.sqrt(np.einsum("ij,ij->i", errors, errors) / sizes + knee**2)
    slopes = errors * (weight / len(errors) / sizes / roots)[:, None]
    return float(np.mean(weight * (roots - knee))), slopes
