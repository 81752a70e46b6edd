"""Finding frames from two levels of theory, which no potential can fit together.

A mix shows in one of two ways. The frames may state different levels in their ``info``. Or their
energies may have different zeros, which shows even if nothing is stated.

A "statement" is what one frame or model says of its level, as a dictionary from an aspect, such as
"functional", "basis" or "U of Fe", to its value. Earlier releases stored shorter names, without U.
A statement from the present readers of codes is called "full". It also holds the former name, if
that differs.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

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
"""The value of ``theory=`` that accepts frames of all levels together."""
MIX_ACCEPTED = "mixed_theory"
"""The ``info`` key by which a frame remembers that it was read with ``theory="any"``."""
THEORY_KEYS = {
    **dict.fromkeys(("level_of_theory", "theory"), "level"),
    **dict.fromkeys(("xc_functional", "xc", "functional"), "functional"),
    **dict.fromkeys(("basis", "basis_set"), "basis"),
    "dispersion_scheme": "dispersion",
    # A model that was trained on several levels has one output head for each.
    "head": "head",
}
"""The aspect of the level that each key of ``info``, in lower case, states."""
LEVEL_KEYS = (*THEORY_KEYS, HUBBARD, FORMER)
"""All keys of ``info`` that describe the level."""
_U_PREFIX = "U of "
"""With an element's symbol after it, this names the aspect that holds that element's Hubbard U."""
_REMEDY = "or accept the mix with theory='any' in read_dataset (--theory any)"
_LEVELS_SHOWN = 5
"""The most levels that a message lists."""


@dataclass(frozen=True)
class MixtureTest:
    """When energies show two levels of theory. A value without a stated reason was set by hand."""

    collision_force: float = 50.0
    """eV/Å. Atoms that are pressed together so hard can have any energy, as in a dimer scan."""
    fewest_frames: int = 3
    """The fewest frames that make a second level. One or two are outliers."""
    other_zero: float = 20.0
    """eV per atom. No chemistry puts a frame this far from a fit of one energy for each element."""
    most_fitted_frames: int = 5000
    """The most frames in that fit, which bounds its cost."""
    smallest_gap: float = 0.05
    """eV per atom that must lie between two groups of energies of one formula."""
    gap_deviations: float = 8
    """The gap must also be this many standard deviations of either group."""
    significance: float = 1e-3
    """A gap counts only if clean data would show one in any formula with this probability."""
    most_compared_frames: int = 30
    """The most structures of each group whose geometries are compared."""
    descriptor_cutoff: float = 4.0
    """Å within which pairs of atoms enter the `pair_descriptor`."""
    descriptor_pairs_per_atom: int = 6
    """How many of the closest pairs the descriptor keeps, for each atom."""
    alike_factor: float = 1.25
    """Two groups are alike if they lie at most this many times their inner spacing apart."""
    alike_margin: float = 1e-6
    """This is added to that distance, so that groups of equal structures are alike."""


MIXTURE_TEST = MixtureTest()


def stated_levels(atoms: Atoms) -> dict[str, str]:
    """Return what the frame's keys say of its level of theory."""
    entries = ((str(key).lower(), value) for key, value in atoms.info.items())
    return {THEORY_KEYS[key]: str(value).strip() for key, value in entries if key in THEORY_KEYS}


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
    statements = _with_shared_u([_statement(atoms) for atoms in frames])
    return _stated_mixture(statements) or _unstated_mixture(frames)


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

    ``known`` is the level of a model's training data. ``by_energy`` also refuses a mix that shows
    only in the energies.
    """
    frames = [atoms for atoms in frames if not atoms.info.get(MIX_ACCEPTED)]
    *statements, model_level = _with_shared_u([*map(_statement, frames), dict(known or {})])
    full = list(filter(_is_full, statements))
    # The full statements come last, so that their names are the ones that are kept.
    data_level = {key: value for stated in (*statements, *full) for key, value in stated.items()}
    reason = (
        _stated_mixture(full)
        or _stated_mixture(_by_former_names(statements))
        or _conflict_with_model(data_level, model_level)
    )
    if by_energy and all(isinstance(atoms.calc, SinglePointCalculator) for atoms in frames):
        reason = reason or _unstated_mixture(frames)
    if reason:
        raise InputError(reason)
    if _is_full(model_level) and not full:
        return data_level | model_level
    return model_level | data_level


def _conflict_with_model(data_level: dict[str, str], model_level: dict[str, str]) -> str | None:
    """Return how the level of new frames differs from a model's, or None if it does not."""
    new, old = _by_former_names([data_level, model_level])
    for key in sorted(new.keys() & old.keys() - {FORMER}, key=str.casefold):
        if comparable(new[key]) != comparable(old[key]):
            return (
                f"the frames are from another level of theory than the model's training data (the "
                f"{key} is {data_level[key]}, against {model_level[key]}); use one level, {_REMEDY}"
            )
    return None


def _statement(atoms: Atoms) -> dict[str, str]:
    """Return the frame's `stated_levels`, with its former name and the U of each element."""
    stated = stated_levels(atoms)
    if FORMER in atoms.info:
        stated[FORMER] = str(atoms.info[FORMER])
    listed = atoms.info.get(HUBBARD)
    if isinstance(listed, str) and "functional" in stated:
        for number in np.unique(atoms.numbers):
            element = chemical_symbols[number]
            values = re.findall(rf"\b{element}:(\S+)", listed)
            stated[_U_PREFIX + element] = " and ".join(values) or "0"
    return stated


def _is_full(stated: Mapping[str, str]) -> bool:
    """Tell a level that a reader has named in full from one that an earlier release has stored."""
    return FORMER in stated or any(key.startswith(_U_PREFIX) for key in stated)


def _with_shared_u(statements: list[dict[str, str]]) -> list[dict[str, str]]:
    """Count a frame as +U beside those that are, if it has none of the elements that have a U.

    A U on iron changes nothing in a frame without iron, so PBE and PBE+U are one level there.
    """
    nonzero_u_keys = set()
    names_with_u = {}
    for stated in statements:
        keys = {key for key, u in stated.items() if key.startswith(_U_PREFIX) and u != "0"}
        if keys:
            nonzero_u_keys |= keys
            names_with_u[stated["functional"].replace("+U", "")] = stated["functional"]
    renamed = []
    for stated in statements:
        has_counterpart = stated.get("functional") in names_with_u
        if has_counterpart and _is_full(stated) and nonzero_u_keys.isdisjoint(stated):
            functional = stated["functional"]
            renamed.append({FORMER: functional} | stated | {"functional": names_with_u[functional]})
        else:
            renamed.append(stated)
    return renamed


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
    """Return a message if the statements give two values for some aspect of the level."""
    counts = defaultdict[str, Counter[str]](Counter)
    spellings: dict[str, str] = {}
    for stated in statements:
        for key, value in stated.items():
            if key != FORMER:
                first_spelling = spellings.setdefault(comparable(value), value)
                counts[key][first_spelling] += 1
    for key, levels in counts.items():
        if len(levels) > 1:
            commonest = levels.most_common(_LEVELS_SHOWN)
            listed = ", ".join(f"{level} in {count}" for level, count in commonest)
            return (
                f"the frames are from more than one level of theory (the {key} is {listed}); "
                f"choose one with theory= (--theory), as in PBE or PBE/def2-SVP, {_REMEDY}"
            )
    return None


def _unstated_mixture(frames: Sequence[Atoms]) -> str | None:
    """Return a message if the energies alone show two levels of theory or two units."""
    results: list[dict] = [atoms.calc.results if atoms.calc else {} for atoms in frames]
    labelled = [
        index
        for index, labels in enumerate(results)
        if "energy" in labels
        and loss_weights(frames[index])[0]
        and np.max(np.abs(labels.get("forces", 0))) < MIXTURE_TEST.collision_force
    ]
    evidence = _different_energy_zero(frames, labelled) or _two_energy_groups(frames, labelled)
    if evidence:
        return (
            f"the frames seem to be from two levels of theory or two units: {evidence}. "
            f"Read the two kinds apart, {_REMEDY}"
        )
    return None


def _energies(frames: Sequence[Atoms], indices: Sequence[int]) -> np.ndarray:
    return np.array([frames[index].calc.results["energy"] for index in indices])


def _different_energy_zero(frames: Sequence[Atoms], indices: list[int]) -> str | None:
    """Look for frames with another zero of energy, such as all-electron among pseudopotential."""
    indices = indices[:: 1 + len(indices) // MIXTURE_TEST.most_fitted_frames]
    if len(indices) < 2 * MIXTURE_TEST.fewest_frames:
        return None
    numbers = [frames[index].numbers for index in indices]
    energies = _energies(frames, indices)
    residuals = unexplained(numbers, energies) / [len(elements) for elements in numbers]
    gaps = abs(residuals - np.median(residuals))
    if np.sum(gaps > MIXTURE_TEST.other_zero) < MIXTURE_TEST.fewest_frames:
        return None
    worst = gaps.argmax()
    return f"the energy of frame {indices[worst]} is {gaps[worst]:.0f} eV an atom off the others"


def _two_energy_groups(frames: Sequence[Atoms], indices: list[int]) -> str | None:
    """Look for a formula whose energies fall in two far groups, though the structures are alike."""
    fewest = MIXTURE_TEST.fewest_frames
    formulas = defaultdict(list)
    for index in indices:
        formulas[np.sort(frames[index].numbers).tobytes()].append(index)
    judged = [members for members in formulas.values() if len(members) >= 2 * fewest]
    for members in judged:
        energies = _energies(frames, members) / len(frames[members[0]])
        order = np.array(members)[np.argsort(energies)]
        energies.sort()
        # The widest gap that leaves enough frames on either side divides the two groups.
        cut = fewest + int(np.diff(energies)[fewest - 1 : 1 - fewest].argmax())
        gap = energies[cut] - energies[cut - 1]
        spread = max(energies[:cut].std(), energies[cut:].std())
        if gap < max(MIXTURE_TEST.smallest_gap, MIXTURE_TEST.gap_deviations * spread):
            continue
        # This is the probability that uniformly drawn energies leave such a share of their range.
        chance = (1 - gap / np.ptp(energies)) ** (len(energies) - 2)
        if chance * len(judged) > MIXTURE_TEST.significance:
            continue
        low = _sample(frames, order[:cut])
        high = _sample(frames, order[cut:])
        if electronic_state(low[0]) == electronic_state(high[0]) and _are_alike(low, high):
            return (
                f"{low[0].get_chemical_formula()} has like structures in two groups that lie "
                f"{gap * len(low[0]):.3g} eV apart (frames {order[0]} and {order[cut]}, say)"
            )
    return None


def _sample(frames: Sequence[Atoms], indices: np.ndarray) -> list[Atoms]:
    """Return a few of the frames with these indices, evenly spaced and starting with the first."""
    stride = 1 + len(indices) // MIXTURE_TEST.most_compared_frames
    return [frames[index] for index in indices[::stride]]


def pair_descriptor(atoms: Atoms) -> np.ndarray:
    """Return a vector in which similar structures of one formula agree, whatever the atom order.

    It holds the largest values of √(Z_i Z_j) (cutoff / r_ij - 1), sorted and padded with zeros.
    """
    cutoff = MIXTURE_TEST.descriptor_cutoff
    length = MIXTURE_TEST.descriptor_pairs_per_atom * len(atoms)
    pairs = find_pairs(atoms, cutoff)
    terms = np.sqrt(atoms.numbers[pairs.ends].prod(axis=1)) * (cutoff / pairs.distances() - 1)
    return -np.sort(-np.pad(terms, (0, length)))[:length]


def _are_alike(first: list[Atoms], second: list[Atoms]) -> bool:
    """Tell whether structures lie about as near to the other group as to others in their group."""
    descriptors = np.array([pair_descriptor(atoms) for atoms in (*first, *second)])
    distances = np.array([np.linalg.norm(descriptors - row, axis=1) for row in descriptors])
    np.fill_diagonal(distances, np.inf)
    in_first = np.arange(len(descriptors)) < len(first)
    same_group = in_first[:, None] == in_first
    within = distances.min(axis=1, where=same_group, initial=np.inf)
    between = distances.min(axis=1, where=~same_group, initial=np.inf)
    spacing = max(np.median(within[in_first]), np.median(within[~in_first]))
    limit = MIXTURE_TEST.alike_factor * spacing + MIXTURE_TEST.alike_margin
    return bool(np.median(between) <= limit)
