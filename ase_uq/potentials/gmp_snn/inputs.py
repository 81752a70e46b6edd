"""From GMP moments to a network's inputs: decorrelated, centred by element, and scaled."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from ase.data import covalent_radii

from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.gmp.expansion import Basis, Expansion, Moments, RadialTable
from ase_uq.storage.arrays import ELEMENTS, checked
from ase_uq.structures.neighbors import Pairs

SPACING = 0.04
"""Å between the knots of the radial tables."""
CHARGE_POWERS = (0.0, 1.0, 0.5)
"""Part of the meaning of a saved model: changing them needs a new format version."""

# Chosen on validation frames, on frames hotter than the training data, and on MD runs.
PRIOR_REACH = 0.9
WHITENING_FLOOR = 3e-3
SCALAR_DAMPING = 0.8
ORDER_DAMPING = 0.75
CHANNEL_DAMPING = 0.9
INPUT_SIZE = 0.5
SPREAD_FLOOR = 0.1


@dataclass(frozen=True)
class InputMap:
    """Maps a structure to inputs ``(features - centres[Z]) @ projection``.

    Neighbouring widths give nearly collinear moments. For the products form, ``mixing``
    (orders, widths, widths) recombines them inside the radial table, at no run-time cost, and
    ``projection`` (F, F) only scales. For the published forms, the projection decorrelates.
    """

    descriptor: GMPDescriptor
    mixing: np.ndarray
    centres: np.ndarray
    projection: np.ndarray

    @classmethod
    def fitted(cls, descriptor: GMPDescriptor, numbers: np.ndarray, pairs: Pairs) -> InputMap:
        """Fit the map to a sample of training atoms."""
        size = descriptor.size
        mixing = fitted_mixing(descriptor, numbers, pairs)
        inputs = cls(descriptor, mixing, np.zeros((ELEMENTS, size)), np.eye(size))
        features = inputs.expand(numbers, pairs).features
        centres = centres_of(numbers, features)
        deviations = features - centres[numbers]
        if descriptor.form == "products":
            projection = np.eye(size) / np.sqrt(np.mean(deviations**2) + SPREAD_FLOOR**2)
        else:
            covariance = deviations.T @ deviations / len(deviations)
            floors = 1e-6 * np.mean(features**2, axis=0) + 1e-12
            projection = _whitening(covariance + np.diag(floors))
        return replace(inputs, centres=centres, projection=INPUT_SIZE * projection)

    def expand(self, numbers: np.ndarray, pairs: Pairs) -> Expansion:
        """Return the features, before centring and projection."""
        return self.basis.expand(numbers, pairs)

    @property
    def size(self) -> int:
        """The number of features of one atom."""
        return self.descriptor.size

    def project(self, values: np.ndarray) -> np.ndarray:
        """Return ``projection @ values``."""
        return self.projection @ values

    def arrays(self) -> dict[str, np.ndarray]:
        return {"mixing": self.mixing, "centres": self.centres, "projection": self.projection}

    @classmethod
    def from_arrays(cls, descriptor: GMPDescriptor, arrays: Mapping[str, np.ndarray]) -> InputMap:
        size = descriptor.size
        widths = len(descriptor.sigmas)
        return cls(
            descriptor,
            checked(arrays, "mixing", (max(descriptor.orders) + 1, widths, widths)),
            checked(arrays, "centres", (ELEMENTS, size)),
            checked(arrays, "projection", (size, size)),
        )

    @cached_property
    def basis(self) -> Basis:
        descriptor = self.descriptor
        table = RadialTable(MixedRadial(descriptor, self.mixing), descriptor.cutoff, SPACING)
        return Basis(table, descriptor.terms, descriptor.rounding, descriptor.form != "products")


def centres_of(numbers: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return each element's mean features (119, F); those of all atoms for an absent one."""
    centres = np.tile(features.mean(axis=0), (ELEMENTS, 1))
    for number in np.unique(numbers):
        centres[number] = features[numbers == number].mean(axis=0)
    return centres


def element_codes(descriptor: GMPDescriptor) -> np.ndarray:
    """Return each atom's own GMP term, decorrelated over the density table; (119, widths).

    This constant is how the descriptor tells the central atom's element. It would swamp the
    neighbours' moments, so it enters the network separately.
    """
    numbers = descriptor.densities.numbers
    own = np.array([descriptor.radial(z, np.zeros(1))[0, 0] for z in numbers])
    own = np.log(np.abs(own) + 1e-12)
    own -= own.mean(axis=0)
    codes = np.zeros((ELEMENTS, own.shape[1]))
    codes[numbers] = own @ _whitening(own.T @ own / len(own) + 1e-12 * np.eye(own.shape[1]))
    return codes


@dataclass(frozen=True)
class MixedRadial:
    """For the products form, a neighbour's density is divided by a power of its charge.

    Otherwise a hydrogen atom is lost beside an oxygen atom, and the network describes their bond
    by the oscillating fine structure of the oxygen's density, which extrapolates badly. The power
    cycles over the widths, so that a light atom nearby differs from a heavy one further off.
    """

    descriptor: GMPDescriptor
    mixing: np.ndarray

    def __call__(self, number: int, distances: np.ndarray) -> np.ndarray:
        radial = self.descriptor.radial(number, distances)
        if self.descriptor.form != "products":
            return radial
        charge = abs(self.descriptor.densities.charge(number)) or 1.0
        powers = np.resize(CHARGE_POWERS, len(self.descriptor.sigmas))
        return np.einsum("rls,lsk->rlk", radial / charge**powers, self.mixing)


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Return columns that decorrelate, strongest direction first; weak ones are not blown up."""
    spread = np.sqrt(np.diag(covariance)) + 1e-150
    values, vectors = np.linalg.eigh(covariance / spread / spread[:, None])
    scales = np.sqrt(values.clip(0) + WHITENING_FLOOR**2 * max(values[-1], 1.0))
    return (vectors / spread[:, None] / scales)[:, ::-1]


def fitted_mixing(descriptor: GMPDescriptor, numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Whiten each order's moments over the widths, for the products form; (orders, widths, widths).

    Whitened on the data alone, a combination can be tame at every training distance and huge
    just outside them, which is a hole for MD to fall into. So the covariance also counts a single
    neighbour at all distances from just under the shortest seen to the cutoff. Higher orders and
    finer combinations are then damped, so that weight decay prefers the smooth explanation.
    """
    orders = max(descriptor.orders) + 1
    widths = len(descriptor.sigmas)
    radial = MixedRadial(descriptor, np.tile(np.eye(widths), (orders, 1, 1)))
    if descriptor.form != "products":
        return radial.mixing
    table = RadialTable(radial, descriptor.cutoff, SPACING)
    moments = Moments(pairs, *table.lookup(numbers), table.spacing).values[:, :, :widths]
    distances = pairs.distances()
    ends = numbers[pairs.ends]
    single = []
    for number in np.unique(numbers):
        moments[numbers == number, 0] -= moments[numbers == number, 0].mean(axis=0)
        shortest = distances[(ends == number).any(axis=1)].min(initial=2 * covalent_radii[number])
        r = np.linspace(PRIOR_REACH * min(shortest, descriptor.cutoff), descriptor.cutoff, 100)
        single.append(radial(number, r) * (r[:, None] ** np.arange(orders))[:, :, None])
    weight = max(2 * len(distances) / len(numbers), 1)
    mixing = []
    for order in range(orders):
        seen = moments[:, order**2 : (order + 1) ** 2].reshape(-1, widths)
        prior = np.concatenate(single)[:, order]
        rows = 2 * order + 1
        covariance = seen.T @ seen / len(seen) + weight / rows * prior.T @ prior / len(prior)
        damping = CHANNEL_DAMPING ** np.linspace(0, 7, widths) if order else SCALAR_DAMPING
        mixing.append(_whitening(covariance) * damping * ORDER_DAMPING**order / rows**0.25)
    return np.array(mixing)
