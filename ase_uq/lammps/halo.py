"""Sums and minima over the copies of an atom that several MPI ranks hold.

In LAMMPS, a rank holds its local atoms and ghost copies of the atoms around them. The ranks combine
their values here without any of them holding a list of all atoms.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.sparse import csc_array


class Halo:
    """Combines values over all rows that have the same ID, on this rank and on the others.

    ``ids`` (R,) label this rank's R rows, such as its atoms and ghosts. Only the rows in the mask
    ``shared`` (R,) may have copies on other ranks. The rank ``ID % size`` combines the values of
    such an ID, which spreads the work evenly. ``ranks`` is a communicator, or None for a single
    rank. All calls are collective.
    """

    def __init__(self, ranks: Any, ids: np.ndarray, shared: np.ndarray) -> None:
        self._ranks = ranks
        # A slot is the position of an ID among the distinct ones.
        distinct_ids, self._slot_of_row = np.unique(ids, return_inverse=True)
        self._slot_count = len(distinct_ids)
        if ranks is None:
            return
        shared_slots = np.unique(self._slot_of_row[shared])
        destinations = distinct_ids[shared_slots] % ranks.size
        self._slots_for_rank = [shared_slots[destinations == rank] for rank in range(ranks.size)]
        received = ranks.alltoall([distinct_ids[slots] for slots in self._slots_for_rank])
        self._sender_splits = np.cumsum([len(sent_ids) for sent_ids in received])[:-1]
        served_ids, self._slot_of_received = np.unique(
            np.concatenate(received), return_inverse=True
        )
        self._served_count = len(served_ids)

    def summed(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the sum of the values (R, ...) of all its copies."""
        return self._combined(values, _sums_by_slot)

    def lowest(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the minimum of the integers (R,) of all its copies."""
        return self._combined(values, _minima_by_slot)

    def _combined(self, values: np.ndarray, reduced: Callable[..., np.ndarray]) -> np.ndarray:
        """Reduce on this rank, send the shared results to be reduced, and take the answers back."""
        totals = reduced(self._slot_of_row, self._slot_count, values)
        if self._ranks is not None:
            outgoing = [totals[slots] for slots in self._slots_for_rank]
            received = np.concatenate(self._ranks.alltoall(outgoing))
            served_totals = reduced(self._slot_of_received, self._served_count, received)
            replies = np.split(served_totals[self._slot_of_received], self._sender_splits)
            answers = self._ranks.alltoall(replies)
            totals[np.concatenate(self._slots_for_rank)] = np.concatenate(answers)
        return totals[self._slot_of_row]


def _sums_by_slot(slots: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    """Add up the rows (R, ...) that have the same slot, for each of ``count`` slots."""
    ones = np.ones(len(slots), rows.dtype)
    by_slot = csc_array((ones, slots, np.arange(len(slots) + 1)), shape=(count, len(slots)))
    flat_rows = rows.reshape(len(rows), math.prod(rows.shape[1:]))
    return (by_slot @ flat_rows).reshape(count, *rows.shape[1:])


def _minima_by_slot(slots: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
    """Return the lowest of the integers (R,) that have the same slot, for ``count`` slots."""
    out = np.full(count, np.iinfo(rows.dtype).max, rows.dtype)
    np.minimum.at(out, slots, rows)
    return out
