"""The Gaussian multipole (GMP) descriptor (Lei and Medford, arXiv:2102.02390).

Each atom carries a model electron density. Gaussian probes of several widths σ, centred on an atom,
measure the multipole moments M_lm(σ) of the total density. Rotational invariants of those moments
are the atom's features, and their number does not grow with the number of elements.

This module defines the radial functions and the list of features. `expansion.py` evaluates them.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.gmp.densities import DensitySource, DensityTable
from ase_uq.gmp.expansion import Basis, Expansion, RadialTable
from ase_uq.gmp.invariants import LINEAR
from ase_uq.gmp.moments import MAX_ORDER
from ase_uq.structures.neighbors import find_pairs, forces_and_virials

FORMS = ("products", "norm", "squared")
"""The ways to make invariants of the moments; see `GMPDescriptor`."""
DEFAULT_SIGMAS = (0.35, 0.5, 0.65, 0.8, 1.0, 1.25, 1.55, 1.9)
"""The default probe widths in Å."""

# Limits on the arguments, which may come from a model file. Lengths are in Å.
MIN_SIGMA = 1e-3
MAX_SIGMA = 100
MAX_WIDTHS = 64
MAX_CUTOFF = 20.0
MAX_FEATURES = 5000


@dataclass(frozen=True)
class DescriptorNumerics:
    """How the radial functions are tabulated, and how the cusp of the norm form is rounded."""

    table_spacing: float = 0.005
    """Å. The length of one polynomial piece. The table's error goes as its sixth power."""
    rounding_share: float = 0.02
    """The cusp is rounded over this share of the largest moment of one neighbour. Set by hand."""
    closest_neighbor: float = 0.2
    """That neighbour is at least this share of the cutoff away. Set by hand."""
    sampled_distances: int = 32
    """At how many distances, from there to the cutoff, its largest moment is looked for."""


NUMERICS = DescriptorNumerics()


class GMPDescriptor:
    """Multipole moments of a model density around each atom, seen through Gaussian probes.

    Parameters
    ----------
    sigmas
        Probe widths in Å.
    orders
        Multipole orders l.
    cutoff
        Neighbour radius in Å.
    form
        ``"products"`` keeps order 0 linear and gives Σ_m M_lm(a) M_lm(b) for all widths a ≤ b.
        ``"squared"`` gives the terms with a = b, order 0 too, and ``"norm"`` their square roots.
    smooth
        Fade neighbours out towards the cutoff, and round off the cusp that ``"norm"`` has at
        symmetric sites. The paper's descriptor is ``"norm"`` or ``"squared"`` with
        ``smooth=False``.
    densities
        Path to a JSON table of model densities. The default covers H to Rn.

    >>> from ase.build import molecule
    >>> GMPDescriptor([0.5, 1.0], [0, 1, 2], 6.0, form="norm").features(molecule("H2O")).shape
    (3, 6)
    """

    def __init__(
        self,
        sigmas: Iterable[float] = DEFAULT_SIGMAS,
        orders: Iterable[int] = (0, 1, 2, 3),
        cutoff: float = 5.5,
        *,
        form: str = "products",
        smooth: bool = True,
        densities: DensitySource = None,
    ) -> None:
        self.sigmas = tuple(float(sigma) for sigma in sigmas)
        orders = tuple(orders)
        _check_arguments(self.sigmas, orders, cutoff, form)
        self.orders = tuple(int(order) for order in orders)
        self.cutoff = float(cutoff)
        self.form = form
        self.smooth = bool(smooth)
        if self.size > MAX_FEATURES:
            raise InputError(
                f"these widths and orders give {self.size:,} features, over the limit of "
                f"{MAX_FEATURES:,}; use fewer, or form='norm'"
            )
        self.densities = DensityTable(densities)

    @property
    def size(self) -> int:
        """The number of features of one atom."""
        return len(self.terms)

    def features(self, atoms: Atoms) -> np.ndarray:
        """Return the features, shape (N, F). Orders are the outer loop and widths the inner."""
        return self._expand(atoms).features

    def gradient(self, atoms: Atoms, weights: np.ndarray) -> np.ndarray:
        """Return the derivative (N, 3) of ``sum(weights * features)`` by the positions, in 1/Å."""
        expansion = self._expand(atoms)
        gradients = expansion.pair_gradients(np.broadcast_to(weights, expansion.features.shape))
        forces, _ = forces_and_virials(*expansion.pairs, gradients, len(atoms))
        return -forces

    def radial(self, number: int, distances: np.ndarray) -> np.ndarray:
        """Return the radial functions R of one element, shape (distances, max(orders) + 1, widths).

        A neighbour at the vector d, in Å, adds R_l(|d|) Y_lm(d) to the moment M_lm. For a probe
        exp(-α r²) with α = 1/2σ², a density Σ B exp(-β r²), and γ = α + β,

            R_l(r) = sqrt((2l)! / 2^l) Σ B (α/γ)^(3/2) (β/γ)^l exp(-αβ r²/γ)

        With the first factor, a plain sum over m equals the paper's weighted sum. With ``smooth``,
        R is multiplied by (1 - (r/cutoff)⁴)³.
        """
        heights, beta = self.densities[number]
        alpha = 0.5 / np.square(self.sigmas)[:, None]
        gamma = alpha + beta
        orders = range(max(self.orders) + 1)
        norms = np.sqrt([math.factorial(2 * order) / 2**order for order in orders])
        powers = np.array(orders)[:, None, None]
        amplitudes = heights * (alpha / gamma) ** 1.5 * (beta / gamma) ** powers
        decay = np.exp(-np.square(distances)[:, None, None] * (alpha * beta / gamma))
        # The axes are the distance r, the order l, the width s and the density's Gaussian g.
        values = np.einsum("rsg,lsg->rls", decay, amplitudes) * norms[:, None]
        if self.smooth:
            envelope = np.maximum(1 - (distances / self.cutoff) ** 4, 0) ** 3
            values *= envelope[:, None, None]
        return values

    @cached_property
    def terms(self) -> np.ndarray:
        """The order l and the indices a and b of two widths for each feature, shape (F, 3).

        A feature that is a moment itself, and not a product of two, has `LINEAR` for b.
        """
        widths = range(len(self.sigmas))
        rows: list[tuple[int, int, int]] = []
        for order in self.orders:
            if self.form != "products":
                rows += [(order, a, a) for a in widths]
            elif order == 0:
                rows += [(order, a, LINEAR) for a in widths]
            else:
                rows += [(order, a, b) for a, b in combinations_with_replacement(widths, 2)]
        return np.array(rows, dtype=np.int64)

    @cached_property
    def rounding(self) -> np.ndarray | None:
        """The ε (F,) of the norm form's features sqrt(Σ_m M² + ε²) - ε, or None for other forms."""
        if self.form != "norm":
            return None
        if not self.smooth:
            return np.zeros(self.size)
        # Features differ by many powers of ten, so ε follows the size of one neighbour's term.
        closest = NUMERICS.closest_neighbor * self.cutoff
        distances = np.linspace(closest, self.cutoff, NUMERICS.sampled_distances)
        by_element = [np.abs(self.radial(number, distances)) for number in self.densities.numbers]
        typical_radial = np.median(by_element, axis=0)
        orders = self.terms[:, 0]
        widths = self.terms[:, 1]
        neighbor_moments = typical_radial[:, orders, widths] * distances[:, None] ** orders
        return NUMERICS.rounding_share * neighbor_moments.max(axis=0)

    def todict(self) -> dict[str, Any]:
        """Return the arguments that rebuild this descriptor, as JSON types."""
        return {
            "sigmas": list(self.sigmas),
            "orders": list(self.orders),
            "cutoff": self.cutoff,
            "form": self.form,
            "smooth": self.smooth,
            "densities": self.densities.todict(),
        }

    @classmethod
    def fromdict(cls, arguments: Mapping[str, Any]) -> GMPDescriptor:
        """Rebuild a descriptor from the result of `todict`.

        The densities must be a mapping, so that a model file cannot name another file to read.
        """
        return cls(**{**arguments, "densities": dict(arguments["densities"])})

    @cached_property
    def _basis(self) -> Basis:
        table = RadialTable(self.radial, self.cutoff, NUMERICS.table_spacing)
        return Basis(table, self.terms, self.rounding)

    def _expand(self, atoms: Atoms) -> Expansion:
        return self._basis.expand(atoms.numbers, find_pairs(atoms, self.cutoff))


def _check_arguments(
    sigmas: tuple[float, ...], orders: tuple[int, ...], cutoff: float, form: str
) -> None:
    """Raise `InputError` for the first argument of `GMPDescriptor` that is out of range."""
    sigmas_in_range = all(MIN_SIGMA <= sigma <= MAX_SIGMA for sigma in sigmas)
    if not 0 < len(sigmas) <= MAX_WIDTHS or not sigmas_in_range:
        raise InputError(
            f"sigmas must be 1 to {MAX_WIDTHS} widths from {MIN_SIGMA} to {MAX_SIGMA} Å"
        )
    allowed = range(MAX_ORDER + 1)
    if not 0 < len(orders) <= len(allowed) or any(order not in allowed for order in orders):
        raise InputError(f"orders must be whole numbers from 0 to {MAX_ORDER}")
    if not 0 < cutoff <= MAX_CUTOFF:
        raise InputError(f"cutoff must be above 0 and at most {MAX_CUTOFF:g} Å, not {cutoff}")
    if form not in FORMS:
        raise InputError(f"form must be one of {', '.join(FORMS)}, not {form!r}")
