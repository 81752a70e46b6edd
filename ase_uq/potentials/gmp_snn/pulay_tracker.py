"""Measuring the Pulay stress of the labels while the built-in potential trains on them.

The Pulay stress is a constant gap between the stress labels and the strain derivative of the energy
labels. At a few checkpoints, `PulayFit` estimates it from the network's errors, and the network
goes on training with the new value.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ase_uq.data.example import Example
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.pulay import PulayStress
from ase_uq.potentials.training.batches import TrainingBatch, joined_batches
from ase_uq.potentials.training.budget import BUDGET
from ase_uq.potentials.training.pulay_fit import PulayFit


@dataclass(frozen=True)
class PulayTiming:
    """When a fit measures the Pulay stress."""

    checkpoints: tuple[int, ...] = (3, 6, 9, 12)
    """The checkpoints that measure it, of the 20 evenly spaced ones of a fit. A network that has
    compromised between energies and stresses hides a part of it, so the measurement is repeated as
    the network relaxes."""
    min_steps_before: int = 40
    """Before this many steps, the errors of a new network say nothing."""
    min_steps_after: int = 60
    """The network needs this many more steps to adapt to a new value."""


TIMING = PulayTiming()


class PulayTracker:
    """Keeps a network's Pulay stress at that of its labels. ``earlier`` is its value before."""

    def __init__(
        self, examples: Sequence[Example], structures: Sequence[TrainingBatch], earlier: PulayStress
    ) -> None:
        self._fit = PulayFit(dict(enumerate(examples)))
        self._structures = [structures[row] for row in self._fit.rows]
        self._earlier = earlier

    def after_checkpoint(self, network: ModelInTraining, number: int, step: int) -> None:
        """Revise the Pulay stress if `TIMING` asks for that at checkpoint ``number``."""
        steps_left = step * (BUDGET.checkpoints / number - 1)
        in_time = step >= TIMING.min_steps_before and steps_left >= TIMING.min_steps_after
        if number in TIMING.checkpoints and in_time:
            self.revise(network)

    def revise(self, network: ModelInTraining) -> None:
        """Give the network the Pulay stress that its present errors show."""
        if self._structures:
            energies, _, stresses = residuals(network, self._structures)
            mean_stresses = np.trace(stresses, axis1=1, axis2=2) / 3
            network.pulay = self._fit.revised(network.pulay, energies, mean_stresses, self._earlier)


def residuals(
    network: ModelInTraining, structures: Sequence[TrainingBatch]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return prediction minus label, with NaN where there is no label.

    They are the energies (S,) in eV, the forces (A, 3) in eV/Å and the stresses (S, 3, 3) in eV/Å³.
    """
    energies = []
    forces = []
    stresses = []
    for batch in joined_batches(structures):
        outputs = network.outputs(batch, derivatives=True, training=False)
        # The outputs are multiples of ``unit`` eV, and leave out the reference energies
        # ``baseline``.
        by_atom, on_atoms, virials = (network.unit * np.asarray(part, float) for part in outputs)
        energies.append(batch.totals(by_atom + network.baseline[batch.numbers]) - batch.energies)
        forces.append(on_atoms - batch.forces)
        stresses.append((virials - batch.virials) / batch.volumes[:, None, None])
    return np.concatenate(energies), np.concatenate(forces), np.concatenate(stresses)
