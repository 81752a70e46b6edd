"""The error of a model without a posterior, as a random pair potential that has its error bars.

A pretrained, tuned or wrapped model has bars on single structures, but they do not say which errors
are shared. So its error is taken to be a random function of the structure,

    δE = Σ f(r) over the pairs + Σ ε over the atoms

where each pair of elements has a smooth random f, and each element a random ε. Like surroundings
then have like errors, which cancel in a difference. f has two parts. The fine one varies over a
tenth of a bond's length, and its size is such that its forces match the model's force bars. The
coarse one varies over half of that length, and it and ε each match the energy bar. The term of
`angle_errors` is added with a weight of its own, and also matches the force bars.

f is a sum of Gaussians in x = ln(r / r₀), where r₀ is the sum of the covalent radii. In shapes, P
counts the pairs, N the atoms, and B those Gaussians.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.potentials.base import Prediction
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.geometry import charge_and_spin, has_stress
from ase_uq.structures.neighbors import Pairs, find_pairs, forces_and_virials
from ase_uq.uncertainty.angle_errors import ORDERS, Angles
from ase_uq.uncertainty.model import CalibratedModel


@dataclass(frozen=True)
class PairErrorSettings:
    """The form of the random potential, and how its size is measured."""

    cutoff: float = 6.0
    """Å. This is about the range of the usual models."""
    fine_length: float = 0.1
    """The width in x of the fine Gaussians. It was chosen on differences of Si and Mo."""
    coarse_length: float = 0.5
    """That of the coarse ones, so that they span the breaking of a bond."""
    overlap: float = 1.3
    """Gaussians lie their width over this apart, which leaves no gap between them."""
    reach: tuple[float, float] = (-0.7, 2.4)
    """The range of x, from a collision to two hydrogen atoms at the cutoff."""
    decay: float = 2.0
    """f falls off with this power of the distance."""
    rattle: float = 0.05
    """Å. The force bars are read on a copy that is rattled by this, as a crystal has no forces."""
    probe_atoms: int = 16
    """A smaller cell is repeated for that, so that its few random moves do not set the size."""
    most_probes: int = 4
    """At most this many structures are rattled, and one more for each element that they lack."""


PAIR_ERRORS = PairErrorSettings()


def _gaussians(length: float) -> np.ndarray:
    """Return the centres and the widths (2, B) of the Gaussians of one part."""
    centres = np.arange(*PAIR_ERRORS.reach, length / PAIR_ERRORS.overlap)
    return np.array([centres, np.full(len(centres), length)])


_CENTRES, _WIDTHS = np.hstack(
    [_gaussians(PAIR_ERRORS.fine_length), _gaussians(PAIR_ERRORS.coarse_length)]
)
_IS_FINE = PAIR_ERRORS.fine_length == _WIDTHS


class PartWeights(NamedTuple):
    """The factors on the two parts of the error."""

    pairs: float
    """On the pair potential, with ε."""
    angles: float


class _PairsOfKind(NamedTuple):
    """The pairs of two elements in one structure."""

    elements: tuple[int, int]
    pairs: Pairs
    values: np.ndarray
    """(P, B): the Gaussians, with their decay."""
    slopes: np.ndarray
    """(P, B): their derivatives by the distance, over that distance, in 1/Å²."""


class Expansion:
    """One structure's pairs, expanded in the Gaussians."""

    def __init__(self, atoms: Atoms) -> None:
        self.numbers = atoms.numbers.copy()
        self.volume = atoms.cell.volume if has_stress(atoms) else None
        self._pairs = find_pairs(atoms, PAIR_ERRORS.cutoff)
        self.kinds = list(self._kinds(self._pairs))

    @cached_property
    def angles(self) -> Angles:
        """The order parameters of the structure's atoms."""
        return Angles(self.numbers, self._pairs)

    def _kinds(self, pairs: Pairs) -> Iterator[_PairsOfKind]:
        elements = np.sort(self.numbers[pairs.ends], axis=1)
        keys = elements @ [ELEMENTS, 1]
        for key in np.unique(keys).tolist():
            part = Pairs(pairs.ends[keys == key], pairs.vectors[keys == key])
            distances = part.distances()[:, None]
            x = np.log(part.relative_distances(self.numbers))[:, None]
            offsets = (x - _CENTRES) / _WIDTHS
            room = 1 - (distances / PAIR_ERRORS.cutoff) ** 2
            shapes = np.exp(-(offsets**2) - PAIR_ERRORS.decay * x)
            by_x = -(2 * offsets / _WIDTHS + PAIR_ERRORS.decay) * room**2 - 4 * room * (1 - room)
            yield _PairsOfKind(
                divmod(key, ELEMENTS), part, shapes * room**2, shapes * by_x / distances**2
            )

    def force_variances(self) -> np.ndarray:
        """Return each atom's mean square force (N,), if the fine Gaussians have unit amplitudes."""
        variances = np.zeros(len(self.numbers))
        for kind in self.kinds:
            for slopes in kind.slopes[:, _IS_FINE].T:
                gradients = slopes[:, None] * kind.pairs.vectors
                forces, _ = forces_and_virials(*kind.pairs, gradients, len(self.numbers))
                variances += (forces**2).sum(axis=1)
        return variances

    def energy_variance(self) -> float:
        """Return the mean square energy, if the coarse Gaussians have unit amplitudes."""
        return sum(np.sum(kind.values[:, ~_IS_FINE].sum(axis=0) ** 2) for kind in self.kinds)


class PairErrors:
    """The random error of one model. Its standard deviation is a bar at the model's α."""

    def __init__(self, model: CalibratedModel) -> None:
        self._model = model
        self._fine = np.full(ELEMENTS, np.nan)
        """eV by atomic number: the amplitude of the fine Gaussians."""
        self._coarse = np.full(ELEMENTS, np.nan)
        self._angular = np.full(ELEMENTS, np.nan)
        """eV by atomic number: the amplitude of the order parameters."""
        self._constant = np.full(ELEMENTS, np.nan)
        """eV by atomic number: the standard deviation of ε."""

    def measure(self, frames: Sequence[Atoms]) -> None:
        """Set the size of the error on structures like these, for the elements that have none."""
        is_new = np.isnan(self._fine)
        frames = [atoms for atoms in frames if is_new[atoms.numbers].any()]
        if not frames:
            return
        probes = [_rattled(atoms) for atoms in _spanning(frames)]
        expansions = list(map(Expansion, probes))
        bars = self._model.predict(probes).bars
        numbers = bars.signals.numbers
        sizes = bars.signals.sizes
        force_variances = np.concatenate([one.force_variances() for one in expansions])
        energy_bars = bars.bounded_energy_bars()
        energy_variances = np.array([one.energy_variance() for one in expansions])

        def by_element(values: np.ndarray) -> np.ndarray:
            return np.bincount(numbers, values, ELEMENTS)

        def amplitudes(bar_squares: np.ndarray, variances: np.ndarray) -> np.ndarray:
            """An element with no pair in these structures gets none."""
            totals = by_element(variances)
            return np.sqrt(by_element(bar_squares) / np.where(totals > 0, totals, np.inf))

        is_new &= by_element(np.ones(len(numbers))) > 0
        per_atom = np.repeat(energy_bars / sizes, sizes) ** 2
        coarse_variances = np.repeat(energy_variances / sizes**2, sizes)
        self._fine[is_new] = amplitudes(bars.force_uncertainty**2, force_variances)[is_new]
        of_angles = np.concatenate([one.angles.force_variances() for one in expansions])
        self._angular[is_new] = amplitudes(bars.force_uncertainty**2, of_angles)[is_new]
        self._coarse[is_new] = amplitudes(per_atom, coarse_variances)[is_new]
        self._constant[is_new] = amplitudes(per_atom, np.ones(len(numbers)))[is_new]

    def loadings(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        """Return how S energies depend on independent standard normal variables.

        The first result is for the pair potential, and the second for the angles. Each has a row
        for each energy, in eV.
        """
        self.measure(frames)
        elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        by_kind: dict[tuple[int, int], np.ndarray] = {}
        of_angles = []
        for row, atoms in enumerate(frames):
            expansion = Expansion(atoms)
            amplitudes = (atoms.numbers == elements[:, None]) * self._angular[atoms.numbers]
            of_angles.append((amplitudes @ expansion.angles.values).ravel())
            for kind in expansion.kinds:
                block = by_kind.setdefault(kind.elements, np.zeros((len(frames), len(_CENTRES))))
                block[row] = kind.values.sum(axis=0) * self._amplitudes(kind.elements)
        counts = [np.bincount(atoms.numbers, minlength=ELEMENTS)[elements] for atoms in frames]
        return np.hstack([counts * self._constant[elements], *by_kind.values()]), np.array(
            of_angles
        )

    def stress_loadings(self, expansion: Expansion) -> np.ndarray:
        """Return the same (6, K) for the pair potential's stress in a cell, in eV/Å³.

        It has a block for each pair of the cell's elements, which must have been measured.
        """
        kinds = {kind.elements: kind for kind in expansion.kinds}
        blocks = []
        for elements in combinations_with_replacement(np.unique(expansion.numbers).tolist(), 2):
            block = np.zeros((6, len(_CENTRES)))
            if elements in kinds:
                vectors = kinds[elements].pairs.vectors
                products = full_3x3_to_voigt_6_stress(vectors[:, :, None] * vectors[:, None])
                block = products.T @ kinds[elements].slopes / expansion.volume
            blocks.append(block * self._amplitudes(elements))
        return np.hstack(blocks)

    def drawn(self, expansion: Expansion, seed: Sequence[int], weights: PartWeights) -> Prediction:
        """Return the error of a structure in one draw. Its elements must have been measured."""
        count = len(expansion.numbers)
        constants = np.random.default_rng([*seed, 0]).normal(size=ELEMENTS) * self._constant
        energies = weights.pairs * constants[expansion.numbers]
        forces = np.zeros((count, 3))
        virial = np.zeros((3, 3))
        for kind in expansion.kinds:
            noise = np.random.default_rng([*seed, *kind.elements]).normal(size=len(_CENTRES))
            heights = weights.pairs * noise * self._amplitudes(kind.elements)
            halves = np.repeat(kind.values @ heights / 2, 2)
            energies += np.bincount(kind.pairs.ends.ravel(), halves, count)
            gradients = (kind.slopes @ heights)[:, None] * kind.pairs.vectors
            more_forces, virials = forces_and_virials(*kind.pairs, gradients, count)
            forces += more_forces
            virial += virials.sum(axis=0)
        if weights.angles:
            noise = np.random.default_rng([*seed, ELEMENTS]).normal(size=(ELEMENTS, len(ORDERS)))
            heights = (weights.angles * self._angular[:, None] * noise)[expansion.numbers]
            energies += (heights * expansion.angles.values).sum(axis=1)
            more_forces, virials = expansion.angles.derivatives(heights)
            forces += more_forces
            virial += virials.sum(axis=0)
        stress = full_3x3_to_voigt_6_stress(virial) / expansion.volume if expansion.volume else None
        return Prediction(float(energies.sum()), None, forces, energies, stress)

    def _amplitudes(self, elements: tuple[int, int]) -> np.ndarray:
        """Return the standard deviations (B,) of the Gaussians' weights for a pair of elements."""
        fine, coarse = (np.hypot(*sizes[list(elements)]) for sizes in (self._fine, self._coarse))
        return np.where(_IS_FINE, fine, coarse) / np.sqrt(2)


def _spanning(frames: Sequence[Atoms]) -> list[Atoms]:
    """Return a few evenly spaced structures, and more until they hold all elements."""
    rows = np.linspace(0, len(frames) - 1, PAIR_ERRORS.most_probes).round().astype(int)
    chosen = [frames[row] for row in sorted(set(rows.tolist()))]
    elements = {number for atoms in chosen for number in atoms.numbers}
    for atoms in frames:
        if not elements.issuperset(atoms.numbers):
            chosen.append(atoms)
            elements.update(atoms.numbers)
    return chosen


def _rattled(atoms: Atoms) -> Atoms:
    """Return the copy on which the force bars are read."""
    probe = atoms.copy()
    del probe.constraints
    can_repeat = probe.pbc.any() and not any(charge_and_spin(Atoms(info=probe.info)).values())
    while can_repeat and len(probe) < PAIR_ERRORS.probe_atoms:
        shortest = np.where(probe.pbc, probe.cell.lengths(), np.inf).argmin()
        probe = probe.repeat(1 + (np.arange(3) == shortest))
    probe.rattle(PAIR_ERRORS.rattle, seed=0)
    return probe
