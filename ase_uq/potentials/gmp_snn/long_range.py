"""Deciding whether the training data call for long-range electrostatics, and of which kind.

Molecular data call for learned charges if they hold ions that no longer touch, and still pull on
each other. Other data may call for formal charges. That shows only after a fit without them,
when its force errors follow the field of the distant ions.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from ase import Atoms
from numpy.linalg import norm

from ase_uq.potentials.coulomb import has_sum
from ase_uq.potentials.gmp_snn.charges import FixedCharges
from ase_uq.potentials.gmp_snn.fitting import GMPFit
from ase_uq.potentials.gmp_snn.gradients import ModelInTraining
from ase_uq.potentials.gmp_snn.model import GMPModel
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
    """Errors are measured on at most this many training structures, and as many validation ones."""
    far_width: float = 0.4
    """The field of the distant ions is that of clouds whose width is this share of the cutoff."""
    least_correlation: float = 0.1
    """Formal charges are tried if the force errors correlate this much with that field."""
    screening_tolerance: float = 0.02
    """A screening that is this close to 1 counts as none."""
    screening_error: float = 0.1
    """The share of the screening by which it may be off. On salts whose screening is known, it was
    off by up to half of that."""
    kept_error_ratio: float = 0.95
    """The charges are kept if a fit, with them, has at most this share of the force error."""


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
            pull = np.max([norm(batch.forces[rows].sum(axis=0)) for rows in fragments])
            # Without force labels the pull is NaN, and the formulas decide.
            count += are_ions and not pull < RULES.least_pull
    return count >= RULES.fewest_parted


def fit_with_formal_charges(
    local: GMPFit, finished_fit: Callable[[FixedCharges], GMPFit]
) -> GMPFit | None:
    """Return a fit with formal charges, if it is clearly better than the ``local`` one without.

    ``finished_fit`` trains a model with given charges. Their screening is not one of its weights,
    since the network imitates a wrong one nearly as fast as it could be learned.
    """
    charges = _formal_charges_of(local)
    if charges is None:
        return None
    width = RULES.far_width * local.model.inputs.descriptor.cutoff
    far_forces = charges.coulomb([one.frames[0] for one in _sample(local)], width).forces
    local_errors = _force_errors(local)
    # The errors are predictions minus labels, so a missing force shows with a minus sign.
    missing = -np.vdot(local_errors, far_forces)
    if missing <= RULES.least_correlation * norm(local_errors) * norm(far_forces):
        return None

    # What is missing falls linearly with the factor on the Coulomb energy. Two fits give its zero.
    charged = finished_fit(charges)
    still_missing = -np.vdot(_force_errors(charged), far_forces)
    if still_missing >= missing:
        return None
    screening = missing / (missing - still_missing)
    if abs(screening - 1) > RULES.screening_tolerance:
        screened = finished_fit(replace(charges, screening=np.array(screening)))
        charged = min(charged, screened, key=_mean_error)
    return charged if _mean_error(charged) < RULES.kept_error_ratio * _mean_error(local) else None


def screening_errors(model: GMPModel, frames: Sequence[Atoms]) -> np.ndarray:
    """Return the change (S,) of the energies in eV if a fitted screening is off.

    Only the far field counts, since the network makes up for the rest.
    """
    charges = model.charges
    if not isinstance(charges, FixedCharges) or not charges.is_formal:
        return np.zeros(len(frames))
    width = RULES.far_width * model.inputs.descriptor.cutoff
    energies = [charges.coulomb([atoms], width).energies.sum() for atoms in frames]
    return RULES.screening_error * np.array(energies)


def _formal_charges_of(local: GMPFit) -> FixedCharges | None:
    """Return the formal charges of a fit's structures, if they have any that it could judge."""
    structures = local.structures
    if local.history[-1]["step"] < RULES.min_fit_steps:
        return None
    if not all(has_sum(structure.frames[0]) for structure in structures):
        return None
    totals = np.concatenate([structure.total_charges for structure in structures])
    formal = formal_charges([structure.numbers for structure in structures], totals)
    return FixedCharges.of(formal, is_formal=True) if formal else None


def _sample(fit: GMPFit) -> Sequence[TrainingBatch]:
    """Return structures from both parts, since a fit may learn the field in a few by heart."""
    parts = fit.training, fit.validation
    return [one for part in parts for one in part[:: 1 + len(part) // RULES.sample_structures]]


def _mean_error(fit: GMPFit) -> float:
    return float(abs(_force_errors(fit)).mean())


def _force_errors(fit: GMPFit) -> np.ndarray:
    """Return predicted minus labelled forces (A, 3) of the sample, or zero without a label."""
    network = ModelInTraining(fit.model, 0.0, "cpu", 0)
    return np.nan_to_num(residuals(network, _sample(fit))[1])
