"""A molecule's normal modes, and its Gibbs energy as an ideal gas.

N counts the atoms, and M the vibrations: 3N − 6, or 3N − 5 for a linear molecule. The Gibbs energy
is that of ASE's rigid rotor and harmonic oscillators, with Truhlar's rule for soft modes (Ribeiro
et al., J. Phys. Chem. B 115, 14556; cited from memory).
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.thermochemistry import IdealGasThermo
from scipy.linalg import null_space

from ase_uq.structures.electronic_state import charge_and_multiplicity, lowest_multiplicity
from ase_uq.structures.symmetry import proper_rotation_count

WAVENUMBER = units._hbar * 1e10 / np.sqrt(units._e * units._amu) / units.invcm
"""The frequency in cm⁻¹ of a mass-weighted curvature of 1 eV/Å²/u."""
ONE_ATMOSPHERE = 101_325.0
"""Pa."""


@dataclass(frozen=True)
class GasSettings:
    """How modes and shapes are classified. Those with no reason were set by hand."""

    softest_mode: float = 100.0
    """cm⁻¹. A softer mode has the entropy of this one, since a harmonic one's would diverge."""
    least_imaginary: float = 30.0
    """cm⁻¹. A smaller imaginary frequency is taken for a flat mode, such as a free rotor."""
    shape_tolerance: float = 0.03
    """Å within which a molecule counts as linear, or as symmetric."""


GAS = GasSettings()


def is_linear(atoms: Atoms) -> bool:
    """Tell whether all atoms lie on one line."""
    arms = atoms.positions - atoms.positions.mean(axis=0)
    across = np.linalg.svd(arms)[2][1:]
    return bool(np.linalg.norm(arms @ across.T, axis=1).max() < GAS.shape_tolerance)


def internal_basis(atoms: Atoms, masses: np.ndarray) -> np.ndarray:
    """Return (3N, M): an orthonormal basis of the mass-weighted moves that are not rigid."""
    arms = atoms.positions - np.average(atoms.positions, axis=0, weights=masses)
    # The first principal axis of a linear molecule is its own, about which it does not turn.
    axes = np.linalg.svd(arms)[2]
    moves = [np.tile(axis, (len(atoms), 1)) for axis in axes]
    moves += [np.cross(axis, arms) for axis in (axes[1:] if is_linear(atoms) else axes)]
    return null_space([(np.sqrt(masses)[:, None] * move).ravel() for move in moves])


@dataclass(frozen=True)
class Point:
    """A molecule with its energy and its curvature, usually at a minimum or a saddle."""

    atoms: Atoms
    energy: float
    """eV."""
    hessian: np.ndarray
    """(3N, 3N) in eV/Å²."""

    @cached_property
    def modes(self) -> tuple[np.ndarray, np.ndarray]:
        """The curvatures (M,) in eV/Å²/u, ascending, and each mode's move (3N, M) in Å/√u."""
        masses = self.atoms.get_masses()
        moves = internal_basis(self.atoms, masses) / np.sqrt(np.repeat(masses, 3))[:, None]
        curvatures, vectors = np.linalg.eigh(moves.T @ self.hessian @ moves)
        return curvatures, moves @ vectors

    @property
    def frequencies(self) -> np.ndarray:
        """(M,) in cm⁻¹, ascending, with imaginary ones as negative numbers."""
        curvatures = self.modes[0]
        return WAVENUMBER * np.sign(curvatures) * np.sqrt(abs(curvatures))

    @property
    def order(self) -> int:
        """How many modes are imaginary: none at a minimum, and one at a saddle."""
        return int(np.sum(self.frequencies < -GAS.least_imaginary))

    def zero_point_energy(self, order: int) -> float:
        """Return the zero-point energy in eV, without the ``order`` lowest modes."""
        return float(np.maximum(self.frequencies[order:], 0).sum() * units.invcm / 2)

    def gibbs(self, temperature: float, order: int, symmetry_number: int) -> float:
        """Return the Gibbs energy in eV at 1 atm, without the ``order`` lowest modes."""
        stated = charge_and_multiplicity(self.atoms).get("multiplicity")
        multiplicity = stated or lowest_multiplicity(self.atoms)
        quanta = np.maximum(self.frequencies[order:], GAS.softest_mode) * units.invcm
        geometry: Any = "linear" if is_linear(self.atoms) else "nonlinear"
        if len(self.atoms) == 1:
            geometry = "monatomic"
        gas = IdealGasThermo(
            quanta,
            geometry=geometry,
            potentialenergy=self.energy,
            atoms=Atoms(self.atoms.numbers, self.atoms.positions, masses=self.atoms.get_masses()),
            symmetrynumber=symmetry_number,
            spin=(multiplicity - 1) / 2,
            vib_selection="all",
        )
        gibbs = gas.get_gibbs_energy(temperature, ONE_ATMOSPHERE, verbose=False)
        # The rule for soft modes is not meant for their zero point.
        return float(gibbs - quanta.sum() / 2 + self.zero_point_energy(order))


def symmetry_number_of(atoms: Atoms) -> int:
    """Return how many rotations leave a molecule as it is, with isotopes told apart."""
    if len(atoms) == 1:
        return 1
    species = np.unique(np.c_[atoms.numbers, atoms.get_masses()], axis=0, return_inverse=True)[1]
    arms = atoms.positions - atoms.positions.mean(axis=0)
    if not is_linear(atoms):
        return proper_rotation_count(arms, species.ravel(), GAS.shape_tolerance)
    heights = arms @ np.linalg.svd(arms)[2][0]
    order = np.argsort(heights)
    is_mirrored = abs(heights[order] + heights[order[::-1]]).max() < GAS.shape_tolerance
    return 2 if is_mirrored and np.array_equal(species[order], species[order[::-1]]) else 1
