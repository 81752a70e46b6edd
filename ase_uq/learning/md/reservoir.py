"""A fair sample of a stream of unknown length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Generic, TypeVar

import numpy as np

Item = TypeVar("Item")


class Reservoir(Generic[Item]):
    """Each item that was offered is as likely as any other to be at each place of ``items``."""

    def __init__(self, size: int, rng: np.random.Generator) -> None:
        self.items = list[Item]()
        self._size = size
        self._rng = rng
        self._seen = 0

    def offer(self, make: Callable[[], Item]) -> None:
        """``make`` is called only if the item is taken."""
        self._seen += 1
        if (place := int(self._rng.integers(self._seen))) < self._size:
            if len(self.items) < self._size:
                self.items.insert(place, make())
            else:
                self.items[place] = make()
