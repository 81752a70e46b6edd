"""Teaching the learned charges from structures whose fragments have parted.

Within its cutoff, the local network can imitate any Coulomb energy, and would leave the charges
with nothing to do. Two things in training prevent that.

- The most widely parted structures get copies in which the local network sees the fragments further
  apart than they are. The labels and the Coulomb sum keep the true positions. So whatever still
  changes with the gap there must come from the charges.
- Dipoles could stand in for a part of an ion's charge, so the loss draws it to a whole number.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from ase.data import covalent_radii

from ase_uq.potentials.training.batches import TrainingBatch
from ase_uq.structures.neighbors import Pairs


@dataclass(frozen=True)
class PartingSettings:
    """What counts as parted, and how that is learned. The values were chosen on pairs of ions."""

    touching_margin: float = 1.8
    """Å. Two atoms touch within the sum of their covalent radii and this, which is about the sum of
    their van der Waals radii."""
    copied_range: float = 0.3
    """Å. A structure is copied if its gap is within this of the widest of its formula."""
    further_gaps: tuple[float, ...] = (0.7, 1.5, 20.0)
    """Å by which the fragments seem further apart in each of its copies."""
    whole_weight: float = 0.3
    """The weight in the loss of a fragment's distance from a whole charge."""
    whole_knee: float = 0.05
    """e. A smaller distance counts quadratically, and a larger one linearly."""


PARTING = PartingSettings()


def fragments_of(batch: TrainingBatch) -> np.ndarray:
    """Return for each atom (N,) the number of its group of touching atoms."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    ends = batch.pairs.ends
    reach = covalent_radii[batch.numbers[ends]].sum(axis=1) + PARTING.touching_margin
    touching = ends[batch.pairs.distances() < reach]
    count = len(batch.numbers)
    links = coo_array((np.ones(len(touching)), tuple(touching.T)), (count, count))
    return connected_components(links, directed=False)[1]


def further_parted(structures: Sequence[TrainingBatch], cutoff: float) -> list[TrainingBatch]:
    """Return the copies of these molecules, for a network with this cutoff in Å."""
    by_formula = defaultdict(list)
    for structure in structures:
        fragments = fragments_of(structure)
        if fragments.any():
            first, second = fragments[structure.pairs.ends.T]
            gap = structure.pairs.distances()[first != second].min(initial=np.inf)
            by_formula[np.sort(structure.numbers).tobytes()].append((gap, structure, fragments))
    copies = []
    for parted in by_formula.values():
        widest = max(gap for gap, _, _ in parted)
        if widest > cutoff:  # the data themselves show the fragments out of each other's sight
            continue
        for gap, structure, fragments in parted:
            if gap > widest - PARTING.copied_range:
                copies += _copies(structure, fragments, cutoff)
    return copies


def _copies(structure: TrainingBatch, fragments: np.ndarray, cutoff: float) -> list[TrainingBatch]:
    """Lengthen the pairs between two fragments along the line through the fragments' centres."""
    ends, vectors = structure.pairs
    positions = structure.frames[0].positions
    centres = np.array([positions[fragments == label].mean(axis=0) for label in fragments])
    lines = centres[ends[:, 1]] - centres[ends[:, 0]]
    directions = lines / (np.linalg.norm(lines, axis=1, keepdims=True) + 1e-12)
    copies = []
    for further in PARTING.further_gaps:
        longer = vectors + further * directions
        is_near = np.linalg.norm(longer, axis=1) < cutoff
        copies.append(replace(structure, pairs=Pairs(ends[is_near], longer[is_near])))
    return copies


def whole_charge_slopes(batch: TrainingBatch, charges: np.ndarray) -> np.ndarray:
    """Return the derivative by the charges (N,) of the term that makes each ion's charge whole.

    In a charged structure with closed shells, a fragment's charge must leave it an even number of
    electrons. Elsewhere, a fragment with less than half a charge adds nothing, so that an ion is
    not held neutral before its charge has been found.
    """
    fragments = fragments_of(batch)
    totals = np.bincount(fragments, charges)
    nearest = np.round(totals)
    errors = np.where(nearest == 0, 0, totals - nearest)

    owners = batch.owners[np.unique(fragments, return_index=True)[1]]
    unpaired = batch.states[:, 2]
    is_closed_ion = ((batch.total_charges != 0) & (unpaired == 0))[owners]
    parities = np.bincount(fragments, batch.numbers) % 2
    nearest_closed = parities + 2 * np.round((totals - parities) / 2)
    errors = np.where(is_closed_ion, totals - nearest_closed, errors)

    slopes = errors / np.hypot(errors, PARTING.whole_knee)
    return PARTING.whole_weight / len(slopes) * slopes[fragments]
