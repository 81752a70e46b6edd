"""The reference latents, and how far a structure and its atoms lie from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from ase_uq.runtime.compiling import vectorised
from ase_uq.runtime.threads import in_parts, one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.uncertainty.latent.search import NeighborSearch
from ase_uq.uncertainty.latent.thinning import thinned

ATOMS_PER_ELEMENT = 3000
"""Per-atom references are thinned to this many, so a bar's cost does not grow with the data."""
NEAR = 0.2
"""A near copy of a training structure is this much closer to it than to the second nearest."""
RIDGE = 1e-5
"""Of the mean variance, added in every direction of a Mahalanobis distance."""


class LatentSpace:
    """Standardised latents of the reference structures (their means) and of their atoms.

    ``arrays`` holds, for ``structure`` and for ``atom``, the ``_mean`` and ``_scale`` (D,) that
    standardise a latent, the standardised ``_points`` (n, D), and a ``_floor`` under distances.
    With PCA, ``_axes`` (D, K) takes standardised latents to K components; without, K is 0.
    ``atom_numbers`` gives the element of each atom point.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.arrays = dict(arrays)
        numbers = checked(arrays, "atom_numbers", (None,), "i")
        points = checked(arrays, "atom_points", (len(numbers), None))
        width = len(checked(arrays, "atom_mean", (None,)))
        for level in ("structure", "atom"):
            checked(arrays, f"{level}_mean", (width,))
            checked(arrays, f"{level}_scale", (width,))
            checked(arrays, f"{level}_floor", ())
            axes = checked(arrays, f"{level}_axes", (width, None))
            if not checked(arrays, f"{level}_points", (None, axes.shape[1] or width)).size:
                raise ValueError("there are no reference latents")
        elements, groups = np.unique(numbers, return_inverse=True)
        self.elements = frozenset(elements.tolist())
        self._structures = NeighborSearch(arrays["structure_points"])
        self._atoms = NeighborSearch(points, groups)
        self._groups = np.full(ELEMENTS, len(elements))  # the last is that of all atoms
        self._groups[elements] = np.arange(len(elements))

    @classmethod
    def from_latents(
        cls,
        latents: Sequence[np.ndarray],
        numbers: Sequence[np.ndarray],
        explained_variance: float | None = None,
    ) -> LatentSpace:
        """Build it from each reference structure's latents (N, D) and atomic numbers (N,)."""
        all_numbers = np.concatenate(numbers)
        means = np.array([own.mean(axis=0, dtype=float) for own in latents])
        arrays = _standardised("structure", means, explained_variance) | _standardised(
            "atom", np.concatenate(latents), explained_variance
        )
        elements = np.unique(all_numbers)
        kept = [
            thinned(arrays["atom_points"][all_numbers == z], ATOMS_PER_ELEMENT) for z in elements
        ]
        arrays["atom_points"] = np.concatenate(kept)
        arrays["atom_numbers"] = np.repeat(elements, [len(points) for points in kept])
        usual, _ = _gaps(arrays["structure_points"])
        arrays["structure_floor"] = np.array(0.05 * usual)
        usual, wide = _gaps(arrays["atom_points"])
        # Relaxations give clumps of nearly equal atoms, whose error is not small for all that.
        # Tiny distances there would inflate the quantile, and so every other bar, tenfold.
        arrays["atom_floor"] = np.array(max(0.05 * usual, wide - 3 * usual))
        return cls(arrays)

    def standardised(self, latents: np.ndarray, level: str = "structure") -> np.ndarray:
        """Return latents (n, D) in the units that this level's distances are measured in."""
        scaled = latents - self.arrays[f"{level}_mean"]
        scaled /= self.arrays[f"{level}_scale"]
        if not (axes := self.arrays[f"{level}_axes"]).size:
            return scaled
        with one_blas_thread:
            return scaled @ axes

    def structure_distances(
        self, means: np.ndarray, neighbors: int, device: str = "cpu"
    ) -> np.ndarray:
        """Return the paper's d (S,) of mean latents (S, D), to the nearest references."""
        distances = self._structures.mean_distance(
            self.standardised(means), neighbors, None, device
        )
        return np.maximum(distances, self.arrays["structure_floor"])

    def structure_mahalanobis(self, means: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distances (S,) of mean latents (S, D)."""
        return self._structure_spread(self.standardised(means), np.zeros(len(means), int))

    def copies(self, means: np.ndarray) -> np.ndarray:
        """Mark (S,) the mean latents (S, D) that all but match a training structure's.

        So few as may match by chance count as none.
        """
        points = self.standardised(means)
        gaps = self._structures.mean_distance(points, 1)
        exact = gaps < 0.1 * self.arrays["structure_floor"]
        # Against the spacing just there, since cold structures lie closer than hot ones.
        near = exact | (gaps < NEAR * (2 * self._structures.mean_distance(points, 2) - gaps))
        return near & (exact.mean() > 0.05 or near.mean() > 0.5)

    def atom_distances(
        self, points: np.ndarray, numbers: np.ndarray, neighbors: int, device: str = "cpu"
    ) -> np.ndarray:
        """Return the mean distance (A,) of `standardised` atoms to the nearest of their element.

        An element without references is compared with all atoms.
        """
        groups = self._groups[numbers]
        if groups.max(initial=0) < len(self.elements):
            distances = self._atoms.mean_distance(points, neighbors, groups, device)
        else:
            known = groups < len(self.elements)
            distances = np.empty(len(points))
            distances[known] = self._atoms.mean_distance(points[known], neighbors, groups[known])
            distances[~known] = self._pooled.mean_distance(points[~known], neighbors)
        return np.maximum(distances, self.arrays["atom_floor"])

    def atom_mahalanobis(self, points: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distances (A,) of `standardised` atoms, within their element."""
        return self._atom_spread(points, self._groups[numbers])

    def atom_slopes(self, latents: np.ndarray, numbers: np.ndarray) -> np.ndarray:
        """Return the derivatives (A, D) of `atom_mahalanobis` by the atoms' raw latents."""
        slopes = self._atom_spread.slopes(self.standardised(latents, "atom"), self._groups[numbers])
        axes = self.arrays["atom_axes"]
        return (slopes @ axes.T if axes.size else slopes) / self.arrays["atom_scale"]

    @cached_property
    def _structure_spread(self) -> Mahalanobis:
        return Mahalanobis([self.arrays["structure_points"]])

    @cached_property
    def _atom_spread(self) -> Mahalanobis:
        points = self.arrays["atom_points"]
        numbers = self.arrays["atom_numbers"]
        return Mahalanobis([*(points[numbers == z] for z in sorted(self.elements)), points])

    @cached_property
    def _pooled(self) -> NeighborSearch:
        return NeighborSearch(self.arrays["atom_points"])


def _standardised(
    level: str, points: np.ndarray, explained_variance: float | None
) -> dict[str, np.ndarray]:
    mean = points.mean(axis=0, dtype=float)
    centred = points - mean.astype(points.dtype)
    spread = np.sqrt(np.einsum("ij,ij->j", centred, centred, dtype=float) / len(points))
    # A dimension that hardly varies would otherwise turn rounding noise into distance.
    scale = np.maximum(spread, 1e-3 * spread.mean())
    if spread.max() <= 1e-6 * abs(mean).max():
        scale = np.ones_like(spread)
    scaled = centred / scale.astype(points.dtype)
    axes = np.empty((len(mean), 0))
    if explained_variance is not None:
        variances, vectors = np.linalg.eigh((scaled.T @ scaled).astype(float))
        shares = np.cumsum(variances[::-1].clip(0))
        axes = vectors[:, ::-1][
            :, : np.searchsorted(shares, explained_variance * shares[-1]) + 1
        ].copy()
        scaled = scaled @ axes
    return {
        f"{level}_axes": axes,
        f"{level}_mean": mean,
        f"{level}_scale": scale,
        f"{level}_points": scaled.astype(np.float32),
    }


def _gaps(points: np.ndarray) -> tuple[float, float]:
    """Return the median and the 90th percentile of the gaps between distinct references."""
    sample = points[:: max(1, len(points) // 100)]
    gaps = 2 * NeighborSearch(points).mean_distance(sample, 2)  # the nearest is the point itself
    gaps = gaps[gaps > 1e-4]
    return (float(np.median(gaps)), float(np.quantile(gaps, 0.9))) if len(gaps) else (0.02, 0.02)


class Mahalanobis:
    """One ellipsoid for each of the sets of points (n, D)."""

    def __init__(self, sets: list[np.ndarray]) -> None:
        with one_blas_thread:
            self._centres, self._factors = map(np.array, zip(*map(_ellipsoid, sets), strict=True))

    def __call__(self, queries: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the distance (q,) of each query from its set; it is softened to be at least 1."""
        out = np.empty(len(queries))
        queries = np.ascontiguousarray(queries, dtype=float)
        in_parts(
            lambda at: _distances(queries[at], sets[at], self._centres, self._factors, out[at]),
            len(queries),
            least=1000,
        )
        return out

    def slopes(self, queries: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the derivatives (q, D) of the distances."""
        out = np.empty(queries.shape)
        for own in np.unique(sets):
            along = (queries[sets == own] - self._centres[own]) @ self._factors[own].T
            along /= np.sqrt(1 + (along**2).sum(axis=1, keepdims=True))
            out[sets == own] = along @ self._factors[own]
        return out


def _ellipsoid(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, width = points.shape
    centre = points.mean(axis=0, dtype=float)
    chunks = (part - centre for part in np.array_split(points, 1 + count // 20_000))
    covariance = sum(chunk.T @ chunk for chunk in chunks) / count
    # With few points for their width, some directions look empty only by chance.
    share = RIDGE + min(0.01 * (width / count) ** 2, 0.1)
    ridge = share * np.trace(covariance) / width + 1e-10
    lower = np.linalg.cholesky(covariance + ridge * np.eye(width))
    return centre, np.linalg.inv(lower)


@vectorised
def _distances(
    queries: np.ndarray, sets: np.ndarray, centres: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    offset = np.empty(queries.shape[1])
    for row in range(len(queries)):
        centre = centres[sets[row]]
        factor = factors[sets[row]]
        squared = 1.0
        for axis in range(len(offset)):
            offset[axis] = queries[row, axis] - centre[axis]
        for axis in range(len(offset)):
            along = 0.0
            for other in range(len(offset)):
                along += factor[axis, other] * offset[other]
            squared += along * along
        out[row] = np.sqrt(squared)
