"""Telling a file that is cut inside its last number from one that only lacks its last line end.

A number that has lost digits still parses, and would be a wrong label. So the last number is
compared with the format of its peers: the numbers above it in its column, or else those beside it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

_NUMBER = re.compile(r"[-+]?\d*\.(?P<decimals>\d*)(?:[eEdD](?P<exponent>[-+]?\d+))?")
_PARTIAL_NUMBER = re.compile(r"[-+]?\d*\.?(?P<decimals>\d*)(?P<exponent>[eEdD][-+]?\d*)?")
"""Any beginning of a number. Its exponent includes the letter."""
_ENOUGH_DECIMALS = 8
"""Any decimals beyond these change nothing, and programs print a varying count of them."""
_PROGRAM_DECIMALS = 4
"""A column in which all numbers have this many decimals was written by a program, not typed."""
_LOWEST_PLAIN_EXPONENT = -4
"""A free format prints an exponent only if it is below this."""
_FEWEST_PEERS = 3
"""So many numbers that share a form show that the format demands it."""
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
    *rows_above, words = (line.split() for line in lines)
    last = _PARTIAL_NUMBER.fullmatch(words[-1])
    beside = [found for found in map(_NUMBER.fullmatch, words[-3:-1]) if found]
    peers = _last_column(rows_above, len(words)) or beside
    if not last or not peers:
        return False
    if all(peer["exponent"] for peer in peers):
        return _lacks_exponent_digits(last, peers)
    if last["exponent"]:
        return not last["exponent"][-1].isdigit()
    return _lacks_decimals(last, peers, beside)


def _last_column(rows: list[list[str]], width: int) -> list[re.Match[str]]:
    """Return the last number of each row, from the bottom up, as far as the table reaches."""
    column = []
    for row in reversed(rows):
        number = _NUMBER.fullmatch(row[-1]) if len(row) == width else None
        if not number:
            break
        column.append(number)
    return column


def _lacks_exponent_digits(last: re.Match[str], peers: list[re.Match[str]]) -> bool:
    """Judge the last number where all its peers have an exponent."""
    if last["exponent"]:
        digits = min(len(peer["exponent"].lstrip("+-")) for peer in peers)
        return len(last["exponent"][1:].lstrip("+-")) < digits
    if len(peers) >= _FEWEST_PEERS:
        return True
    return any(int(peer["exponent"]) >= _LOWEST_PLAIN_EXPONENT for peer in peers)


def _lacks_decimals(
    last: re.Match[str], peers: list[re.Match[str]], beside: list[re.Match[str]]
) -> bool:
    """Judge a last number without an exponent. ``beside`` are up to two numbers before it."""
    peer_decimals = {len(peer["decimals"]) for peer in peers}
    fewest = min(peer_decimals)
    if len(last["decimals"]) >= min(_ENOUGH_DECIMALS, fewest):
        return False
    all_decimals = peer_decimals | {len(number["decimals"]) for number in beside}
    if len(beside) == 2 and len(all_decimals) == 1:
        return fewest > 1
    is_fixed_format = len(peer_decimals) == 1 and _PROGRAM_DECIMALS <= fewest <= _ENOUGH_DECIMALS
    is_full_precision = fewest > _ENOUGH_DECIMALS and len(peers) >= _FEWEST_PEERS
    is_plain_zero = re.fullmatch(r"-?0(\.0)?", last[0])
    return (is_fixed_format or is_full_precision) and not is_plain_zero
