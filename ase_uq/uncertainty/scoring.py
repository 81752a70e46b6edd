"""Scoring a potential on labelled structures: its errors, and the error scale beside each.

The error scale guesses an error's size from signals, which are quantities that need no label, such
as the distance from the training data. Calibration and evaluation both use this module. In shapes,
S counts the structures, A all their atoms, and D the latents of an atom.
"""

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
    """The energy residuals (S,) in eV."""
    forces: np.ndarray
    """The force residuals (A, 3) in eV/Å; NaN without a label, or for an ignored fixed atom."""
    stresses: np.ndarray
    """The stress residuals (S, 6) in eV/Å³; NaN without a label or a prediction."""

    def sizes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the absolute energy errors (S,) and the lengths of the force errors (A,)."""
        return abs(self.energies), np.linalg.norm(self.forces, axis=1)


class Scored(NamedTuple):
    """What calibration keeps of S labelled structures, so that their signals can be freed."""

    errors: CalibrationErrors
    residuals: Residuals
    means: np.ndarray
    """(S, D): each structure's mean latent."""
    measured: np.ndarray
    """The signals that the extrapolation rule reads, from `Formula.measured`."""
    gaps: Gaps
    """The distances between the fragments of each structure."""

    @classmethod
    def of(cls, scale: Scale, signals: Signals, residuals: Residuals) -> Scored:
        """Score structures with these signals and residuals under an error scale."""
        measured = best_formula(signals.training.references).measured(signals)
        errors = scored(scale, signals, residuals)
        return cls(errors, residuals, signals.means, measured, Gaps.of(signals))


@dataclass(frozen=True)
class Scorer:
    """Predicts labelled structures, and returns their signals and residuals."""

    potential: Potential
    training: TrainingLatents
    neighbors: int
    """The number of nearest training latents that a distance is averaged over."""
    role: str
    """What messages call the structures, such as "calibration"."""

    def observe(
        self, examples: Sequence[Example], indices: Sequence[int] | np.ndarray
    ) -> tuple[Signals, Residuals]:
        """Predict the structures all at once. An error message names a frame by ``indices``."""
        return naming_frames(self._observe, examples, self.role, indices)

    def in_chunks(
        self, examples: Sequence[Example], indices: Sequence[int] | np.ndarray
    ) -> Iterator[tuple[Signals, Residuals]]:
        """Predict the structures a few thousand atoms at a time."""
        for start, chunk in in_chunks(example.atoms for example in shown(examples, self.role)):
            rows = slice(start, start + len(chunk))
            yield self.observe(examples[rows], indices[rows])

    def _predict(self, examples: Sequence[Example]) -> list[Prediction]:
        """Predict the structures, with their stress if any of them has a stress label."""
        frames = [example.atoms for example in examples]
        if any(example.stress is not None for example in examples):
            # Some calculators list a stress that they cannot give in their present mode.
            with suppress(RuntimeError, AttributeError):
                return self.potential.complete_all(frames)
        return self.potential.predict_all(frames)

    def _residuals(
        self, examples: Sequence[Example], predictions: Sequence[Prediction]
    ) -> Residuals:
        """Return prediction minus label, with the energy offsets added to the prediction."""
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
        return Residuals(finite(np.array(energies), "energy"), np.concatenate(forces), stresses)

    def _observe(self, examples: Sequence[Example]) -> tuple[Signals, Residuals]:
        frames = [example.atoms for example in examples]
        predictions = self._predict(examples)
        residuals = self._residuals(examples, predictions)
        signals = Signals(self.potential, self.training, self.neighbors, frames, predictions)
        finite(signals.latents, "latents")
        # Fixed atoms do not count if the potential was not trained on their forces.
        residuals.forces[~signals.judged] = np.nan
        return signals, residuals


def scored(scale: Scale, signals: Signals, residuals: Residuals) -> CalibrationErrors:
    """Return the absolute errors with the scale of each. All structures count as independent."""
    energy_errors, force_errors = residuals.sizes()
    energy_scales = scale.energy(signals)
    force_scales = scale.forces(signals)
    return CalibrationErrors(
        sizes=signals.sizes,
        energy_errors=energy_errors,
        energy_scales=energy_scales,
        distances=signals.nearest,
        numbers=signals.numbers,
        force_errors=force_errors,
        force_scales=force_scales,
        atom_distances=np.where(signals.judged, signals.atom_nearest, np.nan),
        stress_errors=abs(residuals.stresses).max(axis=1),
        stress_scales=scale.stress(signals, force_scales),
        units=np.full(len(signals.sizes), -1),
    )


def joined(parts: Sequence[Any]) -> Any:
    """Concatenate arrays, or join records of arrays field by field."""
    if isinstance(parts[0], np.ndarray):
        return np.concatenate(parts)
    rows = [part.arrays().values() if isinstance(part, NamedArrays) else part for part in parts]
    return type(parts[0])(*map(joined, zip(*rows, strict=True)))
