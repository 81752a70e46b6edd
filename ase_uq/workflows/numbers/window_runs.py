"""The umbrella runs of `free_energy_profile`: those that give the result, and those that explore.

In shapes, T counts the samples of a run, F its kept frames, K its windows and N the atoms.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
from ase import Atoms
from tqdm import tqdm

from ase_uq.calculator import UncertainCalculator
from ase_uq.dynamics.coordinates import Coordinate
from ase_uq.structures.perturb import shaken
from ase_uq.uncertainty.conformal.series import equilibration_length
from ase_uq.workflows.numbers.stages import (
    Stages,
    Stopped,
    check_is_known,
    is_too_doubtful,
    objection_to,
    stopped_by_guard,
)
from ase_uq.workflows.numbers.umbrella import UMBRELLA, Placer, Replicas, Window, with_positions


@dataclass(frozen=True)
class WindowRunSettings:
    """The lengths of the runs. The values were set by hand."""

    stage_steps: int = 500
    """The steps between two saves."""
    sample_interval: int = 2
    """The steps between two samples of the coordinate. It oscillates in its window, and samples
    that follow the oscillation have a far more precise mean than random ones."""
    frame_interval: int = 50
    """The steps between two frames that are kept and shown to the guard. Replicas then may swap."""
    pulling_steps: int = 100
    """The steps in which a structure is pulled from one window into the next."""
    first_rattle: float = 0.3
    """The start is rattled by this share of the usual amount, as it may be straight or flat."""
    training_heat: float = 1.6
    """Runs for training are this many times as hot, to meet the rare frames of a long run."""
    exploring_steps: int = 600
    """The length of such a run in each window."""
    guide_steps: int = 60
    """The user's model only places windows, with trials of this many steps."""
    rattles: tuple[float, ...] = (0.5, 1.0, 1.5, 2.0)
    """The factors on the rattling of the structures that need no model."""


RUNS = WindowRunSettings()
DIRECTIONS = ("up", "down")
"""The names of the two runs of each window, by the direction in which they were pulled there."""


@dataclass(frozen=True)
class WindowSamples:
    """What the windows have sampled after their equilibration, in the order of the coordinate."""

    start: Atoms
    centres: np.ndarray
    widths: np.ndarray
    values: np.ndarray
    """(T, K): the coordinate. The two halves are of runs that were begun from opposite ends."""
    positions: np.ndarray
    """(F, K, N, 3) in Å."""

    def frames(self, count: int, rng: np.random.Generator) -> list[Atoms]:
        """Return up to ``count`` different random frames, from all windows evenly."""
        times, windows = self.positions.shape[:2]
        orders = [list(rng.permutation(times)) for _ in range(windows)]
        columns = ((np.arange(count) + rng.random()) * windows / count).astype(int)
        return [
            with_positions(self.start, self.positions[orders[column].pop(), column])
            for column in columns
            if orders[column]
        ]


@dataclass(frozen=True)
class Windows:
    """Umbrella sampling of one structure, from the ``lowest`` to the ``highest`` value."""

    start: Atoms
    coordinate: Coordinate
    lowest: float
    highest: float
    temperature: float

    def sample(self, model: UncertainCalculator, stages: Stages, steps: int) -> WindowSamples:
        """Place the windows, and run each for this many steps under the guard.

        Half of the steps go to windows that were pulled up from the lowest, and half to those that
        were pulled down from the highest. A motion that is too slow to sample shows in their gap.
        """
        check_is_known(model, self.start)
        windows = stages.result("windows", partial(self._place, model))
        starts = stages.result("starts", partial(self._pull, model, windows))
        parts: dict[str, list[dict[str, np.ndarray]]] = {name: [] for name in DIRECTIONS}
        count = math.ceil(steps / len(DIRECTIONS) / RUNS.stage_steps)
        for index in tqdm(range(count), desc="sampling", unit="ps", disable=None, leave=False):
            for name, earlier in parts.items():
                positions = earlier[-1]["frames"][-1] if earlier else starts[name]
                run = partial(self._run, model, windows, positions)
                earlier.append(stages.result(f"{name}-{(index + 1) * RUNS.stage_steps}", run))
            self._check_trusted(model, windows, [*chain(*parts.values())])
        runs = [
            {key: np.concatenate([part[key] for part in run]) for key in run[0]}
            for run in parts.values()
        ]
        first = max(self._equilibration(run, windows) for run in runs)
        first_frame = first * RUNS.sample_interval // RUNS.frame_interval
        return WindowSamples(
            self.start,
            windows["centres"],
            windows["widths"],
            np.concatenate([run["values"][first:] for run in runs]),
            np.concatenate([run["frames"][first_frame:] for run in runs]),
        )

    def rattled(self, count: int, rng: np.random.Generator) -> list[Atoms]:
        """Return rattled copies of the start."""
        return [shaken(self.start, rng, heat) for heat in np.resize(RUNS.rattles, count)]

    def explore(
        self, model: UncertainCalculator, purpose: str, rng: np.random.Generator, known: list[Atoms]
    ) -> list[list[Atoms]]:
        """Return frames of each window that unguarded runs reach. See `States.explore`."""
        is_guide = purpose == "guide"
        steps = RUNS.guide_steps if is_guide else UMBRELLA.placing_steps
        placer = Placer(model, self.coordinate, self.temperature, rng, steps)
        windows: list[Window] = []
        with suppress(Stopped):
            for window in placer.windows(self._rattled_start(rng), self.lowest, self.highest):
                windows.append(window)
        windows.sort(key=lambda window: window.mean)
        if is_guide or not windows:
            return [window.frames for window in windows]
        heat = RUNS.training_heat if purpose == "training" else 1
        centres = np.array([window.centre for window in windows])
        widths = np.array([window.width for window in windows]) * math.sqrt(heat)
        starts = [window.frames[-1] for window in windows]
        replicas = Replicas(model, self.coordinate, starts, heat * self.temperature, rng)
        with suppress(Stopped):
            for step in range(1, RUNS.exploring_steps + 1):
                replicas.step(centres, widths, UMBRELLA.pulling_friction)
                if step % RUNS.frame_interval == 0:
                    for row, window in enumerate(windows):
                        window.frames.append(replicas.frame(row))
        count = RUNS.exploring_steps // RUNS.frame_interval
        return [window.frames[-count:] for window in windows]

    def _rattled_start(self, rng: np.random.Generator) -> Atoms:
        return shaken(self.start, rng, RUNS.first_rattle)

    def _place(self, model: UncertainCalculator, rng: np.random.Generator) -> dict[str, Any]:
        """Return the windows that cover the range, and a structure at each end."""
        placer = Placer(model, self.coordinate, self.temperature, rng)
        placed = placer.windows(self._rattled_start(rng), self.lowest, self.highest)
        windows = sorted(placed, key=lambda window: window.mean)
        # Those that only led from the start to the grid are left out.
        means = [window.mean for window in windows]
        first = max(int(np.searchsorted(means, self.lowest)) - 1, 0)
        windows = windows[first : np.searchsorted(means, self.highest) + 1]
        return {
            "centres": [window.centre for window in windows],
            "widths": [window.width for window in windows],
            "means": [window.mean for window in windows],
            "ends": [windows[end].frames[-1].positions for end in (0, -1)],
        }

    def _pull(
        self, model: UncertainCalculator, windows: dict[str, np.ndarray], rng: np.random.Generator
    ) -> dict[str, Any]:
        """Pull one structure from each end through all windows. Return its positions in each."""
        starts = [with_positions(self.start, positions) for positions in windows["ends"]]
        replicas = Replicas(model, self.coordinate, starts, self.temperature, rng)
        settings = np.array([windows["centres"], windows["widths"]]).T
        both_ways = np.stack([settings, settings[::-1]], axis=2)  # (K, centre or width, direction)
        positions = [replicas.positions]
        for before, after in pairwise(both_ways):
            for centres, widths in np.linspace(before, after, RUNS.pulling_steps):
                replicas.step(centres, widths, UMBRELLA.pulling_friction)
            positions.append(replicas.positions)
        up, down = np.swapaxes(positions, 0, 1)
        return {"up": up, "down": down[::-1]}

    def _equilibration(self, run: dict[str, np.ndarray], windows: dict[str, np.ndarray]) -> int:
        """Return how many first samples of a run to leave out: one stage, or up to half of it."""
        pulls = self.coordinate.gap(run["values"], windows["centres"]) / windows["widths"]
        first = equilibration_length(np.c_[run["energies"], pulls.sum(axis=1)])
        return max(first or len(pulls) // 2, RUNS.stage_steps // RUNS.sample_interval)

    def _run(
        self,
        model: UncertainCalculator,
        windows: dict[str, np.ndarray],
        positions: np.ndarray,
        rng: np.random.Generator,
    ) -> dict[str, Any]:
        """Run one stage from these positions (K, N, 3)."""
        starts = [with_positions(self.start, one) for one in positions]
        replicas = Replicas(model, self.coordinate, starts, self.temperature, rng)
        centres = windows["centres"]
        widths = windows["widths"]
        found: dict[str, list[Any]] = {
            name: [] for name in ("values", "energies", "frames", "doubts")
        }
        for step in range(1, RUNS.stage_steps + 1):
            replicas.step(centres, widths, UMBRELLA.friction)
            if step % RUNS.sample_interval == 0:
                found["values"].append(replicas.values)
                found["energies"].append(replicas.energies.sum())
            if step % RUNS.frame_interval == 0:
                replicas.exchange(centres, widths, step // RUNS.frame_interval % 2)
                frames = map(replicas.frame, range(len(centres)))
                found["frames"].append(replicas.positions)
                found["doubts"].append([bool(objection_to(model, atoms)) for atoms in frames])
        return found

    def _check_trusted(
        self,
        model: UncertainCalculator,
        windows: dict[str, np.ndarray],
        parts: Sequence[dict[str, np.ndarray]],
    ) -> None:
        """Stop the run if the guard has objected too often in any window."""
        doubts = np.concatenate([part["doubts"] for part in parts])
        doubtful = np.flatnonzero(is_too_doubtful(doubts))
        if not len(doubtful):
            return
        positions = np.concatenate([part["frames"] for part in parts])
        places = np.random.default_rng(0).permutation(np.argwhere(doubts[:, doubtful]))
        frames = [with_positions(self.start, positions[row, doubtful[one]]) for row, one in places]
        first, last = map(self.coordinate.text, windows["means"][doubtful[[0, -1]]])
        where = f"near {first}" if first == last else f"between {first} and {last}"
        raise stopped_by_guard(model, frames, where)
