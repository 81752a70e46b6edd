"""Rebuilding ASE dynamics after a stop, so that they go on as if they had never stopped.

Learning makes new dynamics for each segment of MD. A `Thermostat` takes its state as an argument.
ASE has no way to save other integrators, so their known attributes are read and set directly. This
file also detects dynamics that have blown up.

A walker is one MD trajectory of a learning run, and a segment is its stretch between two stops.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units
from ase.io.trajectory import TrajectoryWriter

from ase_uq.dynamics import DynamicsState, Thermostat
from ase_uq.dynamics.barostat import Barostat, CellState
from ase_uq.errors import AseUqError, InputError
from ase_uq.learning.storage.records import Walker

STATE_ATTRIBUTES = (
    "_thermostat._eta",
    "_thermostat._p_eta",
    "_barostat._xi",
    "_barostat._p_xi",
    "_p_eps",
    "_p_g",
    "_p_c",
    "p_eps",
    "eta",
    "eta_past",
    "zeta",
    "zeta_past",
)
"""The attributes in which ASE's thermostats and barostats keep their extended variables."""
CELL_STATE_KEY = "cell"
"""The key of a walker's state that holds the `CellState` of a `Barostat`."""
LARGEST_MOVE = 0.5
"""Å. No atom of a sound run moves this far in one step."""


class TimeStepError(AseUqError):
    """The dynamics have blown up, most likely because the time step is too long."""


def dynamics_at(
    factory: Callable[[Atoms], Any],
    atoms: Atoms,
    walker: Walker,
    rng: np.random.Generator,
    file: str | None,
) -> Any:
    """Return new dynamics from the factory, at the walker's step and with its thermostat state.

    ``file`` is the trajectory that the factory opened last time. The new dynamics append to it,
    although the factory would overwrite it.
    """
    if isinstance(factory, Thermostat):
        return factory(atoms, rng, DynamicsState(walker.step, _cell_state(walker.state)))
    momenta = atoms.get_momenta()
    with _protected_from_overwriting(file):
        dynamics = factory(atoms)
    if hasattr(dynamics.atoms, "images"):
        raise InputError("learn_from_md runs one structure; for a band, use ActiveLearner.neb")
    writer = _trajectory_of(dynamics) if file else None
    if isinstance(writer, TrajectoryWriter):
        writer.close()
        writer.__init__(file, "a", writer.atoms, writer.properties)  # type: ignore[misc]
    if hasattr(dynamics, "rng"):
        # A fixed seed would replay the same kicks after each stop; none would spoil a resume.
        dynamics.rng = rng
    if walker.step:
        _restore_state(dynamics, atoms, momenta, walker.state)
    dynamics.nsteps = walker.step
    return dynamics


def trajectory_file(dynamics: Any) -> str | None:
    """Return the file that the dynamics write themselves."""
    trajectory = _trajectory_of(dynamics)
    path = getattr(trajectory, "filename", trajectory)
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else None


def detach_writers(dynamics: Any) -> None:
    """Remove the observers that write the dynamics' log and trajectory, for an extra run."""

    def writes(function: Any) -> bool:
        name = getattr(function, "__name__", type(function).__name__)
        return name in ("_traj_write_image", "write", "MDLogger")

    dynamics.observers[:] = [entry for entry in dynamics.observers if not writes(entry[0])]


def state_reader(dynamics: Any) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the present thermostat and barostat state, as JSON types."""
    if isinstance(dynamics, Barostat):
        return lambda: {CELL_STATE_KEY: dynamics.state.todict()}
    locations = dict(_state_locations(dynamics))

    def read_state() -> dict[str, Any]:
        return {
            name: np.asarray(getattr(owner, attribute)).tolist()
            for name, (owner, attribute) in locations.items()
        }

    return read_state


def has_blown_up(atoms: Atoms, dynamics: Any) -> bool:
    """Tell whether an atom is too fast for the time step."""
    fastest = np.linalg.norm(atoms.get_velocities(), axis=1).max()
    move = fastest * getattr(dynamics, "dt", 0.0)
    return not move < LARGEST_MOVE  # NaN counts as blown up


def blow_up_error(
    dynamics: Any, what: str = "an atom moves over 0.5 Å in one step"
) -> TimeStepError:
    """Return the error for dynamics that have blown up. ``what`` says how that showed."""
    step = getattr(dynamics, "dt", 0.0) / units.fs
    return TimeStepError(
        f"the dynamics blew up at step {dynamics.nsteps} ({what}), and that was not labelled. "
        f"The time step of {step:.3g} fs is likely too long; run this again with a shorter one"
    )


def _restore_state(
    dynamics: Any, atoms: Atoms, momenta: np.ndarray, state: Mapping[str, Any]
) -> None:
    """Give new dynamics the momenta and the state of those before. A factory may draw others."""
    atoms.set_momenta(momenta, apply_constraint=False)
    if isinstance(dynamics, Barostat):
        # A walker that has moved and has no such state began when every cell kept its shape.
        dynamics.state = _cell_state(state) or dynamics.state.with_fixed_shape()
    # Some of ASE's integrators keep their own copy of the momenta.
    if hasattr(dynamics, "_p"):
        dynamics._p = momenta.copy()
    for name, location in _state_locations(dynamics):
        if name in state:
            setattr(*location, np.array(state[name]) if np.ndim(state[name]) else state[name])
    if hasattr(dynamics, "force_eps"):
        dynamics._update_force_eps()


def _cell_state(state: Mapping[str, Any]) -> CellState | None:
    return CellState.fromdict(state[CELL_STATE_KEY]) if CELL_STATE_KEY in state else None


def _state_locations(dynamics: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    """Yield each of the `STATE_ATTRIBUTES` that the dynamics have, with its object and name."""
    for name in STATE_ATTRIBUTES:
        part, _, attribute = name.rpartition(".")
        owner = getattr(dynamics, part, None) if part else dynamics
        if hasattr(owner, attribute):
            yield name, (owner, attribute)


def _trajectory_of(dynamics: Any) -> Any:
    """Return the attached trajectory writer, or else the dynamics' ``trajectory``, or None."""
    for function, *_ in dynamics.observers:
        owner = getattr(function, "__self__", None)
        if isinstance(owner, TrajectoryWriter):
            return owner
    return getattr(dynamics, "trajectory", None)


@contextmanager
def _protected_from_overwriting(file: str | None) -> Iterator[None]:
    """Move a file aside, and put it back afterwards over whatever has taken its name."""
    if file is None:
        yield
        return
    aside = Path(file).with_name(f".kept.{Path(file).name}")
    if not aside.exists():  # else a killed run has left it there
        with suppress(FileNotFoundError):
            os.replace(file, aside)
    try:
        yield
    finally:
        with suppress(FileNotFoundError):
            os.replace(aside, file)
