"""What the readers of all codes share: opening and searching text, and building frames.

A step is one geometry of a run, with its results. A reader finds the steps in an output, makes a
frame of each with `frame_of`, and passes them through `whole_steps`, which reports missing ones.
"""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, cast

import ase.io
import numpy as np
from ase import Atoms
from ase.calculators.calculator import all_properties
from ase.io.formats import open_with_compression

from ase_uq.data.labels import with_results
from ase_uq.data.level_names import Level
from ase_uq.errors import AseUqWarning, InputError

HEAD_LENGTH = 30_000
"""Characters at the start of a file that tell its format, whatever its name."""
NONZERO = r"[-+]?[0.]*[1-9]"
"""A pattern that matches the start of any number but zero."""
_BARE_POINT = re.compile(r"\.(?<![\w.]\.)(?=\d)")


class NoStepError(InputError):
    """A run has no result. In a folder, it is left out with a warning."""


class Unreadable(ValueError):
    """A reader cannot take a file. The message says why, in words that follow the file's name."""


def refuse_signs(path: Path, text: str, signs: Mapping[str, str]) -> None:
    """Refuse an output that shows a kind of calculation whose labels cannot be read safely.

    ``signs`` maps a description to a pattern, which matches in any case. If the description is
    empty, the pattern is case-sensitive and the error quotes the text that matched.
    """
    for description, pattern in signs.items():
        flags = re.M | re.I if description else re.M
        found = re.search(pattern, text, flags)
        if found:
            what = description or repr(" ".join(found[0].split()))
            raise InputError(
                f"{path} shows {what}. That may change which energy belongs to the forces, so it "
                "is not read. If you know which it is, write the frames to an .extxyz"
            )


def refuse_biases(path: Path, text: str, signs: Mapping[str, str]) -> None:
    """Refuse an output that shows an applied field or force, or a restraint.

    ``signs`` maps a description to a pattern, which matches in any case.
    """
    bias = first_shown(text, signs)
    if bias:
        raise biased(path, bias)


def biased(path: Path, bias: str) -> InputError:
    """Return the error for a run whose results include this bias."""
    return InputError(
        f"{path} shows {bias}. Its energy and forces are then not those of the atoms alone, so it "
        "gives no label. Compute its structures again without that"
    )


def not_self_consistent(path: Path, sign: str) -> NoStepError:
    """Return the error for a run that is not self-consistent, as the setting ``sign`` shows."""
    return NoStepError(
        f"{path} is not self-consistent ({sign}), as in a run for bands or a density of states, "
        "so it gives no label"
    )


def level_keys(path: Path, level: Level) -> dict[str, str]:
    """Return the keys of ``info`` that state the level of a run, if that level has an energy."""
    if not level.has_energy:
        raise NoStepError(
            f"{path} uses {level.method}, a potential with no energy functional, so it gives no "
            "label"
        )
    return level.info()


def last_found(pattern: str, text: str) -> str:
    """Return the group of the last match, or "" if there is none. ``^`` matches at each line."""
    matches = re.findall(pattern, text, re.M)
    return str(matches[-1]).strip() if matches else ""


def first_shown(text: str, signs: Mapping[str, str]) -> str:
    """Return the name of the first pattern that matches, ignoring case, or "" if none does."""
    return next((name for name, sign in signs.items() if re.search(sign, text, re.M | re.I)), "")


def with_leading_zeros(text: str) -> str:
    """Write .5 and -.5, as some Fortran compilers print them, as 0.5 and -0.5."""
    return _BARE_POINT.sub("0.", text)


def _cleaned(text: str) -> str:
    """Add leading zeros, and replace the no-break spaces of text from a web page or a mail."""
    return with_leading_zeros(text.replace("\N{NO-BREAK SPACE}", " "))


def logs_beside(path: Path, signature: str) -> Iterator[str]:
    """Yield the text of each file in the same folder that begins with this signature."""
    for source in sorted(entry for entry in path.parent.iterdir() if entry.is_file()):
        if re.search(signature, head_of(source), re.M):
            yield whole_text(source)


def head_of(path: Path) -> str:
    """Return the start of a file's text, or "" if it cannot be read."""
    try:
        with text_of(path) as stream:
            return _cleaned(stream.read(HEAD_LENGTH))
    except (OSError, EOFError):  # if it is a data file, reading it later will say why
        return ""


def text_of(path: Path) -> io.TextIOWrapper:
    """Open a text file, which may be compressed."""
    stream = open_with_compression(str(path.absolute()), "rb")
    return io.TextIOWrapper(stream, "utf-8-sig", errors="replace")


def whole_text(path: Path) -> str:
    """Return the text of a file, with a line end added and a digit before each decimal point."""
    with text_of(path) as stream:
        return _cleaned(stream.read()) + "\n"


def parts_from(marker: str, text: str) -> list[str]:
    """Split a text in front of each line that holds the marker. The first part is what precedes."""
    return re.split(rf"(?m)^(?=.*(?:{marker}))", text)


def parsed(text: str, kind: str, **options: Any) -> list[Atoms]:
    """Return ASE's frames of a text, without its remarks on how the run ended."""
    with warnings.catch_warnings(action="ignore"):
        return cast(list[Atoms], ase.io.read(io.StringIO(text), ":", format=kind, **options))


def stated(text: str, **patterns: str) -> dict[str, float]:
    """Return, under each pattern's keyword, the last number that it finds, if it finds any."""
    found = {name: re.findall(pattern, text) for name, pattern in patterns.items()}
    return {name: float(matches[-1]) for name, matches in found.items() if matches}


def labelled(atoms: Atoms, /, **info: Any) -> Atoms:
    """Return the frame of a step that ASE has read, with only ASE's standard results."""
    results = {name: value for name, value in atoms.calc.results.items() if name in all_properties}
    return frame_of(atoms, results, **info)


def frame_of(atoms: Atoms, results: Mapping[str, Any], /, **info: Any) -> Atoms:
    """Return the frame of a step whose ``results`` are in eV and Å. Keywords go into ``info``."""
    if np.shape(results.get("forces", atoms.positions)) != atoms.positions.shape:
        raise Unreadable("a table of forces has other rows than there are atoms")
    frame = with_results(atoms, results)
    frame.info |= {"energy_unit": "eV", "converged": True} | info
    return frame


def whole_steps(
    path: Path, frames: Iterable[Atoms], cut_short: bool, failed: int = 0
) -> Iterator[Atoms]:
    """Yield the complete steps, and warn of missing ones. Raise `NoStepError` if there is none.

    ``cut_short`` says that the run did not end, and ``failed`` counts the steps that gave no
    converged energy.
    """
    count = 0
    for atoms in frames:
        yield atoms
        count += 1
    if not count and failed:
        raise NoStepError(f"{path} has no energy, because its SCF did not converge")
    if not count:
        raise NoStepError(f"{path} ends before its first ionic step does; was the job killed?")
    if failed:
        message = f"{path}: {failed} steps are left out, because their SCF did not converge"
        warnings.warn(message, AseUqWarning, stacklevel=2)
    elif cut_short:
        warnings.warn(
            f"{path} is cut short, and holds {count} whole steps", AseUqWarning, stacklevel=2
        )
