"""One fitted correction, and choosing its strength by cross-validation."""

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
from ase_uq.potentials.gmp_snn.potential import GMPPotential, recentre
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures import perturb
from ase_uq.structures.identity import structure_keys

FOLDS = 5
FOLD_STEPS = 500
STRENGTHS = (0.0, 0.25, 0.5, 0.75, 1.0)
LEAST_GAIN = 0.02
"""The share of the base's error that a correction must remove to be used at all."""
LEAD = 0.92
"""A strength that is not the full one must have this share of its error."""
POOR = 0.5
"""A base is poor if its force errors are more than this share of the labelled forces."""
COPIES, MOST_COPIES, RATTLES = 8, 400, (0.02, 0.06)
"""For a poor base: so many copies of each structure and of all, rattled by this range of Å."""


class Sample(NamedTuple):
    """A labelled structure, and what the base gives for it."""

    label: Example
    base: Prediction
    copies: Sequence[tuple[Atoms, Prediction]] = ()
    """Rattled copies without labels, each with what the base gives."""


@dataclass(frozen=True)
class Correction:
    """E = base + Σ offset + strength · Σ share · (network - offset), with sums over the atoms.

    The network learns what the base lacks. Each term depends only on an atom's surroundings, so
    the correction of two distant parts is the sum of theirs.
    """

    kind: ClassVar[float] = 1.0
    """The number under which model files and fingerprints know this class; see `KINDS`."""

    network: GMPPotential
    fading: Fading
    offsets: np.ndarray
    """(119,) in eV."""
    strength: float = 1.0
    error_ratio: float = 1.0
    """The held-out error over the base's."""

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
        copies = _taught_copies(samples, train)
        network = train(frames + copies)
        if copies:
            recentre(network, frames)
        fading = Fading.fitted(network, frames, error_ratio)
        return cls(network, fading, element_offsets(samples, network), strength, error_ratio)

    @property
    def form(self) -> list[float]:
        """The kind, the strength and the error ratio, as a model file holds them."""
        return [self.kind, float(self.strength), float(self.error_ratio)]

    def term(self, atoms: Atoms) -> Prediction:
        """Return the network's part of the sum, faded and at its strength, with its latents."""
        learned, shares = self.fading.faded(self.network, atoms, self.offsets)
        term = scaled(learned, self.strength)
        # Where it fades, an atom's energy is as unsure as the network and the base are apart.
        spread = self.strength * float(np.sqrt(1 - shares) @ abs(np.asarray(learned.energies)))
        return replace(term, energies=None, least_bar=spread)

    def added(self, atoms: Atoms, base: Prediction, term: Prediction) -> Prediction:
        """Return the sum of the base's prediction, the structure's `term` and its offsets.

        Like the offsets, the labels' Pulay stress neither fades nor depends on the strength.
        """
        energy = base.energy + term.energy + float(self.offsets[atoms.numbers].sum())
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


def scaled(prediction: Prediction, factor: float) -> Prediction:
    """Return the prediction with its energy, forces and stress multiplied by the factor."""
    forces = None if prediction.forces is None else factor * prediction.forces
    stress = None if prediction.stress is None else factor * prediction.stress
    return replace(prediction, energy=factor * prediction.energy, forces=forces, stress=stress)


def surrounded(samples: Sequence[Sample], base: Potential, seed: int) -> list[Sample]:
    """Return the samples, with rattled copies if the base is poor.

    A poor base's errors are harder to learn than the labels are. But the base can be asked
    anywhere, so its part need not be learned from the few labelled structures alone.
    """
    pairs = [(own.label.forces, own.base.forces) for own in samples]
    both = [(label, label - own) for label, own in pairs if label is not None and own is not None]
    forces, errors = (sum(np.nansum(own[column] ** 2) for own in both) for column in (0, 1))
    if errors <= POOR**2 * forces:
        return list(samples)
    rng = np.random.default_rng(seed)
    count = min(COPIES, MOST_COPIES // len(samples))
    found = []
    for sample in shown(samples, "base"):
        copies = [sample.label.atoms.copy() for _ in range(count * (len(sample.label.atoms) > 1))]
        answered = []
        for atoms in copies:
            atoms.constraints = []
            perturb.rattle(atoms, rng.uniform(*RATTLES), rng)
            with suppress(CalculatorError):  # as when it does not converge
                own = base.predict_with_stress(atoms)
                if np.isfinite(own.energy):
                    answered.append((atoms, replace(own, latents=None, pairs=None)))
        found.append(sample._replace(copies=answered))
    return found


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
    untrained = range(len(by_fold), FOLDS) if cut_short else ()
    if cut_short:
        options = {**options, "max_steps": 1}  # only the energy offsets of these folds are used
    count = len(samples)
    frames = [sample.label.atoms for sample in samples]
    keys = structure_keys(frames)
    distinct = np.unique(keys)
    shuffled = np.random.default_rng(seed).permutation(len(distinct))
    folds = assign_folds(keys, distinct, shuffled % FOLDS)
    options = {**options, "max_steps": min(options.get("max_steps") or FOLD_STEPS, FOLD_STEPS)}
    if options.get("max_seconds") and any(sample.copies for sample in samples):
        options["max_seconds"] /= 2  # each fold has two networks

    def train(own: list[Atoms]) -> GMPPotential:
        with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the final fit warns
            return GMPPotential(seed=seed).fit(own, **options)

    def without(fold: int) -> Correction:
        correction = Correction.fitted(list(compress(samples, folds != fold)), train)
        return replace(correction, fading=correction.fading.switched_off())

    def residuals(models: Sequence[Correction], **changes: Any) -> list[Residual]:
        changed = [replace(model, **changes) for model in models]
        for fold in untrained:
            changed[fold] = replace(changed[fold], strength=0.0)
        return [_residual(changed[folds[i]], samples[i]) for i in range(count)]

    for fold in range(len(by_fold), folds.max() + 1):
        by_fold.append(without(fold))
    models = by_fold
    unchanged = mean_error(residuals(models, strength=0.0)) + 1e-12
    ratio = min(mean_error(residuals(models)) / unchanged, 1.0)
    steepness = np.array(Fading.steepness_for(ratio))
    models = [replace(own, fading=replace(own.fading, steepness=steepness)) for own in models]
    # The final network has more labels than these, so a weaker correction must be clearly better.
    # A tie goes to no change, since a correction that fades on every held-out frame shows no gain.
    handicaps = {0.0: 1 - LEAST_GAIN, 1.0: 1.0}
    losses = [
        mean_error(residuals(models, strength=own)) * handicaps.get(own, 1 / LEAD)
        for own in STRENGTHS
    ]
    strength = STRENGTHS[int(np.argmin(losses))]
    ratio = ratio if strength else 1.0
    scored = np.where(list(map(_has_energy, samples)), folds, -1)
    return strength, ratio, as_held_out(keys, scored, residuals(models, strength=strength))


def label_error(correction: Correction, samples: Sequence[Sample]) -> float:
    """Return the mean force RMSE on these labels in eV/Å, in which an atom's energy counts too."""
    return mean_error(_residual(correction, sample) for sample in samples)


def _has_energy(sample: Sample) -> bool:
    """Tell a true energy from the placeholder of a structure that is labelled for its forces."""
    return bool(loss_weights(sample.label.atoms)[0])


def element_offsets(samples: Sequence[Sample], network: GMPPotential) -> np.ndarray:
    """Return what the base lacks for each element, (119,) in eV.

    Where the compositions leave a choice, it is the network's mean. Otherwise energy that the
    network has merely moved from one element to another would appear as their atoms fade.
    """
    numbers = [sample.label.atoms.numbers for sample in samples]
    energies = [np.asarray(network.predict(sample.label.atoms).energies) for sample in samples]
    every = np.concatenate(numbers)
    sums = np.bincount(every, np.concatenate(energies), ELEMENTS)
    means = sums / np.maximum(np.bincount(every, minlength=ELEMENTS), 1)
    true = list(map(_has_energy, samples))
    left = [
        label.energy - base.energy - means[label.atoms.numbers].sum() for label, base, _ in samples
    ]
    return means + energies_by_element(list(compress(numbers, true)), np.array(left)[true])


def _taught_copies(
    samples: Sequence[Sample], train: Callable[[list[Atoms]], GMPPotential]
) -> list[Atoms]:
    """Return the copies, with what the base lacks by a network that learned the whole labels."""
    if not any(sample.copies for sample in samples):
        return []
    with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the next fit warns
        whole = train([training_frame(sample.label) for sample in samples])
    frames = []
    for label, _, copies in samples:
        for atoms, base in copies:
            prediction = whole.predict(atoms)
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
    atoms.info.pop("predicted_energy", None)
    return atoms


def _residual(correction: Correction, sample: Sample) -> Residual:
    """Return the residual on one sample. A placeholder energy counts as no error."""
    atoms = sample.label.atoms
    residual = Residual.between(correction.applied(atoms, sample.base), sample.label, len(atoms))
    return residual if _has_energy(sample) else residual._replace(energy=0.0)
