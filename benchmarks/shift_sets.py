"""The shift suite: what each model is trained and calibrated on, and the sets that differ."""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from ase.calculators.emt import EMT
from ase.optimize import BFGS
from common import DATA
from systems import sampled, xtb

from ase_uq import read_dataset
from ase_uq.data.labels import attached_results, with_results


class Case(NamedTuple):
    training: list[Atoms]
    calibration: list[Atoms]
    test: list[Atoms]
    """Drawn like the calibration set."""
    shifted: dict[str, list[Atoms]]


def labelled(frames: list[Atoms], reference: Callable) -> list[Atoms]:
    for atoms in frames:
        atoms.calc = reference()
    return [with_results(atoms, attached_results(atoms)) for atoms in frames]


def shuffled(frames: list[Atoms]) -> list[Atoms]:
    return [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]


def acetylacetone() -> Case:
    def read(name: str) -> list[Atoms]:
        return read_dataset(DATA / f"molecules/acac_{name}.extxyz.gz")

    test = shuffled(read("test_300K"))
    shifted = {"600 K": read("test_600K")[::2], "dihedral scan": read("test_dihedral")}
    shifted["H transfer"] = read("test_H_transfer")
    return Case(read("train_300K"), test[:150], test[150:], shifted)


def mlearn(element: str) -> Case:
    """The strained cells and the two coolest runs train and calibrate."""
    paths = [DATA / f"periodic/mlearn_{element}_{part}.extxyz.gz" for part in ("train", "test")]
    groups = defaultdict(list)
    for atoms in read_dataset(paths):
        kelvin = re.search(r"(\d+) K", atoms.info["description"])
        groups[atoms.info["config_type"], int(kelvin[1]) if kelvin else 0].append(atoms)
    coolest = sorted(key for key in groups if key[0] == "AIMD-NVT")[:2]
    known = shuffled([atoms for key in (*coolest, ("Elastic", 0)) for atoms in groups.pop(key)])
    names = {key: f"{key[0]} {key[1]} K".removesuffix(" 0 K") for key in groups}
    return Case(known[40:], known[:40], [], {names[key]: groups[key] for key in groups})


def crystal(symbols: dict[str, float], a: float, size: int, seed: int) -> Atoms:
    """Return an fcc cell with these shares of its sites, in random order."""
    atoms = bulk("Cu", a=a, cubic=True).repeat(size)
    sites = [s for s, share in symbols.items() for _ in range(round(share * len(atoms)))]
    atoms.symbols = np.random.default_rng(seed).permutation(sites)
    return atoms


def runs(
    build: Callable[[int], Atoms],
    reference: Callable,
    kelvin: float,
    count: int,
    each: int,
    first: int,
) -> list[Atoms]:
    """Return ``each`` frames from each of ``count`` independent runs."""
    seeds = range(first, first + count)
    return [
        frame for seed in seeds for frame in sampled(build(seed), reference, kelvin, each, seed)
    ]


def metal(symbol: str, a: float, kelvin: float) -> Case:
    """32 atoms at one volume and one temperature."""

    def cell(seed: int, scale: float = 1.0, size: int = 2) -> Atoms:
        return crystal({symbol: 1}, scale * a, size, seed)

    changes = {
        "108 atoms": (partial(cell, size=3), kelvin),
        "2% wider": (partial(cell, scale=1.02), kelvin),
        "2% narrower": (partial(cell, scale=0.98), kelvin),
        "twice as hot": (cell, 2 * kelvin),
        "vacancy": (lambda seed: cell(seed)[1:], kelvin),
        "slab": (lambda seed: fcc111(symbol, (3, 3, 4), a, vacuum=7, periodic=True), kelvin),
    }
    shifted = {name: runs(own, EMT, t, 1, 20, 50) for name, (own, t) in changes.items()}
    known = (runs(cell, EMT, kelvin, *own) for own in ((4, 30, 0), (4, 10, 10), (4, 25, 20)))
    return Case(*known, shifted)


def alloy(first: str, second: str, a: float, slope: float) -> Case:
    """A random half-and-half alloy. From one metal to the other, a changes by ``slope`` in Å."""

    def cell(seed: int, share: float = 0.5, size: int = 2) -> Atoms:
        return crystal({first: 1 - share, second: share}, a + slope * (share - 0.5), size, seed)

    shifted = {
        f"{share:.0%} {second}": runs(partial(cell, share=share), EMT, 600, 4, 5, 50)
        for share in (0, 0.25, 0.75)
    }
    shifted["melt"] = runs(cell, EMT, 3500, 1, 30, 50)[10:]
    shifted["108 atoms"] = runs(partial(cell, size=3), EMT, 600, 2, 8, 50)
    known = (runs(cell, EMT, 600, *own) for own in ((20, 6, 0), (10, 4, 100), (10, 6, 200)))
    return Case(*known, shifted)


def cluster(name: str, count: int) -> Atoms:
    """Return a relaxed ring of molecules."""
    atoms = Atoms()
    for index in range(count):
        own = molecule(name)
        own.rotate(50, (1, 1, 0.3))
        own.translate([(0.9 + len(own) / 6) / np.sin(np.pi / max(count, 2)), 0, 0])
        own.rotate(360 * index / count + 15 * (count == 2) * index, "z")
        atoms += own
    atoms.rattle(0.05, seed=1)
    atoms.calc = xtb()
    BFGS(atoms, logfile=None).run(fmax=0.05, steps=300)
    return atoms.copy()


def clusters(name: str) -> Case:
    """A dimer and a tetramer, bound at 200 K."""
    starts = {count: cluster(name, count) for count in (1, 2, 3, 4)}

    def frames(count: int, kelvin: float, number: int, each: int, first: int) -> list[Atoms]:
        return runs(lambda seed: starts[count].copy(), xtb, kelvin, number, each, first)

    known = [
        frames(2, 200, *own) + frames(4, 200, *own)
        for own in ((2, 40, 0), (2, 12, 10), (2, 20, 20))
    ]
    apart, half = [atoms.copy() for atoms in known[2][:24]], len(starts[1])
    for atoms, gap in zip(apart, np.linspace(1, 12, len(apart)), strict=True):
        axis = atoms[half:].get_center_of_mass() - atoms[:half].get_center_of_mass()
        atoms.positions[half:] += gap * axis / np.linalg.norm(axis)
    shifted = {"pulled apart": labelled(apart, xtb), "one molecule": frames(1, 200, 1, 20, 50)}
    shifted |= {"trimer": frames(3, 200, 1, 20, 50), "450 K": frames(4, 450, 1, 30, 50)}
    return Case(*known, shifted)


SEEN = {
    "acetylacetone": acetylacetone,
    "Si": partial(mlearn, "Si"),
    "Mo": partial(mlearn, "Mo"),
    "Cu": partial(metal, "Cu", 3.61, 600),
    "CuAu": partial(alloy, "Cu", "Au", 3.86, 0.47),
    "water": partial(clusters, "H2O"),
}
"""The cases that the default bars were designed on."""
UNSEEN = {
    "Al": partial(metal, "Al", 4.02, 400),
    "NiPt": partial(alloy, "Ni", "Pt", 3.73, 0.43),
    "methanol": partial(clusters, "CH3OH"),
}
"""These were first scored after that design was fixed."""
