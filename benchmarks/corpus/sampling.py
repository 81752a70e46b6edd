"""What all systems of the corpus share: the `Case` of a system, and ways to make its frames."""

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
"""A function that makes the calculator of a reference method."""


class Case(NamedTuple):
    """The labelled structures of one system."""

    training: list[Atoms]
    held_out: list[Atoms]
    """Frames drawn like the training set, in random order. The first of them calibrate."""
    shifted: dict[str, list[Atoms]]
    """Sets of structures that are unlike the training set, such as a melt, by name."""
    reference: Reference | None = None
    """The reference method, if it is cheap enough to be called at every step of a run."""
    kelvin: float = 0.0
    """The temperature of the training runs."""


@cache
def sevennet() -> BaseCalculator:
    """Return the SevenNet-0 calculator, which is loaded only once."""
    return packaged_calculator("sevennet")


def labelled(frames: Iterable[Atoms], reference: Reference) -> list[Atoms]:
    """Return copies with the reference's results, leaving out the frames on which it fails."""
    kept = []
    for atoms in frames:
        calculator = reference()
        names = ["energy", "forces"]
        if atoms.pbc.all():
            names.append("stress")
        try:
            results = {name: calculator.get_property(name, atoms) for name in names}
        except CalculationFailed:
            continue
        kept.append(with_results(atoms, results))
    return kept


def shuffled(frames: list[Atoms]) -> list[Atoms]:
    """Return the frames in a fixed random order."""
    return [frames[index] for index in np.random.default_rng(0).permutation(len(frames))]


def runs(
    build: Callable[[int], Atoms], reference: Reference, kelvin: float, seeds: range, each: int
) -> list[Atoms]:
    """Return ``each`` labelled frames from one MD run for each seed, started at ``build(seed)``."""
    return [
        frame for seed in seeds for frame in sampled(build(seed), reference, kelvin, each, seed)
    ]


def rattled(build: Callable[[int], Atoms], size: float, seeds: range) -> list[Atoms]:
    """Return ``build(seed)`` for each seed, rattled by 0.4 to 1 times ``size`` in Å."""
    frames = [build(seed) for seed in seeds]
    for seed, atoms in zip(seeds, frames, strict=True):
        rng = np.random.default_rng(seed)
        atoms.rattle(size * rng.uniform(0.4, 1), rng=rng)
    return frames


def strained(atoms: Atoms, strain: float | np.ndarray) -> Atoms:
    """Return a copy under a strain, which is one number for all axes or a matrix (3, 3)."""
    copy = atoms.copy()
    matrix = strain * np.eye(3) if np.ndim(strain) == 0 else strain
    copy.set_cell(atoms.cell @ (np.eye(3) + matrix), scale_atoms=True)
    return copy
