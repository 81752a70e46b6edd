"""The MD runs from which a build takes the structures that it labels.

Before there is a model, SevenNet makes them, or else they are rattled. After that, the latest model
does. It has no error bars yet, so a run is watched for signs that it has broken down instead.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from itertools import cycle, islice
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.keys import without_labels
from ase_uq.dynamics import langevin
from ase_uq.errors import InputError
from ase_uq.learning.md.integrators import has_blown_up
from ase_uq.learning.places import atom_distances, is_too_large, random_cell
from ase_uq.reference.jobs import Job
from ase_uq.structures.cutting.cutter import Cutter
from ase_uq.structures.electronic_state import charge_and_multiplicity, is_molecule
from ase_uq.structures.perturb import shaken, strain
from ase_uq.structures.vacuum import filled_axes
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.workflows.building.choices import BuildChoices, Conditions


@dataclass
class Explorer:
    """Makes the jobs of one round. A structure over ``max_atoms`` gives cells cut from it."""

    cells: Sequence[Atoms]
    """The structures that the runs start from."""
    conditions: Conditions
    max_atoms: int
    choices: BuildChoices
    rng: np.random.Generator
    trained_volumes: Sequence[float] = ()
    """Å³ for each atom, in each training structure that has a cell."""

    def is_within_reach(self, atoms: Atoms) -> bool:
        """Tell whether a cell that moves has a volume near those that the model was trained on."""
        if self.conditions.pressure is None or not self.trained_volumes:
            return True
        reach = self.choices.volume_reach
        volume = atoms.get_volume() / len(atoms)
        return min(self.trained_volumes) / reach < volume < max(self.trained_volumes) * reach

    def first_jobs(self, count: int, guide: UncertainCalculator | None) -> list[Job]:
        """Return the first jobs: from MD of the ``guide`` or else of SevenNet, and by rattling."""
        rattled = math.ceil(self.choices.least_rattled_share * count)
        frames = self._guided_frames(guide or self._sevennet(), count - rattled)
        warmth = np.sqrt(self.conditions.temperature / self.choices.rattle_temperature)
        warmth = min(warmth, self.choices.largest_rattle)
        starts = zip(cycle(self.cells), cycle(self.choices.rattles), strict=False)
        for start, factor in islice(starts, count - len(frames)):
            cell = random_cell(start, self.max_atoms, self.rng).atoms
            frames.append(shaken(cell, self.rng, factor * warmth))
        return [Job(self._strained(atoms)) for atoms in frames]

    def training_jobs(
        self, model: UncertainCalculator, space: LatentSpace, count: int
    ) -> list[Job]:
        """Return the most unusual frame of each of ``count`` strained runs, most of them hot.

        A frame is as unusual as its atom that is farthest from the training data in ``space``.
        """
        jobs = []
        chains = self._chains(model, self.choices.steps_between_branches)
        for origin, heat in islice(zip(chains, cycle(self.choices.heats), strict=False), count):
            start = self._strained(origin)
            temperature = heat * self.conditions.temperature
            frames = self._run(model, start, temperature, None, self.choices.branch_steps)
            frames = frames or [shaken(start, self.rng)]
            if heat < 1:
                frames = frames[-1:]  # the others are still cooling
            distances = [atom_distances(model, space, atoms) for atoms in frames]
            worst = int(np.argmax([values.max() for values in distances]))
            if is_too_large(start, self.max_atoms):
                cutter = Cutter(frames[worst], self.max_atoms)
                jobs.append(Job(*cutter.around(int(distances[worst].argmax()))))
            else:
                jobs.append(Job(frames[worst]))
        return jobs

    def held_out_jobs(self, model: UncertainCalculator, count: int) -> list[Job]:
        """Return frames of runs at the user's conditions, and a few that have been cooled."""
        choices = self.choices
        jobs = []
        chains = self._chains(model, choices.held_out_steps)
        for atoms, heat in islice(zip(chains, cycle(choices.held_out_heats), strict=False), count):
            frames = [atoms]
            if heat < 1:
                temperature = heat * self.conditions.temperature
                pressure = self.conditions.pressure
                frames += self._run(model, atoms, temperature, pressure, choices.held_out_steps)
            jobs.append(random_cell(frames[-1], self.max_atoms, self.rng))
        return jobs

    def _chains(self, model: UncertainCalculator, steps: int) -> Iterator[Atoms]:
        """Run each cell in turn for this many more steps, and yield the frame that it reaches."""
        latest = list(self.cells)
        for index in cycle(self.rng.permutation(len(latest))):
            conditions = self.conditions
            start = latest[index]
            frames = self._run(model, start, conditions.temperature, conditions.pressure, steps)
            yield frames[-1] if frames else shaken(start, self.rng)
            has_finished = len(frames) == steps // self.choices.look_interval
            latest[index] = frames[-1] if has_finished else self.cells[index]

    def _run(
        self,
        model: UncertainCalculator,
        start: Atoms,
        temperature: float,
        pressure: float | None,
        steps: int,
    ) -> list[Atoms]:
        """Return the frames of a Langevin run, up to a breakdown or an unknown volume."""
        atoms = start.copy()
        atoms.calc = model
        dynamics = langevin(atoms, temperature, rng=self.rng, pressure=pressure)
        frames: list[Atoms] = []
        for _ in range(steps // self.choices.look_interval):
            if not self._advance(atoms, dynamics, temperature):
                return frames[: -self.choices.discarded_looks]
            if pressure is not None and not self.is_within_reach(atoms):
                return frames
            frames.append(without_labels(atoms))
        return frames

    def _advance(self, atoms: Atoms, dynamics: Any, temperature: float) -> bool:
        """Take the steps to the next look, and tell whether the run is still sound."""
        choices = self.choices
        try:
            dynamics.run(choices.look_interval)
        except InputError:  # atoms have collided, or the cell has collapsed
            return False
        # A run that is being cooled begins at the user's temperature.
        thermal_energy = 1.5 * len(atoms) * units.kB * max(temperature, self.conditions.temperature)
        too_hot = choices.runaway_heat * thermal_energy + choices.runaway_energy
        return bool(
            atoms.get_kinetic_energy() < too_hot
            and abs(atoms.get_forces()).max() < choices.largest_force
            and not has_blown_up(atoms, dynamics)
        )

    def _sevennet(self) -> UncertainCalculator | None:
        """Return SevenNet, if it is installed and wanted, and the structure has no charge."""
        is_charged = bool(charge_and_multiplicity(self.cells[0]).get("charge"))
        if not self.conditions.use_sevennet or is_charged or find_spec("sevenn") is None:
            return None
        return UncertainCalculator.pretrained("sevennet")

    def _guided_frames(self, guide: UncertainCalculator | None, count: int) -> list[Atoms]:
        """Return up to ``count`` frames of the guide's MD, or none if it lacks an element."""
        start = random_cell(self.cells[0], self.max_atoms, self.rng).atoms
        if guide is None or not guide.potential.trained:
            return []
        known = guide.potential.elements
        if known is not None and not known.issuperset(start.numbers.tolist()):
            return []
        choices = self.choices
        looks = max(choices.sevennet_steps // choices.look_interval, 1)
        steps = (count + 2) * looks * choices.look_interval
        temperature = choices.heats[0] * self.conditions.temperature
        frames = self._run(UncertainCalculator.of(guide.model), start, temperature, None, steps)
        return frames[3 * looks - 1 :: looks]

    def _strained(self, atoms: Atoms) -> Atoms:
        """Return a copy with a small random strain, unless its cell holds vacuum."""
        copy = atoms.copy()
        if filled_axes(atoms).all() and not is_molecule(atoms):
            strain(copy, self.rng, shear=self.choices.shear, stretch=self.choices.stretch)
        return copy
