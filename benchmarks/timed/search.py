"""The speed of the nearest-neighbour search in latent space, beside pykdtree and faiss.

The points are the latent vectors of a million atoms of QM9, and a query asks for its mean distance
to the ten nearest.
"""

import time
from collections.abc import Callable
from functools import partial

import faiss
import numpy as np
from common import cached, load, shuffled, trained
from models import network
from pykdtree.kdtree import KDTree

from ase_uq import GMPPotential
from ase_uq.potentials.chunks import checked_latents
from ase_uq.uncertainty.latent.search import NeighborSearch
from timed import seconds

POINTS = 1_000_000
"""The latent vectors that are searched."""
QUERIES = 1000
"""The queries in one batch."""
NEIGHBORS = 10
PYKDTREE_DIMENSIONS = 127
"""The most dimensions that pykdtree accepts."""

Search = Callable[[np.ndarray], np.ndarray]
"""A function from queries (Q, width) to the mean distance (Q,) to their nearest points."""


def latents(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised latent vectors of this width, and queries from other molecules."""

    def compute() -> np.ndarray:
        if width == 64:
            potential = network("qm9-20000")
        else:
            wide = GMPPotential(hidden=(64, 64, width), fixed_features=True)
            training, _ = load("qm9-20000")
            potential, _ = trained(f"qm9-wide-{width}", wide, training, max_steps=3000)
        parts = checked_latents(potential, shuffled("qm9")[:60_000], "QM9")
        values = np.concatenate([part.astype(np.float32) for part in parts])
        sample = values[::20]
        return (values - sample.mean(axis=0)) / sample.std(axis=0)

    values = cached(f"latents-{width}", compute)
    return values[:POINTS], values[-20 * QUERIES :: 20].copy()


def with_ase_uq(points: np.ndarray) -> Search:
    """Build this package's exact search."""
    return partial(NeighborSearch(points).mean_distance, neighbors=NEIGHBORS)


def with_pykdtree(points: np.ndarray) -> Search:
    """Build a k-d tree."""
    tree = KDTree(points)
    return lambda queries: tree.query(queries, k=NEIGHBORS)[0].mean(axis=1)


def with_faiss(points: np.ndarray) -> Search:
    """Build faiss's flat index, which tries every point."""
    index = faiss.IndexFlatL2(points.shape[1])
    index.add(points)
    return lambda queries: np.sqrt(index.search(queries, NEIGHBORS)[0]).mean(axis=1)


def time_search(
    build: Callable[[np.ndarray], Search], points: np.ndarray, queries: np.ndarray, singles: int
) -> tuple[str, np.ndarray]:
    """Return the times of one search as text, and its distances. ``singles`` queries run alone."""
    start = time.perf_counter()
    search = build(points)
    search(queries[:1])  # whatever the first query sets up counts as building
    build_seconds = time.perf_counter() - start
    single = seconds(lambda: list(map(search, queries[:singles, None])), repeats=2) / singles
    batch = seconds(partial(search, queries), repeats=2) / QUERIES
    return f"{build_seconds:.1f}; {1e3 * single:.3g}, {1e3 * batch:.3g}", search(queries)


def compare(width: int) -> None:
    """Print the times of each search in so many dimensions, and how its distances agree."""
    points, queries = latents(width)
    builders = {"ase_uq": with_ase_uq, "pykdtree": with_pykdtree, "faiss flat": with_faiss}
    if width > PYKDTREE_DIMENSIONS:
        del builders["pykdtree"]
    print(f"{width} dimensions: s to build; ms a query alone and in a batch; distances over ours")
    distances = {}
    for name, build in builders.items():
        singles = 50 if name == "faiss flat" else 300
        times, distances[name] = time_search(build, points, queries, singles)
        ratios = distances[name] / distances["ase_uq"]
        print(
            f"  {name}: {times}; "
            f"mean {ratios.mean():.5f}, from {ratios.min():.5f} to {ratios.max():.5f}",
            flush=True,
        )


def compare_in_few_dimensions() -> None:
    """Show up to how many dimensions a k-d tree beats the search by bounds.

    The package's choice between the two rests on this.
    """
    points, queries = latents(64)
    for width in (2, 4, 6, 8, 16):
        search = NeighborSearch(points[:100_000, :width])
        narrow_queries = queries[:, :width].astype(float)
        tree = seconds(partial(search.by_tree, narrow_queries, NEIGHBORS), repeats=4)
        bounds = seconds(partial(search.by_bounds, narrow_queries, NEIGHBORS), repeats=4)
        print(f"100,000 points in {width} dimensions: tree over bounds {tree / bounds:.2f}")


def main() -> None:
    """Time the default width of the latents, a larger one, and a few small ones."""
    compare(64)
    compare(256)
    compare_in_few_dimensions()
