"""The loop and the loss that fine-tune a pretrained torch network on labelled structures.

`TunedPotential` and `GemNetOCPotential` both train through `fine_tune`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ase_uq.data.example import Example, loss_weights
from ase_uq.errors import AseUqError
from ase_uq.potentials.pulay import DIAGONAL
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.torch_network import TorchNetwork, TorchOutputs, voigt


@dataclass(frozen=True)
class FineTuningSettings:
    """The constants of the fine-tuning loop and its loss. They were set by hand."""

    loss_weights: tuple[float, float, float] = (2.0, 1.0, 0.1)
    """The default weights of energy, forces and stress. They are those of `GMPPotential.fit`."""
    loss_scales: tuple[float, float, float] = (0.125, 1.0, 0.4)
    """Fixed factors on those weights. For N atoms, they apply to the energy error over √N, to the
    force error, and to the virial error over N."""
    knee: float = 0.02
    """eV and eV/Å. Smaller errors count quadratically, and larger ones linearly."""
    anchor_pull: float = 0.002
    """In a step at the full learning rate, the weights move this share of the way back to those of
    the anchor, which is the untuned network."""
    adam_betas: tuple[float, float] = (0.9, 0.99)
    """Adam's decay factors for the mean gradient and the mean squared gradient."""
    warm_up_steps: int = 10
    """Steps over which the learning rate rises from zero."""
    max_gradient_norm: float = 10.0
    """A longer gradient is clipped to this."""


FINE_TUNING = FineTuningSettings()


class TuningTarget(NamedTuple):
    """A labelled structure of N atoms, in the form that `fine_tune` takes."""

    graph: Any
    """The network's input for the structure, from `TorchNetwork.graph`."""
    numbers: np.ndarray
    """(N,) atomic numbers."""
    energy: float
    """eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å, with NaN where there is no label."""
    virial: np.ndarray | None
    """Stress times volume, as Voigt (6,) in eV, or None if there is no label."""
    volume: float
    """Å³."""
    weights: np.ndarray
    """(3,): the weights of the energy, the forces and the virial in the loss."""

    @classmethod
    def of(
        cls, network: TorchNetwork, example: Example, judged: np.ndarray, weights: Any
    ) -> TuningTarget:
        """Convert an example. Only the forces of the atoms in the mask ``judged`` (N,) count.

        ``weights`` (3,) multiply any loss weights that the structure itself states.
        """
        atoms = example.atoms
        forces = np.nan if example.forces is None else example.forces
        return cls(
            network.graph(atoms),
            atoms.numbers,
            example.energy,
            np.where(judged[:, None], forces, np.full(3, np.nan)),
            None if example.stress is None else example.stress * atoms.cell.volume,
            atoms.cell.volume,
            loss_weights(atoms) * weights,
        )


def fine_tune(
    network: TorchNetwork,
    batches: Iterator[list[TuningTarget]],
    budget: Budget,
    learning_rate: float,
    anchor: TorchNetwork | None = None,
) -> int:
    """Change the network's weights in place, and return how many steps the budget allowed.

    Each step also draws the weights back a little to those of the ``anchor``.
    """
    import torch

    tuned = network.tuned()
    weights = list(tuned.values())
    anchor_weights = [tensor.detach() for tensor in anchor.tuned().values()] if anchor else []
    groups = [
        {"params": [tensor], "share": network.rate_of(name)} for name, tensor in tuned.items()
    ]
    optimiser = torch.optim.Adam(groups, betas=FINE_TUNING.adam_betas)
    step = 0
    with torch.enable_grad():
        for step, rate, _ in budget.steps(warm_up=FINE_TUNING.warm_up_steps):
            targets = next(batches)
            outputs = network.forward([target.graph for target in targets], training=True)
            loss = _loss(outputs, targets, network)
            if not loss.isfinite():
                raise AseUqError(f"training diverged at step {step}; lower learning_rate")
            for group in optimiser.param_groups:
                group["lr"] = group["share"] * rate * learning_rate
            loss.backward(inputs=weights)
            torch.nn.utils.clip_grad_norm_(weights, FINE_TUNING.max_gradient_norm)
            optimiser.step()
            optimiser.zero_grad()
            for tensor, anchor_tensor in zip(weights, anchor_weights, strict=False):
                tensor.detach().lerp_(anchor_tensor, rate * FINE_TUNING.anchor_pull)
    return step


def _loss(outputs: TorchOutputs, targets: Sequence[TuningTarget], network: TorchNetwork) -> Any:
    """Return the weighted sum of the energy, force and virial errors, averaged over structures."""
    loss = 0
    atom_counts = [len(target.numbers) for target in targets]
    forces_by_structure = outputs.forces.split(atom_counts)
    for index, (target, forces) in enumerate(zip(targets, forces_by_structure, strict=True)):
        weights = target.weights * FINE_TUNING.loss_scales
        energy_weight, force_weight, stress_weight = weights.tolist()
        atom_count = atom_counts[index]
        energy_label = target.energy - network.offsets[target.numbers].sum()
        energy_error = outputs.energies[index, None] - energy_label
        loss += energy_weight * _smooth_norm(energy_error / atom_count**0.5)
        labelled = ~np.isnan(target.forces[:, 0])
        if labelled.any():
            force_errors = forces[labelled] - forces.new_tensor(target.forces[labelled])
            loss += force_weight * _smooth_norm(force_errors)
        if target.virial is not None and outputs.virials is not None:
            # The Pulay stress is a constant gap between the labels' stress and the slope of their
            # energy. The network is not trained on it.
            pulay_virial = DIAGONAL * network.pulay.virial(atom_count, target.volume)
            virial_label = target.virial - pulay_virial
            virial_error = voigt(outputs.virials[index]) - forces.new_tensor(virial_label)
            loss += stress_weight * _smooth_norm(virial_error / atom_count)
    return loss / len(targets)


def _smooth_norm(errors: Any) -> Any:
    """Return the mean of √(|e|² + knee²) over the vectors e along the last axis."""
    return (errors.square().sum(dim=-1) + FINE_TUNING.knee**2).sqrt().mean()
