"""How a relaxed crystal's lattice, elastic constants and moduli respond to an error of the model.

An error of the stress in the relaxed cell strains the lattice. Its slope, over the strained cells,
moves the elastic constants. To first order, nothing is relaxed again.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from ase import units
from ase.stress import voigt_6_to_full_3x3_strain

from ase_uq.calculator import UncertainCalculator
from ase_uq.observables.crystal import Crystal
from ase_uq.potentials.base import Potential
from ase_uq.uncertainty.pair_errors import Expansion, PairErrors


@dataclass(frozen=True)
class ResponseSettings:
    """The choices of the first-order response."""

    small_strain: float = 1e-5
    """The step of the finite differences by the strain."""
    small_stiffness: float = 1e-3
    """GPa. The step of those by an elastic constant."""
    stiffening: float = 4.0
    """A pressure P stiffens a solid by about this factor times P over its bulk modulus. That is the
    usual value of the bulk modulus's derivative by the pressure."""


RESPONSE = ResponseSettings()


class CrystalResponse:
    """The response of a crystal that this model has relaxed.

    Its R rows are the lattice parameters, the elastic constants, and the bulk and shear modulus.
    """

    def __init__(self, calc: UncertainCalculator, crystal: Crystal) -> None:
        self._calc = calc
        self._crystal = crystal
        self._cells = crystal.strained(calc)
        strained = [atoms.get_stress() for atoms in self._cells.values()]
        self._stresses = np.array([calc.get_stress(crystal.atoms), *strained])
        self.elastic = self._elastic_of(self._stresses[1:])
        """The model's values of the `Crystal.elastic_names`, in GPa."""

    def signals(self, partner: Potential | None) -> np.ndarray:
        """Return each row's error from the pair potential, and its gap to a partner.

        The result has the shape (R, 2).
        """
        cells = [self._crystal.atoms, *self._cells.values()]
        errors = PairErrors(self._calc.model)
        errors.measure([self._crystal.atoms])
        loadings = np.array([errors.stress_loadings(Expansion(atoms)) for atoms in cells])
        spreads = np.linalg.norm(self._changes(loadings), axis=1)
        gaps = np.zeros(len(spreads))
        if partner:
            stresses = np.array([one.stress for one in partner.complete_all(cells)])
            gaps = abs(self._changes((stresses - self._stresses)[..., None])[:, 0])
        return np.transpose([spreads, gaps])

    def _elastic_of(self, stresses: np.ndarray) -> np.ndarray:
        return self._crystal.elastic_of(dict(zip(self._cells, stresses, strict=True)))

    def _changes(self, errors: np.ndarray) -> np.ndarray:
        """Return the rows' changes (R, K), for K errors (cells, 6, K) of the stress in eV/Å³.

        The first cell is the relaxed one.
        """
        stiffness = self._crystal.stiffness(self.elastic)
        stress = errors[0] / units.GPa
        strain = -np.linalg.pinv(stiffness) @ stress
        # The lattice settles where the model's own stress makes up for the error.
        pressure = stress[:3].mean(axis=0)
        bulk_modulus = stiffness[:3, :3].mean()
        of_settling = np.outer(self.elastic, RESPONSE.stiffening * pressure / bulk_modulus)
        elastic = self._elastic_of(errors[1:]) + of_settling
        return np.vstack([self._lattice_slopes @ strain, elastic, self._moduli_slopes @ elastic])

    @cached_property
    def _lattice_slopes(self) -> np.ndarray:
        def lattice(strain: Sequence[float]) -> np.ndarray:
            atoms = self._crystal.atoms.copy()
            atoms.set_cell(atoms.cell @ voigt_6_to_full_3x3_strain(strain))
            return self._crystal.lattice_of(atoms)

        return _slopes(lattice, np.zeros(6), RESPONSE.small_strain)

    @cached_property
    def _moduli_slopes(self) -> np.ndarray:
        return _slopes(self._crystal.moduli, self.elastic, RESPONSE.small_stiffness)


def _slopes(function: Callable[..., np.ndarray], point: np.ndarray, step: float) -> np.ndarray:
    """Return the derivatives (values, arguments) of a function at a point."""
    value = function(point)
    return (
        np.transpose([function(point + move) - value for move in step * np.eye(len(point))]) / step
    )
