"""Reading the four files of a VASP input: INCAR, POTCAR, POSCAR and KPOINTS.

Each reader raises `ValueError` with the cause, and ``vasp.py`` adds the name of the input.
"""

from __future__ import annotations

import io
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import Atoms
from ase.io.vasp import read_vasp

from ase_uq.reference.inputs.meshes import GAMMA, Mesh, MeshedCell

Tags = dict[str, str]
"""The values of an INCAR as they were written, by their names in capitals."""
_QUOTED_OR_COMMENT = re.compile(r'(=[ \t]*"[^"]*")|[#!].*')
_STATEMENT = re.compile(r'(?m)(?:^|;)[ \t]*([\w/]+)[ \t]*=[ \t]*("[^"]*"|[^;\n]*)')
_NUMBER = re.compile(r"(?:(\d+)\*)?([-+]?(?:\d+\.?\d*|\.\d+)(?:[ed][-+]?\d+)?)", re.I)
"""A Fortran number. The first group is a count of repeats, as in 4*0.6."""
_NAMES_LINE = 5
"""The index of the line of a POSCAR that names the species."""


def read_incar(text: str) -> Tags:
    """Return the tags of an INCAR, without comments and without remarks in brackets."""
    text = _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", text)
    text = re.sub(r"\\[ \t]*\n", " ", text)
    if re.search(r"(?m)^\s*\w+\s*=?\s*\{", text):
        raise ValueError("it groups tags in braces. Write each as GROUP/TAG = value")
    tags: Tags = {}
    for written, value in _STATEMENT.findall(text):
        name = written.upper()
        if name != "SYSTEM" and not value.startswith('"'):
            value = " ".join(value.partition("(")[0].split())
            if "=" in value:
                raise ValueError(f"the line of {name} has a second '=', and no ';' before it")
        if value and tags.setdefault(name, value).upper() != value.upper() and name != "SYSTEM":
            raise ValueError(f"{name} is given twice, as {tags[name]} and as {value}")
    return tags


def numbers(value: str) -> list[float]:
    """Return the numbers with which a value begins. Like VASP, this ignores any text after them."""
    values: list[float] = []
    for word in re.sub(r"\s*\*\s*", "*", value).replace(",", " ").split():
        found = _NUMBER.fullmatch(word)
        if not found:
            break
        values += [float(found[2].lower().replace("d", "e"))] * int(found[1] or 1)
    return values


def number_of(tags: Tags, name: str, default: float = 0.0) -> float:
    """Return the first number of a tag, or the default if the tag is missing."""
    values = numbers(tags[name]) if name in tags else [default]
    if not values:
        raise ValueError(f"{name} = {tags[name]} is no number")
    return values[0]


def is_on(value: str) -> bool:
    """Tell whether a value is true, or holds a number other than zero."""
    return value.lstrip(".").upper().startswith("T") or any(numbers(value))


def as_words(values: Sequence[float] | np.ndarray) -> str:
    """Return numbers as the value of a tag. Whole ones have no decimal point."""
    return " ".join(f"{value + 0.0:.10g}" for value in values)


class Potential(NamedTuple):
    """One of the pseudopotentials that a POTCAR holds."""

    element: str
    text: str

    def number(self, name: str) -> float:
        """Return a number of its heading, such as ZVAL or ENMAX."""
        found = re.search(rf"\b{name} *= *([\d.]+)", self.text)
        if not found:
            raise ValueError(f"the POTCAR of {self.element} states no {name}")
        return float(found[1])


def read_potcar(text: str) -> list[Potential]:
    """Return the pseudopotentials of a POTCAR, in its order."""
    *parts, rest = re.split(r"(?<=End of Dataset)[ \t]*\n?", text)
    if not parts or rest.strip():
        raise ValueError("its POTCAR does not end with 'End of Dataset'")
    potentials = []
    for part in parts:
        title = re.search(r"TITEL *= *\S+ +([A-Z][a-z]?)", part)
        if not title:
            raise ValueError("a pseudopotential in its POTCAR has no TITEL")
        potentials.append(Potential(title[1], part.lstrip("\n") + "\n"))
    return potentials


def read_poscar(text: str, elements: Sequence[str]) -> Atoms:
    """Return the structure of a POSCAR. As in VASP, the ``elements`` are those of the POTCAR."""
    lines = [re.split("[#!]", line)[0] for line in text.splitlines()]
    names = [] if numbers(lines[_NAMES_LINE]) else lines.pop(_NAMES_LINE).split()
    named = [re.split("[^A-Za-z]", name)[0].capitalize() for name in names]
    counts = numbers(lines[_NAMES_LINE])
    used = list(elements[: len(counts)])
    if len(used) < len(counts) or named not in ([], used):
        raise ValueError(
            f"its POSCAR has {len(counts)} species {' '.join(named)}, but its POTCAR has "
            f"{' '.join(elements)}"
        )
    lines[_NAMES_LINE : _NAMES_LINE + 1] = [" ".join(used), as_words(counts)]
    atoms = read_vasp(io.StringIO("\n".join(lines) + "\n"))
    return Atoms(atoms.numbers, atoms.positions, cell=atoms.cell, pbc=True)


class Sampling(NamedTuple):
    """How an input samples the Brillouin zone."""

    mesh: Mesh | None
    """The mesh of the input's own cell, if it has a POSCAR."""
    density: float | None = None
    """In Å, if the input states a density and not a mesh."""
    style: str = "Gamma"
    """The third line of a KPOINTS file: Gamma or Monkhorst-Pack."""
    shift: Sequence[float] = (0.0, 0.0, 0.0)
    """In steps of the mesh."""


def read_kpoints(text: str, atoms: Atoms | None) -> Sampling:
    """Return the sampling that a KPOINTS file gives to the input's structure."""
    _, count, style, *rows = [line.strip() for line in text.splitlines()]
    values = [numbers(re.split("[#!]", row)[0]) for row in rows]
    letter = style[:1].upper()
    listed = numbers(re.split("[#!]", count)[0])[0]
    if listed == 1 and letter != "L" and values[0][:3] == [0, 0, 0]:
        return Sampling(GAMMA)
    if listed > 0 or letter not in ("A", "G", "M"):
        raise ValueError(
            "its KPOINTS lists points, lines or generating vectors, which cannot follow another "
            "cell. Use a Gamma or Monkhorst-Pack mesh, or KSPACING"
        )
    if letter == "A":
        length = values[0][0]
        return Sampling(_mesh(atoms, length, round_up=False), length)
    mesh = tuple(int(value) for value in values[0][:3])
    if len(mesh) < 3 or min(mesh) < 1:
        raise ValueError("its KPOINTS does not give three counts of k-points")
    shift = [*(values[1] if values[1:] else []), 0.0, 0.0, 0.0][:3]
    # A Monkhorst-Pack mesh of odd counts is centred on Γ, and the jobs' meshes should be so too.
    is_off_centre = letter == "M" and any(count % 2 == 0 for count in mesh)
    return Sampling(mesh, None, "Monkhorst-Pack" if is_off_centre else "Gamma", shift)


def sampling_by_spacing(tags: Tags, atoms: Atoms | None) -> Sampling:
    """Return the sampling of an input that has no KPOINTS file."""
    spacing = number_of(tags, "KSPACING")
    if spacing <= 0:
        raise ValueError("it has neither a KPOINTS file nor KSPACING")
    density = 2 * np.pi / spacing
    style = "Gamma" if is_on(tags.get("KGAMMA", "T")) else "Monkhorst-Pack"
    return Sampling(_mesh(atoms, density, round_up=True), density, style)


def _mesh(atoms: Atoms | None, density: float, round_up: bool) -> Mesh | None:
    """Return the mesh that VASP makes from a density in Å."""
    if atoms is None:
        return None
    exact = density / MeshedCell.of(atoms, GAMMA).plane_spacings
    counts = np.ceil(exact) if round_up else np.floor(exact + 0.5)
    return tuple(max(int(count), 1) for count in counts)
