"""A crystal's lattice, elastic constants, and vacancy and surface energies, by any calculator.

`Crystal` finds the symmetry with spglib, and builds and relaxes the structures that each property
needs. It knows nothing of error bars: each property is a plain function of an ASE calculator, which
`crystal_properties` runs on a model, on plausible variants of it, or on a model that is corrected
by reference calculations.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from math import gcd
from typing import Any

import numpy as np
import spglib
from ase import Atoms, units
from ase.build import surface
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import covalent_radii
from ase.filters import FrechetCellFilter
from ase.geometry import minkowski_reduce
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_strain, voigt_6_to_full_3x3_stress
from scipy.sparse.csgraph import connected_components
from scipy.spatial.distance import cdist

from ase_uq.data.labels import check_structure
from ase_uq.errors import InputError
from ase_uq.structures.cutting.box import widths

MAX_CELL_ATOMS = 100
"""A crystal whose conventional cell has more atoms is refused."""
LAST_ORTHORHOMBIC_GROUP = 74
"""The highest number of an orthorhombic space group."""
LAST_NONCUBIC_GROUP = 194
"""The highest number of a space group that is not cubic."""
FREE_LATTICE_PARAMETERS = {
    2: "a b c α β γ",  # triclinic
    15: "a b c β",  # monoclinic
    LAST_ORTHORHOMBIC_GROUP: "a b c",
    LAST_NONCUBIC_GROUP: "a c",  # tetragonal, trigonal and hexagonal
    230: "a",  # cubic
}
"""The lengths and angles that symmetry leaves free, by the last space group that has them."""
Terms = list[tuple[float, Atoms]]
"""A weighted sum of energies: each coefficient with its structure."""


@dataclass(frozen=True)
class CrystalSettings:
    """The tolerances and cell sizes of the properties. Values with no reason were set by hand."""

    symmetry_precision: float = 0.01
    """Å within which atoms count as symmetric."""
    moment_tolerance: float = 0.05
    """μB. Two magnetic moments are alike if they differ by less, since DFT leaves them unequal."""
    moment_tolerance_share: float = 0.02
    """This share of the smaller moment is added to that tolerance."""
    widest_gap: float = 3.5
    """Å between the covalent spheres of two planes of atoms. More is taken for vacuum. Graphite has
    1.8, and solid helium 2.5."""
    defect_fmax: float = 0.005
    """eV/Å. The force to which a vacancy or a slab is relaxed."""
    bulk_fmax: float = 0.001
    """eV/Å. The same for the perfect crystal, and for its strained copies."""
    max_steps: int = 300
    """The most steps of a relaxation."""
    force_reduction: float = 10.0
    """A cell is also relaxed until its first forces have fallen by this factor. A model that
    differs only a little from the last starts under ``bulk_fmax``, and must move all the same."""
    extra_steps: int = 10
    """The most steps that this may add, since such small forces may be noise."""
    strain: float = 0.005
    """The strain of the central differences that give the elastic constants."""
    rank_tolerance: float = 0.05
    """An elastic constant is independent if it adds a larger singular value to those before it,
    over random matrices of unit size with the crystal's symmetry."""
    vacancy_cell_width: float = 9.0
    """Å. The least width of a vacancy's supercell, unless that has too many atoms."""
    slab_thickness: float = 12.0
    """Å. The least thickness of a slab."""
    vacuum: float = 6.0
    """Å of vacuum on each side of a slab."""


CRYSTAL = CrystalSettings()


@dataclass(frozen=True)
class Crystal:
    """A bulk crystal, as its conventional cell in the standard orientation."""

    atoms: Atoms
    symbol: str
    """The international symbol of its space group."""
    number: int
    """The number of that group."""

    @classmethod
    def of(cls, atoms: Atoms) -> Crystal:
        """Return the crystal of any of its cells. A slab, a wire or a molecule is refused."""
        if not atoms.pbc.all():
            raise InputError("a crystal must be periodic in all three directions")
        check_structure(atoms)
        _check_it_is_bulk(atoms)
        return cls._standardised(atoms)

    @classmethod
    def _standardised(cls, atoms: Atoms) -> Crystal:
        """Build the conventional cell. Atoms of one species get their mean magnetic moment."""
        symmetry = _symmetry(atoms)
        species = _species(atoms)
        first_of_species = np.unique(species, return_index=True)[1]
        numbers = atoms.numbers[first_of_species][symmetry.std_types]
        conventional = Atoms(numbers, cell=symmetry.std_lattice, pbc=True)
        conventional.set_scaled_positions(symmetry.std_positions)
        if atoms.has("initial_magmoms"):
            moments = atoms.get_initial_magnetic_moments()
            means = [moments[species == index].mean(axis=0) for index in np.unique(species)]
            conventional.set_initial_magnetic_moments(np.array(means).round(6)[symmetry.std_types])
        if len(conventional) > MAX_CELL_ATOMS:
            raise InputError(
                f"its conventional cell has {len(conventional)} atoms, and the limit is "
                f"{MAX_CELL_ATOMS}. Give the ideal crystal: atoms count as symmetric within "
                f"{CRYSTAL.symmetry_precision} Å"
            )
        return cls(conventional, symmetry.international, symmetry.number)

    @property
    def lattice_names(self) -> list[str]:
        """The cell's lengths and angles that its symmetry leaves free."""
        last_group = min(last for last in FREE_LATTICE_PARAMETERS if self.number <= last)
        return FREE_LATTICE_PARAMETERS[last_group].split()

    def relaxed(self, calculator: Any) -> Atoms:
        """Return a copy of the conventional cell, with its lattice and its atoms relaxed."""
        atoms = self.atoms.copy()
        atoms.calc = calculator
        cell_filter = FrechetCellFilter(atoms, exp_cell_factor=len(atoms) ** 0.5)
        optimiser = BFGS(cell_filter, logfile=None)
        first_force = abs(cell_filter.get_forces()).max()
        optimiser.run(CRYSTAL.bulk_fmax, CRYSTAL.max_steps)
        optimiser.run(first_force / CRYSTAL.force_reduction, CRYSTAL.extra_steps)
        return atoms

    def lattice(self, calculator: Any) -> np.ndarray:
        """Return the relaxed values of the `lattice_names`, in Å and degrees."""
        return self.lattice_of(self.relaxed(calculator))

    def lattice_of(self, atoms: Atoms) -> np.ndarray:
        """Return the values of the `lattice_names` that a copy of the conventional cell has."""
        parameters = dict(zip("abcαβγ", atoms.cell.cellpar(), strict=True))
        return np.array([parameters[name] for name in self.lattice_names])

    def at(self, atoms: Atoms) -> Crystal:
        """Return the crystal that a `relaxed` copy has become, with its own symmetry and axes."""
        return self._standardised(atoms)

    def has_symmetry_of(self, other: Crystal) -> bool:
        """Tell whether both have one space group, with as many atoms in the conventional cell."""
        return self.number == other.number and len(self.atoms) == len(other.atoms)

    @property
    def elastic_names(self) -> list[str]:
        """The independent elastic constants, such as C11, C12 and C44."""
        return [f"C{row + 1}{column + 1}" for row, column in self._independent_entries]

    def elastic(self, calculator: Any) -> np.ndarray:
        """Return the values of the `elastic_names` in GPa, with the atoms relaxed under strain."""
        cells = self.strained(calculator)
        return self.elastic_of({key: atoms.get_stress() for key, atoms in cells.items()})

    def strained(self, calculator: Any) -> dict[tuple[int, int], Atoms]:
        """Return relaxed cells with their stress, by the Voigt index and sign of their strain."""
        cells = {}
        # The matrix is symmetric, and one strain gives a whole row of it.
        for row, sign in product({row for row, _ in self._independent_entries}, (1, -1)):
            atoms = self.atoms.copy()
            strain = voigt_6_to_full_3x3_strain(sign * CRYSTAL.strain * np.eye(6)[row])
            atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
            stress = _relax_atoms(atoms, calculator, CRYSTAL.bulk_fmax).get_stress()
            atoms.calc = SinglePointCalculator(atoms, stress=stress)
            cells[row, sign] = atoms
        return cells

    def elastic_of(self, stresses: dict[tuple[int, int], np.ndarray]) -> np.ndarray:
        """Return the values of the `elastic_names` in GPa, from the stress of `strained` cells."""
        entries = self._independent_entries
        changes = [stresses[row, 1][column] - stresses[row, -1][column] for row, column in entries]
        return np.array(changes) / (2 * CRYSTAL.strain * units.GPa)

    def stiffness(self, constants: np.ndarray) -> np.ndarray:
        """Return the whole Voigt matrix (6, 6) that the values of the `elastic_names` fix."""
        rows, columns = np.transpose(self._independent_entries)
        samples = self._symmetric_matrices.reshape(-1, 36)
        _, _, axes = np.linalg.svd(samples)
        basis = axes[: len(rows)].reshape(-1, 6, 6)
        weights = np.linalg.solve(basis[:, rows, columns].T, constants)
        return np.tensordot(weights, basis, 1)

    def is_stable(self, constants: np.ndarray) -> bool:
        """Tell whether every strain costs energy, which is Born's criterion."""
        return bool(np.linalg.eigvalsh(self.stiffness(constants)).min() > 0)

    def moduli(self, constants: np.ndarray) -> np.ndarray:
        """Return the bulk and the shear modulus of a polycrystal, in the unit of the constants.

        Each is Hill's mean of Voigt's average of the stiffness and Reuss's of the compliance.
        """
        stiffness = self.stiffness(constants)
        normal, coupling, shear = _voigt_sums(stiffness)
        voigt_bulk = (normal + 2 * coupling) / 9
        voigt_shear = (normal - coupling + 3 * shear) / 15
        normal, coupling, shear = _voigt_sums(np.linalg.pinv(stiffness))
        reuss_bulk = 1 / (normal + 2 * coupling)
        reuss_shear = 15 / (4 * normal - 4 * coupling + 3 * shear)
        return np.mean([(voigt_bulk, voigt_shear), (reuss_bulk, reuss_shear)], axis=0)

    def vacancy(self, calculator: Any, max_atoms: int | None) -> Terms:
        """Return the sum of energies that gives a vacancy's formation energy in eV.

        In a compound it is the mean over a stoichiometric set, which needs no chemical potential.
        The perfect crystal comes first. It has the same supercell, and so the same k-mesh.
        """
        perfect = self._vacancy_supercell(max_atoms)
        size = len(perfect)
        sites, counts = np.unique(_symmetry(perfect).equivalent_atoms, return_counts=True)
        terms = [(-(size - 1) / size, perfect)]
        for site, count in zip(sites, counts, strict=True):
            defective = perfect[np.arange(size) != site]
            terms.append((count / size, _relax_atoms(defective, calculator, CRYSTAL.defect_fmax)))
        return terms

    @property
    def facets(self) -> list[tuple[int, int, int]]:
        """The Miller indices of three low-index surfaces that symmetry does not make equal."""
        if self.number > LAST_NONCUBIC_GROUP:
            return [(1, 0, 0), (1, 1, 0), (1, 1, 1)]
        if self.number > LAST_ORTHORHOMBIC_GROUP:
            return [(0, 0, 1), (1, 0, 0), (1, 1, 0)]
        return [(0, 0, 1), (1, 0, 0), (0, 1, 0)]

    def surface(self, calculator: Any, facet: tuple[int, int, int]) -> Terms:
        """Return the sum of energies that gives a facet's energy in J/m², for its cheapest cut.

        The perfect crystal comes first. It is the slab without its vacuum, so that both have the
        same k-mesh in the plane.
        """
        cuts = list(self._cuts(facet))
        slab, perfect = cuts[0]
        if len(cuts) > 1:
            slab, perfect = min(cuts, key=lambda cut: calculator.get_potential_energy(cut[0]))
        weight = 1 / (2 * slab.cell.area(2)) / (units.J / units.m**2)
        return [(-weight, perfect), (weight, _relax_atoms(slab, calculator, CRYSTAL.defect_fmax))]

    @cached_property
    def _symmetric_matrices(self) -> np.ndarray:
        """(21, 6, 6): random Voigt matrices, each averaged over the crystal's point group.

        A stiffness has at most 21 independent entries, so these span all that the symmetry allows.
        """
        cell = self.atoms.cell.array
        rotations = cell.T @ _symmetry(self.atoms).rotations @ np.linalg.inv(cell.T)
        unit_tensors = np.array([voigt_6_to_full_3x3_stress(row) for row in np.eye(6)])
        rotated = np.einsum("gia,kab,gjb->gkij", rotations, unit_tensors, rotations)
        voigt_rotations = rotated[..., [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
        samples = np.random.default_rng(0).normal(size=(21, 6, 6))
        samples = samples + samples.swapaxes(1, 2)
        sums = np.einsum("gki,skl,glj->sij", voigt_rotations, samples, voigt_rotations)
        return sums / len(rotations)

    @cached_property
    def _independent_entries(self) -> list[tuple[int, int]]:
        """Return the row and the column of each entry of the Voigt matrix that fixes others."""
        entries = []
        independent: list[np.ndarray] = []
        for row, column in zip(*np.triu_indices(6), strict=True):
            values = self._symmetric_matrices[:, row, column]
            rank = np.linalg.matrix_rank([*independent, values], CRYSTAL.rank_tolerance)
            if rank > len(independent):
                entries.append((int(row), int(column)))
                independent.append(values)
        return entries

    def _vacancy_supercell(self, max_atoms: int | None) -> Atoms:
        """Return a wide supercell, cut down until it has ``max_atoms`` once an atom is removed."""
        cell_widths = widths(self.atoms.cell.array)
        repeats = np.ceil(CRYSTAL.vacancy_cell_width / cell_widths).astype(int)
        while max_atoms and repeats.prod() * len(self.atoms) > max_atoms + 1 and repeats.max() > 1:
            reducible_widths = np.where(repeats > 1, repeats * cell_widths, 0)
            repeats[np.argmax(reducible_widths)] -= 1
        return self.atoms.repeat(repeats)

    def _cuts(self, facet: tuple[int, int, int]) -> Iterator[tuple[Atoms, Atoms]]:
        """Yield a stoichiometric slab for each gap between the planes, and its periodic stack."""
        primitive = standard_cell(self.atoms, primitive=True)
        # Centring gives halves or thirds, so six times the primitive Miller indices are whole.
        sixfold = 6 * primitive.cell.array @ np.linalg.inv(self.atoms.cell.array) @ facet
        miller = np.rint(sixfold).astype(int)
        miller //= gcd(*miller)
        normal = np.linalg.inv(primitive.cell.array) @ miller  # its length is 1 / a layer's height
        layers = int(np.ceil(CRYSTAL.slab_thickness * np.linalg.norm(normal)))
        planes = np.unique((primitive.positions @ normal).round(3) % 1)
        midpoints = planes + np.diff(planes, append=planes[0] + 1) / 2
        for height in midpoints:
            shifted = primitive.copy()
            shifted.translate(-height * normal / (normal @ normal))
            slab = surface(shifted, tuple(miller), layers, CRYSTAL.vacuum, periodic=True)
            # One more layer shows the vector by which the slab would repeat in the bulk.
            thicker = surface(shifted, tuple(miller), layers + 1, CRYSTAL.vacuum, periodic=True)
            stack = slab.copy()
            stack.cell[2] = thicker.positions[len(slab)] - thicker.positions[0]
            stack.wrap()
            yield slab, stack


def total(terms: Terms, calculator: Any) -> float:
    """Return the value of a weighted sum of energies by this calculator."""
    return sum(weight * calculator.get_potential_energy(atoms) for weight, atoms in terms)


def _relax_atoms(atoms: Atoms, calculator: Any, fmax: float) -> Atoms:
    """Relax the positions in place, in a fixed cell, and return the structure."""
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(fmax, CRYSTAL.max_steps)
    return atoms


def _voigt_sums(matrix: np.ndarray) -> tuple[float, float, float]:
    """Return M11 + M22 + M33, M12 + M13 + M23 and M44 + M55 + M66 of a Voigt matrix."""
    normal = np.trace(matrix[:3, :3])
    coupling = (matrix[:3, :3].sum() - normal) / 2
    shear = np.trace(matrix[3:, 3:])
    return normal, coupling, shear


def _check_it_is_bulk(atoms: Atoms) -> None:
    """Refuse a slab, a wire or a molecule, whose properties would depend on its vacuum."""
    cell = minkowski_reduce(atoms.cell)[0]
    fractions = atoms.positions @ np.linalg.inv(cell)
    radii = covalent_radii[atoms.numbers]
    for heights, width in zip(fractions.T % 1, widths(np.array(cell)), strict=True):
        order = np.argsort(heights)
        spacings = width * np.diff(heights[order], append=heights[order[0]] + 1)
        gaps = spacings - radii[order] - np.roll(radii[order], -1)
        if gaps.max() > CRYSTAL.widest_gap:
            raise InputError(
                f"it is no bulk crystal, since {spacings[gaps.argmax()]:.1f} Å of vacuum lie "
                "between its atoms. Give the bulk, from which the surfaces are cut. For a property "
                "of a film or a molecule, use learn_property"
            )


def standard_cell(atoms: Atoms, primitive: bool) -> Atoms:
    """Return a crystal's primitive or conventional cell, in the orientation that it has."""
    lattice, scaled_positions, species = _call_spglib(
        spglib.standardize_cell, atoms, to_primitive=primitive, no_idealize=True
    )
    first_of_species = np.unique(_species(atoms), return_index=True)[1]
    cell = atoms[first_of_species[species]]
    cell.cell = lattice
    cell.set_scaled_positions(scaled_positions)
    return cell


def _species(atoms: Atoms) -> np.ndarray:
    """Return an index (N,) that atoms share if they have one element and like magnetic moments."""
    moments = atoms.get_initial_magnetic_moments().reshape(len(atoms), -1)
    distinct, row_of_atom = np.unique(np.c_[atoms.numbers, moments], axis=0, return_inverse=True)
    sizes = np.linalg.norm(distinct[:, 1:], axis=1)
    smaller_sizes = np.minimum.outer(sizes, sizes)
    tolerances = CRYSTAL.moment_tolerance + CRYSTAL.moment_tolerance_share * smaller_sizes
    are_one_element = np.equal.outer(distinct[:, 0], distinct[:, 0])
    are_alike = are_one_element & (cdist(distinct, distinct) <= tolerances)
    _, species_of_row = connected_components(are_alike)
    return species_of_row[row_of_atom.ravel()]


def _symmetry(atoms: Atoms) -> Any:
    """Return spglib's symmetry dataset."""
    return _call_spglib(spglib.get_symmetry_dataset, atoms)


def _call_spglib(function: Callable[..., Any], atoms: Atoms, **options: Any) -> Any:
    """Call one of spglib's functions on a structure, whose atoms it tells apart by `_species`."""
    # spglib gives a deprecation warning at every call.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        cell = atoms.cell.array, atoms.get_scaled_positions(), _species(atoms)
        result = function(cell, symprec=CRYSTAL.symmetry_precision, **options)
    if result is None:
        raise InputError("the crystal's symmetry cannot be found")
    return result
