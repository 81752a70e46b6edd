"""Quantum ESPRESSO's pw.x. ASE takes a step's first energy, which is not a hybrid's last."""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path

from ase import Atoms

from ase_uq.data.codes.steps import (
    labelled,
    parsed,
    parts_from,
    refuse_signs,
    stated,
    whole_steps,
    whole_text,
)

_ENERGY = re.compile(r"(?m)^!+ +total energy.*\n")
# Remarks that name the card, and bands and dipoles, which ASE often cannot read.
_MISLEADING = re.compile(
    r"(?m)^((?! *ATOMIC_POSITIONS *(\(.*)?$).*ATOMIC_POSITIONS"
    r"|.*End of (self-consistent|band structure) calc|.*number of k points=|.*Debye|.*Makov-Payne"
    r"|.*Dipole moments).*\n"
)
_REFUSED = {
    "a fixed potential (FCP or GC-SCF)": r"^ +(?:FCP: |.*total charge of GC-SCF"
    r"|Grand-Canonical SCF)",
    "": r"^!+ +(?!total energy|Total\+Makov-Payne)[A-Za-z][^=\n]*energy[^=\n]*(?==)",
}
_VALENCE = re.compile(r"(?m)^ +([A-Z][a-z]?)\S* +(\d+\.\d\d) +\d+\.\d{5} +[A-Z]")
_FAILED = "convergence NOT achieved"


def espresso_frames(path: Path) -> Iterator[Atoms]:
    refuse_signs(path, text := whole_text(path), _REFUSED)
    runs = parts_from("Program PWSCF", _MISLEADING.sub("", text))[1:]
    cut_short, failed = any("JOB DONE" not in run or "Maximum CPU time" in run for run in runs), 0
    frames = []
    for run in runs:
        steps = parts_from("ATOMIC_POSITIONS", run)
        failed += sum(_FAILED in step for step in steps)
        if "JOB DONE" not in run and not _is_whole(steps[-1]):
            steps.pop()
        for atoms in (
            parsed("".join(map(_with_last_energy, steps)), "espresso-out") if steps else ()
        ):
            if "energy" in atoms.calc.results:
                frames.append(labelled(atoms, **_charge(steps[0], atoms)))
    return whole_steps(path, frames, cut_short, failed)


def _is_whole(step: str) -> bool:
    torn_stress = len(step.partition("Computing stress")[2].splitlines()) in range(1, 7)
    return "Total force" in step and not torn_stress


def _with_last_energy(step: str) -> str:
    energies = _ENERGY.findall(step)
    unfinished = "EXX" in step and not any(own in step for own in ("!!", "Forces acting"))
    if not energies or unfinished or _FAILED in step:
        return _ENERGY.sub("", step)
    before, _, after = step.rpartition(energies[-1])
    return _ENERGY.sub("", before) + "!    " + energies[-1].lstrip("! ") + after


def _charge(heading: str, atoms: Atoms) -> dict[str, float]:
    valences = dict(_VALENCE.findall(heading))
    found = stated(heading, n=r"of electrons += +([\d.]+)")
    if not found or not valences.keys() >= set(atoms.symbols):
        return {}
    return {"charge": round(sum(float(valences[s]) for s in atoms.symbols) - found["n"], 2)}
