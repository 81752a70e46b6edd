"""The trained bottleneck of `IBUQPotential` in NumPy, so that its bars need no torch.

It evaluates what `ase_uq.ibuq.atomic` trains, from the arrays of that module.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from ase_uq.potentials.base import Deviations
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, forces_and_virials

FIRST_LOGIT, HIGHEST_CONFIDENCE, LARGEST_CODE, FEW_INPUTS = 5.0, 1 - 1e-4, 6.0, 16
"""As in training. They are part of the meaning of a saved model."""


class Gate:
    """The standard deviations that a bottleneck gives for one model."""

    def __init__(self, model: GMPModel, arrays: Mapping[str, np.ndarray]) -> None:
        self._model = model
        self.arrays = dict(arrays)
        count = len(model.elements) + 1
        self._groups = np.full(ELEMENTS, count - 1)
        self._groups[model.elements] = np.arange(count - 1)
        width = len(checked(arrays, "bottleneck.densities.0.mean", (None,)))
        shapes = {"mean": (width,), "whitening": (width, width), "edges": (2,)}
        self._means, self._whitening, self._edges = (
            np.array(
                [checked(arrays, f"bottleneck.densities.{g}.{name}", shape) for g in range(count)]
            )
            for name, shape in shapes.items()
        )
        self._levels = checked(arrays, "levels", (count, 2))
        self._noise = checked(arrays, "bottleneck.noise", (None, None))
        self._scaling = checked(arrays, "latent_scaling", (2, len(model.weights.layers[-1]) - 1))
        self._usual, size = checked(arrays, "usual_errors", (2,)), self._noise.shape[1]
        self._logits = _Perceptron(arrays, "bottleneck.logits", width + 1, 3, size)
        self._code = _Perceptron(arrays, "code", self._scaling.shape[1], 2, size - 1)
        self._decoder = _Perceptron(arrays, "decoder", size, 2, 2)

    def deviations(self, numbers: np.ndarray, pairs: Pairs) -> Deviations:
        """Return those of one structure, from its open-gate results.

        Atoms share each draw and their σ add up, so a k-fold cell has k times the energy deviation.
        """
        groups = self._groups[numbers]
        expansion = self._model.inputs.expand(numbers, pairs)
        output = self._model.network(numbers, expansion.features, True)
        mean, spread = self._levels[groups].T
        with one_blas_thread:
            confidence = self._confidence(groups, expansion.features[:, : self._means.shape[1]])
            others = self._code((output.latents - self._scaling[0]) / self._scaling[1])
            code = np.column_stack(
                [(output.energies - mean) / spread, LARGEST_CODE * np.tanh(others / LARGEST_CODE)]
            )
            z = (
                confidence * np.where(confidence > 0, code, 0)
                + (1 - confidence) * self._noise[:, None]
            )
            sigmas = np.exp(3 * np.tanh(self._decoder(z.reshape(-1, z.shape[2])) / 3)) * self._usual
        sigmas = sigmas.reshape(*z.shape[:2], 2)
        shifts = (z[..., 0] - code[:, 0]) @ spread
        energy = np.mean(shifts**2 + sigmas[..., 0].sum(axis=1) ** 2, keepdims=True)
        gradients = expansion.pair_gradients((1 - confidence[:, :1]) * output.gradient)
        lost = forces_and_virials(*pairs, gradients, len(numbers))[0]
        forces = np.mean(lost**2, axis=1) + np.mean(sigmas[..., 1] ** 2, axis=0)
        return Deviations(np.sqrt(energy), np.sqrt(forces), confidence[:, 0])

    def _confidence(self, groups: np.ndarray, features: np.ndarray) -> np.ndarray:
        white = features - self._means[groups]
        for group in set(groups.tolist()):
            white[groups == group] = white[groups == group] @ self._whitening[group]
        squares = (white**2).sum(axis=1)
        inner, outer = self._edges[groups].T
        width = white.shape[1]
        inside = ((outer - squares) / (outer - inner))[:, None]
        inputs = np.column_stack(
            [(1.0 if width <= FEW_INPUTS else 0.1) * white, np.log1p(squares / width)]
        )
        logits = self._logits(inputs) + np.log(np.tanh(np.maximum(inside, 0)) + 1e-12) + FIRST_LOGIT
        return np.where(inside > 0, HIGHEST_CONFIDENCE * (1 + np.tanh(logits / 2)) / 2, 0.0)


class _Perceptron:
    def __init__(
        self, arrays: Mapping[str, np.ndarray], name: str, width: int, depth: int, outputs: int
    ) -> None:
        self._layers = []
        for index in range(depth):
            shape = outputs if index == depth - 1 else None, width
            width = len(matrix := checked(arrays, f"{name}.{2 * index}.weight", shape))
            self._layers.append(
                (matrix.T.copy(), checked(arrays, f"{name}.{2 * index}.bias", (width,)))
            )

    def __call__(self, values: np.ndarray) -> np.ndarray:
        for matrix, bias in self._layers[:-1]:
            half = (values @ matrix + bias) / 2
            values = half + half * np.tanh(half)  # SiLU
        return values @ self._layers[-1][0] + self._layers[-1][1]
