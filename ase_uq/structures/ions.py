"""Whether fragments may be ions, and which charges a salt has, judged by formulas alone.

A short-ranged potential cannot describe charge that has passed between distant fragments, so the
error bars ask this of a structure that has come apart. The cutting of small cells uses the same
tables to keep a cell neutral. A fragment is given by the atomic numbers of its atoms.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase.symbols import symbols2numbers

_VALENCES = {"H": 1, "B": 3, "C": 4, "Si": 4, "N": 5, "P": 5, "As": 5, "S": 6, "Se": 6, "Te": 6}
_VALENCES |= {"Cl": 7, "Br": 7, "I": 7, "O": -2, "F": -1}
VALENCES = dict(zip(symbols2numbers(list(_VALENCES)), _VALENCES.values(), strict=True))
"""The highest oxidation number of each non-metal, by atomic number. All others count as metals."""
NOBLE_GASES = frozenset(symbols2numbers("HeNeArKrXeRn"))
ELECTROPOSITIVE = frozenset(symbols2numbers("LiNaKRbCsMgCaSrBa"))
ELECTRONEGATIVE = frozenset(symbols2numbers("NOFSClSeBrI"))
PROTON_ACCEPTORS = frozenset(symbols2numbers("NOPS"))
_ELEMENTS_BY_CHARGE = {
    1: "LiNaKRbCsAg",
    2: "BeMgCaSrBaZnCd",
    3: "AlGaScYLa",
    4: "ZrHf",
    -1: "HFClBrI",
    -2: "OSSeTe",
    -3: "N",
}
ION_CHARGES = {
    number: charge
    for charge, symbols in _ELEMENTS_BY_CHARGE.items()
    for number in symbols2numbers(symbols)
}
"""The charge of a single atom in a salt, by atomic number, for the elements that have only one."""
OXIDATION_STATES = range(-4, 9)
NEUTRAL_SHARE = 0.75
"""Formal charges must balance this share of some structures. The others may hold defects."""
MOST_METALS_IN_A_COMPLEX = 3
"""A fragment with more metal atoms is a cluster or a solid."""


def formal_charges(numbers: Sequence[np.ndarray], totals: np.ndarray) -> dict[int, float] | None:
    """Return one oxidation state for each element of some structures, or None if there is none.

    ``numbers`` are their atomic numbers, and ``totals`` their total charges. All elements but at
    most one have their usual charge, and that one balances the rest.

    >>> formal_charges([np.array([3, 3, 3, 15, 16, 16, 16, 16])], np.zeros(1))  # Li₃PS₄
    {3: 1.0, 15: 5.0, 16: -2.0}
    """
    elements = np.unique(np.concatenate(numbers))
    counts = np.array([(row[:, None] == elements).sum(axis=0) for row in numbers])
    usual = np.array([ION_CHARGES.get(number, np.nan) for number in elements.tolist()], float)
    if not ELECTRONEGATIVE.isdisjoint(elements.tolist()):
        usual[elements == 1] = 1  # hydrogen is an anion only among metals
    # The heaviest element is the first that may differ, as sulfur does in a sulfate.
    for index in reversed(range(len(elements))):
        charges = usual.copy()
        charges[index] = 0
        present = counts[:, index] > 0
        has_anion = charges.min() < 0 or usual[index] < 0
        balance = (totals - counts @ charges)[present] / counts[present, index]
        if not has_anion or np.median(balance) not in OXIDATION_STATES:
            continue
        charges[index] = np.median(balance)
        if (
            charges.min() < 0 < charges.max()
            and np.mean(counts @ charges == totals) >= NEUTRAL_SHARE
        ):
            return dict(zip(elements.tolist(), charges.tolist(), strict=True))
    return None


def may_be_ions(fragments: Sequence[np.ndarray]) -> bool:
    """Tell whether charge may have passed between fragments with these atomic numbers.

    >>> may_be_ions([np.array([11]), np.array([17])])  # Na and Cl
    True
    >>> may_be_ions([np.array([29] * 36), np.array([7, 8])])  # NO that leaves copper
    False
    """
    formulas = {
        tuple(sorted(number for number in fragment.tolist() if number not in NOBLE_GASES))
        for fragment in fragments
    }
    cations = set(filter(may_be_cation, formulas))
    anions = set(filter(_may_be_anion, formulas))
    # Fragments of one formula are taken not to pass charge to each other.
    paired = bool(cations and anions and len(cations | anions) > 1)
    return paired or any(map(_is_oxoanion, formulas))


def may_be_cation(numbers: tuple[int, ...]) -> bool:
    """Tell whether a fragment with these atomic numbers may have given up an electron."""
    metals = _metal_count(numbers)
    has_odd_electrons = sum(numbers) % 2 == 1
    if metals > MOST_METALS_IN_A_COMPLEX:
        # It can be a cation only as a salt that has lost an anion.
        is_salt = not _is_metallic(numbers) and not ELECTROPOSITIVE.isdisjoint(numbers)
        return has_odd_electrons and is_salt
    # Onium ions, such as H₃O⁺ and NH₄⁺, have at least three hydrogens on a proton acceptor.
    is_onium = numbers.count(1) >= 3 and not PROTON_ACCEPTORS.isdisjoint(numbers)
    return metals > 0 or (has_odd_electrons and is_onium)


def _may_be_anion(numbers: tuple[int, ...]) -> bool:
    """Tell whether a fragment may have taken up an electron, which would close its shell."""
    if ELECTRONEGATIVE.isdisjoint(numbers) or _is_metallic(numbers):
        return False
    return sum(numbers) % 2 == 1 or len(numbers) == 1


def _metal_count(numbers: tuple[int, ...]) -> int:
    return sum(number not in VALENCES for number in numbers)


def _is_metallic(numbers: tuple[int, ...]) -> bool:
    """Tell whether more than two thirds of the atoms are metals."""
    return 3 * _metal_count(numbers) > 2 * len(numbers)


def _is_oxoanion(numbers: tuple[int, ...]) -> bool:
    """Tell whether a fragment has more oxygen than its other atoms can satisfy, as sulfate has."""
    # Atomic number 1 is hydrogen.
    if len(set(numbers)) < 2 or 1 in numbers or not VALENCES.keys() >= set(numbers):
        return False
    return sum(VALENCES[number] for number in numbers) < 0
