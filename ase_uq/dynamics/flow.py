"""Telling a solid from matter that flows, as a run goes on.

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
    """The numbers by which flow is told. Wave numbers are per mean distance between atoms."""

    longest_wave: float = 3.0
    """Longer waves show drops and bubbles, and not how the atoms are packed."""
    shortest_wave: float = 9.5
    """It includes the first full Bragg peak of diamond, at 8.9."""
    waves: int = 16
    """So many of the strongest make the pattern. They average out the noise of any one."""
    bragg_peak: float = 40.0
    """A liquid's structure factor stays under 3, and that of one frame under ten times as much."""
    bragg_share: float = 0.5
    """In a small cell, a wave of this share of the greatest possible intensity is a Bragg peak."""
    kept_by_a_solid: float = 0.6
    """The overlap with its pattern that matter must keep to become a solid."""
    lost_by_a_solid: float = 0.35
    """The overlap at which a solid has melted. A hot one's vibrations leave about twice that."""
    least_wait: float = 2000.0
    """fs for which a pattern must last. That of a simple liquid or of water lasts half as long."""
    lifetimes: float = 3.0
    """It must also last so many times as long as the one before, which tells a viscous liquid."""


SETTINGS = FlowSettings()


@dataclass(frozen=True)
class Pattern:
    """The W strongest density waves of a structure at one time, and what has become of them."""

    indices: list[list[int]]
    """(W, 3): Miller indices."""
    amplitudes: list[list[float]]
    """(W, 2): their real and imaginary parts."""
    doubts: int
    """0 for a solid, 1 for matter that may be one, and 2 once it has been seen to flow."""
    wait: float = SETTINGS.least_wait
    """The age at which it proves a solid."""
    age: float = 0.0
    """fs."""

    @classmethod
    def at_the_start(cls, atoms: Atoms) -> Self:
        """Take a crystal for a solid at once. All else has to prove it."""
        indices, amplitudes = _strongest_waves(atoms)
        count = len(_fractions(atoms))
        strongest = np.square(amplitudes).sum(axis=1).max() / count
        is_crystal = strongest > min(SETTINGS.bragg_peak, SETTINGS.bragg_share * count)
        return cls(indices, amplitudes, doubts=0 if is_crystal else 1)

    @property
    def is_solid(self) -> bool:
        return self.doubts == 0

    @property
    def flows(self) -> bool:
        """Whether it has lost its pattern lately, and before. A crystal may change phase once."""
        return self.doubts == 2 and self.age < SETTINGS.least_wait

    def after(self, time: float, atoms: Atoms) -> Pattern:
        """Return the pattern ``time`` fs later, or a new one if the atoms have lost it."""
        age = self.age + time
        then = np.array(self.amplitudes)
        overlap = np.vdot(then, _amplitudes(atoms, np.array(self.indices))) / np.vdot(then, then)
        if overlap > (SETTINGS.lost_by_a_solid if self.is_solid else SETTINGS.kept_by_a_solid):
            return replace(self, age=age, doubts=0 if age >= self.wait else self.doubts)
        # A solid may have lasted for any time before it melted, which says nothing of its melt.
        lifetime = min(age, 2 * self.wait)
        wait = max(SETTINGS.least_wait, SETTINGS.lifetimes * lifetime)
        return Pattern(*_strongest_waves(atoms), doubts=min(self.doubts + 1, 2), wait=wait)

    def given_way(self) -> Pattern:
        """Return it for matter that has yielded like a fluid, whatever its waves say."""
        return replace(self, doubts=2, age=0.0)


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
    """Return their indices and amplitudes. A Fourier transform on a grid finds the candidates."""
    cell, to_compact = minkowski_reduce(atoms.cell.array)
    from_compact = np.rint(np.linalg.inv(to_compact)).astype(int)
    fractions = _fractions(atoms) @ from_compact % 1
    cell = np.array(cell) / np.cbrt(atoms.cell.volume / len(fractions))
    highest = np.ceil(SETTINGS.shortest_wave * np.linalg.norm(cell, axis=1) / (2 * np.pi))
    grid = 3 * highest.astype(int) + 1
    density = np.histogramdd(fractions, grid, [(0, 1)] * 3)[0]
    strengths = abs(np.fft.rfftn(density)).ravel()

    axes = [np.fft.fftfreq(grid[0]), np.fft.fftfreq(grid[1]), np.fft.rfftfreq(grid[2])]
    indices = np.rint(np.stack(np.meshgrid(*axes, indexing="ij"), axis=-1).reshape(-1, 3) * grid)
    numbers = 2 * np.pi * np.linalg.norm(indices @ np.linalg.inv(cell).T, axis=1)
    strengths[(numbers < SETTINGS.longest_wave) | (numbers > SETTINGS.shortest_wave)] = -1
    order = np.argsort(-strengths, kind="stable")[: 4 * SETTINGS.waves]
    candidates = indices[order[strengths[order] >= 0]].astype(int) @ from_compact.T

    amplitudes = _amplitudes(atoms, candidates)
    best = np.argsort(-np.square(amplitudes).sum(axis=1), kind="stable")[: SETTINGS.waves]
    return candidates[best].tolist(), amplitudes[best].tolist()
