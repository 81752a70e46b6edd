"""A Matérn kernel on any coordinates of a structure, with energies and gradients as its data."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy import sparse


class Matern:
    """For L labels at ``points`` (L, P), each with its Jacobian (P, D) by the degrees of freedom.

    ``scales`` (P,) are the inverse lengths, and ``variance`` is in eV². Its R = L + L D rows are
    all energies, and then all gradients.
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
        self._stacked = sparse.csr_array(sparse.diags(scales) @ sparse.hstack(jacobians))

    def covariance(self) -> np.ndarray:
        """Return (R, R)."""
        points = self._points
        count = len(self._points)
        value, first, second = _kernel(np.linalg.norm(points[:, None] - points, axis=2))
        # along[a, b] is the Jacobian of label a, applied to the way from b to a.
        along = (points @ self._stacked).reshape(count, count, -1).swapaxes(0, 1)
        along = along[np.arange(count), np.arange(count), None] - along
        size = along.shape[2]
        both = (self._stacked.T @ self._stacked).toarray().reshape(count, size, count, size)
        both *= first[:, None, :, None]
        both += np.einsum("abi,baj->aibj", second[..., None] * along, along)
        mixed = (-first[..., None] * along).swapaxes(1, 2).reshape(-1, count)
        blocks = [[value, mixed.T], [mixed, both.reshape(count * size, -1)]]
        return self.variance * np.block(blocks)

    def covariance_with(self, point: np.ndarray) -> np.ndarray:
        """Return that of the energy at a point (P,) with the rows: (R,)."""
        gaps = point * self._scales - self._points
        value, first, _ = _kernel(np.linalg.norm(gaps, axis=1))
        own = np.arange(len(gaps))
        along = (gaps @ self._stacked).reshape(len(gaps), len(gaps), -1)[own, own]
        return self.variance * np.append(value, first[:, None] * along)

    def take(self, weights: np.ndarray) -> None:
        """Take the fitted weights (R,) of the rows."""
        count = len(self._points)
        self._of_energies = self.variance * weights[:count]
        by_label = zip(self._jacobians, weights[count:].reshape(count, -1), strict=True)
        self._of_slopes = self.variance * self._scales * np.array([a @ b for a, b in by_label])

    def at(self, point: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the fitted energy in eV at a point (P,), and its derivatives (P,)."""
        gaps = point * self._scales - self._points
        value, first, second = _kernel(np.linalg.norm(gaps, axis=1))
        along = np.einsum("np,np->n", gaps, self._of_slopes)
        inward = first * self._of_energies + second * along
        energy = self._of_energies @ value + first @ along
        return energy, self._scales * (first @ self._of_slopes - inward @ gaps)


def _kernel(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return k, and the f and g of its derivatives: -f·Δ by one point, f - g·ΔΔ by both."""
    x = np.sqrt(5) * distances
    fall = np.exp(-x)
    return (1 + x + x * x / 3) * fall, 5 / 3 * (1 + x) * fall, 25 / 3 * fall
