"""Finding the jobs that a result belongs to, when the user has run the calculations by hand.

A result may come back rotated, wrapped, or with its atoms in another order. Each structure gets a
short fingerprint that none of this changes, and a k-d tree of those gives the likely jobs without
trying every one. `find_motion` then tests each of these exactly.

A job is one requested calculation. An atom's "environment" is three sums over its neighbours,
weighted by distance and element. `TOLERANCE` is how far in Å a matched atom may be off.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from ase import Atoms
from scipy.spatial import KDTree

from ase_uq.reference.jobs import Job
from ase_uq.reference.motion import TOLERANCE, Motion, Shape, find_motion


@dataclass(frozen=True)
class FingerprintSettings:
    """How fingerprints are made and compared. The values were set by hand."""

    quantile_count: int = 6
    """A fingerprint holds this many evenly spaced quantiles of the atoms' environments."""
    distance_slack: int = 6
    """No distance between two atoms of a true match is off by more than this many times the
    tolerance on a position. That bounds the fingerprint of a match."""
    tie_factor: int = 2
    """Jobs that are the same by symmetry have the same fingerprint, but for rounding. So those up
    to this many times as far away as the nearest are tried too."""
    tie_margin: float = 1e-7
    """This is added to that limit, for a result whose fingerprint is exact."""


FINGERPRINTS = FingerprintSettings()


class Match(NamedTuple):
    """A job, and the motion that lays its structure onto a result's."""

    job: Job
    motion: Motion


class Matcher:
    """Finds the jobs that have a result's geometry, whatever their charge and spin.

    Call it with the result's atoms. Fingerprints only make the shortlist, and it is always a
    `Motion` that decides.
    """

    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs: dict[str, list[Job]] = defaultdict(list)
        for job in jobs:
            self._jobs[job.atoms.get_chemical_formula()].append(job)
        self._indices: dict[str, _Index] = {}

    def __call__(self, atoms: Atoms) -> list[Match]:
        formula = atoms.get_chemical_formula()
        if formula not in self._jobs:
            return []
        if formula not in self._indices:
            self._indices[formula] = _Index(self._jobs[formula])
        index = self._indices[formula]
        result = Shape(atoms)
        matches = index.matches(result, index.nearest(result))
        return matches or index.matches(result, index.possible(result))


class _Index:
    """The fingerprints of jobs that have one formula."""

    def __init__(self, jobs: list[Job]) -> None:
        self.jobs = jobs
        self.shapes = [Shape(job.atoms) for job in jobs]
        fingerprints = np.array([_fingerprint(shape.environments) for shape in self.shapes])
        # Entries are compared relative to their means. Adding 1 keeps the scale above zero, as for
        # atoms without neighbours.
        self._scale = fingerprints.mean(axis=0) + 1.0
        self._tree = KDTree(fingerprints / self._scale)

    def matches(self, result: Shape, rows: Sequence[int]) -> list[Match]:
        """Return the jobs among these rows that fit the result, the nearest first."""
        distances = np.linalg.norm(self._tree.data[rows] - self._point(result), axis=1)
        matches = []
        limit = np.inf
        for distance, row in sorted(zip(distances, rows, strict=True)):
            if distance > limit:
                break
            motion = find_motion(self.shapes[row], result)
            if motion:
                matches.append(Match(self.jobs[row], motion))
                limit = min(limit, _tie_limit(distance))
        return matches

    def nearest(self, result: Shape) -> list[int]:
        """Return the rows of the nearest job, and of any that are the same by symmetry."""
        point = self._point(result)
        distance, _ = self._tree.query(point)
        return self._tree.query_ball_point(point, _tie_limit(distance))

    def possible(self, result: Shape) -> list[int]:
        """Return the rows of all jobs that the result could match within the tolerance."""
        slack = FINGERPRINTS.distance_slack * TOLERANCE
        # Longer distances make every sum smaller, so these two bound the fingerprint of a match.
        lowest = _fingerprint(result.environments_at(slack)) / self._scale
        highest = _fingerprint(result.environments_at(-slack)) / self._scale
        points = self._tree.data
        return np.flatnonzero(((points >= lowest) & (points <= highest)).all(axis=1)).tolist()

    def _point(self, result: Shape) -> np.ndarray:
        return _fingerprint(result.environments) / self._scale


def _tie_limit(distance: float) -> float:
    """Return the largest distance between fingerprints that counts as a tie with this one."""
    return FINGERPRINTS.tie_factor * distance + FINGERPRINTS.tie_margin


def _fingerprint(environments: np.ndarray) -> np.ndarray:
    """Return a few numbers for a whole structure, which do not depend on the order of its atoms."""
    ranked = np.sort(environments, axis=0)
    rows = np.linspace(0, len(ranked) - 1, FINGERPRINTS.quantile_count).round().astype(int)
    return np.append(ranked[rows], ranked.mean(axis=0))
