"""Dividing structures into training, calibration and test sets."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
from ase import Atoms

from ase_uq.data.example import is_accepted, loss_weights
from ase_uq.data.labels import as_example, as_frames
from ase_uq.data.suspects import isolated_conflicts, refuse
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.structures.electronic_state import is_free_atom
from ase_uq.structures.identity import structure_keys

TIME_BLOCKS = "time"
RUN_KEYS = ("split_group", "run")
"""The keys of ``info`` that tell calibration which frames belong to one run."""


def split(
    frames: Iterable[Atoms],
    fractions: Sequence[float] = (0.8, 0.1, 0.1),
    *,
    seed: int = 0,
    group_by: str | None = None,
) -> tuple[list[Atoms], ...]:
    """Split frames into one list for each fraction; together they hold every frame once.

    By default the split is random, and copies of one structure stay together. ``group_by`` names
    an ``info`` key whose groups (independent runs, say) are kept whole, or is ``"time"`` for
    consecutive blocks in the order given. Frames that are split by a key get its value under
    ``info["split_group"]`` too, so that calibration counts the groups and not the frames.

    >>> frames = [Atoms("H2", [(0, 0, 0), (0, 0, 0.7 + i / 50)]) for i in range(10)]
    >>> [len(part) for part in split(frames, (0.6, 0.2, 0.2), group_by="time")]
    [6, 2, 2]
    """
    frames = as_frames(frames, "input")
    shares = np.array(fractions, dtype=float)
    if shares.ndim != 1 or not (shares >= 0).all() or not abs(shares.sum() - 1) < 1e-6:
        raise InputError(f"fractions must not be negative and must add up to 1, not {fractions}")
    groups = _groups(frames, group_by)
    if group_by != TIME_BLOCKS:
        groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    if group_by is None and looks_like_time_series(frames):
        warnings.warn(
            "these frames look like a time series, and a random split speaks only for frames of "
            "the same trajectory. For bars that hold in a new run, split by independent runs "
            "(group_by='KEY') or by time blocks (group_by='time')",
            AseUqWarning,
            stacklevel=2,
        )
    wanted = np.count_nonzero(shares)
    if len(groups) < wanted:
        what = f"values of {group_by!r}" if group_by not in (None, TIME_BLOCKS) else "structures"
        raise InputError(f"{len(groups)} distinct {what} cannot fill {wanted} sets")
    for atoms in frames if group_by not in (None, TIME_BLOCKS) else ():
        atoms.info[RUN_KEYS[0]] = f"{group_by}={atoms.info[group_by]}"
    totals = np.cumsum([0, *map(len, groups)])
    parts = []
    start = 0
    for share, target in zip(shares, np.cumsum(shares) * len(frames), strict=True):
        stop = start
        if share:
            wanted -= 1
            stop = int(np.clip(np.abs(totals - target).argmin(), start + 1, len(groups) - wanted))
        parts.append([frames[index] for group in groups[start:stop] for index in group])
        start = stop
    return tuple(parts)


def split_isolated_atoms(frames: Iterable[Atoms]) -> tuple[list[Atoms], dict[str, float]]:
    """Take out the isolated atoms. Return the other frames, and ``reference_energies``.

    >>> from ase_uq import read_dataset
    >>> split_isolated_atoms(read_dataset([Atoms("H", info={"energy": -13.6})]))
    ([], {'H': -13.6})
    """
    frames = as_frames(frames, "input")
    lone = {
        index: as_example(atoms)
        for index, atoms in enumerate(frames)
        if is_free_atom(atoms) and loss_weights(atoms)[0]
    }
    doubted = {index: own for index, own in lone.items() if not is_accepted(own.atoms)}
    refuse(isolated_conflicts(doubted), frames)
    # Of several states of an atom, the lowest is its ground state.
    highest_first = sorted(lone.values(), key=lambda own: -own.energy)
    energies = dict.fromkeys((own.atoms.symbols[0] for own in lone.values()), 0.0)
    energies |= {own.atoms.symbols[0]: own.energy for own in highest_first}
    return [atoms for atoms in frames if not is_free_atom(atoms)], energies


def looks_like_time_series(frames: Sequence[Atoms]) -> bool:
    """Tell whether neighbouring frames are much closer to each other than distant ones are."""
    if len(frames) < 20:
        return False
    rng = np.random.default_rng(0)
    near: list[float] = []
    far: list[float] = []
    for index, other in rng.integers(len(frames) - 1, size=(200, 2)).tolist():
        here = frames[index]
        for shifts, there in ((near, frames[index + 1]), (far, frames[other])):
            alike = np.array_equal(here.numbers, there.numbers)
            shifts.append(np.median(abs(here.positions - there.positions)) if alike else np.inf)
    return bool(np.median(near) < 0.5 * np.median(far))


def _groups(frames: list[Atoms], group_by: str | None) -> list[list[int]]:
    names: list[Hashable]
    if group_by in (None, TIME_BLOCKS):
        names = structure_keys(frames).tolist()
    else:
        for index, atoms in enumerate(frames):
            if group_by not in atoms.info:
                keys = ", ".join(map(str, atoms.info)) or "none"
                raise InputError(f"frame {index} has no info key {group_by!r} (its keys: {keys})")
        names = [str(atoms.info[group_by]) for atoms in frames]
    groups = defaultdict(list)
    for index, name in enumerate(names):
        groups[name].append(index)
    return list(groups.values())
