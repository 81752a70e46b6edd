"""Whether the fragments of a structure may be ions, judged by their formulas alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase.data import atomic_numbers

_VALENCES = {"H": 1, "B": 3, "C": 4, "Si": 4, "N": 5, "P": 5, "As": 5, "S": 6, "Se": 6, "Te": 6}
_VALENCES |= {"Cl": 7, "Br": 7, "I": 7, "O": -2, "F": -1}
VALENCES = {atomic_numbers[symbol]: valence for symbol, valence in _VALENCES.items()}
"""The highest oxidation number of each non-metal."""
NOBLE_GASES = frozenset({2, 10, 18, 36, 54, 86})
FEWEST_IN_A_METAL = 4


def may_be_ions(fragments: Sequence[np.ndarray]) -> bool:
    """Tell whether charge may have passed between fragments with these atomic numbers.

    That takes two unlike fragments, neither of which is plainly neutral, and a non-metal.

    >>> may_be_ions([np.array([11]), np.array([17])])  # Na and Cl
    True
    >>> may_be_ions([np.array([29] * 36), np.array([7, 8])])  # NO that leaves copper
    False
    """
    formulas = {tuple(sorted(numbers.tolist())) for numbers in fragments}
    doubtful = [formula for formula in formulas if not _plainly_neutral(formula)]
    has_anion = any(number in VALENCES for formula in doubtful for number in formula)
    return len(doubtful) >= 2 and has_anion


def _plainly_neutral(numbers: tuple[int, ...]) -> bool:
    reactive = [number for number in numbers if number not in NOBLE_GASES]
    metals = sum(number not in VALENCES for number in reactive)
    if len(reactive) <= 1:
        return reactive in ([], [1])  # a bare proton or hydride costs too much
    if metals >= FEWEST_IN_A_METAL and 3 * metals > 2 * len(reactive):
        return True  # a metal, with whatever is adsorbed on it
    if sum(reactive) % 2:
        return False  # as an ion, it would have a closed shell
    if metals or len(set(reactive)) == 1:
        return len(set(reactive)) == 1 or metals < len(reactive)
    # Sulfate and carbonate hold more oxygen than their other atoms can satisfy.
    return sum(VALENCES[number] for number in reactive) >= 0
