"""Reservoir sampling, which draws random frames from a run whose length is not known ahead."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


class Reservoir(Generic[Item]):
    """A uniform random sample of up to ``size`` of the items that are offered, in random order.

    The order is random too, so the first few of ``items`` are also a uniform sample.
    """

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.items = list[Item]()
        self._size = size
        self._rng = rng
        self._seen = 0

    def offer(self, make: Callable[[], Item]) -> None:
        """Offer the next item. ``make`` builds it, and is called only if the item is taken."""
        self._seen += 1
        position = int(self._rng.integers(self._seen))
        if position >= self._size:
            return
        if len(self.items) < self._size:
            self.items.insert(position, make())
        else:
            self.items[position] = make()
