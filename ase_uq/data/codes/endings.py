"""Telling a file that is cut inside its last number from one that only lacks its last line end."""

from __future__ import annotations

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"[-+]?\d*\.(\d*)(?:[eEdD]([-+]?\d+))?")
_BEGUN = re.compile(r"[-+]?\d*\.?(\d*)([eEdD][-+]?\d*)?")
_ENOUGH = 8
"""Decimals. Any that follow these change nothing, and programs print a varying count of them."""
_NOT_TYPED = 4
"""Decimals. A column in which all numbers have this many was written by a program."""
CUT_NUMBER = (
    "it is cut short inside its last number, which has fewer digits than those above it. If that "
    "number is whole, end its line"
)


def ends_inside_a_number(lines: Sequence[str]) -> bool:
    """Tell whether the last line of a table has no end, and its last number breaks the format.

    >>> [ends_inside_a_number(["H 1.25e-02\\n", last]) for last in ("H -1.25", "H -1.25e-02")]
    [True, False]
    """
    if not lines or lines[-1][-1:].isspace():
        return False
    *above, words = (line.split() for line in lines)
    last = _BEGUN.fullmatch(words[-1])
    column = []
    for row in reversed(above):
        if len(row) != len(words) or not _NUMBER.fullmatch(row[-1]):
            break
        column.append(row[-1])
    beside = [found for found in map(_NUMBER.fullmatch, words[-3:-1]) if found]
    peers = [found for found in map(_NUMBER.fullmatch, column) if found] or beside
    if not last or not peers:
        return False
    if all(peer[2] for peer in peers):
        if last[2]:
            digits = min(len(peer[2].lstrip("+-")) for peer in peers)
            return len(last[2][1:].lstrip("+-")) < digits
        # A free format has an exponent only for very small numbers.
        return len(peers) > 2 or any(int(peer[2]) >= -4 for peer in peers)
    if last[2]:
        return not last[2][-1].isdigit()
    decimals = {len(peer[1]) for peer in peers}
    if len(last[1]) >= min(_ENOUGH, *decimals):
        return False
    if len(beside) == 2 and len(decimals | {len(number[1]) for number in beside}) == 1:
        return min(decimals) > 1
    is_fixed = len(decimals) == 1 and _NOT_TYPED <= min(decimals) <= _ENOUGH
    is_full = min(decimals) > _ENOUGH and len(peers) > 2
    return (is_fixed or is_full) and not re.fullmatch(r"-?0(\.0)?", words[-1])
