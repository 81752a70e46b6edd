"""The trained information bottleneck of `IBUQPotential` in NumPy, so that using it needs no torch.

It evaluates what `ase_uq.ibuq.atomic` trains. Each atom has a code, whose first component is its
scaled energy, and a confidence m that falls to zero outside its element's training features. The
gate passes z = m · code + (1 - m) · noise, and a decoder turns z into standard deviations.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ase_uq.potentials.base import Deviations
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, forces_and_virials


@dataclass(frozen=True)
class GateConstants:
    """The constants of the gate, which must equal those in `ase_uq.ibuq`, where it is trained.

    They are part of the meaning of a saved model.
    """

    logit_offset: float = 5.0
    """Added to the logit of the confidence, so that an untrained gate is open."""
    max_confidence: float = 1 - 1e-4
    """The confidence of a fully open gate."""
    max_code: float = 6.0
    """The learned components of the code are squashed to within ± this."""
    max_log_sigma: float = 3.0
    """The logarithm of (a decoded σ / the RMS training error) is squashed to within ± this."""
    few_features: int = 16
    """With more features than this, the whitened features are damped."""
    feature_damping: float = 0.1
    """The factor by which they are then multiplied before they enter the confidence network."""


GATE = GateConstants()


class Gate:
    """The standard deviations that a trained bottleneck, given by its arrays, gives for a model.

    Atoms are judged in groups: one for each trained element, and a last one, fitted on all atoms,
    for any other element.
    """

    def __init__(self, model: GMPModel, arrays: Mapping[str, np.ndarray]) -> None:
        self._model = model
        self.arrays = dict(arrays)
        group_count = len(model.elements) + 1
        self._groups = np.full(ELEMENTS, group_count - 1)
        self._groups[model.elements] = np.arange(group_count - 1)
        width = len(checked(arrays, "bottleneck.densities.0.mean", (None,)))

        def by_group(name: str, shape: tuple[int, ...]) -> np.ndarray:
            keys = [f"bottleneck.densities.{group}.{name}" for group in range(group_count)]
            return np.array([checked(arrays, key, shape) for key in keys])

        self._means = by_group("mean", (width,))
        self._whitening = by_group("whitening", (width, width))
        self._edges = by_group("edges", (2,))
        """Each group's inner and outer squared distance. The gate is shut beyond the outer."""
        self._energy_scaling = checked(arrays, "levels", (group_count, 2))
        """The mean and the spread of each group's per-atom energies, in eV."""
        self._noise = checked(arrays, "bottleneck.noise", (None, None))
        """(draws, code size): fixed draws, so that the deviations are repeatable."""
        # The latents are the network's last hidden layer. The last row of a layer is its bias.
        latent_width = len(model.weights.layers[-1]) - 1
        self._latent_scaling = checked(arrays, "latent_scaling", (2, latent_width))
        self._usual_errors = checked(arrays, "usual_errors", (2,))
        """The model's training error in an atom's energy (eV) and in a force (eV/Å)."""
        code_size = self._noise.shape[1]
        self._logits = _Perceptron(
            arrays, "bottleneck.logits", width + 1, depth=3, outputs=code_size
        )
        self._encoder = _Perceptron(arrays, "code", latent_width, depth=2, outputs=code_size - 1)
        self._decoder = _Perceptron(arrays, "decoder", code_size, depth=2, outputs=2)

    def deviations(self, numbers: np.ndarray, pairs: Pairs) -> Deviations:
        """Return the standard deviations of one structure about its results with the gate open.

        Atoms share each draw and their σ add up, so k copies of a cell have k times the energy
        deviation.
        """
        groups = self._groups[numbers]
        expansion = self._model.inputs.expand(numbers, pairs)
        output = self._model.network(numbers, expansion.features, True)
        energy_mean, energy_spread = self._energy_scaling[groups].T
        latent_mean, latent_spread = self._latent_scaling
        with one_blas_thread:
            confidence = self._confidence(groups, expansion.features[:, : self._means.shape[1]])
            encoded = self._encoder((output.latents - latent_mean) / latent_spread)
            scaled_energies = (output.energies - energy_mean) / energy_spread
            code = np.column_stack(
                [scaled_energies, GATE.max_code * np.tanh(encoded / GATE.max_code)]
            )
            passed = confidence * np.where(confidence > 0, code, 0)
            z = passed + (1 - confidence) * self._noise[:, None]  # (draws, atoms, code size)
            decoded = self._decoder(z.reshape(-1, z.shape[2]))
            log_sigmas = GATE.max_log_sigma * np.tanh(decoded / GATE.max_log_sigma)
            sigmas = np.exp(log_sigmas) * self._usual_errors
        sigmas = sigmas.reshape(*z.shape[:2], 2)

        # Each variance is what the gate changes in the result, plus what the decoder expects.
        energy_shifts = (z[..., 0] - code[:, 0]) @ energy_spread
        energy_variance = np.mean(energy_shifts**2 + sigmas[..., 0].sum(axis=1) ** 2, keepdims=True)
        gradients = expansion.pair_gradients((1 - confidence[:, :1]) * output.gradient)
        lost_forces = forces_and_virials(*pairs, gradients, len(numbers))[0]
        force_variances = np.mean(lost_forces**2, axis=1) + np.mean(sigmas[..., 1] ** 2, axis=0)
        return Deviations(np.sqrt(energy_variance), np.sqrt(force_variances), confidence[:, 0])

    def _confidence(self, groups: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return how far the gate is open, (atoms, code size), from 0 to 1."""
        whitened = features - self._means[groups]
        for group in set(groups.tolist()):
            whitened[groups == group] = whitened[groups == group] @ self._whitening[group]
        squared_distances = (whitened**2).sum(axis=1)
        inner, outer = self._edges[groups].T
        # This is 1 at the inner edge and 0 at the outer.
        inside = ((outer - squared_distances) / (outer - inner))[:, None]
        width = whitened.shape[1]
        damping = 1.0 if width <= GATE.few_features else GATE.feature_damping
        inputs = np.column_stack([damping * whitened, np.log1p(squared_distances / width)])
        closing = np.log(np.tanh(np.maximum(inside, 0)) + 1e-12)
        logits = self._logits(inputs) + closing + GATE.logit_offset
        # (1 + tanh(x / 2)) / 2 is the logistic function.
        return np.where(inside > 0, GATE.max_confidence * (1 + np.tanh(logits / 2)) / 2, 0.0)


class _Perceptron:
    """A torch ``Sequential`` of ``depth`` linear layers with SiLU between, read from its arrays."""

    def __init__(
        self, arrays: Mapping[str, np.ndarray], name: str, width: int, depth: int, outputs: int
    ) -> None:
        self._layers = []
        for index in range(depth):
            rows = outputs if index == depth - 1 else None
            prefix = f"{name}.{2 * index}"  # torch numbers the activations too
            matrix = checked(arrays, f"{prefix}.weight", (rows, width))
            width = len(matrix)
            bias = checked(arrays, f"{prefix}.bias", (width,))
            self._layers.append((matrix.T.copy(), bias))

    def __call__(self, values: np.ndarray) -> np.ndarray:
        for matrix, bias in self._layers[:-1]:
            half = (values @ matrix + bias) / 2
            values = half + half * np.tanh(half)  # SiLU
        matrix, bias = self._layers[-1]
        return values @ matrix + bias
