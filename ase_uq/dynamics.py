"""The molecular dynamics that the commands run."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.constraints import FixBondLengths, FixInternals, FixLinearTriatomic, Hookean
from ase.md.langevin import Langevin
from ase.md.langevinbaoab import LangevinBAOAB
from ase.md.velocitydistribution import thermalize_momenta
from ase.md.verlet import VelocityVerlet
from scipy.sparse.csgraph import connected_components

from ase_uq.errors import InputError, check_counts

KINDS = ("bussi", "langevin", "nve")
"""The first is the default."""
FRICTION = 0.01
"""1/fs."""
CELL_PERIOD, STIFFNESS, ATOM_VOLUME = 500.0, 100.0, 15.0
"""The cell breathes, and is damped, in about this many fs if the bulk modulus is that many GPa and
each atom has that many Å³."""
SMALL_MOLECULE, CONTACT = 100, 4.0
"""The most atoms of a small molecule, and the widest gap (Å) within one."""


def langevin(
    atoms: Atoms,
    temperature: float,
    timestep: float | None = None,
    friction: float = FRICTION,
    rng: np.random.Generator | None = None,
    *,
    pressure: float | None = None,
) -> Langevin | LangevinBAOAB:
    """Return Langevin dynamics at ``temperature`` (K), with ``friction`` (1/fs) on every atom.

    The friction slows diffusion; the default of `Thermostat` does not.
    Atoms at rest are given thermal momenta. The default step is 0.5 fs with hydrogen, else 2 fs.
    With a ``pressure`` in GPa, the cell changes its volume and keeps its shape.
    """
    rng = rng or np.random.default_rng()
    _start_moving(atoms, temperature, rng)
    step = _step(atoms, timestep)
    if pressure is None:
        return Langevin(
            atoms,
            step,
            temperature_K=temperature,
            friction=friction / units.fs,
            fixcm=False,
            rng=rng,
        )
    barostat = _barostat(atoms, pressure)
    return LangevinBAOAB(
        atoms, step, temperature_K=temperature, T_tau=units.fs / friction, rng=rng, **barostat
    )


@dataclass(frozen=True)
class DynamicsState:
    """What the dynamics of a `Thermostat` know besides the atoms' positions, momenta and cell."""

    step: int = 0
    cell_momentum: float = 0.0
    """That of the barostat, in ASE's units."""


@dataclass(frozen=True)
class Thermostat:
    """A maker of dynamics: call it with atoms, or hand it to `ActiveLearner.learn_from_md`.

    The arguments are those of `langevin`. With a ``final_temperature``, the temperature changes
    evenly to that over ``ramp_steps``. The ``kind`` is one of these:

    - ``"bussi"`` scales all velocities together, at the rate ``friction``, which leaves transport
      as it is. The centre of mass rests, unless atoms are fixed. See `HeatBath`.
    - ``"langevin"`` is `langevin`.
    - ``"nve"`` keeps the energy. The temperature gives only the first momenta.

    None means ``"bussi"``, or the kind that a resumed run began with.
    """

    temperature: float
    timestep: float | None = None
    friction: float = FRICTION
    pressure: float | None = None
    final_temperature: float | None = None
    ramp_steps: int | None = None
    kind: str | None = None

    def __post_init__(self) -> None:
        if self.kind not in (None, *KINDS):
            raise InputError(f"the thermostat must be {' or '.join(KINDS)}, not {self.kind!r}")
        if (self.final_temperature is None) != (self.ramp_steps is None):
            raise InputError("a ramp needs both final_temperature and ramp_steps")
        if self.ramp_steps is not None:
            check_counts(ramp_steps=self.ramp_steps)
        if self.kind == "nve" and (self.pressure, self.final_temperature) != (None, None):
            raise InputError(
                "nve keeps the energy and the cell: leave out the pressure and the ramp"
            )
        if self.kind != "nve" and not self.friction > 0:
            raise InputError("the friction must be above zero; for no thermostat, choose nve")

    def __call__(
        self,
        atoms: Atoms,
        rng: np.random.Generator | None = None,
        state: DynamicsState = DynamicsState(),
    ) -> Any:
        """Return dynamics for these atoms, which go on from the ``state``."""
        dynamics = self._unramped(atoms, rng or np.random.default_rng(0))
        dynamics.nsteps = state.step
        if self.pressure is not None:
            dynamics.p_eps = state.cell_momentum
        if self.final_temperature is not None:
            ramp = ([0, self.ramp_steps], [self.temperature, self.final_temperature])
            step = dynamics.step

            # Before the step and not in an observer, so that a resumed run is right at once.
            def ramped(*arguments: Any) -> Any:
                dynamics.set_temperature(temperature_K=np.interp(dynamics.nsteps, *ramp))  # type: ignore[arg-type]
                return step(*arguments)

            dynamics.step = ramped
        return dynamics

    def _unramped(self, atoms: Atoms, rng: np.random.Generator) -> Any:
        if self.kind == "langevin":
            own = self.temperature, self.timestep, self.friction
            return langevin(atoms, *own, rng, pressure=self.pressure)
        _stop_drift(atoms)
        _start_moving(atoms, self.temperature, rng)
        _stop_drift(atoms)
        step = _step(atoms, self.timestep)
        if self.kind == "nve":
            return ConstantEnergy(atoms, step)
        bath = HeatBath(atoms, self.temperature, self.friction)
        if self.pressure is None:
            return Bussi(atoms, step, bath, rng)
        return BussiAtPressure(atoms, step, bath, rng, self.pressure)


class HeatBath:
    """Stochastic velocity rescaling (Bussi, Donadio and Parrinello, arXiv:0803.4060).

    One factor for all atoms cannot move energy from one vibration to another, and a nearly harmonic
    molecule does not do so itself. A lone small molecule has no transport to spoil, so each of its
    atoms gets Langevin's friction and kicks instead.
    """

    def __init__(self, atoms: Atoms, temperature: float, friction: float) -> None:
        self.atoms, self.temperature, self.rate = atoms, temperature, friction / units.fs
        self.degrees_of_freedom = atoms.get_number_of_degrees_of_freedom() - 3 * _floats(atoms)
        self._on_each_atom = _is_small_molecule(atoms)

    def exchange(self, time: float, rng: np.random.Generator) -> None:
        """Let the momenta exchange heat with the bath for this time, in ASE's units."""
        atoms, thermal = self.atoms, units.kB * self.temperature
        momenta, kinetic = atoms.get_momenta(), atoms.get_kinetic_energy()
        kept = np.exp(-self.rate * time)
        if self._on_each_atom or not kinetic:  # no factor sets resting atoms in motion
            spread = np.sqrt((1 - kept**2) * thermal * atoms.get_masses())
            atoms.set_momenta(kept * momenta + spread[:, None] * rng.normal(size=momenta.shape))
            _stop_drift(atoms)
            return
        fresh = (1 - kept) * thermal / (2 * kinetic)
        along = np.sqrt(kept) + np.sqrt(fresh) * rng.normal()
        across = fresh * 2 * rng.standard_gamma((self.degrees_of_freedom - 1) / 2)
        atoms.set_momenta(np.sqrt(along**2 + across) * momenta, apply_constraint=False)


class ConstantEnergy(VelocityVerlet):
    """Velocity Verlet with the centre of mass at rest, even if a model's forces do not cancel."""

    def step(self, forces: np.ndarray | None = None) -> np.ndarray:
        forces = self.atoms.get_forces(md=True) if forces is None else forces
        forces = super().step(_without_net(self.atoms, forces))
        _stop_drift(self.atoms)
        return forces


class Bussi(ConstantEnergy):
    """Dynamics in a `HeatBath`, in a fixed cell."""

    def __init__(
        self, atoms: Atoms, timestep: float, bath: HeatBath, rng: np.random.Generator
    ) -> None:
        super().__init__(atoms, timestep)
        self.bath, self.rng = bath, rng

    def set_temperature(self, temperature_K: float) -> None:
        self.bath.temperature = temperature_K

    def step(self, forces: np.ndarray | None = None) -> np.ndarray:
        self.bath.exchange(self.dt, self.rng)
        return super().step(forces)


class BussiAtPressure(LangevinBAOAB):
    """Dynamics in a `HeatBath`, at a pressure in GPa. Only the cell has Langevin's friction."""

    def __init__(
        self,
        atoms: Atoms,
        timestep: float,
        bath: HeatBath,
        rng: np.random.Generator,
        pressure: float,
    ) -> None:
        self.bath = bath
        thermostat = {"temperature_K": bath.temperature, "T_tau": 1 / bath.rate, "rng": rng}
        super().__init__(atoms, timestep, **thermostat | _barostat(atoms, pressure))
        self.Ndof = bath.degrees_of_freedom

    def set_temperature(self, temperature_K: float, from_init: bool = False) -> None:
        super().set_temperature(temperature_K, from_init)
        self.bath.temperature = temperature_K
        self.gamma = 0.0  # the friction on the atoms

    def step(self) -> None:
        self.bath.exchange(self.dt, self.rng)
        super().step()
        _stop_drift(self.atoms)


def usual_timestep(atoms: Atoms) -> float:
    """Return the default time step in fs, which is shorter if there is hydrogen."""
    return 0.5 if atoms.get_masses().min() < 4 else 2.0


def _step(atoms: Atoms, timestep: float | None) -> float:
    return (timestep or usual_timestep(atoms)) * units.fs


def _start_moving(atoms: Atoms, temperature: float, rng: np.random.Generator) -> None:
    if atoms.get_kinetic_energy() < 1e-20:  # taking a drift away leaves rounding errors
        thermalize_momenta(atoms, temperature, rng=rng)


def _barostat(atoms: Atoms, pressure: float) -> dict[str, Any]:
    """Return the arguments of `LangevinBAOAB` for a cell that keeps its shape."""
    if not atoms.pbc.all():
        raise InputError("constant pressure needs a cell that is periodic in all three directions")
    period = CELL_PERIOD * units.fs
    stiffness = 9 * ATOM_VOLUME * len(atoms) * STIFFNESS * units.GPa
    return {
        "externalstress": -pressure * units.GPa,
        "hydrostatic": True,
        "P_tau": period,
        "P_mass": stiffness * (period / 2 / np.pi) ** 2,
    }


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


def _stop_drift(atoms: Atoms) -> None:
    atoms.set_momenta(_without_net(atoms, atoms.get_momenta()), apply_constraint=False)


def _is_small_molecule(atoms: Atoms) -> bool:
    """Tell whether these are a few atoms with no cell, or in one piece in a box of vacuum."""
    if len(atoms) > SMALL_MOLECULE:
        return False
    if not atoms.pbc.any():
        return True
    fractions = np.sort(atoms.get_scaled_positions(), axis=0)
    gaps = np.diff(fractions, axis=0, append=fractions[:1] + 1).max(axis=0)
    heights = 1 / atoms.cell.complete().reciprocal().lengths()
    if (gaps * heights)[atoms.pbc].min() < CONTACT:
        return False
    pieces, _ = connected_components(atoms.get_all_distances(mic=True) < CONTACT)
    return bool(pieces == 1)
