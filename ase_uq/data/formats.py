"""Turning files into frames. ASE does the parsing, except for MD17-style npz archives."""

from __future__ import annotations

import io
from collections.abc import Iterator
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import filetype, get_compression, open_with_compression

from ase_uq.errors import InputError

SUFFIXES = (".xyz", ".extxyz", ".traj", ".db", ".aselmdb", ".npz", ".pwo")
# Positions, atomic numbers, energies and forces: MD17 and sGDML, then rMD17.
NPZ_LAYOUTS = (("R", "z", "E", "F"), ("coords", "nuclear_charges", "energies", "forces"))


def files_in(path: Path) -> list[Path]:
    """Return the file itself, or the data files in and below a folder, sorted by name."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    visible = [
        file
        for file in sorted(path.rglob("*"))
        if file.is_file() and not any(part.startswith(".") for part in file.relative_to(path).parts)
    ]
    with_vasprun = {file.parent for file in visible if _plain(file).match("*vasprun*.xml")}
    files = [
        file
        for file in visible
        if _plain(file).suffix.lower() in SUFFIXES
        or _plain(file).match("*vasprun*.xml")
        # An OUTCAR repeats the run of the vasprun.xml beside it, with fewer digits.
        or ("OUTCAR" in file.name and file.parent not in with_vasprun)
    ]
    if not files:
        raise InputError(f"{path} holds no {', '.join(SUFFIXES)}, vasprun.xml or OUTCAR files")
    return files


def read_frames(path: Path) -> list[Atoms]:
    """Return every frame of one file, with its keys and units as they were saved."""
    frames: list[Atoms] = []
    try:
        for atoms in _parse(path):
            frames.append(atoms)
    except InputError:
        raise
    except Exception as error:  # ASE's readers raise every kind of error on a damaged file
        where = f" at frame {len(frames)}" if frames else ""
        raise InputError(
            f"{path} cannot be read{where}: {type(error).__name__}: {error}"
        ) from error
    if not frames:
        raise InputError(f"{path} holds no structures")
    return frames


def _plain(path: Path) -> Path:
    return Path(get_compression(str(path))[0])


def _parse(path: Path) -> Iterator[Atoms]:
    suffix = _plain(path).suffix.lower()
    if suffix == ".uq":
        raise InputError(f"{path} is a model file, where structures were expected")
    if suffix == ".npz":
        yield from _parse_npz(path)
        return
    # Absolute, because ASE takes names that start with "postgres" or "mysql" for servers.
    name = str(path.absolute())
    kind = "extxyz" if suffix in (".xyz", ".extxyz") else filetype(name)
    if kind == "extxyz":
        # In memory, because ASE seeks to each frame, which is quadratic in a compressed file.
        with open_with_compression(name, "rb") as stream:
            text = stream.read().decode("utf-8-sig", errors="replace")
        lines = io.StringIO(text.strip() + "\n", newline=None)
        yield from ase.io.iread(lines, ":", format="extxyz")
        # ASE takes a blank line for the end of the file, and would drop the rest in silence.
        if lines.read().strip():
            raise ValueError("there is a blank line between frames; remove it")
    elif kind == "db":
        from ase.db import connect

        with connect(name, **({"readonly": True} if suffix == ".aselmdb" else {})) as database:
            for row in database.select():
                atoms = row.toatoms()
                atoms.info.update({**row.data, **row.key_value_pairs})
                yield atoms
    else:
        yield from ase.io.iread(name, ":", format=kind, do_not_split_by_at_sign=True)


def _parse_npz(path: Path) -> Iterator[Atoms]:
    with np.load(path) as archive:
        layout = next((names for names in NPZ_LAYOUTS if set(names[:2]) <= set(archive)), None)
        if layout is None:
            raise ValueError(f"its arrays ({', '.join(archive)}) are not those of MD17 or rMD17")
        positions, numbers, energies, forces = (archive.get(name) for name in layout)
        units = {
            key: archive[key].astype(str).item() for key in ("e_unit", "r_unit") if key in archive
        }
    if not units.get("r_unit", "Å").lower().startswith(("a", "å")):
        raise ValueError(f"its lengths are in {units['r_unit']}; convert them to Å")
    for index, frame in enumerate(positions):
        atoms = Atoms(numbers, frame, info={"energy_unit": units.get("e_unit", "MD17")})
        if energies is not None:
            atoms.info["energy"] = energies[index].item()
        if forces is not None:
            atoms.new_array("forces", forces[index])
        yield atoms
