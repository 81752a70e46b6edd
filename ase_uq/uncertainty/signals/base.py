"""The `Signals` of a batch of predicted structures, and the decorator that defines a signal.

A signal is something that can be measured without a label, such as an atom's distance from the
training data. Measuring them is the second of the three steps prediction, signals, bars. The most
basic signals are defined here. In shapes, S counts the structures and A all their atoms.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Potential, Prediction
from ase_uq.runtime.compiling import vectorised
from ase_uq.structures.geometry import has_stress, volume_of
from ase_uq.structures.neighbors import Pairs, all_pairs
from ase_uq.uncertainty.training_set import TrainingLatents, surroundings_reach

SIGNALS: dict[str, Callable[[Signals], Any]] = {}
"""The function that measures each signal, by the signal's name."""
Measure = TypeVar("Measure", bound=Callable[..., Any])


def signal(measure: Measure) -> Measure:
    """Register a function of `Signals`, so that its result is an attribute of the same name."""
    SIGNALS[measure.__name__] = measure
    return measure


class Part(NamedTuple):
    """The atoms that this process measures, followed by any that are only their neighbours.

    In ASE these are simply all atoms. In LAMMPS, they are those of one rank with their
    surroundings.
    """

    numbers: np.ndarray
    """The atomic numbers of all these atoms."""
    sizes: np.ndarray
    """How many atoms (S,) of each structure are measured."""
    pairs: Pairs
    """The pairs of neighbours among them."""


class Signals:
    """The signals of S predicted structures with A atoms in all.

    Each function that is marked with `signal` is an attribute, which is measured when it is first
    read and then kept. ``neighbors`` is how many training latents a distance is averaged over, and
    ``device`` is where the searches run.

    In LAMMPS, the A atoms are those of one rank. A subclass there overrides the methods from
    `find_part` on, to exchange results with the other ranks.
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
        value = SIGNALS[name](self)
        vars(self)[name] = value
        return value

    def totals(self, values: np.ndarray) -> np.ndarray:
        """Sum values (A, ...) over the atoms of each structure."""
        return self._over_atoms(values, mean=False)

    def averages(self, values: np.ndarray) -> np.ndarray:
        """Average values (A, ...) over the atoms of each structure."""
        return self._over_atoms(values, mean=True)

    def _over_atoms(self, values: np.ndarray, mean: bool) -> np.ndarray:
        rows = values.reshape(len(values), math.prod(values.shape[1:]))
        return self.summed(_sums_by_structure(rows, self.sizes, mean)).reshape(
            -1, *values.shape[1:]
        )

    def summed(self, value: np.ndarray) -> np.ndarray:
        """Return the sum of a value over all processes."""
        first, *others = self.shared(value)
        return sum(others, first)

    def largest(self, values: np.ndarray) -> float:
        """Return the maximum over all processes, or NaN if there is any."""
        first, *others = self.shared(values.max(initial=-np.inf))
        return float(np.max([first, *others])) if others else first

    def anywhere(self, mask: np.ndarray) -> bool:
        """Tell whether any entry of a mask is true in any process."""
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
        """Return each structure's mean latent vector (S, D) in another potential."""
        return np.array(
            [latents.mean(0, dtype=float) for latents in potential.all_latents(self.frames)]
        )

    def shared(self, value: Any) -> list[Any]:
        """Return the list of what each process passed for this value. Here there is only one."""
        return [value]


@signal
def sizes(signals: Signals) -> np.ndarray:
    """The number of atoms (S,) in each structure."""
    return np.array([len(atoms) for atoms in signals.frames])


@signal
def numbers(signals: Signals) -> np.ndarray:
    """The atomic numbers (A,)."""
    return stacked([atoms.arrays["numbers"] for atoms in signals.frames])


@signal
def judged(signals: Signals) -> np.ndarray:
    """The mask (A,) of atoms whose forces count: all but fixed ones, if the model ignores those."""
    return stacked([signals.potential.judged_atoms(atoms) for atoms in signals.frames])


@signal
def volumes(signals: Signals) -> np.ndarray:
    """The cell volumes (S,) in Å³; NaN where no stress is defined."""
    return np.array([volume_of(atoms) if has_stress(atoms) else np.nan for atoms in signals.frames])


@signal
def part(signals: Signals) -> Part:
    """The atoms and the pairs that this process measures."""
    return signals.find_part()


@vectorised
def _sums_by_structure(rows: np.ndarray, sizes: np.ndarray, mean: bool) -> np.ndarray:
    """Sum or average rows (A, columns) over each structure's atoms.

    A rank of LAMMPS has fewer rows than its structure has atoms, and returns its contribution.
    """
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
    """Concatenate arrays. If there is only one, it is returned without a copy."""
    return np.asarray(arrays[0]) if len(arrays) == 1 else np.concatenate(arrays)
