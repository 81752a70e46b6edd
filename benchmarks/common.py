"""The public data sets, and default models that the benchmarks share."""

from __future__ import annotations

import os
import pickle
import time
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from ase import Atoms

from ase_uq import GMPPotential, read_dataset
from ase_uq.datasets import qm9
from ase_uq.potentials.base import State, Supplied
from ase_uq.potentials.registry import packed, unpacked

DATA = Path(os.environ.get("ASE_UQ_DATA", Path(__file__).parents[2] / "shared" / "data"))
CACHE = Path(__file__).parent / "cache"
DOCS = Path(__file__).parents[1] / "docs"
HELD_OUT = {"qm9": 10_831, "md17": 4_633}
T = TypeVar("T")


def cached(name: str, compute: Callable[[], T]) -> T:
    """Return a result kept in benchmarks/cache. Delete that folder after changing the code."""
    path = CACHE / f"{name}.pickle"
    if not path.exists():
        CACHE.mkdir(exist_ok=True)
        path.write_bytes(pickle.dumps(compute()))
    return pickle.loads(path.read_bytes())


def report(
    name: str,
    measure: Callable[[int], dict[str, float]],
    seeds: Sequence[str] = (),
    centre: Callable[[list[float]], float] = np.mean,
) -> None:
    """Print each figure's ``centre`` over the seeds (0, 1 and 2 by default), then its values."""
    runs = [cached(f"{name}-{seed}", partial(measure, int(seed))) for seed in seeds or "012"]
    for figure in runs[0]:
        values = [run[figure] for run in runs]
        print(f"{figure}: {centre(values):.4g}  ({', '.join(f'{v:.4g}' for v in values)})")


@cache
def shuffled(source: str) -> list[Atoms]:
    frames = qm9() if source == "qm9" else read_dataset(DATA / "molecules/md17_aspirin")
    return [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]


def load(name: str) -> tuple[list[Atoms], list[Atoms]]:
    """Return the training and test frames: the published ones, or a fixed random split."""
    if name == "aspirin":
        frames = cached("rmd17", lambda: read_dataset(DATA / "molecules/rmd17_aspirin"))
        training, test = (
            [atoms for atoms in frames if part in atoms.info["splits"]]
            for part in ("train_01", "test_01")
        )
        return training, test
    if name.startswith(("qm9-", "md17-")):  # the number says how many are trained on
        source, size = name.split("-")
        frames = shuffled(source)
        return frames[: int(size)], frames[-HELD_OUT[source] :]
    pattern, parts = {
        "acetylacetone": ("molecules/acac_{}_300K", ("train", "test")),
        "silicon": ("periodic/mlearn_Si_{}", ("train", "test")),
        "molybdenum": ("periodic/mlearn_Mo_{}", ("train", "test")),
        "li3ps4": ("periodic/li3ps4_{}", "ab"),
        "water": ("periodic/water_{}", "ab"),
    }[name]
    paths = (DATA / f"{pattern.format(part)}.extxyz.gz" for part in parts)
    training, test = (read_dataset(path, energy_unit="eV") for path in paths)
    return training, test


def trained(
    name: str, potential: GMPPotential, frames: Sequence[Atoms], **options: Any
) -> tuple[GMPPotential, float]:
    """Return the trained potential, and the seconds that took."""

    def fit() -> tuple[State, float]:
        start = time.perf_counter()
        return packed(potential.fit(frames, **options)), time.perf_counter() - start

    state, seconds = cached(f"model-{name}-{potential.seed}", fit)
    return unpacked(*state, Supplied()), seconds


def force_errors(potential: GMPPotential, frames: Sequence[Atoms]) -> np.ndarray:
    return np.concatenate(
        [potential.predict(atoms).forces - atoms.get_forces() for atoms in frames]
    )
