"""The surrogate of a search: a Gaussian process through a few labels of one system.

A neural network misses even its training forces by more than a usual ``fmax``, so a search on it
stalls. The surrogate interpolates its labels instead. It fits what they differ by from a prior,
which is the learner's potential or else a simple model of bonds.

Its coordinates are the closeness c of each near pair of atoms, which is 1 at a bond length and
decays with the distance (see `pair_coordinates`). Its kernel is a sum of three parts:

- a Matérn kernel on all pairs at once, much as in Koistinen et al. (arXiv:1706.04606, cited from
  memory). Its mean lies above the labels, which gives every bond a usual stiffness from the start;
- a polynomial in c for each two elements, so that one bond teaches all of its kind;
- a weaker polynomial for each single pair.

Near pairs cannot give every force: a molecule's periodic images turn it, and a field pulls on it.
Where they miss a label's forces in a fixed cell, a Matérn kernel on the positions takes the rest.

In shapes, P counts the pairs, D a structure's degrees of freedom, and R the rows of the data, which
are the labels' energies and then their gradients. L counts the labels, which are structures with
the reference's results.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import Calculator, all_changes
from scipy import sparse
from scipy.linalg import cho_factor, cho_solve

from ase_uq.data.labels import Example
from ase_uq.learning.searching.flaws import (
    Flaws,
    FlawSettings,
    estimate_energy_flaws,
    estimate_force_noise,
    largest_energy_jump,
)
from ase_uq.learning.searching.matern import Matern
from ase_uq.learning.searching.pair_coordinates import PairCoordinates, PairCoordinateSettings
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.potentials.base import Potential
from ase_uq.potentials.pulay import DIAGONAL


class Kernel(NamedTuple):
    """The hyperparameters that differ between a search for a minimum and one for a saddle."""

    length: float
    """√eV. The Matérn kernel's length scale, for `SurrogateFitSettings.reference_atoms`."""
    amplitude: float
    """eV. Its standard deviation, at `SurrogateFitSettings.reference_length`."""
    mean_stiffness: float
    """The share of a bond's usual stiffness that comes from the raised mean."""
    spring_stiffness: float
    """The share that comes from springs, which are relaxed at the first label. They act only where
    there is no prior potential."""


@dataclass(frozen=True)
class SurrogateFitSettings(StoredChoices):
    """The kernel and the fit of a `Surrogate`.

    The values for the kernel on the pairs were chosen with benchmarks/searches.py. Those for the
    kernel on the positions were set by hand.
    """

    minimum_length: float = 8.0
    """√eV. `Kernel.length` in a search for a minimum."""
    minimum_amplitude: float = 0.65
    """eV. `Kernel.amplitude` in a search for a minimum."""
    minimum_mean_stiffness: float = 0.4
    """`Kernel.mean_stiffness` in a search for a minimum."""
    minimum_spring_stiffness: float = 0.6
    """`Kernel.spring_stiffness` in a search for a minimum."""
    saddle_length: float = 4.0
    """√eV. `Kernel.length` in a search for a saddle."""
    saddle_amplitude: float = 1.0
    """eV. `Kernel.amplitude` in a search for a saddle."""
    saddle_mean_stiffness: float = 0.7
    """`Kernel.mean_stiffness` in a search for a saddle."""
    saddle_spring_stiffness: float = 0.0
    """`Kernel.spring_stiffness` in a search for a saddle."""
    reference_atoms: int = 10
    """The number of free atoms for which the length scales are given."""
    length_exponent: float = 0.3
    """The length scale grows with this power of the number of free atoms."""
    reference_length: float = 3.0
    """√eV. The amplitudes are given for this length scale, and grow with its square."""

    powers: tuple[float, ...] = (0.5, 1.0, 1.5, 2.0, 3.0)
    """The powers of the closeness in the polynomial that all pairs of two elements share."""
    leading_power: float = 1.5
    """The power whose term has the largest prior size."""
    leading_term_size: float = 0.04
    """That size, as a share of the square of a pair's energy scale."""
    term_size_decay: float = 0.6
    """The factor on that size for each unit by which a power differs from the leading one."""
    single_pair_sizes: tuple[float, ...] = (0.45, 0.11)
    """The prior sizes of the linear and the quadratic term of each single pair."""
    repulsion: float = 0.02
    """The size of a fixed term in c⁴, which keeps atoms apart where there is no prior potential."""

    noise: float = 1e-3
    """eV and eV/Å by which the fit may miss a label, unless the labels show more noise."""
    jitter: float = 1e-13
    """The share of the largest variance that is added to all. Without it, labels that nearly
    coincide would make the covariance singular within rounding."""
    max_rows: int = 4000
    """The most energies and gradient components that are fitted, which bounds the cost."""
    fewest_labels: int = 3
    """This many labels are fitted even if they exceed ``max_rows``."""
    labels_for_pairs: int = 3
    """The near pairs of this many of the first labels join the coordinates."""
    smallest_residual_share: float = 0.05
    """The kernel is scaled by the share of the forces that the prior leaves, but not by less."""

    missed_force: float = 0.01
    """eV/Å. The kernel on the positions is added once the pairs miss a force by more than this."""
    missed_force_in_noises: float = 5.0
    """The miss must also exceed this many times the noise of the forces."""
    position_length: float = 0.7
    """Å that each free atom may move before such a force changes: that kernel's length scale."""

    @property
    def minimum_kernel(self) -> Kernel:
        """The kernel for a relaxation."""
        return Kernel(
            self.minimum_length,
            self.minimum_amplitude,
            self.minimum_mean_stiffness,
            self.minimum_spring_stiffness,
        )

    @property
    def saddle_kernel(self) -> Kernel:
        """The kernel for a band, and for the climb to its saddle."""
        return Kernel(
            self.saddle_length,
            self.saddle_amplitude,
            self.saddle_mean_stiffness,
            self.saddle_spring_stiffness,
        )


class SurrogateSettings(NamedTuple):
    """The three groups of settings that a `Surrogate` needs."""

    fit: SurrogateFitSettings
    pairs: PairCoordinateSettings
    flaws: FlawSettings

    @classmethod
    def of(cls, folder: RunFolder) -> SurrogateSettings:
        """Return the settings with which the run in this folder began."""
        return cls(
            folder.choices(SurrogateFitSettings),
            folder.choices(PairCoordinateSettings),
            folder.choices(FlawSettings),
        )


class Surrogate(Calculator):
    """An ASE calculator that reproduces a few labels of one system, and interpolates between them.

    Parameters
    ----------
    labels
        The most relevant come first, since the last are left out if there are too many.
    frames
        Structures near which it will be used. Their near pairs become its coordinates.
    kernel, settings
        The hyperparameters.
    prior
        A potential to build on. It is left out where it explains nothing of the labels' forces,
        unless ``always_prior`` is set.
    cell
        Whether the stress is fitted and predicted too.
    noise
        The eV and eV/Å by which it may miss a label. The default is that of the settings.
    """

    implemented_properties = ["energy", "free_energy", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        labels: Sequence[Example],
        frames: Sequence[Atoms],
        kernel: Kernel,
        settings: SurrogateSettings,
        prior: Potential | None = None,
        cell: bool = False,
        noise: float | None = None,
        always_prior: bool = False,
    ) -> None:
        super().__init__()
        fit = settings.fit
        self._settings = fit
        self._flaw_settings = settings.flaws
        first_labelled = [label.atoms for label in labels[: fit.labels_for_pairs]]
        pairs = PairCoordinates([*frames, *first_labelled], cell, settings.pairs)
        self._pairs = pairs
        rows_per_label = 3 * pairs.free.sum() + 7  # the forces, six stresses and the energy
        labels = labels[: max(fit.max_rows // rows_per_label, fit.fewest_labels)]

        vectors = [pairs.vectors(label.atoms) for label in labels]
        closeness = np.array(list(map(pairs.closeness, vectors)))
        jacobians = list(map(pairs.jacobian, vectors))
        self._polynomials = _Polynomials(pairs, closeness[0], fit)
        self._spring_stiffness = kernel.spring_stiffness
        energies, gradients = self._choose_prior(prior, labels, always_prior)

        relative_size = max(pairs.free.sum(), 1) / fit.reference_atoms
        length = kernel.length * relative_size**fit.length_exponent
        # Under a Matérn 5/2 kernel, a mean that is 0.6 length² above a label curves by 1 there.
        mean_height = kernel.mean_stiffness * self._residual_share * 0.6 * length**2
        self._mean = energies.max() + mean_height
        variance = (kernel.amplitude * length**2 / fit.reference_length**2) ** 2
        self._pair_kernel = Matern(closeness, jacobians, pairs.scales / length, variance)
        self._design = self._polynomials.design_matrix(closeness, jacobians)

        covariance = self._pair_kernel.covariance() + (self._design.T @ self._design).toarray()
        targets = np.append(energies - self._mean, gradients)
        weights = self._fit(covariance, targets, labels, fit.noise if noise is None else noise)
        self._pair_kernel.set_weights(weights)
        self._basis_weights = self._polynomials.weights_by_pair(self._design @ weights)

    def calculate(
        self, atoms: Any = None, properties: Any = None, system_changes: Any = all_changes
    ) -> None:
        """Compute the energy, the forces and, if it was fitted, the stress."""
        self.atoms = atoms.copy()
        vectors = self._pairs.vectors(atoms)
        closeness = self._pairs.closeness(vectors)
        basis = self._polynomials.basis(closeness)
        pair_energies, pair_slopes = np.einsum("kbp,bp->kp", basis, self._basis_weights)
        matern_energy, matern_slopes = self._pair_kernel.predict(closeness)
        energy = pair_energies.sum() + self._mean + matern_energy
        forces, virial = self._pairs.forces_and_virial(vectors, pair_slopes + matern_slopes)

        prior_energy, prior_forces, prior_virial = self._predict_prior(atoms)
        energy = energy + prior_energy
        forces = forces + prior_forces
        virial = virial + prior_virial
        if self._position_kernel:
            position_energy, gradient = self._position_kernel.predict(self._free_positions(atoms))
            energy += position_energy
            forces[self._pairs.free] -= gradient.reshape(3, -1).T
        self.results = {"energy": energy, "free_energy": energy, "forces": forces}
        if self._pairs.cell:
            # DIAGONAL is the unit tensor in Voigt form. The fit took the Pulay stress out.
            self.results["stress"] = virial / atoms.cell.volume + self.flaws.pulay * DIAGONAL

    def deviation(self, atoms: Atoms) -> float:
        """Return the energy's standard deviation in eV. It steers a search, and is uncalibrated."""
        closeness = self._pairs.closeness(self._pairs.vectors(atoms))
        terms = self._polynomials.values(closeness)
        with_data = self._pair_kernel.covariance_with(closeness) + terms @ self._design
        variance = self._pair_kernel.variance + terms @ terms
        if self._position_kernel:
            with_data += self._position_kernel.covariance_with(self._free_positions(atoms))
            variance += self._position_kernel.variance
        variance -= with_data @ cho_solve(self._cholesky, with_data)
        return self._residual_share * float(np.sqrt(max(variance, 0.0)))

    def _fit(
        self, covariance: np.ndarray, targets: np.ndarray, labels: Sequence[Example], noise: float
    ) -> np.ndarray:
        """Estimate the reference's `flaws`, and return weights (R,) that allow for them."""
        settings = self._settings
        count = len(labels)
        force_noise = estimate_force_noise(labels)
        noises = np.full(len(targets), noise)
        noises[count:] = max(noise, force_noise)
        self._factorise(covariance, noises)

        per_pulay = self._rows_per_pulay(labels)
        pulay, energy_noise = estimate_energy_flaws(
            self._cholesky, targets, per_pulay, count, self._flaw_settings
        )
        shown_noise = min(energy_noise, largest_energy_jump(labels, pulay)) if energy_noise else 0.0
        self.flaws = Flaws(pulay, shown_noise, force_noise if force_noise > noise else 0.0)
        """The noise and the Pulay stress that the labels show."""
        if energy_noise > noise:
            noises[:count] = energy_noise
            self._factorise(covariance, noises)
        targets = targets - pulay * per_pulay
        weights = cho_solve(self._cholesky, targets)

        # A Gaussian process misses each row by its weight times the variance of its noise.
        missed = (noises[-1] / self._residual_share) ** 2 * abs(weights[count:]).max(initial=0)
        tolerated = max(settings.missed_force, settings.missed_force_in_noises * force_noise)
        self._position_kernel: Matern | None = None
        if missed > tolerated and not self._pairs.cell:
            self._position_kernel = self._kernel_on_positions(labels, missed / self._residual_share)
            self._factorise(covariance + self._position_kernel.covariance(), noises)
            weights = cho_solve(self._cholesky, targets)
            self._position_kernel.set_weights(weights)
        return weights

    def _factorise(self, covariance: np.ndarray, noises: np.ndarray) -> None:
        """Store the Cholesky factor of the covariance (R, R), with these noises (R,) added."""
        jitter = self._settings.jitter * np.diag(covariance).max()
        noise_variances = (noises / self._residual_share) ** 2 + jitter
        self._cholesky = cho_factor(covariance + np.diag(noise_variances))

    def _rows_per_pulay(self, labels: Sequence[Example]) -> np.ndarray:
        """Return what a Pulay stress of 1 eV/Å³ adds to each row (R,)."""
        gradients = []
        for label in labels:
            no_forces = np.zeros((len(label.atoms), 3))
            gradients.append(self._pairs.gradient(no_forces, label.atoms.cell.volume * DIAGONAL))
        return np.append(np.zeros(len(labels)), gradients)

    def _free_positions(self, atoms: Atoms) -> np.ndarray:
        """Return the free atoms' positions (D,) in Å, in the order of a gradient."""
        return atoms.positions[self._pairs.free].T.ravel()

    def _kernel_on_positions(self, labels: Sequence[Example], force: float) -> Matern:
        """Return a kernel on the positions, whose forces have about this size in eV/Å."""
        points = np.array([self._free_positions(label.atoms) for label in labels])
        size = points.shape[1]
        length = self._settings.position_length * np.sqrt(self._pairs.free.sum())
        jacobians = [sparse.csr_array(sparse.identity(size))] * len(labels)
        return Matern(points, jacobians, np.full(size, 1 / length), (force * length) ** 2)

    def _choose_prior(
        self, potential: Potential | None, labels: Sequence[Example], always: bool
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take the potential as the prior unless it would mislead, and return the `_residuals`."""
        self._prior = None
        self._residual_share = 1.0
        """The share of the forces that the potential leaves unexplained. It scales the kernel."""
        bare_energies, bare_gradients = self._residuals(labels)
        if potential is None:
            return bare_energies, bare_gradients
        self._prior = potential
        energies, gradients = self._residuals(labels)
        if always:
            return energies, gradients
        share = float(np.linalg.norm(gradients) / (np.linalg.norm(bare_gradients) + 1e-9))
        if not share < 1:
            self._prior = None
            return bare_energies, bare_gradients
        self._residual_share = max(share, self._settings.smallest_residual_share)
        return energies, gradients

    def _predict_prior(self, atoms: Atoms) -> tuple[Any, Any, Any]:
        """Return the prior's energy, forces, and stress times volume."""
        if self._prior is None:
            return self._repulsion_and_springs(atoms)
        if self._pairs.cell:
            prediction = self._prior.predict_with_stress(atoms)
        else:
            prediction = self._prior.predict(atoms)
        if not self._pairs.cell or prediction.stress is None:
            return prediction.energy, prediction.forces, 0.0
        # The model's Pulay stress is that of its labels, which need not be this reference's.
        stress = prediction.stress - self._prior.pulay.of(atoms)
        return prediction.energy, prediction.forces, stress * atoms.cell.volume

    def _repulsion_and_springs(self, atoms: Atoms) -> tuple[Any, Any, Any]:
        """Return the same for the simple model of bonds that stands in for a potential."""
        repulsion = self._settings.repulsion
        springs = self._spring_stiffness
        vectors = self._pairs.vectors(atoms)
        bond_energies = self._pairs.scales**2
        closeness = self._pairs.closeness(vectors)
        stretch = closeness - self._polynomials.origin
        energy = bond_energies @ (repulsion * closeness**4 + springs * stretch**2 / 2)
        slopes = bond_energies * (4 * repulsion * closeness**3 + springs * stretch)
        forces, virial = self._pairs.forces_and_virial(vectors, slopes)
        return energy, forces, virial

    def _residuals(self, labels: Sequence[Example]) -> tuple[np.ndarray, np.ndarray]:
        """Return the labels' energies (L,) and gradients (L, D), less those of the prior."""
        energies = []
        gradients = []
        for label in labels:
            energy, forces, virial = self._predict_prior(label.atoms)
            if self._pairs.cell:
                virial = label.stress * label.atoms.cell.volume - virial
            energies.append(label.energy - energy)
            gradients.append(self._pairs.gradient(label.forces - forces, virial))
        return np.array(energies), np.array(gradients)


class _Polynomials:
    """The polynomial parts of the kernel, as a linear model with F terms.

    Each pair has B basis functions of its closeness. A term is one power summed over all pairs of
    two elements, or the linear or quadratic function of one pair. The terms are in eV for a weight
    of 1, and are zero at the closeness ``origin`` (P,).
    """

    def __init__(
        self, pairs: PairCoordinates, origin: np.ndarray, settings: SurrogateFitSettings
    ) -> None:
        self.origin = origin
        powers = np.array(settings.powers)
        self._powers = powers[:, None]
        self._powers_at_origin = origin**self._powers

        entries = pairs.element_pairs, np.arange(len(origin))
        sum_by_elements = sparse.csr_array((pairs.scales**2, entries))
        decays = settings.term_size_decay ** abs(powers - settings.leading_power)
        shared = [size * sum_by_elements for size in settings.leading_term_size * decays]
        single = [
            sparse.diags(size * pairs.scales**power)
            for power, size in enumerate(settings.single_pair_sizes, 1)
        ]
        self._basis_to_terms = sparse.csr_array(sparse.block_diag([*shared, *single]))

    def basis(self, closeness: np.ndarray) -> np.ndarray:
        """Return each pair's basis functions, and their slopes, in one array (2, B, P)."""
        powers = closeness**self._powers
        change = closeness - self.origin
        values = [*(powers - self._powers_at_origin), change, change**2]
        slopes = [*(self._powers * powers / closeness), np.ones_like(closeness), 2 * change]
        return np.array([values, slopes])

    def values(self, closeness: np.ndarray) -> np.ndarray:
        """Return the terms (F,) of one structure."""
        return self._basis_to_terms @ self.basis(closeness)[0].ravel()

    def slopes(self, closeness: np.ndarray) -> sparse.csr_array:
        """Return the derivatives (F, P) of the terms by the closeness."""
        diagonals = list(map(sparse.diags, self.basis(closeness)[1]))
        return self._basis_to_terms @ sparse.vstack(diagonals)

    def design_matrix(
        self, closeness: np.ndarray, jacobians: Sequence[sparse.csr_array]
    ) -> sparse.csr_array:
        """Return what each term adds to each row (F, R), for labels with this closeness (L, P)."""
        blocks = [np.transpose(list(map(self.values, closeness)))]
        for row, jacobian in zip(closeness, jacobians, strict=True):
            blocks.append(self.slopes(row) @ jacobian)
        return sparse.csr_array(sparse.hstack(list(map(sparse.csr_array, blocks))))

    def weights_by_pair(self, weights: np.ndarray) -> np.ndarray:
        """Turn weights (F,) of the terms into weights (B, P) of the `basis`."""
        return (weights @ self._basis_to_terms).reshape(-1, len(self.origin))
