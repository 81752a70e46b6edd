"""The systems of the corpus that come from public DFT data.

Each data set is divided into a `Case`, so that a model is trained and calibrated on one kind of
structure, and then meets other kinds.
"""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np
from ase import Atoms
from common import DATA, load

from ase_uq import read_dataset
from corpus.sampling import Case, shuffled


@dataclass(frozen=True)
class Division:
    """Where the data sets are divided, and how much is used. The values were set by hand."""

    mlearn_held_out: int = 40
    """The frames of an mlearn data set that are kept to calibrate on."""
    mlearn_frames_per_set: int = 12
    """The most frames in one of its shifted sets."""
    volume_quantiles: tuple[float, float] = (0.1, 0.85)
    """Outside these quantiles of the volume per atom, a frame is "denser" or "lighter"."""
    force_quantiles: tuple[float, float] = (0.6, 0.85)
    """Above these quantiles of the RMS force, a frame is "warmer" and then "hot"."""
    frames_per_extreme: int = 10
    """The most frames in each of those four sets."""


DIVISION = Division()


def acetylacetone() -> Case:
    """Return acetylacetone at 300 K, with hotter frames and two scans as its shifted sets."""

    def read(name: str) -> list[Atoms]:
        return read_dataset(DATA / f"molecules/acac_{name}.extxyz.gz")

    shifted = {"600 K": read("test_600K")[::20], "torsion": read("test_dihedral")}
    shifted["H transfer"] = read("test_H_transfer")
    return Case(shuffled(read("train_300K"))[:200], shuffled(read("test_300K"))[:200], shifted)


def mlearn(name: str) -> Case:
    """Return an mlearn data set, whose strained cells and two coolest runs train and calibrate.

    Each other kind of structure, at each temperature, is a shifted set.
    """
    groups = defaultdict(list)
    for part in load(name):
        for atoms in part:
            match = re.search(r"(\d+) K", atoms.info["description"])
            kelvin = int(match[1]) if match else 0
            groups[atoms.info["config_type"], kelvin].append(atoms)
    coolest = sorted(key for key in groups if key[0] == "AIMD-NVT")[:2]
    known = shuffled([atoms for key in (*coolest, ("Elastic", 0)) for atoms in groups.pop(key)])
    shifted = {}
    for (kind, kelvin), frames in groups.items():
        label = f"{kind} {kelvin} K" if kelvin else kind
        shifted[label] = frames[: DIVISION.mlearn_frames_per_set]
    return Case(known[DIVISION.mlearn_held_out :], known[: DIVISION.mlearn_held_out], shifted)


def by_extremes(name: str, training: int, held_out: int) -> Case:
    """Return a data set whose frames of middling density and small forces train and calibrate.

    ``training`` and ``held_out`` are the numbers of those. The extremes are the shifted sets.
    """
    frames = shuffled([atoms for part in load(name) for atoms in part])
    volumes = np.array([atoms.cell.volume / len(atoms) for atoms in frames])
    forces = np.array([np.sqrt(np.mean(atoms.get_forces() ** 2)) for atoms in frames])
    dense, light = np.quantile(volumes, DIVISION.volume_quantiles)
    warm, hot = np.quantile(forces, DIVISION.force_quantiles)
    middling = (dense <= volumes) & (volumes <= light)
    masks = {
        "known": middling & (forces <= warm),
        "denser": volumes < dense,
        "lighter": volumes > light,
        "warmer": middling & (warm < forces) & (forces <= hot),
        "hot": middling & (hot < forces),
    }
    sets = {label: [frames[row] for row in np.flatnonzero(mask)] for label, mask in masks.items()}
    known = sets.pop("known")
    shifted = {
        label: chosen[: DIVISION.frames_per_extreme] for label, chosen in sets.items() if chosen
    }
    return Case(known[:training], known[training:][:held_out], shifted)


silicon = partial(mlearn, "silicon")
molybdenum = partial(mlearn, "molybdenum")
li3ps4 = partial(by_extremes, "li3ps4", training=90, held_out=90)
water = partial(by_extremes, "water", training=30, held_out=60)
