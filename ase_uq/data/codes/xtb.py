"""The readers of xtb's output, and of Turbomole's ``gradient`` file, which xtb writes too.

xtb's log prints no coordinates, so the frames come from its other files. The log beside them gives
the charge, the spin and the level of theory.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ase import Atoms, units

from ase_uq.data.codes.steps import (
    NONZERO,
    NoStepError,
    Unreadable,
    first_shown,
    frame_of,
    last_found,
    logs_beside,
    parsed,
    refuse_biases,
    refuse_signs,
    stated,
    text_of,
    whole_text,
)
from ase_uq.data.codes.xyz import frame_texts
from ase_uq.data.level_names import Level

LOG = r"^ *\| +x T B +\||^ +\* xtb version \d"
"""The pattern that shows a file to be xtb's log."""
COMMENT = re.compile(r"^ *energy: +(-?\d*\.\d+) +gnorm: .*xtb:", re.M)
"""The comment line of a frame that xtb wrote. The group is the energy in Hartree."""
_REFUSED = {
    "a biasing potential": r"^ *:: (?:add\. restraining|RMSD bias) +-?\d+\.\d*[1-9]"
    r"|^ *\|.*Meta-?dynamics",
    "ONIOM": r"^ +ONIOM\b",
}
"""The kinds of calculation that are not read, each with the pattern that shows it."""
_BIASES = {"an applied electric field": rf"^ +electric field strengths \(au\): *{NONZERO}"}
"""The applied fields and restraints, each with the pattern that shows it."""
_METHODS = {
    **{f"GFN{n}-xTB": rf"^ +: +Hamiltonian +GFN{n}|\| +G F N {n} - x T B" for n in range(3)},
    "GFN-FF": r"\| +G F N - F F",
}
_TURBOMOLE_DISPERSION = {"D3(BJ)": r"^\$disp3 +-?bj", "D3": r"^\$disp3", "D4": r"^\$disp4"}


def xtb_log_frames(path: Path) -> Iterator[Atoms]:
    """Raise `NoStepError`, with the names of the files that hold the frames of this log."""
    raise NoStepError(
        f"{path} is xtb's log, which prints no coordinates. Name its folder, or the file "
        "'gradient' of a run with --grad, or xtbopt.log"
    )


def xtb_xyz_frames(path: Path) -> Iterator[Atoms]:
    """Yield the frames of an XYZ file such as xtbopt.log. They have energies and no forces."""
    state = _state_and_level(path)
    with text_of(path) as lines:
        for text in frame_texts(lines):
            energy = float(COMMENT.findall(text)[0]) * units.Hartree
            yield frame_of(parsed(text, "xyz")[0], {"energy": energy}, **state)


def gradient_frames(path: Path) -> Iterator[Atoms]:
    """Yield the frames of a ``gradient`` file in Turbomole's form, with energies and forces."""
    control = path.with_name("control")
    state = _state_and_level(path)
    settings = whole_text(control) if control.exists() else ""
    if path.with_name("gradlatt").exists() or "$periodic" in settings:
        raise Unreadable("it is of a periodic run, and holds no cell")
    if settings:
        functional = last_found(r"^ +functional +(\S+)", settings)
        state |= Level(functional, dispersion=first_shown(settings, _TURBOMOLE_DISPERSION)).info()
    text = re.sub(r"(?<=\d)D(?=[-+]\d)", "E", whole_text(path))  # Fortran's exponents
    for atoms in parsed(text, "turbomole-gradient"):
        yield frame_of(atoms, atoms.calc.results, **state)


def _state_and_level(path: Path) -> dict[str, Any]:
    """Return the charge, multiplicity and level, where the logs or the inputs beside it agree."""
    states = []
    levels = set()
    for log in logs_beside(path, LOG):
        refuse_signs(path, log, _REFUSED)
        refuse_biases(path, log, _BIASES)
        method = first_shown(log, _METHODS)
        if method:
            levels.add(Level(method, solvent=last_found(r"^ +Solvent {2,}(\S+) *$", log)))
        in_log = stated(
            log, charge=r": +net charge +(-?\d+)", unpaired=r": +unpaired electrons +(\d+)"
        )
        if in_log:
            states.append(in_log)
    state = states[0] if states else _state_in_input_files(path)
    if any(other != state for other in states):
        raise Unreadable("the logs beside it state different charges or spins")
    if len(levels) > 1:
        raise Unreadable("the logs beside it state different levels of theory")
    if "unpaired" in state:
        state["multiplicity"] = state.pop("unpaired") + 1
    level = levels.pop().info() if levels else {}
    return state | level


def _state_in_input_files(path: Path) -> dict[str, float]:
    """Return the charge and the unpaired electrons that xtb's hidden input files state."""
    files = {"charge": path.with_name(".CHRG"), "unpaired": path.with_name(".UHF")}
    return {name: float(whole_text(file)) for name, file in files.items() if file.exists()}
