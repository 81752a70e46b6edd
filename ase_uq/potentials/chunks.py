"""Running a potential over many structures, a chunk at a time."""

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
T = TypeVar("T")
F = TypeVar("F")


def in_chunks(frames: Iterable[Atoms]) -> Iterator[tuple[int, list[Atoms]]]:
    """Yield lists of a few thousand atoms, each with the index of its first frame."""
    chunk: list[Atoms] = []
    start = count = 0
    for atoms in frames:
        chunk.append(atoms)
        if (count := count + len(atoms)) >= CHUNK_ATOMS:
            yield start, chunk
            chunk, start, count = [], start + len(chunk), 0
    if chunk:
        yield start, chunk


def atom_rows(frames: Sequence[Atoms]) -> list[slice]:
    """Return where each frame's atoms lie in an array (A, ...) of them all."""
    ends = itertools.accumulate(map(len, frames), initial=0)
    return [slice(*own) for own in itertools.pairwise(ends)]


def naming_frames(
    compute: Callable[[Sequence[F]], T], frames: Sequence[F], role: str, indices: Iterable[int]
) -> T:
    """Return ``compute(frames)``. An error names the frame, by its entry in ``indices``."""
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
    """Yield each frame's latents (N, D)."""

    def compute(chunk: Sequence[Atoms]) -> list[np.ndarray]:
        return [finite(own, "latents") for own in potential.all_latents(chunk)]

    for first, chunk in in_chunks(shown(frames, "embedding")):
        yield from naming_frames(compute, chunk, role, itertools.count(start + first))


def finite(values: T, name: str) -> T:
    if not np.isfinite(np.asarray(values)).all():
        raise InputError(f"the potential gives NaN or infinite {name}")
    return values


def shown(items: Sequence[T], what: str) -> Iterable[T]:
    """Show a progress bar on a terminal, once the work has taken a while."""
    return tqdm(items, what, disable=None, leave=False, delay=2)
