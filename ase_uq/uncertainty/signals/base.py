"""`Signals`: the second of the three steps from a prediction to its bars."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Potential, Prediction
from ase_uq.runtime.compiling import vectorised
from ase_uq.structures.geometry import has_stress
from ase_uq.structures.neighbors import Pairs, all_pairs
from ase_uq.uncertainty.training_set import TrainingLatents, surroundings_reach

SIGNALS: dict[str, Callable[[Signals], Any]] = {}
Measure = TypeVar("Measure", bound=Callable[..., Any])


def signal(measure: Measure) -> Measure:
    """Make a function of `Signals` one of their attributes, under its own name."""
    SIGNALS[measure.__name__] = measure
    return measure


class Part(NamedTuple):
    """The atoms that this process measures, and then those that are only their neighbours."""

    numbers: np.ndarray
    sizes: np.ndarray
    """(S,): how many atoms of each structure are measured."""
    pairs: Pairs


class Signals:
    """S predicted structures with A atoms in all. Each `signal` is measured when it is first read.

    ``neighbors`` is how many training latents a distance is averaged over, and ``device`` is where
    the searches run. In LAMMPS, the A atoms are those of one rank, which overrides the methods
    from `find_part` on to exchange results with the others.
    """

    def __init__(
        self,
        potential: Potential,
        training: TrainingLatents,
        neighbors: int,
        frames: Sequence[Atoms],
        predictions: Sequence[Prediction],
        device: str = "cpu",
    ) -> None:
        self.potential = potential
        self.training = training
        self.frames = frames
        self.predictions = predictions
        self.neighbors = neighbors
        self.device = device

    def __getattr__(self, name: str) -> Any:
        if name not in SIGNALS:
            raise AttributeError(f"there is no signal {name!r}")
        value = vars(self)[name] = SIGNALS[name](self)
        return value

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sum values (A, ...) over the atoms of each structure."""
        return self._summed(values, mean=False)

    def averages(self, values: np.ndarray) -> np.ndarray:
        """Average values (A, ...) over the atoms of each structure."""
        return self._summed(values, mean=True)

    def _summed(self, values: np.ndarray, mean: bool) -> np.ndarray:
        rows = values.reshape(len(values), math.prod(values.shape[1:]))
        return self.summed(_sums(rows, self.sizes, mean)).reshape(-1, *values.shape[1:])

    def summed(self, value: np.ndarray) -> np.ndarray:
        """Add up what each process has."""
        first, *others = self.shared(value)
        return sum(others, first)

    def largest(self, values: np.ndarray) -> float:
        """Return the maximum over all processes, or NaN if there is any."""
        first, *others = self.shared(values.max(initial=-np.inf))
        return float(np.max([first, *others])) if others else first

    def anywhere(self, mask: np.ndarray) -> bool:
        return any(self.shared(np.count_nonzero(mask)))

    def find_part(self) -> Part:
        """Return the atoms to measure, with all pairs that their surroundings hold."""
        reach = surroundings_reach(self.potential)
        pairs = self.predictions[0].pairs
        if pairs is None or len(self.frames) > 1 or self.potential.pair_range < reach:
            pairs = all_pairs(self.frames, reach)
        return Part(self.numbers, self.sizes, pairs)

    def joined(self, values: np.ndarray) -> np.ndarray:
        """Turn values for the atoms of the `part` into values (A, ...)."""
        return values

    def with_neighbors(self, values: np.ndarray) -> np.ndarray:
        """Turn values (A, ...) into those for the atoms of the `part`."""
        return values

    def means_by(self, potential: Potential) -> np.ndarray:
        """Return (S, D): each structure's mean latent in another model."""
        return np.array([own.mean(0, dtype=float) for own in potential.all_latents(self.frames)])

    def shared(self, value: Any) -> list[Any]:
        """Return what each process has for this value."""
        return [value]


@signal
def sizes(signals: Signals) -> np.ndarray:
    """(S,) atom counts."""
    return np.array([len(atoms) for atoms in signals.frames])


@signal
def numbers(signals: Signals) -> np.ndarray:
    """(A,) atomic numbers."""
    return stacked([atoms.arrays["numbers"] for atoms in signals.frames])


@signal
def judged(signals: Signals) -> np.ndarray:
    """(A,): false for the fixed atoms of a model that was not trained on them."""
    return stacked([signals.potential.judged_atoms(atoms) for atoms in signals.frames])


@signal
def volumes(signals: Signals) -> np.ndarray:
    """(S,) in Å³; NaN where no stress is defined."""
    return np.array([a.cell.volume if has_stress(a) else np.nan for a in signals.frames])


@signal
def part(signals: Signals) -> Part:
    return signals.find_part()


@vectorised
def _sums(rows: np.ndarray, sizes: np.ndarray, mean: bool) -> np.ndarray:
    """A rank of LAMMPS has fewer rows than its structure has atoms, and gives its part."""
    sums = np.zeros((len(sizes), rows.shape[1]))
    stop = 0
    for index in range(len(sizes)):
        start = stop
        stop = min(stop + sizes[index], len(rows))
        for row in range(start, stop):
            for column in range(rows.shape[1]):
                sums[index, column] += rows[row, column]
        if mean:
            sums[index] /= sizes[index]
    return sums


def stacked(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Concatenate, without copying a single array."""
    return np.asarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)
