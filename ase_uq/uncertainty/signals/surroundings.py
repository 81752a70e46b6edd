"""Signals for how unlike the training set an atom's surroundings are, whatever the model sees.

A signal is a quantity that hints at the error and needs no label. A network's last layer is blind
to directions that its data never moved in: a wider cell, another density or composition, a missing
neighbour. So the surroundings get a descriptor that is independent of any model: the moments of
order 0 to 2 of the neighbours, resolved by distance and by element. An atom's Mahalanobis distance
from the training atoms of its element is large in just those directions.

In shapes, S counts structures, A or N atoms, and D the values of the descriptor. The first third of
those, of order 0, is its radial part. 119 is a table by atomic number.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Self

import numpy as np
from ase import Atoms

from ase_uq.gmp.expansion import Moments, RadialTable
from ase_uq.potentials.base import REACH, Potential
from ase_uq.potentials.chunks import in_chunks
from ase_uq.potentials.repulsion import shortest_distances
from ase_uq.runtime.compiling import compiled, vectorised
from ase_uq.runtime.threads import one_blas_thread
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs, all_pairs
from ase_uq.uncertainty.signals.base import Signals, signal
from ase_uq.uncertainty.signals.neighborhood import around
from ase_uq.uncertainty.training_set import Reference, surroundings_reach

ORDERS = 3
"""The angular orders 0, 1 and 2 of the moments. The compiled kernels read this."""
SQUARED_LENGTH_FLOOR = 1e-4
"""Added under the root of a moment's length, which would otherwise have a kink at zero."""
LARGEST_REACH = 20
"""Å. A model file that states a larger radius of the surroundings is refused."""


@dataclass(frozen=True)
class DescriptorChoices:
    """The form of the descriptor. All were set by hand, and saved models depend on them."""

    waves: int = 8
    """Number of radial functions, which are cosines."""
    code_length: int = 4
    """An element is encoded by at most this many numbers, so that D stays small for many."""
    unseen_code: float = 1.5
    """Every number in the code of a new element. The codes of known elements have length 1."""
    knot_spacing: float = 0.1
    """Å between the knots of the table of radial functions."""
    warp: float = 0.8
    """How much faster the cosines oscillate near the atom, and slower near the cutoff."""
    softening: float = 0.25
    """Å², added to r² where a moment of order l is divided by rˡ, which keeps it finite."""


@dataclass(frozen=True)
class SpreadChoices:
    """How the spread of the training atoms' descriptors is estimated. All were set by hand.

    The ridge is a share of the mean variance, which is added in every direction.
    """

    most_atoms: int = 40_000
    """About the most training atoms that are used. A larger set is sampled."""
    rare_share: float = 0.02
    """All atoms of an element are kept if it makes up less than this share of a chunk."""
    ridge: float = 1e-8
    """The share that is always added."""
    small_sample_ridge: float = 0.01
    """This times (D / atoms)⁴ is added too, as few atoms miss some directions by chance."""
    largest_small_sample_ridge: float = 0.1
    """The most that a small sample adds."""
    least_variance: float = 1e-12
    """An absolute variance that is added too, so that identical atoms have an inverse."""


@dataclass(frozen=True)
class CoordinationRamp:
    """How a neighbour fades out of a coordination number, in sums of the two covalent radii."""

    end: float = 1.4
    """A neighbour beyond this distance does not count. It was set by hand."""
    width: float = 0.2
    """Its count falls from 1 to 0 over this distance before the end."""


DESCRIPTOR = DescriptorChoices()
SPREAD = SpreadChoices()
COORDINATION = CoordinationRamp()


@signal
def surroundings_pass(signals: Signals) -> tuple[np.ndarray, np.ndarray]:
    """The results of one pass over the atoms that this process measures.

    They are each atom's distance, and the sums that `drift` is made of.
    """
    reference = signals.training.references["surroundings"]
    numbers, sizes, pairs = signals.part
    values = reference.descriptors(numbers, pairs)
    return _distances_and_drift_sums(
        values, reference.groups[numbers], sizes, reference.centres, reference.whitening
    )


@signal
def surroundings(signals: Signals) -> np.ndarray:
    """Each atom's distance (A,) from the training atoms of its element, in standard deviations."""
    return signals.joined(signals.surroundings_pass[0])


@signal
def nearby_surroundings(signals: Signals) -> np.ndarray:
    """The root mean square (A,) of `surroundings` over each atom and its neighbours."""
    return around(signals, signals.surroundings)


@signal
def all_surroundings(signals: Signals) -> np.ndarray:
    """The root mean square (S,) of `surroundings` over each whole structure."""
    return np.sqrt(signals.averages(signals.surroundings**2))


@signal
def drift(signals: Signals) -> np.ndarray:
    """The distance (S,) of the atoms' mean radial part from that of the training set.

    Thermal noise cancels in the mean, and a strain or another composition does not.
    """
    return _drift(signals.summed(signals.surroundings_pass[1]))


@dataclass(frozen=True)
class Surroundings(Reference):
    """The mean and the spread of the training atoms' descriptors.

    There are G groups of atoms: one for each training element, and a last one of all atoms.
    """

    name = "surroundings"

    reach: np.ndarray
    """The radius of the surroundings in Å, as a scalar."""
    codes: np.ndarray
    """The random weights (119, code length) with which a neighbour of each element counts."""
    groups: np.ndarray
    """The group (119,) of each element. A new element has the last."""
    centres: np.ndarray
    """The mean descriptor (G, D) of each group."""
    whitening: np.ndarray
    """The matrices (G, D, D) that turn a difference from the mean into standard deviations.

    Each is lower triangular, except that its first rows are the radial part's principal axes.
    """
    shortest: np.ndarray
    """The shortest distance (119, 119) in Å between two elements; infinite beyond the reach."""
    neighbors: np.ndarray
    """The lowest and the highest `neighbor_counts` (G, 2) in each group."""

    @classmethod
    def of(cls, potential: Potential, frames: Sequence[Atoms]) -> Self:
        """Describe the atoms of the training structures, or a random sample of them."""
        reach = surroundings_reach(potential)
        elements = np.unique(np.concatenate([atoms.numbers for atoms in frames]))
        groups = np.full(ELEMENTS, len(elements))
        groups[elements] = np.arange(len(elements))
        codes = _element_codes(elements)
        table = _radial_table(codes, reach)
        shortest = np.full((ELEMENTS, ELEMENTS), np.inf)
        thinning = 1 + sum(map(len, frames)) // SPREAD.most_atoms
        parts = list[tuple[np.ndarray, ...]]()
        for _, chunk in in_chunks(frames):
            numbers = np.concatenate([atoms.numbers for atoms in chunk])
            pairs = all_pairs(chunk, reach)
            shortest = np.minimum(shortest, shortest_distances(numbers, pairs))
            kept = _sampled_atoms(numbers, thinning, seed=len(parts))
            values = _descriptors(table, codes, numbers, pairs)[kept]
            parts.append((groups[numbers[kept]], values, neighbor_counts(numbers, pairs)[kept]))
        atom_groups, values, counts = map(np.concatenate, zip(*parts, strict=True))
        # A group without atoms, as the last one always is, takes all atoms.
        members = [
            (atom_groups == group) | (group not in atom_groups)
            for group in range(len(elements) + 1)
        ]
        with one_blas_thread:
            spreads = [_centre_and_whitening(values[chosen]) for chosen in members]
        centres, whitening = map(np.array, zip(*spreads, strict=True))
        ranges = np.array([[counts[chosen].min(), counts[chosen].max()] for chosen in members])
        return cls(np.array(reach), codes, groups, centres, whitening, shortest, ranges)

    def descriptors(self, numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
        """Return (N, D): the moments of order 0, and the lengths of those of each higher order."""
        return _descriptors(self._table, self.codes, numbers, pairs)

    def whitened(self, numbers: np.ndarray, pairs: Pairs, rows: np.ndarray) -> np.ndarray:
        """Return how the atoms in ``rows`` differ from their element's mean, (rows, D).

        The unit is the standard deviation among the training atoms.
        """
        values = self.descriptors(numbers, pairs)[rows]
        groups = self.groups[numbers[rows]]
        for group in np.unique(groups):
            chosen = groups == group
            values[chosen] = (values[chosen] - self.centres[group]) @ self.whitening[group].T
        return values

    @cached_property
    def _table(self) -> RadialTable:
        return _radial_table(self.codes, float(self.reach))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, np.ndarray]) -> Self:
        """Check the arrays of a model file, and build the reference from them."""
        codes = checked(arrays, "codes", (ELEMENTS, None))
        groups = checked(arrays, "groups", (ELEMENTS,), "i")
        count = int(groups.max()) + 1
        width = ORDERS * DESCRIPTOR.waves * codes.shape[1]
        if groups.min() < 0 or not REACH <= checked(arrays, "reach", ()) <= LARGEST_REACH:
            raise ValueError("the surroundings are out of range")
        return cls(
            arrays["reach"],
            codes,
            groups,
            checked(arrays, "centres", (count, width)),
            checked(arrays, "whitening", (count, width, width)),
            checked(arrays, "shortest", (ELEMENTS, ELEMENTS), finite=False),
            checked(arrays, "neighbors", (count, 2)),
        )


def neighbor_counts(numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return each atom's coordination (N,), counted smoothly out to 1.3 bond lengths."""
    lengths = pairs.relative_distances(numbers)
    terms = np.clip((COORDINATION.end - lengths) / COORDINATION.width, 0, 1)
    return np.bincount(pairs.ends.ravel(), np.repeat(terms, 2), len(numbers))


def _sampled_atoms(numbers: np.ndarray, thinning: int, seed: int) -> np.ndarray:
    """Return the mask of one random atom in ``thinning``, and of all atoms of rare elements."""
    rare = np.bincount(numbers)[numbers] < SPREAD.rare_share * len(numbers)
    drawn = np.random.default_rng(seed).random(len(numbers)) < 1 / thinning
    return rare | drawn


def _centre_and_whitening(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean (D,) of descriptors (N, D), and their `Surroundings.whitening` (D, D)."""
    count, width = values.shape
    centre = values.mean(axis=0)
    covariance = (values - centre).T @ (values - centre) / count
    for_small_sample = SPREAD.small_sample_ridge * (width / count) ** 4
    share = SPREAD.ridge + min(for_small_sample, SPREAD.largest_small_sample_ridge)
    ridge = share * np.trace(covariance) / width + SPREAD.least_variance
    covariance = covariance + ridge * np.eye(width)
    radial = width // ORDERS
    whitening = np.tril(np.linalg.inv(np.linalg.cholesky(covariance)))
    variances, axes = np.linalg.eigh(covariance[:radial, :radial])
    whitening[:radial, :radial] = (axes / np.sqrt(variances)).T
    return centre, whitening


def _element_codes(elements: np.ndarray) -> np.ndarray:
    """Return `Surroundings.codes`: a random unit vector for each of these atomic numbers."""
    width = min(len(elements), DESCRIPTOR.code_length)
    drawn = np.linalg.qr(np.random.default_rng(0).normal(size=(len(elements), width)))[0]
    codes = np.full((ELEMENTS, width), DESCRIPTOR.unseen_code)
    codes[elements] = drawn / np.linalg.norm(drawn, axis=1, keepdims=True)
    return codes


def _radial_table(codes: np.ndarray, reach: float) -> RadialTable:
    """Tabulate the radial functions out to a little beyond ``reach``, in Å."""
    # It ends in a piece that is zero, which then serves all pairs beyond the reach.
    return RadialTable(
        partial(_radial_functions, codes, reach),
        reach + 3 * DESCRIPTOR.knot_spacing,
        DESCRIPTOR.knot_spacing,
    )


def _radial_functions(
    codes: np.ndarray, reach: float, number: int, distances: np.ndarray
) -> np.ndarray:
    """Return the weights (distances, ORDERS, D / ORDERS) of a neighbour of one element."""
    x = np.minimum(distances / reach, 1)[:, None]
    warped = x + DESCRIPTOR.warp * x * (1 - x)
    envelope = (1 - x**2) ** 2
    waves = np.cos(np.pi * warped * np.arange(DESCRIPTOR.waves)) * envelope
    values = (codes[number][:, None] * waves[:, None]).reshape(len(distances), 1, -1)
    softened_squares = distances[:, None, None] ** 2 + DESCRIPTOR.softening
    orders = np.arange(ORDERS)[:, None]
    return values * softened_squares ** (-orders / 2)


def _descriptors(
    table: RadialTable, codes: np.ndarray, numbers: np.ndarray, pairs: Pairs
) -> np.ndarray:
    """Return the descriptor (N, D) of each atom."""
    moments = Moments(pairs, *table.lookup(numbers), table.spacing)
    return _rotational_invariants(moments.values, codes.shape[1] * DESCRIPTOR.waves)


@vectorised
def _rotational_invariants(moments: np.ndarray, width: int) -> np.ndarray:
    """Return (N, D): the moments of order 0, and the lengths of those of each higher order."""
    out = np.full((len(moments), ORDERS * width), SQUARED_LENGTH_FLOOR)
    for atom in range(len(out)):
        for order in range(1, ORDERS):
            # The 2l + 1 components of order l begin at row l².
            for row in range(order * order, (order + 1) * (order + 1)):
                for k in range(width):
                    out[atom, order * width + k] += moments[atom, row, k] ** 2
        for k in range(ORDERS * width):
            out[atom, k] = moments[atom, 0, k] if k < width else np.sqrt(out[atom, k])
    return out


@vectorised
def _distances_and_drift_sums(
    values: np.ndarray,
    groups: np.ndarray,
    sizes: np.ndarray,
    centres: np.ndarray,
    whitening: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each atom's Mahalanobis distance (at least 1), and the sums for `_drift`."""
    width = values.shape[1]
    radial = values.shape[1] // ORDERS
    stop = 0
    distances = np.zeros(len(values))
    totals = np.zeros((len(sizes), len(centres), radial + 1))
    offset = np.empty(width)
    along = np.empty(width)
    for index in range(len(sizes)):
        stop += sizes[index]
        for atom in range(stop - sizes[index], stop):
            group = groups[atom]
            squared = 1.0
            weight = 0.0
            for k in range(width):
                offset[k] = values[atom, k] - centres[group, k]
            for axis in range(width):
                total = 0.0
                row = whitening[group, axis]
                # The rest of the row is zero. Its used length is rounded up to a multiple of 8.
                for k in range(max(radial, (axis // 8 + 1) * 8)):
                    total += row[k] * offset[k]
                along[axis] = total
                squared += total * total
                if axis == radial - 1:
                    weight = 1 / (radial + squared)  # so that a few odd atoms are no drift
            distances[atom] = np.sqrt(squared)
            totals[index, group, radial] += weight
            for axis in range(radial):
                totals[index, group, axis] += weight * along[axis]
    return distances, totals


@compiled
def _drift(totals: np.ndarray) -> np.ndarray:
    """Return the length (S,) of the weighted mean of the whitened radial parts.

    ``totals`` (S, G, radial + 1) holds each group's weighted sums along the radial axes, and then
    the sum of its weights. The groups' means are combined as a root mean square.
    """
    squares = np.zeros(len(totals))
    radial = totals.shape[2] - 1
    for index in range(len(totals)):
        weights = totals[index, :, radial]
        for group in np.flatnonzero(weights):
            for axis in range(radial):
                squares[index] += totals[index, group, axis] ** 2 / weights[group]
        squares[index] /= weights.sum()
    return np.sqrt(squares)
