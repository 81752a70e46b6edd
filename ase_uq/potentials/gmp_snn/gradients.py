"""The built-in model during training: its outputs in float32, and the gradients of a loss on them.

A loss on forces needs a second derivative: how the energy's gradient by the weights changes as the
pair vectors d move along ∂loss/∂(∂E/∂d). So a step is four passes: forward, back, and the
first-order change, or tangent, of each. Written out by hand, that takes a third of the time of
torch's autograd. A name such as ``by_force`` means the derivative by that quantity.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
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
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.neighbors import forces_and_virials, pair_shifts

MAX_FEATURE_BYTES = 1.5 * 2**30
"""The most memory that precomputed features may take."""


@dataclass(frozen=True)
class LearnedInputRates:
    """How the optimiser treats a model with learned inputs. The values were set by hand."""

    radial_rate: float = 1.5
    """The factor on the learning rate for the core of the radial weights."""
    code_rate: float = 0.1
    """The factor on the learning rate for the elements' codes."""
    decay_factor: float = 1.5
    """The factor on the weight decay, since such a model has more freedom."""


LEARNED_RATES = LearnedInputRates()


class ModelInTraining:
    """A trainable copy of a `GMPModel`, which is what `Trainer` calls a `Differentiable`.

    The first matrix has rows for the features, the elements and the bias, and its last column is
    the linear path, which adds the features straight to the energy with the factor `LINEAR_SHARE`.
    The others have their bias as the last row. With learned inputs, the last three `parameters` are
    those of the `RadialWeights`: a code vector for each element, the core that turns two codes into
    radial functions, and the mixing of the resulting channels.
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
        one_hot = np.eye(ELEMENTS)[:, model.elements]
        self._element_inputs = np.c_[one_hot, np.ones(ELEMENTS)]
        """By atomic number: the element's one-hot code, and a 1 for the bias."""
        self._basis: Any = inputs.basis
        self._projection: np.ndarray | None = None
        """The projection of fixed features. It is None if the inputs are learned."""
        if isinstance(inputs, LearnedInputs):
            self._add_radial_parameters(inputs)
        else:
            self._projection = inputs.projection.astype(np.float32)

    def _layer_parameters(self) -> list[Parameter]:
        """Return the network's matrices. Biases and element rows get no weight decay."""
        inputs = self._model.inputs
        weights = self._model.weights
        first, *later = weights.layers
        first = np.vstack([first[:-1], weights.embedding[self._model.elements], first[-1]])
        first = np.c_[first, np.pad(weights.linear, (0, len(first) - inputs.size))]
        decay = LEARNED_RATES.decay_factor if isinstance(inputs, LearnedInputs) else 1
        parameters = []
        for depth, matrix in enumerate([first, *later]):
            decaying_rows = inputs.size if depth == 0 else len(matrix) - 1
            decays = np.arange(len(matrix)) < decaying_rows
            parameters.append(Parameter(matrix, decay * decays[:, None], self._device))
        return parameters

    def _add_radial_parameters(self, inputs: LearnedInputs) -> None:
        """Make the radial weights trainable. They stay on the CPU, where the kernels run."""
        cpu = Arrays("cpu")
        start = inputs.weights
        codes = Parameter(start.codes[:, self._model.elements], 0.0, cpu, LEARNED_RATES.code_rate)
        core = Parameter(start.core, LEARNED_RATES.decay_factor, cpu, LEARNED_RATES.radial_rate)
        mixing = Parameter(start.mixing, 0.0, cpu)
        self.parameters += [codes, core, mixing]
        self._radial = RadialWeights(start.codes.astype(np.float32), core.values, mixing.values)
        self._basis = inputs.basis_of(self._radial, np.float32)

    def outputs(self, batch: TrainingBatch, derivatives: bool, training: bool) -> Outputs:
        """Return the atoms' energies and, with ``derivatives``, the forces and virials.

        All are in multiples of `unit`. The intermediate values are kept for `gradients`.
        """
        self._batch = batch
        self._energy_pass: list[tuple[Any, Any]] = []
        energies = self._forward(self._inputs(batch), derivatives, training)
        if not derivatives:
            return energies, None, None
        self._energy_pass = self._backward(self._device.put(np.ones((len(energies), 1))))
        by_pair = self._expansion.pair_gradients(self._by_features(self._energy_pass[0][0]))
        forces, virials = forces_and_virials(*batch.pairs, by_pair, len(energies))
        virials = batch.totals(virials)
        # The Pulay stress is the constant gap between a DFT code's stress and the strain derivative
        # of its energy.
        if self.pulay:
            added = np.nan_to_num(self.pulay.virial(batch.sizes, batch.volumes)) / self.unit
            virials += added[:, None, None] * np.eye(3)
        return energies, forces, virials

    def _inputs(self, batch: TrainingBatch) -> np.ndarray:
        """Return each atom's row for the first matrix: its features, its element and a 1."""
        features = batch.features
        if features is None:
            self._update_basis()
            self._expansion = self._basis.expand(batch.numbers, batch.pairs)
            features = self._expansion.features - self._centres[batch.numbers]
        columns = [self._projected(features), self._element_inputs[batch.numbers]]
        return np.concatenate(columns, axis=1, dtype=np.float32)

    def _forward(self, inputs: np.ndarray, derivatives: bool, training: bool) -> np.ndarray:
        """Return the atoms' energies, and keep each SiLU's value and first two derivatives."""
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
        return device.get(sums[:, 0] + LINEAR_SHARE * linear)

    def gradients(self, by_outputs: Outputs) -> list[Any]:
        """Turn a loss's derivatives by the last `outputs` into those by the parameters."""
        by_energy, by_force, by_virial = by_outputs
        tangents: list[Any] = []
        curvature_terms: list[Any] = []
        if by_force is not None and by_virial is not None:
            tangents, curvature_terms = self._tangents(by_force, by_virial)
        loss_pass = self._backward(self._device.put(by_energy[:, None]), curvature_terms)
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
            gradients += self._radial_gradients(self._by_features(loss_pass[0][0]), bool(tangents))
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

    def _radial_gradients(self, by_features: np.ndarray, with_forces: bool) -> list[np.ndarray]:
        """Return the loss's derivatives by the codes, the core and the mixing."""
        expansion = self._expansion.whole
        by_pair, by_mixing = expansion.weight_gradients(by_features, with_forces)
        by_codes, by_core = self._radial.gradients(expansion.elements, by_pair)
        return [by_codes[:, self._model.elements], by_core, by_mixing]

    def weights(self) -> GMPModel:
        """Return the model with a copy of the present weights."""
        model = self._model
        size = self._model.inputs.size
        first, *rest = (self._device.get(layer).copy() for layer in self._layers)
        embedding = model.weights.embedding.copy()
        linear = first[:size, -1].copy()
        embedding[model.elements] = first[size:-1, :-1]
        layers = [np.vstack([first[:size, :-1], first[-1, :-1]]), *rest]
        inputs = model.inputs
        if isinstance(inputs, LearnedInputs):
            self._update_basis()
            inputs = replace(inputs, weights=RadialWeights(*map(np.copy, self._radial)))
        weights = Weights(tuple(layers), embedding, linear, self.unit)
        return replace(model, inputs=inputs, weights=weights, pulay=self.pulay)

    def _backward(
        self, by_energy: Any, curvature_terms: Sequence[Any] = ()
    ) -> list[tuple[Any, Any]]:
        """Backpropagate a derivative (N, 1) by the atoms' energies.

        Return, for each matrix, the derivatives by its outputs before and after the SiLU.
        """
        derivatives = [(by_energy, None)]
        for depth in reversed(range(len(self._slopes))):
            by_hidden = derivatives[0][0] @ self._layers[depth + 1][:-1].T
            by_sums = by_hidden * self._slopes[depth]
            if curvature_terms:
                by_sums = by_sums + curvature_terms[depth]
            derivatives.insert(0, (by_sums, by_hidden))
        by_sums, by_hidden = derivatives[0]
        with_linear_path = self._device.library.hstack([by_sums, LINEAR_SHARE * by_energy])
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

    def _update_basis(self) -> None:
        """Pass the optimiser's latest radial weights on to the kernels."""
        if self._projection is None:
            # Only the codes need copying. The core and the mixing are trained in place.
            self._radial.codes[:, self._model.elements] = self.parameters[-3].values
            self._basis.set_mixing(self._radial.mixing)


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
