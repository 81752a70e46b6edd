"""xtb. Its log prints no coordinates, so the frames are in its other files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ase import Atoms, units

from ase_uq.data.codes.steps import (
    NoStepError,
    Unreadable,
    first_shown,
    frame_of,
    last_found,
    logs_beside,
    parsed,
    refuse_signs,
    stated,
    text_of,
    whole_text,
)
from ase_uq.data.codes.xyz import frame_texts
from ase_uq.data.level_names import Level

LOG = r"^ *\| +x T B +\||^ +\* xtb version \d"
COMMENT = re.compile(r"^ *energy: +(-?\d*\.\d+) +gnorm: .*xtb:", re.M)
_REFUSED = {
    "a biasing potential": r"^ *:: (?:add\. restraining|RMSD bias) +-?\d+\.\d*[1-9]"
    r"|^ *\|.*Meta-?dynamics",
    "ONIOM": r"^ +ONIOM\b",
}
_METHODS = {
    **{f"GFN{n}-xTB": rf"^ +: +Hamiltonian +GFN{n}|\| +G F N {n} - x T B" for n in range(3)},
    "GFN-FF": r"\| +G F N - F F",
}
_TURBOMOLE_DISPERSION = {"D3(BJ)": r"^\$disp3 +-?bj", "D3": r"^\$disp3", "D4": r"^\$disp4"}


def xtb_log_frames(path: Path) -> Iterator[Atoms]:
    raise NoStepError(
        f"{path} is xtb's log, which prints no coordinates. Name its folder, or the file "
        "'gradient' of a run with --grad, or xtbopt.log"
    )


def xtb_xyz_frames(path: Path) -> Iterator[Atoms]:
    """Such as xtbopt.log. They hold no forces."""
    state = _state(path)
    with text_of(path) as lines:
        for text in frame_texts(lines):
            energy = float(COMMENT.findall(text)[0]) * units.Hartree
            yield frame_of(parsed(text, "xyz")[0], {"energy": energy}, **state)


def gradient_frames(path: Path) -> Iterator[Atoms]:
    """The file ``gradient``, in Turbomole's form."""
    control = path.with_name("control")
    state = _state(path)
    if path.with_name("gradlatt").exists() or (
        control.exists() and "$periodic" in whole_text(control)
    ):
        raise Unreadable("it is of a periodic run, and holds no cell")
    if control.exists():
        settings = whole_text(control)
        functional = last_found(r"^ +functional +(\S+)", settings)
        state |= Level(functional, dispersion=first_shown(settings, _TURBOMOLE_DISPERSION)).info()
    text = re.sub(r"(?<=\d)D(?=[-+]\d)", "E", whole_text(path))
    for atoms in parsed(text, "turbomole-gradient"):
        yield frame_of(atoms, atoms.calc.results, **state)


def _state(path: Path) -> dict[str, Any]:
    """Return the charge, multiplicity and level, where the logs or the inputs beside it agree."""
    found = []
    levels = set()
    for log in logs_beside(path, LOG):
        refuse_signs(path, log, _REFUSED)
        if method := first_shown(log, _METHODS):
            levels.add(Level(method, solvent=last_found(r"^ +Solvent {2,}(\S+) *$", log)))
        found.append(
            stated(log, charge=r": +net charge +(-?\d+)", unpaired=r": +unpaired electrons +(\d+)")
        )
    if not (found := [own for own in found if own]):
        files = {"charge": path.with_name(".CHRG"), "unpaired": path.with_name(".UHF")}
        found = [{name: float(whole_text(own)) for name, own in files.items() if own.exists()}]
    if any(own != found[0] for own in found):
        raise Unreadable("the logs beside it state different charges or spins")
    if len(levels) > 1:
        raise Unreadable("the logs beside it state different levels of theory")
    state = found[0]
    if "unpaired" in state:
        state["multiplicity"] = state.pop("unpaired") + 1
    return state | (levels.pop().info() if levels else {})
