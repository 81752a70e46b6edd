"""The correction of a `CorrectedPotential`, and the cross-validation that chooses its strength.

A correction is a small network that learns the labels minus a base potential (Δ-learning). Its
strength is a factor from 0 to 1 on that network, and its error ratio is its held-out error divided
by that of the base.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculatorError

from ase_uq.data.composition import energies_by_element
from ase_uq.data.example import ACCEPTED, Example, loss_weights
from ase_uq.data.labels import with_results
from ase_uq.errors import AseUqWarning
from ase_uq.potentials.adapted.cross_validation import (
    Residual,
    as_held_out,
    assign_folds,
    mean_error,
)
from ase_uq.potentials.adapted.fading import Fading
from ase_uq.potentials.base import CrossValidationResiduals, Potential, Prediction
from ase_uq.potentials.chunks import shown
from ase_uq.potentials.gmp_snn.potential import GMPPotential, refit_reference_energies
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures import perturb
from ase_uq.structures.identity import structure_keys


@dataclass(frozen=True)
class CorrectionSettings:
    """How a correction is fitted and cross-validated. The values were set by hand."""

    fold_count: int = 5
    """The number of folds, and so the fewest different structures that a fit needs."""
    fold_steps: int = 500
    """The most training steps for the network of one fold."""
    networks_per_fit: int = 8
    """A time limit is divided by this, since a fit trains about this many networks."""
    strengths: tuple[float, ...] = (0.0, 0.25, 0.5, 0.75, 1.0)
    """The strengths that cross-validation chooses among."""
    min_gain: float = 0.02
    """The share of the base's error that a correction must remove to be used at all."""
    partial_error_ratio: float = 0.92
    """A partial strength must have under this share of the full strength's error. The final network
    has more labels than those of the folds, so a weaker correction must be clearly better."""
    retraining_fold_steps: int = 150
    """The steps for one fold, where retraining has to cross-validate."""
    retraining_strength: float = 0.5
    """The strength that retraining uses in place of zero."""
    poor_base_ratio: float = 0.5
    """A base is poor if its RMS force error exceeds this share of the RMS labelled force."""
    copies_per_structure: int = 8
    """For a poor base, each labelled structure gets this many rattled copies."""
    max_copies: int = 400
    """The limit on those copies in all, since each costs a call of the base."""
    rattle_range: tuple[float, float] = (0.02, 0.06)
    """Å. The size of a copy's random displacements is drawn from this range."""


CORRECTION = CorrectionSettings()


class Sample(NamedTuple):
    """A labelled structure, and what the base gives for it."""

    label: Example
    base: Prediction
    copies: Sequence[tuple[Atoms, Prediction]] = ()
    """Rattled copies without labels, each with what the base gives."""


@dataclass(frozen=True)
class Correction:
    """A fitted correction, which turns the base's energy into

        E = base + Σ offset + strength · Σ share · (network - offset)

    The sums run over the atoms. The network learns what the base lacks, and an atom's share falls
    from 1 to 0 far from the labels. Each term depends only on an atom's surroundings, so the
    correction of two distant parts is the sum of theirs. With several charges or spins, the offsets
    include the energy that is linear in the state.
    """

    kind: ClassVar[float] = 1.0
    """The number under which model files and fingerprints know this class; see `KINDS`."""

    network: GMPPotential
    fading: Fading
    """It gives each atom's share."""
    offsets: np.ndarray
    """(119,): each element's energy offset in eV, by atomic number."""
    strength: float = 1.0
    """The factor from 0 to 1 on the network's term."""
    error_ratio: float = 1.0
    """The held-out error, divided by that of the base."""

    @classmethod
    def fitted(
        cls,
        samples: Sequence[Sample],
        train: Callable[[list[Atoms]], GMPPotential],
        strength: float = 1.0,
        error_ratio: float = 1.0,
    ) -> Self:
        """Fit to the samples. ``train`` returns a network that has learned the frames it gets."""
        frames = [training_frame(_label_minus_base(label, base)) for label, base, _ in samples]
        copies = _pseudo_labelled_copies(samples, train)
        network = train(frames + copies)
        if copies:
            refit_reference_energies(network, frames)
        fading = Fading.fitted(network, frames, error_ratio)
        return cls(network, fading, element_offsets(samples, network), strength, error_ratio)

    @property
    def form(self) -> list[float]:
        """The kind, the strength and the error ratio, as a model file holds them."""
        return [self.kind, float(self.strength), float(self.error_ratio)]

    def term(self, atoms: Atoms) -> Prediction:
        """Return the network's part of the sum, faded and at its strength, with its latents."""
        zeros = self.offsets[atoms.numbers] + _state_offsets(self.network, atoms)
        learned, shares = self.fading.faded(self.network, atoms, zeros)
        term = scaled(learned, self.strength)
        # Where the correction fades, the network's term estimates the error of an atom's energy.
        # The default error bar of the energy is no narrower than ``least_bar``.
        spread = self.strength * float(np.sqrt(1 - shares) @ abs(np.asarray(learned.energies)))
        return replace(term, energies=None, least_bar=spread)

    def added(self, atoms: Atoms, base: Prediction, term: Prediction) -> Prediction:
        """Return the sum of the base's prediction, the structure's `term` and its offsets.

        Like the offsets, the labels' Pulay stress (the constant gap between their stress and the
        slope of their energy) neither fades nor depends on the strength.
        """
        offsets = self.offsets[atoms.numbers] + _state_offsets(self.network, atoms)
        energy = base.energy + term.energy + float(offsets.sum())
        forces = None if base.forces is None else base.forces + term.forces
        stress = None
        if base.stress is not None:
            stress = base.stress + term.stress + self.network.pulay.of(atoms)
        return replace(term, energy=energy, forces=forces, stress=stress)

    def applied(self, atoms: Atoms, base: Prediction) -> Prediction:
        """Return the corrected prediction. Its latents are the network's."""
        return self.added(atoms, base, self.term(atoms))


KINDS: dict[float, type[Correction]] = {Correction.kind: Correction}
"""The classes that a model file can name. `ase_uq.uncertainty.upgrade` adds those of old files."""


def new_network(seed: int) -> GMPPotential:
    """Return the untrained network of a correction. It is local, since only that can fade."""
    return GMPPotential(seed=seed, charges={})


def scaled(prediction: Prediction, factor: float) -> Prediction:
    """Return the prediction with its energy, forces and stress multiplied by the factor."""
    forces = None if prediction.forces is None else factor * prediction.forces
    stress = None if prediction.stress is None else factor * prediction.stress
    return replace(prediction, energy=factor * prediction.energy, forces=forces, stress=stress)


def with_rattled_copies(samples: Sequence[Sample], base: Potential, seed: int) -> list[Sample]:
    """Return the samples, with rattled copies if the base is poor.

    A poor base's errors are harder to learn than the labels are. But the base can be asked
    anywhere, so its part need not be learned from the few labelled structures alone.
    """
    if not _is_base_poor(samples):
        return list(samples)
    rng = np.random.default_rng(seed)
    count = min(CORRECTION.copies_per_structure, CORRECTION.max_copies // len(samples))
    return [
        sample._replace(copies=_rattled_copies(sample.label.atoms, count, base, rng))
        for sample in shown(samples, "base")
    ]


def _is_base_poor(samples: Sequence[Sample]) -> bool:
    """Tell whether the base's force errors are large beside the labelled forces."""
    squared_forces = 0.0
    squared_errors = 0.0
    for label, base, _ in samples:
        if label.forces is not None and base.forces is not None:
            squared_forces += np.nansum(label.forces**2)
            squared_errors += np.nansum((label.forces - base.forces) ** 2)
    return squared_errors > CORRECTION.poor_base_ratio**2 * squared_forces


def _rattled_copies(
    source: Atoms, count: int, base: Potential, rng: np.random.Generator
) -> list[tuple[Atoms, Prediction]]:
    """Return up to ``count`` rattled copies, each with the base's prediction."""
    if len(source) <= 1:
        return []
    copies = []
    for _ in range(count):
        atoms = source.copy()
        atoms.constraints = []
        perturb.rattle(atoms, rng.uniform(*CORRECTION.rattle_range), rng)
        with suppress(CalculatorError):  # as when the base does not converge
            prediction = base.predict_with_stress(atoms)
            if np.isfinite(prediction.energy):
                copies.append((atoms, replace(prediction, latents=None, pairs=None)))
    return copies


def cross_validated(
    samples: Sequence[Sample],
    seed: int,
    options: Mapping[str, Any],
    by_fold: list[Correction] | None = None,
    cut_short: bool = False,
) -> tuple[float, float, CrossValidationResiduals]:
    """Return the best ``strength``, its ``error_ratio``, and the residuals that they rest on.

    Each fold's correction is added to ``by_fold`` once it is fitted. With ``cut_short``, the folds
    that this list still lacks are not trained, and are scored by the errors of the base.
    """
    by_fold = [] if by_fold is None else by_fold
    untrained_folds = range(len(by_fold), CORRECTION.fold_count) if cut_short else ()
    keys = structure_keys([sample.label.atoms for sample in samples])
    distinct = np.unique(keys)
    shuffled = np.random.default_rng(seed).permutation(len(distinct))
    folds = assign_folds(keys, distinct, shuffled % CORRECTION.fold_count)
    fold_options = _fold_options(options, samples, cut_short)
    for fold in range(len(by_fold), folds.max() + 1):
        training = list(compress(samples, folds != fold))
        by_fold.append(_fold_correction(training, seed, fold_options))

    def residuals(corrections: Sequence[Correction], strength: float) -> list[Residual]:
        """Return each sample's residual under the correction that did not see it."""
        at_strength = [replace(correction, strength=strength) for correction in corrections]
        for fold in untrained_folds:
            at_strength[fold] = replace(at_strength[fold], strength=0.0)
        return [
            _residual(at_strength[fold], sample)
            for fold, sample in zip(folds, samples, strict=True)
        ]

    # The error ratio is measured without fading, and then decides how steeply a correction fades.
    base_error = mean_error(residuals(by_fold, 0.0)) + 1e-12
    ratio = min(mean_error(residuals(by_fold, 1.0)) / base_error, 1.0)
    steepness = np.array(Fading.steepness_for(ratio))
    faded = [
        replace(correction, fading=replace(correction.fading, steepness=steepness))
        for correction in by_fold
    ]
    losses = [
        mean_error(residuals(faded, strength)) * _handicap(strength)
        for strength in CORRECTION.strengths
    ]
    best_strength = CORRECTION.strengths[int(np.argmin(losses))]
    if best_strength == 0:
        ratio = 1.0
    # The fold -1 marks a structure as never left out, so one without an energy is not scored.
    scored_folds = np.where([_has_energy(sample) for sample in samples], folds, -1)
    return best_strength, ratio, as_held_out(keys, scored_folds, residuals(faded, best_strength))


def _fold_options(
    options: Mapping[str, Any], samples: Sequence[Sample], cut_short: bool
) -> dict[str, Any]:
    """Return the options of `GMPPotential.fit` for the network of one fold."""
    fold_options = dict(options)
    if cut_short:
        fold_options["max_steps"] = 1  # only the energy offsets of these folds are used
    else:
        limit = CORRECTION.fold_steps
        fold_options["max_steps"] = min(options.get("max_steps") or limit, limit)
    if options.get("max_seconds") and any(sample.copies for sample in samples):
        fold_options["max_seconds"] /= 2  # each fold has two networks
    return fold_options


def _fold_correction(
    training: Sequence[Sample], seed: int, options: Mapping[str, Any]
) -> Correction:
    """Fit the correction of one fold, at full strength and without fading."""

    def train(frames: list[Atoms]) -> GMPPotential:
        with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the final fit warns
            return new_network(seed).fit(frames, **options)

    correction = Correction.fitted(training, train)
    return replace(correction, fading=correction.fading.switched_off())


def _handicap(strength: float) -> float:
    """Return the factor on a strength's held-out error when the strengths are compared.

    A tie goes to no change, since a correction that fades on every held-out frame shows no gain.
    """
    if strength == 0:
        return 1 - CORRECTION.min_gain
    if strength == 1:
        return 1.0
    return 1 / CORRECTION.partial_error_ratio


def label_error(correction: Correction, samples: Sequence[Sample]) -> float:
    """Return the mean force RMSE on these labels in eV/Å, with the energy per atom counted in."""
    return mean_error(_residual(correction, sample) for sample in samples)


def _has_energy(sample: Sample) -> bool:
    """Tell a true energy from the placeholder of a structure that is labelled for its forces."""
    # The weights are those of the energy, the forces and the stress.
    return bool(loss_weights(sample.label.atoms)[0])


def _state_offsets(network: GMPPotential, atoms: Atoms) -> np.ndarray:
    """Return the part (N,) of the network's energies in eV that is linear in charge and spin."""
    model = network.model
    return model.shares([atoms]) @ model.states.energies if model.states else np.zeros(len(atoms))


def element_offsets(samples: Sequence[Sample], network: GMPPotential) -> np.ndarray:
    """Return what the base lacks for each element, (119,) in eV.

    Where the compositions do not determine an offset, it follows the network's mean energy for that
    element. Otherwise energy that the network has merely moved from one element to another would
    appear as their atoms fade.
    """
    numbers = [sample.label.atoms.numbers for sample in samples]
    of_states = [_state_offsets(network, sample.label.atoms) for sample in samples]
    energies = [
        network.predict(sample.label.atoms).energies - offsets
        for sample, offsets in zip(samples, of_states, strict=True)
    ]
    all_numbers = np.concatenate(numbers)
    sums = np.bincount(all_numbers, np.concatenate(energies), ELEMENTS)
    means = sums / np.maximum(np.bincount(all_numbers, minlength=ELEMENTS), 1)
    has_energy = list(map(_has_energy, samples))
    missing = [
        label.energy - base.energy - (means[label.atoms.numbers] + offsets).sum()
        for (label, base, _), offsets in zip(samples, of_states, strict=True)
    ]
    return means + energies_by_element(
        list(compress(numbers, has_energy)), np.array(missing)[has_energy]
    )


def _pseudo_labelled_copies(
    samples: Sequence[Sample], train: Callable[[list[Atoms]], GMPPotential]
) -> list[Atoms]:
    """Return the rattled copies as training frames for the correction.

    A first network learns the labels themselves. Each copy's label is then that network's
    prediction minus the base's.
    """
    if not any(sample.copies for sample in samples):
        return []
    with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the next fit warns
        teacher = train([training_frame(sample.label) for sample in samples])
    frames = []
    for label, _, copies in samples:
        for atoms, base in copies:
            prediction = teacher.predict(atoms)
            stress = None if label.stress is None else prediction.stress
            example = Example(atoms, prediction.energy, prediction.forces, stress)
            frames.append(training_frame(_label_minus_base(example, base)))
    return frames


def _label_minus_base(label: Example, base: Prediction) -> Example:
    """Return what the base lacks. A property that either does not give is None."""
    forces = None if label.forces is None or base.forces is None else label.forces - base.forces
    stress = None if label.stress is None or base.stress is None else label.stress - base.stress
    return Example(label.atoms, label.energy - base.energy, forces, stress)


def training_frame(example: Example) -> Atoms:
    """Return the example as a labelled frame, which a fit accepts without checking it again."""
    labels: dict[str, Any] = {"energy": example.energy}
    if example.forces is not None:
        labels["forces"] = np.nan_to_num(example.forces)  # zeros on fixed atoms are left out
    if example.stress is not None:
        labels["stress"] = example.stress
    atoms = with_results(example.atoms, labels)
    # The labels were checked. What the base leaves of them need not look like forces at all.
    atoms.info[ACCEPTED] = True
    # An energy that equals this entry would be taken for a prediction, and not for a label.
    atoms.info.pop("predicted_energy", None)
    return atoms


def _residual(correction: Correction, sample: Sample) -> Residual:
    """Return the residual on one sample. A placeholder energy counts as no error."""
    atoms = sample.label.atoms
    residual = Residual.between(correction.applied(atoms, sample.base), sample.label, len(atoms))
    return residual if _has_energy(sample) else residual._replace(energy=0.0)
