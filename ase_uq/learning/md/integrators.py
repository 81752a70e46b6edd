"""Making dynamics anew, so that they go on as if they had never stopped.

A `Thermostat` takes its state as an argument. ASE has no way to save other integrators, so those
are probed for the attributes that its classes keep.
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
from ase_uq.errors import AseUqError, InputError
from ase_uq.learning.storage.records import Walker

STATE = (
    *("_thermostat._eta", "_thermostat._p_eta", "_barostat._xi", "_barostat._p_xi"),
    *("_p_eps", "_p_g", "_p_c", "p_eps", "eta", "eta_past", "zeta", "zeta_past"),
)
"""The variables of ASE's thermostats and barostats."""
LONGEST_STEP = 0.5
"""Å. No atom of a sound run moves this far in one step."""


class TimeStepError(AseUqError):
    """The dynamics have blown up."""


def dynamics_at(
    factory: Callable[[Atoms], Any],
    atoms: Atoms,
    walker: Walker,
    rng: np.random.Generator,
    file: str | None,
) -> Any:
    """Return dynamics that stand where the walker does.

    ``file`` is the trajectory that the factory opened last time, which is kept.
    """
    if isinstance(factory, Thermostat):
        return factory(atoms, rng, DynamicsState(walker.step, walker.state.get("p_eps", 0.0)))
    momenta = atoms.get_momenta()
    with _kept(file):
        dynamics = factory(atoms)
    if hasattr(dynamics.atoms, "images"):
        raise InputError("learn_from_md runs one structure; for a band, use ActiveLearner.neb")
    if file and isinstance(writer := _trajectory(dynamics), TrajectoryWriter):
        writer.close()
        writer.__init__(file, "a", writer.atoms, writer.properties)  # type: ignore[misc]
    if hasattr(dynamics, "rng"):
        # A fixed seed would replay the same kicks after each stop; none would spoil a resume.
        dynamics.rng = rng
    if walker.step:
        _go_on(dynamics, atoms, momenta, walker.state)
    dynamics.nsteps = walker.step
    return dynamics


def trajectory_file(dynamics: Any) -> str | None:
    """Return the file that the dynamics write themselves."""
    own = _trajectory(dynamics)
    path = getattr(own, "filename", own)
    return os.path.abspath(path) if isinstance(path, str | os.PathLike) else None


def silence(dynamics: Any) -> None:
    """Keep a side run out of the dynamics' own log and trajectory."""

    def writes(function: Any) -> bool:
        name = getattr(function, "__name__", type(function).__name__)
        return name in ("_traj_write_image", "write", "MDLogger")

    dynamics.observers[:] = [own for own in dynamics.observers if not writes(own[0])]


def state_reader(dynamics: Any) -> Callable[[], dict[str, Any]]:
    """Return a function that gives the present `STATE`, as JSON types."""
    places = dict(_places(dynamics))
    return lambda: {name: np.asarray(getattr(*own)).tolist() for name, own in places.items()}


def has_blown_up(atoms: Atoms, dynamics: Any) -> bool:
    """Tell whether an atom is too fast for the time step."""
    step = np.linalg.norm(atoms.get_velocities(), axis=1).max() * getattr(dynamics, "dt", 0.0)
    return not step < LONGEST_STEP


def blow_up(dynamics: Any, what: str = "an atom moves over 0.5 Å in one step") -> TimeStepError:
    step = getattr(dynamics, "dt", 0.0) / units.fs
    return TimeStepError(
        f"the dynamics blew up at step {dynamics.nsteps} ({what}), and that was not labelled. "
        f"The time step of {step:.3g} fs is likely too long; run this again with a shorter one"
    )


def _go_on(dynamics: Any, atoms: Atoms, momenta: np.ndarray, state: Mapping[str, Any]) -> None:
    """Give new dynamics the momenta and the state of those before. A factory may draw others."""
    atoms.set_momenta(momenta, apply_constraint=False)
    if hasattr(dynamics, "_p"):
        dynamics._p = momenta.copy()
    for name, place in _places(dynamics):
        if name in state:
            setattr(*place, np.array(state[name]) if np.ndim(state[name]) else state[name])
    if hasattr(dynamics, "force_eps"):
        dynamics._update_force_eps()


def _places(dynamics: Any) -> Iterator[tuple[str, tuple[Any, str]]]:
    for name in STATE:
        part, _, attribute = name.rpartition(".")
        if hasattr(owner := getattr(dynamics, part, None) if part else dynamics, attribute):
            yield name, (owner, attribute)


def _trajectory(dynamics: Any) -> Any:
    attached = (getattr(own[0], "__self__", None) for own in dynamics.observers)
    writer = next((own for own in attached if isinstance(own, TrajectoryWriter)), None)
    return getattr(dynamics, "trajectory", None) if writer is None else writer


@contextmanager
def _kept(file: str | None) -> Iterator[None]:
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
