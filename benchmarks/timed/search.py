"""The ten nearest among a million latents of QM9's atoms, beside pykdtree and faiss."""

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
QUERIES = 1000
NEIGHBORS = 10


def latents(width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return standardised points, and queries from other molecules."""

    def compute() -> np.ndarray:
        wide = GMPPotential(hidden=(64, 64, width), fixed_features=True)
        potential = (
            network("qm9-20000")
            if width == 64
            else trained(f"qm9-wide-{width}", wide, load("qm9-20000")[0], max_steps=3000)[0]
        )
        rows = checked_latents(potential, shuffled("qm9")[:60_000], "QM9")
        values = np.concatenate([own.astype(np.float32) for own in rows])
        return (values - values[::20].mean(axis=0)) / values[::20].std(axis=0)

    values = cached(f"latents-{width}", compute)
    return values[:POINTS], values[-20 * QUERIES :: 20].copy()


def compare(width: int) -> None:
    points, queries = latents(width)
    built: dict[str, Callable[[np.ndarray], np.ndarray]] = {}

    def exact() -> Callable:
        return partial(NeighborSearch(points).mean_distance, neighbors=NEIGHBORS)

    def tree() -> Callable:
        own = KDTree(points)
        return lambda q: own.query(q, k=NEIGHBORS)[0].mean(axis=1)

    def flat() -> Callable:
        own = faiss.IndexFlatL2(width)
        own.add(points)
        return lambda q: np.sqrt(own.search(q, NEIGHBORS)[0]).mean(axis=1)

    makers = {"ase_uq": exact, "pykdtree": tree, "faiss flat": flat}
    if width > 127:
        del makers["pykdtree"]  # it takes no more
    print(f"{width} dimensions: s to build; ms a query alone and in a batch; distances over ours")
    for name, make in makers.items():
        build = seconds(lambda n=name, make=make: built.setdefault(n, make())(queries[:1]))
        search = built.pop(name)
        count = 50 if name == "faiss flat" else 300
        single = seconds(lambda s=search, n=count: list(map(s, queries[:n, None])), 2) / count
        batch = seconds(partial(search, queries), 2) / QUERIES
        found = search(queries)
        ratios = found / built.setdefault("ours", found)
        print(
            f"  {name}: {build:.1f}; {1e3 * single:.3g}, {1e3 * batch:.3g}; "
            f"mean {ratios.mean():.5f}, from {ratios.min():.5f} to {ratios.max():.5f}",
            flush=True,
        )


def narrow() -> None:
    """Where the tree wins: the basis of `TREE_DIMENSIONS`."""
    points, queries = latents(64)
    for width in (2, 4, 6, 8, 16):
        search = NeighborSearch(points[:100_000, :width])
        own = queries[:, :width].astype(float)
        tree, bounds = (
            seconds(partial(find, own, NEIGHBORS), 4) for find in (search.by_tree, search.by_bounds)
        )
        print(f"100,000 points in {width} dimensions: tree over bounds {tree / bounds:.2f}")


def main() -> None:
    compare(64)
    compare(256)
    narrow()
