"""A crystal and its melt in a cell that is small enough to label.

Heating that cell until it melts gives a first guess of the melting point. Its runs also give the
frames that a model is trained on, and those that correct its melting point.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count, cycle, islice
from typing import NamedTuple

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics.thermostat import usual_timestep
from ase_uq.structures.perturb import shaken, strain
from ase_uq.workflows.numbers.melting_cells import CELLS, DensityWaves, mean_distance
from ase_uq.workflows.numbers.melting_runs import Course, Runner
from ase_uq.workflows.numbers.stages import Stages, Stopped


@dataclass(frozen=True)
class SmallPhaseSettings:
    """How the small cell is heated and sampled. The values were set by hand."""

    first_temperature: float = 30.0
    """K. Heating begins here."""
    last_temperature: float = 20_000.0
    """K. A crystal that has not melted by then is given up."""
    heating_factors: tuple[float, float] = (1.08, 2.0)
    """The least and the most by which each rung is hotter. It is less as the order falls."""
    rung_steps: int = 300
    """The steps at each temperature."""
    guide_steps: int = 50
    """The same for the user's model, which may be slow."""
    least_order: float = 0.15
    """A crystal has lost its structure when its order is under this share of that at rest."""
    superheating: float = 1.4
    """A crystal that is heated this quickly melts at about this factor on its melting point."""
    liquid_heats: tuple[float, ...] = (1.35, 1.15, 1.0, 0.85, 0.7)
    """A liquid is explored at these factors on the temperature at which the crystal melted."""
    held_out_heat: float = 1.0
    """Frames that calibrate the guard are from no more than this factor on it."""
    hot_rungs: int = 3
    """So many of the last rungs stand for the crystal. The colder ones count as one more."""
    volume_reach: float = 1.15
    """An exploring run ends at a volume this many times beyond those that the model knows."""
    rattles: tuple[tuple[float, float], ...] = ((3, 0.02), (1, -0.02), (4, 0.05), (2, 0), (4, 0))
    """The factors on the rattling of structures that need no model, each with its stretch."""
    shear: float = 0.01
    """The standard deviation of the strain of a frame for training."""
    stretch: float = 0.008
    """That of its isotropic part."""
    sample_steps: int = 1000
    """The length of one run for the correction. A liquid that freezes in it is melted again."""
    sample_cut: float = 0.3
    """The share of that run in which it equilibrates."""
    frame_stride: int = 2
    """Every so many of its kept frames are taken, which makes them nearly independent."""
    most_lost_runs: int = 12
    """A small cell that has left its phase this often cannot stand for it."""


SMALL = SmallPhaseSettings()


class Rung(NamedTuple):
    """The run at one temperature, in K."""

    temperature: float
    course: Course
    has_melted: bool


@dataclass(frozen=True)
class SmallPhases:
    """The small cell of a crystal, with its density waves, at a pressure in GPa."""

    crystal: Atoms
    waves: DensityWaves
    pressure: float

    def runner(self, model: UncertainCalculator, stages: Stages) -> Runner:
        """Return what makes the runs of a model. Heating will set its time step."""
        return Runner(model, stages, self.pressure, usual_timestep(self.crystal))

    def has_order(self, course: Course) -> bool:
        """Tell whether a run, of this or of a larger cell, ends with the crystal's structure."""
        order = course.after(0.7).orders.mean()
        return bool(order > SMALL.least_order * self.waves.order(self.crystal))

    def heated(self, runner: Runner, steps: int = SMALL.rung_steps) -> Iterator[Rung]:
        """Yield ever hotter runs, up to the first one that has melted."""
        atoms = self.crystal
        temperature = SMALL.first_temperature
        while temperature < SMALL.last_temperature:
            name = f"heating to {temperature:.0f} K"
            course = runner.run(name, atoms, temperature, steps, self.waves)
            has_order = self.has_order(course)
            has_melted = not has_order and (course.flows or steps < SMALL.rung_steps)
            yield Rung(temperature, course, has_melted)
            if has_melted:
                return
            if has_order:
                runner.timestep = course.timestep
            atoms = course.end
            temperature *= self._heating_factor(course)
        raise Stopped(f"the crystal did not melt up to {SMALL.last_temperature:.0f} K")

    def rattled(self, count: int, rng: np.random.Generator) -> list[Atoms]:
        """Return rattled and stretched copies of the crystal."""
        settings = islice(cycle(SMALL.rattles), count)
        return [_strained(shaken(self.crystal, rng, *one), rng) for one in settings]

    def explore(
        self, model: UncertainCalculator, purpose: str, rng: np.random.Generator, known: list[Atoms]
    ) -> list[list[Atoms]]:
        """Return frames of the hot crystal and of its melt. See `States.explore`."""
        runner = self.runner(model, Stages(None, int(rng.integers(2**31))))
        volumes = [atoms.get_volume() / len(atoms) for atoms in known or [self.crystal]]
        reach = SMALL.volume_reach ** (1 if known else 2)
        runner.volumes = min(volumes) / reach, max(volumes) * reach
        steps = SMALL.guide_steps if purpose == "guide" else SMALL.rung_steps
        rungs: list[Rung] = []
        others = []
        try:
            rungs.extend(self.heated(runner, steps))
            melt = rungs[-1].course.end
            for heat in SMALL.liquid_heats:
                temperature = heat * rungs[-1].temperature
                course = runner.run(f"liquid {heat}", melt, temperature, steps, self.waves)
                melt = course.end
                if purpose != "held out" or heat <= SMALL.held_out_heat:
                    others.append(course.after(0.3).frames)
        except Stopped as stop:
            others.append(stop.frames if purpose != "held out" else [])
        groups = [rung.course.frames for rung in rungs[-1 - SMALL.hot_rungs :]]
        if purpose != "held out":
            groups.append([rung.course.frames[-1] for rung in rungs[: -1 - SMALL.hot_rungs]])
        groups = [group for group in groups + others if group]
        if purpose == "held out":
            return groups
        return [[_strained(atoms, rng) for atoms in group] for group in groups]

    def frames(
        self, runner: Runner, start: Atoms, temperature: float, least_enthalpy: float | None
    ) -> Iterator[Atoms]:
        """Yield nearly independent frames of one phase, without end.

        A liquid has a ``least_enthalpy`` in eV for each atom, under which it is partly frozen.
        """
        is_liquid = least_enthalpy is not None
        phase = "liquid" if is_liquid else "crystal"
        atoms = start
        lost_runs = 0
        for index in count():
            name = f"small {phase} {index} at {temperature:.0f} K"
            course = runner.run(name, atoms, temperature, SMALL.sample_steps, self.waves)
            course = course.after(SMALL.sample_cut)
            if least_enthalpy is None:
                is_kept = self.has_order(course)
            else:
                is_kept = course.is_liquid and bool(course.enthalpies.mean() > least_enthalpy)
            atoms = course.end if is_kept else start
            if is_kept:
                yield from course.frames[:: -SMALL.frame_stride]
            lost_runs += not is_kept
            if lost_runs > SMALL.most_lost_runs:
                raise Stopped(
                    f"a cell of {len(start)} atoms does not stay a {phase} at {temperature:.0f} K, "
                    "so it cannot be labelled. Allow more atoms (--max-atoms)"
                )

    def _heating_factor(self, course: Course) -> float:
        """Return the factor that would bring the atoms' displacements near to those at melting."""
        order = course.after(0.5).orders.mean() / self.waves.order(self.crystal)
        wave_numbers = np.linalg.norm(self.waves.vectors(self.crystal), axis=1)
        displacement = CELLS.thermal_share * mean_distance(self.crystal)
        at_melting = np.mean(wave_numbers**2) * displacement**2 / 3
        # The Debye-Waller exponent grows in proportion to the temperature, and then faster.
        exponent = max(-math.log(max(order, 1e-9)), 1e-9)
        return float(np.clip(math.sqrt(at_melting / exponent), *SMALL.heating_factors))


def _strained(atoms: Atoms, rng: np.random.Generator) -> Atoms:
    copy = atoms.copy()
    strain(copy, rng, shear=SMALL.shear, stretch=SMALL.stretch)
    return copy
