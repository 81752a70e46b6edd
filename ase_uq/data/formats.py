"""Finding the data files in a folder, recognising their formats, and parsing them into frames.

This is the first step of `read_dataset`. A format is recognised by the start of the file where
possible, and otherwise by its name. The readers for the output of single codes are in ``codes/``.
"""

from __future__ import annotations

import re
import shutil
import tempfile
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import ase.io
import numpy as np
from ase import Atoms
from ase.io.formats import (
    UnknownFileTypeError,
    filetype,
    get_compression,
    ioformats,
    open_with_compression,
)

from ase_uq.data.codes import (
    aims,
    castep,
    cp2k,
    crystals,
    espresso,
    gaussian,
    inputs,
    orca,
    others,
    vasp,
    xtb,
    xyz,
)
from ase_uq.data.codes.endings import CUT_NUMBER, ends_inside_a_number
from ase_uq.data.codes.steps import NoStepError, Unreadable, head_of, labelled, text_of
from ase_uq.data.labels import naming
from ase_uq.data.units import ASSUMED, in_ase_units
from ase_uq.errors import AseUqError, AseUqWarning, InputError
from ase_uq.runtime.optional import locate
from ase_uq.structures.disorder import check_order

SUFFIXES = (".xyz", ".extxyz", ".traj", ".db", ".aselmdb", ".npz", ".pwo")
"""The endings of data files that an error message lists."""
NPZ_LAYOUTS = (("R", "z", "E", "F"), ("coords", "nuclear_charges", "energies", "forces"))
"""The arrays of positions, atomic numbers, energies and forces, in MD17 or sGDML and in rMD17."""
SIGNATURES = {
    "cp2k-xyz": rf"\A *\d+ *\n{cp2k.COMMENT.pattern}",
    "xtb-xyz": rf"\A *\d+ *\n{xtb.COMMENT.pattern}",
    "extxyz": r"\A\s*\d+[ \t]*\n.*(?i:Lattice|Properties) *=",
    "vasp-xml": r"\A\s*<\?xml[^>]*>\s*<modeling>",
    "vasp-out": r"\A\s*vasp\.\d(?s:.)*POTCAR:",
    "espresso-out": r"^ +Program PWSCF",
    "gaussian-out": r"^ Entering (Gaussian System|Link 1 =)|Gaussian, Inc\.|^ Gaussian \d\d: ",
    "orca-output": r"\* O   R   C   A \*",
    "aims-output": r"^ +Invoking FHI-aims",
    "castep-castep": r"^ *\|.*(Welcome to .*CASTEP|CCC +AA +SSS +TTTTT)",
    "castep-md": r"<-- E *$",
    "cp2k-output": cp2k.LOG,
    "xtb-log": xtb.LOG,
    "gradient": r"\A\$grad",
    "n2p2": r"^begin\b(?s:.){0,1000}^atom ",
    "lammps-dump": r"\AITEM: (TIMESTEP|UNITS|TIME)",
    "lammps-data": r"^ *\d+ +atom types(?s:.)*xlo +xhi",
    "MTP's .cfg": r"\A\s*BEGIN_CFG",
    "pymatgen's JSON": r'\A\s*[\[{](?s:.)*"@module": *"pymatgen',
    "ABACUS's log": r"^ +ABACUS v?\d|WELCOME TO ABACUS",
    "ABINIT's output": r"^\.Version \S+ of ABINIT",
}
"""For each format, a pattern that the start of a file shows. The first that matches counts."""
SUPPORTED_CODES = "VASP, Quantum ESPRESSO (pw.x), CP2K, CASTEP, FHI-aims, Gaussian, ORCA and xtb"
UNSUPPORTED_FORMATS = {
    "MTP's .cfg": "with MLIP's mlp convert-cfg, or with maml, and then name the elements",
    "pymatgen's JSON": "with pymatgen.io.ase.AseAtomsAdaptor, and attach the labels",
    "ABACUS's log": 'with dpdata.LabeledSystem(folder, "abacus/scf").to_ase_structure()',
    "ABINIT's output": "from its HIST.nc or GSR.nc with AbiPy, and attach the labels",
    "pacemaker's pickle": "with pandas.read_pickle; see its columns ase_atoms, energy and forces",
}
"""Formats that are known and not read, each with the way to get ASE's Atoms from it."""
OUTPUT_READERS: dict[str, Callable[[Path], Iterable[Atoms]]] = {
    "cp2k-xyz": cp2k.cp2k_frames,
    "vasp-xml": vasp.vasprun_frames,
    "vasp-out": vasp.outcar_frames,
    "espresso-out": espresso.espresso_frames,
    "gaussian-out": gaussian.gaussian_frames,
    "orca-output": orca.orca_frames,
    "aims-output": aims.aims_frames,
    "castep-castep": castep.castep_frames,
    "cp2k-output": cp2k.cp2k_output_frames,
    "xtb-log": xtb.xtb_log_frames,
    "xtb-xyz": xtb.xtb_xyz_frames,
    "gradient": xtb.gradient_frames,
}
"""The reader of each format that is the output of an electronic-structure code."""
_READERS = OUTPUT_READERS | {
    "extxyz": xyz.xyz_frames,
    "cif": crystals.cif_frames,
    "proteindatabank": inputs.pdb_frames,
    "vasp": inputs.poscar_frames,
    "espresso-in": inputs.espresso_input_frames,
    "cp2k-restart": inputs.cp2k_restart_frames,
    "deepmd": others.deepmd_frames,
    "lammps-dump": others.lammps_dump_frames,
    "lammps-data": others.lammps_data_frames,
}
_END_IN_A_TABLE = ("vasp", "gradient", "lammps-data", "lammps-dump")
"""Formats, besides XYZ, in which nothing need follow the last number."""
_TABLE_LINES = 20
"""How many lines at the end of such a file are compared, to tell whether it was cut short."""
_NPZ_TEXT_KEYS = ("e_unit", "r_unit", "theory")
_BINARY_SUFFIXES = (".traj", ".db", ".aselmdb", ".npz")
_FORMAT_BY_NAME = {
    "*.xyz": "extxyz",
    "*.extxyz": "extxyz",
    "*.npz": "npz",
    "*.db": "db",
    "*.aselmdb": "db",
    "*.traj": "traj",
    "*.pwo": "espresso-out",
    "*.castep": "castep-castep",
    "*vasprun*.xml*": "vasp-xml",
    "*outcar*": "vasp-out",
    "type.raw": "deepmd",
    "*.pckl*": "pacemaker's pickle",
}
"""The format that a file's name, in lower case, suggests."""


def files_in(path: Path) -> list[Path]:
    """Return the file itself, or the data files in and below a folder, sorted by name."""
    if not path.exists():
        raise InputError(f"{path}: no such file or folder")
    if not path.is_dir():
        return [path]
    formats = {}
    for file in sorted(_walk(path, set())):
        kind = format_of(file)
        if kind:
            formats[file] = kind
    folder = _FolderContents(formats)
    # LAMMPS's files hold no results, so they are read only when they are named.
    files = [
        file
        for file, kind in formats.items()
        if "lammps" not in kind and not folder.is_redundant(file)
    ]
    unsupported = [file for file in files if formats[file] in UNSUPPORTED_FORMATS]
    if unsupported:
        error = _unsupported_error(unsupported[0], formats[unsupported[0]])
        if unsupported == files:
            raise error
        warnings.warn(f"left out {len(unsupported)} files: {error}", AseUqWarning, stacklevel=2)
    if not files:
        raise InputError(
            f"{path} holds no {', '.join(SUFFIXES)} files, and no output of a DFT code that is "
            f"read: {SUPPORTED_CODES}"
        )
    return [file for file in files if file not in unsupported]


class _FolderContents:
    """The data files in and below a folder, with their formats.

    Codes write the same steps to several files, of which only one must be read.
    """

    def __init__(self, formats: dict[Path, str]) -> None:
        self._formats = formats
        self._uncompressed_names = set(map(_uncompressed_name, formats))
        self._formats_by_folder = {(file.parent, kind) for file, kind in formats.items()}

    def is_redundant(self, file: Path) -> bool:
        """Tell whether the file repeats another beside it, or is read along with that one."""
        kind = self._formats[file]
        name = _uncompressed_name(file)
        if kind == "vasp-out":  # it has fewer digits than the vasprun.xml of the same ending
            vasprun = name.with_name(name.name.replace("OUTCAR", "vasprun.xml"))
            return vasprun != name and vasprun in self._uncompressed_names
        if kind == "extxyz" and self._lies_beside(file, "orca-output"):
            return "Coordinates from ORCA-job" in head_of(file)
        if kind == "xtb-log":
            return self._lies_beside(file, "xtb-xyz", "gradient")
        if kind == "xtb-xyz" and file.name == "xtbopt.xyz":
            return file.with_suffix(".log") in self._formats
        if kind == "extxyz" and self._lies_beside(file, "xtb-xyz", "gradient"):
            return "energy" not in head_of(file).lower()  # without an energy, it is xtb's input
        if kind == "castep-md":
            return name.with_suffix(".castep") in self._uncompressed_names
        if kind == "cp2k-output" and self._lies_beside(file, "cp2k-xyz"):
            # Unless it is a single point, it is the log of that trajectory.
            return not re.search(cp2k.SINGLE_POINT, head_of(file))
        return kind == "cp2k-xyz" and "-pos-" not in file.name

    def _lies_beside(self, file: Path, *kinds: str) -> bool:
        """Tell whether the file's folder holds a file of any of these formats."""
        return any((file.parent, kind) in self._formats_by_folder for kind in kinds)


def format_of(path: Path) -> str | None:
    """Return a file's format, if this package can read it or can say how to convert it."""
    name = Path(_uncompressed_name(path).name.lower())
    by_name = next((kind for pattern, kind in _FORMAT_BY_NAME.items() if name.match(pattern)), None)
    if name.suffix in _BINARY_SUFFIXES:
        return by_name
    head = head_of(path)
    is_xyz = by_name == "extxyz" and re.match(r"\s*\d+\s*\n", head)
    candidates = ["cp2k-xyz", "xtb-xyz"] if is_xyz else SIGNATURES
    for kind in candidates:
        if re.search(SIGNATURES[kind], head, re.M):
            return kind
    # The name of a code's output counts only for a job that died before it printed its signature.
    if by_name in OUTPUT_READERS and head.count("\n") > 2:
        return None
    return by_name


def _unsupported_error(path: Path, kind: str) -> InputError:
    advice = UNSUPPORTED_FORMATS[kind]
    return InputError(f"{path} is {kind}, which is not read. Convert it {advice}")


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


def stream_frames(
    path: Path,
    alone: bool = True,
    elements: Sequence[str] | None = None,
    energy_unit: str | None = None,
) -> Iterator[Atoms]:
    """Yield every frame of one file, with its keys and units as they were saved.

    ``alone`` says that the user named this file, and not its folder. A run without one whole step
    is then an error, and otherwise only a warning. ``elements`` name LAMMPS's atom types, and
    ``energy_unit`` settles the units of n2p2's format.
    """
    count = 0
    try:
        for atoms in _parse(path, energy_unit):
            with naming(f"{path}, frame {count}"):
                check_order(atoms)
            yield others.assign_elements(atoms, elements, path)
            count += 1
    except NoStepError as error:
        if alone:
            raise
        warnings.warn(f"left out: {error}", AseUqWarning, stacklevel=2)
        return
    except (AseUqError, Warning):
        raise
    except Exception as error:  # ASE's readers raise every kind of error on a damaged file
        where = f" at frame {count}" if count else ""
        raise InputError(f"{path} cannot be read{where}: {_explain_failure(error)}") from error
    if not count:
        raise InputError(f"{path} holds no structures")


def _explain_failure(error: Exception) -> str:
    """Say why a file cannot be read. The message of ASE's parser would tell a user nothing."""
    if isinstance(error, Unreadable):
        return str(error)
    if isinstance(error, OSError) and error.strerror:
        return error.strerror
    if isinstance(error, KeyError) and re.fullmatch("[A-Za-z]{1,2}[0-9]*", str(*error.args[:1])):
        return f"{error.args[0]} is no element"
    return (
        "it is damaged, cut short, or in an unknown form. The codes that are read are "
        f"{SUPPORTED_CODES}"
    )


def _format_by_ase(path: Path, name: str) -> str:
    """Return the format that ASE guesses, unless that is the output of a code.

    ASE takes any .out for pw.x's and any .log for Gaussian's. A true output has already been
    recognised by its content.
    """
    with suppress(UnknownFileTypeError):
        kind = filetype(name)
        if kind in ioformats and kind not in OUTPUT_READERS:
            return kind
    if not path.stat().st_size:
        raise InputError(f"{path} is empty")
    raise InputError(
        f"{path} is of a code or a format that is not recognised. The codes that are read are "
        f"{SUPPORTED_CODES}; write any other's results to an .extxyz"
    )


def _uncompressed_name(path: Path) -> Path:
    """Return the path without an ending such as .gz."""
    return Path(get_compression(str(path))[0])


def _parse(path: Path, energy_unit: str | None = None) -> Iterator[Atoms]:
    """Yield the frames of a file, from the reader of its format."""
    suffix = _uncompressed_name(path).suffix.lower()
    if suffix == ".uq":
        raise InputError(f"{path} is a model file, where structures were expected")
    # Absolute, because ASE takes names that start with "postgres" or "mysql" for servers.
    name = str(path.absolute())
    if suffix in _BINARY_SUFFIXES and path != _uncompressed_name(path):
        with tempfile.TemporaryDirectory() as folder:
            unpacked = Path(folder, _uncompressed_name(path).name)
            with open_with_compression(name, "rb") as source, unpacked.open("wb") as target:
                shutil.copyfileobj(source, target)
            yield from _parse(unpacked)
        return
    kind = format_of(path) or _format_by_ase(path, name)
    if kind in UNSUPPORTED_FORMATS:
        raise _unsupported_error(path, kind)
    if kind in _END_IN_A_TABLE:
        with text_of(path) as lines:
            if ends_inside_a_number(deque(lines, maxlen=_TABLE_LINES)):
                raise Unreadable(CUT_NUMBER)
    crystals.check_occupancies(path, kind)
    if kind in _READERS:
        yield from _READERS[kind](path)
    elif kind == "n2p2":
        yield from others.n2p2_frames(path, energy_unit)
    elif kind == "npz":
        yield from _parse_npz(path)
    elif kind == "db":
        yield from _parse_database(name, lmdb=suffix == ".aselmdb")
    else:
        yield from _parse_with_ase(name, kind)


def _parse_with_ase(name: str, kind: str) -> Iterator[Atoms]:
    frames = ase.io.iread(name, ":", format=kind, do_not_split_by_at_sign=True)
    return map(labelled, frames) if kind == "castep-md" else frames


def _parse_database(name: str, lmdb: bool) -> Iterator[Atoms]:
    """Yield the rows of an ASE database, with their data and key-value pairs in ``info``."""
    from ase.db import connect

    options = {}
    if lmdb:
        locate("ase_db_backends", "aselmdb")
        options["readonly"] = True
    with connect(name, **options) as database:
        for row in database.select():
            atoms = row.toatoms()
            atoms.info.update({**row.data, **row.key_value_pairs})
            yield atoms


def _parse_npz(path: Path) -> Iterator[Atoms]:
    """Yield the frames of an archive in one of the `NPZ_LAYOUTS`."""
    with np.load(path) as archive:
        layout = next((names for names in NPZ_LAYOUTS if set(names[:2]) <= set(archive)), None)
        if layout is None:
            raise Unreadable(f"its arrays ({', '.join(archive)}) are not those of MD17 or rMD17")
        positions, numbers, energies, forces = (archive.get(name) for name in layout)
        stated = {key: archive[key].astype(str).item() for key in _NPZ_TEXT_KEYS if key in archive}
    if in_ase_units("length", stated.get("r_unit", "Å")) != 1:
        raise Unreadable(f"its lengths are in {stated['r_unit']}; convert them to Å")
    for index, frame in enumerate(positions):
        # `ASSUMED` stands for kcal/mol, which is later checked against the size of the energies.
        atoms = Atoms(numbers, frame, info={"energy_unit": stated.get("e_unit", ASSUMED)})
        if "theory" in stated:
            atoms.info["theory"] = stated["theory"]
        if energies is not None:
            atoms.info["energy"] = energies[index].item()
        if forces is not None:
            atoms.new_array("forces", forces[index])
        yield atoms
