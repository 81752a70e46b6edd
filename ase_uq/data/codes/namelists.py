"""The syntax of a pw.x input: Fortran namelists, and then cards.

Values are kept as the user typed them, so a setting that nothing here knows is written back as it
was. ASE's parser would convert them, and drop all but the first entry of a list.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import NamedTuple

Namelist = dict[str, str]
"""The settings of one namelist. Names are in lower case and without spaces, as in "celldm(1)"."""
CARD_NAMES = (
    "ATOMIC_SPECIES",
    "ATOMIC_POSITIONS",
    "K_POINTS",
    "ADDITIONAL_K_POINTS",
    "CELL_PARAMETERS",
    "CONSTRAINTS",
    "OCCUPATIONS",
    "ATOMIC_VELOCITIES",
    "ATOMIC_FORCES",
    "SOLVENTS",
    "HUBBARD",
)
_QUOTED = r"""'[^'\n]*'|"[^"\n]*\""""
_COMMENT = re.compile(rf"({_QUOTED})|[!#].*")
_NAMELIST = re.compile(rf"""(?m)^\s*&(\w+)((?:{_QUOTED}|[^/'"&])*)(?:/|&(?i:end)\b)""")
_NAME = re.compile(rf"{_QUOTED}|([A-Za-z]\w*\s*(?:\([\d\s,]*\))?)\s*=")
_CARD = re.compile(rf"(?i)\s*({'|'.join(CARD_NAMES)})\b[\s{{(]*([\w-]*)")


class Card(NamedTuple):
    """A card, such as K_POINTS."""

    option: str
    """The word after its name, in lower case, such as "automatic". It may be empty."""
    rows: list[list[str]]
    """The words of each of its lines."""


def parse(text: str) -> tuple[dict[str, Namelist], dict[str, Card]]:
    """Return the namelists by their names in lower case, and the cards by theirs in capitals."""
    text = _COMMENT.sub(lambda found: found[1] or "", text)
    namelists = {name.lower(): _settings(body) for name, body in _NAMELIST.findall(text)}
    cards: dict[str, Card] = {}
    rows: list[list[str]] = []
    for line in _NAMELIST.sub("", text).splitlines():
        heading = _CARD.match(line)
        if heading:
            rows = []
            cards[heading[1].upper()] = Card(heading[2].lower(), rows)
        elif line.strip():
            rows.append(line.replace(",", " ").split())
    return namelists, cards


def as_text(namelists: Mapping[str, Namelist], cards: Mapping[str, Card]) -> str:
    """Return the text of an input."""
    lines = []
    for name, settings in namelists.items():
        lines.append(f"&{name.upper()}")
        lines += [f"  {key} = {value}" for key, value in settings.items()]
        lines.append("/")
    for name, card in cards.items():
        lines.append(f"{name} {card.option}".strip())
        lines += ["  " + " ".join(row) for row in card.rows]
    return "\n".join(lines) + "\n"


def number(value: str) -> float:
    """Return the value of a Fortran number, such as 1.d-8, or of a fraction, such as 1/3."""
    numerator, _, denominator = value.lower().replace("d", "e").partition("/")
    return float(numerator) / float(denominator or 1)


def word(value: str) -> str:
    """Return a string without its quotes."""
    return value.strip("'\"").strip()


def is_on(value: str) -> bool:
    """Tell whether a setting is in use: true, a number other than zero, or a word but "none"."""
    if value.startswith(("'", '"')):
        return word(value).lower() not in ("", "none")
    try:
        return any(map(number, value.replace(",", " ").split()))
    except ValueError:
        return value.lstrip(".").lower().startswith("t")


def _settings(body: str) -> Namelist:
    names = [found for found in _NAME.finditer(body) if found[1]]
    ends = [found.start() for found in names[1:]] + [len(body)]
    return {
        "".join(found[1].lower().split()): body[found.end() : end].strip(", \t\r\n")
        for found, end in zip(names, ends, strict=False)
    }
