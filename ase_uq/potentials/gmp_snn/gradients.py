"""The GMP model in training: its outputs in float32, and the gradients of a loss on them.

A loss on forces needs a second derivative. It is the change of the energy's own gradient by the
weights, as the pair vectors move along ∂loss/∂(∂E/∂d). So a step is four passes: forward, back, and
the first-order change of each. Written out, that takes a third of the time of torch's autograd.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs, RadialWeights
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE, Weights
from ase_uq.potentials.training.batches import TrainingBatch, joined_batches
from ase_uq.potentials.training.soap_optimizer import Parameter
from ase_uq.potentials.training.trainer import Outputs
from ase_uq.runtime.devices import Arrays
from ase_uq.structures.neighbors import forces_and_virials, pair_shifts

MAX_FEATURE_BYTES = 1.5 * 2**30
RADIAL_RATE, CODE_RATE = 1.5, 0.1
"""Multiply the learning rate, for the radial weights and for the elements' codes."""
LEARNED_DECAY = 1.5
"""Multiplies the weight decay of a model with learned inputs, which has more freedom."""


class ModelInTraining:
    """It is what `Trainer` calls a `Differentiable`.

    The first matrix has rows for the features, the elements and the bias, and its last column is
    the linear path. The others have their bias as the last row.
    """

    def __init__(self, model: GMPModel, dropout: float, device: str, seed: int) -> None:
        self._model = model
        self._dropout = dropout
        self._masks = np.random.default_rng([seed, 1])
        self._on = Arrays(device)
        inputs = model.inputs
        weights = model.weights
        self.unit = weights.unit
        self.baseline = model.baseline
        size = inputs.size
        self.pulay = model.pulay
        first, *rest = weights.layers
        first = np.vstack([first[:-1], weights.embedding[model.elements], first[-1]])
        matrices = [np.c_[first, np.pad(weights.linear, (0, len(first) - size))], *rest]
        self.parameters: list[Parameter] = []
        share = LEARNED_DECAY if isinstance(inputs, LearnedInputs) else 1
        for matrix in matrices:
            decaying = np.arange(len(matrix)) < (len(matrix) - 1 if self.parameters else size)
            self.parameters.append(Parameter(matrix, share * decaying[:, None], self._on))
        self._layers = [parameter.values for parameter in self.parameters]
        self._centres = inputs.centres.astype(np.float32)
        self._labels = np.c_[np.eye(len(self.baseline))[:, model.elements], np.ones(119)]
        self._basis: Any = inputs.basis
        if isinstance(inputs, LearnedInputs):
            host = Arrays("cpu")
            (codes, core, mixing) = inputs.weights
            self.parameters += [
                Parameter(codes[:, model.elements], 0.0, host, CODE_RATE),
                Parameter(core, LEARNED_DECAY, host, RADIAL_RATE),
                Parameter(mixing, 0.0, host),
            ]
            rest = [parameter.values for parameter in self.parameters[-2:]]
            self._radial = RadialWeights(codes.astype(np.float32), *rest)
            self._basis = inputs.basis_of(self._radial, np.float32)
            self._projection = None
        else:
            self._projection = inputs.projection.astype(np.float32)

    def outputs(self, batch: TrainingBatch, derivatives: bool, training: bool) -> Outputs:
        """Run forward and, for forces and virials, back. `gradients` goes on from here."""
        on = self._on
        self._batch = batch
        self._back = []
        features = batch.features
        if features is None:
            self._follow_weights()
            self._expansion = self._basis.expand(batch.numbers, batch.pairs)
            features = self._expansion.features - self._centres[batch.numbers]
        inputs = np.concatenate(
            [self._projected(features), self._labels[batch.numbers]], 1, dtype="f"
        )
        self._hidden = [on.put(inputs)]
        self._slopes = []
        self._bends = []
        self._layers[0][self._model.inputs.size :, -1] = 0  # the linear path has no bias
        first = self._hidden[0] @ self._layers[0]
        sums = first[:, :-1]
        linear = first[:, -1]
        for layer in self._layers[1:]:
            logistic = 0.5 * on.library.tanh(0.5 * sums) + 0.5
            hidden = sums * logistic
            rest = 1 - logistic
            slope = hidden * rest + logistic
            bend = rest * (slope + logistic) - hidden * rest * logistic if derivatives else 0
            if training and self._dropout:
                kept = on.put(
                    (self._masks.random(sums.shape) >= self._dropout) / (1 - self._dropout)
                )
                hidden = hidden * kept
                slope = slope * kept
                bend = bend * kept
            self._hidden.append(hidden)
            self._slopes.append(slope)
            self._bends.append(bend)
            sums = hidden @ layer[:-1] + layer[-1]
        energies = on.get(sums[:, 0] + LINEAR_SHARE * linear)
        if not derivatives:
            return energies, None, None
        self._back = self._backward(on.put(np.ones((len(energies), 1))))
        by_pair = self._expansion.pair_gradients(self._by_features(self._back[0][0]))
        forces, virials = forces_and_virials(*batch.pairs, by_pair, len(energies))
        virials = batch.totals(virials)
        if self.pulay:
            added = np.nan_to_num(self.pulay.virial(batch.sizes, batch.volumes)) / self.unit
            virials += added[:, None, None] * np.eye(3)
        return energies, forces, virials

    def gradients(self, by: Outputs) -> list[Any]:
        """Turn a loss's derivatives by the last `outputs` into those by the parameters."""
        on = self._on
        batch = self._batch
        size = self._model.inputs.size
        by_energy, by_force, by_virial = by
        changes = []
        bent = []
        if by_force is not None and by_virial is not None:
            shifts = pair_shifts(*batch.pairs, by_force, by_virial[batch.owners])
            changes = [on.put(self._projected(self._expansion.feature_changes(shifts)))]
            sums = (changes[0] @ self._layers[0][:size])[:, :-1]
            for depth, layer in enumerate(self._layers[1:]):
                bent.append(sums * self._bends[depth] * self._back[depth][1])
                changes.append(sums * self._slopes[depth])
                sums = changes[-1] @ layer[:-1]
        back = self._backward(on.put(by_energy[:, None]), bent)
        gradients = []
        for depth, hidden in enumerate(self._hidden):
            gradient = hidden.T @ back[depth][0]
            if changes:
                gradient[: changes[depth].shape[1]] += changes[depth].T @ self._back[depth][0]
            if depth:
                gradient = on.library.vstack([gradient, back[depth][0].sum(0)])
            gradients.append(gradient)
        gradients[0][size:, -1] = 0
        if self._projection is None:
            own = self._expansion.whole
            by_pair, by_mixing = own.weight_gradients(self._by_features(back[0][0]), bool(changes))
            by_codes, by_core = self._radial.gradients(own.elements, by_pair)
            gradients += [by_codes[:, self._model.elements], by_core, by_mixing]
        return gradients

    def weights(self) -> GMPModel:
        """Return the model with a copy of the present weights."""
        model = self._model
        size = self._model.inputs.size
        first, *rest = (self._on.get(layer).copy() for layer in self._layers)
        embedding = model.weights.embedding.copy()
        linear = first[:size, -1].copy()
        embedding[model.elements] = first[size:-1, :-1]
        layers = [np.vstack([first[:size, :-1], first[-1, :-1]]), *rest]
        inputs = model.inputs
        if isinstance(inputs, LearnedInputs):
            self._follow_weights()
            inputs = replace(inputs, weights=RadialWeights(*map(np.copy, self._radial)))
        weights = Weights(tuple(layers), embedding, linear, self.unit)
        return replace(model, inputs=inputs, weights=weights, pulay=self.pulay)

    def _backward(self, seeds: Any, bent: Sequence[Any] = ()) -> list[tuple[Any, Any]]:
        """Return, for each matrix, the derivatives by its outputs and by their activations."""
        back = [(seeds, None)]
        for depth in reversed(range(len(self._slopes))):
            by_hidden = back[0][0] @ self._layers[depth + 1][:-1].T
            by_sums = by_hidden * self._slopes[depth]
            back.insert(0, (by_sums + bent[depth] if bent else by_sums, by_hidden))
        back[0] = self._on.library.hstack([back[0][0], LINEAR_SHARE * seeds]), back[0][1]
        return back

    def _by_features(self, by_first: Any) -> np.ndarray:
        values = self._on.get(by_first @ self._layers[0][: self._model.inputs.size].T)
        return values if self._projection is None else values @ self._projection.T

    def _projected(self, features: np.ndarray) -> np.ndarray:
        if self._projection is None:
            return features
        return features.astype(np.float32, copy=False) @ self._projection

    def _follow_weights(self) -> None:
        if self._projection is None:
            self._radial.codes[:, self._model.elements] = self.parameters[-3].values
            self._basis.reweigh(self._radial.mixing)


def with_features(structures: Sequence[TrainingBatch], inputs: InputMap) -> Sequence[TrainingBatch]:
    """For training on energies alone: compute the features once, if they fit in memory."""
    if 4 * inputs.size * sum(len(s.numbers) for s in structures) > MAX_FEATURE_BYTES:
        return structures
    features: list[np.ndarray] = []
    for chunk in joined_batches(structures):
        centred = inputs.expand(chunk.numbers, chunk.pairs).features - inputs.centres[chunk.numbers]
        features += np.split(centred.astype(np.float32), np.cumsum(chunk.sizes)[:-1])
    return [replace(s, features=own) for s, own in zip(structures, features, strict=True)]
