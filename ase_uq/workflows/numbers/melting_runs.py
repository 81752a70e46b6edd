"""The MD runs of `melting_point`: of a crystal, of its melt, and of the two side by side.

In shapes, T counts the looks at a run, F its kept frames and N the atoms.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms, units
from tqdm import tqdm

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics import langevin
from ase_uq.dynamics.barostat import Barostat
from ase_uq.errors import GeometryError
from ase_uq.observables.transport import is_crystal, without_drift
from ase_uq.workflows.numbers.melting_cells import DensityWaves, Pinned, SolidShare, mean_distance
from ase_uq.workflows.numbers.stages import (
    Stages,
    Stopped,
    has_broken_down,
    is_too_doubtful,
    objection_to,
    stopped_by_guard,
)


@dataclass(frozen=True)
class MeltingRunSettings:
    """How the runs are made. The values were set by hand."""

    stage_steps: int = 1000
    """The most steps between two saves."""
    look_interval: int = 10
    """The steps between two looks at a run."""
    looks_per_frame: int = 5
    """Of this many looks, one frame is kept and shown to the guard."""
    friction: float = 0.015
    """For each step. It carries the latent heat away, and hardly slows the liquid."""
    phase_per_step: float = 0.25
    """Radians. The typical vibration of the fastest element advances by this in one time step."""
    flowing_share: float = 0.5
    """Matter flows if most atoms of each element move by this share of the mean distance."""
    unsound_looks: int = 3
    """A run that breaks down has been wrong for a while, so this many looks are gone back."""


RUNS = MeltingRunSettings()


class Pin(NamedTuple):
    """A spring on the solid's share of a cell."""

    share: SolidShare
    stiffness: float
    """eV."""
    anchor: Callable[[int], float]
    """The share that it pulls towards, for each step of the run."""


@dataclass(frozen=True)
class Course:
    """What one run has gone through."""

    frames: list[Atoms]
    end: Atoms
    """The last structure, with its momenta."""
    enthalpies: np.ndarray
    """(T,) in eV for each atom, without the kinetic energy."""
    orders: np.ndarray
    """(T,): the order of the density waves, or else the solid's share."""
    cells: np.ndarray
    """(T, 3, 3) in Å."""
    timestep: float
    """fs. The step that the forces of this run allow."""

    def after(self, share: float) -> Course:
        """Return the run without this first share of it."""
        first = round(share * len(self.orders))
        return replace(
            self,
            frames=self.frames[first // RUNS.looks_per_frame :],
            enthalpies=self.enthalpies[first:],
            orders=self.orders[first:],
            cells=self.cells[first:],
        )

    @property
    def flows(self) -> bool:
        """Whether the atoms of every element have left their places."""
        end = self.end
        fractions = [atoms.get_scaled_positions(wrap=False) for atoms in (self.frames[0], end)]
        before, after = without_drift(np.array(fractions) @ end.cell.array, end.get_masses())
        moves = np.linalg.norm(after - before, axis=1)
        least = min(np.median(moves[end.numbers == number]) for number in set(end.numbers))
        return bool(least > RUNS.flowing_share * mean_distance(end))

    @property
    def is_liquid(self) -> bool:
        """Whether the matter flows, and has not frozen towards the end."""
        return self.flows and not is_crystal(*self.frames[-4:])


@dataclass
class Runner:
    """Makes the runs of one model at one pressure in GPa. They are kept by their names."""

    model: UncertainCalculator
    stages: Stages
    pressure: float
    timestep: float
    """fs."""
    volumes: tuple[float, float] = (0, math.inf)
    """Å³ for each atom. A run is stopped outside this range."""

    def run(
        self,
        name: str,
        start: Atoms,
        temperature: float,
        steps: int,
        measure: DensityWaves | SolidShare,
        cell: str = "volume",
        *,
        guarded: bool = False,
        pin: Pin | None = None,
    ) -> Course:
        """Run Langevin dynamics from a structure, which is not changed.

        The ``cell`` changes only its "volume", also its "shape", only its "length", or is "held".
        """
        parts: list[dict[str, np.ndarray]] = []
        atoms = start
        frames: list[Atoms] = []
        firsts = range(0, steps, RUNS.stage_steps)
        for first in tqdm(firsts, desc=name, unit="stage", disable=None, leave=False):
            stage = range(first, min(first + RUNS.stage_steps, steps))
            run = partial(self._stage, atoms, temperature, stage, measure, cell, guarded, pin)
            part = self.stages.result(f"{name}-{first}", run)
            parts.append(part)
            cells = part["cells"][RUNS.looks_per_frame - 1 :: RUNS.looks_per_frame]
            frames += map(partial(_frame, start), part["positions"], cells)
            atoms = frames[-1].copy()
            atoms.set_momenta(part["momenta"])
            self._check_trusted(name, frames, np.concatenate([part["doubts"] for part in parts]))
        series = {
            key: np.concatenate([part[key] for part in parts])
            for key in ("enthalpies", "orders", "cells")
        }
        return Course(frames, atoms, timestep=float(parts[-1]["timestep"]), **series)

    def _stage(
        self,
        start: Atoms,
        temperature: float,
        steps: range,
        measure: DensityWaves | SolidShare,
        cell: str,
        guarded: bool,
        pin: Pin | None,
        rng: np.random.Generator,
    ) -> dict[str, Any]:
        atoms = start.copy()
        pinned = Pinned(self.model.potential, pin.share, pin.stiffness) if pin else None
        atoms.calc = UncertainCalculator(pinned or self.model.potential)
        dynamics = self._dynamics(atoms, temperature, cell, rng)
        found: dict[str, list[Any]] = {
            key: [] for key in ("enthalpies", "orders", "cells", "positions", "doubts")
        }
        history = deque([start], RUNS.unsound_looks)
        frequencies = []
        for look, step in enumerate(steps[:: RUNS.look_interval], 1):
            if pinned and pin:
                pinned.anchor = pin.anchor(step)
            self._advance(atoms, dynamics, temperature, history)
            work = self.pressure * units.GPa * atoms.get_volume()
            found["enthalpies"].append((atoms.get_potential_energy() + work) / len(atoms))
            found["orders"].append(measure.order(atoms))
            found["cells"].append(atoms.cell.array.copy())
            frequencies.append(_squared_frequencies(atoms))
            if look % RUNS.looks_per_frame == 0:
                found["positions"].append(atoms.get_positions())
                found["doubts"].append(guarded and bool(objection_to(self.model, atoms)))
        frequency = math.sqrt(np.mean(frequencies[len(frequencies) // 2 :], axis=0).max())
        return found | {"momenta": atoms.get_momenta(), "timestep": RUNS.phase_per_step / frequency}

    def _dynamics(
        self, atoms: Atoms, temperature: float, cell: str, rng: np.random.Generator
    ) -> Any:
        friction = RUNS.friction / self.timestep
        make = partial(langevin, atoms, temperature, self.timestep, friction, rng)
        if cell == "held":
            return make()
        dynamics = make(pressure=self.pressure, cell_shape="free" if cell == "shape" else "fixed")
        if cell == "length":
            assert isinstance(dynamics, Barostat)
            normal = atoms.cell.normal(2) / atoms.cell.area(2)
            directions = np.outer(normal, normal).tolist()
            dynamics.state = replace(dynamics.state, directions=directions)
        return dynamics

    def _advance(
        self, atoms: Atoms, dynamics: Any, temperature: float, history: deque[Atoms]
    ) -> None:
        """Take the steps to the next look, and stop if the run has broken down."""
        stop = Stopped(f"the model broke down at {temperature:.0f} K", [history[0]])
        try:
            dynamics.run(RUNS.look_interval)
        except GeometryError:  # atoms have collided, or the cell has collapsed
            raise stop from None
        # A cell that was far from its pressure is hot at first, whatever its thermostat is set to.
        thermal_energy = 1.5 * len(atoms) * units.kB * max(temperature, 1000)
        if has_broken_down(atoms.get_forces(), atoms.get_kinetic_energy(), thermal_energy):
            raise stop
        history.append(atoms.copy())
        if not self.volumes[0] < atoms.get_volume() / len(atoms) < self.volumes[1]:
            raise Stopped(f"the volume ran away at {temperature:.0f} K", [history[-1]])

    def _check_trusted(self, name: str, frames: Sequence[Atoms], doubts: np.ndarray) -> None:
        if is_too_doubtful(doubts):
            doubted = [frames[row] for row in np.flatnonzero(doubts).tolist()]
            spread = [doubted[row] for row in np.random.default_rng(0).permutation(len(doubted))]
            raise stopped_by_guard(self.model, spread, f"of the {name}")


def _frame(template: Atoms, positions: np.ndarray, cell: np.ndarray) -> Atoms:
    atoms = template.copy()
    atoms.arrays.pop("momenta", None)
    atoms.cell = cell
    atoms.positions = positions
    return atoms


def _squared_frequencies(atoms: Atoms) -> list[float]:
    """Return ω² = F² / (m kT) for each element in 1/fs². Its mean is that of the vibrations."""
    squares = (atoms.get_forces() ** 2).mean(axis=1) / atoms.get_masses()
    squares *= units.fs**2 / (units.kB * atoms.get_temperature())
    return [squares[atoms.numbers == number].mean() for number in np.unique(atoms.numbers)]
