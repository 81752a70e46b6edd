"""Telling an atom's element from the name that a structure file gives it.

A type symbol, such as ``FE3+``, names the element in any case. A label, such as ``CO1``, is free
text that only begins with it, so it may stand for cobalt or for a carbon atom. Such a label is
settled by the formula that the file states, or else refused.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence, Set

from ase.data import atomic_numbers, chemical_symbols

from ase_uq.data.codes.steps import Unreadable

DEUTERIUM = "D"
"""The one isotope that keeps its own symbol here, so that a reader can set its mass."""
_SYMBOLS = frozenset([*chemical_symbols[1:], DEUTERIUM])
_LAST_LIKELY_ELEMENT = atomic_numbers["Es"]
"""A later element must be spelled in its own case, since ``NH1`` and ``OG`` are common labels."""
_DOUBTFUL = ("CA", "CO", "HO", "OS")
"""Labels that are usual in any compound both for a metal and for carbon, hydrogen or oxygen."""
_DOUBTFUL_IF_ORGANIC = re.compile("C[DEFMS]|H[EFG]|N[ABDEP]|P[ABD]")
"""Labels in which, beside carbon atoms, the second letter may only tell where an atom sits."""
_WATER = "WAT"


def letters_of(name: str) -> str:
    """Return the first run of letters in a name, or "" if it has none."""
    found = re.search("[A-Za-z]+", name)
    return found[0] if found else ""


def is_symbol(text: str) -> bool:
    """Tell whether the text is the symbol of an element or of deuterium, in any case."""
    return text.capitalize() in _SYMBOLS


def element_of_type(name: str) -> str:
    """Return the element of a type symbol.

    >>> [element_of_type(name) for name in ("CO", "fe3+", "O-2", "Wat", "OW")]
    ['Co', 'Fe', 'O', 'O', 'O']
    """
    return _readings(name)[0]


def elements_of_labels(labels: Sequence[str], stated: Set[str] = frozenset()) -> list[str]:
    """Return the element of each label. ``stated`` holds the elements of the file's formula.

    >>> elements_of_labels(["CO1", "O1"], {"Co", "O"})
    ['Co', 'O']
    """
    readings = {label: _readings_of_label(label) for label in labels}
    certain = {options[0] for options in readings.values() if len(options) == 1}
    claims = Counter(options[0] for options in readings.values())
    has_usual_case = any(map(_has_usual_case, readings))
    elements = {}
    for label, options in readings.items():
        options = [option for option in options if without_isotope(option) in stated] or options
        # If no other label can supply an element of the formula, this one does.
        is_needed = options[0] in stated and claims[options[0]] == 1
        is_open = len(options) > 1 and not is_needed
        if is_open and _is_doubtful(label, "C" in certain, has_usual_case):
            raise Unreadable(
                f"the label {label} may stand for {' or '.join(options)}, and nothing in the file "
                "decides which. State the element of each atom: in a CIF under "
                "_atom_site_type_symbol, and in a PDB file in columns 77 and 78"
            )
        elements[label] = options[0]
    return [elements[label] for label in labels]


def without_isotope(symbol: str) -> str:
    """Return H for deuterium, and any other symbol as it is."""
    return "H" if symbol == DEUTERIUM else symbol


def formula_readings(formula: str) -> list[frozenset[str]]:
    """Return the sets of elements that a formula may state, the likelier one first.

    A CIF puts spaces between the elements, so ``CO O`` is cobalt oxide. Some programs leave them
    out, as in ``CO2``. Text that is no formula has no reading.
    """
    words = re.findall("[A-Za-z]+", formula)
    spaced = [word.capitalize() for word in words]
    joined = re.findall("[A-Z][a-z]*|[a-z]+", formula)
    # Brackets hold groups such as (CO), which are not single elements.
    readings = [joined, spaced] if "(" in formula else [spaced, joined]
    return [
        frozenset(map(without_isotope, symbols))
        for symbols in readings
        if symbols and _SYMBOLS.issuperset(symbols)
    ]


def _readings(name: str) -> list[str]:
    """Return the elements with which a name may begin, the likelier one first."""
    letters = letters_of(name)
    if letters.upper().startswith(_WATER):
        return ["O"]
    first = letters[:1].upper()
    pair = letters[:2].capitalize()
    readings = [first] if first in _SYMBOLS else []
    if pair != first and pair in _SYMBOLS:
        if letters.startswith(pair):
            return [pair]
        if atomic_numbers[pair] <= _LAST_LIKELY_ELEMENT:
            readings.insert(0, pair)
    if not readings:
        raise Unreadable(f"the name {name} of an atom does not begin with an element")
    return readings


def _readings_of_label(label: str) -> list[str]:
    """Return the same for a label, in which W may also stand for the oxygen of water."""
    readings = _readings(label)
    return ["W", "O"] if readings == ["W"] and label != "W" else readings


def _has_usual_case(label: str) -> bool:
    """Tell whether a label begins with a symbol of two letters, of which the second is small."""
    start = letters_of(label)[:2]
    return len(start) == 2 and start in _SYMBOLS


def _is_doubtful(label: str, is_organic: bool, has_usual_case: bool) -> bool:
    """Tell whether the second reading of a label is too likely to be passed over.

    ``has_usual_case`` says that the file spells other elements as in ``Fe1``.
    """
    start = letters_of(label)[:2].upper()
    if start.startswith("W"):
        return start != "W"
    if is_organic and _DOUBTFUL_IF_ORGANIC.match(start):
        return True
    return has_usual_case or start in _DOUBTFUL
