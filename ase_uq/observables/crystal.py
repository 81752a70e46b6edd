"""A crystal's lattice, elastic constants, vacancy and surface energies, as functions of a model."""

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

PRECISION, FMAX, STEPS, STRAIN = 0.01, 0.005, 300, 0.005
"""Å within which atoms count as symmetric; eV/Å and steps of a relaxation; and the strain."""
VACANCY_WIDTH, THICKNESS, VACUUM = 9.0, 12.0, 6.0
"""Å: the least width of a vacancy's cell, the least thickness of a slab, and its vacuum."""
FURTHER_STEPS = 10
"""The most that a cell takes once its forces are small, since they may be noise."""
MOST_ATOMS = 100
WIDEST_GAP = 3.5
"""Å between the covalent spheres of two planes of atoms. Graphite has 1.8, and solid helium 2.5."""
MOMENT_SLACK = 0.05
MOMENT_SHARE = 0.02
"""Two moments are alike within that many μB and that share of their size, as DFT leaves them."""
Terms = list[tuple[float, Atoms]]
"""Structures, and the coefficients of their energies in a sum."""


@dataclass(frozen=True)
class Crystal:
    """A conventional cell in the standard orientation."""

    atoms: Atoms
    symbol: str
    number: int
    """These two name the space group."""

    @classmethod
    def of(cls, atoms: Atoms) -> Crystal:
        if not atoms.pbc.all():
            raise InputError("a crystal must be periodic in all three directions")
        check_structure(atoms)
        _check_it_is_bulk(atoms)
        return cls._standardised(atoms)

    @classmethod
    def _standardised(cls, atoms: Atoms) -> Crystal:
        found = _symmetry(atoms)
        kinds = _kinds(atoms)
        first = np.unique(kinds, return_index=True)[1]
        cell = Atoms(atoms.numbers[first][found.std_types], cell=found.std_lattice, pbc=True)
        cell.set_scaled_positions(found.std_positions)
        if atoms.has("initial_magmoms"):
            moments = atoms.get_initial_magnetic_moments()
            means = np.array([moments[kinds == kind].mean(axis=0) for kind in range(len(first))])
            cell.set_initial_magnetic_moments(means.round(6)[found.std_types])
        if len(cell) > MOST_ATOMS:
            raise InputError(
                f"its conventional cell has {len(cell)} atoms, and the limit is {MOST_ATOMS}. Give "
                f"the ideal crystal: atoms count as symmetric within {PRECISION} Å"
            )
        return cls(cell, found.international, found.number)

    @property
    def lattice_names(self) -> list[str]:
        """The cell's lengths and angles that its symmetry leaves free."""
        names = {2: "a b c α β γ", 15: "a b c β", 74: "a b c", 194: "a c", 230: "a"}
        return next(own for last, own in names.items() if self.number <= last).split()

    def relaxed(self, calculator: Any) -> Atoms:
        atoms = self.atoms.copy()
        atoms.calc = calculator
        cell = FrechetCellFilter(atoms, exp_cell_factor=len(atoms) ** 0.5)
        optimiser = BFGS(cell, logfile=None)
        first_force = abs(cell.get_forces()).max()
        optimiser.run(FMAX / 5, STEPS)
        # A model that differs only a little starts under that limit, and must move all the same.
        optimiser.run(first_force / 10, FURTHER_STEPS)
        return atoms

    def lattice(self, calculator: Any) -> np.ndarray:
        """Return the values of the `lattice_names`, in Å and degrees."""
        return self.lattice_of(self.relaxed(calculator))

    def lattice_of(self, atoms: Atoms) -> np.ndarray:
        named = dict(zip("abcαβγ", atoms.cell.cellpar(), strict=True))
        return np.array([named[name] for name in self.lattice_names])

    def at(self, atoms: Atoms) -> Crystal:
        """Return it with the cell and the positions of a `relaxed` copy."""
        own = Crystal._standardised(atoms)
        return own if own.number == self.number else Crystal(atoms.copy(), self.symbol, self.number)

    @property
    def elastic_names(self) -> list[str]:
        return [f"C{row + 1}{column + 1}" for row, column in self._elastic_places()]

    def elastic(self, calculator: Any) -> np.ndarray:
        """Return the values of the `elastic_names` in GPa, with the atoms relaxed."""
        places = self._elastic_places()
        stresses = {}
        # The matrix is symmetric, and one strain gives a whole row of it.
        for row, sign in product({row for row, _ in places}, (1, -1)):
            atoms = self.atoms.copy()
            strain = voigt_6_to_full_3x3_strain(sign * STRAIN * np.eye(6)[row])
            atoms.set_cell(atoms.cell @ strain, scale_atoms=True)
            stresses[row, sign] = _at_rest(atoms, calculator, FMAX / 5).get_stress()
        slopes = [stresses[row, 1][column] - stresses[row, -1][column] for row, column in places]
        return np.array(slopes) / (2 * STRAIN * units.GPa)

    def stiffness(self, constants: np.ndarray) -> np.ndarray:
        """Return the whole Voigt matrix (6, 6) that the values of the `elastic_names` fix."""
        rows, columns = np.transpose(self._elastic_places())
        samples = self._symmetric_matrices.reshape(-1, 36)
        basis = np.linalg.svd(samples)[2][: len(rows)].reshape(-1, 6, 6)
        weights = np.linalg.solve(basis[:, rows, columns].T, constants)
        return np.tensordot(weights, basis, 1)

    def is_stable(self, constants: np.ndarray) -> bool:
        """Tell whether every strain costs energy, which is Born's criterion."""
        return bool(np.linalg.eigvalsh(self.stiffness(constants)).min() > 0)

    def moduli(self, constants: np.ndarray) -> np.ndarray:
        """Return the bulk and the shear modulus of a polycrystal, in the unit of the constants.

        Each is Hill's mean of Voigt's average of the stiffness and Reuss's of the compliance.
        """

        def sums(matrix: np.ndarray) -> tuple[float, float, float]:
            normal = np.trace(matrix[:3, :3])
            return normal, (matrix[:3, :3].sum() - normal) / 2, np.trace(matrix[3:, 3:])

        stiffness = self.stiffness(constants)
        normal, coupling, shear = sums(stiffness)
        voigt = (normal + 2 * coupling) / 9, (normal - coupling + 3 * shear) / 15
        normal, coupling, shear = sums(np.linalg.pinv(stiffness))
        reuss = 1 / (normal + 2 * coupling), 15 / (4 * normal - 4 * coupling + 3 * shear)
        return np.mean([voigt, reuss], axis=0)

    def vacancy(self, calculator: Any, max_atoms: int | None) -> Terms:
        """Return the sum that gives a vacancy's energy in eV.

        In a compound it is the mean over a stoichiometric set, which needs no chemical potential.
        The perfect crystal comes first. It has the same supercell, and so the same k-mesh.
        """
        whole = self._supercell(max_atoms)
        sites, counts = np.unique(_symmetry(whole).equivalent_atoms, return_counts=True)
        terms = [(-(len(whole) - 1) / len(whole), whole)]
        for site, count in zip(sites, counts, strict=True):
            atoms = whole[np.arange(len(whole)) != site]
            terms.append((count / len(whole), _at_rest(atoms, calculator, FMAX)))
        return terms

    @property
    def facets(self) -> list[tuple[int, int, int]]:
        if self.number > 194:
            return [(1, 0, 0), (1, 1, 0), (1, 1, 1)]
        return [(0, 0, 1), (1, 0, 0), (1, 1, 0) if self.number > 74 else (0, 1, 0)]

    def surface(self, calculator: Any, facet: tuple[int, int, int]) -> Terms:
        """Return the sum that gives a facet's energy in J/m², for the cut that costs least.

        The perfect crystal comes first. It is the slab without its vacuum, so that both have the
        same k-mesh in the plane.
        """
        cuts = list(self._cuts(facet))
        slab, whole = cuts[0]
        if len(cuts) > 1:
            slab, whole = min(cuts, key=lambda cut: calculator.get_potential_energy(cut[0]))
        weight = 1 / (2 * slab.cell.area(2)) / (units.J / units.m**2)
        return [(-weight, whole), (weight, _at_rest(slab, calculator, FMAX))]

    @cached_property
    def _symmetric_matrices(self) -> np.ndarray:
        """(21, 6, 6): random Voigt matrices with the crystal's symmetry, which span all such."""
        rng = np.random.default_rng(0)
        cell = self.atoms.cell.array
        turns = cell.T @ _symmetry(self.atoms).rotations @ np.linalg.inv(cell.T)
        strains = np.array([voigt_6_to_full_3x3_stress(row) for row in np.eye(6)])
        turned = np.einsum("gia,kab,gjb->gkij", turns, strains, turns)
        turned = turned[..., [0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]]
        samples = rng.normal(size=(21, 6, 6))
        return np.einsum(
            "gki,skl,glj->sij", turned, samples + samples.swapaxes(1, 2), turned
        ) / len(turns)

    def _elastic_places(self) -> list[tuple[int, int]]:
        """Return the entries of the Voigt matrix that fix all others."""
        samples = self._symmetric_matrices
        places = []
        kept = list[np.ndarray]()
        for row, column in zip(*np.triu_indices(6), strict=True):
            if np.linalg.matrix_rank([*kept, samples[:, row, column]], 0.05) > len(kept):
                places.append((int(row), int(column)))
                kept.append(samples[:, row, column])
        return places

    def _supercell(self, max_atoms: int | None) -> Atoms:
        repeats = np.ceil(VACANCY_WIDTH / widths(self.atoms.cell.array)).astype(int)
        while max_atoms and repeats.prod() * len(self.atoms) > max_atoms + 1 and repeats.max() > 1:
            repeats[np.argmax((repeats > 1) * repeats * widths(self.atoms.cell.array))] -= 1
        return self.atoms.repeat(repeats)

    def _cuts(self, facet: tuple[int, int, int]) -> Iterator[tuple[Atoms, Atoms]]:
        """Yield a stoichiometric slab for each gap between the planes, and its periodic stack."""
        cell = _ask(spglib.standardize_cell, self.atoms, to_primitive=True, no_idealize=True)
        first = np.unique(_kinds(self.atoms), return_index=True)[1]
        unit = self.atoms[first[cell[2]]]
        unit.cell = cell[0]
        unit.set_scaled_positions(cell[1])
        indices = np.rint(
            6 * unit.cell.array @ np.linalg.inv(self.atoms.cell.array) @ facet
        ).astype(int)
        indices //= gcd(*indices)
        normal = np.linalg.inv(unit.cell.array) @ indices
        heights = np.unique((unit.positions @ normal).round(3) % 1)
        for height in heights + np.diff(heights, append=heights[0] + 1) / 2:
            moved = unit.copy()
            moved.translate(-height * normal / (normal @ normal))
            layers = int(np.ceil(THICKNESS * np.linalg.norm(normal)))
            slab = surface(moved, tuple(indices), layers, VACUUM, periodic=True)
            thicker = surface(moved, tuple(indices), layers + 1, VACUUM, periodic=True)
            whole = slab.copy()
            whole.cell[2] = thicker.positions[len(slab)] - thicker.positions[0]
            whole.wrap()
            yield slab, whole


def total(terms: Terms, calculator: Any) -> float:
    return sum(weight * calculator.get_potential_energy(atoms) for weight, atoms in terms)


def _at_rest(atoms: Atoms, calculator: Any, fmax: float) -> Atoms:
    atoms.calc = calculator
    BFGS(atoms, logfile=None).run(fmax, STEPS)
    return atoms


def _check_it_is_bulk(atoms: Atoms) -> None:
    """Refuse a slab, a wire or a molecule, whose properties would depend on its vacuum."""
    cell = minkowski_reduce(atoms.cell)[0]
    fractions = atoms.positions @ np.linalg.inv(cell)
    radii = covalent_radii[atoms.numbers]
    for heights, width in zip(fractions.T % 1, widths(np.array(cell)), strict=True):
        order = np.argsort(heights)
        gaps = width * np.diff(heights[order], append=heights[order[0]] + 1)
        empty = gaps - radii[order] - np.roll(radii[order], -1)
        if empty.max() > WIDEST_GAP:
            raise InputError(
                f"it is no bulk crystal, since {gaps[empty.argmax()]:.1f} Å of vacuum lie between "
                "its atoms. Give the bulk, from which the surfaces are cut. For a property of a "
                "film or a molecule, use learn_property"
            )


def _kinds(atoms: Atoms) -> np.ndarray:
    """Return (N,), which numbers the sets of atoms that have one element and like moments."""
    moments = atoms.get_initial_magnetic_moments().reshape(len(atoms), -1)
    rows, of_atoms = np.unique(np.c_[atoms.numbers, moments], axis=0, return_inverse=True)
    sizes = np.linalg.norm(rows[:, 1:], axis=1)
    slack = MOMENT_SLACK + MOMENT_SHARE * np.minimum.outer(sizes, sizes)
    are_alike = np.equal.outer(rows[:, 0], rows[:, 0]) & (cdist(rows, rows) <= slack)
    return connected_components(are_alike)[1][of_atoms.ravel()]


def _as_tuple(atoms: Atoms) -> Any:
    return atoms.cell.array, atoms.get_scaled_positions(), _kinds(atoms)


def _symmetry(atoms: Atoms) -> Any:
    return _ask(spglib.get_symmetry_dataset, atoms)


def _ask(question: Callable[..., Any], atoms: Atoms, **options: Any) -> Any:
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # at every call
        found = question(_as_tuple(atoms), symprec=PRECISION, **options)
    if found is None:
        raise InputError("the crystal's symmetry cannot be found")
    return found
