"""The kinds of a CP2K input, and those that a job needs.

CP2K gives a basis set, a pseudopotential, a Hubbard U and a starting moment to a kind, and not to
an atom. So a job has one kind for each element and initial moment among its atoms.
"""

from __future__ import annotations

from copy import deepcopy

import numpy as np
from ase import Atoms
from ase.data import chemical_symbols

from ase_uq.errors import InputError
from ase_uq.reference.inputs.cp2k_sections import Section, keyword_of, number, words_of

DEFAULT = "DEFAULT"
"""The name of the kind that serves every atom which has no other."""
MOMENT_DECIMALS = 1
"""A moment is only a first guess, so atoms whose moments agree to these decimals share a kind."""
_NO_PART_OF_METHOD = ("MAGNETIZATION", "ELEMENT", "MASS")


class Kinds:
    """The &KIND sections of an input."""

    def __init__(self, sections: list[Section]) -> None:
        self._by_name = {_name_of(kind): kind for kind in sections}
        self._by_element: dict[str, list[Section]] = {}
        for name, kind in self._by_name.items():
            if name != DEFAULT:
                self._by_element.setdefault(self.element_of(name), []).append(kind)

    def element_of(self, name: str) -> str:
        """Return the element that a kind states, or else the one with which its name begins."""
        stated = self._by_name.get(name.upper(), Section("KIND")).word("ELEMENT") or name
        for symbol in (stated[:2].capitalize(), stated[:1].upper()):
            if symbol in chemical_symbols[1:]:
                return symbol
        raise ValueError(f"the kind {name} names no element")

    def note_use(self, name: str) -> Section:
        """Return the kind that CP2K takes for an atom of this name, and list it for its element."""
        element = self.element_of(name)
        kind = self._by_name.get(name.upper()) or self._by_name.get(element.upper())
        kind = kind or self._fallback
        if kind not in self._by_element.setdefault(element, []):
            self._by_element[element].append(kind)
        return kind

    def has_basis(self, element: str) -> bool:
        """Tell whether the input gives this element a basis set."""
        kinds = self._by_element.get(element, [self._fallback])
        return any(kind.values("BASIS_SET") or kind.has("BASIS") for kind in kinds)

    def for_job(self, atoms: Atoms, moments: np.ndarray) -> tuple[list[Section], list[str]]:
        """Return the kinds of a job with these ``moments`` (N,), and the name of each atom's."""
        kinds = []
        names = np.empty(len(atoms), dtype=object)
        rounded = moments.round(MOMENT_DECIMALS)
        for element in dict.fromkeys(atoms.symbols):
            choices = self._choices(element, has_moments=bool(moments.any()))
            found = dict.fromkeys(rounded[atoms.symbols == element].tolist())
            for index, moment in enumerate(found, 1):
                kind = _with_moment(choices, moment) if moments.any() else deepcopy(choices[0])
                kind.parameter = f"{element}{index}" if len(found) > 1 else element
                kind.set("ELEMENT", element)
                kinds.append(kind)
                names[(atoms.symbols == element) & (rounded == moment)] = kind.parameter
        return kinds, names.tolist()

    @property
    def _fallback(self) -> Section:
        return self._by_name.get(DEFAULT, Section("KIND", DEFAULT))

    def _choices(self, element: str, has_moments: bool) -> list[Section]:
        """Return the kinds of an element, unless it is unclear which an atom should have."""
        choices = self._by_element.get(element, [self._fallback])
        names = " and ".join(kind.parameter for kind in choices)
        if any(_method(kind) != _method(choices[0]) for kind in choices):
            raise InputError(
                f"the kinds {names} differ in more than their moments, and a new structure does "
                f"not say which of them an atom is. Give all {element} one basis set, one "
                "potential and one U"
            )
        if len({moment_of(kind) for kind in choices}) > 1 and not has_moments:
            raise InputError(
                f"the kinds {names} have different moments, and the structure has none. Give its "
                "atoms initial magnetic moments, as in an extxyz file's column initial_magmoms"
            )
        return choices


def moment_of(kind: Section) -> float:
    """Return the moment with which a kind's atoms start, in Bohr magnetons."""
    moment = number(kind.word("MAGNETIZATION", "0"))
    if kind.has("BS"):  # each NEL changes the electrons of one spin by half its value
        moment += sum(map(number, kind.get("BS", "ALPHA").values("NEL"))) / 2
        moment -= sum(map(number, kind.get("BS", "BETA").values("NEL"))) / 2
    return moment


def _with_moment(choices: list[Section], moment: float) -> Section:
    """Return a copy of the kind that has this moment, or else of one that is given it."""
    for kind in choices:
        if np.round(moment_of(kind), MOMENT_DECIMALS) == moment:
            return deepcopy(kind)
    kind = deepcopy(choices[0])
    kind.drop_sections("BS")
    kind.set("MAGNETIZATION", moment)
    return kind


def _method(section: Section) -> tuple[list[str], list[str]]:
    """Return what a section says beyond the first guess, in a form that ignores its spelling."""
    lines = [line for line in section.lines if keyword_of(line) not in _NO_PART_OF_METHOD]
    settings = [" ".join(map(_plain, words_of(line))) for line in lines]
    inner = [part for part in section.sections if part.is_on and part.name != "BS"]
    return sorted(settings), sorted(f"{part.name} {_method(part)}" for part in inner)


def _plain(word: str) -> str:
    try:
        return str(number(word))
    except ValueError:
        return word.upper()


def _name_of(kind: Section) -> str:
    return kind.parameter.strip("\"'").upper()
