"""A file lock that keeps two processes or threads from using the same run's files at once."""

from __future__ import annotations

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path


@contextmanager
def locked(path: Path, patience: float) -> Iterator[None]:
    """Hold the lock at ``path``. Raise `TimeoutError` after waiting ``patience`` seconds for it.

    The lock is an exclusive SQLite transaction, which the system releases when its holder is
    killed. Unlike a ``flock``, it is not inherited by forked workers, so a worker that outlives its
    parent cannot keep the run from resuming.
    """
    with closing(sqlite3.connect(path, timeout=patience, isolation_level=None)) as connection:
        try:
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY:
                raise
            raise TimeoutError(f"{path} is locked") from None
        yield
