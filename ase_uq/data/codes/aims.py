"""FHI-aims. ASE refuses a whole run whose last step is cut off or did not converge."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms
from ase.io import ParseError

from ase_uq.data.codes.steps import (
    labelled,
    refuse_signs,
    stated,
    text_of,
    whole_steps,
    whole_text,
)

_REFUSED = {
    "a correlated or excited-state method": r"^ +total_energy_method +\S+"
    r"|^ +qpe_calc +\S+|^ +\| Total Energy \+ MP2",
}


def aims_frames(path: Path) -> Iterator[Atoms]:
    from ase.io.aims import get_aims_out_chunks, get_header_chunk

    text, frames = whole_text(path), list[Atoms]()
    refuse_signs(path, text, _REFUSED)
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
