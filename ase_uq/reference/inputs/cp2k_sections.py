"""The syntax of CP2K's input: its preprocessor, and its nested sections of keywords."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from ase_uq.reference.inputs.base import text_if_any

OTHER_NAMES = {
    "UKS": ("LSD", "SPIN_POLARIZED", "UNRESTRICTED_KOHN_SHAM"),
    "ROKS": ("RESTRICTED_OPEN_KOHN_SHAM",),
    "MULTIPLICITY": ("MULTIP",),
    "RELAX_MULTIPLICITY": ("RELAX_MULTIP",),
    "WFN_RESTART_FILE_NAME": ("RESTART_FILE_NAME",),
    "SURFACE_DIPOLE_CORRECTION": ("SURFACE_DIPOLE", "SURF_DIP"),
    "POISSON_SOLVER": ("POISSON", "PSOLVER"),
    "PRINT_LEVEL": ("IOLEVEL",),
    "PROJECT": ("PROJECT_NAME",),
    "WALLTIME": ("WALLTI",),
    "ALPHA_BETA_GAMMA": ("ANGLES",),
    "COORD_FILE_NAME": ("COORD_FILE",),
    "COORD_FILE_FORMAT": ("COORDINATE",),
    "ELEMENT": ("ELEMENT_SYMBOL",),
    "MASS": ("ATOMIC_MASS", "ATOMIC_WEIGHT", "WEIGHT"),
}
"""The synonyms of those keywords that are read or changed here."""
DEEPEST_INCLUDE = 20
"""Files that include each other more deeply than this are taken to do so in a circle."""
_USUAL_NAMES = {other: name for name, others in OTHER_NAMES.items() for other in others}
_OFF = ("F", "FALSE", ".FALSE.", "N", "NO", "OFF", "0")
_WORD = re.compile(r""""([^"]*)"|'([^']*)'|(\[[^\]]*\]|[^\s,;=]+)""")
_BEFORE_COMMENT = re.compile(r"""(?:"[^"]*"|'[^']*'|[^!#])*""")
_VARIABLE = re.compile(r"\$\{(\w+)(?:-([^}]*))?\}|\$(\w+)")


@dataclass
class Section:
    """One section, from its &NAME to its &END. Names are asked for in capitals."""

    name: str
    parameter: str = ""
    """What follows the name, such as the Fe of &KIND Fe."""
    lines: list[str] = field(default_factory=list)
    """Its keywords with their values, or its rows of data, as the user wrote them."""
    sections: list[Section] = field(default_factory=list)

    @property
    def is_on(self) -> bool:
        """Whether it is not switched off, as &OT OFF is."""
        return self.parameter.upper() not in _OFF

    @property
    def keywords(self) -> list[str]:
        """The usual name of each line's keyword."""
        return [keyword_of(line) for line in self.lines]

    def rows(self, keyword: str) -> list[list[str]]:
        """Return the values of each line that has this keyword."""
        return [words_of(line)[1:] for line in self.lines if keyword_of(line) == keyword]

    def values(self, keyword: str) -> list[str]:
        """Return the values of a keyword. There are none if it is absent."""
        rows = self.rows(keyword)
        return rows[-1] if rows else []

    def word(self, keyword: str, default: str = "") -> str:
        """Return the first value of a keyword, in capitals."""
        values = self.values(keyword)
        return values[0].upper() if values else default

    def says_yes(self, keyword: str) -> bool:
        """Tell whether a logical keyword is true, as it is if it stands alone."""
        return keyword in self.keywords and self.word(keyword) not in _OFF

    def set(self, keyword: str, *values: object) -> None:
        """Give a keyword these values, in the place of any that it had."""
        self.drop(keyword)
        self.lines.append(" ".join([keyword, *map(str, values)]))

    def drop(self, *keywords: str) -> None:
        """Remove these keywords."""
        self.lines = [line for line in self.lines if keyword_of(line) not in keywords]

    def drop_sections(self, *names: str) -> None:
        """Remove the subsections of these names."""
        self.sections = [section for section in self.sections if section.name not in names]

    def all(self, name: str) -> list[Section]:
        """Return the subsections of this name."""
        return [section for section in self.sections if section.name == name]

    def has(self, name: str) -> bool:
        """Tell whether a subsection of this name is there and switched on."""
        return any(section.is_on for section in self.all(name))

    def get(self, *path: str) -> Section:
        """Return the section at a path of names. If it is absent, return an empty one."""
        section = self
        for name in path:
            section = next(iter(section.all(name)), Section(name))
        return section

    def make(self, *path: str) -> Section:
        """Return the section at a path of names, and add it if it is absent."""
        section = self
        for name in path:
            if not section.all(name):
                section.sections.append(Section(name))
            section = section.get(name)
        return section

    def walk(self) -> Iterator[Section]:
        """Yield this section, and all within it that are switched on."""
        yield self
        for section in self.sections:
            if section.is_on:
                yield from section.walk()

    def as_text(self, indent: str = "") -> str:
        """Return what stands inside the section."""
        text = "".join(f"{indent}{line}\n" for line in self.lines)
        for section in self.sections:
            text += f"{indent}&{section.name} {section.parameter}".rstrip() + "\n"
            text += section.as_text(indent + "  ")
            text += f"{indent}&END {section.name}\n"
        return text


class Preprocessor:
    """Carries out @SET, @IF and @INCLUDE, as CP2K would if it ran in this ``folder``."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.variables: dict[str, str] = {}
        self.included: list[Path] = []
        """The files that were read on the way."""

    def lines(self, path: Path, depth: int = 0) -> Iterator[str]:
        """Yield a file's lines, with no comments, variables or directives left."""
        is_skipping = False
        for line in _bare_lines(text_if_any(path)):
            directive = line.split()[0].upper()
            if is_skipping or directive == "@ENDIF":
                is_skipping = directive != "@ENDIF"
                continue
            line = _VARIABLE.sub(self._value, line).strip()
            argument = line[len(directive) :].strip()
            if directive == "@SET":
                name, *value = argument.split(maxsplit=1)
                self.variables[name.upper()] = "".join(value)
            elif directive == "@IF":
                is_skipping = not _holds(argument)
            elif directive in ("@INCLUDE", "@XCTYPE"):
                yield from self.lines(self._file_for(directive, argument, depth), depth + 1)
            elif directive.startswith("@") and directive != "@PRINT":
                raise ValueError(f"the directive {directive} is not known here")
            elif words_of(line) and directive != "@PRINT":
                yield line

    def _value(self, found: re.Match[str]) -> str:
        name = found[1] or found[3]
        value = self.variables.get(name.upper(), found[2])
        if value is None:
            raise ValueError(f"the variable {name} has no value. Give it one with @SET")
        return value

    def _file_for(self, directive: str, argument: str, depth: int) -> Path:
        name = argument.strip("\"'")
        if directive == "@XCTYPE":
            name = f"xc_section/{name}.sec"
        path = find_file(name, self.folder)
        if path is None:
            raise ValueError(f"it includes {name}, which is not beside it or in CP2K_DATA_DIR")
        if depth > DEEPEST_INCLUDE:
            raise ValueError(f"{name} includes itself")
        self.included.append(path)
        return path


def parse(path: Path) -> tuple[Section, list[Path]]:
    """Return a nameless section that holds the whole input, and the files that it includes."""
    preprocessor = Preprocessor(path.parent)
    opened = [Section("")]
    for line in preprocessor.lines(path):
        name, *rest = line.split(maxsplit=1)
        name = name.upper()
        parameter = "".join(rest)
        if name == "&END":
            closed = opened.pop()
            if not opened or parameter.upper().split()[:1] not in ([], [closed.name]):
                raise ValueError(f"'{line}' does not close the section that is open there")
        elif name.startswith("&"):
            section = Section(name[1:], parameter)
            opened[-1].sections.append(section)
            opened.append(section)
        else:
            opened[-1].lines.append(line)
    if len(opened) > 1:
        raise ValueError(f"&{opened[-1].name} has no &END")
    return opened[0], preprocessor.included


def find_file(name: str, folder: Path) -> Path | None:
    """Return a file that lies in the folder, or else in CP2K's data, if this machine has it."""
    places = (folder, Path(os.environ.get("CP2K_DATA_DIR", folder)))
    return next((place / name for place in places if (place / name).is_file()), None)


def words_of(line: str) -> list[str]:
    """Return the words of a line, without their quotes. A unit in brackets is one word."""
    return ["".join(groups) for groups in _WORD.findall(line)]


def keyword_of(line: str) -> str:
    """Return the usual name of a line's keyword, in capitals."""
    name = words_of(line)[0].upper()
    return _USUAL_NAMES.get(name, name)


def number(word: str) -> float:
    """Return the value of a number as CP2K takes it.

    >>> number("1/4"), number("1.5D1")
    (0.25, 15.0)
    """
    numerator, _, denominator = word.upper().replace("D", "E").partition("/")
    return float(numerator) / float(denominator or 1)


def _bare_lines(text: str) -> list[str]:
    """Return the lines that say something, without comments. Continued lines are joined."""
    lines = [_BEFORE_COMMENT.findall(line)[0].strip() for line in text.splitlines()]
    return "\n".join(filter(None, lines)).replace("\\\n", " ").splitlines()


def _holds(condition: str) -> bool:
    """Tell whether the condition of an @IF is true. CP2K compares texts, and not numbers."""
    condition = condition.removeprefix("(").removesuffix(")").strip()
    for operator in ("==", "/="):
        left, found, right = condition.partition(operator)
        if found:
            return (left.strip() == right.strip()) == (operator == "==")
    return bool(condition) and not condition.startswith("0")
