"""The GMP network as torch trains it. Prediction never imports this module."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ase_uq.gmp.expansion import Expansion
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE, Weights
from ase_uq.potentials.training.batches import Batch, joined_batches
from ase_uq.potentials.training.trainer import Outputs
from ase_uq.runtime.devices import torch_device
from ase_uq.structures.neighbors import forces_and_virials, pair_shifts

MAX_FEATURE_BYTES = 1.5 * 2**30


class TorchNetwork:
    """The weights of a model as tensors. It is what `Trainer` calls a `Differentiable`."""

    def __init__(self, model: GMPModel, dropout: float, device: str, seed: int) -> None:
        self._model, self._dropout, self._device = model, dropout, torch_device(device)
        self._masks = torch.Generator().manual_seed(seed)
        weights, self.unit, self.baseline = model.weights, model.weights.unit, model.baseline
        first, *rest = weights.layers
        # The embedding is trained as rows of the first layer, with a one-hot input.
        matrices = [np.vstack([first[:-1], weights.embedding[model.elements], first[-1]]), *rest]
        self.matrices = [
            self._tensor(m).requires_grad_() for m in (*matrices, weights.linear[:, None])
        ]
        self.decaying = [matrix.new_ones((len(matrix), 1)) for matrix in self.matrices]
        for rows in self.decaying[:-1]:
            rows[-1] = 0
        self.decaying[0][model.inputs.descriptor.size :] = 0
        self._one_hot = self._tensor(np.eye(len(model.baseline))[:, model.elements])
        self._projection = self._tensor(model.inputs.projection)

    def outputs(self, batch: Batch, derivatives: bool, training: bool) -> Outputs:
        inputs = self._model.inputs
        if batch.features is None:
            expansion = inputs.expand(batch.numbers, batch.pairs)
            features = self._tensor(expansion.features - inputs.centres[batch.numbers])
        else:
            features = torch.from_numpy(batch.features).to(self._device)
        energies = self._energies(features.requires_grad_(derivatives), batch.numbers, training)
        if not derivatives:
            return energies, None, None
        gradient = torch.autograd.grad(energies.sum(), features, create_graph=training)[0]
        forces, virials = Derivatives.apply(gradient, expansion, batch)
        return energies, forces, virials

    def weights(self) -> Weights:
        first, *rest, linear = (m.detach().cpu().numpy().copy() for m in self.matrices)
        size, embedding = self._model.inputs.descriptor.size, self._model.weights.embedding.copy()
        embedding[self._model.elements] = first[size:-1]
        layers = (np.vstack([first[:size], first[-1]]), *rest)
        return Weights(layers, embedding, linear[:, 0], self.unit)

    def _energies(
        self, features: torch.Tensor, numbers: np.ndarray, training: bool
    ) -> torch.Tensor:
        *layers, last, linear = self.matrices
        inputs = features @ self._projection
        hidden = torch.cat([inputs, self._one_hot[numbers]], dim=1)
        for layer in layers:
            hidden = torch.nn.functional.silu(torch.addmm(layer[-1], hidden, layer[:-1]))
            if training and (rate := self._dropout):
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


def with_features(structures: Sequence[Batch], inputs: InputMap) -> Sequence[Batch]:
    """For training on energies alone: compute the features once, if they fit in memory."""
    if 4 * inputs.descriptor.size * sum(len(s.numbers) for s in structures) > MAX_FEATURE_BYTES:
        return structures
    features: list[np.ndarray] = []
    for chunk in joined_batches(structures):
        centred = inputs.expand(chunk.numbers, chunk.pairs).features - inputs.centres[chunk.numbers]
        features += np.split(centred.astype(np.float32), np.cumsum(chunk.sizes)[:-1])
    return [replace(s, features=own) for s, own in zip(structures, features, strict=True)]
