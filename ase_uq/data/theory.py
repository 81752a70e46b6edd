"""Finding frames from two levels of theory, which no potential can fit together."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.data import chemical_symbols

from ase_uq.data.composition import unexplained
from ase_uq.data.example import loss_weights
from ase_uq.data.level_names import FORMER, HUBBARD, comparable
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
    "dispersion_scheme": "dispersion",
    "head": "head",
}
LEVEL_KEYS = (*THEORY_KEYS, HUBBARD, FORMER)
"""All keys of ``info`` that describe the level."""
_U_OF = "U of "
OTHER_ZERO, SMALLEST_GAP = 20.0, 0.05
"""eV for each atom. No chemistry puts a frame the first of these away from a fit by element."""
BY_CHANCE = 1e-3
"""A gap counts only if the clean frames of all formulas would show one so seldom."""
COLLISION_FORCE = 50.0
"""eV/Å. Atoms that are pressed together so hard can have any energy, as in a dimer scan."""
_REMEDY = "or accept the mix with theory='any' in read_dataset (--theory any)"
_FEWEST = 3
_SAMPLE = 30
_REACH = 4.0


def stated_levels(atoms: Atoms) -> dict[str, str]:
    """Return what the frame's keys say of its level of theory."""
    pairs = ((str(key).lower(), value) for key, value in atoms.info.items())
    return {THEORY_KEYS[key]: str(value).strip() for key, value in pairs if key in THEORY_KEYS}


def of_level(frames: Sequence[Atoms], level: str) -> list[Atoms]:
    """Return the frames that state this level, or each part of one like ``PBE/def2-SVP``."""
    whole = comparable(level)
    parts = set(map(comparable, level.split("/")))
    stated = [set(map(comparable, stated_levels(atoms).values())) for atoms in frames]
    pairs = zip(frames, stated, strict=True)
    kept = [atoms for atoms, names in pairs if whole in names or names >= parts]
    if not kept:
        names = {name.lower() for atoms in frames for name in stated_levels(atoms).values()}
        found = ", ".join(sorted(names)) or "none"
        raise InputError(f"no frame states the level of theory {level!r} (levels found: {found})")
    return kept


def mixture(frames: Sequence[Atoms]) -> str | None:
    """Return why frames from `read_dataset` seem to be of two levels, or None if they do not."""
    return _stated_mixture(_with_shared_u(list(map(_statement, frames)))) or _unstated_mixture(
        frames
    )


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
    *statements, model = _with_shared_u([*map(_statement, frames), dict(known or {})])
    full = list(filter(_is_full, statements))
    level = {key: value for stated in (*statements, *full) for key, value in stated.items()}
    reason = _stated_mixture(full) or _stated_mixture(_by_former_names(statements))
    new, old = _by_former_names([level, model])
    for key in sorted(new.keys() & old.keys() - {FORMER}, key=str.casefold):
        if not reason and comparable(new[key]) != comparable(old[key]):
            reason = (
                f"the frames are from another level of theory than the model's training data (the "
                f"{key} is {level[key]}, against {model[key]}); use one level, {_REMEDY}"
            )
    level = level | model if _is_full(model) and not full else model | level
    if by_energy and all(isinstance(atoms.calc, SinglePointCalculator) for atoms in frames):
        reason = reason or _unstated_mixture(frames)
    if reason:
        raise InputError(reason)
    return level


def _statement(atoms: Atoms) -> dict[str, str]:
    """Return the frame's `stated_levels`, with its former name and the U of each element."""
    stated = stated_levels(atoms)
    if FORMER in atoms.info:
        stated[FORMER] = str(atoms.info[FORMER])
    listed = atoms.info.get(HUBBARD)
    if isinstance(listed, str) and "functional" in stated:
        for number in np.unique(atoms.numbers):
            element = chemical_symbols[number]
            stated[_U_OF + element] = " and ".join(re.findall(rf"\b{element}:(\S+)", listed)) or "0"
    return stated


def _is_full(stated: Mapping[str, str]) -> bool:
    """Tell a level that a reader has named in full from one that an earlier release has stored."""
    return FORMER in stated or any(key.startswith(_U_OF) for key in stated)


def _with_shared_u(statements: list[dict[str, str]]) -> list[dict[str, str]]:
    """Count a frame as +U beside those that are, if it has none of the elements that have a U."""
    corrected = set()
    names = {}
    for stated in statements:
        if keys := {key for key, u in stated.items() if key.startswith(_U_OF) and u != "0"}:
            corrected |= keys
            names[stated["functional"].replace("+U", "")] = stated["functional"]
    return [
        {FORMER: stated["functional"]} | stated | {"functional": names[stated["functional"]]}
        if stated.get("functional") in names and _is_full(stated) and corrected.isdisjoint(stated)
        else stated
        for stated in statements
    ]


def _by_former_names(statements: list[dict[str, str]]) -> list[dict[str, str]]:
    """Call levels by their former names, where a stored model or label still uses those."""
    stored = {
        comparable(stated["functional"])
        for stated in statements
        if "functional" in stated and not _is_full(stated)
    }
    return [
        stated | {"functional": stated[FORMER]}
        if FORMER in stated and comparable(stated[FORMER]) in stored
        else stated
        for stated in statements
    ]


def _stated_mixture(statements: Sequence[Mapping[str, str]]) -> str | None:
    counts = defaultdict[str, Counter[str]](Counter)
    spellings: dict[str, str] = {}
    for stated in statements:
        for key, value in stated.items():
            if key != FORMER:
                counts[key][spellings.setdefault(comparable(value), value)] += 1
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
    numbers = [frames[index].numbers for index in indices]
    energies = _energies(frames, indices)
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
        gap = energies[cut] - energies[cut - 1]
        parts = np.split(order, [cut])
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
