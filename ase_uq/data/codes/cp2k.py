"""The readers of CP2K's output.

A single point is read from its log. MD or a relaxation is read from the pair of .xyz files with
its positions and forces, while the files beside them give the cell and the level of theory.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, cast

import ase.io
import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.data.codes.steps import (
    NONZERO,
    NoStepError,
    Unreadable,
    first_shown,
    frame_of,
    last_found,
    level_keys,
    logs_beside,
    refuse_biases,
    refuse_signs,
    stated,
    text_of,
    whole_steps,
    whole_text,
)
from ase_uq.data.codes.xyz import CutShort, frame_texts
from ase_uq.data.level_names import Level, hybrid_name, usual_name
from ase_uq.data.units import in_ase_units, in_ev
from ase_uq.errors import InputError

LOG = r"^ CP2K\| version string"
"""The line with which each run begins in a log."""
SINGLE_POINT = r"Run type +(?:ENERGY|WAVEFUNCTION_OPT|WFN_OPT)"
"""The line of a log that shows a run at one geometry."""
COMMENT = re.compile(r"^ *i = +(\d+),(?: time = +\S+,)? E = +(\S+)", re.M)
"""The comment line of a trajectory's frame, with the step and the energy in Hartree as groups."""
_SETUP = re.compile(r"^ (?:CELL\| (?:Vector|Periodicity)|DFT\| (?:Charge|Multiplicity)).*", re.M)
"""The lines in which two logs must agree to be of the same system."""
_THREE_NUMBERS = r" +(-?\d+\.\d+\S*)" * 3
_COORDINATES = re.compile(
    r"^ +Atom +Kind +Element +X +Y +Z +Z\(eff\).*\n\s*\n?((?: +\d.*\n)+)", re.M
)
_ENERGY = re.compile(
    r"^ ENERGY\| Total FORCE_EVAL \( *\w+ *\) energy [\[(](\S+?)[\])]:? +(\S+)", re.M
)
_FORCES = re.compile(
    r"^ (?:ATOMIC FORCES in|FORCES\| Atomic forces) \[(\S+)\]\s*\n.*\n"
    r"((?: (?:FORCES\|)? +\d.*\n)+)",
    re.M,
)
_STRESS = re.compile(
    r"^ (?:STRESS\| \w+ stress tensor|(?:NUMERICAL )?STRESS TENSOR) \[(\S+)\]\s*\n"
    r".*\n((?:.*\n){3})",
    re.M,
)
_REFUSED = {
    "": r"^ ENERGY\| Total FORCE_EVAL \( *(?!QS|FIST|NNP)\w+ *\)",
    "ghost atoms": r"^ +The atoms of this atomic kind are GHOST atoms",
    "a biasing potential": r"^ METADYN|^ +META\| |^ +Number of restraints: +[1-9]",
}
"""The kinds of calculation that are not read. The unnamed one is any other FORCE_EVAL method."""
_BIASES = {
    "an applied electric field": rf"^ PERIODIC_EFIELD\| Intensity .*: +{NONZERO}"
    rf"|^ +Electric field interaction energy: +{NONZERO}",
    "a restraint on charges or spins": rf"^ +\w+ restraint energy: +{NONZERO}",
    "constrained DFT (CDFT)": r"^ +CDFT SCF iter",
}
"""The applied fields and restraints, each with the pattern that shows it."""
_DISPERSION = {
    "D3(BJ)": r"^ vdW POTENTIAL\| +BJ Damping",
    **{name: rf"^ vdW POTENTIAL\| +DFT-?{name}" for name in ("D2", "D3", "D4")},
    "nonlocal": r"^ vdW POTENTIAL\| +Non-local",
    "vdW": r"^ vdW POTENTIAL\|",
}
"""The pattern that shows each dispersion correction. The first that matches counts."""
_PBE_VARIANTS = {"PBEsol": r"^ FUNCTIONAL\| PBEsol", "revPBE": r"^ FUNCTIONAL\| revPBE"}
_WITHOUT_FUNCTIONAL = {"GFN1-xTB": r"^ (?:xTB\||QS\| Method: +xTB)", "DFTB": r"^ DFTB\|"}
_CORRELATED = {"RPA": r"^ RI-RPA\|", "MP2": r"^ (?:RI-)?MP2\|"}
_ENERGY_DECIMALS = 10
"""A trajectory prints energies in Hartree to so many decimals, which match a frame to the log."""


class _TrajectoryStep(NamedTuple):
    """One frame of a -pos- or a -frc- file."""

    energy: float
    """In Hartree."""
    kinds: list[str]
    """CP2K's name for each atom, which need not be its element."""
    vectors: np.ndarray
    """(N, 3): positions in Å, or forces in Hartree/Bohr."""


def cp2k_output_frames(path: Path) -> Iterator[Atoms]:
    """Yield a labelled frame for each single point in a log. CP2K appends new runs to the file."""
    text = whole_text(path)
    refuse_signs(path, text, _REFUSED)
    refuse_biases(path, text, _BIASES)
    frames = []
    cut_short = False
    failed = 0
    for run in re.split(f"(?m){LOG}", text)[1:]:
        run_type = re.search(r"Run type +(\w+)", run)
        if run_type and not re.search(SINGLE_POINT, run):
            raise NoStepError(
                f"{path} is CP2K's log of {run_type[1]}, and no single point. Of MD or a "
                "relaxation, name the -pos- file or the folder"
            )
        if "PROGRAM ENDED" in run and _ENERGY.search(run):
            frames.append(_single_point(path, run))
        else:
            failed += "SCF run NOT converged" in run
            cut_short = True
    return whole_steps(path, frames, cut_short, failed)


def _single_point(path: Path, run: str) -> Atoms:
    """Return the frame of one finished run, with the last of each result that it prints."""
    atoms = _initial_atoms(run)
    if atoms is None or not _cells_of_log(run):
        raise Unreadable("it prints no coordinates or no cell; run it with PRINT_LEVEL MEDIUM")
    atoms.cell = _cells_of_log(run)[None]
    atoms.pbc = _periodic_axes(run)
    unit, energy = _ENERGY.findall(run)[-1]
    results: dict[str, Any] = {"energy": float(energy) * in_ev(unit)}
    force_tables = _FORCES.findall(run)
    if force_tables:
        unit, rows = force_tables[-1]
        results["forces"] = _vectors(rows) * in_ase_units("forces", unit)
    stress_tables = _STRESS.findall(run)
    if stress_tables and atoms.pbc.any():
        unit, rows = stress_tables[-1]
        stress = -full_3x3_to_voigt_6_stress(_vectors(rows))  # ASE's sign is the opposite
        results["stress"] = stress * in_ase_units("stress", unit)
    state = level_keys(path, _level(run)) | _charge_and_multiplicity(run)
    return frame_of(atoms, results, converged=_has_converged(run), **state)


def cp2k_frames(path: Path) -> Iterator[Atoms]:
    """Yield the frames of NAME-pos-1.xyz, with the forces of NAME-frc-1.xyz if that exists."""
    if "-frc-" in path.name:
        raise InputError(
            f"{path} holds CP2K's forces; name the -pos- file beside it, or the folder"
        )
    positions, cut_short = _read_trajectory(path)
    forces: dict[int, _TrajectoryStep] = {}
    forces_path = path.with_name(path.name.replace("-pos-", "-frc-"))
    if forces_path != path:
        forces, forces_cut_short = _read_trajectory(forces_path)
        cut_short |= forces_cut_short
    logs = _project_logs(path)
    # A restarted run leaves several logs. They are used only if they agree.
    setups = {frozenset(_SETUP.findall(text)) for text in logs}
    log = logs[0] if len(setups) == 1 else ""
    unconverged = {energy for text in logs for energy in _unconverged_energies(text)}
    cells = _cells(path, log)
    pbc = _periodic_axes(log)
    initial = _initial_atoms(log)
    if not cells and any(pbc):
        raise InputError(
            f"{path}: nothing states its cell, or that it has none. Put the run's log, or its "
            ".cell or .restart file, beside it"
        )
    refuse_signs(path, log, _REFUSED)
    refuse_biases(path, "".join(logs), _BIASES)
    state = level_keys(path, _level(log)) | _charge_and_multiplicity(log)
    frames = []
    for number, step in positions.items():
        atoms = _atoms_of_step(step, initial)
        cell = cells.get(number, cells.get(None))
        if (forces and number not in forces) or (cells and cell is None):
            cut_short = True
            continue
        results: dict[str, Any] = {"energy": step.energy * units.Hartree}
        if forces:
            results["forces"] = forces[number].vectors * units.Hartree / units.Bohr
        if cells:
            atoms.cell = cell
            atoms.pbc = pbc
        converged = round(step.energy, _ENERGY_DECIMALS) not in unconverged
        frames.append(frame_of(atoms, results, converged=converged, step=number, **state))
    return whole_steps(path, frames, cut_short)


def _read_trajectory(path: Path) -> tuple[dict[int, _TrajectoryStep], bool]:
    """Return the complete frames by step number, and whether the file is cut short."""
    steps: dict[int, _TrajectoryStep] = {}
    if not path.exists():
        return steps, False
    with text_of(path) as lines:
        try:
            for text in frame_texts(lines):
                number, energy = COMMENT.findall(text)[0]
                if not _is_whole(text):
                    return steps, True
                steps[int(number)] = _TrajectoryStep(float(energy), *_kinds_and_vectors(text))
        except (CutShort, EOFError):
            return steps, True
    return steps, False


def _atoms_of_step(step: _TrajectoryStep, initial: Atoms | None) -> Atoms:
    """Take the elements from the log's ``initial`` atoms if they fit, and else from the kinds."""
    if initial and len(initial) == len(step.kinds):
        return Atoms(initial.numbers, step.vectors)
    return Atoms([_element(kind) for kind in step.kinds], step.vectors)


def _project_logs(path: Path) -> list[str]:
    """Return the logs of the project that wrote this trajectory."""
    project = path.name.partition("-pos-")[0]
    logs = []
    for log in logs_beside(path, LOG):
        names = re.findall(r"GLOBAL\| Project name +(\S+)", log)
        if all(Path(name).name == project for name in names):
            logs.append(log)
    return logs


def _has_converged(log: str) -> bool:
    """Tell whether the last SCF in this part of a log has converged."""
    return "SCF run NOT converged" not in log.rpartition("SCF run converged")[2]


def _unconverged_energies(log: str) -> Iterator[float]:
    """Yield the energy in Hartree of each step whose SCF did not converge."""
    start = 0
    for energy in _ENERGY.finditer(log):
        if not _has_converged(log[start : energy.start()]):
            yield round(float(energy[2]), _ENERGY_DECIMALS)
        start = energy.end()


def _level(log: str) -> Level:
    """Return the level of theory, put together from the parts that the log prints."""
    parts = dict.fromkeys(re.findall(r"(?m)^ FUNCTIONAL\| (\w+): *$", log))
    # Exchange is named before correlation, whatever their order in the input.
    method = usual_name(" ".join(sorted(parts, key=lambda part: ("_C_" in part, part))))
    if method in ("PBE", "PBE XWPBE"):
        method = first_shown(log, _PBE_VARIANTS) or "PBE"
    exact_exchange = float(last_found(r"HFX_INFO\| FRACTION: +(\S+)", log) or 0)
    # B3LYP is these three parts with 20% of exact exchange.
    if "BECKE88 LYP VWN" in method and exact_exchange == 0.2:
        method = "B3LYP"
    elif exact_exchange and not any(part.startswith("HYB_") for part in parts):
        screening = float(last_found(r"HFX_INFO\| Omega: +(\S+)", log) or 0) / units.Bohr
        method = hybrid_name(method, exact_exchange, screening) if method else "HF"
    correlated = first_shown(log, _CORRELATED)
    if correlated:
        method = correlated if method == "HF" else f"{correlated}@{method}"
    return Level(
        method or first_shown(log, _WITHOUT_FUNCTIONAL),
        dispersion=first_shown(log, _DISPERSION) if method else "",
        hubbard=_hubbard(log),
    )


def _hubbard(log: str) -> list[tuple[str, float]] | None:
    """Return the elements with their U - J in eV, or None if there is a U of unknown size."""
    if " DFT+U|" not in log:
        return []
    table = _COORDINATES.search(log)
    elements = {row.split()[1]: row.split()[2] for row in table[1].splitlines()} if table else {}
    kinds = re.split(r"(?m)^ +(\d+)\. Atomic kind:", log)
    values = [
        (elements.get(number, ""), float(u))
        for number, text in zip(kinds[1::2], kinds[2::2], strict=True)
        for u in re.findall(r"\(U - J\) value in \[eV\]: +(\S+)", text)
    ]
    return values if values and elements else None


def _cells(path: Path, log: str) -> dict[int | None, np.ndarray]:
    """Return the cell (3, 3) in Å by step number, or a constant cell under the key None.

    It is taken from the .cell file, or else from the .restart file, or else from the log.
    """
    stem = re.sub(r"-pos(-\d+)\..*", r"\1", path.name)
    for source in path.parent.glob("*.cell*"):
        if source.name.startswith(f"{stem}.cell"):
            with text_of(source) as lines:
                rows = [line.split() for line in lines if _is_whole(line) and line[0] != "#"]
            # A row holds the step, the time and the nine components of the cell.
            rows = [row for row in rows if len(row) >= 11]
            return {int(row[0]): np.reshape(row[2:11], (3, 3)).astype(float) for row in rows}
    restart = path.with_name(f"{stem}.restart")
    text = restart.read_text("utf-8", "replace") if restart.exists() else log
    if re.search("NP[TE]_|CELL_OPT|MSST", text):
        raise InputError(f"{path}: its cell moves, and there is no {stem}.cell beside it")
    if restart.exists():
        return {None: cast(Atoms, ase.io.read(restart, format="cp2k-restart")).cell.array}
    return _cells_of_log(log)


def _cells_of_log(log: str) -> dict[int | None, np.ndarray]:
    vectors = re.findall(r"CELL\| Vector [abc] \[angstrom\]: +(\S+) +(\S+) +(\S+)", log)
    return {None: np.array(vectors[:3], dtype=float)} if len(vectors) >= 3 else {}


def _periodic_axes(log: str) -> list[bool]:
    """Return which axes are periodic for both the cell and the Poisson solver."""
    settings = re.findall(r"(?:CELL|POISSON)\| Periodicity +(\w+)", log) or ["XYZ"]
    return [all(axis in setting for setting in settings) for axis in "XYZ"]


def _charge_and_multiplicity(log: str) -> dict[str, float]:
    """Return what the log states. Tight binding gives its charge only as the sum of Mulliken's."""
    total = r"# Total charge(?: and spin +\S+)? +\S+ +(-?\d+\.\d+)"
    mulliken = {name: float(round(value)) for name, value in stated(log, charge=total).items()}
    return mulliken | stated(
        log, charge=r"DFT\| Charge +(-?\d+)", multiplicity=r"DFT\| Multiplicity +(\d+)"
    )


def _vectors(rows: str) -> np.ndarray:
    """Return the first three adjacent decimal numbers of each row of a table."""
    return np.array([re.findall(_THREE_NUMBERS, row)[0] for row in rows.splitlines()], dtype=float)


def _initial_atoms(log: str) -> Atoms | None:
    """Return the atoms that the log begins with, whose elements it gives by atomic number."""
    found = _COORDINATES.search(log)
    if not found:
        return None
    return Atoms([int(row.split()[3]) for row in found[1].splitlines()], _vectors(found[1]))


def _is_whole(text: str) -> bool:
    """Tell whether the last line has its end, or at least all decimals of its last number."""
    decimals = [len(word.partition(".")[2]) for word in text.split()[-2:]]
    return text.endswith("\n") or (len(decimals) == 2 and 0 < decimals[0] == decimals[1])


def _kinds_and_vectors(text: str) -> tuple[list[str], np.ndarray]:
    """Return the names and the vectors (N, 3) of one frame."""
    rows = [line.split() for line in text.splitlines()[2:]]
    return [row[0] for row in rows], np.array([row[1:4] for row in rows], dtype=float)


def _element(kind: str) -> str:
    """Return the element with which the name of a kind, such as ``Fe1`` or ``O_water``, begins."""
    symbol = re.split(r"[\d_]", kind)[0]
    if symbol not in atomic_numbers:
        raise Unreadable(f"the kind {kind} does not name its element; put the run's log beside it")
    return symbol
