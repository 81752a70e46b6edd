"""What most benchmarks share: the public data sets, a cache on disk, and reports over seeds."""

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
"""The folder of public reference data."""
CACHE = Path(__file__).parent / "cache"
"""Results and models that are kept between runs. Delete the folder after changing the code."""
DOCS = Path(__file__).parents[1] / "docs"
"""The manual, into which some benchmarks write figures."""
HELD_OUT = {"qm9": 10_831, "md17": 4_633}
"""How many frames at the end of each shuffled data set are kept for testing."""
SPLIT_FILES = {
    "acetylacetone": ("molecules/acac_train_300K", "molecules/acac_test_300K"),
    "silicon": ("periodic/mlearn_Si_train", "periodic/mlearn_Si_test"),
    "molybdenum": ("periodic/mlearn_Mo_train", "periodic/mlearn_Mo_test"),
    "li3ps4": ("periodic/li3ps4_a", "periodic/li3ps4_b"),
    "water": ("periodic/water_a", "periodic/water_b"),
}
"""The training file and the test file under `DATA`, for the data sets that come as two files."""
T = TypeVar("T")


def cached(name: str, compute: Callable[[], T]) -> T:
    """Return the result of ``compute()``, which is run only if `CACHE` has none of this name."""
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
    """Run ``measure(seed)`` for each seed, and print each figure's ``centre`` and its values.

    The default seeds are 0, 1 and 2. Each seed's figures are cached under ``name``.
    """
    seeds = seeds or ("0", "1", "2")
    runs = [cached(f"{name}-{seed}", partial(measure, int(seed))) for seed in seeds]
    for figure in runs[0]:
        values = [run[figure] for run in runs]
        listed = ", ".join(f"{value:.4g}" for value in values)
        print(f"{figure}: {centre(values):.4g}  ({listed})")


@cache
def shuffled(source: str) -> list[Atoms]:
    """Return all frames of "qm9", or of aspirin from "md17", in a fixed random order."""
    frames = qm9() if source == "qm9" else read_dataset(DATA / "molecules/md17_aspirin")
    return [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]


def load(name: str) -> tuple[list[Atoms], list[Atoms]]:
    """Return the training frames and the test frames of a public data set.

    The name is a key of `SPLIT_FILES`, or "aspirin" for the first published split of rMD17. A name
    such as "qm9-20000" or "md17-5000" gives a fixed random split with so many training frames.
    """
    if name == "aspirin":
        frames = cached("rmd17", lambda: read_dataset(DATA / "molecules/rmd17_aspirin"))
        training = [atoms for atoms in frames if "train_01" in atoms.info["splits"]]
        test = [atoms for atoms in frames if "test_01" in atoms.info["splits"]]
        return training, test
    if name.startswith(("qm9-", "md17-")):
        source, training_size = name.split("-")
        frames = shuffled(source)
        return frames[: int(training_size)], frames[-HELD_OUT[source] :]
    paths = (DATA / f"{stem}.extxyz.gz" for stem in SPLIT_FILES[name])
    training, test = (read_dataset(path, energy_unit="eV") for path in paths)
    return training, test


def trained(
    name: str, potential: GMPPotential, frames: Sequence[Atoms], **options: Any
) -> tuple[GMPPotential, float]:
    """Return the potential fitted to these frames, and the seconds that its training took.

    Both are cached under the name and the potential's seed. The ``options`` go to ``fit``.
    """

    def fit() -> tuple[State, float]:
        start = time.perf_counter()
        state = packed(potential.fit(frames, **options))
        return state, time.perf_counter() - start

    state, seconds = cached(f"model-{name}-{potential.seed}", fit)
    return unpacked(*state, Supplied()), seconds


def force_errors(potential: GMPPotential, frames: Sequence[Atoms]) -> np.ndarray:
    """Return predicted minus reference forces in eV/Å, shape (atoms of all frames, 3)."""
    return np.concatenate(
        [potential.predict(atoms).forces - atoms.get_forces() for atoms in frames]
    )
