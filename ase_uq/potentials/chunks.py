"""Helpers for running a potential over many structures.

They split the work into chunks that fit in memory, show progress, and make an error say which
structure caused it.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from ase import Atoms
from tqdm import tqdm

from ase_uq.data.labels import naming
from ase_uq.errors import InputError
from ase_uq.potentials.base import Potential

CHUNK_ATOMS = 8192
"""A chunk is closed once it has this many atoms. This bounds the memory of one batch."""
T = TypeVar("T")
F = TypeVar("F")


def in_chunks(frames: Iterable[Atoms]) -> Iterator[tuple[int, list[Atoms]]]:
    """Yield lists of about `CHUNK_ATOMS` atoms, each with the index of its first frame."""
    chunk: list[Atoms] = []
    start = 0
    atom_count = 0
    for atoms in frames:
        chunk.append(atoms)
        atom_count += len(atoms)
        if atom_count >= CHUNK_ATOMS:
            yield start, chunk
            start += len(chunk)
            chunk = []
            atom_count = 0
    if chunk:
        yield start, chunk


def atom_rows(frames: Sequence[Atoms]) -> list[slice]:
    """Return the rows that each frame takes in an array over the atoms of all frames."""
    ends = itertools.accumulate(map(len, frames), initial=0)
    return [slice(start, stop) for start, stop in itertools.pairwise(ends)]


def naming_frames(
    compute: Callable[[Sequence[F]], T], frames: Sequence[F], role: str, indices: Iterable[int]
) -> T:
    """Return ``compute(frames)``, and make an `InputError` say which frame caused it.

    ``role`` names the data set, such as "training", and ``indices`` number the frames in it.
    """
    try:
        return compute(frames)
    except InputError:
        for index, frame in zip(indices, frames, strict=False):  # one by one, to find it
            with naming(f"{role} frame {index}".lstrip()):
                compute([frame])
        raise


def checked_latents(
    potential: Potential, frames: Sequence[Atoms], role: str, start: int = 0
) -> Iterator[np.ndarray]:
    """Yield each frame's latents (atoms, components), and refuse any that are not finite.

    The latents are the vectors that describe the atoms for the error bars. An error names the data
    set by ``role``, and counts the frames from ``start``.
    """

    def compute(chunk: Sequence[Atoms]) -> list[np.ndarray]:
        return [finite(latents, "latents") for latents in potential.all_latents(chunk)]

    for first, chunk in in_chunks(shown(frames, "embedding")):
        yield from naming_frames(compute, chunk, role, itertools.count(start + first))


def finite(values: T, name: str) -> T:
    """Return the values, or raise an `InputError` that names them if any is NaN or infinite."""
    if not np.isfinite(np.asarray(values)).all():
        raise InputError(f"the potential gives NaN or infinite {name}")
    return values


def shown(items: Sequence[T], what: str) -> Iterable[T]:
    """Iterate with a progress bar titled ``what``, which appears on a terminal after 2 s."""
    return tqdm(items, what, disable=None, leave=False, delay=2)
