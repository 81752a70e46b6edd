"""CP2K: the log of a single point, and the pairs of .xyz files of MD or a relaxation."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, cast

import ase.io
import numpy as np
from ase import Atoms, units
from ase.data import atomic_numbers
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.data.codes.steps import (
    NoStepError,
    Unreadable,
    first_shown,
    frame_of,
    last_found,
    level_keys,
    logs_beside,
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
SINGLE_POINT = r"Run type +(?:ENERGY|WAVEFUNCTION_OPT|WFN_OPT)"
COMMENT = re.compile(r"^ *i = +(\d+),(?: time = +\S+,)? E = +(\S+)", re.M)
_SETUP = re.compile(r"^ (?:CELL\| (?:Vector|Periodicity)|DFT\| (?:Charge|Multiplicity)).*", re.M)
_THREE = r" +(-?\d+\.\d+\S*)" * 3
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
_DISPERSION = {
    "D3(BJ)": r"^ vdW POTENTIAL\| +BJ Damping",
    **{name: rf"^ vdW POTENTIAL\| +DFT-?{name}" for name in ("D2", "D3", "D4")},
    "nonlocal": r"^ vdW POTENTIAL\| +Non-local",
    "vdW": r"^ vdW POTENTIAL\|",
}
_PARAMETERS = {"PBEsol": r"^ FUNCTIONAL\| PBEsol", "revPBE": r"^ FUNCTIONAL\| revPBE"}
_WITHOUT_FUNCTIONAL = {"GFN1-xTB": r"^ (?:xTB\||QS\| Method: +xTB)", "DFTB": r"^ DFTB\|"}
_CORRELATED = {"RPA": r"^ RI-RPA\|", "MP2": r"^ (?:RI-)?MP2\|"}


def cp2k_output_frames(path: Path) -> Iterator[Atoms]:
    """CP2K appends each new run to the file."""
    refuse_signs(path, text := whole_text(path), _REFUSED)
    frames = []
    cut_short = False
    failed = 0
    for run in re.split(f"(?m){LOG}", text)[1:]:
        if (kind := re.search(r"Run type +(\w+)", run)) and not re.search(SINGLE_POINT, run):
            raise NoStepError(
                f"{path} is CP2K's log of {kind[1]}, and no single point. Of MD or a relaxation, "
                "name the -pos- file or the folder"
            )
        if "PROGRAM ENDED" not in run or not (energies := _ENERGY.findall(run)):
            failed += "SCF run NOT converged" in run
            cut_short = True
            continue
        if (atoms := _atoms(run)) is None or not _cells_of_log(run):
            raise Unreadable("it prints no coordinates or no cell; run it with PRINT_LEVEL MEDIUM")
        atoms.cell = _cells_of_log(run)[None]
        atoms.pbc = _periodic(run)
        results: dict[str, Any] = {"energy": float(energies[-1][1]) * in_ev(energies[-1][0])}
        for unit, rows in _FORCES.findall(run)[-1:]:
            results["forces"] = _table(rows) * in_ase_units("forces", unit)
        for unit, rows in _STRESS.findall(run)[-1:] * bool(atoms.pbc.any()):
            results["stress"] = -full_3x3_to_voigt_6_stress(_table(rows)) * in_ase_units(
                "stress", unit
            )
        state = level_keys(path, _level(run)) | _state(run)
        frames.append(frame_of(atoms, results, converged=_has_converged(run), **state))
    return whole_steps(path, frames, cut_short, failed)


def cp2k_frames(path: Path) -> Iterator[Atoms]:
    """Join NAME-pos-1.xyz with NAME-frc-1.xyz, and with the cell and the state of the run."""
    if "-frc-" in path.name:
        raise InputError(
            f"{path} holds CP2K's forces; name the -pos- file beside it, or the folder"
        )
    forces_path = path.with_name(path.name.replace("-pos-", "-frc-"))
    cut_short = False
    steps: list[dict[int, tuple[float, Any]]] = [{}, {}]
    for own, source in zip(steps, dict.fromkeys([path, forces_path]), strict=False):
        with text_of(source) if source.exists() else io.StringIO() as lines:
            try:
                for text in frame_texts(lines):
                    step, energy = COMMENT.findall(text)[0]
                    if not _is_whole(text):
                        raise CutShort
                    own[int(step)] = float(energy), _rows(text)
            except (CutShort, EOFError):
                cut_short = True
    logs = _logs(path)
    # A restarted run leaves several logs, which agree.
    log = logs[0] if len({frozenset(_SETUP.findall(text)) for text in logs}) == 1 else ""
    unconverged = {energy for text in logs for energy in _unconverged_energies(text)}
    cells = _cells(path, log)
    frames = []
    pbc = _periodic(log)
    first = _atoms(log)
    if not cells and any(pbc):
        raise InputError(
            f"{path}: nothing states its cell, or that it has none. Put the run's log, or its "
            ".cell or .restart file, beside it"
        )
    refuse_signs(path, log, _REFUSED)
    state = level_keys(path, _level(log)) | _state(log)
    for step, (energy, (kinds, positions)) in steps[0].items():
        known = first is not None and len(first) == len(kinds)
        atoms = Atoms(first.numbers if first and known else list(map(_element, kinds)), positions)
        results = {"energy": energy * units.Hartree}
        if (steps[1] and step not in steps[1]) or (cells and not cells.keys() & {step, None}):
            cut_short = True
            continue
        if steps[1]:
            results["forces"] = steps[1][step][1][1] * units.Hartree / units.Bohr
        if cells:
            atoms.cell = cells.get(step, cells.get(None))
            atoms.pbc = pbc
        converged = round(energy, 10) not in unconverged
        frames.append(frame_of(atoms, results, converged=converged, step=step, **state))
    return whole_steps(path, frames, cut_short)


def _logs(path: Path) -> list[str]:
    """Return the logs of the project that wrote this trajectory."""
    project = path.name.partition("-pos-")[0]
    logs = []
    for log in logs_beside(path, LOG):
        names = re.findall(r"GLOBAL\| Project name +(\S+)", log)
        logs += [log] * all(Path(own).name == project for own in names)
    return logs


def _has_converged(log: str) -> bool:
    """Tell whether the last SCF in this part of a log has converged."""
    return "SCF run NOT converged" not in log.rpartition("SCF run converged")[2]


def _unconverged_energies(log: str) -> Iterator[float]:
    """Yield them in Hartree, to the ten decimals by which a trajectory's frames are known."""
    start = 0
    for energy in _ENERGY.finditer(log):
        if not _has_converged(log[start : energy.start()]):
            yield round(float(energy[2]), 10)
        start = energy.end()


def _level(log: str) -> Level:
    parts = dict.fromkeys(re.findall(r"(?m)^ FUNCTIONAL\| (\w+): *$", log))
    # Exchange is named before correlation, whatever their order in the input.
    method = usual_name(" ".join(sorted(parts, key=lambda part: ("_C_" in part, part))))
    if method in ("PBE", "PBE XWPBE"):
        method = first_shown(log, _PARAMETERS) or "PBE"
    share = float(last_found(r"HFX_INFO\| FRACTION: +(\S+)", log) or 0)
    if "BECKE88 LYP VWN" in method and share == 0.2:
        method = "B3LYP"
    elif share and not any(part.startswith("HYB_") for part in parts):
        screening = float(last_found(r"HFX_INFO\| Omega: +(\S+)", log) or 0) / units.Bohr
        method = hybrid_name(method, share, screening) if method else "HF"
    if correlated := first_shown(log, _CORRELATED):
        method = correlated if method == "HF" else f"{correlated}@{method}"
    return Level(
        method or first_shown(log, _WITHOUT_FUNCTIONAL),
        dispersion=first_shown(log, _DISPERSION) if method else "",
        hubbard=_hubbard(log),
    )


def _hubbard(log: str) -> list[tuple[str, float]] | None:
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
    """Return the cell of each step, or under None that of all."""
    stem = re.sub(r"-pos(-\d+)\..*", r"\1", path.name)
    for source in path.parent.glob("*.cell*"):
        if source.name.startswith(f"{stem}.cell"):
            with text_of(source) as lines:
                rows = [line.split() for line in lines if _is_whole(line) and line[0] != "#"]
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


def _periodic(log: str) -> list[bool]:
    axes = re.findall(r"(?:CELL|POISSON)\| Periodicity +(\w+)", log) or ["XYZ"]
    return [all(axis in own for own in axes) for axis in "XYZ"]


def _state(log: str) -> dict[str, float]:
    """Tight-binding runs state their charge only as the sum of Mulliken's."""
    total = r"# Total charge(?: and spin +\S+)? +\S+ +(-?\d+\.\d+)"
    summed = {name: float(round(own)) for name, own in stated(log, charge=total).items()}
    return summed | stated(
        log, charge=r"DFT\| Charge +(-?\d+)", multiplicity=r"DFT\| Multiplicity +(\d+)"
    )


def _table(rows: str) -> np.ndarray:
    return np.array([re.findall(_THREE, row)[0] for row in rows.splitlines()], dtype=float)


def _atoms(log: str) -> Atoms | None:
    """Return those that the log begins with. Their elements are not the names of their kinds."""
    if not (found := _COORDINATES.search(log)):
        return None
    return Atoms([int(row.split()[3]) for row in found[1].splitlines()], _table(found[1]))


def _is_whole(text: str) -> bool:
    """A last line without its end is whole if its last number has all its decimals."""
    decimals = [len(word.partition(".")[2]) for word in text.split()[-2:]]
    return text.endswith("\n") or (len(decimals) == 2 and 0 < decimals[0] == decimals[1])


def _rows(text: str) -> tuple[list[str], np.ndarray]:
    """Return the names and the vectors (N, 3) of one frame."""
    rows = [line.split() for line in text.splitlines()[2:]]
    return [row[0] for row in rows], np.array([row[1:4] for row in rows], dtype=float)


def _element(kind: str) -> str:
    symbol = re.split(r"[\d_]", kind)[0]
    if symbol not in atomic_numbers:
        raise Unreadable(f"the kind {kind} does not name its element; put the run's log beside it")
    return symbol
