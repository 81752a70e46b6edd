"""One fitted correction, and choosing its strength by cross-validation."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.calculators.calculator import CalculatorError

from ase_uq.data.composition import energies_by_element
from ase_uq.data.example import ACCEPTED, Example, loss_weights
from ase_uq.data.labels import with_results
from ase_uq.errors import AseUqWarning
from ase_uq.potentials.base import HeldOut, Potential, Prediction
from ase_uq.potentials.chunks import shown
from ase_uq.potentials.combined.fading import Fading
from ase_uq.potentials.gmp_snn.potential import GMPPotential, recentre
from ase_uq.storage.arrays import ELEMENTS
from ase_uq.structures.identity import structure_keys

FOLDS, FOLD_STEPS = 5, 500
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

    network: GMPPotential
    fading: Fading
    offsets: np.ndarray
    """(119,) in eV."""
    kept: float
    """The share of the base that the network adds to; it stands in for the rest. A base's total
    energy cannot be brought back atom by atom, so only a correction that keeps it all can fade."""
    strength: float = 1.0
    error_ratio: float = 1.0
    """The held-out error over the base's."""

    @classmethod
    def fitted(
        cls,
        samples: Sequence[Sample],
        train: Callable[[list[Atoms]], GMPPotential],
        kept: float,
        strength: float = 1.0,
        error_ratio: float = 1.0,
    ) -> Correction:
        frames = [_what_is_left(label, base, kept) for label, base, _ in samples]
        copies = _taught_copies(samples, train, kept)
        network = train(frames + copies)
        if copies:
            recentre(network, frames)
        fading = Fading.fitted(network, frames, error_ratio)
        if kept != 1:
            fading = replace(fading, steepness=np.array(0.0))
        return cls(network, fading, _offsets(samples, network), kept, strength, error_ratio)

    def applied(self, atoms: Atoms, base: Prediction) -> Prediction:
        """Return the corrected prediction. Its latents are the network's."""
        own, shares = self.fading.faded(self.network, atoms, self.offsets)
        weight = 1 + self.strength * (self.kept - 1)
        values: dict[str, Any] = {}
        for name in ("energy", "forces", "stress"):
            before = getattr(base, name)
            values[name] = (
                None if before is None else weight * before + self.strength * getattr(own, name)
            )
        values["energy"] += float(self.offsets[atoms.numbers].sum())
        # Where it fades, an atom's energy is as unsure as the network and the base are apart.
        spread = self.strength * float(np.sqrt(1 - shares) @ abs(np.asarray(own.energies)))
        return replace(own, energies=None, least_bar=spread, **values)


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
    rng, count, found = np.random.default_rng(seed), min(COPIES, MOST_COPIES // len(samples)), []
    for sample in shown(samples, "base"):
        copies = [sample.label.atoms.copy() for _ in range(count * (len(sample.label.atoms) > 1))]
        answered = []
        for atoms in copies:
            atoms.constraints = []
            atoms.positions += rng.normal(0, rng.uniform(*RATTLES), atoms.positions.shape)
            with suppress(CalculatorError):  # as when it does not converge
                own = base.with_further(atoms)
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
) -> tuple[float, float, float, HeldOut]:
    """Return ``kept``, the best ``strength`` and ``error_ratio``, and their held-out errors.

    ``kept`` is 1: only a correction that an earlier release stored stands in for its base.
    Each fold's correction is added to ``by_fold`` once it is fitted. With ``cut_short``, the folds
    that this list still lacks are not trained, and are scored by the errors of the base.
    """
    by_fold = [] if by_fold is None else by_fold
    untrained = range(len(by_fold), FOLDS) if cut_short else ()
    if cut_short:
        options = {**options, "max_steps": 1}  # only the energy offsets of these folds are used
    count, frames = len(samples), [sample.label.atoms for sample in samples]
    keys = structure_keys(frames)
    distinct, which = np.unique(keys, return_inverse=True)
    folds = np.random.default_rng(seed).permutation(len(distinct))[which] % FOLDS
    options = {**options, "max_steps": min(options.get("max_steps") or FOLD_STEPS, FOLD_STEPS)}
    if options.get("max_seconds") and any(sample.copies for sample in samples):
        options["max_seconds"] /= 2  # each fold has two networks

    def train(own: list[Atoms]) -> GMPPotential:
        with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the final fit warns
            return GMPPotential(seed=seed).fit(own, **options)

    def without(fold: int) -> Correction:
        own = Correction.fitted(list(compress(samples, folds != fold)), train, 1.0)
        return replace(own, fading=replace(own.fading, steepness=np.array(0.0)))

    def residuals(models: Sequence[Correction], **changes: Any) -> list[Prediction]:
        changed = [replace(model, **changes) for model in models]
        for fold in untrained:
            changed[fold] = replace(changed[fold], strength=0.0)
        return [_residual(changed[folds[i]], samples[i]) for i in range(count)]

    for fold in range(len(by_fold), folds.max() + 1):
        by_fold.append(without(fold))
    models = by_fold
    unchanged = _loss(residuals(models, strength=0.0)) + 1e-12
    ratio = min(_loss(residuals(models)) / unchanged, 1.0)
    steepness = np.array(Fading.steepness_for(ratio))
    models = [replace(own, fading=replace(own.fading, steepness=steepness)) for own in models]
    # The final network has more labels than these, so a weaker correction must be clearly better.
    # A tie goes to no change, since a correction that fades on every held-out frame shows no gain.
    handicaps = {0.0: 1 - LEAST_GAIN, 1.0: 1.0}
    losses = [
        _loss(residuals(models, strength=own)) * handicaps.get(own, 1 / LEAD) for own in STRENGTHS
    ]
    strength = STRENGTHS[int(np.argmin(losses))]
    ratio = ratio if strength else 1.0
    found, sizes = residuals(models, strength=strength), np.array(list(map(len, frames)))
    errors = (
        np.array([own.energy for own in found]),
        np.concatenate([_or_nan(own.forces, (n, 3)) for own, n in zip(found, sizes, strict=True)]),
        np.array([_or_nan(own.stress, (6,)) for own in found]),
    )
    scored = np.where(list(map(_has_energy, samples)), folds, -1)
    return 1.0, strength, ratio, HeldOut(keys, scored, *errors, sizes)


def label_error(correction: Correction, samples: Sequence[Sample]) -> float:
    """Return the mean force RMSE on these labels in eV/Å, in which an atom's energy counts too."""
    return _loss([_residual(correction, sample) for sample in samples])


def _has_energy(sample: Sample) -> bool:
    """Tell a true energy from the placeholder of a structure that is labelled for its forces."""
    return bool(loss_weights(sample.label.atoms)[0])


def _or_nan(values: np.ndarray | None, shape: tuple[int, ...]) -> np.ndarray:
    return np.full(shape, np.nan) if values is None else values


def _offsets(samples: Sequence[Sample], network: GMPPotential) -> np.ndarray:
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
    samples: Sequence[Sample], train: Callable[[list[Atoms]], GMPPotential], kept: float
) -> list[Atoms]:
    """Return the copies, with what the base lacks by a network that learned the whole labels."""
    if not any(sample.copies for sample in samples):
        return []
    with warnings.catch_warnings(action="ignore", category=AseUqWarning):  # the next fit warns
        whole = train([_what_is_left(label, base, 0.0) for label, base, _ in samples])
    frames = []
    for label, _, copies in samples:
        for atoms, base in copies:
            own = whole.predict(atoms)
            stress = None if label.stress is None else own.stress
            frames.append(_what_is_left(Example(atoms, own.energy, own.forces, stress), base, kept))
    return frames


def _what_is_left(example: Example, of_base: Prediction, kept: float) -> Atoms:
    labels = {}
    for name in ("energy", "forces", "stress"):
        label, base = getattr(example, name), getattr(of_base, name)
        if label is not None and (base is not None or not kept):
            labels[name] = label - kept * base if kept else label
    if "forces" in labels:
        labels["forces"] = np.nan_to_num(labels["forces"])  # zeros on fixed atoms are left out
    atoms = with_results(example.atoms, labels)
    # The labels were checked. What is left of them need not look like forces at all.
    atoms.info[ACCEPTED] = True
    atoms.info.pop("predicted_energy", None)
    return atoms


def _residual(correction: Correction, sample: Sample) -> Prediction:
    own, label = correction.applied(sample.label.atoms, sample.base), sample.label
    forces = None if label.forces is None or own.forces is None else own.forces - label.forces
    stress = None if label.stress is None or own.stress is None else own.stress - label.stress
    energy = own.energy - label.energy if _has_energy(sample) else 0.0
    return Prediction(energy, own.latents, forces, stress=stress)


def _loss(residuals: Sequence[Prediction]) -> float:
    """Return the structures' mean force RMSE in eV/Å, in which an atom's energy counts too."""
    squares = [
        (own.energy / len(np.asarray(own.latents))) ** 2
        + (0 if own.forces is None else np.nanmean(own.forces**2))
        for own in residuals
    ]
    return float(np.mean(np.sqrt(squares)))
