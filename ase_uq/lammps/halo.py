"""Sums and minima over the copies of an atom that several MPI ranks hold.

In LAMMPS, a rank holds its local atoms and ghost copies of the atoms around them. The ranks combine
their values here without any of them holding a list of all atoms.
"""

from __future__ import annotations

from typing import Any

import numpy as np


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
        return self._combined(values, np.add, 0)

    def lowest(self, values: np.ndarray) -> np.ndarray:
        """Return for each row the minimum of the integers (R,) of all its copies."""
        return self._combined(values, np.minimum, np.iinfo(values.dtype).max)

    def _combined(self, values: np.ndarray, operation: np.ufunc, identity: int) -> np.ndarray:
        """Reduce on this rank, send the shared results to be reduced, and take the answers back."""

        def reduced(slots: np.ndarray, count: int, rows: np.ndarray) -> np.ndarray:
            out = np.full((count, *values.shape[1:]), identity, dtype=values.dtype)
            for column in np.ndindex(values.shape[1:]):  # ufunc.at is fast only on flat arrays
                operation.at(out[:, *column], slots, rows[:, *column])
            return out

        totals = reduced(self._slot_of_row, self._slot_count, values)
        if self._ranks is not None:
            outgoing = [totals[slots] for slots in self._slots_for_rank]
            received = np.concatenate(self._ranks.alltoall(outgoing))
            served_totals = reduced(self._slot_of_received, self._served_count, received)
            replies = np.split(served_totals[self._slot_of_received], self._sender_splits)
            answers = self._ranks.alltoall(replies)
            totals[np.concatenate(self._slots_for_rank)] = np.concatenate(answers)
        return totals[self._slot_of_row]
