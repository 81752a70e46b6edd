"""Deciding whether the training data call for long-range electrostatics, and of which kind.

Molecular data call for learned charges if they hold ions that no longer touch, and still pull on
each other. Other data may call for formal charges. That shows only after a fit without them,
when its force errors follow the field of the distant ions.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ase_uq.potentials.coulomb import has_sum
from ase_uq.potentials.gmp_snn.charges import FixedCharges
from ase_uq.potentials.gmp_snn.fitting import GMPFit
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.gmp_snn.parting import fragments_of
from ase_uq.potentials.gmp_snn.pulay_tracker import residuals
from ase_uq.potentials.training.batches import TrainingBatch, joined_batches
from ase_uq.structures.ions import formal_charges, may_be_ions


@dataclass(frozen=True)
class LongRangeRules:
    """When the data call for a long range. The values were set by hand."""

    fewest_parted: int = 3
    """So many training structures must hold ions that have parted, for learned charges."""
    least_pull: float = 0.01
    """eV/Å. A smaller net force on a fragment is taken for noise."""
    min_fit_steps: int = 300
    """The errors of a shorter fit say nothing of the long range."""
    sample_structures: int = 60
    """Errors are measured on at most this many training structures."""
    far_width: float = 0.4
    """The field of the distant ions is that of clouds whose width is this share of the cutoff."""
    least_correlation: float = 0.1
    """Formal charges are tried if the force errors correlate this much with that field."""
    kept_error_ratio: float = 0.95
    """They are kept if a second fit, with them, has at most this share of the force error."""


RULES = LongRangeRules()


def has_parted_ions(structures: Sequence[TrainingBatch]) -> bool:
    """Tell whether these molecules hold ions that have parted and still pull on each other."""
    count = 0
    for batch in joined_batches(structures):
        labels = fragments_of(batch)
        owners = batch.owners
        _, first_atoms = np.unique(labels, return_index=True)
        for index in np.flatnonzero(np.bincount(owners[first_atoms]) > 1):
            fragments = [labels == label for label in np.unique(labels[owners == index])]
            is_charged = batch.total_charges[index] != 0
            are_ions = is_charged or may_be_ions([batch.numbers[rows] for rows in fragments])
            pull = np.max([np.linalg.norm(batch.forces[rows].sum(axis=0)) for rows in fragments])
            # Without force labels the pull is NaN, and the formulas decide.
            count += are_ions and not pull < RULES.least_pull
    return count >= RULES.fewest_parted


def formal_charges_to_try(local: GMPFit) -> FixedCharges | None:
    """Return formal charges, if the errors of a finished fit without charges call for them."""
    structures = local.structures
    if local.history[-1]["step"] < RULES.min_fit_steps:
        return None
    totals = np.concatenate([structure.total_charges for structure in structures])
    formal = formal_charges([structure.numbers for structure in structures], totals)
    if formal is None:
        return None
    charges = FixedCharges.of(formal, is_formal=True)
    sample = _sample(local)
    width = RULES.far_width * local.model.inputs.descriptor.cutoff
    if not all(map(has_sum, (structure.frames[0] for structure in structures))):
        return None
    far = np.concatenate([charges.unscreened(one.frames[0], width).forces for one in sample])
    errors = _force_errors(local)
    # The errors are predictions minus labels, so a missing force shows with a minus sign.
    overlap = -np.vdot(errors, far)
    least_overlap = RULES.least_correlation * np.linalg.norm(errors) * np.linalg.norm(far)
    return charges if overlap > least_overlap else None


def is_clearly_better(charged: GMPFit, local: GMPFit) -> bool:
    """Tell whether a fit with formal charges has earned its place beside the ``local`` one.

    It has only one more weight, so its error on the training structures is a fair measure.
    """
    charges = charged.model.charges
    assert isinstance(charges, FixedCharges)
    error, local_error = (abs(_force_errors(fit)).mean() for fit in (charged, local))
    return bool(charges.screening > 0 and error < RULES.kept_error_ratio * local_error)


def _sample(fit: GMPFit) -> Sequence[TrainingBatch]:
    return fit.training[:: 1 + len(fit.training) // RULES.sample_structures]


def _force_errors(fit: GMPFit) -> np.ndarray:
    """Return predicted minus labelled forces (A, 3) of the sample, or zero without a label."""
    network = ModelInTraining(fit.model, 0.0, "cpu", 0)
    return np.nan_to_num(residuals(network, _sample(fit))[1])
