"""A lock between processes and threads that cannot outlive its holder."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, patience: float) -> Iterator[None]:
    """Hold the lock, or raise `TimeoutError` after ``patience`` seconds.

    It is an SQLite transaction. The system drops that when the holder is killed and, unlike a
    ``flock``, forked workers do not inherit it, so an orphan cannot block a resume.
    """
    with closing(sqlite3.connect(path, timeout=patience, isolation_level=None)) as connection:
        try:
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise TimeoutError(f"{path} is locked") from None
        yield
