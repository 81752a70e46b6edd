"""Holding back new labels that cannot be right, as after a jump to another electronic state."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ase_uq.calculator import UncertainCalculator
from ase_uq.data.discord import explained_by_slopes, mirrored
from ase_uq.data.example import Example, is_accepted, without_fixed_zeros
from ase_uq.data.labels import as_example
from ase_uq.data.suspects import LEAST_GAP, REVERSED, faults
from ase_uq.errors import AseUqError, AseUqWarning, InputError, RunFolderError
from ase_uq.learning.storage.folder import Job
from ase_uq.storage.files import replacing

BARS, BARS_WITHOUT_FORCES = 10.0, 30.0
"""A stray energy is off by this many bars. Without forces, nothing shows if the model is lost."""
WHOLE_BATCH = 4
"""If this many new labels are held back and none is left, the oracle itself is in doubt."""


@dataclass(frozen=True)
class Doubts:
    """The questioned labels of a run. They stay in its database, but no model sees them."""

    path: Path

    @property
    def held_back(self) -> dict[int, str]:
        """The cause, by job number, for each label that the user has not accepted."""
        return {number: cause for number, cause in self._causes().items() if cause}

    def examine(self, model: UncertainCalculator | None, jobs: Sequence[Job]) -> None:
        """Hold back what cannot be right, among labels that the model has not seen."""
        known = self._causes()
        new = {
            job.number: without_fixed_zeros(as_example(job.atoms))
            for job in jobs
            if job.number not in known and not is_accepted(job.atoms)
        }
        causes = {number: fault.cause for fault in faults(new) for number in fault.rows}
        if new and model and model.calibrated:
            causes |= _against_model(model, new)
        if not causes:
            return
        self._store(known | causes)
        numbers = sorted(causes)
        message = (
            f"in job {numbers[0]}, {causes[numbers[0]]}. The labels of jobs {numbers} are held "
            f"back. If they are right, use them with accept_labels({numbers}), or ase-uq learn "
            f"FOLDER --accept {' '.join(map(str, numbers))}"
        )
        if len(causes) == len(new) >= WHOLE_BATCH:
            raise AseUqError(f"{message}. Check the oracle before it labels more")
        warnings.warn(message, AseUqWarning, stacklevel=2)

    def accept(self, numbers: Collection[int]) -> None:
        """Release labels to the next retraining."""
        causes = self._causes()
        if unknown := set(numbers) - causes.keys():
            raise InputError(f"the label of job {min(unknown)} is not held back")
        self._store(causes | dict.fromkeys(numbers))

    def _causes(self) -> dict[int, str | None]:
        try:
            stored = json.loads(self.path.read_bytes()) if self.path.exists() else {}
            return {int(number): cause for number, cause in stored.items()}
        except (ValueError, AttributeError) as error:
            raise RunFolderError(f"{self.path} is damaged: {error}") from None

    def _store(self, causes: Mapping[int, str | None]) -> None:
        with replacing(self.path) as scratch:
            scratch.write_text(json.dumps(causes), encoding="utf-8")


def _against_model(model: UncertainCalculator, examples: Mapping[int, Example]) -> dict[int, str]:
    numbers, labels = list(examples), list(examples.values())
    predictions = model.predict([label.atoms for label in labels])
    causes, force_errors = {}, []
    for number, label, own in zip(numbers, labels, predictions, strict=True):
        forces, stress = np.full((len(label.atoms), 3), np.nan), np.full(6, np.nan)
        if label.forces is not None and own.forces is not None:
            forces = own.forces - label.forces
        if label.stress is not None and own.stress is not None:
            stress = own.stress - label.stress
        force_errors.append(forces)
        bars = BARS_WITHOUT_FORCES if label.forces is None else BARS
        room = max(bars * own.uncertainty, LEAST_GAP, explained_by_slopes(label, forces, stress))
        if abs(gap := label.energy - own.energy) > room:
            causes[number] = (
                f"the energy is {gap:+.3g} eV from the model's, "
                f"under a bar of {own.uncertainty:.2g} eV"
            )
    for place in mirrored(labels, force_errors):
        causes[numbers[place]] = f"{REVERSED}, since they are the opposite of the model's"
    return causes
