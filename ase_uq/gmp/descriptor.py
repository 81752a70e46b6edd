"""The Gaussian multipole descriptor (Lei and Medford, arXiv:2102.02390)."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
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
MAX_WIDTHS = 64
MAX_CUTOFF = 20.0
MAX_FEATURES = 5000
DEFAULT_SIGMAS = (0.35, 0.5, 0.65, 0.8, 1.0, 1.25, 1.55, 1.9)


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
        symmetric sites. The published descriptor is ``"norm"`` or ``"squared"`` without this.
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
        if not 0 < len(self.sigmas) <= MAX_WIDTHS or not all(1e-3 <= s <= 100 for s in self.sigmas):
            raise InputError(f"sigmas must be 1 to {MAX_WIDTHS} widths from 0.001 to 100 Å")
        if not 0 < len(orders) <= MAX_ORDER + 1 or any(
            n not in range(MAX_ORDER + 1) for n in orders
        ):
            raise InputError(f"orders must be whole numbers from 0 to {MAX_ORDER}")
        if not 0 < cutoff <= MAX_CUTOFF:
            raise InputError(f"cutoff must be above 0 and at most {MAX_CUTOFF:g} Å, not {cutoff}")
        if form not in FORMS:
            raise InputError(f"form must be one of {', '.join(FORMS)}, not {form!r}")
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
        return -forces_and_virials(*expansion.pairs, gradients, len(atoms))[0]

    def radial(self, number: int, distances: np.ndarray) -> np.ndarray:
        """Return R(r) of one element, shape (distances, highest order + 1, widths).

        It includes the factor that makes a plain sum over m the published weighted sum.
        """
        heights, beta = self.densities[number]
        alpha = 0.5 / np.square(self.sigmas)[:, None]
        gamma = alpha + beta
        orders = range(max(self.orders) + 1)
        norms = np.sqrt([math.factorial(2 * order) / 2**order for order in orders])
        amplitudes = heights * (alpha / gamma) ** 1.5 * (beta / gamma) ** np.c_[orders][:, :, None]
        decay = np.exp(-np.square(distances)[:, None, None] * (alpha * beta / gamma))
        values = np.einsum("rsg,lsg->rls", decay, amplitudes) * norms[:, None]
        if self.smooth:
            values *= (np.maximum(1 - (distances / self.cutoff) ** 4, 0) ** 3)[:, None, None]
        return values

    @cached_property
    def terms(self) -> np.ndarray:
        """Order and two width indices of each feature, shape (F, 3)."""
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
        """The ε (F,) in sqrt(Q + ε²) - ε for the norm form, and None for the others."""
        if self.form != "norm":
            return None
        if not self.smooth:
            return np.zeros(self.size)
        # Features differ by many powers of ten, so ε follows the size of one neighbour's term.
        distances = np.linspace(0.2 * self.cutoff, self.cutoff, 32)
        radial = np.median([np.abs(self.radial(z, distances)) for z in self.densities.numbers], 0)
        orders = self.terms[:, 0]
        widths = self.terms[:, 1]
        return 0.02 * (radial[:, orders, widths] * distances[:, None] ** orders).max(axis=0)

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
        """Undo `todict`. The densities must be in it, so that a file cannot name another file."""
        return cls(**{**arguments, "densities": dict(arguments["densities"])})

    @cached_property
    def _basis(self) -> Basis:
        return Basis(RadialTable(self.radial, self.cutoff, 0.005), self.terms, self.rounding)

    def _expand(self, atoms: Atoms) -> Expansion:
        return self._basis.expand(atoms.numbers, find_pairs(atoms, self.cutoff))
