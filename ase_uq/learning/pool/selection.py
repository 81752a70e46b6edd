"""Algorithms that choose a batch from a pool: uncertain structures, and fair random draws.

The former are trained on, and the latter calibrate the error bars. ``pool.py`` combines them into a
round. A structure's "mean latent" is the average of its atoms' latent vectors in the potential, and
its "distance" is that from the training set in this latent space. S counts structures, and D the
dimensions of the space.

The two `GROUPS` are calibrated separately. Group 0 holds the familiar structures, which are like
those that the run's first model was trained on, and group 1 holds the novel ones.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass
from functools import partial
from itertools import count

import numpy as np
from ase import Atoms

from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.potentials.base import Potential
from ase_uq.potentials.chunks import checked_latents, finite, in_chunks, naming_frames
from ase_uq.uncertainty.groups import GROUPS
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.model import CalibratedModel

STRATEGIES = ("diverse", "distance", "random")
"""The ways to choose training structures; see `ActiveLearner.learn_from_pool`."""
CHUNK_SIZE = 2000
"""How many structures of a pool are scored in one task of an executor."""


@dataclass(frozen=True)
class PoolSelectionRules(StoredChoices):
    """How a batch is chosen from a pool. The values were set by hand."""

    near_duplicate_share: float = 0.25
    """A candidate is passed over if it is nearer to one that is already chosen than this share of
    its distance from the training set. Its label would add little."""
    max_group_imbalance: int = 4
    """Drawing for a group stops once its calibration structures exceed this factor times the
    largest of three numbers: the other group's count, the fewest that give a bar, and the round's
    quota."""


def latents_and_distances(
    potential: Potential,
    space: LatentSpace,
    neighbors: int,
    pool: Sequence[Atoms],
    executor: Executor | None,
) -> tuple[np.ndarray, ...]:
    """Return the pool's standardised mean latents (S, D) and latent distances (S,)."""
    return _map_over_chunks(partial(_locate_chunk, potential, space, neighbors), pool, executor)


def latents_distances_and_bars(
    model: CalibratedModel, pool: Sequence[Atoms], executor: Executor | None
) -> tuple[np.ndarray, ...]:
    """Return what `latents_and_distances` does, and the width (S,) of each structure's bars.

    The width is the largest force bar in eV/Å. For a model without force bars, it is the energy bar
    per atom times the distance.
    """
    return _map_over_chunks(partial(_score_chunk, model), pool, executor)


def _map_over_chunks(
    task: Callable[[int, Sequence[Atoms]], tuple[np.ndarray, ...]],
    pool: Sequence[Atoms],
    executor: Executor | None,
) -> tuple[np.ndarray, ...]:
    """Call ``task(first_index, frames)`` on each chunk of the pool, and join its arrays."""
    starts = range(0, len(pool), CHUNK_SIZE)
    if executor is None or len(starts) == 1:
        parts = [task(start, pool[start : start + CHUNK_SIZE]) for start in starts]
    else:
        # Copies, so that no calculator has to be pickled.
        chunks = ([atoms.copy() for atoms in pool[start : start + CHUNK_SIZE]] for start in starts)
        parts = list(executor.map(task, starts, chunks))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _locate_chunk(
    potential: Potential, space: LatentSpace, neighbors: int, start: int, frames: Sequence[Atoms]
) -> tuple[np.ndarray, np.ndarray]:
    latents = checked_latents(potential, frames, "pool", start)
    means = np.array([atom_latents.mean(axis=0, dtype=float) for atom_latents in latents])
    return space.standardised(means), space.structure_distances(means, neighbors)


def _score_chunk(
    model: CalibratedModel, start: int, frames: Sequence[Atoms]
) -> tuple[np.ndarray, ...]:
    def score_batch(batch: Sequence[Atoms]) -> tuple[np.ndarray, ...]:
        bars = model.predict(batch).bars
        signals = bars.signals
        sizes = signals.sizes
        # ``pooled`` describes the whole calibration set, and ``signals.nearest`` is the distance.
        if bars.pooled.has_forces:
            first_atoms = sizes.cumsum() - sizes
            widths = np.maximum.reduceat(bars.on_judged_atoms("force_uncertainty"), first_atoms)
        else:  # energy bars may all be equal within the data, so the distance orders those
            widths = bars.uncertainty / sizes * signals.nearest
        points = signals.training.space.standardised(finite(signals.means, "latents"))
        return points, signals.nearest, widths

    parts = (
        naming_frames(score_batch, batch, "pool", count(start + offset))
        for offset, batch in in_chunks(frames)
    )
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def random_ranks(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a random rank (S,) for each structure key, which does not depend on the other keys.

    Multiplying by a random odd number, modulo 2⁶⁴, shuffles the keys and keeps them distinct.
    """
    random_number = np.random.default_rng(seed).integers(2**63, dtype=np.uint64)
    odd_multiplier = random_number * np.uint64(2) + np.uint64(1)
    return keys.view(np.uint64) * odd_multiplier


def reserved_for_calibration(
    ranks: np.ndarray, groups: np.ndarray, share: float, needed: int
) -> list[np.ndarray]:
    """Return, for each group, the indices that are reserved for calibration, in order of rank.

    A reserve holds the ``share`` of its group. If that is less than the ``needed`` for a bar, it
    holds more, up to half of the group. It is never trained on. If calibration structures were
    instead drawn from what the selection left over, they would lack the hardest cases.
    """
    reserves = []
    for group in GROUPS:
        members = np.flatnonzero(groups == group)
        size = 0
        if share:
            size = max(math.ceil(share * len(members)), min(needed, len(members) // 2))
        reserves.append(members[np.argsort(ranks[members], kind="stable")][:size])
    return reserves


def draw_from_reserves(
    reserves: Sequence[np.ndarray],
    counts: Sequence[int],
    quota: int,
    most: int,
    needed: int,
    rules: PoolSelectionRules,
) -> list[int]:
    """Draw ``quota`` calibration structures, each for the group that has the fewest so far.

    ``counts`` says how many each of the two groups has already. A group with fewer than the
    ``needed`` for a bar goes on drawing beyond the quota, up to ``most`` draws in all.
    """
    queues = [list(reserve) for reserve in reserves]
    counts = list(counts)
    drawn: list[int] = []
    while any(queues):
        open_groups = [group for group in GROUPS if queues[group]]
        # A tie goes to the novel group.
        group = min(open_groups, key=lambda group: (counts[group], -group))
        limit = max(most, quota) if counts[group] < needed else quota
        if len(drawn) >= limit:
            break
        other_count = counts[1 - group]
        if counts[group] > rules.max_group_imbalance * max(other_count, needed, quota):
            break
        drawn.append(int(queues[group].pop(0)))
        counts[group] += 1
    return drawn


def without_near_duplicates(
    order: np.ndarray,
    most: int,
    points: np.ndarray,
    distances: np.ndarray,
    rules: PoolSelectionRules,
) -> list[int]:
    """Take up to ``most`` candidates in ``order``, passing over those much like one already taken.

    ``points`` (S, D) and ``distances`` (S,) are those of `latents_and_distances`.
    """
    chosen: list[int] = []
    for index in order.tolist():
        if len(chosen) == most:
            break
        gaps = np.linalg.norm(points[chosen] - points[index], axis=1)
        if not (gaps < rules.near_duplicate_share * distances[index]).any():
            chosen.append(index)
    return chosen
