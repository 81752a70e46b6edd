"""Finding wrong labels by comparing them with a trained model.

Two faults are found: forces that are the opposite of the model's, and an energy that is far off
although the model fits that structure's forces and the energies of similar structures. The checks
that need no model are in ``suspects.py``.

A latent distance is the distance from the training data, as the network sees it. `FEWEST_PEERS` is
the fewest values that a label is judged against, and `LEAST_OUTLIER_GAP` (2 eV) is the least error
of an outlier. A frame that the user has accepted is never refused.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from ase_uq.data.example import Example, is_accepted
from ase_uq.data.signs import bond_correlation
from ase_uq.data.suspects import FEWEST_PEERS, LEAST_OUTLIER_GAP, REVERSED, Fault, refuse
from ase_uq.structures.electronic_state import electronic_state

REVERSED_FORCE_TOLERANCE = 0.35
"""Forces count as reversed if they differ from minus the model's by less than this share."""
LEAST_FORCE = 0.05
"""eV/Å. The sign of a structure's forces is judged only if some component is larger than this."""
FEWEST_ALIKE = 3
"""The fewest structures of one composition whose median error a single outlier cannot move."""


@dataclass(frozen=True)
class OutlierLimits:
    """When an energy error is too large to be the model's fault. The values were set by hand."""

    displacement: float = 3.0
    """Å. The model's force errors, acting over this distance, can explain an energy error."""
    strain: float = 0.5
    """The model's stress error, acting over this strain, can explain an energy error too."""
    error_factor: float = 30.0
    """An outlier's error is more than this many times the usual error."""
    distance_factor: float = 3.0
    """An outlier is within this many usual latent distances. Further out, the model may be off."""
    usual_quantile: float = 0.75
    """The quantile of the errors, and of the latent distances, that counts as usual."""
    force_decimals: int = 4
    """Forces in eV/Å that agree to this many decimals are one piece of evidence."""


LIMITS = OutlierLimits()


def check_against_model(
    examples: Sequence[Example],
    rows: Sequence[int] | np.ndarray,
    residuals: tuple[np.ndarray, np.ndarray, np.ndarray],
    distances: np.ndarray,
    role: str,
) -> None:
    """Refuse reversed forces, and an energy that is far off although all else is as usual.

    ``rows`` are the S examples that were predicted, with A atoms in all. ``residuals`` are
    prediction minus label: the energies (S,), forces (A, 3) and stresses (S, 6). ``distances`` (S,)
    are latent distances from the training data. ``role`` names the data in the error.
    """
    scored = [examples[row] for row in rows]
    energy_errors, stacked_force_errors, stress_errors = residuals
    boundaries = np.cumsum([len(example.atoms) for example in scored])[:-1]
    force_errors = np.split(stacked_force_errors, boundaries)
    explained = np.array(list(map(explained_energy_error, scored, force_errors, stress_errors)))
    found = []
    reversed_indices = mirrored(scored, force_errors)
    if reversed_indices:
        cause = f"{REVERSED}, since they are the opposite of the model's"
        found.append(Fault([int(rows[index]) for index in reversed_indices], cause))
    outliers = dict(_energy_outliers(scored, energy_errors, explained, distances))
    if outliers:
        gap = -next(iter(outliers.values()))
        cause = f"the energy is {gap:+.3g} eV from the model's, which fits like structures"
        found.append(Fault([int(rows[index]) for index in outliers], cause))
    refuse(found, [example.atoms for example in examples], role)


def explained_energy_error(
    example: Example, force_errors: np.ndarray, stress_errors: np.ndarray
) -> float:
    """Return the energy error in eV that a model's force and stress errors can explain.

    The errors are (N, 3) in eV/Å and (6,) in eV/Å³, with NaN where there is no label.
    """
    by_forces = LIMITS.displacement * np.linalg.norm(np.nan_to_num(force_errors), axis=1).sum()
    by_stress = LIMITS.strain * abs(np.nan_to_num(stress_errors)).max() * example.atoms.cell.volume
    return float(by_forces + by_stress)


def mirrored(examples: Sequence[Example], force_errors: Sequence[np.ndarray]) -> list[int]:
    """Return the indices of the examples whose force labels have the wrong sign.

    Such forces are the opposite of the model's, and the bonds show that the model is the one that
    is right. ``force_errors`` are prediction minus label, each (N, 3) in eV/Å.
    """
    indices = []
    magnitudes = set()
    for index, (example, errors) in enumerate(zip(examples, force_errors, strict=True)):
        has_label = np.isfinite(errors[:, 0])
        if example.forces is None or is_accepted(example.atoms) or not has_label.any():
            continue
        labels = example.forces[has_label]
        # This is prediction plus label, which vanishes if they are opposite.
        mismatch = np.linalg.norm(errors[has_label] + 2 * labels)
        if abs(labels).max() > LEAST_FORCE and mismatch < REVERSED_FORCE_TOLERANCE * np.linalg.norm(
            labels
        ):
            indices.append(index)
            magnitudes.update(np.linalg.norm(labels, axis=1).round(LIMITS.force_decimals).tolist())
    # A poor model hits the opposite by chance, where a structure has few distinct forces.
    if len(magnitudes) < FEWEST_PEERS:
        return []
    opposite = [examples[index] for index in indices]
    correlation, bond_count = bond_correlation(opposite)
    # Where short bonds push, as they should, it is the model that has the wrong sign.
    bonds_look_reversed = bond_count > 0 and correlation < 0
    has_enough_atoms = max(len(example.atoms) for example in opposite) >= FEWEST_PEERS
    is_majority = 2 * len(opposite) > len(examples)
    return indices if bonds_look_reversed and (has_enough_atoms or is_majority) else []


def _energy_outliers(
    examples: Sequence[Example], errors: np.ndarray, explained: np.ndarray, distances: np.ndarray
) -> Iterator[tuple[int, float]]:
    """Yield the index of each outlier, and its error in eV relative to its group's median.

    ``explained`` (S,) holds the result of `explained_energy_error` for each example.
    """
    sizes = np.array([len(example.atoms) for example in examples])
    groups = _comparable_groups(examples)
    gaps = errors.copy()
    for group in groups:
        gaps[group] -= sizes[group] * np.median(errors[group] / sizes[group])
    for group in groups:
        # A small group takes its usual error from all groups.
        peers = group if len(group) > FEWEST_PEERS else np.concatenate(groups)
        if len(peers) <= FEWEST_PEERS:
            continue
        usual_error = sizes[group] * _usual(abs(gaps[peers]) / sizes[peers])
        allowed = np.maximum(LIMITS.error_factor * usual_error, explained[group])
        is_far_off = abs(gaps[group]) > np.maximum(allowed, LEAST_OUTLIER_GAP)
        is_familiar = distances[group] <= LIMITS.distance_factor * _usual(distances[peers])
        for index in group[is_far_off & is_familiar].tolist():
            if not is_accepted(examples[index].atoms):
                yield index, float(gaps[index])


def _comparable_groups(examples: Sequence[Example]) -> list[np.ndarray]:
    """Group the indices by composition, charge and spin, which share any offset of the energy."""
    groups: dict[object, list[int]] = {}
    for index, example in enumerate(examples):
        elements, counts = np.unique(example.atoms.numbers, return_counts=True)
        ratio = tuple(counts // np.gcd.reduce(counts))
        state = tuple(electronic_state(example.atoms).items())
        groups.setdefault((tuple(elements), ratio, state), []).append(index)
    return [np.array(group) for group in groups.values() if len(group) >= FEWEST_ALIKE]


def _usual(values: np.ndarray) -> np.floating:
    return np.quantile(values, LIMITS.usual_quantile, method="lower")
