"""Dividing structures into training, calibration and test sets.

Error bars hold only if the calibration frames are independent of the training frames. So copies
of a structure stay together, and a random split of what looks like a trajectory gives a warning.
"""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from ase import Atoms

from ase_uq.data.example import is_accepted, loss_weights
from ase_uq.data.labels import as_example, as_frames
from ase_uq.data.suspects import isolated_conflicts, refuse
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.structures.electronic_state import is_neutral_atom
from ase_uq.structures.identity import structure_keys

TIME_BLOCKS = "time"
"""The value of ``group_by`` that asks for consecutive blocks of frames."""
RUN_KEYS = ("split_group", "run")
"""The keys of ``info`` that tell calibration which frames belong to one run."""
_SUM_TOLERANCE = 1e-6
"""How far the sum of the fractions may be from 1."""


@dataclass(frozen=True)
class TimeSeriesTest:
    """How frames are recognised as steps of a trajectory. The values were set by hand."""

    fewest_frames: int = 20
    """Fewer frames are never taken for a time series."""
    samples: int = 200
    """How many frames are compared, each with the next frame and with a random one."""
    displacement_ratio: float = 0.5
    """In a time series, the next frame is nearer than this share of the way to a random one."""


TIME_SERIES_TEST = TimeSeriesTest()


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
    if shares.ndim != 1 or not (shares >= 0).all() or not abs(shares.sum() - 1) < _SUM_TOLERANCE:
        raise InputError(f"fractions must not be negative and must add up to 1, not {fractions}")
    groups = _groups(frames, group_by)
    # Copies of a geometry, as in several charge states, would look like the steps of a run.
    is_series = group_by is None and looks_like_time_series([frames[rows[0]] for rows in groups])
    if group_by != TIME_BLOCKS:
        groups = [groups[index] for index in np.random.default_rng(seed).permutation(len(groups))]
    if is_series:
        warnings.warn(
            "these frames look like a time series, and a random split speaks only for frames of "
            "the same trajectory. For bars that hold in a new run, split by independent runs "
            "(group_by='KEY') or by time blocks (group_by='time')",
            AseUqWarning,
            stacklevel=2,
        )
    is_by_key = group_by not in (None, TIME_BLOCKS)
    set_count = np.count_nonzero(shares)
    if len(groups) < set_count:
        what = f"values of {group_by!r}" if is_by_key else "structures"
        raise InputError(f"{len(groups)} distinct {what} cannot fill {set_count} sets")
    if is_by_key:
        for atoms in frames:
            atoms.info[RUN_KEYS[0]] = f"{group_by}={atoms.info[group_by]}"
    return _divide_groups(frames, groups, shares)


def _divide_groups(
    frames: list[Atoms], groups: list[list[int]], shares: np.ndarray
) -> tuple[list[Atoms], ...]:
    """Give each set consecutive groups, as near to its share of the frames as possible.

    Each set whose share is not zero gets at least one group.
    """
    sets_left = np.count_nonzero(shares)
    totals = np.cumsum([0, *map(len, groups)])
    parts = []
    start = 0
    for share, target in zip(shares, np.cumsum(shares) * len(frames), strict=True):
        stop = start
        if share:
            sets_left -= 1
            nearest = np.abs(totals - target).argmin()
            stop = int(np.clip(nearest, start + 1, len(groups) - sets_left))
        parts.append([frames[index] for group in groups[start:stop] for index in group])
        start = stop
    return tuple(parts)


def split_isolated_atoms(frames: Iterable[Atoms]) -> tuple[list[Atoms], dict[str, float]]:
    """Take out the isolated neutral atoms. Return the other frames, and ``reference_energies``.

    >>> from ase_uq import read_dataset
    >>> split_isolated_atoms(read_dataset([Atoms("H", info={"energy": -13.6})]))
    ([], {'H': -13.6})
    """
    frames = as_frames(frames, "input")
    isolated = {
        index: as_example(atoms)
        for index, atoms in enumerate(frames)
        # The first weight is that of the energy, and is zero for a placeholder.
        if is_neutral_atom(atoms) and loss_weights(atoms)[0]
    }
    unchecked = {
        index: example for index, example in isolated.items() if not is_accepted(example.atoms)
    }
    refuse(isolated_conflicts(unchecked), frames)
    # Of several states of an atom, the lowest is its ground state.
    highest_first = sorted(isolated.values(), key=lambda example: -example.energy)
    energies = dict.fromkeys((example.atoms.symbols[0] for example in isolated.values()), 0.0)
    energies |= {example.atoms.symbols[0]: example.energy for example in highest_first}
    return [atoms for atoms in frames if not is_neutral_atom(atoms)], energies


def looks_like_time_series(frames: Sequence[Atoms]) -> bool:
    """Tell whether neighbouring frames are much closer to each other than distant ones are."""
    if len(frames) < TIME_SERIES_TEST.fewest_frames:
        return False
    rng = np.random.default_rng(0)
    samples = rng.integers(len(frames) - 1, size=(TIME_SERIES_TEST.samples, 2)).tolist()
    to_next = [_median_shift(frames[index], frames[index + 1]) for index, _ in samples]
    to_random = [_median_shift(frames[index], frames[other]) for index, other in samples]
    return bool(np.median(to_next) < TIME_SERIES_TEST.displacement_ratio * np.median(to_random))


def _median_shift(first: Atoms, second: Atoms) -> float:
    """Return the median change of a coordinate in Å, or infinity if the atoms are not the same."""
    if not np.array_equal(first.numbers, second.numbers):
        return np.inf
    return float(np.median(abs(first.positions - second.positions)))


def _groups(frames: list[Atoms], group_by: str | None) -> list[list[int]]:
    """Return the indices of the frames that must stay together, in order of first appearance."""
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
