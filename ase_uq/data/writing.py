"""Writing structures with their results, so that ASE reads back the error bars too."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from ase import Atoms
from ase.io.trajectory import Trajectory

from ase_uq.data.keys import without_labels
from ase_uq.data.labels import is_prediction, with_results
from ase_uq.errors import InputError
from ase_uq.files import PathLike, replacing

SUFFIXES = (".extxyz", ".xyz", ".traj", ".db")
_ASE_ARRAYS = ("numbers", "positions", "momenta", "masses", "tags")


def check_writable(path: PathLike, suffixes: Collection[str] = SUFFIXES) -> None:
    """Raise `InputError` unless the folder exists and the format can hold error bars."""
    if Path(path).suffix not in suffixes:
        raise InputError(f"cannot write {path}: its name must end in {', '.join(suffixes)}")
    if not Path(path).parent.is_dir():
        raise InputError(f"cannot write {path}: the folder {Path(path).parent} does not exist")


@contextmanager
def frame_writer(path: PathLike, append: bool = False) -> Iterator[Callable[[Atoms], None]]:
    """Yield a function that writes one frame. The file is readable after every call.

    Only extxyz keeps custom per-atom arrays. In a .traj they go to ``info``, and in a .db to the
    row's ``data``, with the rest of ``info``.
    """
    from ase.db import connect
    from ase.io.extxyz import write_extxyz

    check_writable(path)
    path = Path(path).absolute()
    if path.suffix == ".traj":
        with Trajectory(path, "a" if append else "w") as trajectory:
            yield lambda atoms: trajectory.write(_arrays_in_info(atoms))
    elif path.suffix == ".db":
        database = connect(path, append=append, use_lock_file=False)
        yield lambda atoms: database.write(atoms, data=_arrays_in_info(atoms).info)
    else:
        with path.open("a" if append else "w", encoding="utf-8") as stream:

            def write(atoms: Atoms) -> None:
                write_extxyz(stream, atoms)
                stream.flush()

            yield write


def write_trajectory(path: Path, frames: Sequence[Atoms]) -> None:
    """Write a .traj atomically. No frames means no file, since ASE cannot read an empty one."""
    if not frames:
        path.unlink(missing_ok=True)
        return
    with replacing(path) as scratch, Trajectory(scratch, "w") as trajectory:
        for atoms in frames:
            trajectory.write(atoms)


def _arrays_in_info(atoms: Atoms) -> Atoms:
    copy = with_results(atoms, atoms.calc.results if atoms.calc else {})
    for name, values in atoms.arrays.items():
        if name not in _ASE_ARRAYS and not name.startswith("initial_"):
            copy.info[name] = values if values.dtype.kind in "biuf" else np.asarray(values).tolist()
    return copy


def beside_labels(predicted: Atoms, original: Atoms) -> Atoms:
    """Return the original with bars and ``predicted_`` keys, and the results if it had none."""
    results = predicted.calc.results
    own = original.calc.results if original.calc else {}
    if is_prediction(original, own.get("energy")):
        original, own = without_labels(original), {}
    clash = results.keys() & {*original.info, *original.arrays}
    frame = with_results(original, own if own or clash else results)
    frame.info |= predicted.info
    frame.arrays |= predicted.arrays
    for name, holder in (("energy", frame.info), ("forces", frame.arrays), ("stress", frame.info)):
        if name in results:
            holder[f"predicted_{name}"] = results[name]
    return frame
