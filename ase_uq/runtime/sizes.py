"""Limits on the counts that users pass to active learning, audits and their commands.

A count over its limit is refused before any work is done. The limits were set by hand. A label is
one reference calculation, and an audit labels random frames of a run to measure the errors there.
"""

from __future__ import annotations

from ase_uq.errors import InputError, check_counts

MOST = {
    "walkers": 1_000,
    "images": 100,
    "workers": 1_024,
    "rounds": 10_000,
    "batch_size": 100_000,
    "n": 100_000,
    "labels": 100_000,
    "max_labels": 10**9,
    "candidates": 1_000_000,
    "lowest": 1_000_000,
    "max_atoms": 10**9,
    "max_steps": 10**9,
    "steps": 10**12,
    "interval": 10**12,
}
"""The largest value of each argument. ``n`` is a number of structures to propose, and ``images``
counts those between the two ends of a nudged elastic band. ``walkers`` are MD runs that collect
structures for one model, ``lowest`` is how many structures a screening selects, and ``interval`` is
the number of steps between two saved frames."""

BUDGET = 200
"""The default ``max_labels``: how many reference calculations learning during MD may run."""

SMALLEST_MAX_ATOMS = 8
"""The lowest cap that a user may put on the number of atoms in a reference calculation."""


def check_max_atoms(max_atoms: int | None) -> None:
    """Refuse a cap on the atoms of a reference calculation that is out of range. None passes."""
    check_sizes(max_atoms=max_atoms)
    if max_atoms is not None and max_atoms < SMALLEST_MAX_ATOMS:
        raise InputError(f"max_atoms must be at least {SMALLEST_MAX_ATOMS}, not {max_atoms}")


def check_sizes(**sizes: int | None) -> None:
    """Refuse any size that is given and is not a whole number from 1 to its limit."""
    for name, size in sizes.items():
        if size is not None:
            check_counts(most=MOST[name], **{name: size})
