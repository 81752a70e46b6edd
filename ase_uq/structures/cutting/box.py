"""Choosing the periodic box of a small cell that is cut from a crystal.

If the box's edges are lattice vectors of the crystal, its faces join without a seam. The crystal
may be hot or hold defects, so lattice vectors are found as the translations that take most atoms
near a similar atom. `Cutter` tries the boxes that `commensurate` proposes.
"""

from __future__ import annotations

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.spatial import KDTree


@dataclass(frozen=True)
class LatticeSearch:
    """How lattice vectors are found and combined into boxes. The values were set by hand."""

    probe_atoms: int = 60
    """How many atoms near the origin test each translation."""
    site_tolerance: float = 0.3
    """Two atoms within this share of the spacing of like atoms are on the same site."""
    largest_spacing: float = 3.0
    """Å. A larger spacing counts as this one in that tolerance."""
    first_pass_factor: float = 1.5
    """The tolerance is this much wider in a first pass, which averages out the thermal noise."""
    matching_share: float = 0.8
    """A lattice vector takes at least this share of the probe atoms to a like atom."""
    shortest_vector: float = 0.6
    """A vector must be longer than this share of the shortest edge that is to be replaced."""
    longest_vector: float = 1.4
    """A vector must be shorter than this many times the longest periodic edge."""
    generic_direction: tuple[float, ...] = (1.0, 0.37, 0.13)
    """Of a vector and its negative, the one along this direction of no symmetry is kept."""
    candidate_vectors: int = 60
    """How many vectors, those nearest in length to the edges, are combined into boxes."""
    volume_exponent: float = 0.3
    """Boxes are ranked by their relative width times their volume to this power."""
    least_relative_width: float = 0.65
    """A box must be wider than this share of the given box, along each periodic axis."""


SEARCH = LatticeSearch()


def widths(box: np.ndarray) -> np.ndarray:
    """Return the distances (..., 3) in Å between the opposite faces of boxes (..., 3, 3)."""
    areas = np.linalg.norm(np.cross(np.roll(box, 1, -2), np.roll(box, 2, -2)), axis=-1)
    return abs(np.linalg.det(box))[..., None] / (areas + 1e-9)  # a flat box has a width of zero


def commensurate(
    box: np.ndarray,
    periodic: np.ndarray,
    seams: np.ndarray,
    positions: np.ndarray,
    kinds: np.ndarray,
) -> np.ndarray:
    """Return boxes (B, 3, 3) of about this size whose edges are lattice vectors, the best first.

    The crystal extends along the edges that the mask ``periodic`` (3,) marks, and those that
    ``seams`` (3,) marks are replaced. ``positions`` (N, 3) are the atoms around the origin, the
    nearest first. Atoms with the same value in ``kinds`` (N,) may stand for each other.
    """
    edge_lengths = np.linalg.norm(box[seams], axis=1)
    shortest = SEARCH.shortest_vector * edge_lengths.min()
    vectors = _lattice_vectors(positions, kinds, box[periodic], shortest)
    length_ratios = np.linalg.norm(vectors, axis=1)[:, None] / edge_lengths
    mismatches = abs(np.log(length_ratios)).min(axis=1)
    vectors = vectors[np.argsort(mismatches, kind="stable")[: SEARCH.candidate_vectors]]
    choices = np.array(list(combinations(range(len(vectors)), seams.sum())), dtype=int)
    boxes = np.repeat(box[None], len(choices), axis=0)
    boxes[:, seams] = vectors[choices.reshape(-1, seams.sum())]
    volumes = np.linalg.det(boxes)
    # Reversing one new edge makes a left-handed box right-handed.
    boxes[:, np.argmax(seams)] *= np.sign(volumes)[:, None]
    relative_widths = (widths(boxes) / widths(box))[:, periodic].min(axis=1)
    order = np.argsort(-relative_widths * abs(volumes) ** SEARCH.volume_exponent)
    return boxes[order[relative_widths[order] > SEARCH.least_relative_width]]


def _lattice_vectors(
    positions: np.ndarray, kinds: np.ndarray, edges: np.ndarray, shortest: float
) -> np.ndarray:
    """Return the translations (V, 3) within the span of ``edges`` that the atoms repeat under."""
    tree = KDTree(positions)
    probes = min(SEARCH.probe_atoms, len(positions))
    anchor = probes // 2  # not the atom at the origin, which may be a defect
    like_atoms = positions[kinds == kinds[anchor]]
    if len(like_atoms) < 2:
        return np.empty((0, 3))
    nearest_like = KDTree(like_atoms).query(like_atoms[: SEARCH.probe_atoms], 2)[0][:, 1]
    tolerance = SEARCH.site_tolerance * min(np.median(nearest_like), SEARCH.largest_spacing)
    projector = np.linalg.pinv(edges) @ edges
    vectors = like_atoms - positions[anchor]
    lengths = np.linalg.norm(vectors, axis=1)
    longest = SEARCH.longest_vector * np.linalg.norm(edges, axis=1).max()
    usable = (lengths > shortest) & (lengths < longest)
    usable &= np.linalg.norm(vectors - vectors @ projector, axis=1) < tolerance
    vectors = vectors[usable & (vectors @ np.array(SEARCH.generic_direction) > 0)]
    for match_radius in (SEARCH.first_pass_factor * tolerance, tolerance):
        moved = positions[:probes] + vectors[:, None]
        distances, sites = tree.query(moved)
        matches = (distances < match_radius) & (kinds[sites] == kinds[:probes])
        # Each vector is corrected by the mean offset of the atoms that it matches.
        offsets = (positions[sites] - moved) * matches[..., None]
        vectors = vectors + offsets.sum(axis=1) / np.maximum(matches.sum(axis=1), 1)[:, None]
    return vectors[matches.mean(axis=1) >= SEARCH.matching_share] @ projector
