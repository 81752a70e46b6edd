"""The data files that a CP2K input names, such as basis sets.

A file that lies beside the input, or is named by its full path, is copied into each job. Any other
is left for CP2K to find in its own data folder.
"""

from __future__ import annotations

import re
from collections.abc import Collection
from itertools import product
from pathlib import Path

from ase_uq.reference.inputs.base import text_if_any
from ase_uq.reference.inputs.cp2k_sections import Section, find_file, keyword_of, words_of

FILE_KEYWORDS = (
    "BASIS_SET_FILE_NAME",
    "POTENTIAL_FILE_NAME",
    "PARAMETER_FILE_NAME",
    "DISPERSION_PARAMETER_FILE",
    "KERNEL_FILE_NAME",
    "T_C_G_DATA",
)
"""The keywords whose value is a file."""
DEFAULT_FILES = ("BASIS_SET", "POTENTIAL", "t_c_g.dat", "dftd3.dat", "vdW_kernel_table.dat")
"""The files that CP2K may read without being given their names."""


def take_along(dft: Section, folder: Path, elements: Collection[str]) -> dict[str, Path]:
    """Return the files to copy by their names in the job, and put those names into &DFT."""
    files = {name: folder / name for name in DEFAULT_FILES if (folder / name).is_file()}
    for section in dft.walk():
        for index, line in enumerate(section.lines):
            path = folder / words_of(line)[-1]
            if keyword_of(line) in FILE_KEYWORDS and path.is_file():
                section.lines[index] = f"{keyword_of(line)} {_add(files, path)}"
    for method in ("DFTB", "XTB"):
        _take_parameters(dft.get("QS", method, "PARAMETER"), folder, elements, files)
    return files


def slater_koster_files(parameters: Section, folder: Path) -> dict[tuple[str, str], str]:
    """Return DFTB's file for each pair of elements, or nothing if their list is not at hand."""
    rows = parameters.rows("SK_FILE")
    for name in parameters.values("PARAM_FILE_NAME"):
        listing = find_file(str(_parameter_folder(parameters) / name), folder)
        if listing is None:
            return {}
        lines = [line.partition("#")[0] for line in text_if_any(listing).splitlines()]
        rows = [line.split() for line in lines] + rows
    return {(row[0].capitalize(), row[1].capitalize()): row[2] for row in rows if len(row) == 3}


def _take_parameters(
    parameters: Section, folder: Path, elements: Collection[str], files: dict[str, Path]
) -> None:
    """Add the files of a tight-binding method, if its PARAM_FILE_PATH is the user's own."""
    place = folder / _parameter_folder(parameters)
    pairs = slater_koster_files(parameters, folder)
    names = [*parameters.values("PARAM_FILE_NAME"), *pairs.values()]
    if not any((place / name).is_file() for name in names):
        return
    parameters.set("PARAM_FILE_PATH", "./")
    for keyword in ("PARAM_FILE_NAME", "UFF_FORCE_FIELD"):
        for name in parameters.values(keyword):
            if (place / name).is_file():
                parameters.set(keyword, _add(files, place / name))
    parameters.drop("SK_FILE")
    for pair in product(sorted(elements), repeat=2):
        if pair in pairs:
            parameters.drop("PARAM_FILE_NAME")
            parameters.lines.append(f"SK_FILE {' '.join(pair)} {_add(files, place / pairs[pair])}")


def _parameter_folder(parameters: Section) -> Path:
    return Path(*parameters.values("PARAM_FILE_PATH")[:1])


def _add(files: dict[str, Path], path: Path) -> str:
    """Add a file under a name that needs no quotes and is no other file's, and return that."""
    name = re.sub(r"[^\w.+-]", "_", path.name, flags=re.ASCII)
    while files.setdefault(name, path) != path:
        name = f"other_{name}"
    return name
