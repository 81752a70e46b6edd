"""Fine-tuning a torch network on a few labelled structures."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from ase_uq.errors import AseUqError
from ase_uq.potentials.training.budget import Budget


def fine_tune(
    network: torch.nn.Module,
    forward: Callable[[list[int]], Sequence[torch.Tensor]],
    energies: np.ndarray,
    forces: Sequence[np.ndarray],
    batches: Iterator[list[int]],
    budget: Budget,
    learning_rate: float,
) -> None:
    """Change the network's weights in place.

    ``forward`` gives the energies and forces of the structures with some indices. Their labels are
    ``energies`` (S,) in eV and ``forces``, each (N, 3) in eV/Å with NaN where there is none.
    """
    weights = [tensor for tensor in network.parameters() if tensor.requires_grad]
    optimiser = torch.optim.Adam(weights, amsgrad=True)
    network.train()
    try:
        with torch.enable_grad():
            for step, rate, _ in budget.steps(warm_up=10):
                chosen = next(batches)
                loss = _loss(forward(chosen), energies[chosen], [forces[i] for i in chosen])
                if not loss.isfinite():
                    raise AseUqError(f"training diverged at step {step}; lower learning_rate")
                optimiser.param_groups[0]["lr"] = rate * learning_rate
                loss.backward(inputs=weights)
                torch.nn.utils.clip_grad_norm_(weights, 10.0)
                optimiser.step()
                optimiser.zero_grad()
    finally:
        network.eval()


def _loss(
    outputs: Sequence[torch.Tensor], wanted: np.ndarray, labels: Sequence[np.ndarray]
) -> torch.Tensor:
    """Return the mean length of the force errors, plus the energy error over √N."""
    energies, forces, *_ = outputs
    sizes = energies.new_tensor([len(own) for own in labels])
    loss = 0.3 * ((energies - energies.new_tensor(wanted)).abs() / sizes.sqrt()).mean()
    targets = forces.new_tensor(np.concatenate(labels))
    if (known := ~targets[:, 0].isnan()).any():
        loss = loss + (forces[known] - targets[known]).norm(dim=1).mean()
    return loss
