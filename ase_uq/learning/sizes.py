"""The largest sizes that the learner, `audit` and their commands take."""

from __future__ import annotations

from ase_uq.errors import check_counts

MOST = {
    "walkers": 1_000,
    "images": 100,
    "workers": 1_024,
    "rounds": 10_000,
    "batch_size": 100_000,
    "n": 100_000,
    "labels": 100_000,
    "max_labels": 10**9,
    "max_steps": 10**9,
    "steps": 10**12,
    "interval": 10**12,
}
"""By the argument's name. ``images`` counts those between the two ends of a band."""


def check_sizes(**sizes: int | None) -> None:
    """Refuse any size that is given and is not a whole number from 1 to its limit."""
    for name, size in sizes.items():
        if size is not None:
            check_counts(most=MOST[name], **{name: size})
