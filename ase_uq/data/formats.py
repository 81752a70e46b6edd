"""Turning files into frames. ASE does the parsing, except for MD17-style npz archives."""

from __future__ import annotations

import io
import shutil
import tempfile
import warnings
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io.extxyz import read_xyz
from ase.io.formats import filetype, get_compression, open_with_compression

from ase_uq.data.units import ASSUMED
from ase_uq.data.vasp import VaspRun
from ase_uq.errors import AseUqError, AseUqWarning, InputError
from ase_uq.runtime.optional import locate

SUFFIXES = (".xyz", ".extxyz", ".traj", ".db", ".aselmdb", ".npz", ".pwo")
# Positions, atomic numbers, energies and forces: MD17 and sGDML, then rMD17.
NPZ_LAYOUTS = (("R", "z", "E", "F"), ("coords", "nuclear_charges", "energies", "forces"))
_VASPRUN = "*vasprun*.xml*"
_NPZ_TEXT = ("e_unit", "r_unit", "theory")
_BINARY = (".traj", ".db", ".aselmdb", ".npz")
_KINDS = {".xyz": "extxyz", ".extxyz": "extxyz", ".npz": "npz", ".db": "db", ".aselmdb": "db"}


def files_in(path: Path) -> list[Path]:
    """Return the file itself, or the data files in and below a folder, sorted by name."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    visible = sorted(_walk(path, set()))
    plain = set(map(_plain, visible))
    files = [
        file
        for file in visible
        if _plain(file).suffix.lower() in SUFFIXES
        or file.match(_VASPRUN)
        # An OUTCAR repeats the run of the vasprun.xml of the same name, with fewer digits.
        or ("OUTCAR" in file.name and _vasprun_of(_plain(file)) not in plain)
    ]
    if not files:
        raise InputError(f"{path} holds no {', '.join(SUFFIXES)}, vasprun.xml or OUTCAR files")
    return files


def _walk(folder: Path, seen: set[Path]) -> Iterator[Path]:
    """Yield the files that are not hidden. Links are followed, but no folder is entered twice."""
    seen.add(folder.resolve())
    for entry in sorted(folder.iterdir()):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and entry.resolve() not in seen:
            yield from _walk(entry, seen)


def _vasprun_of(outcar: Path) -> Path:
    return outcar.with_name(outcar.name.replace("OUTCAR", "vasprun.xml"))


class _NoStep(InputError):
    pass


def stream_frames(path: Path, alone: bool = True) -> Iterator[Atoms]:
    """Yield every frame of one file, with its keys and units as they were saved.

    Unless it was named ``alone``, a VASP run without one whole step only gives a warning.
    """
    count = 0
    try:
        for atoms in _parse(path):
            yield atoms
            count += 1
    except _NoStep as error:
        if alone:
            raise
        warnings.warn(f"left out: {error}", AseUqWarning, stacklevel=2)
        return
    except (AseUqError, Warning):
        raise
    except Exception as error:  # ASE's readers raise every kind of error on a damaged file
        where = f" at frame {count}" if count else ""
        raise InputError(
            f"{path} cannot be read{where}: {type(error).__name__}: {error}"
        ) from error
    if not count:
        raise InputError(f"{path} holds no structures")


def _plain(path: Path) -> Path:
    return Path(get_compression(str(path))[0])


def _parse(path: Path) -> Iterator[Atoms]:
    suffix = _plain(path).suffix.lower()
    if suffix == ".uq":
        raise InputError(f"{path} is a model file, where structures were expected")
    # Absolute, because ASE takes names that start with "postgres" or "mysql" for servers.
    name = str(path.absolute())
    if suffix in _BINARY and path != _plain(path):
        with tempfile.TemporaryDirectory() as folder:
            unpacked = Path(folder, _plain(path).name)
            with open_with_compression(name, "rb") as source, unpacked.open("wb") as target:
                shutil.copyfileobj(source, target)
            yield from _parse(unpacked)
        return
    kind = _KINDS.get(suffix) or ("vasp-xml" if path.match(_VASPRUN) else filetype(name))
    if kind == "npz":
        yield from _parse_npz(path)
    elif kind == "extxyz":
        with _text(name) as lines:
            for text in _xyz_frames(lines):
                yield from read_xyz(io.StringIO(text), 0)
    elif kind == "db":
        yield from _parse_database(name, lmdb=suffix == ".aselmdb")
    elif kind in ("vasp-xml", "vasp-out"):
        yield from _parse_vasp(path, kind)
    else:
        yield from ase.io.iread(name, ":", format=kind, do_not_split_by_at_sign=True)


def _text(name: str) -> io.TextIOWrapper:
    return io.TextIOWrapper(open_with_compression(name, "rb"), "utf-8-sig", errors="replace")


def _xyz_frames(lines: Iterator[str]) -> Iterator[str]:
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
            raise ValueError(f"the file ends inside a frame of {int(line)} atoms")
    if frame:
        yield "".join(frame)


def _parse_database(name: str, lmdb: bool) -> Iterator[Atoms]:
    from ase.db import connect

    if lmdb:
        locate("ase_db_backends", "aselmdb")
    with connect(name, **({"readonly": True} if lmdb else {})) as database:
        for row in database.select():
            atoms = row.toatoms()
            atoms.info.update({**row.data, **row.key_value_pairs})
            yield atoms


def _parse_vasp(path: Path, kind: str) -> Iterator[Atoms]:
    name = str(path.absolute())
    with _text(name) as lines:
        run = VaspRun.of(lines)
    if not run.converged:
        raise _NoStep(f"{path} ends before its first ionic step does; was the job killed?")
    frames = ase.io.iread(name, ":", format=kind, do_not_split_by_at_sign=True)
    for converged, atoms in zip(run.converged, frames, strict=False):
        atoms.info.update(xc_functional=run.functional, converged=converged, energy_unit="eV")
        yield atoms
    if run.cut_short:
        message = f"{path} is cut short, and holds {len(run.converged)} whole steps"
        warnings.warn(message, AseUqWarning, stacklevel=2)


def _parse_npz(path: Path) -> Iterator[Atoms]:
    with np.load(path) as archive:
        layout = next((names for names in NPZ_LAYOUTS if set(names[:2]) <= set(archive)), None)
        if layout is None:
            raise ValueError(f"its arrays ({', '.join(archive)}) are not those of MD17 or rMD17")
        positions, numbers, energies, forces = (archive.get(name) for name in layout)
        stated = {key: archive[key].astype(str).item() for key in _NPZ_TEXT if key in archive}
    if not stated.get("r_unit", "Å").lower().startswith(("a", "å")):
        raise ValueError(f"its lengths are in {stated['r_unit']}; convert them to Å")
    for index, frame in enumerate(positions):
        atoms = Atoms(numbers, frame, info={"energy_unit": stated.get("e_unit", ASSUMED)})
        if "theory" in stated:
            atoms.info["theory"] = stated["theory"]
        if energies is not None:
            atoms.info["energy"] = energies[index].item()
        if forces is not None:
            atoms.new_array("forces", forces[index])
        yield atoms
