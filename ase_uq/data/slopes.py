"""A check that the forces in a code's output are the gradient of its energies.

Between two near steps of MD or a relaxation, the energy must change by the work of the forces,
ΔE ≈ -(F₁ + F₂)·Δr / 2. `read_dataset` applies this check to each output file.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np
from ase import Atoms

from ase_uq.errors import InputError
from ase_uq.structures.geometry import inverse_lattice


@dataclass(frozen=True)
class WorkTolerances:
    """Which pairs of steps are compared, and how far the energy may differ from the work."""

    shortest_move: float = 1e-3
    """Å. Steps in which no atom moves further than this are too alike to test each other."""
    longest_move: float = 0.25
    """Å. If an atom moves further, the forces at the two ends no longer give the work."""
    noise: float = 0.05
    """eV by which a sound run may differ, as with a loose SCF."""
    noise_per_atom: float = 1e-3
    """eV that is allowed in addition for each atom."""
    share_of_work: float = 0.2
    """The share of the work that is allowed in addition. It was set by hand."""
    fewest_mismatches: int = 2
    """A run is refused only if at least this many steps fail, so that one odd step does not."""


TOLERANCES = WorkTolerances()


def check_slopes(frames: Sequence[Atoms]) -> None:
    """Raise `InputError` if, in most steps, the energy change is not the work of the forces."""
    mismatches = [_work_mismatch(before, after) for before, after in pairwise(frames)]
    compared = [mismatch for mismatch in mismatches if mismatch is not None]
    wrong = [mismatch for mismatch in compared if mismatch]
    if len(wrong) >= TOLERANCES.fewest_mismatches and 2 * len(wrong) > len(compared):
        raise InputError(
            f"its energies and forces disagree: in {len(wrong)} of {len(compared)} steps, the "
            f"energy changes by {np.median(wrong):.2g} eV more or less than the forces' work. The "
            "forces may be of another state or method, or hold a bias. If they are right, pass "
            "accept_labels=True (--accept-labels)"
        )


def _work_mismatch(before: Atoms, after: Atoms) -> float | None:
    """Return by how many eV the change of energy differs from the work of the forces.

    The result is zero within the tolerance, and None if the two steps cannot be compared.
    """
    both: list[dict[str, Any]] = [
        atoms.calc.results if atoms.calc else {} for atoms in (before, after)
    ]
    alike = np.array_equal(before.numbers, after.numbers) and np.allclose(before.cell, after.cell)
    alike &= all(before.info.get(key) == after.info.get(key) for key in ("charge", "multiplicity"))
    if not alike or not all({"energy", "forces"} <= results.keys() for results in both):
        return None
    moves = after.positions - before.positions
    moves -= np.rint(moves @ inverse_lattice(before)) @ before.cell.array
    longest_move = np.linalg.norm(moves, axis=1).max()
    if not TOLERANCES.shortest_move < longest_move < TOLERANCES.longest_move:
        return None
    first, last = (results.get("free_energy", results["energy"]) for results in both)
    works = [-np.vdot(results["forces"], moves) for results in both]
    mismatch = abs(last - first - np.mean(works))
    noise = TOLERANCES.noise + TOLERANCES.noise_per_atom * len(before)
    # If the slope is monotonic along the step, the change lies between the two estimates of work.
    allowed = noise + np.ptp(works) / 2 + TOLERANCES.share_of_work * abs(np.mean(works))
    return float(mismatch * (mismatch > allowed))
