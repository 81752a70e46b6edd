"""Rewriting the comment line of an extended XYZ frame into a form that ASE reads correctly.

Lines that people or other programs wrote may have stray quotes, keys in another case, or a unit
after a value. ASE would misread those without a word, so ``xyz.py`` passes each line through here.
"""

from __future__ import annotations

import re

from ase_uq.data.codes.steps import Unreadable
from ase_uq.data.units import in_ase_units, quantity_of

_ASE_SPELLINGS = {"lattice": "Lattice", "properties": "Properties", "pbc": "pbc"}
_KEY_IN_ANY_CASE = re.compile(rf""""[^"]*"|(?<!\S)({"|".join(_ASE_SPELLINGS)})(?= *=)""", re.I)
"""A key that ASE knows in only one spelling. Quoted text matches too, so that it is skipped."""
_SIX_COMPONENTS = re.compile(r"""(?<!\S)(stress|virial)(?= *= *"\s*(\S+\s+){5}[^\s"]+\s*")""")
"""The key of a stress or a virial in Voigt form."""
_QUOTED = r"""(?:"(?:\\.|[^"\\])*"|(?<![^\s=])'(?:\\.|[^'\\])*')(?![^\s=,;])"""
_QUOTE = re.compile(rf"""\\.|{_QUOTED}|\[[^\]]*\]|\{{[^}}]*\}}|(?P<open>["'\[{{])""")
"""Anything escaped, quoted or bracketed, or else an opening mark that is never closed."""
_NUMBERS = r"""[-+.\d][-+.\deE]*|"[-+.\deE\s,]+"|'[-+.\deE\s,]+'|\[[-+.\deE\s,]+\]"""
_WORDS_AFTER = re.compile(
    rf"(?<!\S)(?P<key>[\w-]+)\s*=\s*(?:{_NUMBERS})(?P<words>(?:\s+[^\s=\"']++(?!\s*=))+)|{_QUOTED}"
)
"""A numeric value with loose words after it, which may be its unit. Quoted text is skipped."""
_MOST_UNIT_WORDS = 3
"""The most words that are tried as one unit, as in "in kcal mol-1"."""


def normalised_comment(comment: str) -> str:
    """Return the line with stray quotes escaped, its keys in ASE's case, and its units as keys.

    >>> print(normalised_comment("energy=-1.17 Hartree note=Bob's"))
    energy=-1.17 energy_unit="Hartree" note=Bob\\'s
    """
    comment = _QUOTE.sub(_escape_open_quote, comment)
    comment = _KEY_IN_ANY_CASE.sub(_in_ase_spelling, comment)
    comment = _WORDS_AFTER.sub(_with_unit_key, comment)
    # Under the plain name, ASE wants nine numbers.
    return _SIX_COMPONENTS.sub(lambda key: key[1].title(), comment)


def _in_ase_spelling(found: re.Match[str]) -> str:
    key = found[1]
    return _ASE_SPELLINGS[key.lower()] if key else found[0]


def _escape_open_quote(found: re.Match[str]) -> str:
    """Escape an apostrophe. Refuse any other open quote, if it could swallow keys."""
    if not found["open"]:
        return found[0]
    before = found.string[: found.start()]
    is_apostrophe = found[0] == "'" and re.search(r"[^\s=]$", before)
    if is_apostrophe or "=" not in found.string:
        return "\\" + found[0]
    place = found.string[before.rfind(" ") + 1 :]
    raise Unreadable(f"its comment line has an open quote, {found[0]}, at: {place:.40}")


def _with_unit_key(found: re.Match[str]) -> str:
    """Turn a unit that follows a value into a key that is named after the value's key."""
    if not found["key"]:
        return found[0]
    key = found["key"]
    words = found["words"].split()
    value = found.string[found.start() : found.start("words")]
    for count in range(min(len(words), _MOST_UNIT_WORDS), 0, -1):
        unit = re.sub(r"^in |^[(\[]|[)\]]?[,;]?$", "", " ".join(words[:count]))
        quantity = quantity_of(unit)
        if key == "Lattice" and quantity == "length" and in_ase_units("length", unit) != 1:
            raise Unreadable(f"its lengths are in {unit}; convert them to Å")
        if quantity not in ("energy", "stress") or key == "Lattice":
            continue
        unit_key = f"{key}_unit"
        if key.lower() == "free_energy" and not re.search(r"(?i)(?<!free_)energy", found.string):
            unit_key = "energy_unit"
        stated = re.search(rf"(?<!\S){unit_key}\s*=\s*\"?([^\s\"]+)", found.string)
        if stated and stated[1].lower() != unit.lower():
            raise Unreadable(f"it states two units of {key}, {unit} and {stated[1]}")
        return " ".join([value, f'{unit_key}="{unit}"', *words[count:]])
    return found[0]
