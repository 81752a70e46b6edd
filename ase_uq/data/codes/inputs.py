"""The readers of structure files in which ASE may take an atom's name for the wrong element.

These are PDB files, POSCARs, pw.x's inputs and CP2K's restart files. ASE parses each, and this
module settles the elements from what else the file states.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import cast

import ase.io
from ase import Atoms
from ase.formula import Formula
from ase.io.espresso import label_to_symbol

from ase_uq.data.codes.espresso_structure import starting_magnetizations, with_explicit_cell
from ase_uq.data.codes.steps import Unreadable, last_found, parsed, text_of, whole_text
from ase_uq.data.codes.symbols import (
    DEUTERIUM,
    element_of_type,
    elements_of_labels,
    is_symbol,
    letters_of,
    without_isotope,
)
from ase_uq.data.codes.xyz import ISOTOPE_MASSES

# The columns of an atom's line in a PDB file.
_PDB_NAME = slice(12, 16)
_PDB_RESIDUE = slice(17, 21)
_PDB_ELEMENT = slice(76, 78)
_AMINO_ACID = re.compile(
    "ALA|ARG|AS[NP]|CY[SX]|GL[NUY]|HI[DEPS]|HS[DEP]|ILE|LEU|LYS|MET|PHE|PRO|SER|THR|TRP|TYR|VAL"
)
"""A residue in which the first letter of an atom's name is its element."""
_POSCAR_SPECIES_ROW = 5
"""The line of a POSCAR, counted from 0, that names the species or, before VASP 5, counts them."""
_PW_SPECIES = re.compile(r"^ *([A-Za-z]\S*) +[\d.]\S* +([A-Za-z]+)\S*\.\w+", re.M)
"""A row of ATOMIC_SPECIES. The groups are the label and the start of the pseudopotential's name."""
_PW_LATTICE = re.compile(r"(?im)^[^!#\n]*\bibrav *= *-?[1-9]")
"""The setting by which a pw.x input names its lattice, and so does not list the cell vectors."""
_CP2K_KIND = re.compile(r"^ *&KIND +\"?([^\s\"]+)(.*?)^ *&END +KIND", re.M | re.S)
_CP2K_ATOM = re.compile(r"^ *(\S+)(?: +[-+.\d]\S*){3}", re.M)


def pdb_frames(path: Path) -> Iterator[Atoms]:
    """Yield each model of a PDB file. An atom with no stated element gets that of its name."""
    with text_of(path) as stream:
        lines = stream.read().splitlines()
    rows = [row for row, line in enumerate(lines) if line.startswith(("ATOM", "HETATM"))]
    elements = elements_of_labels([_pdb_label(lines[row]) for row in rows])
    for row, element in zip(rows, elements, strict=True):
        start = lines[row][: _PDB_ELEMENT.start].ljust(_PDB_ELEMENT.start)
        lines[row] = f"{start}{without_isotope(element):>2}"
    remaining = iter(elements)
    for atoms in parsed("\n".join(lines) + "\n", "proteindatabank"):
        is_heavy = [next(remaining) == DEUTERIUM for _ in range(len(atoms))]
        if any(is_heavy):
            masses = atoms.get_masses()
            masses[is_heavy] = ISOTOPE_MASSES[DEUTERIUM]
            atoms.set_masses(masses)
        yield atoms


def _pdb_label(line: str) -> str:
    """Return an atom's element if its line shows that for certain, and otherwise its name."""
    stated = letters_of(line[_PDB_ELEMENT])
    name = line[_PDB_NAME].strip()
    residue = line[_PDB_RESIDUE].strip()
    if is_symbol(stated):
        return stated.capitalize()
    if _AMINO_ACID.fullmatch(residue):
        return letters_of(name)[:1]
    is_ion = name == residue and is_symbol(name)
    return name.capitalize() if is_ion else name


def poscar_frames(path: Path) -> Iterator[Atoms]:
    """Yield the structure of a POSCAR, whose elements may be in capitals."""
    with text_of(path) as stream:
        lines = stream.readlines()
    words = re.split("[!#]", lines[_POSCAR_SPECIES_ROW])[0].split()
    if words[0].isdigit():
        title = lines[0].split()
        if len(title) != len(words) or not all(map(is_symbol, title)):
            _check_title(lines[0], len(words))
            # ASE needs the file itself, because it may look for a POTCAR beside it.
            name = str(path.absolute())
            yield cast(Atoms, ase.io.read(name, format="vasp", do_not_split_by_at_sign=True))
            return
        lines.insert(_POSCAR_SPECIES_ROW, lines[0])
    lines[_POSCAR_SPECIES_ROW] = lines[_POSCAR_SPECIES_ROW].title()
    yield from parsed("".join(lines), "vasp")


def _check_title(title: str, species_count: int) -> None:
    """Refuse a title in which ASE would take the letters of a word such as FCC for the species."""
    sources: list[str] = []  # for each element that ASE finds, the word that it comes from
    for word in title.split():
        with suppress(ValueError):
            sources += [word for _ in Formula(re.sub(r"[-_,.=\d]", "", word))]
    in_capitals = [word for word in sources[:species_count] if re.fullmatch("[A-Z]{2,}", word)]
    if in_capitals and len(sources) > species_count:
        raise Unreadable(
            f"it has no line of elements, and {in_capitals[0]} in its title may mean other ones. "
            "Name them on a line above the atom counts"
        )


def espresso_input_frames(path: Path) -> Iterator[Atoms]:
    """Yield the structure of a pw.x input."""
    with text_of(path) as stream:
        text = stream.read()
    card = re.split("(?i)ATOMIC_SPECIES", text)[-1]
    explicit = with_explicit_cell(text) if _PW_LATTICE.search(text) else text
    for atoms in parsed(explicit, "espresso-in"):
        if "starting_magnetization" in text.lower():
            atoms.set_initial_magnetic_moments(starting_magnetizations(text))
        follow_pseudopotentials(atoms, dict(_PW_SPECIES.findall(card)))
        yield atoms


def follow_pseudopotentials(atoms: Atoms, potentials: Mapping[str, str]) -> None:
    """Correct, in place, the species whose pw.x label only looks like another element.

    ``potentials`` holds the element of each label's pseudopotential. Without that, ASE would read a
    label such as ``Os``, for the oxygen of a surface, as osmium.
    """
    meanings: dict[str, set[str]] = {}
    for label, potential in potentials.items():
        with suppress(KeyError):
            taken = label_to_symbol(label)
            meanings.setdefault(taken, set()).add(element_of_species(label, potential))
    for taken, elements in meanings.items():
        if len(elements) > 1:
            raise Unreadable(
                f"its species of {' and '.join(sorted(elements))} both have labels that begin "
                f"with {taken}; rename one"
            )
        if taken not in elements:
            atoms.symbols[atoms.symbols == taken] = elements.pop()


def element_of_species(label: str, potential: str) -> str:
    """Return the element of a pw.x label, given the element that its pseudopotential names."""
    first = label[0].upper()
    return first if potential.upper() == first and is_symbol(first) else label_to_symbol(label)


def cp2k_restart_frames(path: Path) -> Iterator[Atoms]:
    """Yield the structure of a CP2K restart file, with the element that each kind states."""
    text = whole_text(path)
    stated = {
        kind.upper(): last_found(r"^ *ELEMENT +\"?(\w+)", section)
        for kind, section in _CP2K_KIND.findall(text)
    }
    kinds = _CP2K_ATOM.findall(text.partition("&COORD")[2].partition("&END")[0])
    elements = [element_of_type(stated.get(kind.upper()) or kind) for kind in kinds]
    for atoms in parsed(text, "cp2k-restart"):
        atoms.symbols = list(map(without_isotope, elements))
        yield atoms
