"""Labels that cannot be right, told by a model that agrees with everything else about them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from ase_uq.data.example import Example, is_accepted
from ase_uq.data.signs import bond_correlation
from ase_uq.data.suspects import FEWEST_PEERS, LEAST_GAP, REVERSED, Fault, refuse
from ase_uq.structures.electronic_state import electronic_state

MIRRORED, LEAST_FORCE = 0.35, 0.05
"""A reversed force misses minus the model's by this share at most, and is this many eV/Å."""
LEVER, STRAIN = 3.0, 0.5
"""A true error of the energy is what the errors of its slopes give over this many Å, or strain."""
SPREADS, FAMILIAR = 30.0, 3.0
"""A stray error is this many times the usual, at a latent distance under this many usual ones."""
FEWEST_ALIKE = 3
"""Structures of one composition, for their median error to stand against one stray."""


def check_against_model(
    examples: Sequence[Example],
    rows: Sequence[int] | np.ndarray,
    residuals: tuple[np.ndarray, np.ndarray, np.ndarray],
    distances: np.ndarray,
    role: str,
) -> None:
    """Refuse reversed forces, and an energy that is far off although all else is as usual.

    ``rows`` are the S examples that were predicted. ``residuals`` are prediction less label: the
    energies (S,), forces (A, 3) and stresses (S, 6). ``distances`` (S,) are latent distances.
    """
    scored = [examples[row] for row in rows]
    energies, stacked, stresses = residuals
    forces = np.split(stacked, np.cumsum([len(own.atoms) for own in scored])[:-1])
    slack = np.array(list(map(explained_by_slopes, scored, forces, stresses)))
    found = []
    if places := mirrored(scored, forces):
        cause = f"{REVERSED}, since they are the opposite of the model's"
        found.append(Fault([int(rows[place]) for place in places], cause))
    if strays := dict(_stray_errors(scored, energies, slack, distances)):
        gap = -next(iter(strays.values()))
        cause = f"the energy is {gap:+.3g} eV from the model's, which fits like structures"
        found.append(Fault([int(rows[place]) for place in strays], cause))
    refuse(found, [own.atoms for own in examples], role)


def explained_by_slopes(
    example: Example, force_errors: np.ndarray, stress_errors: np.ndarray
) -> float:
    """Return the eV that a model may be off by, given its other errors. NaN stands for none."""
    by_forces = LEVER * np.linalg.norm(np.nan_to_num(force_errors), axis=1).sum()
    by_stress = STRAIN * abs(np.nan_to_num(stress_errors)).max() * example.atoms.cell.volume
    return float(by_forces + by_stress)


def mirrored(examples: Sequence[Example], force_errors: Sequence[np.ndarray]) -> list[int]:
    """Return the examples whose forces are the opposite of the model's, and not by its fault."""
    places = []
    sizes = set()
    for place, (example, errors) in enumerate(zip(examples, force_errors, strict=True)):
        judged = np.isfinite(errors[:, 0])
        if example.forces is None or is_accepted(example.atoms) or not judged.any():
            continue
        labels = example.forces[judged]
        miss = np.linalg.norm(errors[judged] + 2 * labels)
        if abs(labels).max() > LEAST_FORCE and miss < MIRRORED * np.linalg.norm(labels):
            places.append(place)
            sizes.update(np.linalg.norm(labels, axis=1).round(4).tolist())
    # A poor model hits the opposite by chance, where a structure has few distinct forces.
    if len(sizes) < FEWEST_PEERS:
        return []
    own = [examples[place] for place in places]
    stiffness, bonds = bond_correlation(own)
    rich = max(len(example.atoms) for example in own) >= FEWEST_PEERS
    # Where short bonds push, as they should, it is the model that has the wrong sign.
    return places if bonds and stiffness < 0 and (rich or 2 * len(own) > len(examples)) else []


def _stray_errors(
    examples: Sequence[Example], errors: np.ndarray, slack: np.ndarray, distances: np.ndarray
) -> Iterator[tuple[int, float]]:
    """Compare only structures of one composition and state, which share any error in the zero."""
    kinds: dict[object, list[int]] = {}
    for place, example in enumerate(examples):
        elements, counts = np.unique(example.atoms.numbers, return_counts=True)
        ratio = tuple(counts // np.gcd.reduce(counts))
        state = tuple(electronic_state(example.atoms).items())
        kinds.setdefault((tuple(elements), ratio, state), []).append(place)
    sizes = np.array([len(example.atoms) for example in examples])
    groups = [np.array(own) for own in kinds.values() if len(own) >= FEWEST_ALIKE]
    gaps = errors.copy()
    for places in groups:
        gaps[places] -= sizes[places] * np.median(errors[places] / sizes[places])
    for places in groups:
        # A small group borrows its idea of a usual error from all groups.
        peers = places if len(places) > FEWEST_PEERS else np.concatenate(groups)
        if len(peers) <= FEWEST_PEERS:
            continue
        usual = sizes[places] * np.quantile(abs(gaps[peers]) / sizes[peers], 0.75, method="lower")
        far = abs(gaps[places]) > np.maximum(np.maximum(SPREADS * usual, slack[places]), LEAST_GAP)
        far &= distances[places] <= FAMILIAR * np.quantile(distances[peers], 0.75, method="lower")
        for place in places[far].tolist():
            if not is_accepted(examples[place].atoms):
                yield place, float(gaps[place])
