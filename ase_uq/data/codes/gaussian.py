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
    last_found,
    parts_from,
    refuse_signs,
    whole_steps,
    whole_text,
)
from ase_uq.data.level_names import Level, usual_name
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
    "CIS(D)": r"^ #.*\bCIS(?:=?\((?:[^)]*,)? *|=)D\b|E\(CIS\(D\)\)",
    "ADMP": r"^ #.*\bADMP\b",
    "background charges": r"^ Point Charges:|^ Background charge distribution",
    "": r"^ Total Energy, E\((?!TD|CIS/|CIS\)|EOM)[^=]*",
}
_DISPERSION = {"GD2": "D2", "GD3": "D3", "GD3BJ": "D3(BJ)"}
_STATE = r"Charge = *(-?\d+) Multiplicity = *(\d+)(?! in fragment)"
_FORCES = "Forces (Hartrees/Bohr)"
_ELSEWHERE = re.compile(
    r"^ (?:Numerically differentiating|Original coordinates restored|1[\\|]1[\\|])", re.M
)
"""What follows is of displaced geometries that are not printed, or is the archive."""
DUMMY = -1
LATTICE_VECTOR = -2


def gaussian_frames(path: Path) -> Iterator[Atoms]:
    text = whole_text(path)
    frames = []
    state = {}
    turned = False
    refuse_signs(path, text, _REFUSED)
    route = ""
    for job in re.split(r"(?<=Normal termination)", text):
        # A job that Gaussian adds itself, as Freq after Opt, does not repeat all keywords.
        if "genchk" not in _route(job).lower():
            route = _route(job)
        own_axes = bool(re.search("(Input|Z-Matrix) orientation:", job))
        steps = parts_from(f"{'(?:Input|Z-Matrix)' if own_axes else 'Standard'} orientation:", job)
        if found := re.search(_STATE, job):  # of several layers, the first is the real system
            state = {"charge": int(found[1]), "multiplicity": int(found[2])}
        if " termination" not in job and "Cartesian Forces:" not in steps[-1]:
            steps.pop()
        job_basis = last_found(r"^ Standard basis: (\S+)", job)
        whole = next((own for sign, own in _OF_THE_WHOLE.items() if re.search(sign, job, re.M)), "")
        for step in _joined(steps[1:], whole) if whole else map(_at_one_geometry, steps[1:]):
            energies = list(re.compile(whole, re.M).finditer(step) if whole else _energies(step))
            if not energies:
                continue
            energy = energies[-1]
            atoms = _atoms(step)
            results: dict[str, Any] = {"energy": float(energy[1].replace("D", "E")) * units.Hartree}
            if _FORCES in (rest := step[energy.end() :]):
                turned |= not own_axes
                results |= {"forces": _forces(rest, len(atoms))} if own_axes else {}
            last_scf = step[max(step.rfind("SCF Done") - 200, 0) :]
            doubt = re.search(r"criterion not met\.\s+SCF Done|Convergence failure", last_scf)
            level = _level(job_basis, route, step, energy[0]).info()
            frames.append(frame_of(atoms, results, converged=not doubt, **level, **state))
    if turned:
        warnings.warn(
            f"{path}: its forces are left out. They are in the input orientation, which the file "
            "does not print; run with NoSymm or Geom=PrintInputOrient",
            AseUqWarning,
            stacklevel=2,
        )
    return whole_steps(path, frames, " termination" not in text[-2000:])


def _route(job: str) -> str:
    """Return the keywords of a job. They are broken into lines anywhere, also inside a word."""
    found = re.search(r"(?m)^ #.*\n(?: (?!--).*\n){0,9}(?= --)|^ #.*", job)
    return "".join(line[1:71] for line in found[0].splitlines()) if found else ""


def _level(basis: str, route: str, step: str, energy: str) -> Level:
    """``energy`` is the text by which the step prints its label."""
    if "ONIOM" in energy:
        return Level(last_found(r"(?i)ONIOM\(\S+\)", route) or "ONIOM")
    if "Counterpoise" in energy:
        energy = "".join(found[0] for found in list(_ENERGY.finditer(step))[-1:])
    scheme = last_found(r"(?i)\bEm\w*[=(]+(GD2|GD3BJ|GD3|PFD)\b", route).upper()
    return Level(
        _method(route, step, energy),
        basis=basis,
        dispersion=_DISPERSION.get(scheme, scheme),
        solvent=last_found(r"^ Solvent +: ([^,\n]+)", step),
    )


def _method(route: str, step: str, energy: str) -> str:
    """Restricted and unrestricted runs are one level, as for a molecule and its radicals."""
    scf = usual_name(last_found(r"^ SCF Done: +E\((?:RO(?!3?LYP)|R|U)?(\S+)\)", step))
    if "SCF Done" in energy or ("NIter" in step and energy.startswith(" Energy=")):
        return scf
    if "E(TD" in energy or "E(CIS" in energy:
        return "CIS" if scf == "HF" and "E(CIS" in energy else f"TD-{scf}"
    if re.search(r"E\((?:CORR|Corr|CI)\)", energy):
        named = last_found(r"(?i)\b(?:RO|R|U)?(CCS?D|QCISD|CIS?D|BD)\b", route)
        return named.upper() or "correlated"
    return last_found(r"(MP\d(?:\(\w+\))?|\w+\(T\)|(?<=E\()[\w-]+)", energy)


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
    atoms.cell[: len(vectors)] = vectors
    atoms.pbc[: len(vectors)] = True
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
