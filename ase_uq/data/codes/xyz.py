"""The reader of extended XYZ files, as people and other programs write them.

ASE parses each frame. This module splits the file into frames, notices one that is cut short, and
handles what ASE does not: loose comment lines, D and T for hydrogen, and GPUMD's columns.
"""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from ase import Atoms, units
from ase.io.extxyz import read_xyz

from ase_uq.data.codes.comments import normalised_comment
from ase_uq.data.codes.endings import CUT_NUMBER, ends_inside_a_number
from ase_uq.data.codes.steps import Unreadable, text_of

ISOTOPE_MASSES = {"D": 2.01410178, "T": 3.01604928}
"""The masses of deuterium and tritium in amu."""
_ISOTOPE_SYMBOL = re.compile(r"^[ \t]*([DT])(?=[ \t])", re.M)


class CutShort(Unreadable):
    """The file ends inside a frame."""


def xyz_frames(path: Path) -> Iterator[Atoms]:
    """Yield each frame of an extended XYZ file, which may be compressed."""
    with text_of(path) as lines:
        yield from map(_parse_frame, frame_texts(lines))


def _parse_frame(text: str) -> Atoms:
    count, comment, body = text.split("\n", 2)
    comment = normalised_comment(comment)
    # The symbol of each heavy hydrogen, by its row.
    isotopes = {
        body.count("\n", 0, found.start()): found[1] for found in _ISOTOPE_SYMBOL.finditer(body)
    }
    if re.search(r"Properties *= *\"?(?!species)\w", comment):
        isotopes = {}  # the first column is something else
    if isotopes:
        body = _ISOTOPE_SYMBOL.sub("H", body)
    atoms = next(read_xyz(io.StringIO(f"{count}\n{comment}\n{body}"), 0))
    if isotopes:
        masses = atoms.get_masses()
        masses[list(isotopes)] = [ISOTOPE_MASSES[symbol] for symbol in isotopes.values()]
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
        if line.lstrip().startswith("VEC"):  # a cell vector, which follows the atoms of its frame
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
