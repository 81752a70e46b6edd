"""Langevin and Bussi heat baths, and the integrators for a fixed cell that use them.

A bath changes only the momenta, so the same baths also serve the barostat in `barostat.py`.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.constraints import FixBondLengths, FixInternals, FixLinearTriatomic, Hookean
from ase.md.verlet import VelocityVerlet
from scipy.sparse.csgraph import connected_components

from ase_uq.structures.geometry import widest_gaps


@dataclass(frozen=True)
class SmallMoleculeSettings:
    """What counts as a lone small molecule, for which `BussiBath` acts as a Langevin bath."""

    most_atoms: int = 100
    """The most atoms that it may have. This was set by hand."""
    widest_gap: float = 4.0
    """Å. Atoms closer than this belong to one piece, and a wider gap in the cell is a vacuum."""


SMALL_MOLECULE = SmallMoleculeSettings()


class LangevinBath:
    """The Langevin bath: friction (1/fs) and random kicks on each atom, at a temperature in K."""

    fixes_centre_of_mass = False
    """Whether the centre of mass is to stay at rest."""

    def __init__(self, atoms: Atoms, temperature: float, friction: float) -> None:
        self.atoms = atoms
        self.temperature = temperature
        self.rate = friction / units.fs

    def exchange(self, time: float, rng: np.random.Generator) -> None:
        """Let the momenta exchange heat with the bath for this time, in ASE's units."""
        atoms = self.atoms
        decay = np.exp(-self.rate * time)
        spread = np.sqrt((1 - decay**2) * units.kB * self.temperature * atoms.get_masses())
        kicks = spread[:, None] * rng.normal(size=(len(atoms), 3))
        atoms.set_momenta(decay * atoms.get_momenta() + kicks)


class BussiBath(LangevinBath):
    """Stochastic velocity rescaling (Bussi, Donadio and Parrinello, arXiv:0803.4060).

    One factor for all atoms cannot move energy from one vibration to another, and a nearly harmonic
    molecule does not do so itself. A lone small molecule has no transport to spoil, so each of its
    atoms gets Langevin's friction and kicks instead.
    """

    def __init__(self, atoms: Atoms, temperature: float, friction: float) -> None:
        super().__init__(atoms, temperature, friction)
        self.fixes_centre_of_mass = _can_drift(atoms)
        self.degrees_of_freedom = atoms.get_number_of_degrees_of_freedom()
        if self.fixes_centre_of_mass:
            self.degrees_of_freedom -= 3
        self._uses_langevin = _is_small_molecule(atoms)

    def exchange(self, time: float, rng: np.random.Generator) -> None:
        """Rescale all momenta by one random factor, for this time in ASE's units."""
        atoms = self.atoms
        kinetic = atoms.get_kinetic_energy()
        if self._uses_langevin or not kinetic:  # no factor sets resting atoms in motion
            super().exchange(time, rng)
            stop_drift(atoms)
            return
        decay = np.exp(-self.rate * time)
        noise_weight = (1 - decay) * (units.kB * self.temperature) / (2 * kinetic)
        # The noise has one component along the present momenta. All others add up to a χ² variate.
        parallel = np.sqrt(decay) + np.sqrt(noise_weight) * rng.normal()
        other_degrees = self.degrees_of_freedom - 1
        perpendicular_squared = noise_weight * 2 * rng.standard_gamma(other_degrees / 2)
        factor = np.sqrt(parallel**2 + perpendicular_squared)
        atoms.set_momenta(factor * atoms.get_momenta(), apply_constraint=False)


class ConstantEnergy(VelocityVerlet):
    """Velocity Verlet with the centre of mass at rest, even if a model's forces do not cancel."""

    def step(self, forces: np.ndarray | None = None) -> np.ndarray:
        """Take one step, and return the forces (N, 3) at its end in eV/Å."""
        forces = self.atoms.get_forces(md=True) if forces is None else forces
        forces = super().step(_without_drift(self.atoms, forces))
        stop_drift(self.atoms)
        return forces


class Bussi(ConstantEnergy):
    """Velocity Verlet with a `BussiBath`, which samples the canonical ensemble in a fixed cell."""

    def __init__(
        self, atoms: Atoms, timestep: float, bath: BussiBath, rng: np.random.Generator
    ) -> None:
        super().__init__(atoms, timestep)
        self.bath = bath
        self.rng = rng

    def set_temperature(self, temperature_K: float) -> None:
        """Set the temperature of the bath, as ASE's thermostats allow."""
        self.bath.temperature = temperature_K

    def step(self, forces: np.ndarray | None = None) -> np.ndarray:
        """Exchange heat and take one step. Return the forces (N, 3) at its end in eV/Å."""
        self.bath.exchange(self.dt, self.rng)
        return super().step(forces)


def _can_drift(atoms: Atoms) -> bool:
    """Tell whether the atoms can drift as a whole, and have other motions than that."""
    return len(atoms) > 1 and all(map(_is_internal, atoms.constraints))


def _is_internal(constraint: Any) -> bool:
    """Tell whether a constraint acts only between atoms, so that the whole can still drift."""
    if isinstance(constraint, Hookean):
        # A Hookean spring may also tie an atom to a plane or to a point in space.
        arguments = constraint.todict()["kwargs"]
        # A plane has no "rt", and "a2" is an index only for a spring between two atoms.
        return "rt" in arguments and np.ndim(arguments["a2"]) == 0
    return isinstance(constraint, FixBondLengths | FixInternals | FixLinearTriatomic)


def _without_drift(atoms: Atoms, vectors: np.ndarray) -> np.ndarray:
    """Return forces or momenta (N, 3) less the part that moves a free centre of mass."""
    if not _can_drift(atoms):
        return vectors
    masses = atoms.get_masses()
    return vectors - np.outer(masses / masses.sum(), vectors.sum(axis=0))


def stop_drift(atoms: Atoms) -> None:
    """Put the centre of mass at rest, unless a constraint ties the atoms to a place."""
    atoms.set_momenta(_without_drift(atoms, atoms.get_momenta()), apply_constraint=False)


def _is_small_molecule(atoms: Atoms) -> bool:
    """Tell whether these are a few atoms with no cell, or in one piece in a box of vacuum."""
    if len(atoms) > SMALL_MOLECULE.most_atoms:
        return False
    if not atoms.pbc.any():
        return True
    if widest_gaps(atoms)[atoms.pbc].min() < SMALL_MOLECULE.widest_gap:
        return False
    pieces, _ = connected_components(atoms.get_all_distances(mic=True) < SMALL_MOLECULE.widest_gap)
    return bool(pieces == 1)
