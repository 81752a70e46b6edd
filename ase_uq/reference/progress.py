"""`Progress`: the lines that tell a user how far a batch of slow reference calculations has got."""

from __future__ import annotations

import sys
from time import monotonic

QUIET_SECONDS = 20.0
"""Lines are at least this far apart, so jobs that are quicker than that print none."""


class Progress:
    """Prints to stderr how many of a batch's jobs are done, and how long the others will take."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._done = 0
        self._start = monotonic()
        self._last_line = self._start

    def count_job(self) -> None:
        """Count one more job as done."""
        self._done += 1
        now = monotonic()
        if now - self._last_line < QUIET_SECONDS:
            return
        self._last_line = now
        elapsed = now - self._start
        line = f"{self._done} of {self._total} jobs done in {duration(elapsed)}"
        if self._done < self._total:
            left = elapsed / self._done * (self._total - self._done)
            line += f", about {duration(left)} left for this batch"
        print(line, file=sys.stderr, flush=True)


def duration(seconds: float) -> str:
    """Return a time in the unit that suits it.

    >>> duration(45), duration(600), duration(9000)
    ('45 s', '10 min', '2.5 h')
    """
    if seconds < 90:
        return f"{seconds:.0f} s"
    if seconds < 90 * 60:
        return f"{seconds / 60:.0f} min"
    return f"{seconds / 3600:.1f} h"
