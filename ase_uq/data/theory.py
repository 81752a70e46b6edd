"""Finding frames from two levels of theory, which no potential can fit together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

from ase_uq.data.composition import unexplained
from ase_uq.data.example import loss_weights
from ase_uq.errors import InputError
from ase_uq.structures.electronic_state import electronic_state
from ase_uq.structures.neighbors import find_pairs

ANY = "any"
MIX_ACCEPTED = "mixed_theory"
"""The ``info`` key by which a frame remembers that it was read with ``theory="any"``."""
THEORY_KEYS = {
    **dict.fromkeys(("level_of_theory", "theory"), "level"),
    **dict.fromkeys(("xc_functional", "xc", "functional"), "functional"),
    **dict.fromkeys(("basis", "basis_set"), "basis"),
    "head": "head",
}
OTHER_ZERO, SMALLEST_GAP = 20.0, 0.05
"""eV for each atom. No chemistry puts a frame the first of these away from a fit by element."""
BY_CHANCE = 1e-3
"""A gap counts only if the clean frames of all formulas would show one so seldom."""
COLLISION_FORCE = 50.0
"""eV/Å. Atoms that are pressed together so hard can have any energy, as in a dimer scan."""
_REMEDY = "or accept the mix with theory='any' in read_dataset (--theory any)"
_FEWEST, _SAMPLE, _REACH = 3, 30, 4.0


def stated_levels(atoms: Atoms) -> dict[str, str]:
    """Return what the frame's keys say of its level of theory."""
    pairs = ((str(key).lower(), value) for key, value in atoms.info.items())
    return {THEORY_KEYS[key]: str(value).strip() for key, value in pairs if key in THEORY_KEYS}


def of_level(frames: Sequence[Atoms], level: str) -> list[Atoms]:
    """Return the frames that state this level, or each part of one like ``PBE/def2-SVP``."""
    stated = [set(map(str.casefold, stated_levels(atoms).values())) for atoms in frames]
    whole, pairs = level.casefold(), zip(frames, stated, strict=True)
    kept = [atoms for atoms, own in pairs if whole in own or own.issuperset(whole.split("/"))]
    if not kept:
        found = ", ".join(sorted(set().union(*stated))) or "none"
        raise InputError(f"no frame states the level of theory {level!r} (levels found: {found})")
    return kept


def mixture(frames: Sequence[Atoms]) -> str | None:
    """Return why frames from `read_dataset` seem to be of two levels, or None if they do not."""
    return _stated_mixture(frames) or _unstated_mixture(frames)


def accept_mixture(frames: Sequence[Atoms]) -> None:
    """Mark frames that were read with ``theory="any"``, so that no later step refuses them."""
    mixed = mixture(frames)
    for atoms in frames:
        if mixed or stated_levels(atoms):
            atoms.info[MIX_ACCEPTED] = True


def check_one_level(
    frames: Sequence[Atoms], known: Mapping[str, str] | None = None, by_energy: bool = False
) -> dict[str, str]:
    """Refuse frames that state two levels, or another than the ``known`` one; return the level.

    ``by_energy`` also refuses a mix that shows only in the energies.
    """
    frames = [atoms for atoms in frames if not atoms.info.get(MIX_ACCEPTED)]
    level = {key: own for atoms in frames for key, own in stated_levels(atoms).items()}
    reason = _stated_mixture(frames)
    for key, value in (known or {}).items():
        if not reason and level.setdefault(key, value).upper() != value.upper():
            reason = (
                f"the frames are from another level of theory than the model's training data (the "
                f"{key} is {level[key]}, against {value}); use one level, {_REMEDY}"
            )
    if by_energy and all(isinstance(atoms.calc, SinglePointCalculator) for atoms in frames):
        reason = reason or _unstated_mixture(frames)
    if reason:
        raise InputError(reason)
    return level


def _stated_mixture(frames: Sequence[Atoms]) -> str | None:
    counts = defaultdict[str, Counter[str]](Counter)
    for atoms in frames:
        for key, value in stated_levels(atoms).items():
            counts[key][value.upper()] += 1
    for key, levels in counts.items():
        if len(levels) > 1:
            listed = ", ".join(f"{level} in {count}" for level, count in levels.most_common(5))
            return (
                f"the frames are from more than one level of theory (the {key} is {listed}); "
                f"choose one with theory= (--theory), as in PBE or PBE/def2-SVP, {_REMEDY}"
            )
    return None


def _unstated_mixture(frames: Sequence[Atoms]) -> str | None:
    results: list[dict] = [atoms.calc.results if atoms.calc else {} for atoms in frames]
    labelled = [
        index
        for index, own in enumerate(results)
        if "energy" in own
        and loss_weights(frames[index])[0]
        and np.max(np.abs(own.get("forces", 0))) < COLLISION_FORCE
    ]
    if sign := _other_zero(frames, labelled) or _two_ladders(frames, labelled):
        return (
            f"the frames seem to be from two levels of theory or two units: {sign}. "
            f"Read the two kinds apart, {_REMEDY}"
        )
    return None


def _energies(frames: Sequence[Atoms], indices: Sequence[int]) -> np.ndarray:
    return np.array([frames[index].calc.results["energy"] for index in indices])


def _other_zero(frames: Sequence[Atoms], indices: list[int]) -> str | None:
    """All-electron beside pseudopotential energies, say. One or two such frames are outliers."""
    indices = indices[:: 1 + len(indices) // 5000]
    if len(indices) < 2 * _FEWEST:
        return None
    numbers, energies = [frames[index].numbers for index in indices], _energies(frames, indices)
    left = unexplained(numbers, energies) / [len(own) for own in numbers]
    gaps = abs(left - np.median(left))
    if np.sum(gaps > OTHER_ZERO) < _FEWEST:
        return None
    worst = gaps.argmax()
    return f"the energy of frame {indices[worst]} is {gaps[worst]:.0f} eV an atom off the others"


def _two_ladders(frames: Sequence[Atoms], indices: list[int]) -> str | None:
    """Look for a formula whose energies fall in two far groups, though the structures are alike."""
    formulas = defaultdict(list)
    for index in indices:
        formulas[np.sort(frames[index].numbers).tobytes()].append(index)
    judged = [own for own in formulas.values() if len(own) >= 2 * _FEWEST]
    for members in judged:
        energies = _energies(frames, members) / len(frames[members[0]])
        order = np.array(members)[np.argsort(energies)]
        energies.sort()
        cut = _FEWEST + int(np.diff(energies)[_FEWEST - 1 : 1 - _FEWEST].argmax())
        gap, parts = energies[cut] - energies[cut - 1], np.split(order, [cut])
        if gap < max(SMALLEST_GAP, 8 * energies[:cut].std(), 8 * energies[cut:].std()):
            continue
        # A few evenly drawn energies leave a gap of this share of their range so often.
        chance = (1 - gap / np.ptp(energies)) ** (len(energies) - 2)
        if chance * len(judged) > BY_CHANCE:
            continue
        low, high = ([frames[i] for i in part[:: 1 + len(part) // _SAMPLE]] for part in parts)
        if electronic_state(low[0]) == electronic_state(high[0]) and _alike(low, high):
            return (
                f"{low[0].get_chemical_formula()} has like structures in two groups that lie "
                f"{gap * len(low[0]):.3g} eV apart (frames {parts[0][0]} and {parts[1][0]}, say)"
            )
    return None


def closeness(atoms: Atoms) -> np.ndarray:
    """Return (6 N,): how close the closest pairs are. Like structures of a formula agree in it."""
    pairs = find_pairs(atoms, _REACH)
    terms = np.sqrt(atoms.numbers[pairs.ends].prod(axis=1)) * (_REACH / pairs.distances() - 1)
    return -np.sort(-np.pad(terms, (0, 6 * len(atoms))))[: 6 * len(atoms)]


def _alike(first: list[Atoms], second: list[Atoms]) -> bool:
    """Tell whether a structure is about as near to the other group as the looser group is wide."""
    rows = [closeness(atoms) for atoms in (*first, *second)]
    gaps = np.array([np.linalg.norm(np.array(rows) - row, axis=1) for row in rows])
    np.fill_diagonal(gaps, np.inf)
    side = np.arange(len(rows)) < len(first)
    same = side[:, None] == side
    own, other = (gaps.min(axis=1, where=mask, initial=np.inf) for mask in (same, ~same))
    usual = max(np.median(own[side]), np.median(own[~side]))
    return bool(np.median(other) <= 1.25 * usual + 1e-6)
