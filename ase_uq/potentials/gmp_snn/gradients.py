"""The built-in model during training: its outputs in float32, and the gradients of a loss on them.

A loss on forces needs a second derivative: how the energy's gradient by the weights changes as the
pair vectors d move along ∂loss/∂(∂E/∂d). So a step is four passes: forward, back, and the
first-order change, or tangent, of each. Written out by hand, that takes a third of the time of
torch's autograd. A name such as ``by_force`` means the derivative by that quantity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ase_uq.potentials.coulomb import Coulomb
from ase_uq.potentials.gmp_snn.charges import (
    ChargedMolecules,
    FixedCharges,
    LearnedCharges,
    Molecules,
)
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.learned_inputs import LearnedInputs
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE, Weights
from ase_uq.potentials.gmp_snn.parting import whole_charge_slopes
from ase_uq.potentials.gmp_snn.trained_inputs import LEARNED_RATES, TrainedInputs
from ase_uq.potentials.training.batches import TrainingBatch, joined_batches
from ase_uq.potentials.training.soap_optimizer import Parameter
from ase_uq.potentials.training.trainer import Outputs
from ase_uq.runtime.devices import Arrays
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import forces_and_virials, pair_shifts

MAX_FEATURE_BYTES = 1.5 * 2**30
"""The most memory that precomputed features may take."""


class ModelInTraining:
    """A trainable copy of a `GMPModel`, which is what `Trainer` calls a `Differentiable`.

    The first matrix has rows for the features, the elements, any inputs of the state, and the bias.
    Its last column is the linear path, which adds the features straight to the energy with the
    factor `LINEAR_SHARE`. The others have their bias as the last row. The last matrix has a column
    for the energy, and one for any learned charges. The further `parameters` are those of any
    `TrainedInputs`.
    """

    def __init__(self, model: GMPModel, dropout: float, device: str, seed: int) -> None:
        self._model = model
        self._dropout = dropout
        self._dropout_rng = np.random.default_rng([seed, 1])
        self._device = Arrays(device)
        self.unit = model.weights.unit
        self.baseline = model.baseline
        self.pulay = model.pulay
        self.parameters = self._layer_parameters()
        self._layers = [parameter.values for parameter in self.parameters]
        inputs = model.inputs
        self._centres = inputs.centres.astype(np.float32)
        self._one_hot = np.eye(ELEMENTS)[:, model.elements]
        self._basis: Any
        self._projection: np.ndarray | None = None
        """The projection of fixed features. It is None if the inputs are learned."""
        if isinstance(inputs, LearnedInputs):
            self._basis = TrainedInputs(inputs, model.elements)
            self.parameters += self._basis.parameters
        else:
            self._basis = inputs.basis
            self._projection = inputs.projection.astype(np.float32)
        self._molecules: ChargedMolecules | None = None
        """The learned charges of the last batch."""

    def _layer_parameters(self) -> list[Parameter]:
        """Return the network's matrices. Biases and element rows get no weight decay."""
        model = self._model
        inputs = model.inputs
        weights = model.weights
        first, *later = weights.layers
        state_rows = model.states.weights[model.elements] if model.states else ()
        first = np.vstack([first[:-1], weights.embedding[model.elements], *state_rows, first[-1]])
        if isinstance(model.charges, LearnedCharges):
            later[-1] = np.c_[later[-1], model.charges.readout]
        first = np.c_[first, np.pad(weights.linear, (0, len(first) - inputs.size))]
        decay = LEARNED_RATES.decay_factor if isinstance(inputs, LearnedInputs) else 1
        parameters = []
        for depth, matrix in enumerate([first, *later]):
            decaying_rows = inputs.size if depth == 0 else len(matrix) - 1
            decays = np.arange(len(matrix)) < decaying_rows
            parameters.append(Parameter(matrix, decay * decays[:, None], self._device))
        return parameters

    def outputs(self, batch: TrainingBatch, derivatives: bool, training: bool) -> Outputs:
        """Return the atoms' energies and, with ``derivatives``, the forces and virials.

        All are in multiples of `unit`. The intermediate values are kept for `gradients`.
        """
        self._batch = batch
        self._is_training = training
        self._energy_pass: list[tuple[Any, Any]] = []
        last_layer = self._forward(self._inputs(batch), derivatives, training)
        coulomb, self._energy_by_outputs = self._long_range(batch, last_layer)
        energies = last_layer[:, 0]
        if self._model.states:
            energies = energies + batch.shares @ self._model.states.energies / self.unit
        if coulomb:
            energies = energies + coulomb.energies / self.unit
        if not derivatives:
            return energies, None, None
        self._energy_pass = self._backward(self._device.put(self._energy_by_outputs))
        by_pair = self._expansion.pair_gradients(self._by_features(self._energy_pass[0][0]))
        forces, virials = forces_and_virials(*batch.pairs, by_pair, len(energies))
        virials = batch.totals(virials)
        if coulomb:
            forces += coulomb.forces / self.unit
            virials += coulomb.virials / self.unit
        # The Pulay stress is the constant gap between a DFT code's stress and the strain derivative
        # of its energy.
        if self.pulay:
            added = np.nan_to_num(self.pulay.virial(batch.sizes, batch.volumes)) / self.unit
            virials += added[:, None, None] * np.eye(3)
        return energies, forces, virials

    def _long_range(
        self, batch: TrainingBatch, outputs: np.ndarray
    ) -> tuple[Coulomb | None, np.ndarray]:
        """Return any Coulomb energy, and the derivative of the energy by the network's outputs."""
        by_outputs = np.ones(outputs.shape)
        charges = self._model.charges
        if charges is None:
            return None, by_outputs
        if isinstance(charges, FixedCharges):
            assert batch.coulomb is not None
            return batch.coulomb, by_outputs
        positions = np.concatenate([atoms.positions for atoms in batch.frames])
        molecules = Molecules(positions, batch.sizes, batch.total_charges, self._model.cloud_width)
        self._molecules = ChargedMolecules(molecules, outputs[:, 1])
        by_outputs[:, 1] = self._molecules.by_outputs / self.unit
        no_virials = np.zeros((len(batch.sizes), 3, 3))
        return Coulomb(self._molecules.energies, self._molecules.forces, no_virials), by_outputs

    def _inputs(self, batch: TrainingBatch) -> np.ndarray:
        """Return each atom's row for the first matrix: its features, element and state, and a 1."""
        features = batch.features
        if features is None:
            self._expansion = self._basis.expand(batch.numbers, batch.pairs)
            features = self._expansion.features - self._centres[batch.numbers]
        one_hot = self._one_hot[batch.numbers]
        columns = [self._projected(features), one_hot]
        if self._model.states:
            by_element = one_hot[:, :, None] * batch.shares[:, None]
            columns.append(self._model.states.usual_size * by_element.reshape(len(one_hot), -1))
        columns.append(np.ones((len(one_hot), 1)))
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def _forward(self, inputs: np.ndarray, derivatives: bool, training: bool) -> np.ndarray:
        """Return the outputs (N, 1 or 2), and keep each SiLU's value and two derivatives."""
        device = self._device
        self._activations = [device.put(inputs)]
        self._slopes = []
        self._curvatures = []
        self._layers[0][self._model.inputs.size :, -1] = 0  # the linear path has no bias
        first = self._activations[0] @ self._layers[0]
        sums = first[:, :-1]
        linear = first[:, -1]
        for layer in self._layers[1:]:
            logistic = 0.5 * device.library.tanh(0.5 * sums) + 0.5
            hidden = sums * logistic
            rest = 1 - logistic
            slope = hidden * rest + logistic
            curvature = rest * (slope + logistic) - hidden * rest * logistic if derivatives else 0
            if training and self._dropout:
                kept = self._dropout_rng.random(sums.shape) >= self._dropout
                mask = device.put(kept / (1 - self._dropout))
                hidden = hidden * mask
                slope = slope * mask
                curvature = curvature * mask
            self._activations.append(hidden)
            self._slopes.append(slope)
            self._curvatures.append(curvature)
            sums = hidden @ layer[:-1] + layer[-1]
        sums[:, 0] += LINEAR_SHARE * linear
        return device.get(sums)

    def gradients(self, by_outputs: Outputs) -> list[Any]:
        """Turn a loss's derivatives by the last `outputs` into those by the parameters."""
        by_energy, by_force, by_virial = by_outputs
        tangents: list[Any] = []
        curvature_terms: list[Any] = []
        # All atoms of a structure have the same ``by_energy``, so it passes through the charges.
        by_last_layer = by_energy[:, None] * self._energy_by_outputs
        if by_force is not None and by_virial is not None:
            tangents, curvature_terms = self._tangents(by_force, by_virial)
            if self._molecules:
                output_changes = self._device.get(tangents[-1] @ self._layers[-1][:-1, 1])
                # A force is minus a gradient, so the atoms move against ``by_force``.
                changes = self._molecules.changes_of_derivative(output_changes, -by_force)
                by_last_layer[:, 1] += changes / self.unit
        if self._molecules and self._is_training:
            by_charges = whole_charge_slopes(self._batch, self._molecules.charges)
            by_last_layer[:, 1] += self._molecules.through_charges(by_charges)
        loss_pass = self._backward(self._device.put(by_last_layer), curvature_terms)
        gradients = []
        for depth, activations in enumerate(self._activations):
            by_sums = loss_pass[depth][0]
            gradient = activations.T @ by_sums
            if tangents:
                tangent = tangents[depth]
                gradient[: tangent.shape[1]] += tangent.T @ self._energy_pass[depth][0]
            if depth > 0:  # append the row of the bias
                gradient = self._device.library.vstack([gradient, by_sums.sum(0)])
            gradients.append(gradient)
        gradients[0][self._model.inputs.size :, -1] = 0  # the linear path has no bias
        if self._projection is None:
            by_features = self._by_features(loss_pass[0][0])
            gradients += self._basis.gradients(self._expansion, by_features, bool(tangents))
        return gradients

    def _tangents(self, by_force: np.ndarray, by_virial: np.ndarray) -> tuple[list[Any], list[Any]]:
        """Follow a move of the pair vectors along ∂loss/∂(∂E/∂d) through the network.

        Return the first-order change of each matrix's inputs, and the terms that the curvature of
        each SiLU adds to the backward pass.
        """
        batch = self._batch
        shifts = pair_shifts(*batch.pairs, by_force, by_virial[batch.owners])
        tangents = [self._device.put(self._projected(self._expansion.feature_changes(shifts)))]
        curvature_terms = []
        sums = (tangents[0] @ self._layers[0][: self._model.inputs.size])[:, :-1]
        for depth, layer in enumerate(self._layers[1:]):
            curvature_terms.append(sums * self._curvatures[depth] * self._energy_pass[depth][1])
            tangents.append(sums * self._slopes[depth])
            sums = tangents[-1] @ layer[:-1]
        return tangents, curvature_terms

    def weights(self) -> GMPModel:
        """Return the model with a copy of the present weights."""
        model = self._model
        size = self._model.inputs.size
        first, *rest = (self._device.get(layer).copy() for layer in self._layers)
        embedding = model.weights.embedding.copy()
        linear = first[:size, -1].copy()
        element_rows, state_rows = np.split(first[size:-1, :-1], [len(model.elements)])
        embedding[model.elements] = element_rows
        states = model.states
        if states:
            states = replace(states, weights=states.weights.copy())
            states.weights[model.elements] = np.split(state_rows, len(model.elements))
        charges = model.charges
        if isinstance(charges, LearnedCharges):
            charges = LearnedCharges(rest[-1][:, 1].astype(float))
            rest[-1] = rest[-1][:, :1].copy()
        layers = [np.vstack([first[:size, :-1], first[-1, :-1]]), *rest]
        inputs = self._basis.result() if self._projection is None else model.inputs
        weights = Weights(tuple(layers), embedding, linear, self.unit)
        return replace(
            model, inputs=inputs, weights=weights, pulay=self.pulay, states=states, charges=charges
        )

    def _backward(
        self, by_outputs: Any, curvature_terms: Sequence[Any] = ()
    ) -> list[tuple[Any, Any]]:
        """Backpropagate a derivative by the network's outputs, of which the energy is the first.

        Return, for each matrix, the derivatives by its outputs before and after the SiLU.
        """
        derivatives = [(by_outputs, None)]
        for depth in reversed(range(len(self._slopes))):
            by_hidden = derivatives[0][0] @ self._layers[depth + 1][:-1].T
            by_sums = by_hidden * self._slopes[depth]
            if curvature_terms:
                by_sums = by_sums + curvature_terms[depth]
            derivatives.insert(0, (by_sums, by_hidden))
        by_sums, by_hidden = derivatives[0]
        with_linear_path = self._device.library.hstack([by_sums, LINEAR_SHARE * by_outputs[:, :1]])
        derivatives[0] = (with_linear_path, by_hidden)
        return derivatives

    def _by_features(self, by_first: Any) -> np.ndarray:
        """Turn a derivative by the first matrix's outputs into that by the features."""
        values = self._device.get(by_first @ self._layers[0][: self._model.inputs.size].T)
        return values if self._projection is None else values @ self._projection.T

    def _projected(self, features: np.ndarray) -> np.ndarray:
        if self._projection is None:
            return features
        return features.astype(np.float32, copy=False) @ self._projection


def with_features(structures: Sequence[TrainingBatch], inputs: InputMap) -> Sequence[TrainingBatch]:
    """Return the structures with precomputed features, if those fit in memory."""
    atom_count = sum(len(structure.numbers) for structure in structures)
    if np.dtype(np.float32).itemsize * inputs.size * atom_count > MAX_FEATURE_BYTES:
        return structures
    features: list[np.ndarray] = []
    for chunk in joined_batches(structures):
        centred = inputs.expand(chunk.numbers, chunk.pairs).features - inputs.centres[chunk.numbers]
        features += np.split(centred.astype(np.float32), np.cumsum(chunk.sizes)[:-1])
    return [
        replace(structure, features=values)
        for structure, values in zip(structures, features, strict=True)
    ]
