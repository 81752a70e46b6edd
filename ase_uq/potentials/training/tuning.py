"""The one loop that tunes a pretrained torch network on labelled structures."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from ase_uq.data.example import Example, loss_weights
from ase_uq.errors import AseUqError
from ase_uq.potentials.pulay import DIAGONAL
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.torch_network import TorchNetwork, TorchOutputs, voigt

WEIGHTS = (2.0, 1.0, 0.1)
"""Of energy, forces and stress, unless the user gives others. They are those of `GMPPotential`."""
UNITS = np.array([0.125, 1.0, 0.4])
"""What a weight of 1 gives an energy error over √N, a force error, and a virial error over N."""
SMOOTH = 0.02
"""eV and eV/Å. Errors count by their square up to about this, and then by their size."""
PULL = 0.002
"""The share of the way back to the anchor that the weights go in a step at the full rate."""


class TuningTarget(NamedTuple):
    """A labelled structure of N atoms, as the loop takes it."""

    graph: Any
    numbers: np.ndarray
    energy: float
    """eV."""
    forces: np.ndarray
    """(N, 3) in eV/Å, with NaN where there is no label."""
    virial: np.ndarray | None
    """Voigt (6,) in eV."""
    volume: float
    """Å³."""
    weights: np.ndarray
    """(3,): of the energy, the forces and the virial."""

    @classmethod
    def of(cls, network: TorchNetwork, example: Example, judged: np.ndarray, weights: Any) -> TuningTarget:
        """Only the forces of the ``judged`` atoms (N,) count."""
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
    step = 0
    origins = [own.detach() for own in anchor.tuned().values()] if anchor else []
    groups = [{"params": [own], "share": network.rate_of(name)} for name, own in tuned.items()]
    optimiser = torch.optim.Adam(groups, betas=(0.9, 0.99))
    with torch.enable_grad():
        for step, rate, _ in budget.steps(warm_up=10):
            targets = next(batches)
            outputs = network.forward([own.graph for own in targets], training=True)
            if not (loss := _loss(outputs, targets, network)).isfinite():
                raise AseUqError(f"training diverged at step {step}; lower learning_rate")
            for group in optimiser.param_groups:
                group["lr"] = group["share"] * rate * learning_rate
            loss.backward(inputs=weights)
            torch.nn.utils.clip_grad_norm_(weights, 10.0)
            optimiser.step()
            optimiser.zero_grad()
            for own, origin in zip(weights, origins, strict=False):
                own.detach().lerp_(origin, rate * PULL)
    return step


def _loss(outputs: TorchOutputs, targets: Sequence[TuningTarget], network: TorchNetwork) -> Any:
    """Return the structures' mean of the weighted sizes of their errors."""

    def size(errors: Any) -> Any:
        return (errors.square().sum(dim=-1) + SMOOTH**2).sqrt().mean()

    loss = 0
    counts = [len(own.numbers) for own in targets]
    for index, (own, forces) in enumerate(zip(targets, outputs.forces.split(counts), strict=True)):
        weights = (own.weights * UNITS).tolist()
        count = counts[index]
        energy = outputs.energies[index, None] - (own.energy - network.offsets[own.numbers].sum())
        loss += weights[0] * size(energy / count**0.5)
        if (known := ~np.isnan(own.forces[:, 0])).any():
            loss += weights[1] * size(forces[known] - forces.new_tensor(own.forces[known]))
        if own.virial is not None and outputs.virials is not None:
            slope = own.virial - DIAGONAL * network.pulay.virial(count, own.volume)
            virial = voigt(outputs.virials[index]) - forces.new_tensor(slope)
            loss += weights[2] * size(virial / count)
    return loss / len(targets)
