"""The public data sets, and default models that the benchmarks share."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

import numpy as np
from ase import Atoms

from ase_uq import GMPPotential, read_dataset

DATA = Path(os.environ.get("ASE_UQ_DATA", Path(__file__).parents[2] / "shared" / "data"))
CACHE = Path(__file__).parent / "cache"
DOCS = Path(__file__).parents[1] / "docs"
T = TypeVar("T")


def cached(name: str, compute: Callable[[], T]) -> T:
    """Return a result kept in benchmarks/cache. Delete that folder after changing the code."""
    path = CACHE / f"{name}.pickle"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def report(name: str, measure: Callable[[int], dict[str, float]], seeds: Sequence[str]) -> None:
    """Print each figure's mean over the seeds (0, 1 and 2 by default), then its values."""
    runs = [cached(f"{name}-{seed}", partial(measure, int(seed))) for seed in seeds or "012"]
    for figure in runs[0]:
        values = [run[figure] for run in runs]
        print(f"{figure}: {np.mean(values):.3f}  ({', '.join(f'{v:.3f}' for v in values)})")


def load(name: str) -> tuple[list[Atoms], list[Atoms]]:
    """Return the published training and test frames."""
    if name == "aspirin":
        frames = cached("rmd17", lambda: read_dataset(DATA / "molecules/rmd17_aspirin"))
        training, test = (
            [atoms for atoms in frames if part in atoms.info["splits"]]
            for part in ("train_01", "test_01")
        )
        return training, test
    pattern = {"acetylacetone": "molecules/acac_{}_300K", "silicon": "periodic/mlearn_Si_{}"}[name]
    training, test = (
        read_dataset(DATA / f"{pattern.format(p)}.extxyz.gz") for p in ("train", "test")
    )
    return training, test


def trained(
    name: str, potential: GMPPotential, frames: Sequence[Atoms]
) -> tuple[GMPPotential, float]:
    """Return the potential trained with default settings, and the seconds that took."""

    def fit() -> tuple[GMPPotential, float]:
        start = time.perf_counter()
        return potential.fit(frames), time.perf_counter() - start

    return cached(f"model-{name}-{potential.seed}", fit)


def force_errors(potential: GMPPotential, frames: Sequence[Atoms]) -> np.ndarray:
    return np.concatenate(
        [potential.predict(atoms).forces - atoms.get_forces() for atoms in frames]
    )
