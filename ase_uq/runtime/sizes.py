"""The largest sizes that the learner, `audit` and their commands take."""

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
"""By the argument's name. ``images`` counts those between the two ends of a band."""
BUDGET = 200
"""The labels of learning during MD, unless the user says otherwise."""
FEWEST_ATOMS = 8


def check_max_atoms(max_atoms: int | None) -> None:
    check_sizes(max_atoms=max_atoms)
    if max_atoms is not None and max_atoms < FEWEST_ATOMS:
        raise InputError(f"max_atoms must be at least {FEWEST_ATOMS}, not {max_atoms}")


def check_sizes(**sizes: int | None) -> None:
    """Refuse any size that is given and is not a whole number from 1 to its limit."""
    for name, size in sizes.items():
        if size is not None:
            check_counts(most=MOST[name], **{name: size})
