"""The sections that follow the molecule in a Gaussian input.

Blank lines divide them, and nothing names them, so each is told by what it holds. A job keeps the
basis set, the effective core potentials (ECPs), and the settings of the solvent.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ase.data import atomic_numbers

END_OF_BASIS = "****"
_HEADING = re.compile(r"\s*(?:-?(?:[a-z]{1,2}|\d+)[\s,]+)+0\s*", re.I)
"""The line with which the ECP of some elements or atoms begins, such as "Cu Ag 0"."""
_FILE_OR_ANALYSIS = re.compile(r"\s*(?:\S+\.wf[nx]\s*$|\$NBO)", re.I)
_OF_OLD_STRUCTURE = re.compile(
    r"[-+.\d\s,]+"  # connectivity, or isotopes
    r"|(?:[XBADLO]\s+)?(?:[-+.\d*]+[\s,]+)*[\d*]+(?:\s+=?[-+.\d]+|\s+[ABDFHKRS])*"  # ModRedundant
    r"|\w+(?:\s*=\s*|[\s,]+)[-+]?[.\d][-+.\d\s,SF]*|(?:Variables|Constants):?"  # of a Z-matrix
    r"|(?:no)?atoms=.*",  # the atoms that an optimisation moves
    re.I,
)
"""A line of a section that describes the input's own structure."""
_SOLVENT_OF_ONE_STRUCTURE = re.compile(r"ModifySph|ExtraSph|NSph|SphereOn\w+|NonEq", re.I)


class Entry(NamedTuple):
    """The basis set or the ECP of some elements."""

    elements: list[str]
    lines: list[str]


class Sections(NamedTuple):
    """What the jobs keep of the sections."""

    basis: list[Entry]
    core_potentials: list[Entry]
    solvent: list[str]


def read_sections(sections: Sequence[list[str]], reads_solvent: bool) -> Sections:
    """Sort the sections by what they hold. This raises `ValueError` for one that is not known."""
    sections = [lines for lines in sections if not _FILE_OR_ANALYSIS.match(lines[0])]
    solvent = sections.pop() if reads_solvent and sections else []
    found = _SOLVENT_OF_ONE_STRUCTURE.search(" ".join(solvent))
    if found:
        raise ValueError(f"{found[0]}, among the solvent's settings, belongs to one structure")
    basis: list[Entry] = []
    core_potentials: list[Entry] = []
    for lines in sections:
        has_basis = END_OF_BASIS in map(str.strip, lines)
        has_ecp = not has_basis and _HEADING.fullmatch(lines[0])
        if has_basis and not basis:
            basis = _basis(lines)
        elif has_ecp and not core_potentials:
            core_potentials = _core_potentials(lines)
        elif not all(_OF_OLD_STRUCTURE.fullmatch(line.strip()) for line in lines):
            raise ValueError(f"its section that begins with {lines[0].strip()!r} is not known")
    return Sections(basis, core_potentials, solvent)


def for_elements(entries: Sequence[Entry], present: Collection[str]) -> list[str]:
    """Return the lines of a section for a job. Gaussian stops at an element that is absent."""
    lines = []
    for entry in entries:
        elements = [element for element in entry.elements if element in present]
        if elements:
            lines += [f"{' '.join(elements)} 0", *entry.lines]
    return lines


def _basis(lines: list[str]) -> list[Entry]:
    entries = []
    for text in "\n".join(lines).split(END_OF_BASIS):
        if text.strip():
            heading, *rows = text.strip().splitlines()
            entries.append(Entry(_elements(heading), [*rows, END_OF_BASIS]))
    return entries


def _core_potentials(lines: list[str]) -> list[Entry]:
    entries = []
    for line in lines:
        if _HEADING.fullmatch(line):
            entries.append(Entry(_elements(line), []))
        else:
            entries[-1].lines.append(line)
    return entries


def _elements(heading: str) -> list[str]:
    """Return the elements that a heading names. A minus sign only marks one that may be absent."""
    words = heading.replace(",", " ").split()
    elements = [word.lstrip("-").capitalize() for word in words if word != "0"]
    if not set(elements) <= atomic_numbers.keys():
        raise ValueError(
            f"it gives a basis or an ECP to {heading.strip()!r}. Name elements there, and not the "
            "atoms of one structure"
        )
    return elements
