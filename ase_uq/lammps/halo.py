"""Sums over the copies of an atom that several ranks hold, with no list of all atoms anywhere."""

from __future__ import annotations

from typing import Any

import numpy as np


class Halo:
    """For the R rows of one rank, such as its atoms and ghosts, with their ``ids`` (R,).

    Rows with one ID are copies of one thing. Only those that are ``shared`` (R,) may have copies
    on other ranks. Each such ID has a rank that adds up for it, so a rank holds about its own
    share of them. ``ranks`` is a communicator, or None. All calls are collective.
    """

    def __init__(self, ranks: Any, ids: np.ndarray, shared: np.ndarray) -> None:
        self._ranks = ranks
        distinct, self._places = np.unique(ids, return_inverse=True)
        self._count = len(distinct)
        if ranks is not None:
            outgoing = np.unique(self._places[shared])
            self._sent = [outgoing[distinct[outgoing] % ranks.size == r] for r in range(ranks.size)]
            received = ranks.alltoall([distinct[rows] for rows in self._sent])
            self._splits = np.cumsum([len(own) for own in received])[:-1]
            kept, self._slots = np.unique(np.concatenate(received), return_inverse=True)
            self._kept = len(kept)

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the sum of the values (R, ...) of all its copies."""
        return self._joined(values, np.add, 0)

    def lowest(self, values: np.ndarray) -> np.ndarray:
        """The same for the minimum of whole numbers (R,)."""
        return self._joined(values, np.minimum, np.iinfo(values.dtype).max)

    def _joined(self, values: np.ndarray, join: np.ufunc, empty: int) -> np.ndarray:
        def collected(places: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
            out = np.full((count, *values.shape[1:]), empty, dtype=values.dtype)
            for column in np.ndindex(values.shape[1:]):  # only a flat array takes the quick way
                join.at(out[:, *column], places, rows[:, *column])
            return out

        totals = collected(self._places, self._count, values)
        if self._ranks is not None:
            received = np.concatenate(self._ranks.alltoall([totals[rows] for rows in self._sent]))
            whole = collected(self._slots, self._kept, received)[self._slots]
            answers = self._ranks.alltoall(np.split(whole, self._splits))
            totals[np.concatenate(self._sent)] = np.concatenate(answers)
        return totals[self._places]
