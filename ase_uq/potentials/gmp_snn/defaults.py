"""The default batch sizes, budgets and learning rates of the built-in potential."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.potentials.gmp_snn.learned_inputs import InputShape


@dataclass(frozen=True)
class FitDefaults:
    """The batch size and budget where the user gives none. The values were set by hand."""

    atoms_per_batch: int = 128
    """About this many atoms make a batch, if the labels have forces."""
    min_batch_size: int = 2
    """The fewest structures in such a batch."""
    energy_only_batch_size: int = 32
    """Structures in a batch, if the labels have no forces."""
    energy_only_cost: float = 0.5
    """The cost of an atom in a step without forces, relative to one with forces."""
    min_steps: int = 1500
    """The shortest default fit."""
    fixed_feature_epochs: int = 200
    """Passes over the data with fixed features. `InputShape` has those for learned features."""
    fixed_feature_max_steps: int = 15_000
    """The longest default fit with fixed features."""
    solid_epoch_share: float = 0.15
    """Solids get this share of the passes that molecules get. With more passes, a fit learns what
    k-points and distant atoms add to the labels. That raised the validation error of each solid
    tried by a sixth."""
    molecule_step_factor: float = 1.25
    """Molecules may take this many times the steps of solids, since they have fewer pairs."""
    seconds_after_interrupt: float = 1.0
    """The time that a subclass gets to fit its other parts after Ctrl-C."""


@dataclass(frozen=True)
class RetrainingDefaults:
    """The budget and learning rate of `GMPPotential.retrain`. The values were set by hand."""

    steps_per_frame: int = 5
    """Steps for each labelled frame, within the next two limits."""
    min_steps: int = 150
    """The shortest default retraining."""
    max_steps: int = 2500
    """The longest default retraining."""
    restart_factor: int = 2
    """A restart from new weights gets this many times the steps."""
    few_frames: int = 4
    """With no more frames than this, a restart gets no extra steps."""
    learning_rate: float = 0.003
    """The learning rate when going on from the present weights."""
    large_set_learning_rate: float = 0.0015
    """The rate for a large set. A short run sees each frame too seldom to undo what it disturbs."""
    large_set_frames: int = 2000
    """A set with more frames than this is large."""


FIT_DEFAULTS = FitDefaults()
RETRAINING = RetrainingDefaults()


def default_batch_size(frames: Sequence[Atoms], with_forces: bool) -> int:
    """Return the number of structures in one step."""
    if not with_forces:
        return FIT_DEFAULTS.energy_only_batch_size
    mean_atoms = np.mean([len(atoms) for atoms in frames])
    return max(FIT_DEFAULTS.min_batch_size, round(FIT_DEFAULTS.atoms_per_batch / mean_atoms))


def default_steps(
    shape: InputShape | None,
    frames: Sequence[Atoms],
    training_count: int,
    batch_size: int,
    with_forces: bool,
) -> int:
    """Return the default length of a fit. ``shape`` is None for fixed features."""
    steps_per_epoch = training_count / batch_size
    min_steps = FIT_DEFAULTS.min_steps
    if shape is None:
        steps = FIT_DEFAULTS.fixed_feature_epochs * steps_per_epoch
        return int(np.clip(steps, min_steps, FIT_DEFAULTS.fixed_feature_max_steps))
    atoms_per_step = float(np.mean([len(atoms) for atoms in frames])) * batch_size
    if not with_forces:
        atoms_per_step *= FIT_DEFAULTS.energy_only_cost
    # ``atom_steps`` limits the atoms in a batch times the number of steps.
    max_steps = shape.atom_steps / max(atoms_per_step, FIT_DEFAULTS.atoms_per_batch)
    epochs: float = shape.epochs
    if any(atoms.pbc.any() for atoms in frames):
        epochs *= FIT_DEFAULTS.solid_epoch_share
    else:
        max_steps *= FIT_DEFAULTS.molecule_step_factor
    return int(np.clip(epochs * steps_per_epoch, min_steps, max(max_steps, min_steps)))
