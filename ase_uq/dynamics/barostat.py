"""Dynamics at constant pressure and temperature.

The equations are those of Martyna, Tobias and Klein (J. Chem. Phys. 101, 4177), with Langevin's
friction on the cell as Quigley and Probert have it (J. Chem. Phys. 120, 11432). With the cell's
strain rate g and mass W, and with vectors as rows:

    dr/dt = p/m + r g        dp/dt = F - p g        d cell/dt = cell g
    W dg/dt = Σ p ⊗ p/m - V (stress + P) + kT

The last term weights each volume by dV, and a second kT stands in for a centre of mass at rest.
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
    """fs in which a usual solid breathes. A few picoseconds then give its mean stress."""
    usual_stiffness: float = 9.4
    """eV: that solid's bulk modulus times the volume of an atom, as 100 GPa times 15 Å³."""
    fewest_steps: int = 40
    """In one period. Matter may then be a hundred times as stiff, and a step is still stable."""
    damping_time: float = 1000.0
    """fs. Stronger friction brings stronger kicks, and so more noise in the mean stress."""
    fastest_rate: float = 2e-4
    """1/fs. A cell that starts far from its pressure moves no faster, so it does not overshoot."""
    most_heat: float = 30.0
    """kT. A small cell may always have this much kinetic energy, which chance never gives it."""
    look_interval: float = 50.0
    """fs between two looks at whether the matter flows. Melting takes ten times as long."""
    most_distortion: float = 2.0
    """No solid is stretched this much more one way than another. From bcc to fcc, it is √2."""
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
    """Those of the `Strains`, so that a vacuum stays one when atoms fly into it."""
    change_shape: bool
    pattern: Pattern | None
    """It is None unless the cell shape is ``"auto"``."""

    def with_fixed_shape(self) -> Self:
        return replace(self, change_shape=False, pattern=None)

    def todict(self) -> dict[str, Any]:
        return vars(self) | {"pattern": self.pattern and dict(vars(self.pattern))}

    @classmethod
    def fromdict(cls, content: Mapping[str, Any]) -> Self:
        pattern = content["pattern"] and Pattern(**content["pattern"])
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
        self.bath.temperature = temperature_K

    def step(self) -> None:
        """Exchange heat, and then take one step that is the same forwards and backwards."""
        self._look_at_the_flow()
        solid = Strains(np.array(self.state.directions), self.state.change_shape)
        pattern = self.state.pattern
        strains = solid if pattern is None or pattern.is_solid else solid.of_a_fluid()

        self.bath.exchange(self.dt, self.rng)
        rate = self._thermalised(np.array(self.state.rate), strains)
        self._push_the_atoms()
        rate += self._push_on_the_cell(strains)
        turn = self._move(rate + self._returning_rate(solid))
        rate = turn.T @ rate @ turn + self._push_on_the_cell(strains)
        self._push_the_atoms()
        self.state = replace(self.state, rate=rate.tolist())

    def _thermalised(self, rate: np.ndarray, strains: Strains) -> np.ndarray:
        """Return the strain rate after one step's friction and kicks."""
        spread = np.sqrt(units.kB * self.bath.temperature / self.barostat_mass)
        kept = np.exp(-self.dt / (SETTINGS.damping_time * units.fs))
        kicks = np.sqrt(1 - kept**2) * spread * self.rng.normal(size=(3, 3))
        rate = strains.part_of(kept * rate + kicks)
        fastest = max(SETTINGS.fastest_rate / units.fs, np.sqrt(2 * SETTINGS.most_heat) * spread)
        return rate * (fastest / max(np.linalg.norm(rate), fastest))

    def _push_the_atoms(self) -> None:
        """Give the momenta half a step of the forces."""
        atoms = self.atoms
        atoms.set_momenta(atoms.get_momenta() + self.dt / 2 * atoms.get_forces())
        if self.bath.holds_the_centre:
            stop_drift(atoms)

    def _push_on_the_cell(self, strains: Strains) -> np.ndarray:
        """Return what half a step adds to the strain rate (3, 3)."""
        atoms = self.atoms
        momenta = atoms.get_momenta()
        stress = atoms.get_stress(voigt=False) + self.pressure * units.GPa * np.eye(3)
        thermal = units.kB * self.bath.temperature * (2 if self.bath.holds_the_centre else 1)
        force = momenta.T @ (momenta / self.masses) - atoms.cell.volume * stress
        return self.dt / 2 * strains.part_of(force + thermal * np.eye(3)) / self.barostat_mass

    def _move(self, rate: np.ndarray) -> np.ndarray:
        """Move the cell and the atoms by one step, and return the rotation (3, 3) that it needed.

        Symmetric strains add up to a slow rotation, so everything is turned back by that.
        """
        atoms = self.atoms
        if not np.linalg.norm(rate * self.dt) < 1:
            raise GeometryError("the stress tears the cell apart in one step")
        stretch = _of_symmetric(np.exp, rate * self.dt / 2)
        shrink = np.linalg.inv(stretch)
        momenta = atoms.get_momenta() @ shrink
        positions = atoms.positions @ stretch + self.dt * momenta / self.masses
        cell = atoms.cell.array @ stretch @ stretch
        left, _, right = np.linalg.svd(np.linalg.solve(self.state.first_cell, cell))
        turn = (left @ right).T
        atoms.set_cell(cell @ turn)
        atoms.set_positions(positions @ stretch @ turn)
        atoms.set_momenta(momenta @ shrink @ turn)
        return turn

    def _strain(self) -> np.ndarray:
        """Return the logarithmic strain (3, 3) from the first cell."""
        deformation = np.linalg.solve(self.state.first_cell, self.atoms.cell.array)
        return _of_symmetric(np.log, deformation.T @ deformation) / 2

    def _returning_rate(self, solid: Strains) -> np.ndarray:
        """Return the strain rate (3, 3) that takes a melt's cell back to its first shape."""
        if self.state.pattern is None or not self.state.pattern.flows:
            return np.zeros((3, 3))
        return -solid.shape_part_of(self._strain()) / (SETTINGS.return_time * units.fs)

    def _look_at_the_flow(self) -> None:
        pattern = self.state.pattern
        steps = max(round(SETTINGS.look_interval * units.fs / self.dt), 1)
        if pattern is None or (self.nsteps + 1) % steps:
            return
        pattern = pattern.after(steps * self.dt / units.fs, self.atoms)
        # A small hot crystal can shear on and on as a whole, and its pattern does not show that.
        if np.ptp(np.linalg.eigvalsh(self._strain())) > np.log(SETTINGS.most_distortion):
            pattern = pattern.given_way()
        self.state = replace(self.state, pattern=pattern)


def _of_symmetric(function: Callable[[np.ndarray], np.ndarray], matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return vectors * function(values) @ vectors.T
