"""What the MD runs of `free_energy_profile` and `melting_point` share: their files and their guard.

A run is a sequence of short stages. Each has random numbers of its own and keeps its result in a
file, so a run resumes by going through its stages again.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import Objection, objection_to_model
from ase_uq.learning.run import digest
from ase_uq.storage.files import replacing
from ase_uq.structures.identity import kind_of


@dataclass(frozen=True)
class WatchSettings:
    """When a run is stopped. The values were set by hand."""

    tolerated_share: float = 0.05
    """The guard may object to this share of a run's frames. They weigh little in an average."""
    tolerated_count: int = 2
    """It may object to this many more, so that one early objection does not stop a run."""
    largest_force: float = 40.0
    """eV/Å. A run has broken down at a larger force."""
    runaway_heat: float = 3.0
    """It has also broken down when it is this many times as hot as its thermostat."""
    runaway_energy: float = 2.5
    """eV of kinetic energy that are allowed beyond that, which a true reaction may set free."""


WATCH = WatchSettings()


class Stopped(Exception):
    """A run cannot support its number. The ``frames`` are those where the model is at fault."""

    def __init__(self, cause: str, frames: Sequence[Atoms] = ()) -> None:
        super().__init__(cause)
        self.cause = cause
        self.frames = list(frames)

    @property
    def is_of_model(self) -> bool:
        """Whether a better model would help."""
        return bool(self.frames)


@dataclass(frozen=True)
class Stages:
    """The stages of one run. Without a ``folder``, they are not kept."""

    folder: Path | None
    seed: int

    def result(
        self, name: str, compute: Callable[[np.random.Generator], Mapping[str, Any]]
    ) -> dict[str, np.ndarray]:
        """Return the arrays of a stage: from its file, or else from ``compute``."""
        path = self.folder / f"{name}.npz" if self.folder else None
        if path and path.exists():
            with np.load(path) as stored:
                return dict(stored)
        found = compute(np.random.default_rng([self.seed, zlib.crc32(name.encode())]))
        arrays: dict[str, Any] = {key: np.array(value) for key, value in found.items()}
        if path:
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                np.savez(scratch, **arrays)
        return arrays


def name_of(atoms: Atoms, *settings: object) -> str:
    """Return a short name that stands for a structure and for the settings of its runs."""
    constraints = [constraint.todict() for constraint in atoms.constraints]
    identity = kind_of(atoms), atoms.get_masses().tolist(), constraints, settings
    return digest([atoms], text=repr(identity))[1:11]


def has_broken_down(forces: np.ndarray, kinetic_energy: float, thermal_energy: float) -> bool:
    """Tell whether a run's forces or its heat have run away. The energies are in eV."""
    too_hot = WATCH.runaway_heat * thermal_energy + WATCH.runaway_energy
    return not (abs(forces).max() < WATCH.largest_force and kinetic_energy < too_hot)


def objection_to(calc: UncertainCalculator, frame: Atoms) -> Objection | None:
    """Return what the default guard has against a frame, or against the model as a whole."""
    atoms = frame.copy()
    atoms.calc = calc
    guard = Guard()
    return guard.objection(atoms) or objection_to_model(calc.model, guard.limits(calc))


def is_too_doubtful(doubts: np.ndarray) -> np.ndarray:
    """Tell for each run whether the guard has objected too often. ``doubts`` is (frames, runs)."""
    return doubts.sum(axis=0) > WATCH.tolerated_share * len(doubts) + WATCH.tolerated_count


def stopped_by_guard(calc: UncertainCalculator, frames: Sequence[Atoms], where: str) -> Stopped:
    """Return the stop for some frames that the guard has objected to."""
    objection = objection_to(calc, frames[0])
    cause = f": {objection.cause}" if objection else ""
    return Stopped(f"the guard stopped the run {where}{cause}", frames)


def check_is_known(calc: UncertainCalculator, start: Atoms) -> None:
    """Stop before any step if the start has an element, a charge or a spin that is new."""
    bars = calc.results_of(start).bars
    if bars.foreign:  # No oracle is advised, since it would label that state.
        raise Stopped(f"{bars.cause(0)}. Check the charge and the spin that the structure states")
    if bars.unknown.any():
        raise stopped_by_guard(calc, [start], "at its start")
