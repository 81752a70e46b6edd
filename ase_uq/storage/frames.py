"""Reading and atomically writing whole ASE .traj files, such as those of a run folder.

A run folder is where a command keeps its reference results and its progress, so that it can resume.
"""

from __future__ import annotations

import copy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ase import Atoms
from ase.constraints import dict2constraint
from ase.io import jsonio
from ase.io.trajectory import Trajectory

from ase_uq.errors import RunFolderError
from ase_uq.storage.files import replacing


def read_frames(path: Path) -> list[Atoms]:
    """Return the frames of a file, or none if there is no such file."""
    if not path.exists():
        return []
    try:
        with Trajectory(path) as trajectory:
            return list(trajectory)
    except (OSError, ValueError, IndexError, AssertionError) as error:
        raise RunFolderError(f"{path} is damaged ({error}); put it back from a backup") from None


def write_frames(path: Path, frames: Sequence[Atoms]) -> None:
    """Write a .traj atomically. No frames means no file, since ASE cannot read an empty one.

    Constraints that ASE could not read back, such as user-defined classes, are left out.
    """
    if not frames:
        path.unlink(missing_ok=True)
        return
    with replacing(path) as scratch, Trajectory(scratch, "w") as trajectory:
        for atoms in frames:
            storable = copy.copy(atoms)
            storable.constraints = list(filter(_can_be_read_back, atoms.constraints))
            trajectory.write(storable)


def _can_be_read_back(constraint: Any) -> bool:
    """Tell whether ASE rebuilds a constraint of the same class from its stored form."""
    try:
        rebuilt = dict2constraint(jsonio.decode(jsonio.encode(constraint.todict())))
    except (AttributeError, KeyError, NotImplementedError, TypeError, ValueError):
        return False
    return type(rebuilt) is type(constraint)
