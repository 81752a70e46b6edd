"""Whether the fragments of a structure may be ions, judged by their formulas alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase.symbols import symbols2numbers

_VALENCES = {"H": 1, "B": 3, "C": 4, "Si": 4, "N": 5, "P": 5, "As": 5, "S": 6, "Se": 6, "Te": 6}
_VALENCES |= {"Cl": 7, "Br": 7, "I": 7, "O": -2, "F": -1}
VALENCES = dict(zip(symbols2numbers(list(_VALENCES)), _VALENCES.values(), strict=True))
"""The highest oxidation number of each non-metal."""
NOBLE_GASES = frozenset(symbols2numbers("HeNeArKrXeRn"))
ELECTROPOSITIVE = frozenset(symbols2numbers("LiNaKRbCsMgCaSrBa"))
ELECTRONEGATIVE = frozenset(symbols2numbers("NOFSClSeBrI"))
PROTON_ACCEPTORS = frozenset(symbols2numbers("NOPS"))
MOST_IN_A_COMPLEX = 3
"""Metal atoms. With more, a fragment is a cluster or a solid."""


def may_be_ions(fragments: Sequence[np.ndarray]) -> bool:
    """Tell whether charge may have passed between fragments with these atomic numbers.

    >>> may_be_ions([np.array([11]), np.array([17])])  # Na and Cl
    True
    >>> may_be_ions([np.array([29] * 36), np.array([7, 8])])  # NO that leaves copper
    False
    """
    formulas = {tuple(sorted(z for z in own.tolist() if z not in NOBLE_GASES)) for own in fragments}
    cations = set(filter(may_be_cation, formulas))
    anions = set(filter(_may_be_anion, formulas))
    paired = bool(cations and anions and len(cations | anions) > 1)
    return paired or any(map(_is_oxoanion, formulas))


def may_be_cation(numbers: tuple[int, ...]) -> bool:
    """Tell whether a fragment with these atomic numbers may have given up an electron."""
    metals = sum(number not in VALENCES for number in numbers)
    odd = sum(numbers) % 2 == 1
    if metals > MOST_IN_A_COMPLEX:  # a salt that has lost an anion
        return odd and 3 * metals <= 2 * len(numbers) and not ELECTROPOSITIVE.isdisjoint(numbers)
    onium = odd and numbers.count(1) >= 3 and not PROTON_ACCEPTORS.isdisjoint(numbers)
    return metals > 0 or onium


def _may_be_anion(numbers: tuple[int, ...]) -> bool:
    """An odd count of electrons would give the ion a closed shell."""
    metals = sum(number not in VALENCES for number in numbers)
    if ELECTRONEGATIVE.isdisjoint(numbers) or 3 * metals > 2 * len(numbers):
        return False
    return sum(numbers) % 2 == 1 or len(numbers) == 1


def _is_oxoanion(numbers: tuple[int, ...]) -> bool:
    """Sulfate and carbonate hold more oxygen than their other atoms can satisfy."""
    if len(set(numbers)) < 2 or 1 in numbers or not VALENCES.keys() >= set(numbers):
        return False
    return sum(VALENCES[number] for number in numbers) < 0
