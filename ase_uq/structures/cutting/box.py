"""The box of a small cell. In a crystal its edges are lattice vectors, which leave no seam."""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy.spatial import KDTree

SAME_SITE, REPEATING = 0.3, 0.8
"""Two atoms within this share of their spacing hold one site. A lattice vector takes this share of
the atoms to a like site."""
PROBES, CANDIDATES = 60, 60
"""The atoms that test a vector, and the vectors that a box is chosen from."""


def widths(box: np.ndarray) -> np.ndarray:
    """Return the Å (..., 3) between opposite faces of boxes (..., 3, 3)."""
    areas = np.linalg.norm(np.cross(np.roll(box, 1, -2), np.roll(box, 2, -2)), axis=-1)
    return abs(np.linalg.det(box))[..., None] / (areas + 1e-9)


def commensurate(
    box: np.ndarray, closed: np.ndarray, seams: np.ndarray, positions: np.ndarray, kinds: np.ndarray
) -> np.ndarray:
    """Return boxes (B, 3, 3) of about this size that repeat the crystal, the widest first.

    The crystal extends along the edges (3,) that are ``closed``, and those with ``seams`` are
    replaced. ``positions`` (N, 3) are of the atoms around the origin, the nearest first. Atoms of
    the same ``kinds`` (N,) may stand for each other.
    """
    lengths = np.linalg.norm(box[seams], axis=1)
    vectors = _lattice_vectors(positions, kinds, box[closed], 0.6 * lengths.min())
    gaps = abs(np.log(np.linalg.norm(vectors, axis=1)[:, None] / lengths)).min(axis=1)
    vectors = vectors[np.argsort(gaps, kind="stable")[:CANDIDATES]]
    choices = np.array(list(combinations(range(len(vectors)), seams.sum())), dtype=int)
    boxes = np.repeat(box[None], len(choices), axis=0)
    boxes[:, seams] = vectors[choices.reshape(-1, seams.sum())]
    boxes[:, np.argmax(seams)] *= np.sign(volumes := np.linalg.det(boxes))[:, None]
    shares = (widths(boxes) / widths(box))[:, closed].min(axis=1)
    order = np.argsort(-shares * abs(volumes) ** 0.3)
    return boxes[order[shares[order] > 0.65]]


def _lattice_vectors(
    positions: np.ndarray, kinds: np.ndarray, plane: np.ndarray, shortest: float
) -> np.ndarray:
    """Return the translations (V, 3) within the span of ``plane`` that the atoms repeat under."""
    tree = KDTree(positions)
    probes = min(PROBES, len(positions))
    like = positions[kinds == kinds[probes // 2]]
    if len(like) < 2:
        return np.empty((0, 3))
    spacing = np.median(KDTree(like).query(like[:PROBES], 2)[0][:, 1])
    onto = np.linalg.pinv(plane) @ plane
    near = SAME_SITE * min(spacing, 3.0)
    vectors = like - positions[probes // 2]  # the atom at the origin may be the odd one
    lengths = np.linalg.norm(vectors, axis=1)
    usable = (lengths > shortest) & (lengths < 1.4 * np.linalg.norm(plane, axis=1).max())
    usable &= np.linalg.norm(vectors - vectors @ onto, axis=1) < near
    vectors = vectors[usable & (vectors @ [1.0, 0.37, 0.13] > 0)]
    for reach in (1.5 * near, near):  # the first pass takes the thermal noise out of each vector
        moved = positions[:probes] + vectors[:, None]
        gaps, sites = tree.query(moved)
        fits = (gaps < reach) & (kinds[sites] == kinds[:probes])
        misses = (positions[sites] - moved) * fits[..., None]
        vectors = vectors + misses.sum(axis=1) / np.maximum(fits.sum(axis=1), 1)[:, None]
    return vectors[fits.mean(axis=1) >= REPEATING] @ onto
