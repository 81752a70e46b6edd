"""A Gaussian process that reproduces a few labels of one system, on top of any model or none.

A network misses its own training forces by more than a usual ``fmax``, so a search on it stalls.
This interpolates. Its kernel is a sum, over the closeness c of the pairs of atoms:

- a Matérn kernel on all pairs at once, much as in Koistinen et al. (arXiv:1706.04606, cited from
  memory). Its mean lies above the labels, which gives every bond a usual stiffness from the start;
- a polynomial in c for each two elements, so that one bond teaches all of its kind;
- a weaker one for each single pair.

Near pairs cannot give every force: a molecule's periodic images turn it, and a field pulls on it.
Where they miss a label's forces in a fixed cell, a Matérn kernel on the positions takes the rest.

The constants of the pairs were chosen with benchmarks/searches.py. Those of the positions are set
by hand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from ase_uq.data.labels import Example
from ase_uq.learning.searching.bonds import Bonds
from ase_uq.learning.searching.flaws import Flaws, energy_flaws, force_noise
from ase_uq.learning.searching.matern import Matern
from ase_uq.potentials.base import Potential
from ase_uq.potentials.pulay import DIAGONAL

MOST_ROWS = 4000
"""Energies and force components that are fitted. The labels that come first count."""
NOISE = 1e-3
"""eV and eV/Å."""
ROUNDING = 1e-13
"""The share of the largest variance that is added to all."""
MISSED, STRAY = 0.01, 0.7
"""Positions count once the pairs miss a force by so many eV/Å. That force lasts for so many Å."""
POWERS = np.array([0.5, 1, 1.5, 2, 3])
SHARED, OWN, REPULSION = 0.04 * 0.6 ** abs(POWERS - 1.5), (0.45, 0.11), 0.02
"""The sizes of the two polynomials' terms, and of a fixed term in c⁴ that keeps atoms apart."""


class Kernel(NamedTuple):
    length: float
    """In √eV, for ten free atoms."""
    amplitude: float
    """eV, for a length of 3."""
    stiffness: float
    """The share of a bond's usual stiffness that comes from the raised mean."""
    springs: float
    """The share that comes from springs, which are slack at the first label."""


VALLEY, PASS = Kernel(8.0, 0.65, 0.4, 0.6), Kernel(4.0, 1.0, 0.7, 0.0)
"""For a relaxation, and for a band."""


class Surrogate(Calculator):
    """Fits ``labels``, the most telling first. ``frames`` show where it will be used.

    The ``prior`` is left out where it explains nothing of the forces, unless ``always_prior``.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        labels: Sequence[Example],
        frames: Sequence[Atoms],
        kernel: Kernel,
        prior: Potential | None = None,
        cell: bool = False,
        noise: float = NOISE,
        always_prior: bool = False,
    ) -> None:
        super().__init__()
        self._bonds = bonds = Bonds([*frames, *(own.atoms for own in labels[:3])], cell)
        labels = labels[: max(MOST_ROWS // (3 * bonds.free.sum() + 7), 3)]
        vectors = [bonds.vectors(own.atoms) for own in labels]
        closeness = np.array(list(map(bonds.closeness, vectors)))
        self._terms = _Terms(bonds, closeness[0])
        self._springs = kernel.springs
        energies, gradients = self._take_prior(prior, labels, always_prior)

        length = kernel.length * (max(bonds.free.sum(), 1) / 10) ** 0.3
        self._mean = energies.max() + kernel.stiffness * self._share * 0.6 * length**2
        jacobians = list(map(bonds.jacobian, vectors))
        variance = (kernel.amplitude * length**2 / 9) ** 2
        self._of_pairs = Matern(closeness, jacobians, bonds.sizes / length, variance)
        blocks = [np.transpose(list(map(self._terms.values, closeness)))]
        blocks += [self._terms.slopes(c) @ own for c, own in zip(closeness, jacobians, strict=True)]
        self._design = sparse.csr_array(sparse.hstack(list(map(sparse.csr_array, blocks))))
        covariance = self._of_pairs.covariance() + (self._design.T @ self._design).toarray()
        targets = np.append(energies - self._mean, gradients)
        weights = self._fit(covariance, targets, labels, noise)
        self._of_pairs.take(weights)
        self._of_terms = self._terms.by_pair(self._design @ weights)

    def calculate(
        self, atoms: Any = None, properties: Any = None, system_changes: Any = all_changes
    ) -> None:
        self.atoms = atoms.copy()
        vectors = self._bonds.vectors(atoms)
        closeness = self._bonds.closeness(vectors)
        energy, slopes = np.einsum("kbp,bp->kp", self._terms.basis(closeness), self._of_terms)
        smooth, smooth_slopes = self._of_pairs.at(closeness)
        energy = energy.sum() + self._mean + smooth
        own = energy, *self._bonds.forces_and_virial(vectors, slopes + smooth_slopes)
        energy, forces, virial = (a + b for a, b in zip(own, self._of_prior(atoms), strict=True))
        if self._of_positions:
            rest, gradient = self._of_positions.at(self._positions(atoms))
            energy += rest
            forces[self._bonds.free] -= gradient.reshape(3, -1).T
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}
        if self._bonds.cell:
            self.results["stress"] = virial / atoms.cell.volume + self.flaws.pulay * DIAGONAL

    def deviation(self, atoms: Atoms) -> float:
        """Return the standard deviation of the energy in eV. It is for steering, and no promise."""
        closeness = self._bonds.closeness(self._bonds.vectors(atoms))
        terms = self._terms.values(closeness)
        row = self._of_pairs.covariance_with(closeness) + terms @ self._design
        variance = self._of_pairs.variance + terms @ terms
        if self._of_positions:
            row += self._of_positions.covariance_with(self._positions(atoms))
            variance += self._of_positions.variance
        variance -= row @ cho_solve(self._factor, row)
        return self._share * float(np.sqrt(max(variance, 0.0)))

    def _fit(
        self, covariance: np.ndarray, targets: np.ndarray, labels: Sequence[Example], noise: float
    ) -> np.ndarray:
        """Return the weights (R,) of the rows, with room for the reference's `flaws`."""
        count = len(labels)
        of_forces = force_noise(labels)
        noises = np.full(len(targets), noise)
        noises[count:] = max(noise, of_forces)
        self._of_positions: Matern | None = None
        self._factorise(covariance, noises)
        per_pulay = self._per_pulay(labels)
        pulay, of_energies = energy_flaws(self._factor, targets, per_pulay, count)
        self.flaws = Flaws(pulay, of_energies, of_forces if of_forces > noise else 0.0)
        """What the labels show of their reference."""
        if of_energies > noise:
            noises[:count] = of_energies
            self._factorise(covariance, noises)
        targets = targets - pulay * per_pulay
        weights = cho_solve(self._factor, targets)
        missed = (noises[-1] / self._share) ** 2 * abs(weights[count:]).max(initial=0)
        if missed > max(MISSED, 5 * of_forces) and not self._bonds.cell:
            self._of_positions = self._on_positions(labels, missed / self._share)
            self._factorise(covariance + self._of_positions.covariance(), noises)
            weights = cho_solve(self._factor, targets)
            self._of_positions.take(weights)
        return weights

    def _factorise(self, covariance: np.ndarray, noises: np.ndarray) -> None:
        # Labels that nearly coincide would make it singular within rounding.
        floor = ROUNDING * np.diag(covariance).max()
        self._factor = cho_factor(covariance + np.diag((noises / self._share) ** 2 + floor))

    def _per_pulay(self, labels: Sequence[Example]) -> np.ndarray:
        """Return what a Pulay stress of 1 eV/Å³ adds to each row (R,)."""
        gradients = [
            self._bonds.gradient(
                np.zeros((len(label.atoms), 3)), label.atoms.cell.volume * DIAGONAL
            )
            for label in labels
        ]
        return np.append(np.zeros(len(labels)), gradients)

    def _positions(self, atoms: Atoms) -> np.ndarray:
        """Return (D,) in Å, in the order of a gradient."""
        return atoms.positions[self._bonds.free].T.ravel()

    def _on_positions(self, labels: Sequence[Example], force: float) -> Matern:
        """Return a kernel on the positions, for forces of about so many eV/Å."""
        points = np.array([self._positions(own.atoms) for own in labels])
        size = points.shape[1]
        length = STRAY * np.sqrt(self._bonds.free.sum())
        jacobians = [sparse.csr_array(sparse.identity(size))] * len(labels)
        return Matern(points, jacobians, np.full(size, 1 / length), (force * length) ** 2)

    def _take_prior(
        self, prior: Potential | None, labels: Sequence[Example], always: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Use the model unless it would mislead, and return what is left to fit."""
        self._prior = None
        self._share = 1.0
        alone = self._unexplained(labels)
        if prior is None:
            return alone
        self._prior = prior
        left = self._unexplained(labels)
        if always:
            return left
        share = float(np.linalg.norm(left[1]) / (np.linalg.norm(alone[1]) + 1e-9))
        if not share < 1:
            self._prior = None
            return alone
        self._share = max(share, 0.05)
        return left

    def _of_prior(self, atoms: Atoms) -> tuple[Any, Any, Any]:
        """Return an energy, forces, and the stress times the volume."""
        if self._prior is None:
            vectors = self._bonds.vectors(atoms)
            squares = self._bonds.sizes**2
            c = self._bonds.closeness(vectors)
            stretch = c - self._terms.origin
            energy = squares @ (REPULSION * c**4 + self._springs * stretch**2 / 2)
            slopes = squares * (4 * REPULSION * c**3 + self._springs * stretch)
            return energy, *self._bonds.forces_and_virial(vectors, slopes)
        own = (self._prior.predict_with_stress if self._bonds.cell else self._prior.predict)(atoms)
        stress = own.stress if self._bonds.cell else None
        if stress is None:
            return own.energy, own.forces, 0.0
        # The model's Pulay stress is that of its labels, which need not be this reference's.
        return own.energy, own.forces, (stress - self._prior.pulay.of(atoms)) * atoms.cell.volume

    def _unexplained(self, labels: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        energies = []
        gradients = []
        for own in labels:
            energy, forces, virial = self._of_prior(own.atoms)
            if self._bonds.cell:
                virial = own.stress * own.atoms.cell.volume - virial
            energies.append(own.energy - energy)
            gradients.append(self._bonds.gradient(own.forces - forces, virial))
        return np.array(energies), np.array(gradients)


class _Terms:
    """The polynomials' F terms, in eV for a weight of 1. They are zero at the ``origin``."""

    def __init__(self, bonds: Bonds, origin: np.ndarray) -> None:
        self.origin = origin
        sizes = bonds.sizes
        by_kind = sparse.csr_array((sizes**2, (bonds.kinds, np.arange(len(origin)))))
        own = [sparse.diags(size * sizes**power) for power, size in enumerate(OWN, 1)]
        self._matrix = sparse.csr_array(sparse.block_diag([*(s * by_kind for s in SHARED), *own]))
        self._zero = origin ** POWERS[:, None]

    def basis(self, c: np.ndarray) -> np.ndarray:
        """Return each pair's B functions of its closeness, and their slopes: (2, B, P)."""
        powers = c ** POWERS[:, None]
        change = c - self.origin
        values = [*(powers - self._zero), change, change**2]
        return np.array([values, [*(POWERS[:, None] * powers / c), np.ones_like(c), 2 * change]])

    def values(self, c: np.ndarray) -> np.ndarray:
        return self._matrix @ self.basis(c)[0].ravel()

    def slopes(self, c: np.ndarray) -> sparse.csr_array:
        """Return the derivatives (F, P) by the closeness."""
        return self._matrix @ sparse.vstack(list(map(sparse.diags, self.basis(c)[1])))

    def by_pair(self, weights: np.ndarray) -> np.ndarray:
        """Turn weights (F,) of the terms into those (B, P) of the `basis`."""
        return (weights @ self._matrix).reshape(-1, len(self.origin))
