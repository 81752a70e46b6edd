"""Dynamics at constant pressure and temperature.

The equations are those of Martyna, Tobias and Klein (J. Chem. Phys. 101, 4177), with Langevin's
friction on the cell as Quigley and Probert have it (J. Chem. Phys. 120, 11432). With the cell's
strain rate g and mass W, and with vectors as rows:

    dr/dt = p/m + r g        dp/dt = F - p g        d cell/dt = cell g
    W dg/dt = Σ p ⊗ p/m - V (stress + P) + kT

The last term weights each volume by dV, and a second kT stands in for a centre of mass at rest.

Here P is the applied pressure, and V the cell's volume. A `Pattern` (see `flow.py`) tells whether
the matter is solid or flows, and `Strains` says which deformations the cell may make.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from ase import Atoms, units
from ase.md.md import MolecularDynamics

from ase_uq.dynamics.baths import LangevinBath, stop_drift
from ase_uq.dynamics.flow import Pattern
from ase_uq.dynamics.strains import Strains
from ase_uq.errors import GeometryError


@dataclass(frozen=True)
class BarostatSettings:
    """How quickly the cell moves. Averages in equilibrium do not depend on any of these."""

    period: float = 200.0
    """fs. The period of a typical solid's volume oscillation. A few ps then average its stress."""
    usual_stiffness: float = 9.4
    """eV: that solid's bulk modulus times the volume of an atom, as 100 GPa times 15 Å³."""
    fewest_steps: int = 40
    """The fewest time steps in one period. Matter a hundred times as stiff is then still stable."""
    damping_time: float = 1000.0
    """fs, of the friction on the cell. A shorter one brings more noise into the mean stress."""
    fastest_rate: float = 2e-4
    """1/fs. A cap on the strain rate, so that a cell far from its pressure does not overshoot."""
    allowed_kinetic_energy: float = 30.0
    """kT. The cap is raised to allow the cell this kinetic energy, which chance never gives it."""
    flow_check_interval: float = 50.0
    """fs between two checks of whether the matter flows. Melting takes ten times as long."""
    most_distortion: float = 2.0
    """A larger ratio of two principal stretches marks a fluid. From bcc to fcc, it is √2."""
    return_time: float = 2000.0
    """fs in which a melt's cell returns to its first shape. A liquid follows that with ease."""


SETTINGS = BarostatSettings()


@dataclass(frozen=True)
class CellState:
    """All that a `Barostat` remembers. Its fields are JSON types."""

    rate: list[list[float]]
    """(3, 3): the strain rate, in ASE's units."""
    first_cell: list[list[float]]
    """(3, 3) in Å. The cell keeps this one's orientation, and a melt returns to its shape."""
    directions: list[list[float]]
    """(3, 3): the projection onto the directions in which the cell may deform. It is fixed at the
    start, so that a vacuum stays one when atoms fly into it."""
    change_shape: bool
    """Whether the cell of a solid may change its shape, and not only its volume."""
    pattern: Pattern | None
    """The density waves that tell a solid from a fluid; None unless the shape is ``"auto"``."""

    def with_fixed_shape(self) -> Self:
        """Return the state of a cell that only changes its volume."""
        return replace(self, change_shape=False, pattern=None)

    def todict(self) -> dict[str, Any]:
        """Return the state as JSON types."""
        pattern = dict(vars(self.pattern)) if self.pattern else None
        return vars(self) | {"pattern": pattern}

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        """Return the state that `todict` gave this content for."""
        pattern = Pattern(**content["pattern"]) if content["pattern"] else None
        return cls(**{**content, "pattern": pattern})


class Barostat(MolecularDynamics):
    """Dynamics in a heat bath at a ``pressure`` in GPa. See `Thermostat` for the ``cell_shape``."""

    def __init__(
        self,
        atoms: Atoms,
        timestep: float,
        bath: LangevinBath,
        rng: np.random.Generator,
        pressure: float,
        cell_shape: str,
    ) -> None:
        strains = Strains.of(atoms, pressure, cell_shape)
        super().__init__(atoms, timestep)
        self.bath = bath
        self.rng = rng
        self.pressure = pressure
        period = max(SETTINGS.period * units.fs, SETTINGS.fewest_steps * timestep)
        self.barostat_mass = 3 * len(atoms) * SETTINGS.usual_stiffness * (period / 2 / np.pi) ** 2
        self.state = CellState(
            rate=np.zeros((3, 3)).tolist(),
            first_cell=atoms.cell.array.tolist(),
            directions=strains.directions.tolist(),
            change_shape=strains.change_shape,
            pattern=Pattern.at_the_start(atoms) if cell_shape == "auto" else None,
        )

    def set_temperature(self, temperature_K: float) -> None:
        """Set the temperature of the bath, as ASE's thermostats allow."""
        self.bath.temperature = temperature_K

    def step(self) -> None:
        """Exchange heat with the bath, and then take one time-reversible step."""
        self._update_flow_pattern()
        solid = Strains(np.array(self.state.directions), self.state.change_shape)
        pattern = self.state.pattern
        strains = solid if pattern is None or pattern.is_solid else solid.for_fluid()

        self.bath.exchange(self.dt, self.rng)
        rate = self._thermalised(np.array(self.state.rate), strains)
        self._half_kick_atoms()
        rate += self._half_kick_of_cell(strains)
        rotation = self._move(rate + self._returning_rate(solid))
        rate = rotation.T @ rate @ rotation + self._half_kick_of_cell(strains)
        self._half_kick_atoms()
        self.state = replace(self.state, rate=rate.tolist())

    def _thermalised(self, rate: np.ndarray, strains: Strains) -> np.ndarray:
        """Return the strain rate after one step's friction and kicks."""
        spread = np.sqrt(units.kB * self.bath.temperature / self.barostat_mass)
        decay = np.exp(-self.dt / (SETTINGS.damping_time * units.fs))
        kicks = np.sqrt(1 - decay**2) * spread * self.rng.normal(size=(3, 3))
        rate = strains.project(decay * rate + kicks)
        fastest = max(
            SETTINGS.fastest_rate / units.fs, np.sqrt(2 * SETTINGS.allowed_kinetic_energy) * spread
        )
        return rate * (fastest / max(np.linalg.norm(rate), fastest))

    def _half_kick_atoms(self) -> None:
        """Give the momenta half a step of the forces."""
        atoms = self.atoms
        atoms.set_momenta(atoms.get_momenta() + self.dt / 2 * atoms.get_forces())
        if self.bath.fixes_centre_of_mass:
            stop_drift(atoms)

    def _half_kick_of_cell(self, strains: Strains) -> np.ndarray:
        """Return what half a step adds to the strain rate (3, 3)."""
        atoms = self.atoms
        momenta = atoms.get_momenta()
        stress = atoms.get_stress(voigt=False) + self.pressure * units.GPa * np.eye(3)
        thermal = units.kB * self.bath.temperature * (2 if self.bath.fixes_centre_of_mass else 1)
        force = momenta.T @ (momenta / self.masses) - atoms.cell.volume * stress
        return self.dt / 2 * strains.project(force + thermal * np.eye(3)) / self.barostat_mass

    def _move(self, rate: np.ndarray) -> np.ndarray:
        """Move the cell and the atoms by one step, and return the rotation (3, 3) that it needed.

        Symmetric strains add up to a slow rotation, so everything is turned back by that.
        """
        atoms = self.atoms
        if not np.linalg.norm(rate * self.dt) < 1:
            raise GeometryError("the stress tears the cell apart in one step")
        stretch = _symmetric_matrix_function(np.exp, rate * self.dt / 2)
        shrink = np.linalg.inv(stretch)
        momenta = atoms.get_momenta() @ shrink
        positions = atoms.positions @ stretch + self.dt * momenta / self.masses
        cell = atoms.cell.array @ stretch @ stretch
        left, _, right = np.linalg.svd(np.linalg.solve(self.state.first_cell, cell))
        rotation = (left @ right).T
        atoms.set_cell(cell @ rotation)
        atoms.set_positions(positions @ stretch @ rotation)
        atoms.set_momenta(momenta @ shrink @ rotation)
        return rotation

    def _strain(self) -> np.ndarray:
        """Return the logarithmic strain (3, 3) from the first cell."""
        deformation = np.linalg.solve(self.state.first_cell, self.atoms.cell.array)
        return _symmetric_matrix_function(np.log, deformation.T @ deformation) / 2

    def _returning_rate(self, solid: Strains) -> np.ndarray:
        """Return the strain rate (3, 3) that takes a melt's cell back to its first shape."""
        if self.state.pattern is None or not self.state.pattern.flows:
            return np.zeros((3, 3))
        return -solid.project_at_fixed_volume(self._strain()) / (SETTINGS.return_time * units.fs)

    def _update_flow_pattern(self) -> None:
        """Check whether the matter is solid or flows, if that check is due."""
        pattern = self.state.pattern
        steps = max(round(SETTINGS.flow_check_interval * units.fs / self.dt), 1)
        if pattern is None or (self.nsteps + 1) % steps:
            return
        pattern = pattern.after(steps * self.dt / units.fs, self.atoms)
        # A small hot crystal can shear on and on as a whole, and its pattern does not show that.
        if np.ptp(np.linalg.eigvalsh(self._strain())) > np.log(SETTINGS.most_distortion):
            pattern = pattern.as_fluid()
        self.state = replace(self.state, pattern=pattern)


def _symmetric_matrix_function(
    function: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray
) -> np.ndarray:
    """Apply a function, such as exp or log, to a symmetric matrix through its eigenvalues."""
    values, vectors = np.linalg.eigh(matrix)
    return vectors * function(values) @ vectors.T
