"""Holding a potential against labels: its errors, and the error scale beside each."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ase_uq.data.labels import Example
from ase_uq.potentials.base import Potential, Prediction
from ase_uq.potentials.chunks import finite, in_chunks, naming_frames, shown
from ase_uq.storage.arrays import NamedArrays
from ase_uq.uncertainty.conformal.scores import CalibrationErrors
from ase_uq.uncertainty.rule import best_formula
from ase_uq.uncertainty.scales import Scale
from ase_uq.uncertainty.signals import Signals
from ase_uq.uncertainty.signals.fragments import Gaps
from ase_uq.uncertainty.training_set import TrainingLatents


class Residuals(NamedTuple):
    """Prediction minus label, for S structures with A atoms in all."""

    energies: np.ndarray
    """(S,) in eV."""
    forces: np.ndarray
    """(A, 3) in eV/Å; NaN where there is no label, or the atom is not judged."""
    stresses: np.ndarray
    """(S, 6) in eV/Å³; NaN where there is no label or no prediction."""

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the absolute energy errors (S,) and the lengths of the force errors (A,)."""
        return abs(self.energies), np.linalg.norm(self.forces, axis=1)


class Scored(NamedTuple):
    """What is kept of S labelled structures once their signals are gone."""

    errors: CalibrationErrors
    residuals: Residuals
    means: np.ndarray
    """(S, D): each structure's mean latent."""
    measured: np.ndarray
    """`Formula.measured`."""
    gaps: Gaps

    @classmethod
    def of(cls, scale: Scale, signals: Signals, residuals: Residuals) -> Scored:
        measured = best_formula(signals.training.references).measured(signals)
        errors = scored(scale, signals, residuals)
        return cls(errors, residuals, signals.means, measured, Gaps.of(signals))


@dataclass(frozen=True)
class Scorer:
    """Predicts labelled structures. In an error, ``role`` and ``indices`` name the frame."""

    potential: Potential
    training: TrainingLatents
    neighbors: int
    role: str

    def observe(
        self, examples: Sequence[Example], indices: Sequence[int] | np.ndarray
    ) -> tuple[Signals, Residuals]:
        """Predict the structures all at once."""
        return naming_frames(self._observe, examples, self.role, indices)

    def in_chunks(
        self, examples: Sequence[Example], indices: Sequence[int] | np.ndarray
    ) -> Iterator[tuple[Signals, Residuals]]:
        """Predict the structures a few thousand atoms at a time."""
        for start, chunk in in_chunks(example.atoms for example in shown(examples, self.role)):
            rows = slice(start, start + len(chunk))
            yield self.observe(examples[rows], indices[rows])

    def _predict(self, examples: Sequence[Example]) -> list[Prediction]:
        frames = [example.atoms for example in examples]
        if any(example.stress is not None for example in examples):
            # Some calculators list a stress that they cannot give in their present mode.
            with suppress(RuntimeError, AttributeError):
                return self.potential.complete_all(frames)
        return self.potential.predict_all(frames)

    def _observe(self, examples: Sequence[Example]) -> tuple[Signals, Residuals]:
        frames = [example.atoms for example in examples]
        predictions = self._predict(examples)
        energies = []
        forces = []
        for example, prediction in zip(examples, predictions, strict=True):
            offset = self.training.offsets[example.atoms.numbers].sum()
            energies.append(prediction.energy + offset - example.energy)
            if example.forces is None or prediction.forces is None:
                forces.append(np.full((len(example.atoms), 3), np.nan))
            else:
                forces.append(finite(prediction.forces, "forces") - example.forces)
        stresses = np.full((len(examples), 6), np.nan)
        for row, example, prediction in zip(stresses, examples, predictions, strict=True):
            if example.stress is not None and prediction.stress is not None:
                row[:] = prediction.stress - example.stress
        residuals = Residuals(
            finite(np.array(energies), "energy"), np.concatenate(forces), stresses
        )
        signals = Signals(self.potential, self.training, self.neighbors, frames, predictions)
        finite(signals.latents, "latents")
        residuals.forces[~signals.judged] = np.nan
        return signals, residuals


def scored(scale: Scale, signals: Signals, residuals: Residuals) -> CalibrationErrors:
    """Return the errors with the scale of each."""
    energy_errors, force_errors = residuals.sizes()
    return CalibrationErrors(
        signals.sizes,
        energy_errors,
        scale.energy(signals),
        signals.nearest,
        signals.numbers,
        force_errors,
        force_scales := scale.forces(signals),
        np.where(signals.judged, signals.atom_nearest, np.nan),
        abs(residuals.stresses).max(axis=1),
        scale.stress(signals, force_scales),
        np.full(len(signals.sizes), -1),
    )


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate arrays, or join records of arrays field by field."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    rows = [part.arrays().values() if isinstance(part, NamedArrays) else part for part in parts]
    return type(parts[0])(*map(joined, zip(*rows, strict=True)))
