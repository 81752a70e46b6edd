"""One fit of a GMP model, with a check that the stress labels do not work against the rest."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from ase import units
from scipy.special import stdtrit

from ase_uq.errors import AseUqWarning
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.pulay_tracker import PulayTracker, residuals
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.potentials.training.budget import Budget
from ase_uq.potentials.training.trainer import Schedule, Trainer

TRIAL_SHARE, TRIAL_STEPS = 0.08, 150
"""The trial without stress takes this share of the budget, and no fewer steps."""
FEWEST_STEPS = 300
"""After a shorter fit, errors fall with more steps whatever the labels are, so no trial is run."""
ENERGY_GAIN, FORCE_GAIN, LEAST_CONFLICT = 1.6, 1.3, 0.4
"""A conflict: the trial divides an error by one of the first two, and is this many GPa off."""
CONFLICT_SHARE, CHANCE = 0.3, 1e-3
"""Its stress errors are also this share of the labels, with at most these odds of chance."""
SAMPLE = 150


class _Errors(NamedTuple):
    """Mean absolute errors on training structures."""

    energy: float
    """eV for each atom."""
    force: float
    """eV/Å."""
    stress: float
    """GPa in the worst component, if the errors are those of a wrong sign or unit."""

    def is_far_under(self, other: _Errors) -> bool:
        by_energy = other.energy > ENERGY_GAIN * self.energy + 1e-4
        return by_energy or other.force > FORCE_GAIN * self.force + 1e-3


@dataclass
class Fitting:
    """``model`` and ``history`` always show the best weights so far, also after an interrupt."""

    start: GMPModel
    batches: Iterator[TrainingBatch]
    validation: Sequence[TrainingBatch]
    dropout: float
    device: str
    seed: int
    dropped_stress: bool = False
    _kept: Trainer | None = field(default=None, init=False)

    @property
    def model(self) -> GMPModel:
        model = self._kept.best if self._kept else self.start
        return replace(model, pulay=PulayStress()) if self.dropped_stress else model

    @property
    def history(self) -> list[dict[str, float]]:
        return self._kept.history if self._kept else []

    def run(self, schedule: Schedule, tracker: PulayTracker | None, trained: bool) -> None:
        """Train from the start, which may be ``trained`` already."""
        network = ModelInTraining(self.start, self.dropout, self.device, self.seed)
        self._kept = Trainer(
            network, schedule, partial(tracker.after_checkpoint, network) if tracker else None
        )
        if tracker and trained:
            tracker.revise(network)
        self._kept.run(self.batches, self.validation)

    def try_without_stress(
        self, schedule: Schedule, structures: Sequence[TrainingBatch], seconds: float | None
    ) -> None:
        """Train on briefly without the stress, and keep to that if the other labels gain much.

        Stress labels may contradict the slope of the energies, through a unit or a sign. There are
        more of them, so a fit follows them, and spoils the energies.
        """
        steps = int(self.history[-1]["step"])
        if steps < FEWEST_STEPS:
            return

        def further(share: float, rate: float, limit: float | None) -> Schedule:
            budget = Budget(max(int(share * steps), TRIAL_STEPS), limit, schedule.budget.progress)
            rate *= schedule.learning_rate
            return replace(schedule, budget=budget, learning_rate=rate, stress_weight=0.0)

        trial = self._trainer(without := further(TRIAL_SHARE, 0.2, seconds))
        trial.run(self.batches, [])
        sample = structures[:: 1 + len(structures) // SAMPLE]
        before = _errors(self.model, sample)
        after = _errors(trial.best, sample)
        if not after.is_far_under(before) or after.stress < LEAST_CONFLICT:
            return
        # The errors of a few structures fall with any further steps, so the stress gets as many.
        budget = Budget(int(trial.history[-1]["step"]), None, schedule.budget.progress)
        control = self._trainer(
            replace(without, budget=budget, stress_weight=schedule.stress_weight)
        )
        control.run(self.batches, [])
        if not after.is_far_under(_errors(control.best, sample)):
            return
        self._kept = trial
        self.dropped_stress = True
        conflict = after.stress
        if seconds is None:  # weights that followed wrong labels are a poor start
            anew = self._trainer(further(np.clip(2000 / steps, 0.5, 1), 1.0, None), self.start)
            anew.run(self.batches, self.validation)
            if (own := _errors(anew.best, sample)).energy < after.energy:
                self._kept = anew
                after = own
        warnings.warn(
            f"the stress labels disagree with the slope of the energies by about "
            f"{conflict:.2g} GPa, so they were left out of training. That took the energy "
            f"error from {1e3 * before.energy:.2g} to {1e3 * after.energy:.2g} meV/atom. Check "
            "their unit and sign",
            AseUqWarning,
            stacklevel=3,
        )

    def _trainer(self, schedule: Schedule, start: GMPModel | None = None) -> Trainer:
        network = ModelInTraining(start or self.model, self.dropout, self.device, self.seed)
        return Trainer(network, schedule)


def _errors(model: GMPModel, structures: Sequence[TrainingBatch]) -> _Errors:
    energies, forces, stresses = residuals(ModelInTraining(model, 0.0, "cpu", 0), structures)
    energies /= [len(structure.numbers) for structure in structures]
    labels = np.concatenate([structure.virials / structure.volumes for structure in structures])
    known = np.isfinite(labels[:, 0, 0])
    return _Errors(
        float(abs(energies - np.median(energies)).mean()),
        float(abs(np.nan_to_num(forces)).mean()),
        _conflict(stresses[known].reshape(-1, 9), labels[known].reshape(-1, 9)),
    )


def _conflict(errors: np.ndarray, labels: np.ndarray) -> float:
    """Return the GPa of the stress errors (S, 9) if they go with the labels (S, 9), or else zero.

    A wrong sign or unit gives errors in proportion to the labels. A Pulay stress gives a constant,
    and a network that has followed the noise of a few energies gives errors at random.
    """
    if len(labels) < 3:
        return 0.0
    errors = errors - errors.mean(axis=0)
    labels = labels - labels.mean(axis=0)
    size = float(abs(errors).max(axis=1).mean() / units.GPa)
    if not labels.any():  # zeros that stand for no stress
        return size
    squares = (labels**2).sum(axis=1)
    products = (errors * labels).sum(axis=1)
    share = products.sum() / squares.sum()
    spare = len(labels) - 2
    deviation = np.std(products - share * squares) / squares.mean() / np.sqrt(spare)
    doubt = stdtrit(spare, 1 - CHANCE / 2) * deviation
    return size if abs(share) > max(CONFLICT_SHARE, doubt) else 0.0
