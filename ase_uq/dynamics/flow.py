"""Telling a solid from a fluid during MD, so that the barostat can hold a fluid's cell shape.

A solid keeps its pattern of density waves, whether it is a crystal, an alloy or a glass. It does so
too while its molecules turn, or while ions wander through its lattice. A liquid forgets its pattern
within picoseconds. The waves are taken in fractions of the cell, so no strain changes them.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from ase import Atoms
from ase.geometry import minkowski_reduce


@dataclass(frozen=True)
class FlowSettings:
    """The thresholds that tell a solid from a fluid.

    Wave numbers are in units of one over the mean distance between atoms. The overlap of the
    density waves with their earlier amplitudes is 1 if nothing has moved, and near 0 in a liquid.
    """

    least_wave_number: float = 3.0
    """Longer waves show drops and bubbles, and not how the atoms are packed."""
    most_wave_number: float = 9.5
    """This includes the first full Bragg peak of diamond, at 8.9."""
    wave_count: int = 16
    """The number of strongest waves in a pattern. They average out the noise of any one."""
    candidates_per_wave: int = 4
    """For each of those, this many peaks of the approximate transform are computed exactly."""
    grid_points_per_wave: int = 3
    """Points of the density grid along the shortest wavelength. Two would just resolve it."""
    bragg_structure_factor: float = 40.0
    """A higher peak shows a crystal. A liquid stays under 3 on average, and under 30 in a frame."""
    bragg_share: float = 0.5
    """In a small cell, a wave of this share of the greatest possible intensity is a Bragg peak."""
    freezing_overlap: float = 0.6
    """The overlap that matter must keep in order to be taken for a solid."""
    melting_overlap: float = 0.35
    """The overlap at which a solid has melted. A hot one's vibrations leave about twice that."""
    least_lifetime: float = 2000.0
    """fs that a solid's pattern must last. That of a simple liquid or water lasts half as long."""
    lifetime_factor: float = 3.0
    """It must also outlast the previous pattern by this factor, which exposes a viscous liquid."""
    most_counted_waits: int = 2
    """The previous pattern's lifetime counts as at most this many times its `Pattern.wait`."""


SETTINGS = FlowSettings()

# The values of `Pattern.doubts`. Each lost pattern raises it by one.
SOLID = 0
MAYBE_SOLID = 1
FLUID = 2


@dataclass(frozen=True)
class Pattern:
    """The W strongest density waves of a structure at one time, and how long they have lasted.

    The fields are stored with a run's state, so they are JSON types and their names are fixed.
    """

    indices: list[list[int]]
    """The Miller indices (W, 3) of the waves."""
    amplitudes: list[list[float]]
    """The real and imaginary parts (W, 2) of their amplitudes."""
    doubts: int
    """The evidence against a solid: `SOLID`, `MAYBE_SOLID`, or `FLUID` once it has flowed."""
    wait: float = SETTINGS.least_lifetime
    """The age in fs at which the pattern proves that the matter is solid."""
    age: float = 0.0
    """The time in fs for which the pattern has lasted."""

    @classmethod
    def at_the_start(cls, atoms: Atoms) -> Self:
        """Return the first pattern of a run. Only a crystal counts as a solid from the start."""
        indices, amplitudes = _strongest_waves(atoms)
        count = len(_fractions(atoms))
        # This is the highest structure factor. It is at most the number of atoms.
        strongest = np.square(amplitudes).sum(axis=1).max() / count
        is_crystal = strongest > min(SETTINGS.bragg_structure_factor, SETTINGS.bragg_share * count)
        return cls(indices, amplitudes, doubts=SOLID if is_crystal else MAYBE_SOLID)

    @property
    def is_solid(self) -> bool:
        """Whether the matter counts as a solid."""
        return self.doubts == SOLID

    @property
    def flows(self) -> bool:
        """Whether the matter has lost its pattern lately, and at least once before.

        One loss is not enough, since a crystal may only have changed its phase.
        """
        return self.doubts == FLUID and self.age < SETTINGS.least_lifetime

    def after(self, time: float, atoms: Atoms) -> Pattern:
        """Return the pattern ``time`` fs later, or a new one if the atoms have lost it."""
        age = self.age + time
        earlier = np.array(self.amplitudes)
        present = _amplitudes(atoms, np.array(self.indices))
        overlap = np.vdot(earlier, present) / np.vdot(earlier, earlier)
        least_overlap = SETTINGS.melting_overlap if self.is_solid else SETTINGS.freezing_overlap
        if overlap > least_overlap:
            return replace(self, age=age, doubts=SOLID if age >= self.wait else self.doubts)
        # A solid may have lasted for any time before it melted, which says nothing of its melt.
        lifetime = min(age, SETTINGS.most_counted_waits * self.wait)
        wait = max(SETTINGS.least_lifetime, SETTINGS.lifetime_factor * lifetime)
        return Pattern(*_strongest_waves(atoms), doubts=min(self.doubts + 1, FLUID), wait=wait)

    def as_fluid(self) -> Pattern:
        """Return the pattern of matter that has yielded like a fluid, whatever its waves say."""
        return replace(self, doubts=FLUID, age=0.0)


def _fractions(atoms: Atoms) -> np.ndarray:
    """Return the fractional positions (n, 3) about their mean, of all atoms but hydrogen."""
    fractions = atoms.get_scaled_positions(wrap=False)
    heavy = atoms.numbers > 1
    return (fractions[heavy] if heavy.any() else fractions) - fractions.mean(axis=0)


def _amplitudes(atoms: Atoms, indices: np.ndarray) -> np.ndarray:
    """Return the real and imaginary parts (W, 2) of the waves with these indices (W, 3)."""
    phases = 2 * np.pi * indices @ _fractions(atoms).T
    return np.c_[np.cos(phases).sum(axis=1), np.sin(phases).sum(axis=1)]


def _strongest_waves(atoms: Atoms) -> tuple[list[list[int]], list[list[float]]]:
    """Return the Miller indices (W, 3) and amplitudes (W, 2) of the strongest density waves."""
    candidates = _candidate_waves(atoms)
    amplitudes = _amplitudes(atoms, candidates)
    intensities = np.square(amplitudes).sum(axis=1)
    best = np.argsort(-intensities, kind="stable")[: SETTINGS.wave_count]
    return candidates[best].tolist(), amplitudes[best].tolist()


def _candidate_waves(atoms: Atoms) -> np.ndarray:
    """Return the Miller indices (C, 3) of the highest peaks of the density's FFT on a grid."""
    cell, to_reduced = minkowski_reduce(atoms.cell.array)
    from_reduced = np.rint(np.linalg.inv(to_reduced)).astype(int)
    fractions = _fractions(atoms) @ from_reduced % 1
    mean_distance = np.cbrt(atoms.cell.volume / len(fractions))
    cell = np.array(cell) / mean_distance
    highest_index = np.ceil(SETTINGS.most_wave_number * np.linalg.norm(cell, axis=1) / (2 * np.pi))
    grid = SETTINGS.grid_points_per_wave * highest_index.astype(int) + 1
    density = np.histogramdd(fractions, grid, [(0, 1)] * 3)[0]
    strengths = abs(np.fft.rfftn(density)).ravel()

    axes = [np.fft.fftfreq(grid[0]), np.fft.fftfreq(grid[1]), np.fft.rfftfreq(grid[2])]
    indices = np.rint(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3) * grid)
    wave_numbers = 2 * np.pi * np.linalg.norm(indices @ np.linalg.inv(cell).T, axis=1)
    too_long = wave_numbers < SETTINGS.least_wave_number
    too_short = wave_numbers > SETTINGS.most_wave_number
    strengths[too_long | too_short] = -1
    count = SETTINGS.candidates_per_wave * SETTINGS.wave_count
    order = np.argsort(-strengths, kind="stable")[:count]
    return indices[order[strengths[order] >= 0]].astype(int) @ from_reduced.T
