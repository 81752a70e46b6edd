"""`StoredChoices`: the numeric choices of an algorithm that a resumed run must make again."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self


@dataclass(frozen=True)
class StoredChoices:
    """The base of the settings classes that a run folder stores.

    A run keeps the values that it began with, also if a later release has other defaults. The
    names of a class and of its fields are keys of ``run.json``, so neither can change without a
    step in `upgrade`. A field holds a number, or a tuple of numbers.
    """

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> Self:
        """Return the stored values, with the default for a field that is newer than the folder."""
        names = {entry.name for entry in fields(cls)}
        values = {name: value for name, value in stored.items() if name in names}
        tuples = {name: tuple(value) for name, value in values.items() if isinstance(value, list)}
        return cls(**values | tuples)
