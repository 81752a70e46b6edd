"""FHI-aims. ASE refuses a whole run whose last step is cut off or did not converge."""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms
from ase.io import ParseError

from ase_uq.data.codes.steps import (
    first_shown,
    labelled,
    last_found,
    level_keys,
    refuse_signs,
    stated,
    whole_steps,
    whole_text,
)
from ase_uq.data.level_names import Level, hybrid_name, usual_name

_REFUSED = {
    "a correlated or excited-state method": r"^ +total_energy_method +\S+"
    r"|^ +qpe_calc +\S+|^ +\| Total Energy \+ MP2",
    "a correlated or excited-state method (self-consistent GW)": r"^ +sc_self_energy +\S+"
    r"|Galitskii-Migdal Total Energy",
    "a double hybrid": r"^ +xc +(?:xyg|xdh)",
}
_ON = r"\b(?! +\.false)"
_DISPERSION = {
    "MBD-NL": rf"^ +many_body_dispersion_nl{_ON}",
    "MBD": rf"^ +many_body_dispersion\w*{_ON}",
    "TS": rf"^ +(?:vdw_correction_hirshfeld\w*|vdw_ts){_ON}",
    "D3(BJ)": r"^ +d3\b",
    "XDM": r"^ +xdm\b",
}
_GEOMETRY = re.compile("Updated atomic structure|Atomic structure .* the preceding time step")


def aims_frames(path: Path) -> Iterator[Atoms]:
    from ase.io.aims import get_aims_out_chunks, get_header_chunk

    text = whole_text(path)
    frames = list[Atoms]()
    refuse_signs(path, text, _REFUSED)
    # Under this heading, ASE would miss the geometry of the last step of MD.
    text = text.replace("Final atomic structure (and velo", "Atomic structure (and velo")
    level = level_keys(path, _level(text))
    state = stated(text, charge=r"Charged system requested: Charge = *([-+.\dE]*\d)")
    cut_short = "Have a nice day" not in text[-5000:]
    failed = text.count("SELF-CONSISTENCY CYCLE DID NOT")
    if "Begin self-consistency" not in text:
        return whole_steps(path, frames, cut_short)
    if cut_short:
        text = text[: text.rfind("\n", 0, -1) + 1]  # a line without its end may lack digits
    with io.StringIO(text) as stream, warnings.catch_warnings(action="ignore"):
        for index, chunk in enumerate(get_aims_out_chunks(stream, get_header_chunk(stream))):
            lines = "\n".join(chunk.lines)
            if (
                "Total energy corrected" not in lines
                or "Self-consistency cycle converged" not in lines
            ):
                continue
            if index and not _GEOMETRY.search(lines):
                cut_short = True  # MD prints the geometry last, and ASE would take the first one
                continue
            try:
                atoms = chunk.atoms
            except (ParseError, ValueError, IndexError, AssertionError):
                if not cut_short:
                    raise
                break  # it is cut off inside its results
            frames.append(labelled(atoms, **level, **state))
    if cut_short and frames:
        expected = frames[0].calc.results.keys() if frames[1:] else {"forces"}
        if not frames[-1].calc.results.keys() >= expected:
            frames.pop()
    return whole_steps(path, frames, cut_short, failed)


def _level(text: str) -> Level:
    """The output repeats control.in, unless that is switched off."""
    method = last_found(r"^ +(?:xc +(?:libxc +|dfauto +)?|override_xc +)([^\s#]+)", text)
    method = usual_name(method or last_found(r"^ +XC: Using (?:.* )?(LDA|PBE(?:sol|0)?)[. ]", text))
    share = last_found(r"^ +hybrid_xc_coeff +([\d.]+)", text)
    if share and method in ("PBE0", "HSE06"):
        method = hybrid_name("PBE", float(share), 0.2 if method == "HSE06" else 0.0)
    hubbard = [
        (last_found(r"^ +species +([A-Z][a-z]?)", species), float(u))
        for species in re.split(r"(?m)^(?= +species )", text)[1:]
        for u in re.findall(r"(?m)^ +plus_u +\d +[spdf] +([\d.]+)", species)
    ]
    return Level(method, dispersion=first_shown(text, _DISPERSION), hubbard=hubbard)
