"""Fine-tuning GemNet-OC on a few labelled structures."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from ase_uq.data.composition import energies_by_element, representative
from ase_uq.data.labels import Example
from ase_uq.errors import AseUqError
from ase_uq.potentials.training.batches import endless_draws
from ase_uq.potentials.training.budget import Budget

if TYPE_CHECKING:
    from ase_uq.potentials.pretrained.gemnet.potential import GemNetOCPotential

OFFSET_SAMPLE = 300


def fine_tune(
    potential: GemNetOCPotential,
    examples: Sequence[Example],
    graphs: Sequence[Any],
    emphasis: Sequence[int],
    budget: Budget,
    batch_size: int,
    learning_rate: float,
) -> None:
    """Change the potential's weights and baseline in place."""
    rng = np.random.default_rng(potential.seed)
    sample = representative([example.atoms.numbers for example in examples], OFFSET_SAMPLE, rng)
    _refit_baseline(potential, [examples[index] for index in sample])
    weights = [tensor for tensor in potential.network.parameters() if tensor.requires_grad]
    optimiser = torch.optim.Adam(weights, amsgrad=True)
    batches = endless_draws(range(len(examples)), emphasis, min(batch_size, len(examples)), rng)
    potential.network.train()
    try:
        with torch.enable_grad():
            for step, rate, _ in budget.steps(warm_up=10):
                chosen = next(batches)
                loss = _loss(potential, [examples[i] for i in chosen], [graphs[i] for i in chosen])
                if not loss.isfinite():
                    raise AseUqError(f"training diverged at step {step}; lower learning_rate")
                optimiser.param_groups[0]["lr"] = rate * learning_rate
                loss.backward(inputs=weights)
                torch.nn.utils.clip_grad_norm_(weights, 10.0)
                optimiser.step()
                optimiser.zero_grad()
    finally:
        potential.network.eval()
    _refit_baseline(potential, [examples[index] for index in sample])


def _refit_baseline(potential: GemNetOCPotential, examples: Sequence[Example]) -> None:
    predictions = potential.predict_all([example.atoms for example in examples])
    left = np.array([e.energy - p.energy for e, p in zip(examples, predictions, strict=True)])
    potential.baseline = potential.baseline + energies_by_element(
        [e.atoms.numbers for e in examples], left
    )


def _loss(
    potential: GemNetOCPotential, examples: Sequence[Example], graphs: Sequence[Any]
) -> torch.Tensor:
    """Return the mean length of the force errors, plus the energy error over √N."""
    energies, forces, _ = potential.forward(graphs)
    wanted, labels = [], []
    for example in examples:
        atoms = example.atoms
        wanted.append(example.energy - potential.baseline[atoms.numbers].sum())
        own = np.full((len(atoms), 3), np.nan) if example.forces is None else example.forces
        labels.append(np.where(potential.judged_atoms(atoms)[:, None], own, np.nan))
    sizes = energies.new_tensor([len(example.atoms) for example in examples])
    loss = 0.3 * ((energies - energies.new_tensor(wanted)).abs() / sizes.sqrt()).mean()
    targets = forces.new_tensor(np.concatenate(labels))
    if (known := ~targets[:, 0].isnan()).any():
        loss = loss + (forces[known] - targets[known]).norm(dim=1).mean()
    return loss
