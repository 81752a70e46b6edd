"""xtb. Its log prints no coordinates, so the frames are in its other files."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms, units

from ase_uq.data.codes.steps import (
    NoStepError,
    Unreadable,
    frame_of,
    logs_beside,
    parsed,
    refuse_signs,
    stated,
    text_of,
    whole_text,
)
from ase_uq.data.codes.xyz import frame_texts

LOG = r"^ *\| +x T B +\||^ +\* xtb version \d"
COMMENT = re.compile(r"^ *energy: +(-?\d+\.\d+) +gnorm: .*xtb:", re.M)
_REFUSED = {
    "a biasing potential": r"^ *:: (?:add\. restraining|RMSD bias) +-?\d+\.\d*[1-9]"
    r"|^ *\|.*Meta-?dynamics",
    "ONIOM": r"^ +ONIOM\b",
}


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
    control, state = path.with_name("control"), _state(path)
    if path.with_name("gradlatt").exists() or (
        control.exists() and "$periodic" in whole_text(control)
    ):
        raise Unreadable("it is of a periodic run, and holds no cell")
    text = re.sub(r"(?<=\d)D(?=[-+]\d)", "E", whole_text(path))
    for atoms in parsed(text, "turbomole-gradient"):
        yield frame_of(atoms, atoms.calc.results, **state)


def _state(path: Path) -> dict[str, float]:
    """Return the charge and the multiplicity, where the logs or the inputs beside it agree."""
    found = []
    for log in logs_beside(path, LOG):
        refuse_signs(path, log, _REFUSED)
        found.append(
            stated(log, charge=r": +net charge +(-?\d+)", unpaired=r": +unpaired electrons +(\d+)")
        )
    if not (found := [own for own in found if own]):
        files = {"charge": path.with_name(".CHRG"), "unpaired": path.with_name(".UHF")}
        found = [{name: float(whole_text(own)) for name, own in files.items() if own.exists()}]
    if any(own != found[0] for own in found):
        raise Unreadable("the logs beside it state different charges or spins")
    state = found[0]
    if "unpaired" in state:
        state["multiplicity"] = state.pop("unpaired") + 1
    return state
