"""Making and labelling the structures of the corpus."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import BaseCalculator, CalculationFailed
from systems import sampled

from ase_uq.data.labels import with_results
from ase_uq.potentials.pretrained.presets import packaged_calculator

Reference = Callable[[], BaseCalculator]


class Case(NamedTuple):
    training: list[Atoms]
    held_out: list[Atoms]
    """Drawn like the training set, and shuffled. The first of them calibrate."""
    shifted: dict[str, list[Atoms]]
    reference: Reference | None = None
    """If it is cheap enough to be asked at every step of a run."""
    kelvin: float = 0.0
    """Of the training runs."""


@cache
def sevennet() -> BaseCalculator:
    return packaged_calculator("sevennet")


def labelled(frames: Iterable[Atoms], reference: Reference) -> list[Atoms]:
    """Return copies with the reference's results, but for those on which it fails."""
    kept = []
    for atoms in frames:
        calculator = reference()
        names = ("energy", "forces", *["stress"] * bool(atoms.pbc.all()))
        try:
            results = {name: calculator.get_property(name, atoms) for name in names}
        except CalculationFailed:
            continue
        kept.append(with_results(atoms, results))
    return kept


def shuffled(frames: list[Atoms]) -> list[Atoms]:
    return [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]


def runs(
    build: Callable[[int], Atoms], reference: Reference, kelvin: float, seeds: range, each: int
) -> list[Atoms]:
    """Return ``each`` frames from one independent run for each seed."""
    return [
        frame for seed in seeds for frame in sampled(build(seed), reference, kelvin, each, seed)
    ]


def rattled(build: Callable[[int], Atoms], size: float, seeds: range) -> list[Atoms]:
    """Return one structure for each seed, with moves of 0.4 to 1 times this size in Å."""
    frames = [build(seed) for seed in seeds]
    for seed, atoms in zip(seeds, frames, strict=True):
        rng = np.random.default_rng(seed)
        atoms.rattle(size * rng.uniform(0.4, 1), rng=rng)
    return frames


def strained(atoms: Atoms, strain: float | np.ndarray) -> Atoms:
    """Return a copy under a uniform strain, or under one (3, 3)."""
    copy = atoms.copy()
    matrix = strain * np.eye(3) if np.ndim(strain) == 0 else strain
    copy.set_cell(atoms.cell @ (np.eye(3) + matrix), scale_atoms=True)
    return copy
