"""The reader of FHI-aims's output.

ASE parses each step. This module picks the complete and converged ones, since ASE refuses a whole
run whose last step is cut off or did not converge, and adds the level of theory and the charge.
"""

from __future__ import annotations

import io
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ase import Atoms, units
from ase.io import ParseError

from ase_uq.data.codes.steps import (
    first_shown,
    labelled,
    last_found,
    level_keys,
    refuse_biases,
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
"""The kinds of calculation that are not read, each with the pattern that shows it."""
_BIASES = {
    "an applied electric field (homogeneous_field)": r"^ +homogeneous_field [-+0.de \t]*[1-9]",
    "external forces (external_force)": r"^ +external_force [-+0.de \t]*[1-9]",
}
"""The applied fields and restraints, each with the pattern that shows it."""
_NOT_SWITCHED_OFF = r"\b(?! +\.false)"
_DISPERSION = {
    "MBD-NL": rf"^ +many_body_dispersion_nl{_NOT_SWITCHED_OFF}",
    "MBD": rf"^ +many_body_dispersion\w*{_NOT_SWITCHED_OFF}",
    "TS": rf"^ +(?:vdw_correction_hirshfeld\w*|vdw_ts){_NOT_SWITCHED_OFF}",
    "D3(BJ)": r"^ +d3\b",
    "XDM": r"^ +xdm\b",
}
"""The pattern that shows each dispersion correction. The first that matches counts."""
# The share of exact exchange in PBE0 and HSE06.
_USUAL_EXACT_EXCHANGE = 0.25
_USUAL_SCREENING = 0.2
"""The screening of HSE06, in 1/Å."""
_GEOMETRY = re.compile("Updated atomic structure|Atomic structure .* the preceding time step")
_TAIL_LENGTH = 5000
"""Characters at the end of the output in which a finished run prints its farewell."""


def aims_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each complete and converged step of an FHI-aims output."""
    text = whole_text(path)
    refuse_signs(path, text, _REFUSED)
    refuse_biases(path, text, _BIASES)
    # Under this heading, ASE would miss the geometry of the last step of MD.
    text = text.replace("Final atomic structure (and velo", "Atomic structure (and velo")
    level = level_keys(path, _level(text))
    state = stated(text, charge=r"Charged system requested: Charge = *([-+.\dE]*\d)")
    cut_short = "Have a nice day" not in text[-_TAIL_LENGTH:]
    failed = text.count("SELF-CONSISTENCY CYCLE DID NOT")
    if "Begin self-consistency" not in text:
        return whole_steps(path, [], cut_short)
    if cut_short:
        text = text[: text.rfind("\n", 0, -1) + 1]  # a line without its end may lack digits
    frames, cut_short = _converged_frames(text, cut_short, {**level, **state})
    if cut_short and frames:
        # The last step may have been cut off before it printed all its results.
        expected = frames[0].calc.results.keys() if len(frames) > 1 else {"forces"}
        if not frames[-1].calc.results.keys() >= expected:
            frames.pop()
    return whole_steps(path, frames, cut_short, failed)


def _converged_frames(text: str, cut_short: bool, info: dict[str, Any]) -> tuple[list[Atoms], bool]:
    """Return the frame of each converged step, and whether the run is cut short after all."""
    from ase.io.aims import get_aims_out_chunks, get_header_chunk

    frames = []
    with io.StringIO(text) as stream, warnings.catch_warnings(action="ignore"):
        for index, chunk in enumerate(get_aims_out_chunks(stream, get_header_chunk(stream))):
            lines = "\n".join(chunk.lines)
            has_energy = "Total energy corrected" in lines
            if not has_energy or "Self-consistency cycle converged" not in lines:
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
            frames.append(labelled(atoms, **info))
    return frames, cut_short


def _screening(text: str) -> float:
    """Return the screening of an HSE06 run in 1/Å, which is the usual one unless it is stated."""
    screening = last_found(r"(?i)^ +xc +hse06 +([\d.]+)", text)
    unit = last_found(r"(?i)^ +hse_unit +([ab])", text).lower()
    if not screening or not unit:
        return _USUAL_SCREENING
    return float(screening) / (units.Bohr if unit == "b" else 1)


def _level(text: str) -> Level:
    """Return the level of theory. The output repeats control.in, unless that is switched off."""
    method = last_found(r"^ +(?:xc +(?:libxc +|dfauto +)?|override_xc +)([^\s#]+)", text)
    method = usual_name(method or last_found(r"^ +XC: Using (?:.* )?(LDA|PBE(?:sol|0)?)[. ]", text))
    exact_exchange = last_found(r"^ +hybrid_xc_coeff +([\d.]+)", text)
    if method in ("PBE0", "HSE06"):
        screening = _screening(text) if method == "HSE06" else 0.0
        method = hybrid_name("PBE", float(exact_exchange or _USUAL_EXACT_EXCHANGE), screening)
    hubbard = [
        (last_found(r"^ +species +([A-Z][a-z]?)", species), float(u))
        for species in re.split(r"(?m)^(?= +species )", text)[1:]
        for u in re.findall(r"(?m)^ +plus_u +\d +[spdf] +([\d.]+)", species)
    ]
    return Level(method, dispersion=first_shown(text, _DISPERSION), hubbard=hubbard)
