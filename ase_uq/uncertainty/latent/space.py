"""The latent vectors of the training set, and how far new structures and atoms lie from them.

A potential gives each atom a latent vector, and a structure's latent is the mean over its atoms.
Two distances are measured, for structures and for atoms: the mean distance to the nearest training
latents, and the Mahalanobis distance. In shapes, S counts structures, A all their atoms, and D the
dimensions of a latent.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ase_uq.runtime.compiling import vectorised
from ase_uq.runtime.threads import in_parts, one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.uncertainty.latent.search import NeighborSearch
from ase_uq.uncertainty.latent.thinning import thinned


@dataclass(frozen=True)
class SpaceChoices:
    """How the training latents are stored and standardised. All were set by hand.

    A gap is the distance from a training latent to its nearest neighbour, in standardised units.
    """

    atoms_per_element: int = 3000
    """Training atoms are thinned to this many, so that a bar's cost does not grow with the data."""
    least_relative_spread: float = 1e-3
    """Floor on a dimension's spread, as a share of the mean, so that noise is no distance."""
    constant_spread: float = 1e-6
    """Latents that spread by less than this share of their size are constant, and not scaled."""
    floor_share: float = 0.05
    """No distance counts as less than this share of the median gap, so that no bar is zero."""
    wide_gap_quantile: float = 0.9
    """The quantile of the gaps that stands for the spacing between clumps of atoms."""
    clump_gaps: float = 3
    """The floor for atoms is at least that spacing, less this many median gaps."""
    gap_sample: int = 100
    """About the number of latents whose gaps are measured."""
    duplicate_gap: float = 1e-4
    """A smaller gap lies between duplicates, and is ignored."""
    default_gap: float = 0.02
    """The gap that is assumed if all latents are duplicates."""


@dataclass(frozen=True)
class CopyLimits:
    """When structures count as copies of training structures. All were set by hand."""

    exact_distance: float = 0.1
    """An exact copy is nearer than this share of the floor on distances."""
    near_ratio: float = 0.2
    """A near copy's distance is under this share of that to the second nearest structure."""
    exact_by_chance: float = 0.05
    """Up to this share of a set may be exact copies by chance."""
    near_by_chance: float = 0.5
    """Up to this share of a set may be near copies by chance."""


@dataclass(frozen=True)
class MahalanobisChoices:
    """How a covariance is regularised and applied. All were set by hand.

    The ridge is a share of the mean variance, which is added in every direction.
    """

    ridge: float = 1e-5
    """The share that is always added."""
    small_sample_ridge: float = 0.01
    """This times (dimensions / points)² is added too, as few points miss directions by chance."""
    largest_small_sample_ridge: float = 0.1
    """The most that a small sample adds."""
    least_variance: float = 1e-10
    """An absolute variance that is added too, so that identical points have an inverse."""
    points_per_chunk: int = 20_000
    """The covariance is summed over chunks of this size, which bounds the memory."""
    queries_per_thread: int = 1000
    """Fewest queries that are worth a thread."""


SPACE = SpaceChoices()
COPIES = CopyLimits()
MAHALANOBIS = MahalanobisChoices()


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
        means = np.array([rows.mean(axis=0, dtype=float) for rows in latents])
        arrays = _level_arrays("structure", means, explained_variance)
        arrays |= _level_arrays("atom", np.concatenate(latents), explained_variance)
        elements = np.unique(all_numbers)
        kept = [
            thinned(arrays["atom_points"][all_numbers == z], SPACE.atoms_per_element)
            for z in elements
        ]
        arrays["atom_points"] = np.concatenate(kept)
        arrays["atom_numbers"] = np.repeat(elements, [len(points) for points in kept])
        usual, _ = _gaps(arrays["structure_points"])
        arrays["structure_floor"] = np.array(SPACE.floor_share * usual)
        usual, wide = _gaps(arrays["atom_points"])
        # Relaxations give clumps of nearly equal atoms, whose errors are still not small.
        # Tiny distances there would inflate the quantile, and so every other bar, tenfold.
        between_clumps = wide - SPACE.clump_gaps * usual
        arrays["atom_floor"] = np.array(max(SPACE.floor_share * usual, between_clumps))
        return cls(arrays)

    def standardised(self, latents: np.ndarray, level: str = "structure") -> np.ndarray:
        """Return latents (n, D) in the units of distances, for the level "structure" or "atom"."""
        scaled = latents - self.arrays[f"{level}_mean"]
        scaled /= self.arrays[f"{level}_scale"]
        axes = self.arrays[f"{level}_axes"]
        if not axes.size:
            return scaled
        with one_blas_thread:
            return scaled @ axes

    def structure_distances(
        self, means: np.ndarray, neighbors: int, device: str = "cpu"
    ) -> np.ndarray:
        """Return the mean distance (S,) of mean latents (S, D) to the nearest training ones.

        This is the latent distance d of Hu et al., arXiv:2208.08337.
        """
        distances = self._structures.mean_distance(
            self.standardised(means), neighbors, None, device
        )
        return np.maximum(distances, self.arrays["structure_floor"])

    def structure_mahalanobis(self, means: np.ndarray) -> np.ndarray:
        """Return the Mahalanobis distances (S,) of mean latents (S, D)."""
        return self._structure_spread(self.standardised(means), np.zeros(len(means), int))

    def copies(self, means: np.ndarray) -> np.ndarray:
        """Return the mask (S,) of the mean latents (S, D) that nearly equal a training latent.

        If so few match that it may be chance, none is marked.
        """
        points = self.standardised(means)
        nearest = self._structures.mean_distance(points, 1)
        # The search gives the mean of the two nearest distances.
        second_nearest = 2 * self._structures.mean_distance(points, 2) - nearest
        exact = nearest < COPIES.exact_distance * self.arrays["structure_floor"]
        # The local spacing is the yardstick, since cold structures lie closer than hot ones.
        near = exact | (nearest < COPIES.near_ratio * second_nearest)
        beyond_chance = exact.mean() > COPIES.exact_by_chance or near.mean() > COPIES.near_by_chance
        return near & beyond_chance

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
        """One ellipsoid for each element in order, and a last one for all atoms."""
        points = self.arrays["atom_points"]
        numbers = self.arrays["atom_numbers"]
        return Mahalanobis([*(points[numbers == z] for z in sorted(self.elements)), points])

    @cached_property
    def _pooled(self) -> NeighborSearch:
        """The search among the training atoms of all elements together."""
        return NeighborSearch(self.arrays["atom_points"])


def _level_arrays(
    level: str, points: np.ndarray, explained_variance: float | None
) -> dict[str, np.ndarray]:
    """Standardise the points (n, D) of one level, and return their arrays for `LatentSpace`."""
    mean = points.mean(axis=0, dtype=float)
    centred = points - mean.astype(points.dtype)
    spread = np.sqrt(np.einsum("ij,ij->j", centred, centred, dtype=float) / len(points))
    # A dimension that hardly varies would otherwise turn rounding noise into distance.
    scale = np.maximum(spread, SPACE.least_relative_spread * spread.mean())
    if spread.max() <= SPACE.constant_spread * abs(mean).max():
        scale = np.ones_like(spread)
    scaled = centred / scale.astype(points.dtype)
    axes = np.empty((len(mean), 0))
    if explained_variance is not None:
        variances, vectors = np.linalg.eigh((scaled.T @ scaled).astype(float))
        cumulative = np.cumsum(variances[::-1].clip(0))
        components = np.searchsorted(cumulative, explained_variance * cumulative[-1]) + 1
        axes = vectors[:, ::-1][:, :components].copy()
        scaled = scaled @ axes
    return {
        f"{level}_axes": axes,
        f"{level}_mean": mean,
        f"{level}_scale": scale,
        f"{level}_points": scaled.astype(np.float32),
    }


def _gaps(points: np.ndarray) -> tuple[float, float]:
    """Return the median gap and a wide gap between distinct neighbouring points."""
    sample = points[:: max(1, len(points) // SPACE.gap_sample)]
    gaps = 2 * NeighborSearch(points).mean_distance(sample, 2)  # the nearest is the point itself
    gaps = gaps[gaps > SPACE.duplicate_gap]
    if not len(gaps):
        return SPACE.default_gap, SPACE.default_gap
    return float(np.median(gaps)), float(np.quantile(gaps, SPACE.wide_gap_quantile))


class Mahalanobis:
    """Mahalanobis distances from each of several sets of points (n, D).

    The distance is softened to √(1 + (x - μ)ᵀ C⁻¹ (x - μ)), for a set's mean μ and covariance C.
    """

    def __init__(self, sets: list[np.ndarray]) -> None:
        with one_blas_thread:
            self._centres, self._factors = map(np.array, zip(*map(_ellipsoid, sets), strict=True))

    def __call__(self, queries: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the distances (q,) of queries (q, D), each from the set with its index."""
        out = np.empty(len(queries))
        queries = np.ascontiguousarray(queries, dtype=float)
        in_parts(
            lambda part: _distances(
                queries[part], sets[part], self._centres, self._factors, out[part]
            ),
            len(queries),
            least=MAHALANOBIS.queries_per_thread,
        )
        return out

    def slopes(self, queries: np.ndarray, sets: np.ndarray) -> np.ndarray:
        """Return the derivatives (q, D) of the distances by the queries."""
        out = np.empty(queries.shape)
        for index in np.unique(sets):
            along = (queries[sets == index] - self._centres[index]) @ self._factors[index].T
            along /= np.sqrt(1 + (along**2).sum(axis=1, keepdims=True))
            out[sets == index] = along @ self._factors[index]
        return out


def _ellipsoid(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (D,) of some points, and the matrix (D, D) that whitens them."""
    count, width = points.shape
    centre = points.mean(axis=0, dtype=float)
    chunks = (
        part - centre for part in np.array_split(points, 1 + count // MAHALANOBIS.points_per_chunk)
    )
    covariance = sum(chunk.T @ chunk for chunk in chunks) / count
    for_small_sample = MAHALANOBIS.small_sample_ridge * (width / count) ** 2
    share = MAHALANOBIS.ridge + min(for_small_sample, MAHALANOBIS.largest_small_sample_ridge)
    ridge = share * np.trace(covariance) / width + MAHALANOBIS.least_variance
    lower = np.linalg.cholesky(covariance + ridge * np.eye(width))
    return centre, np.linalg.inv(lower)


@vectorised
def _distances(
    queries: np.ndarray, sets: np.ndarray, centres: np.ndarray, factors: np.ndarray, out: np.ndarray
) -> None:
    """Fill ``out`` (q,) with the softened distances, given each set's whitening ``factors``."""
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
