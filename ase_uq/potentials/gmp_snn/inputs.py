"""Fixed inputs for the built-in network: GMP features, decorrelated, centred and scaled.

Gaussian multipole (GMP) moments describe an atom's neighbour density by angular order and by the
width of a Gaussian probe. `InputMap` turns them into well-conditioned inputs when the potential has
``fixed_features``. The default inputs, in `learned_inputs`, start from the same whitening.

A descriptor has one of three forms. The "products" form, the default, keeps the moments of order 0
and multiplies those of each higher order for all pairs of widths. The "published" forms, "squared"
and "norm", are those of the GMP paper: each takes the squared length, or the length, of the moment
of one order and one width. An element's "charge" is the number of electrons in its model density,
which by default are its valence electrons. In shapes, F counts the features, and a table of 119
rows is indexed by atomic number.
"""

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

KNOT_SPACING = 0.04
"""Å between the knots of the radial tables."""
CHARGE_POWERS = (0.0, 1.0, 0.5)
"""A neighbour's density is divided by its charge to these powers in turn; see `MixedRadial`.
They are part of the meaning of a saved model, so changing them needs a new format version."""


@dataclass(frozen=True)
class WhiteningSettings:
    """How the moments are decorrelated and scaled before a fit.

    The values were chosen on validation frames, on frames hotter than the training data, and on MD.
    """

    prior_start: float = 0.9
    """The whitening also counts a made-up neighbour, the "prior". It is placed at distances from
    this share of the shortest one in training up to the cutoff."""
    prior_distances: int = 100
    """The number of distances at which that neighbour is placed."""
    floor: float = 3e-3
    """Directions with less than this share of the largest spread are not scaled up to full size."""
    variance_floor: float = 1e-6
    """For the published forms, this share of a feature's mean square is added to its variance."""
    scalar_damping: float = 0.8
    """The factor on the whitened moments of order 0."""
    order_damping: float = 0.75
    """Moments of order l are multiplied by this to the power l."""
    channel_damping: float = 0.9
    """Above order 0, the weaker whitened directions are multiplied by rising powers of this."""
    max_damping_power: int = 7
    """The power that the weakest direction gets."""
    input_size: float = 0.5
    """The root mean square that the inputs are scaled to."""
    spread_floor: float = 0.1
    """Added in quadrature to the features' spread, so that uniform data are not blown up."""


WHITENING = WhiteningSettings()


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
    """(119, F): the mean features of each element in training."""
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
            spread = np.sqrt(np.mean(deviations**2) + WHITENING.spread_floor**2)
            projection = np.eye(size) / spread
        else:
            covariance = deviations.T @ deviations / len(deviations)
            floors = WHITENING.variance_floor * np.mean(features**2, axis=0) + 1e-12
            projection = _whitening(covariance + np.diag(floors))
        return replace(inputs, centres=centres, projection=WHITENING.input_size * projection)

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
        """Return the arrays for a model file."""
        return {"mixing": self.mixing, "centres": self.centres, "projection": self.projection}

    @classmethod
    def from_arrays(cls, descriptor: GMPDescriptor, arrays: Mapping[str, np.ndarray]) -> InputMap:
        """Rebuild the map from what `arrays` returned, checking the shapes."""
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
        """The radial table and the invariants from which the kernels compute the features."""
        descriptor = self.descriptor
        table = RadialTable(MixedRadial(descriptor, self.mixing), descriptor.cutoff, KNOT_SPACING)
        # The last argument makes an atom count as a neighbour of itself in the published forms.
        return Basis(table, descriptor.terms, descriptor.rounding, descriptor.form != "products")


def centres_of(numbers: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Return each element's mean features (119, F). An absent one gets the mean of all atoms."""
    centres = np.tile(features.mean(axis=0), (ELEMENTS, 1))
    for number in np.unique(numbers):
        centres[number] = features[numbers == number].mean(axis=0)
    return centres


def element_codes(descriptor: GMPDescriptor) -> np.ndarray:
    """Return what each element adds to the moments at its centre (119, widths), decorrelated.

    This constant is how the descriptor tells the central atom's element. It would swamp the
    neighbours' moments, so it enters the network separately.
    """
    numbers = descriptor.densities.numbers
    terms = np.array([descriptor.radial(number, np.zeros(1))[0, 0] for number in numbers])
    terms = np.log(np.abs(terms) + 1e-12)
    terms -= terms.mean(axis=0)
    codes = np.zeros((ELEMENTS, terms.shape[1]))
    covariance = terms.T @ terms / len(terms) + 1e-12 * np.eye(terms.shape[1])
    codes[numbers] = terms @ _whitening(covariance)
    return codes


@dataclass(frozen=True)
class MixedRadial:
    """The GMP radial functions of a neighbour, recombined over the widths by ``mixing``.

    For the products form, the neighbour's density is first divided by a power of its charge.
    Otherwise a hydrogen atom is lost beside an oxygen atom, and the network describes their bond by
    the oscillating fine structure of the oxygen's density, which extrapolates badly. The power
    cycles over the widths, so that a light atom nearby differs from a heavy one further off.
    """

    descriptor: GMPDescriptor
    mixing: np.ndarray

    def __call__(self, number: int, distances: np.ndarray) -> np.ndarray:
        """Return the functions (distances, orders, widths) for this atomic number."""
        radial = self.descriptor.radial(number, distances)
        if self.descriptor.form != "products":
            return radial
        charge = abs(self.descriptor.densities.charge(number)) or 1.0
        powers = np.resize(CHARGE_POWERS, len(self.descriptor.sigmas))
        return np.einsum("rls,lsk->rlk", radial / charge**powers, self.mixing)


def _whitening(covariance: np.ndarray) -> np.ndarray:
    """Return the columns that whiten data of this covariance, strongest direction first."""
    # The tiny term avoids a division by zero.
    spread = np.sqrt(np.diag(covariance)) + 1e-150
    values, vectors = np.linalg.eigh(covariance / spread / spread[:, None])
    scales = np.sqrt(values.clip(0) + WHITENING.floor**2 * max(values[-1], 1.0))
    return (vectors / spread[:, None] / scales)[:, ::-1]


def fitted_mixing(descriptor: GMPDescriptor, numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return the matrices (orders, widths, widths) that whiten each order's moments.

    Only the products form uses them, and the others get identities. Whitened on the data alone, a
    combination of widths can be small at every training distance and huge just outside them. That
    makes a false energy minimum for MD to fall into. So the covariance also counts a single
    neighbour at all distances from just under the shortest seen to the cutoff. Higher orders and
    finer combinations are then damped, so that weight decay prefers the smooth explanation.
    """
    orders = max(descriptor.orders) + 1
    widths = len(descriptor.sigmas)
    radial = MixedRadial(descriptor, np.tile(np.eye(widths), (orders, 1, 1)))
    if descriptor.form != "products":
        return radial.mixing
    table = RadialTable(radial, descriptor.cutoff, KNOT_SPACING)
    moments = Moments(pairs, *table.lookup(numbers), table.spacing).values[:, :, :widths]
    for number in np.unique(numbers):
        moments[numbers == number, 0] -= moments[numbers == number, 0].mean(axis=0)
    prior_moments = _single_neighbor_moments(radial, numbers, pairs)
    # Each pair is listed once, and gives both its atoms a neighbour.
    neighbors_per_atom = max(2 * len(pairs.ends) / len(numbers), 1)
    powers = np.linspace(0, WHITENING.max_damping_power, widths)
    mixing = []
    for order in range(orders):
        components = 2 * order + 1
        seen = moments[:, order**2 : (order + 1) ** 2].reshape(-1, widths)
        prior = prior_moments[:, order]
        prior_covariance = neighbors_per_atom / components * prior.T @ prior / len(prior)
        covariance = seen.T @ seen / len(seen) + prior_covariance
        damping = WHITENING.channel_damping**powers if order else WHITENING.scalar_damping
        order_damping = WHITENING.order_damping**order
        # A feature sums 2l + 1 products of two moments, so its spread grows as √(2l + 1). The
        # fourth root on each moment cancels that.
        mixing.append(_whitening(covariance) * damping * order_damping / components**0.25)
    return np.array(mixing)


def _single_neighbor_moments(radial: MixedRadial, numbers: np.ndarray, pairs: Pairs) -> np.ndarray:
    """Return the moments (rows, orders, widths) of one neighbour, by element and by distance."""
    cutoff = radial.descriptor.cutoff
    orders = np.arange(len(radial.mixing))
    distances = pairs.distances()
    pair_elements = numbers[pairs.ends]
    moments = []
    for number in np.unique(numbers):
        involved = (pair_elements == number).any(axis=1)
        # A bond between two atoms of this element counts as seen.
        shortest = distances[involved].min(initial=2 * covalent_radii[number])
        start = WHITENING.prior_start * min(shortest, cutoff)
        r = np.linspace(start, cutoff, WHITENING.prior_distances)
        moments.append(radial(number, r) * (r[:, None] ** orders)[:, :, None])
    return np.concatenate(moments)
