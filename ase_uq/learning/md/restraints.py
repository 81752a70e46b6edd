"""Refusing a user's bias potential if it has a history, which learning during MD would corrupt.

Learning makes the dynamics anew after each stop, goes back to the last trusted step, and makes side
runs. A restraint that depends only on the structure comes through that unchanged. A bias with a
history, as in metadynamics, would lose it or gain from the side runs, and so would its files.

A side run is an extra run from one of the starts, whose frames are no part of the trajectory.
"""

from __future__ import annotations

import inspect
import io
import logging
import os
import re
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from types import FunctionType, MethodType, ModuleType
from typing import Any, NoReturn

import numpy as np
from ase import Atoms
from ase.calculators.plumed import Plumed
from ase.optimize.optimize import Dynamics

from ase_uq.calculator import UncertainCalculator
from ase_uq.errors import InputError, NotCalibratedError
from ase_uq.guard.limits import model_of
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.structures.perturb import shaken

PLUMED_HISTORY = re.compile(
    r"\b(\w*METAD\w*|OPES\w*|VES_\w+|ABMD|MOVINGRESTRAINT|EXTENDED_LAGRANGIAN|EDS|MAXENT|DRR|FISST"
    r"|METAINFERENCE|CALIBER|TIME|AVERAGE|ACCUMULATE|HISTOGRAM|MAZE_\w+|PRINT\w*|DUMP\w+|COMMITTOR"
    r"|INCLUDE|LOAD)(?=\s|$)|\b(PACE|\w*WFILE|OFILE)="
)
"""PLUMED's actions and keywords that keep a history, write a file, or bring in unseen input."""
OUTSIDE_THE_BIAS = (UncertainCalculator, Dynamics, Atoms, ModuleType, type, logging.Logger)
"""The types of objects that a bias may refer to, and that are not searched for its files."""


@dataclass(frozen=True)
class StaticBiasTest:
    """How a bias is tested for a history. All were set by hand."""

    tolerance: float = 1e-5
    """eV and eV/Å by which a static bias may differ between two calls, through rounding."""
    search_depth: int = 6
    """How many references deep the objects of a bias are searched for PLUMED and for files."""
    gentle_rattle: float = 0.2
    """The rattling of the first test structure, relative to that of the second."""


BIAS_TEST = StaticBiasTest()


class _ZeroPotential(Potential):
    """Stands in for the model, so that only the bias acts. There may be no model yet."""

    properties = ("energy", "forces", "stress")
    fingerprint = "flat"

    def predict(self, atoms: Atoms) -> Prediction:
        """Return zero energy, forces and stress."""
        count = len(atoms)
        return Prediction(0.0, np.zeros((count, 1)), np.zeros((count, 3)), stress=np.zeros(6))


def has_bias(atoms: Atoms) -> bool:
    """Tell whether the user's code adds an energy to the model's."""
    return not isinstance(atoms.calc, UncertainCalculator) or bool(_users_constraints(atoms))


def check_bias_is_static(
    make_dynamics: Callable[[UncertainCalculator, Atoms], Any], start: Atoms, steps: int
) -> None:
    """Refuse dynamics whose bias changes within ``steps`` force calls, or writes files.

    ``make_dynamics`` attaches a calculator to a copy of the start, and returns its dynamics.
    """
    atoms = start.copy()
    flat = UncertainCalculator(_ZeroPotential())
    with suppress(NotCalibratedError):  # the user's code has asked for bars
        dynamics = make_dynamics(flat, atoms)
        if not has_bias(atoms):
            return
        parts = list(
            _reachable([atoms.calc, *_users_constraints(atoms)], BIAS_TEST.search_depth, set())
        )
        _check_plumed(parts)
        files = _file_stamps(parts)
        frames = _test_frames(start)
        before = [_energy_and_forces(atoms, frame) for frame in frames]
        for step in range(steps):
            _energy_and_forces(atoms, frames[step % len(frames)])
        dynamics.call_observers()  # as at the start of every run
        after = [_energy_and_forces(atoms, frame) for frame in frames]
        if not np.allclose(before, after, rtol=0, atol=BIAS_TEST.tolerance):
            _refuse("its force on one structure changes from call to call")
        written = [name for name, state in _file_stamps(parts).items() if files.get(name) != state]
        streams = [str(getattr(part, "name", "")) for part in parts if _is_open_file(part)]
        if written or streams:
            _refuse(f"it writes {(written + streams)[0]}")


@contextmanager
def unchanging_bias(atoms: Atoms, dynamics: Any) -> Iterator[None]:
    """Refuse a bias whose energy changes during the enclosed steps, as an observer may cause."""
    if not has_bias(atoms):
        yield
        return
    model = model_of(atoms)
    frames = _test_frames(atoms)
    step = dynamics.nsteps

    def bias_energies() -> list[float]:
        # A bias may follow the dynamics' count of steps, since that goes on after a stop.
        present = dynamics.nsteps
        dynamics.nsteps = step
        found = [_energy(atoms, frame) - model.get_potential_energy(frame) for frame in frames]
        dynamics.nsteps = present
        return found

    before = bias_energies()
    yield
    if not np.allclose(before, bias_energies(), rtol=BIAS_TEST.tolerance, atol=BIAS_TEST.tolerance):
        _refuse(f"its energy for one structure has changed by step {dynamics.nsteps}")


def _refuse(cause: str) -> NoReturn:
    raise InputError(
        f"these dynamics have a bias with a history or with files ({cause}). Learning makes the "
        "dynamics anew after each stop and also makes side runs, so it would not be the bias of "
        "one unbroken run. Learn with static restraints that write nothing, such as umbrella "
        "windows along the same coordinate. Then run this bias with the final model under a Guard"
    )


def _test_frames(atoms: Atoms) -> list[Atoms]:
    """Return two structures near this one, so that no call is answered from a cache."""
    bare = atoms.copy()
    bare.constraints = []
    rng = np.random.default_rng(0)
    return [shaken(bare, rng, heat=BIAS_TEST.gentle_rattle), shaken(bare, rng)]


def _users_constraints(atoms: Atoms) -> list[Any]:
    """Return the constraints that add an energy, except ASE's, which have no history."""
    return [
        constraint
        for constraint in atoms.constraints
        if hasattr(constraint, "adjust_potential_energy")
        and not type(constraint).__module__.startswith("ase.")
    ]


def _energy(atoms: Atoms, frame: Atoms) -> float:
    """Return the energy of a frame under the calculator and the restraints of the atoms."""
    added = (part.adjust_potential_energy(frame) for part in _users_constraints(atoms))
    return atoms.calc.get_potential_energy(frame) + sum(added)


def _energy_and_forces(atoms: Atoms, frame: Atoms) -> np.ndarray:
    """Return the flattened forces of a frame under the atoms' bias, followed by its energy."""
    forces = np.array(atoms.calc.get_forces(frame))
    for constraint in _users_constraints(atoms):
        constraint.adjust_forces(frame, forces)
    return np.append(forces, _energy(atoms, frame))


def _check_plumed(parts: list[Any]) -> None:
    """Refuse a PLUMED input that keeps a history or files, or that cannot be read."""
    calculators = [part for part in parts if isinstance(part, Plumed)]
    for calculator in calculators:
        for line in calculator.input:
            found = PLUMED_HISTORY.search(line.partition("#")[0])
            if found:
                _refuse(f"PLUMED's {found.group().rstrip('=')}")
    kernels = [part for part in parts if type(part).__module__.partition(".")[0] == "plumed"]
    if len(kernels) > len(calculators):
        _refuse("PLUMED, with an input that cannot be seen")


def _file_stamps(parts: list[Any]) -> dict[str, tuple[int, int]]:
    """Return the size and the modification time of each file that one of the objects names."""
    names = [os.fspath(part) for part in parts if isinstance(part, str | Path)]
    states = {name: os.stat(name) for name in names if os.path.isfile(name)}
    return {name: (state.st_size, state.st_mtime_ns) for name, state in states.items()}


def _is_open_file(part: Any) -> bool:
    is_stream = isinstance(part, io.IOBase) and part not in (sys.stdout, sys.stderr)
    is_named = is_stream and os.path.isfile(str(getattr(part, "name", "")))
    return is_named and not part.closed and part.writable()


def _reachable(holder: Any, depth: int, seen: set[int]) -> Iterator[Any]:
    """Yield an object and those that it refers to, up to ``depth`` references away."""
    if isinstance(holder, OUTSIDE_THE_BIAS) or id(holder) in seen:
        return
    seen.add(id(holder))
    yield holder
    if depth:
        for part in _held_by(holder):
            yield from _reachable(part, depth - 1, seen)


def _held_by(holder: Any) -> list[Any]:
    """Return the objects that a container, a function or an instance directly refers to."""
    if isinstance(holder, Mapping):
        return list(holder.values())
    if isinstance(holder, list | tuple | set):
        return list(holder)
    if isinstance(holder, partial):
        return [holder.func, *holder.args, *holder.keywords.values()]
    if isinstance(holder, MethodType):
        return [holder.__self__]
    if isinstance(holder, FunctionType):
        return list(inspect.getclosurevars(holder).nonlocals.values())
    return list(getattr(holder, "__dict__", {}).values())
