"""The reader of Gaussian's log files.

A log holds one or more jobs, each with one or more steps. A step prints an energy for every method
on the way to the one that was asked for, and the forces belong to the highest of these.
"""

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
    refuse_biases,
    refuse_signs,
    whole_steps,
    whole_text,
)
from ase_uq.data.level_names import Level, usual_name
from ase_uq.errors import AseUqWarning

_NUMBER = r" *(-?\d+\.\d+(?:[DE][-+]\d+)?)"
_COMBINED_ENERGIES = {
    "^ Counterpoise": rf"^ Counterpoise:? corrected energy ={_NUMBER}",
    "^ ONIOM": rf"^ ONIOM: extrapolated energy ={_NUMBER}",
}
"""For each job that combines calculations, the pattern that shows it and that of its energy."""
_METHOD_ENERGIES = (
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
_ENERGY = re.compile(f"(?:{'|'.join(_METHOD_ENERGIES)}){_NUMBER}", re.M)
"""The energy of any method. A step prints them from the lowest method to the highest."""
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
"""The kinds of calculation that are not read. The unnamed one is any unknown total energy."""
_BIASES = {"an applied field (Field)": r"\bField *[=(][=( ]*+(?!NoChk|[XYZ]+[-+]0+\b)"}
"""The applied fields, as the keywords of a job show them. The rest of the log also shows the
fields of numerical derivatives, which leave the label as it is.
"""
_DISPERSION = {"GD2": "D2", "GD3": "D3", "GD3BJ": "D3(BJ)"}
_CHARGE_AND_MULTIPLICITY = r"Charge = *(-?\d+) Multiplicity = *(\d+)(?! in fragment)"
_FORCES_HEADING = "Forces (Hartrees/Bohr)"
_END_OF_GEOMETRY = re.compile(
    r"^ (?:Numerically differentiating|Original coordinates restored|1[\\|]1[\\|])", re.M
)
"""What follows this belongs to displaced geometries that are not printed, or is the archive."""
LATTICE_VECTOR = -2
"""The atomic number under which a lattice vector is listed. A dummy atom has -1, and a ghost 0."""
_TAIL_LENGTH = 2000
"""Characters at the end of the log in which a finished job reports its termination."""
_SCF_WARNING_LENGTH = 200
"""Characters before "SCF Done" that are searched for a warning that it did not converge."""


def gaussian_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each complete step of each job in a Gaussian log."""
    text = whole_text(path)
    refuse_signs(path, text, _REFUSED)
    frames = []
    state = {}
    route = ""
    forces_left_out = False
    for job in re.split(r"(?<=Normal termination)", text):
        refuse_biases(path, _route(job), _BIASES)
        # A job that Gaussian adds itself, as Freq after Opt, does not repeat all keywords.
        if "genchk" not in _route(job).lower():
            route = _route(job)
        # Of several layers, the first is the real system.
        found = re.search(_CHARGE_AND_MULTIPLICITY, job)
        if found:
            state = {"charge": int(found[1]), "multiplicity": int(found[2])}
        basis = last_found(r"^ Standard basis: (\S+)", job)
        # Forces are always in the input orientation, so they need the positions in it too.
        has_input_orientation = bool(re.search("(Input|Z-Matrix) orientation:", job))
        for step, energy in _steps_with_energy(job, has_input_orientation):
            atoms = _atoms(step)
            results: dict[str, Any] = {"energy": float(energy[1].replace("D", "E")) * units.Hartree}
            after_energy = step[energy.end() :]
            if _FORCES_HEADING in after_energy:
                if has_input_orientation:
                    results["forces"] = _forces(after_energy, len(atoms))
                else:
                    forces_left_out = True
            keys = _level(basis, route, step, energy[0]).info() | state
            frames.append(frame_of(atoms, results, converged=_has_converged(step), **keys))
    if forces_left_out:
        warnings.warn(
            f"{path}: its forces are left out. They are in the input orientation, which the file "
            "does not print; run with NoSymm or Geom=PrintInputOrient",
            AseUqWarning,
            stacklevel=2,
        )
    return whole_steps(path, frames, cut_short=" termination" not in text[-_TAIL_LENGTH:])


def _steps_with_energy(
    job: str, has_input_orientation: bool
) -> Iterator[tuple[str, re.Match[str]]]:
    """Yield the text of each complete step of a job, with the match of its final energy."""
    orientation = "(?:Input|Z-Matrix)" if has_input_orientation else "Standard"
    parts = parts_from(f"{orientation} orientation:", job)
    if " termination" not in job and "Cartesian Forces:" not in parts[-1]:
        parts.pop()
    combined = _combined_energy_pattern(job)
    steps = _joined_steps(parts[1:], combined) if combined else map(_at_one_geometry, parts[1:])
    for step in steps:
        if combined:
            energies = list(re.finditer(combined, step, re.M))
        else:
            energies = list(_ENERGY.finditer(step.partition(_FORCES_HEADING)[0]))
        if energies:
            yield step, energies[-1]


def _combined_energy_pattern(job: str) -> str:
    """Return the pattern of the energy of a counterpoise or ONIOM job, or "" for any other."""
    for sign, energy in _COMBINED_ENERGIES.items():
        if re.search(sign, job, re.M):
            return energy
    return ""


def _has_converged(step: str) -> bool:
    last_scf = step[max(step.rfind("SCF Done") - _SCF_WARNING_LENGTH, 0) :]
    return not re.search(r"criterion not met\.\s+SCF Done|Convergence failure", last_scf)


def _route(job: str) -> str:
    """Return the keywords of a job. They are broken into lines anywhere, also inside a word."""
    found = re.search(r"(?m)^ #.*\n(?: (?!--).*\n){0,9}(?= --)|^ #.*", job)
    # Each line holds 70 characters after a leading space.
    return "".join(line[1:71] for line in found[0].splitlines()) if found else ""


def _level(basis: str, route: str, step: str, energy: str) -> Level:
    """Return a step's level of theory. ``energy`` is the text in which it prints its label."""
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
    """Return the name of the method whose energy is printed in the text ``energy``.

    Restricted and unrestricted runs count as one level, as for a molecule and its radicals.
    """
    scf = usual_name(last_found(r"^ SCF Done: +E\((?:RO(?!3?LYP)|R|U)?(\S+)\)", step))
    if "SCF Done" in energy or ("NIter" in step and energy.startswith(" Energy=")):
        return scf
    if "E(TD" in energy or "E(CIS" in energy:
        return "CIS" if scf == "HF" and "E(CIS" in energy else f"TD-{scf}"
    if re.search(r"E\((?:CORR|Corr|CI)\)", energy):
        named = last_found(r"(?i)\b(?:RO|R|U)?(CCS?D|QCISD|CIS?D|BD)\b", route)
        return named.upper() or "correlated"
    return last_found(r"(MP\d(?:\(\w+\))?|\w+\(T\)|(?<=E\()[\w-]+)", energy)


def _at_one_geometry(step: str) -> str:
    """Cut a step's text off where, after its first energy, it goes on to another geometry."""
    first_energy = _ENERGY.search(step)
    if not first_energy:
        return step
    next_geometry = step.find("Standard orientation:", first_energy.end())
    if next_geometry > 0:
        step = step[:next_geometry]
    end = _END_OF_GEOMETRY.search(step, first_energy.end())
    return step[: end.start()] if end else step


def _joined_steps(parts: list[str], energy_pattern: str) -> Iterator[str]:
    """Join the parts up to each combined energy, since each fragment may print a geometry."""
    step = ""
    for part in parts:
        step += part
        if re.search(energy_pattern, part, re.M):
            yield step
            step = ""
        elif not re.search("SCF Done|Energy=", step):
            step = ""  # nothing was computed at this geometry


def _table_rows(text: str) -> list[str]:
    """Return the rows of the first table in the text, which lie between two rules of dashes."""
    blocks = re.split(r"(?m)^ *-{20,} *$", text, maxsplit=3)
    rows = next(block for block in blocks[1:] if re.match(r"\s*\d", block) or not block.strip())
    return list(filter(str.strip, rows.splitlines()))


def _atoms(step: str) -> Atoms:
    """Return the geometry with which a step begins, without dummy atoms."""
    rows = [row.split() for row in _table_rows(step)]
    numbers = np.array([int(row[1]) for row in rows])
    positions = np.array([re.findall(r"-?\d+\.\d{6}", " ".join(row)) for row in rows], dtype=float)
    if (numbers == 0).any():
        raise Unreadable("it has ghost atoms (Bq), so its energy is not that of the atoms alone")
    atoms = Atoms(numbers[numbers > 0], positions[numbers > 0])
    vectors = positions[numbers == LATTICE_VECTOR]
    atoms.cell[: len(vectors)] = vectors
    atoms.pbc[: len(vectors)] = True
    return atoms


def _forces(text: str, atom_count: int) -> np.ndarray:
    """Return the forces (N, 3) in eV/Å, without the rows of dummy atoms and lattice vectors."""
    table = _table_rows(text.partition(_FORCES_HEADING)[2])
    rows = [row for row in table if not re.match(r"\s*(\d+ +)?-[12] ", row)]
    # Large components touch each other, so they are told apart by their nine decimals.
    forces = [re.findall(r"-?\d+\.\d{1,9}", row) for row in rows]
    if [len(components) for components in forces] != [3] * atom_count:
        raise Unreadable("a force is too large for its column, or their table is incomplete")
    return np.array(forces, dtype=float) * units.Hartree / units.Bohr
