"""Setting up one fit of the built-in potential: its split, its first model and its batches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ase_uq.gmp.descriptor import GMPDescriptor
from ase_uq.potentials.coulomb import WIDTHS_PER_CUTOFF
from ase_uq.potentials.gmp_snn.charges import FixedCharges, LearnedCharges
from ase_uq.potentials.gmp_snn.defaults import default_steps
from ase_uq.potentials.gmp_snn.fitting import GMPFit
from ase_uq.potentials.gmp_snn.gradients import with_features
from ase_uq.potentials.gmp_snn.inputs import InputMap
from ase_uq.potentials.gmp_snn.learned_inputs import InputShape
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.potentials.gmp_snn.parting import further_parted
from ase_uq.potentials.gmp_snn.states import StateInputs
from ase_uq.potentials.training.batches import TrainingBatch, endless_draws, hold_out

Charges = FixedCharges | LearnedCharges | None
"""The charges of a model's long-range term, or None if it has no such term."""


@dataclass(frozen=True)
class FitSetup:
    """The data and the choices of one call of `GMPPotential.fit`, which explains most of them."""

    descriptor: GMPDescriptor
    shape: InputShape | None
    hidden: Sequence[int]
    given_energies: Mapping[int, float]
    """The user's reference energies, in eV by atomic number."""
    structures: Sequence[TrainingBatch]
    emphasised: Sequence[int]
    validation_fraction: float
    batch_size: int
    max_steps: int | None
    has_time_limit: bool
    with_forces: bool
    with_stress: bool
    several_states: bool
    earlier: GMPModel | None
    """The model that a warm start goes on from."""
    dropout: float
    device: str
    seed: int

    def fit_with(self, charges: Charges) -> GMPFit:
        """Return a fit that is ready to run. Any charges get the same split, start and batches."""
        structures = self.structures
        if isinstance(charges, FixedCharges):
            width = self.descriptor.cutoff / WIDTHS_PER_CUTOFF
            structures = [
                replace(structure, coulomb=charges.coulomb(structure.frames, width))
                for structure in structures
            ]
        rng = np.random.default_rng(self.seed)
        training, validation = hold_out(structures, self.emphasised, self.validation_fraction, rng)
        size = min(self.batch_size, len(training))
        drawn = list(training)
        if isinstance(charges, LearnedCharges):
            drawn += further_parted(training, self.descriptor.cutoff)
        steps = self.max_steps
        if steps is None and not self.has_time_limit:
            frames = [structure.frames[0] for structure in structures]
            steps = default_steps(self.shape, frames, len(drawn), size, self.with_forces)

        start = self._starting_model(training, charges, rng)
        sources: list[Sequence[TrainingBatch]] = [
            drawn,
            [structures[i] for i in self.emphasised],
        ]
        # Computing every feature first pays only if the budget passes the data more than once.
        several_passes = (steps or np.inf) * size > len(training)
        energies_only = not (self.with_forces or self.with_stress)
        if several_passes and energies_only and isinstance(start.inputs, InputMap):
            sources = [with_features(source, start.inputs) for source in sources]
        batches = map(TrainingBatch.join, endless_draws(sources[0], sources[1], size, rng))
        sets = structures, training, validation
        return GMPFit(start, batches, *sets, steps, self.dropout, self.device, self.seed)

    def _starting_model(
        self, training: Sequence[TrainingBatch], charges: Charges, rng: np.random.Generator
    ) -> GMPModel:
        """Return the earlier model, made fit for these data, or else one with random weights."""
        if isinstance(charges, FixedCharges):
            training = [charges.taken_from(structure) for structure in training]
        if self.earlier is None:
            model = GMPModel.untrained(
                self.descriptor,
                self.shape,
                self.hidden,
                training,
                self.given_energies,
                self.with_forces,
                self.several_states,
                rng,
            )
            return replace(model, charges=charges)
        states = self.earlier.states
        if self.several_states and not states:
            states = StateInputs.without_effect(training, self.hidden[0])
        model = replace(self.earlier, states=states, charges=charges)
        return model.extended(training, self.given_energies)
