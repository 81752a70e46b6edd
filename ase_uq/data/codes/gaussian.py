"""Gaussian. A step prints many energies, and the forces belong to that of the highest method."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms, units

from ase_uq.data.codes.steps import (
    Unreadable,
    frame_of,
    parts_from,
    refuse_signs,
    whole_steps,
    whole_text,
)
from ase_uq.errors import AseUqWarning

_NUMBER = r" *(-?\d+\.\d+(?:[DE][-+]\d+)?)"
_OF_THE_WHOLE = {
    "^ Counterpoise": rf"^ Counterpoise:? corrected energy ={_NUMBER}",
    "^ ONIOM": rf"^ ONIOM: extrapolated energy ={_NUMBER}",
}
"""Jobs that combine several calculations: their sign, and their energy."""
_METHODS = (
    r"^ SCF Done: +E\(\S+\) =",
    r"^ Energy=(?= *\S+ +NIter)",
    r"\bEUMP[23] ?=",
    r"\bE\(MP[23]\) ?=",
    r"\bUMP4\((?:DQ|SDQ|SDTQ)\)=",
    r"^ DEMP5 =.* MP5 =",
    r"^ E2\(\S+\) =.* E\(\S+\) =",
    r"\bE\((?:CORR|Corr|CI)\)=",
    r"^ (?:CCSD|QCISD|BD)\(T\) ?=",
    r"^ Total Energy, E\((?:TD|CIS/|CIS\)|EOM)[^=]*=",
)
_ENERGY = re.compile(f"(?:{'|'.join(_METHODS)}){_NUMBER}", re.M)
"""They are printed from the lowest method to the highest."""
_REFUSED = {
    "a multiconfigurational method (CASSCF or GVB)": r"^ +(?:ITN= *\d+ MaxIt=|CAS\( *\d)"
    r"|^ #.*\b(?:CAS(?:SCF)?|GVB)[(= ]",
    "a composite method": r"^ (?:G[1-4](?:MP2|B3|MP2B3)?|CBS-\w+|W1\w*) ?\(0 K\)",
    "state-specific solvation": r"^ After PCM corrections, the energy is",
    "SAC-CI": r"^ #.*\bSAC-?CI",
    "CIS(D)": r"^ #.*\bCIS\(D\)",
    "ADMP": r"^ #.*\bADMP\b",
    "background charges": r"^ Point Charges:|^ Background charge distribution",
    "": r"^ Total Energy, E\((?!TD|CIS/|CIS\)|EOM)[^=]*",
}
_STATE = r"Charge = *(-?\d+) Multiplicity = *(\d+)(?! in fragment)"
_FORCES = "Forces (Hartrees/Bohr)"
_ELSEWHERE = re.compile(
    r"^ (?:Numerically differentiating|Original coordinates restored|1[\\|]1[\\|])", re.M
)
"""What follows is of displaced geometries that are not printed, or is the archive."""
DUMMY, LATTICE_VECTOR = -1, -2


def gaussian_frames(path: Path) -> Iterator[Atoms]:
    text, frames, state, turned = whole_text(path), [], {}, False
    refuse_signs(path, text, _REFUSED)
    for job in re.split(r"(?<=Normal termination)", text):
        own_axes = bool(re.search("(Input|Z-Matrix) orientation:", job))
        steps = parts_from(f"{'(?:Input|Z-Matrix)' if own_axes else 'Standard'} orientation:", job)
        if found := re.search(_STATE, job):  # of several layers, the first is the real system
            state = {"charge": int(found[1]), "multiplicity": int(found[2])}
        if " termination" not in job and "Cartesian Forces:" not in steps[-1]:
            steps.pop()
        whole = next((own for sign, own in _OF_THE_WHOLE.items() if re.search(sign, job, re.M)), "")
        for step in _joined(steps[1:], whole) if whole else map(_at_one_geometry, steps[1:]):
            energies = list(re.compile(whole, re.M).finditer(step) if whole else _energies(step))
            if not energies:
                continue
            energy, atoms = energies[-1], _atoms(step)
            results: dict[str, Any] = {"energy": float(energy[1].replace("D", "E")) * units.Hartree}
            if _FORCES in (rest := step[energy.end() :]):
                turned |= not own_axes
                results |= {"forces": _forces(rest, len(atoms))} if own_axes else {}
            last_scf = step[max(step.rfind("SCF Done") - 200, 0) :]
            doubt = re.search(r"criterion not met\.\s+SCF Done|Convergence failure", last_scf)
            frames.append(frame_of(atoms, results, converged=not doubt, **state))
    if turned:
        warnings.warn(
            f"{path}: its forces are left out. They are in the input orientation, which the file "
            "does not print; run with NoSymm or Geom=PrintInputOrient",
            AseUqWarning,
            stacklevel=2,
        )
    return whole_steps(path, frames, " termination" not in text[-2000:])


def _energies(step: str) -> Iterator[re.Match[str]]:
    return _ENERGY.finditer(step.partition(_FORCES)[0])


def _at_one_geometry(step: str) -> str:
    if not (first := _ENERGY.search(step)):
        return step
    moved = step.find("Standard orientation:", first.end())
    step = step[: moved if moved > 0 else None]
    return step[: end.start()] if (end := _ELSEWHERE.search(step, first.end())) else step


def _joined(parts: list[str], energy: str) -> Iterator[str]:
    """The calculations on fragments or layers may each print a geometry."""
    step = list[str]()
    for part in parts:
        step.append(part)
        if re.search(energy, part, re.M):
            yield "".join(step)
        if re.search(energy, part, re.M) or not re.search("SCF Done|Energy=", "".join(step)):
            step = []


def _table(text: str) -> list[str]:
    """Return the rows between the second and the third rule, or the two after a forces' heading."""
    blocks = re.split(r"(?m)^ *-{20,} *$", text, maxsplit=3)
    rows = next(own for own in blocks[1:] if re.match(r"\s*\d", own) or not own.strip())
    return list(filter(str.strip, rows.splitlines()))


def _atoms(step: str) -> Atoms:
    rows = [row.split() for row in _table(step)]
    numbers = np.array([int(row[1]) for row in rows])
    positions = np.array([re.findall(r"-?\d+\.\d{6}", " ".join(row)) for row in rows], dtype=float)
    if (numbers == 0).any():
        raise Unreadable("it has ghost atoms (Bq), so its energy is not that of the atoms alone")
    atoms = Atoms(numbers[numbers > 0], positions[numbers > 0])
    vectors = positions[numbers == LATTICE_VECTOR]
    atoms.cell[: len(vectors)], atoms.pbc[: len(vectors)] = vectors, True
    return atoms


def _forces(text: str, count: int) -> np.ndarray:
    """Large ones touch each other, so they are told apart by their nine decimals."""
    rows = [
        row for row in _table(text.partition(_FORCES)[2]) if not re.match(r"\s*(\d+ +)?-[12] ", row)
    ]
    forces = [re.findall(r"-?\d+\.\d{1,9}", row) for row in rows]
    if [len(own) for own in forces] != [3] * count:
        raise Unreadable("a force is too large for its column, or their table is incomplete")
    return np.array(forces, dtype=float) * units.Hartree / units.Bohr
