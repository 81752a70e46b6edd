"""Passing the model's messages between MPI ranks.

A rank holds ghosts, which are copies of the atoms around its local ones. It computes what its local
atoms send, and gets what the ghosts send from the ranks that own them. The derivatives go the other
way. So each rank needs no more ghosts than it does for a model without messages.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ase_uq.lammps.domain import Domain
from ase_uq.lammps.halo import Halo


class DomainGhosts:
    """The `Ghosts` of one `Domain`. ``ids`` are those of its local atoms and then of its ghosts."""

    def __init__(self, ranks: Any, domain: Domain, ids: np.ndarray) -> None:
        pairs = domain.with_ghosts()
        self._domain = domain
        # Only the ghosts that are paired with a local atom get a row.
        has_row = domain.border_mask(pairs)
        shared = has_row.copy()
        has_row[: domain.count] = True
        self.ends = (np.cumsum(has_row, dtype=np.int32) - 1)[pairs.ends]
        self._row_count = int(np.count_nonzero(has_row))
        self.summed = Halo(ranks, ids[has_row], shared[has_row]).summed

    def extended(self, values: np.ndarray) -> np.ndarray:
        """Return the values of the local atoms, followed by zeros for the ghosts."""
        return self._with_zeros(values, self._row_count)

    def own(self, values: np.ndarray) -> np.ndarray:
        """Return the values of the local atoms, followed by zeros for the domain's stand-ins."""
        return self._with_zeros(values, len(self._domain.numbers))

    def _with_zeros(self, values: np.ndarray, row_count: int) -> np.ndarray:
        out = np.zeros((row_count, *values.shape[1:]), values.dtype)
        out[: self._domain.count] = values[: self._domain.count]
        return out
