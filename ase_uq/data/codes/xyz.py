"""Extended XYZ as people and other programs write it, and CP2K's pairs of .xyz files."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import cast

import ase.io
import numpy as np
from ase import Atoms, units
from ase.io.extxyz import read_xyz

from ase_uq.data.codes.steps import parsed, stated, text_of, whole_steps, whole_text
from ase_uq.data.labels import with_results
from ase_uq.errors import InputError

CP2K_COMMENT = re.compile(r"^ *i = +(\d+),(?: time = +\S+,)? E = +(\S+)", re.M)
LOG_HEAD = 20_000
"""Characters, within which CP2K's log names the program and the project."""
_CP2K_SETUP = re.compile(
    r"^ (?:CELL\| (?:Vector|Periodicity)|DFT\| (?:Charge|Multiplicity)).*", re.M
)
_KEYS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_ANY_CASE = re.compile(rf""""[^"]*"|(?<!\S)({"|".join(_KEYS)})(?= *=)""", re.I)
_VOIGT = re.compile(r"""(?<!\S)(stress|virial)(?= *= *"\s*(\S+\s+){5}[^\s"]+\s*")""")
_ISOTOPES = {"D": 2.01410178, "T": 3.01604928}
_ISOTOPE = re.compile(r"^[ \t]*([DT])(?=[ \t])", re.M)


def xyz_frames(path: Path) -> Iterator[Atoms]:
    with text_of(path) as lines:
        yield from map(_frame, _texts(lines))


def cp2k_frames(path: Path) -> Iterator[Atoms]:
    """Join NAME-pos-1.xyz with NAME-frc-1.xyz, and with the cell and the state of the run."""
    if "-frc-" in path.name:
        raise InputError(
            f"{path} holds CP2K's forces; name the -pos- file beside it, or the folder"
        )
    forces_path, cut_short = path.with_name(path.name.replace("-pos-", "-frc-")), False
    steps: list[dict[int, tuple[float, Atoms]]] = [{}, {}]
    for own, source in zip(steps, dict.fromkeys([path, forces_path]), strict=False):
        with text_of(source) if source.exists() else io.StringIO() as lines:
            try:
                for text in _texts(lines):
                    step, energy = CP2K_COMMENT.findall(text)[0]
                    if not text.endswith("\n"):
                        raise EOFError
                    own[int(step)] = float(energy), parsed(text, "xyz")[0]
            except EOFError:
                cut_short = True
    log = _cp2k_log(path)
    cells, frames = _cp2k_cells(path, log), []
    axes = re.findall(r"(?:CELL|POISSON)\| Periodicity +(\w+)", log) or ["XYZ"]
    pbc = [all(axis in own for own in axes) for axis in "XYZ"]
    if not cells and any(pbc):
        raise InputError(
            f"{path}: nothing states its cell, or that it has none. Put the run's log, or its "
            ".cell or .restart file, beside it"
        )
    state = stated(log, charge=r"DFT\| Charge +(-?\d+)", multiplicity=r"DFT\| Multiplicity +(\d+)")
    state = {name: own for name, own in state.items() if own != (name == "multiplicity")}
    for step, (energy, atoms) in steps[0].items():
        results = {"energy": energy * units.Hartree}
        if (steps[1] and step not in steps[1]) or (cells and not cells.keys() & {step, None}):
            cut_short = True
            continue
        if steps[1]:
            results["forces"] = steps[1][step][1].positions * units.Hartree / units.Bohr
        if cells:
            atoms.cell, atoms.pbc = cells.get(step, cells.get(None)), pbc
        atoms.info = {"step": step, "energy_unit": "eV"} | state
        frames.append(with_results(atoms, results))
    return whole_steps(path, frames, cut_short)


def _cp2k_log(path: Path) -> str:
    """Return the log of the run that wrote this trajectory, or "" if none is surely its own."""
    project, logs = path.name.partition("-pos-")[0], []
    for source in sorted(own for own in path.parent.iterdir() if own.is_file()):
        with suppress(OSError, EOFError), text_of(source) as stream:
            head = stream.read(LOG_HEAD)
            names = re.findall(r"GLOBAL\| Project name +(\S+)", head)
            if "CP2K| version string" in head and all(Path(own).name == project for own in names):
                logs.append(whole_text(source))
    # A restarted run leaves several logs, which agree.
    setups = {frozenset(_CP2K_SETUP.findall(log)) for log in logs}
    return logs[0] if len(setups) == 1 else ""


def _cp2k_cells(path: Path, log: str) -> dict[int | None, np.ndarray]:
    """Return the cell of each step, or under None that of all."""
    stem = re.sub(r"-pos(-\d+)\..*", r"\1", path.name)
    for source in path.parent.glob("*.cell*"):
        if source.name.startswith(f"{stem}.cell"):
            with text_of(source) as lines:
                rows = [line.split() for line in lines if line.endswith("\n") and line[0] != "#"]
            return {int(row[0]): np.reshape(row[2:11], (3, 3)).astype(float) for row in rows}
    restart = path.with_name(f"{stem}.restart")
    text = restart.read_text("utf-8", "replace") if restart.exists() else log
    if re.search("NP[TE]_|CELL_OPT|MSST", text):
        raise InputError(f"{path}: its cell moves, and there is no {stem}.cell beside it")
    if restart.exists():
        return {None: cast(Atoms, ase.io.read(restart, format="cp2k-restart")).cell.array}
    vectors = re.findall(r"CELL\| Vector [abc] \[angstrom\]: +(\S+) +(\S+) +(\S+)", log)
    return {None: np.array(vectors[:3], dtype=float)} if len(vectors) >= 3 else {}


def _frame(text: str) -> Atoms:
    count, comment, body = text.split("\n", 2)
    comment = _ANY_CASE.sub(lambda own: _KEYS[own[1].lower()] if own[1] else own[0], comment)
    comment = _VOIGT.sub(lambda own: own[1].title(), comment)  # ASE wants nine under the plain name
    heavy = {body.count("\n", 0, own.start()): own[1] for own in _ISOTOPE.finditer(body)}
    if re.search(r"Properties *= *\"?(?!species)\w", comment):
        heavy = {}  # the first column is something else
    body = _ISOTOPE.sub("H", body) if heavy else body
    atoms = next(read_xyz(io.StringIO(f"{count}\n{comment}\n{body}"), 0))
    if heavy:
        masses = atoms.get_masses()
        masses[list(heavy)] = [_ISOTOPES[symbol] for symbol in heavy.values()]
        atoms.set_masses(masses)
    # GPUMD's columns, in amu and Å/fs.
    if "mass" in atoms.arrays and not atoms.has("masses"):
        atoms.set_masses(atoms.arrays.pop("mass"))
    if "vel" in atoms.arrays and not atoms.has("momenta"):
        atoms.set_velocities(atoms.arrays.pop("vel") / units.fs)
    return atoms


def _texts(lines: Iterator[str]) -> Iterator[str]:
    """Yield the text of each frame.

    Given a whole file, ASE seeks to each frame, which is quadratic in a compressed one, and takes
    a blank line for the end.
    """
    frame: list[str] = []
    for line in filter(str.strip, lines):
        if line.lstrip().startswith("VEC"):
            frame.append(line)
            continue
        if frame:
            yield "".join(frame)
        if not line.strip().isdigit():
            raise ValueError(f"a frame must begin with its atom count, not {line.strip()!r:.60}")
        frame = [line, *islice(lines, int(line) + 1)]
        if len(frame) < int(line) + 2:
            raise EOFError(f"the file ends inside a frame of {int(line)} atoms")
    if frame:
        yield "".join(frame)
