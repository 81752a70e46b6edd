"""Whether the energies of a run's steps are those whose gradient the forces are."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.structures.geometry import inverse_lattice

SHORTEST, LONGEST = 1e-3, 0.25
"""Å. Between these, the longest move of an atom lets two steps test each other."""
NOISE, NOISE_PER_ATOM = 0.05, 1e-3
"""eV by which a sound run may miss, as with a loose SCF."""


def check_slopes(frames: Sequence[Atoms]) -> None:
    """Raise `InputError` if most steps change the energy by other than the forces' work."""
    misses = [own for pair in pairwise(frames) if (own := _miss(*pair)) is not None]
    wrong = [own for own in misses if own]
    if len(wrong) >= 2 and 2 * len(wrong) > len(misses):
        raise InputError(
            f"its energies and forces disagree: in {len(wrong)} of {len(misses)} steps, the energy "
            f"changes by {np.median(wrong):.2g} eV more or less than the forces' work. The forces "
            "may be of another state or method, or hold a bias. If they are right, pass "
            "accept_labels=True (--accept-labels)"
        )


def _miss(before: Atoms, after: Atoms) -> float | None:
    """Return eV, zero if that is within reason, or None if the two say nothing of each other."""
    both: list[dict[str, Any]] = [
        atoms.calc.results if atoms.calc else {} for atoms in (before, after)
    ]
    alike = np.array_equal(before.numbers, after.numbers) and np.allclose(before.cell, after.cell)
    alike &= all(before.info.get(key) == after.info.get(key) for key in ("charge", "multiplicity"))
    if not alike or not all({"energy", "forces"} <= own.keys() for own in both):
        return None
    moves = after.positions - before.positions
    moves -= np.rint(moves @ inverse_lattice(before)) @ before.cell.array
    if not SHORTEST < np.linalg.norm(moves, axis=1).max() < LONGEST:
        return None
    first, last = (own.get("free_energy", own["energy"]) for own in both)
    works = [-np.vdot(own["forces"], moves) for own in both]
    miss = abs(last - first - np.mean(works))
    # Where the slope does not turn, the change lies between the two slopes.
    allowed = NOISE + NOISE_PER_ATOM * len(before) + np.ptp(works) / 2 + 0.2 * abs(np.mean(works))
    return float(miss * (miss > allowed))
