"""The training loop and the loss of the built-in potential.

`Trainer` fits any `Differentiable` model to energies, forces and stresses with the SOAP optimiser
(a variant of Adam), and keeps the best weights. Pretrained torch networks are trained by `tuning`
instead. In shapes, N counts the atoms of a batch and S its structures.
"""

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


@dataclass(frozen=True)
class TrainerSettings:
    """The constants of the training loop and its loss. They were set by hand."""

    warm_up_steps: int = 50
    """Steps over which the learning rate rises from zero."""
    max_loss_ratio: float = 1.25
    """Weights are rejected above this many times the lowest validation loss. A few structures give
    a noisy loss, and its very lowest is often from before the learning rate fell."""
    diverged_loss: float = 1e15
    """A loss this large means that training has diverged."""
    energy_knee: float = 0.01
    """In the model's energy unit. Smaller energy errors count quadratically, larger linearly."""
    force_knee: float = 0.05
    """The same for errors of forces and virials."""
    large_cell_atoms: int = 4
    """The energy error of a structure with n atoms is divided by √n. If the batch has forces and n
    exceeds this, it is divided by n / √this instead. Otherwise the few energies of a batch would
    swamp the forces with noise."""


TRAINING = TrainerSettings()
Outputs = tuple[np.ndarray, np.ndarray | None, np.ndarray | None]
"""The atoms' energies (N,), and if asked for the forces (N, 3) and the virials (S, 3, 3)."""


class Differentiable(Protocol):
    """A model that `Trainer` can fit: it computes its outputs and their gradients itself."""

    unit: float
    """The energy in eV that its outputs are multiples of."""
    baseline: np.ndarray
    """(119,) reference energies in eV, which its outputs leave out."""
    parameters: list[Parameter]

    def outputs(self, batch: TrainingBatch, derivatives: bool, training: bool) -> Outputs:
        """Evaluate a batch, with forces and virials if ``derivatives`` is true."""

    def gradients(self, by_outputs: Outputs) -> list[Any]:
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
        """Take optimiser steps until the budget is spent, with a checkpoint whenever one is due."""
        schedule = self.schedule
        network = self.network
        optimiser = SoapOptimizer(network.parameters, schedule.weight_decay)
        for step, rate, checkpoint in schedule.budget.steps(TRAINING.warm_up_steps):
            loss, slopes = self._loss(next(batches), training=True)
            if not loss < TRAINING.diverged_loss:  # written so that NaN fails too
                raise AseUqError(f"training diverged at step {step}; lower learning_rate")
            optimiser.step(network.gradients(slopes), rate * schedule.learning_rate)
            self._steps = step
            if checkpoint:
                self._checkpoint(step, validation)
                if self._after_checkpoint:
                    self._after_checkpoint(len(self.history), step)

    def _checkpoint(self, step: int, validation: list[TrainingBatch]) -> None:
        """Record the validation loss, and keep the present weights unless it rejects them."""
        record = {"step": float(step)}
        if validation:
            losses = [self._loss(batch, training=False)[0] for batch in validation]
            structure_counts = [len(batch.sizes) for batch in validation]
            record["validation_loss"] = np.average(losses, weights=structure_counts)
            self.schedule.budget.note = f"validation loss {record['validation_loss']:.4f}"
        self.history.append(record)
        losses = [past.get("validation_loss", 0.0) for past in self.history]
        if losses[-1] <= TRAINING.max_loss_ratio * min(losses):
            self.best = self.network.weights()

    def _loss(self, batch: TrainingBatch, training: bool) -> tuple[float, Outputs]:
        """Return the loss and its derivatives by the outputs. Errors are in the network's unit."""
        schedule = self.schedule
        unit = self.network.unit
        with_forces = ~np.isnan(batch.forces[:, 0]) & (schedule.force_weight > 0)
        with_stress = ~np.isnan(batch.virials[:, 0, 0]) & (schedule.stress_weight > 0)
        derivatives = bool(with_forces.any() or with_stress.any())
        energies, forces, virials = self.network.outputs(batch, derivatives, training)
        sizes = batch.sizes.astype(float)
        if with_forces.any():
            sizes = np.maximum(sizes, batch.sizes**2 / TRAINING.large_cell_atoms)

        totals = batch.totals(energies + self.network.baseline[batch.numbers] / unit)
        errors = (totals - batch.energies / unit)[:, None]
        weights = schedule.energy_weight * batch.weights[:, 0]
        energy_loss, by_total = _huber(errors, sizes, weights, TRAINING.energy_knee)
        by_energy = by_total[batch.owners, 0]
        if forces is None or virials is None:
            return energy_loss, (by_energy, None, None)

        errors = np.where(with_forces[:, None], forces - batch.forces / unit, 0)
        weights = schedule.force_weight * batch.weights[batch.owners, 1]
        force_loss, by_force = _huber(errors, 1, weights, TRAINING.force_knee)

        errors = np.where(with_stress[:, None], (virials - batch.virials / unit).reshape(-1, 9), 0)
        weights = schedule.stress_weight * batch.weights[:, 2]
        stress_loss, by_virial = _huber(errors, sizes, weights, TRAINING.force_knee)
        loss = energy_loss + force_loss + stress_loss
        return loss, (by_energy, by_force, by_virial.reshape(-1, 3, 3))


def _huber(
    errors: np.ndarray, sizes: Any, weight: np.ndarray, knee: float
) -> tuple[float, np.ndarray]:
    """Return a pseudo-Huber loss and its derivative by the errors.

    The loss is the mean of weight · (√(|e|² / size + knee²) - knee) over the rows e of ``errors``.
    """
    roots = np.sqrt(np.einsum("ij,ij->i", errors, errors) / sizes + knee**2)
    slopes = errors * (weight / len(errors) / sizes / roots)[:, None]
    return float(np.mean(weight * (roots - knee))), slopes
