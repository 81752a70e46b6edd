"""The trajectory file of `run_md`, which also records how to resume the run.

Its last frame gives the state to go on from, and names the run folder that holds the labels.

The "labelling options" say how reference calculations are run, such as the most atoms in one.
"""

from __future__ import annotations

import json
import os
import warnings
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import takewhile
from pathlib import Path
from typing import Any

from ase import Atoms

from ase_uq.data.reading import stream_structures
from ase_uq.data.writing import check_writable, drop_last_frame, drop_torn_frame
from ase_uq.errors import AseUqWarning, InputError
from ase_uq.learning.storage.upgrade import may_have_unnamed_folder
from ase_uq.reference.labelling import Labelling
from ase_uq.storage.files import PathLike, check_folder, free_name, numbered, read_json, write_json
from ase_uq.storage.lock import locked
from ase_uq.structures.identity import kind_of

FOLDER_KEY = "labels_folder"
"""The key of ``info`` by which a frame names its run folder, as seen from the trajectory."""
LABELLING_KEY = "labelling"
"""The key of ``info`` under which a frame states the given labelling options, as JSON."""
LOCK_WAIT_SECONDS = 0.2
"""How long to wait for another process to release the file."""


class Output:
    """The trajectory file of one run. Use it inside `held`, which locks it.

    A run with an oracle may buy labels long before it writes a frame. Until then, a hidden
    ``pending`` file beside the trajectory names its folder.
    """

    def __init__(self, path: PathLike, resume: bool, force: bool) -> None:
        self.path = Path(path).expanduser()
        self.resume = resume
        self.pending = self.path.with_name(f".{self.path.name}.pending")
        self.last: Atoms | None = None
        """The last frame, if the run goes on from one."""
        check_folder(self.path)
        check_writable(self.path)
        if self.path.exists() and not (resume or force):
            raise InputError(f"{self.path} exists; choose another name, or pass resume or force")

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other runs from the file, and read its last frame for a resume."""
        lock = self.path.with_name(f".{self.path.name}.lock")
        with ExitStack() as stack:
            try:
                stack.enter_context(locked(lock, patience=LOCK_WAIT_SECONDS))
            except TimeoutError:
                raise InputError(f"another running process is writing {self.path}") from None
            try:
                # If a killed run was about to replace the file, its frames are of an older run.
                if self.resume and not read_json(self.pending).get("replaces_the_file"):
                    self.last = self._last_frame()
                if self.resume and self.last is None and not self.pending.exists():
                    message = f"there is nothing to resume in {self.path}, so a new run begins"
                    warnings.warn(message, AseUqWarning, stacklevel=4)
                yield
            finally:
                stack.close()  # Windows cannot delete a file that is open
                with suppress(PermissionError):  # the next run has opened it already
                    lock.unlink(missing_ok=True)

    def check_same_structure(self, start: Atoms) -> None:
        """Refuse to resume a run of another structure."""
        if self.last is None:
            return
        if "step" not in self.last.info or list(self.last.numbers) != list(start.numbers):
            raise InputError("cannot resume: the output is no md run of these atoms")
        if kind_of(self.last) != kind_of(start):
            raise InputError(
                "cannot resume: the output is a run with another charge, spin or periodicity, or "
                "with other magnetic moments"
            )

    @property
    def labelling(self) -> dict[str, Any]:
        """The labelling options that the run was given earlier."""
        return json.loads(self.last.info.get(LABELLING_KEY, "{}")) if self.last else {}

    @property
    def earlier_folder(self) -> Path | None:
        """The run folder that the resumed run names, if it has one."""
        if not self.resume:
            return None
        name = read_json(self.pending).get("folder")
        if name is None and self.last is not None:
            name = self.last.info.get(FOLDER_KEY)
        return None if name is None else self.path.parent / str(name)

    def default_folder(self) -> Path:
        """Return the run folder of the resumed run, or else a new name beside the trajectory."""
        name = f"{self.path.with_suffix('')}-labels"
        earlier = list(takewhile(Path.exists, numbered(name)))
        # Older releases did not name the folder in the frames, and then it is the latest one.
        is_unnamed = self.last is None or may_have_unnamed_folder(self.last.info)
        latest = earlier[-1] if earlier and self.resume and is_unnamed else None
        return self.earlier_folder or latest or free_name(name)

    def for_frames(self, labelling: Labelling, folder: Path | None) -> dict[str, Any]:
        """Return the ``info`` entries that name the run folder and the labelling options."""
        return {
            FOLDER_KEY: os.path.relpath(folder, self.path.parent) if folder else None,
            LABELLING_KEY: json.dumps(labelling.remembered) if labelling.remembered else None,
        }

    def announce(self, folder: Path) -> None:
        """Write the ``pending`` file, which names the run folder until a frame does."""
        name = os.path.relpath(folder, self.path.parent)
        write_json(self.pending, {"folder": name, "replaces_the_file": self.last is None})

    def drop_untrusted_last_frame(self) -> None:
        """Remove the last frame if it is the one that stopped the run."""
        if self.last is not None and not self.last.info.get("trusted", True):
            drop_last_frame(self.path)
            self.last = self._last_frame()

    def _last_frame(self) -> Atoms | None:
        """Return the file's last frame, after removing one that a kill has left half written."""
        if self.path.suffix == ".csv":
            raise InputError(f"cannot resume from {self.path}: a .csv holds no positions")
        if self.path.exists() and self.path.suffix.endswith("xyz"):
            with self.path.open("rb") as stream:
                atom_count_line = stream.readline(100)  # bounded, since this may be any file
                comment_line = stream.readline()
            if b"timestep_fs=" in atom_count_line + comment_line:  # only MD's files are repaired
                drop_torn_frame(self.path)
        if not self.path.exists() or not self.path.stat().st_size:
            return None
        return deque(stream_structures([self.path]), maxlen=1)[0]


def move_to(frame: Atoms, atoms: Atoms) -> None:
    """Give the atoms the positions, cell and momenta of a frame of their trajectory."""
    atoms.positions = frame.positions
    atoms.cell = frame.cell
    atoms.constraints = atoms.constraints or frame.constraints
    atoms.set_momenta(frame.get_momenta(), apply_constraint=False)
