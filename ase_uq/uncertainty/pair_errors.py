"""The error of a model without a posterior, as a random pair potential that has its error bars.

A pretrained, tuned or wrapped model has bars on single structures, but they do not say which errors
are shared. So its error is taken to be a random function of the structure,

    δE = Σ f(r) over the pairs + Σ ε over the atoms

where each pair of elements has a smooth random f, and each element a random ε. Like surroundings
then have like errors, which cancel in a difference. f has three parts.

- The fine part varies over a tenth of a bond's length, and falls off with the distance. Its size is
  such that its forces match the model's force bars.
- The coarse part varies over half of that length. It and ε each match the energy bar.
- The far part also matches the force bars, but does not fall off. A torsion or a change of stacking
  leaves the near neighbours where they are, so only this part sees it.

The first two, with ε, make the "near" error. They are sums of Gaussians in x = ln(r / r₀), where r₀
is the sum of the covalent radii, and the far part is one of Gaussians in r. In shapes, P counts the
pairs, N the atoms, and B all those Gaussians.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.potentials.base import Prediction
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.geometry import charge_and_spin, has_stress
from ase_uq.structures.neighbors import Pairs, find_pairs, forces_and_virials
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
    far_length: float = 0.3
    """Å. The width of the far Gaussians. It was chosen on torsions and on close-packed metals."""
    far_start: float = 0.5
    """Å. The centre of the first of them."""
    far_power: int = 8
    """They are cut off by (1 - (r / cutoff) to this power)², which is flat nearly to its end."""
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
_FAR_CENTRES = np.arange(
    PAIR_ERRORS.far_start, PAIR_ERRORS.cutoff, PAIR_ERRORS.far_length / PAIR_ERRORS.overlap
)
FINE, COARSE, FAR = range(3)
_PARTS = np.r_[
    np.where(PAIR_ERRORS.fine_length == _WIDTHS, FINE, COARSE), [FAR] * len(_FAR_CENTRES)
]
"""(B,): the part that each Gaussian belongs to."""


class PartWeights(NamedTuple):
    """The factors on the near and on the far error."""

    near: float
    far: float


NEAR_ONLY = PartWeights(1.0, 0.0)
BOTH = PartWeights(1.0, 1.0)


def _near_gaussians(distances: np.ndarray, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the values and the slopes of the fine and the coarse part; see `_PairsOfKind`."""
    offsets = (x - _CENTRES) / _WIDTHS
    room = 1 - (distances / PAIR_ERRORS.cutoff) ** 2
    shapes = np.exp(-(offsets**2) - PAIR_ERRORS.decay * x)
    by_x = -(2 * offsets / _WIDTHS + PAIR_ERRORS.decay) * room**2 - 4 * room * (1 - room)
    return shapes * room**2, shapes * by_x / distances**2


def _far_gaussians(distances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the same for the far part."""
    offsets = (distances - _FAR_CENTRES) / PAIR_ERRORS.far_length
    room = 1 - (distances / PAIR_ERRORS.cutoff) ** PAIR_ERRORS.far_power
    shapes = np.exp(-(offsets**2))
    of_shape = -2 * offsets / PAIR_ERRORS.far_length * room**2
    of_cutoff = -2 * PAIR_ERRORS.far_power * room * (1 - room) / distances
    return shapes * room**2, shapes * (of_shape + of_cutoff) / distances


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
        self.kinds = list(self._kinds(find_pairs(atoms, PAIR_ERRORS.cutoff)))

    def _kinds(self, pairs: Pairs) -> Iterator[_PairsOfKind]:
        elements = np.sort(self.numbers[pairs.ends], axis=1)
        keys = elements @ [ELEMENTS, 1]
        for key in np.unique(keys).tolist():
            part = Pairs(pairs.ends[keys == key], pairs.vectors[keys == key])
            distances = part.distances()[:, None]
            x = np.log(part.relative_distances(self.numbers))[:, None]
            both = zip(_near_gaussians(distances, x), _far_gaussians(distances), strict=True)
            yield _PairsOfKind(divmod(key, ELEMENTS), part, *map(np.hstack, both))

    def force_variances(self, part: int) -> np.ndarray:
        """Return each atom's mean square force (N,), if a part's Gaussians have unit amplitudes."""
        variances = np.zeros(len(self.numbers))
        for kind in self.kinds:
            for slopes in kind.slopes[:, part == _PARTS].T:
                gradients = slopes[:, None] * kind.pairs.vectors
                forces, _ = forces_and_virials(*kind.pairs, gradients, len(self.numbers))
                variances += (forces**2).sum(axis=1)
        return variances

    def energy_variance(self) -> float:
        """Return the mean square energy, if the coarse Gaussians have unit amplitudes."""
        return sum(np.sum(kind.values[:, _PARTS == COARSE].sum(axis=0) ** 2) for kind in self.kinds)


class PairErrors:
    """The random error of one model. Its standard deviation is a bar at the model's α."""

    def __init__(self, model: CalibratedModel) -> None:
        self._model = model
        self._sizes = np.full((3, ELEMENTS), np.nan)
        """eV by part and atomic number: the amplitude of the Gaussians."""
        self._constant = np.full(ELEMENTS, np.nan)
        """eV by atomic number: the standard deviation of ε."""

    def measure(self, frames: Sequence[Atoms]) -> None:
        """Set the size of the error on structures like these, for the elements that have none."""
        is_new = np.isnan(self._constant)
        frames = [atoms for atoms in frames if is_new[atoms.numbers].any()]
        if not frames:
            return
        probes = [_rattled(atoms) for atoms in _spanning(frames)]
        expansions = list(map(Expansion, probes))
        bars = self._model.predict(probes).bars
        numbers = bars.signals.numbers
        sizes = bars.signals.sizes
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
        for part in (FINE, FAR):
            variances = np.concatenate([one.force_variances(part) for one in expansions])
            self._sizes[part, is_new] = amplitudes(bars.force_uncertainty**2, variances)[is_new]
        self._sizes[COARSE, is_new] = amplitudes(per_atom, coarse_variances)[is_new]
        self._constant[is_new] = amplitudes(per_atom, np.ones(len(numbers)))[is_new]

    def loadings(self, frames: Sequence[Atoms]) -> tuple[np.ndarray, np.ndarray]:
        """Return how the near and the far errors of S energies depend on normal variables.

        Those are independent, with the variance 1. Each result has the shape (S, K), in eV.
        """
        self.measure(frames)
        elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        by_kind: dict[tuple[int, int], np.ndarray] = {}
        for row, atoms in enumerate(frames):
            for kind in Expansion(atoms).kinds:
                block = by_kind.setdefault(kind.elements, np.zeros((len(frames), len(_PARTS))))
                block[row] = kind.values.sum(axis=0) * self._amplitudes(kind.elements, BOTH)
        counts = [np.bincount(atoms.numbers, minlength=ELEMENTS)[elements] for atoms in frames]
        near = [block[:, _PARTS != FAR] for block in by_kind.values()]
        far = [block[:, _PARTS == FAR] for block in by_kind.values()]
        none = np.zeros((len(frames), 0))  # free atoms have no pairs
        return np.hstack([counts * self._constant[elements], *near]), np.hstack([none, *far])

    def stress_loadings(self, expansion: Expansion) -> np.ndarray:
        """Return the same (6, K) for the near error of a cell's stress, in eV/Å³.

        It has a block for each pair of the cell's elements, which must have been measured.
        """
        kinds = {kind.elements: kind for kind in expansion.kinds}
        blocks = []
        for elements in combinations_with_replacement(np.unique(expansion.numbers).tolist(), 2):
            block = np.zeros((6, len(_PARTS)))
            if elements in kinds:
                vectors = kinds[elements].pairs.vectors
                products = full_3x3_to_voigt_6_stress(vectors[:, :, None] * vectors[:, None])
                block = products.T @ kinds[elements].slopes / expansion.volume
            blocks.append(block * self._amplitudes(elements, NEAR_ONLY))
        return np.hstack(blocks)

    def drawn(self, expansion: Expansion, seed: Sequence[int], weights: PartWeights) -> Prediction:
        """Return the error of a structure in one draw. Its elements must have been measured."""
        count = len(expansion.numbers)
        constants = np.random.default_rng([*seed, 0]).normal(size=ELEMENTS) * self._constant
        energies = weights.near * constants[expansion.numbers]
        forces = np.zeros((count, 3))
        virial = np.zeros((3, 3))
        for kind in expansion.kinds:
            noise = np.random.default_rng([*seed, *kind.elements]).normal(size=len(_PARTS))
            heights = noise * self._amplitudes(kind.elements, weights)
            halves = np.repeat(kind.values @ heights / 2, 2)
            energies += np.bincount(kind.pairs.ends.ravel(), halves, count)
            gradients = (kind.slopes @ heights)[:, None] * kind.pairs.vectors
            more_forces, virials = forces_and_virials(*kind.pairs, gradients, count)
            forces += more_forces
            virial += virials.sum(axis=0)
        stress = full_3x3_to_voigt_6_stress(virial) / expansion.volume if expansion.volume else None
        return Prediction(float(energies.sum()), None, forces, energies, stress)

    def _amplitudes(self, elements: tuple[int, int], weights: PartWeights) -> np.ndarray:
        """Return the standard deviations (B,) of the Gaussians' heights for a pair of elements."""
        by_part = np.hypot(*self._sizes[:, list(elements)].T) / np.sqrt(2)
        return (by_part * [weights.near, weights.near, weights.far])[_PARTS]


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
