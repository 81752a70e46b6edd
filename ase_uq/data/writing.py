"""Writing structures with their results, so that ASE reads back the error bars too.

Frames are appended one at a time, in a way that keeps the file readable if a run is interrupted.
The functions at the end repair a file that was cut inside a frame, so that a run can resume.
"""

from __future__ import annotations

import copy
import io
import json
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian, FixScaled
from ase.io.extxyz import key_val_dict_to_str, key_val_str_to_dict, write_extxyz
from ase.io.trajectory import Trajectory

from ase_uq.data.labels import with_results
from ase_uq.data.table import Table
from ase_uq.errors import InputError
from ase_uq.storage.files import PathLike, check_folder, replacing

Writer = Callable[[Atoms], None]
"""A function that appends one frame to a file."""
SUFFIXES = (".extxyz", ".xyz", ".traj", ".db", ".csv")
"""The formats that can hold error bars."""
_ASE_ARRAYS = ("numbers", "positions", "momenta", "masses", "tags")
"""The per-atom arrays that ASE stores by itself in a .traj or a .db."""


def check_writable(path: PathLike, suffixes: Collection[str] = SUFFIXES) -> None:
    """Raise `InputError` unless the folder exists and the format can hold error bars."""
    if Path(path).suffix not in suffixes:
        raise InputError(f"cannot write {path}: its name must end in {', '.join(suffixes)}")
    check_folder(path)


@contextmanager
def frame_writer(path: PathLike, append: bool = False, live: bool = True) -> Iterator[Writer]:
    """Yield a function that writes one frame. If ``live``, the file is readable after every call.

    An earlier file is replaced only once the first frame is safely on disk. Only extxyz keeps
    custom per-atom arrays. In a .traj they go to ``info``, and in a .db to the row's ``data``.
    """
    check_writable(path)
    path = Path(path).expanduser().absolute()
    with ExitStack() as stack:
        append_frame = stack.enter_context(_appending(path, live)) if append else None

        def write(atoms: Atoms) -> None:
            nonlocal append_frame
            if append_frame is not None:
                append_frame(atoms)
                return
            with replacing(path) as scratch:
                with _appending(scratch, live) as write_first:
                    write_first(atoms)
                if path.suffix == ".db":  # SQLite would play a killed run's journal into this file
                    Path(f"{path.resolve()}-journal").unlink(missing_ok=True)
            append_frame = stack.enter_context(_appending(path, live))

        yield write


@contextmanager
def _appending(path: Path, live: bool) -> Iterator[Writer]:
    """Open a file in the format of its suffix, and yield a function that appends one frame."""
    from ase.db import connect

    if path.suffix == ".traj":
        # A frame counts once the header says so, which is its last write. ASE's ``close``
        # would count what an interrupt has left of one, so only the file is closed.
        trajectory = Trajectory(path, "a")
        with closing(trajectory.backend.fd):
            yield lambda atoms: trajectory.write(_arrays_in_info(atoms))
    elif path.suffix == ".db":
        database = connect(path, use_lock_file=False)

        def write_row(atoms: Atoms) -> None:
            database.write(atoms, _searchable(atoms.info), data=_arrays_in_info(atoms).info)

        with nullcontext() if live else database:  # one transaction is many times faster
            yield write_row
    elif path.suffix == ".csv":
        table = Table(path)
        with path.open("ab", buffering=0) as stream:
            yield lambda atoms: _write_whole(stream, table.text(atoms))
        table.complete_heading()
    else:
        with path.open("ab", buffering=0) as stream:
            yield lambda atoms: _write_whole(stream, _as_extxyz(atoms))


def _write_whole(stream: io.FileIO, text: str) -> None:
    """Append all of the text or none, so that neither Ctrl-C nor a full disk leaves half of it."""
    size = stream.seek(0, os.SEEK_END)
    content = text.encode(errors="replace")
    try:
        while content:
            content = content[stream.write(content) :]
    except BaseException:
        stream.truncate(size)
        raise


def unwritable_constraints(atoms: Atoms) -> list[str]:
    """Return the names of the constraints that an extxyz cannot hold."""
    return [
        type(constraint).__name__
        for constraint in atoms.constraints
        if _fixed_axes(constraint, atoms) is None
    ]


def _fixed_axes(constraint: Any, atoms: Atoms) -> np.ndarray | None:
    """Return the mask (3,) of Cartesian axes that a constraint fixes, or None if it does more."""
    if isinstance(constraint, FixAtoms):
        return np.ones(3, dtype=bool)
    if isinstance(constraint, FixScaled):  # a POSCAR's flags are along the cell's vectors
        moving = atoms.cell.array[~constraint.mask].any(axis=0)
        return ~moving if moving.sum() == np.sum(~constraint.mask) else None
    return constraint.mask if isinstance(constraint, FixCartesian) else None


def _as_extxyz(atoms: Atoms) -> str:
    """Return the text of one frame. Constraints that the format cannot hold are left out."""
    frame = copy.copy(atoms)
    if not all(isinstance(constraint, FixAtoms) for constraint in atoms.constraints):
        fixed = np.zeros((len(atoms), 3), dtype=bool)
        for constraint in atoms.constraints:
            axes = _fixed_axes(constraint, atoms)
            if axes is not None:
                fixed[constraint.index] |= axes
        frame.constraints = [FixCartesian(i, fixed[i]) for i in np.flatnonzero(fixed.any(axis=1))]
    frame.info = {
        str(key).replace("=", "\\="): _as_xyz_value(value) for key, value in atoms.info.items()
    }
    stream = io.StringIO()
    write_extxyz(stream, frame)
    return stream.getvalue()


def _as_xyz_value(value: Any) -> Any:
    """Return a value of ``info`` in a form that ASE reads back unchanged from an extxyz."""
    if isinstance(value, dict):  # ASE drops one that holds arrays, such as ``adsorbate_info``
        with suppress(TypeError):
            return json.loads(json.dumps(value, default=np.ndarray.tolist))
    return _as_xyz_text(value) if isinstance(value, str) else value


@lru_cache(maxsize=1024)
def _as_xyz_text(text: str) -> str:
    """Return the text itself if ASE would read it back unchanged, and otherwise as JSON.

    For example, ASE reads back "007" as 7, and a line break would break the file.
    """
    with suppress(ValueError):
        back = key_val_str_to_dict(key_val_dict_to_str({"key": text}))
        if text.isprintable() and isinstance(back["key"], str) and back == {"key": text} and text:
            return text
    return "_JSON " + json.dumps(text).replace("\\", "\\\\")


def _searchable(info: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entries that an ASE database takes as key-value pairs."""
    from ase.db.core import check

    pairs = {}
    with warnings.catch_warnings(action="error"):
        for key, value in info.items():
            with suppress(ValueError, TypeError, UserWarning):
                check({key: value})
                pairs[key] = value
    return pairs


def write_structures(path: Path, frames: Sequence[Atoms]) -> None:
    """Replace a file by these frames, atomically. No frames leave it empty."""
    with replacing(path) as scratch:
        scratch.touch()
        if frames:
            with frame_writer(scratch) as write:
                for atoms in frames:
                    write(atoms)


def _arrays_in_info(atoms: Atoms) -> Atoms:
    """Return a copy with its custom per-atom arrays in ``info``, which a .traj or .db keeps."""
    frame = with_results(atoms, atoms.calc.results if atoms.calc else {})
    frame.info = {
        key: value.item() if isinstance(value, np.generic) else value
        for key, value in frame.info.items()
    }
    for name, values in atoms.arrays.items():
        if name not in _ASE_ARRAYS and not name.startswith("initial_"):
            frame.info[name] = values if values.dtype.kind in "biuf" else values.tolist()
    return frame


class WholePart(NamedTuple):
    """The complete frames at the start of a text file whose last frame was cut short."""

    frames: int
    """How many there are."""
    size: int
    """Their length in bytes."""


def before_torn_frame(path: Path) -> WholePart | None:
    """Return the complete part of an extxyz, or None if the file does not end inside a frame."""
    with path.open("rb") as stream:
        size = 0
        for frames, line in enumerate(stream):
            if not line.strip().isdigit():
                break  # not what `frame_writer` leaves, so reading it will say what is wrong
            frame = [line, *islice(stream, int(line) + 1)]
            if len(frame) < int(line) + 2 or not frame[-1].endswith(b"\n"):
                return WholePart(frames, size)
            size += sum(map(len, frame))
    return None


def drop_torn_frame(path: Path) -> None:
    """Cut a text file back to its last complete frame, since a kill can interrupt a long write."""
    if path.suffix == ".csv":
        rows, ending, _ = path.read_bytes().rpartition(b"\n")
        os.truncate(path, len(rows + ending))
    elif path.suffix.endswith("xyz"):
        whole = before_torn_frame(path)
        if whole is not None:
            os.truncate(path, whole.size)


def drop_last_frame(path: Path) -> None:
    """Take the last frame out of what `frame_writer` wrote. A file with no other is deleted."""
    from ase.db import connect

    if path.suffix == ".db":
        database = connect(path, use_lock_file=False)
        database.delete([next(database.select(sort="-id", limit=1)).id])
        is_empty = database.count() == 0
    elif path.suffix == ".traj":
        with replacing(path) as scratch, Trajectory(path) as old, Trajectory(scratch, "w") as new:
            kept_frames = len(old) - 1
            for index in range(kept_frames):
                new.write(old[index])
        is_empty = kept_frames == 0
    else:
        kept_bytes = _start_of_last_frame(path)
        os.truncate(path, kept_bytes)
        is_empty = kept_bytes == 0
    if is_empty:
        path.unlink()


def _start_of_last_frame(path: Path) -> int:
    """Return the offset in bytes at which the last frame of an extxyz begins."""
    start = 0
    end = 0
    with path.open("rb") as stream:
        for count_line in stream:
            start = end
            frame = [count_line, *islice(stream, int(count_line) + 1)]
            end += sum(map(len, frame))
    return start
