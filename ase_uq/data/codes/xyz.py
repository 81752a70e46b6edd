"""Extended XYZ as people and other programs write it."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ase import Atoms, units
from ase.io.extxyz import read_xyz

from ase_uq.data.codes.comments import mended_comment
from ase_uq.data.codes.endings import CUT_NUMBER, ends_inside_a_number
from ase_uq.data.codes.steps import Unreadable, text_of

_ISOTOPES = {"D": 2.01410178, "T": 3.01604928}
_ISOTOPE = re.compile(r"^[ \t]*([DT])(?=[ \t])", re.M)


class CutShort(Unreadable):
    """The file ends inside a frame."""


def xyz_frames(path: Path) -> Iterator[Atoms]:
    with text_of(path) as lines:
        yield from map(_frame, frame_texts(lines))


def _frame(text: str) -> Atoms:
    count, comment, body = text.split("\n", 2)
    comment = mended_comment(comment)
    heavy = {body.count("\n", 0, own.start()): own[1] for own in _ISOTOPE.finditer(body)}
    if re.search(r"Properties *= *\"?(?!species)\w", comment):
        heavy = {}  # the first column is something else
    body = _ISOTOPE.sub("H", body) if heavy else body
    atoms = next(read_xyz(io.StringIO(f"{count}\n{comment}\n{body}"), 0))
    if heavy:
        masses = atoms.get_masses()
        masses[list(heavy)] = [_ISOTOPES[symbol] for symbol in heavy.values()]
        atoms.set_masses(masses)
    # GPUMD's columns, in amu and Å/fs.
    if "mass" in atoms.arrays and not atoms.has("masses"):
        atoms.set_masses(atoms.arrays.pop("mass"))
    if "vel" in atoms.arrays and not atoms.has("momenta"):
        atoms.set_velocities(atoms.arrays.pop("vel") / units.fs)
    return atoms


def frame_texts(lines: Iterator[str]) -> Iterator[str]:
    """Yield the text of each frame.

    Given a whole file, ASE seeks to each frame, which is quadratic in a compressed one, and takes
    a blank line for the end.
    """
    frame: list[str] = []
    for line in filter(str.strip, lines):
        if line.lstrip().startswith("VEC"):
            frame.append(line)
            continue
        if frame:
            yield "".join(frame)
        if not line.strip().isdigit():
            raise Unreadable(f"a frame must begin with its atom count, not {line.strip()!r:.60}")
        frame = [line, *islice(lines, int(line) + 1)]
        if len(frame) < int(line) + 2:
            raise CutShort(f"the file ends inside a frame of {int(line)} atoms")
        if ends_inside_a_number(frame[2:]):
            raise CutShort(CUT_NUMBER)
    if frame:
        yield "".join(frame)
