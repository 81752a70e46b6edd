"""Heat baths, and the dynamics of a cell that does not move."""

from __future__ import annotations

from typing import Any

import numpy as np
from ase import Atoms, units
from ase.constraints import FixBondLengths, FixInternals, FixLinearTriatomic, Hookean
from ase.md.verlet import VelocityVerlet
from scipy.sparse.csgraph import connected_components

from ase_uq.structures.geometry import widest_gaps

SMALL_MOLECULE, CONTACT = 100, 4.0
"""The most atoms of a small molecule, and the widest gap (Å) within one."""


class LangevinBath:
    """Friction (1/fs) and kicks on each atom, at a temperature in K."""

    holds_the_centre = False
    """Whether the centre of mass is to stay at rest."""

    def __init__(self, atoms: Atoms, temperature: float, friction: float) -> None:
        self.atoms = atoms
        self.temperature = temperature
        self.rate = friction / units.fs

    def exchange(self, time: float, rng: np.random.Generator) -> None:
        """Let the momenta exchange heat with the bath for this time, in ASE's units."""
        atoms = self.atoms
        kept = np.exp(-self.rate * time)
        spread = np.sqrt((1 - kept**2) * units.kB * self.temperature * atoms.get_masses())
        kicks = spread[:, None] * rng.normal(size=(len(atoms), 3))
        atoms.set_momenta(kept * atoms.get_momenta() + kicks)


class HeatBath(LangevinBath):
    """Stochastic velocity rescaling (Bussi, Donadio and Parrinello, arXiv:0803.4060).

    One factor for all atoms cannot move energy from one vibration to another, and a nearly harmonic
    molecule does not do so itself. A lone small molecule has no transport to spoil, so each of its
    atoms gets Langevin's friction and kicks instead.
    """

    def __init__(self, atoms: Atoms, temperature: float, friction: float) -> None:
        super().__init__(atoms, temperature, friction)
        self.holds_the_centre = _floats(atoms)
        self.degrees_of_freedom = atoms.get_number_of_degrees_of_freedom() - 3 * _floats(atoms)
        self._on_each_atom = _is_small_molecule(atoms)

    def exchange(self, time: float, rng: np.random.Generator) -> None:
        atoms = self.atoms
        kinetic = atoms.get_kinetic_energy()
        if self._on_each_atom or not kinetic:  # no factor sets resting atoms in motion
            super().exchange(time, rng)
            stop_drift(atoms)
            return
        kept = np.exp(-self.rate * time)
        fresh = (1 - kept) * (units.kB * self.temperature) / (2 * kinetic)
        along = np.sqrt(kept) + np.sqrt(fresh) * rng.normal()
        across = fresh * 2 * rng.standard_gamma((self.degrees_of_freedom - 1) / 2)
        atoms.set_momenta(np.sqrt(along**2 + across) * atoms.get_momenta(), apply_constraint=False)


class ConstantEnergy(VelocityVerlet):
    """Velocity Verlet with the centre of mass at rest, even if a model's forces do not cancel."""

    def step(self, forces: np.ndarray | None = None) -> np.ndarray:
        forces = self.atoms.get_forces(md=True) if forces is None else forces
        forces = super().step(_without_net(self.atoms, forces))
        stop_drift(self.atoms)
        return forces


class Bussi(ConstantEnergy):
    """Dynamics in a `HeatBath`, in a fixed cell."""

    def __init__(
        self, atoms: Atoms, timestep: float, bath: HeatBath, rng: np.random.Generator
    ) -> None:
        super().__init__(atoms, timestep)
        self.bath = bath
        self.rng = rng

    def set_temperature(self, temperature_K: float) -> None:
        self.bath.temperature = temperature_K

    def step(self, forces: np.ndarray | None = None) -> np.ndarray:
        self.bath.exchange(self.dt, self.rng)
        return super().step(forces)


def _floats(atoms: Atoms) -> bool:
    """Tell whether the atoms can drift as a whole, and have other motions than that."""
    return len(atoms) > 1 and all(map(_is_internal, atoms.constraints))


def _is_internal(constraint: Any) -> bool:
    if isinstance(constraint, Hookean):
        return "rt" in (own := constraint.todict()["kwargs"]) and np.ndim(own["a2"]) == 0
    return isinstance(constraint, FixBondLengths | FixInternals | FixLinearTriatomic)


def _without_net(atoms: Atoms, vectors: np.ndarray) -> np.ndarray:
    """Return forces or momenta (N, 3) less the part that moves a floating centre of mass."""
    if not _floats(atoms):
        return vectors
    masses = atoms.get_masses()
    return vectors - np.outer(masses / masses.sum(), vectors.sum(axis=0))


def stop_drift(atoms: Atoms) -> None:
    """Put a floating centre of mass at rest."""
    atoms.set_momenta(_without_net(atoms, atoms.get_momenta()), apply_constraint=False)


def _is_small_molecule(atoms: Atoms) -> bool:
    """Tell whether these are a few atoms with no cell, or in one piece in a box of vacuum."""
    if len(atoms) > SMALL_MOLECULE:
        return False
    if not atoms.pbc.any():
        return True
    if widest_gaps(atoms)[atoms.pbc].min() < CONTACT:
        return False
    pieces, _ = connected_components(atoms.get_all_distances(mic=True) < CONTACT)
    return bool(pieces == 1)
