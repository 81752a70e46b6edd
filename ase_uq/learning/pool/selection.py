"""Choosing a batch from a pool: doubtful structures to train on, and fair draws to calibrate on."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import count

import numpy as np
from ase import Atoms

from ase_uq.potentials.base import Potential
from ase_uq.potentials.chunks import checked_latents, finite, in_chunks, naming_frames
from ase_uq.uncertainty.groups import GROUPS
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.model import CalibratedModel

STRATEGIES = ("diverse", "distance", "random")
CHUNK = 2000
NEAR_DUPLICATE = 0.25
"""Of a structure's distance to the training set: nearer than this to one already chosen."""


def locate_pool(
    potential: Potential,
    space: LatentSpace,
    neighbors: int,
    pool: Sequence[Atoms],
    executor: Executor | None,
) -> tuple[np.ndarray, ...]:
    """Return the pool's standardised mean latents (S, D) and latent distances (S,)."""
    return _in_chunks(partial(_locate, potential, space, neighbors), pool, executor)


def judge_pool(
    model: CalibratedModel, pool: Sequence[Atoms], executor: Executor | None
) -> tuple[np.ndarray, ...]:
    """Return `locate_pool`, and each structure's widest force bar, or else its energy bar."""
    return _in_chunks(partial(_judge, model), pool, executor)


def _in_chunks(
    task: Callable[[int, Sequence[Atoms]], tuple[np.ndarray, ...]],
    pool: Sequence[Atoms],
    executor: Executor | None,
) -> tuple[np.ndarray, ...]:
    starts = range(0, len(pool), CHUNK)
    if executor is None or len(starts) == 1:
        parts = [task(start, pool[start : start + CHUNK]) for start in starts]
    else:
        # Copies, so that no calculator has to be pickled.
        chunks = ([atoms.copy() for atoms in pool[start : start + CHUNK]] for start in starts)
        parts = list(executor.map(task, starts, chunks))
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _locate(
    potential: Potential, space: LatentSpace, neighbors: int, start: int, frames: Sequence[Atoms]
) -> tuple[np.ndarray, np.ndarray]:
    latents = checked_latents(potential, frames, "pool", start)
    means = np.array([own.mean(axis=0, dtype=float) for own in latents])
    return space.standardised(means), space.structure_distances(means, neighbors)


def _judge(model: CalibratedModel, start: int, frames: Sequence[Atoms]) -> tuple[np.ndarray, ...]:
    def measures(chunk: Sequence[Atoms]) -> tuple[np.ndarray, ...]:
        bars = model.predict(chunk).bars
        signals = bars.signals
        sizes = bars.signals.sizes
        if bars.pooled.has_forces:
            widths = np.maximum.reduceat(
                bars.of_judged("force_uncertainty"), sizes.cumsum() - sizes
            )
        else:  # a flat energy bar says nothing within the data, so the distance orders those
            widths = bars.uncertainty / sizes * signals.nearest
        points = signals.training.space.standardised(finite(signals.means, "latents"))
        return points, signals.nearest, widths

    parts = (
        naming_frames(measures, own, "pool", count(start + at)) for at, own in in_chunks(frames)
    )
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def lottery(keys: np.ndarray, seed: int) -> np.ndarray:
    """Return a random rank (S,) for each structure key that does not depend on the rest."""
    multiplier = np.random.default_rng(seed).integers(2**63, dtype=np.uint64) * np.uint64(
        2
    ) + np.uint64(1)
    return keys.view(np.uint64) * multiplier


def reserved_for_calibration(
    ranks: np.ndarray, groups: np.ndarray, share: float, needed: int
) -> list[np.ndarray]:
    """Return each group's reserve, in the order of drawing.

    The reserve is never trained on. Drawn from what selection left over instead, calibration
    structures would lack the hardest cases.
    """
    reserves = []
    for group in GROUPS:
        members = np.flatnonzero(groups == group)
        size = max(math.ceil(share * len(members)), min(needed, len(members) // 2)) if share else 0
        reserves.append(members[np.argsort(ranks[members], kind="stable")][:size])
    return reserves


def draw(
    reserves: Sequence[np.ndarray], counts: Sequence[int], quota: int, most: int, needed: int
) -> list[int]:
    """Draw ``quota`` structures, each for the group that has fewest so far (``counts``).

    A group with too few for any bar goes on drawing, up to ``most``. No label is spent on a group
    that already has over four times what the other can get.
    """
    queues = [list(reserve) for reserve in reserves]
    counts = list(counts)
    drawn = list[int]()
    while open_groups := [group for group in GROUPS if queues[group]]:
        group = min(open_groups, key=lambda g: (counts[g], -g))
        if len(drawn) >= (max(most, quota) if counts[group] < needed else quota):
            break
        if counts[group] > 4 * max(counts[1 - group], needed, quota):
            break
        drawn.append(int(queues[group].pop(0)))
        counts[group] += 1
    return drawn


def without_near_duplicates(
    order: np.ndarray, most: int, points: np.ndarray, distances: np.ndarray
) -> list[int]:
    """Take up to ``most`` candidates in order, passing over those much like one already taken."""
    chosen: list[int] = []
    for index in order.tolist():
        if len(chosen) == most:
            break
        gaps = np.linalg.norm(points[chosen] - points[index], axis=1)
        if not (gaps < NEAR_DUPLICATE * distances[index]).any():
            chosen.append(index)
    return chosen
