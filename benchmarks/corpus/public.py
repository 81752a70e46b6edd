"""Public DFT data, divided so that a model meets what it was not trained on."""

from __future__ import annotations

import re
from collections import defaultdict
from functools import partial

import numpy as np
from ase import Atoms
from common import DATA, load

from ase_uq import read_dataset
from corpus.sampling import Case, shuffled


def acetylacetone() -> Case:
    def read(name: str) -> list[Atoms]:
        return read_dataset(DATA / f"molecules/acac_{name}.extxyz.gz")

    shifted = {"600 K": read("test_600K")[::20], "torsion": read("test_dihedral")}
    shifted["H transfer"] = read("test_H_transfer")
    return Case(shuffled(read("train_300K"))[:200], shuffled(read("test_300K"))[:200], shifted)


def mlearn(name: str) -> Case:
    """The strained cells and the two coolest runs train and calibrate."""
    groups = defaultdict(list)
    for part in load(name):
        for atoms in part:
            kelvin = re.search(r"(\d+) K", atoms.info["description"])
            groups[atoms.info["config_type"], int(kelvin[1]) if kelvin else 0].append(atoms)
    coolest = sorted(key for key in groups if key[0] == "AIMD-NVT")[:2]
    known = shuffled([atoms for key in (*coolest, ("Elastic", 0)) for atoms in groups.pop(key)])
    names = {key: f"{key[0]} {key[1]} K".removesuffix(" 0 K") for key in groups}
    return Case(known[40:], known[:40], {names[key]: groups[key][:12] for key in groups})


def by_extremes(name: str, training: int, held_out: int) -> Case:
    """The structures of middling density and small forces are known, and the others are not."""
    frames = shuffled([atoms for part in load(name) for atoms in part])
    volumes = np.array([atoms.cell.volume / len(atoms) for atoms in frames])
    forces = np.array([np.sqrt(np.mean(atoms.get_forces() ** 2)) for atoms in frames])
    dense, light = np.quantile(volumes, [0.1, 0.85])
    warm, hot = np.quantile(forces, [0.6, 0.85])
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
    shifted = {label: chosen[:10] for label, chosen in sets.items() if chosen}
    return Case(known[:training], known[training:][:held_out], shifted)


silicon = partial(mlearn, "silicon")
molybdenum = partial(mlearn, "molybdenum")
li3ps4 = partial(by_extremes, "li3ps4", 90, 90)
water = partial(by_extremes, "water", 30, 60)
