"""Langevin dynamics of many umbrella windows side by side, and the placing of those windows.

A window holds the coordinate s near a centre c by the energy kT (s − c)² / 2w², where w is its
width. In shapes, K counts the windows and N the atoms.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import numpy as np
from ase import Atoms, units
from tqdm import tqdm

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics.coordinates import Coordinate
from ase_uq.errors import GeometryError, InputError
from ase_uq.structures.geometry import fixed_atoms
from ase_uq.workflows.numbers.stages import Stopped, has_broken_down


@dataclass(frozen=True)
class UmbrellaSettings:
    """How windows are run and placed. The values were set by hand."""

    mass: float = 12.0
    """u, for every atom but hydrogen. No free energy depends on the masses, and with equal ones
    the slow motions are sampled sooner."""
    hydrogen_mass: float = 5.0
    """u. Its bonds then vibrate no faster than those of the other atoms."""
    timestep: float = 2.0
    """fs. The stiffest bond, that of N₂, takes seven steps for one vibration."""
    friction: float = 0.005
    """1/fs, while sampling. A stronger one adds noise to the mean force."""
    pulling_friction: float = 0.02
    """1/fs, while a window is moved, which heats it."""
    frequency: float = 0.11
    """1/fs. The angular frequency of the coordinate in a window, which sets the window's width."""
    most_stiffening: float = 3.3
    """In a sharp profile, a window may be this many times as narrow. The time step limits that."""
    spacing: float = 1.5
    """The distance between two windows, in standard deviations of the coordinate."""
    widest_spacing: float = 2.2
    """A window that lands further than this from the last one is placed again."""
    response_factor: float = 1.5
    """A window is made narrower if its mean moves this many times more, or less, than its centre.
    It could slide off a barrier then, and its mean force is noisy."""
    calm_factor: float = 1.15
    """Within this factor, the next window may be wider again."""
    least_response: float = 0.1
    """On a steep wall the mean hardly follows. The centre then moves on as for this response."""
    placing_steps: int = 180
    """The steps of one trial of a window. It is moved in the first third, and measured after."""
    most_trials: int = 250
    """The most trials of windows, which bounds the cost."""
    look_interval: int = 10
    """The steps between two looks at a run."""
    unsound_looks: int = 4
    """A run that breaks down has been wrong for a while, so this many looks are gone back."""
    largest_jump: float = 20.0
    """A coordinate that changes by this many widths in one step is not continuous."""


UMBRELLA = UmbrellaSettings()


class Window(NamedTuple):
    """One placed window."""

    centre: float
    width: float
    mean: float
    """The coordinate's mean. For a dihedral it goes on from that of the last window, past 360°."""
    frames: list[Atoms]
    """Some frames of its trial."""


class Replicas:
    """Copies of one structure, of which the one in row k is held in window k.

    The integrator is BAOAB (Leimkuhler and Matthews, cited from memory), whose positions have the
    exact distribution in a harmonic well, whatever the time step.
    """

    def __init__(
        self,
        model: UncertainCalculator,
        coordinate: Coordinate,
        frames: Sequence[Atoms],
        temperature: float,
        rng: np.random.Generator,
    ) -> None:
        self._model = model.model
        self._coordinate = coordinate
        self._frames = [atoms.copy() for atoms in frames]
        self._thermal_energy = units.kB * temperature
        self._rng = rng
        start = frames[0]
        masses = np.where(start.numbers == 1, UMBRELLA.hydrogen_mass, UMBRELLA.mass)
        self._masses = masses[:, None]
        self._inverse_masses = ~fixed_atoms(start)[:, None] / self._masses
        self.positions = np.array([atoms.positions for atoms in frames])
        """(K, N, 3) in Å."""
        self.velocities = self._thermal_velocities()
        """(K, N, 3) in ASE's units."""
        self._history: deque[np.ndarray] = deque([self.positions], UMBRELLA.unsound_looks)
        self._steps = 0
        self.energies = np.zeros(len(frames))
        """(K,): the model's energies in eV."""
        self.values, self._gradients = coordinate.measure(self._frames)
        self._evaluate()

    @property
    def speeds(self) -> np.ndarray:
        """(K,): the thermal speed of the coordinate, in its unit per fs."""
        squares = (self._gradients**2 * self._inverse_masses).sum(axis=(1, 2))
        return np.sqrt(self._thermal_energy * squares) * units.fs

    def frame(self, row: int) -> Atoms:
        """Return a copy of the structure in one window."""
        return with_positions(self._frames[0], self.positions[row])

    def step(self, centres: np.ndarray, widths: np.ndarray, friction: float) -> None:
        """Take one step in these windows (K,), with a ``friction`` in 1/fs."""
        half_step = UMBRELLA.timestep * units.fs / 2
        decay = math.exp(-friction * UMBRELLA.timestep)
        values_before = self.values
        self.velocities += half_step * self._accelerations(centres, widths)
        self.positions = self.positions + half_step * self.velocities
        kicks = math.sqrt(1 - decay**2) * self._thermal_velocities()
        self.velocities = decay * self.velocities + kicks
        self.positions += half_step * self.velocities
        self._evaluate()
        self._check_continuous(values_before, widths)
        self.velocities += half_step * self._accelerations(centres, widths)
        self._steps += 1
        self._check_sound()

    def exchange(self, centres: np.ndarray, widths: np.ndarray, first: int) -> None:
        """Offer every second pair of neighbours, from ``first`` on, to swap their windows."""

        def bias(windows: np.ndarray, rows: np.ndarray) -> np.ndarray:
            gaps = self._coordinate.gap(self.values[rows], centres[windows])
            return (gaps / widths[windows]) ** 2 / 2

        lower = np.arange(first, len(centres) - 1, 2)
        upper = lower + 1
        cost = bias(lower, upper) + bias(upper, lower) - bias(lower, lower) - bias(upper, upper)
        swapped = lower[cost < self._rng.exponential(size=len(lower))]
        order = np.arange(len(centres))
        order[swapped] += 1
        order[swapped + 1] -= 1
        for name in ("positions", "velocities", "values", "energies", "_gradients", "_forces"):
            setattr(self, name, getattr(self, name)[order])
        self._history = deque((old[order] for old in self._history), UMBRELLA.unsound_looks)

    def _thermal_velocities(self) -> np.ndarray:
        noise = self._rng.normal(size=self.positions.shape)
        return np.sqrt(self._thermal_energy * self._inverse_masses) * noise

    def _accelerations(self, centres: np.ndarray, widths: np.ndarray) -> np.ndarray:
        pulls = self._thermal_energy * self._coordinate.gap(self.values, centres) / widths**2
        return (self._forces - pulls[:, None, None] * self._gradients) * self._inverse_masses

    def _evaluate(self) -> None:
        """Compute the model's forces and the coordinate at the present positions."""
        frames = self._frames
        for atoms, positions in zip(frames, self.positions, strict=True):
            atoms.positions = positions
        try:
            predictions = self._model.potential.predict_all(frames)
        except GeometryError:  # atoms have collided
            raise self._breakdown(int(abs(self.velocities).max(axis=(1, 2)).argmax())) from None
        self.energies = np.array([prediction.energy for prediction in predictions])
        self._forces = np.array([prediction.forces for prediction in predictions])
        for constraint in frames[0].constraints:
            for atoms, forces in zip(frames, self._forces, strict=True):
                constraint.adjust_forces(atoms, forces)
        self.values, self._gradients = self._coordinate.measure(frames)

    def _check_continuous(self, before: np.ndarray, widths: np.ndarray) -> None:
        jumps = abs(self._coordinate.gap(self.values, before)) / widths
        if not jumps.max() < UMBRELLA.largest_jump:
            row = np.argmax(jumps)
            raise InputError(
                f"the coordinate jumps from {before[row]:.4g} to {self.values[row]:.4g} in one "
                "step. It must be continuous; give a dihedral as four atom indices"
            )

    def _check_sound(self) -> None:
        kinetic_energies = (self._masses * self.velocities**2).sum(axis=(1, 2)) / 2
        thermal_energy = 1.5 * len(self._masses) * self._thermal_energy
        if has_broken_down(self._forces, kinetic_energies.max(), thermal_energy):
            raise self._breakdown(int(kinetic_energies.argmax()))
        if self._steps % UMBRELLA.look_interval == 0:
            self._history.append(self.positions)

    def _breakdown(self, row: int) -> Stopped:
        frames = [with_positions(self._frames[0], old[row]) for old in self._history]
        where = self._coordinate.text(self._coordinate.values(frames[:1])[0])
        return Stopped(f"the model broke down near {where}", frames[:2])


@dataclass
class Placer:
    """Places windows one after another, so that each overlaps the last."""

    model: UncertainCalculator
    coordinate: Coordinate
    temperature: float
    rng: np.random.Generator
    steps: int = UMBRELLA.placing_steps
    _trials: int = 0

    def windows(self, start: Atoms, lowest: float, highest: float) -> Iterator[Window]:
        """Yield a window at the start, and then those that lead from it to both ends."""
        replica = Replicas(self.model, self.coordinate, [start], self.temperature, self.rng)
        if not replica.speeds[0] > 0:
            raise InputError("the coordinate does not change with the atoms that can move")
        middle = (lowest + highest) / 2
        value = middle + self.coordinate.gap(replica.values[0], middle)
        width = replica.speeds[0] / UMBRELLA.frequency
        first, speed = self._trial(Window(value, width, value, [start]), value, width)
        yield first
        others = chain(
            self._towards(lowest, -1, first, speed), self._towards(highest, 1, first, speed)
        )
        yield from tqdm(others, desc="placing", unit=" windows", disable=None, leave=False)

    def _towards(self, end: float, sign: int, last: Window, speed: float) -> Iterator[Window]:
        """Yield windows in one direction, until the mean of one has all but reached the end."""
        stiffening = 1.0
        response = 1.0  # how far the mean moves, for each unit that the centre does
        while sign * (end - last.mean) > last.width * math.sqrt(response) / 4:
            self._count_trial(last, end)
            width = speed / UMBRELLA.frequency / stiffening
            advance = UMBRELLA.spacing * width / math.sqrt(response)
            # With this offset of its centre, a window pulls as hard as the last one did.
            offset = (last.centre - last.mean) * (width / last.width) ** 2
            window, new_speed = self._trial(last, last.mean + offset + sign * advance, width)
            found = sign * (window.mean - last.mean) / advance
            can_shorten = response < 1
            response = float(np.clip(found, UMBRELLA.least_response, 1))
            misfit = max(found, 1 / response)
            if misfit > UMBRELLA.response_factor and stiffening < UMBRELLA.most_stiffening:
                stiffening = min(UMBRELLA.response_factor * stiffening, UMBRELLA.most_stiffening)
                response = 1.0
            elif found * (advance / width) ** 2 < UMBRELLA.widest_spacing**2 or not can_shorten:
                yield window
                last = window
                speed = new_speed
                stiffening = max(stiffening * min(misfit / UMBRELLA.calm_factor, 1), 1)

    def _count_trial(self, last: Window, end: float) -> None:
        self._trials += 1
        if self._trials > UMBRELLA.most_trials:
            text = self.coordinate.text
            raise Stopped(
                f"{UMBRELLA.most_trials} trials of windows got no further than {text(last.mean)}, "
                f"on the way to {text(end)}. Choose a shorter grid"
            )

    def _trial(self, last: Window, centre: float, width: float) -> tuple[Window, float]:
        """Move from the last window into a new one. Return it, and the coordinate's speed there."""
        replica = Replicas(
            self.model, self.coordinate, last.frames[-1:], self.temperature, self.rng
        )
        moving_steps = self.steps // 3
        first_centre = last.mean + (last.centre - last.mean) * (width / last.width) ** 2
        widths = np.array([width])
        for moving in np.linspace([first_centre], [centre], moving_steps):
            replica.step(moving, widths, UMBRELLA.pulling_friction)
        gaps = []
        speeds = []
        frames = []
        for step in range(self.steps - moving_steps, 0, -1):
            replica.step(np.array([centre]), widths, UMBRELLA.pulling_friction)
            gaps.append(self.coordinate.gap(replica.values[0], centre))
            speeds.append(replica.speeds[0])
            if step % UMBRELLA.look_interval == 1:
                frames.append(replica.frame(0))
        return Window(centre, width, centre + float(np.mean(gaps)), frames), float(np.mean(speeds))


def with_positions(atoms: Atoms, positions: np.ndarray) -> Atoms:
    """Return a copy of a structure with other positions."""
    copy = atoms.copy()
    copy.positions = positions
    return copy
