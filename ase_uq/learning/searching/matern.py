"""The Matérn 5/2 kernel for a Gaussian process whose data are energies and their gradients.

With d the scaled distance between two points and x = √5 d, the kernel is

    k = variance · (1 + x + x²/3) · exp(−x).

A search's `Surrogate` uses it on the closeness of the pairs of atoms, and on Cartesian positions.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse


class Matern:
    """The kernel for L labelled structures, each described by P coordinates.

    ``points`` (L, P) are those coordinates, and ``jacobians`` (L of shape (P, D)) are their
    derivatives by a structure's D degrees of freedom. ``scales`` (P,) are the inverse length
    scales, and ``variance`` is in eV².

    The data have R = L + L·D rows: first all energies, and then the gradient of each label.
    """

    def __init__(
        self,
        points: np.ndarray,
        jacobians: Sequence[sparse.csr_array],
        scales: np.ndarray,
        variance: float,
    ) -> None:
        self.variance = variance
        self._scales = scales
        self._points = points * scales
        self._jacobians = jacobians
        self._stacked_jacobians = sparse.csr_array(sparse.diags(scales) @ sparse.hstack(jacobians))
        """(P, L·D): the Jacobians of the scaled coordinates, side by side."""

    def covariance(self) -> np.ndarray:
        """Return the covariance (R, R) of the rows of the data."""
        points = self._points
        jacobians = self._stacked_jacobians
        count = len(points)
        value, first, second = _kernel(np.linalg.norm(points[:, None] - points, axis=2))
        # projected[a, b] is the vector from point b to point a, times the Jacobian of label a.
        projected = (points @ jacobians).reshape(count, count, -1).swapaxes(0, 1)
        projected = projected[np.arange(count), np.arange(count), None] - projected
        size = projected.shape[2]

        gradient_gradient = (jacobians.T @ jacobians).toarray().reshape(count, size, count, size)
        gradient_gradient *= first[:, None, :, None]
        gradient_gradient += np.einsum("abi,baj->aibj", second[..., None] * projected, projected)
        gradient_energy = (-first[..., None] * projected).swapaxes(1, 2).reshape(-1, count)
        blocks = [
            [value, gradient_energy.T],
            [gradient_energy, gradient_gradient.reshape(count * size, -1)],
        ]
        return self.variance * np.block(blocks)

    def covariance_with(self, point: np.ndarray) -> np.ndarray:
        """Return the covariance (R,) of the energy at a point (P,) with the rows of the data."""
        offsets = point * self._scales - self._points
        value, first, _ = _kernel(np.linalg.norm(offsets, axis=1))
        count = len(offsets)
        diagonal = np.arange(count)
        projected = (offsets @ self._stacked_jacobians).reshape(count, count, -1)
        return self.variance * np.append(value, first[:, None] * projected[diagonal, diagonal])

    def set_weights(self, weights: np.ndarray) -> None:
        """Store the fitted weights (R,) of the rows, which `predict` needs."""
        count = len(self._points)
        self._energy_weights = self.variance * weights[:count]
        by_label = zip(self._jacobians, weights[count:].reshape(count, -1), strict=True)
        in_coordinates = np.array([jacobian @ row for jacobian, row in by_label])
        self._gradient_weights = self.variance * self._scales * in_coordinates

    def predict(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the fitted energy in eV at a point (P,), and its derivatives (P,) there."""
        offsets = point * self._scales - self._points
        value, first, second = _kernel(np.linalg.norm(offsets, axis=1))
        projected = np.einsum("np,np->n", offsets, self._gradient_weights)
        energy = self._energy_weights @ value + first @ projected
        radial = first * self._energy_weights + second * projected
        derivatives = self._scales * (first @ self._gradient_weights - radial @ offsets)
        return energy, derivatives


def _kernel(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the kernel k of unit variance, and the factors f and g of its derivatives.

    For two points that differ by Δ, the derivative by the first point is −f Δ, and the mixed second
    derivative by both is f I − g Δ Δᵀ.
    """
    x = np.sqrt(5) * distances
    decay = np.exp(-x)
    value = (1 + x + x * x / 3) * decay
    first = 5 / 3 * (1 + x) * decay
    second = 25 / 3 * decay
    return value, first, second
