"""The end of learning during MD: running the final model afresh, to test it and to calibrate it.

The frames of a learning run come from many models, and from wherever those stopped. Only runs of
the final model are like the runs that the user will make.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.labels import as_example
from ase_uq.errors import GeometryError
from ase_uq.guard.guard import Guard
from ase_uq.guard.limits import measured, objection
from ase_uq.guard.observer import GROSS, CellLimits
from ase_uq.guard.tolerance import force_errors
from ase_uq.learning.sampling.integrators import has_blown_up

RUNS, EVERY = 3, 5
"""The fewest runs, and the steps between two looks at the bars."""
APART = 20
"""Trusted looks that end one excursion beyond the guard."""


@dataclass
class FreshRuns:
    """Runs go on where the guard objects, and end only where the model fails grossly."""

    guard: Guard
    size: int
    """How many frames to draw."""
    most_offenders: int
    """The runs end once they have found this many."""
    rng: np.random.Generator
    offenders: list[Atoms] = field(default_factory=list)
    """The worst frame of each excursion beyond the guard."""
    sample: list[Atoms] = field(default_factory=list)
    """Each frame of the runs is as likely to be in it as any other."""
    broke_off: bool = False
    """Whether any run ended early."""
    _seen: int = 0

    def run(self, make: Callable[[Atoms], Any], starts: Sequence[Atoms], steps: int) -> None:
        """``make`` attaches the model to a copy of a start, and returns its dynamics."""
        for index in range(max(RUNS, len(starts))):
            if len(self.offenders) < self.most_offenders:
                dynamics = make(atoms := starts[index % len(starts)].copy())
                with suppress(GeometryError):
                    self._follow(atoms, dynamics, steps)
                self.broke_off |= dynamics.nsteps < steps

    def _follow(self, atoms: Atoms, dynamics: Any, steps: int) -> None:
        usual, cell = self.guard.limits(atoms.calc), CellLimits(self.guard, dynamics, atoms)
        gross, calm, peak = {k: GROSS * v for k, v in usual.items()}, APART, 0.0
        every = int(np.clip(steps // self.size, 1, EVERY))
        for _ in dynamics.irun(steps=steps):
            if not dynamics.nsteps or dynamics.nsteps % every:
                continue
            if has_blown_up(atoms, dynamics):
                return
            calm += 1
            if objection(atoms, limits := {**usual, **cell.now()}):
                bars = atoms.calc.results_of(atoms).bars
                excess = max(measured(bars, k).max() / (v + 1e-12) for k, v in limits.items())
                if calm > APART:
                    if len(self.offenders) == self.most_offenders:
                        return
                    self.offenders.append(atoms.copy())
                    peak = excess
                elif excess > peak:
                    self.offenders[-1], peak = atoms.copy(), excess
                calm = 0
                if objection(atoms, gross):
                    return
            self._seen += 1
            if len(self.sample) < self.size:
                self.sample.append(atoms.copy())
            elif (slot := self.rng.integers(self._seen)) < self.size:
                self.sample[slot] = atoms.copy()


def true_errors(calculator: UncertainCalculator, frames: Sequence[Atoms]) -> dict[str, Any]:
    """Return a calibrated model's errors on labelled frames, and the shares that its bars cover.

    ``largest`` holds each frame's largest force error.
    """
    energies, forces, largest = [], [], []
    for own in calculator.predict(frames):
        truth = as_example(own.atoms)
        energies.append((abs(own.energy - truth.energy), own.uncertainty))
        largest.append(0.0)
        if truth.forces is not None and own.force_uncertainty is not None:
            judged, errors = calculator.potential.judged_atoms(own.atoms), own.forces - truth.forces
            lengths = np.linalg.norm(errors, axis=1)
            forces.append(np.c_[abs(errors).mean(axis=1), lengths <= own.force_uncertainty][judged])
            largest[-1] = float(lengths[judged].max())
    errors, bars = np.transpose(energies)
    found = {"energy_mae": errors.mean(), "energy_coverage": np.mean(errors <= bars)}
    if forces:
        mae, coverage = np.concatenate(forces).mean(axis=0)
        found |= {"force_mae": mae, "force_coverage": coverage, "force_error": max(largest)}
    return {name: float(value) for name, value in found.items()} | {"largest": largest}


def true_shares(calculator: UncertainCalculator, frames: Sequence[Atoms]) -> list[float]:
    """Return each labelled frame's largest true force error, over what a guard expected of it."""
    if not frames or not calculator.calibrated or not calculator.quantiles.has_forces:
        return []
    guarded = [force_errors(calculator.results_of(atoms).bars).max() for atoms in frames]
    expected = np.array(guarded) / calculator.calibration.guard_factor
    return (true_errors(calculator, frames)["largest"] / expected).tolist()
