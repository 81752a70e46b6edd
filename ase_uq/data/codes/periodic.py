"""CASTEP and FHI-aims. ASE refuses a whole run whose last step is cut off or did not converge."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms
from ase.io import ParseError

from ase_uq.data.codes.steps import (
    labelled,
    parsed,
    parts_from,
    stated,
    text_of,
    whole_steps,
    whole_text,
)

_CASTEP_STEP = "BFGS: starting iteration|BFGS: improving iteration|Starting MD iteration"
_CASTEP_END = "\nFinalisation time   =      0.00 s\nTotal time          =      0.00 s\n"
_CASTEP_FAILED = "max. SCF cycles performed"


def castep_frames(path: Path) -> Iterator[Atoms]:
    """CASTEP appends each new run to the file, and ASE would read only the last."""
    runs = parts_from("Welcome to .*CASTEP", text := whole_text(path))[1:] or [text]
    frames, cut_short, failed = [], False, text.count(_CASTEP_FAILED)
    for run in runs:
        steps = parts_from(_CASTEP_STEP, run)
        if "Total time" not in steps[-1]:
            cut_short, run = True, "".join(steps[:-1]) + _CASTEP_END
        if not re.search("Final (free )?energy", run):
            continue
        state = stated(run, charge=r"net charge of system +: +(\S+)")
        for atoms, step in zip(parsed(run, "castep-castep"), steps, strict=False):
            if atoms.calc.results.get("energy") is not None:
                failed -= step.count(_CASTEP_FAILED)
                frames.append(labelled(atoms, converged=_CASTEP_FAILED not in step, **state))
    return whole_steps(path, frames, cut_short, failed)


def aims_frames(path: Path) -> Iterator[Atoms]:
    from ase.io.aims import get_aims_out_chunks, get_header_chunk

    text, frames = whole_text(path), list[Atoms]()
    state = stated(text, charge=r"Charged system requested: Charge = *([-+.\dE]*\d)")
    cut_short = "Have a nice day" not in text[-5000:]
    failed = text.count("SELF-CONSISTENCY CYCLE DID NOT")
    if "Begin self-consistency" not in text:
        return whole_steps(path, frames, cut_short)
    with text_of(path) as stream, warnings.catch_warnings(action="ignore"):
        for chunk in get_aims_out_chunks(stream, get_header_chunk(stream)):
            lines = "\n".join(chunk.lines)
            if (
                "Total energy corrected" not in lines
                or "Self-consistency cycle converged" not in lines
            ):
                continue
            try:
                atoms = chunk.atoms
            except (ParseError, ValueError, IndexError):
                if not cut_short:
                    raise
                break  # it is cut off inside its results
            frames.append(labelled(atoms, **state))
    if cut_short and frames[1:] and frames[-1].calc.results.keys() < frames[0].calc.results.keys():
        frames.pop()
    return whole_steps(path, frames, cut_short, failed)
