"""A training budget in steps or seconds, with its learning-rate schedule and progress bar."""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from itertools import count

from tqdm import tqdm

from ase_uq.errors import InputError

CHECKPOINTS = 20


def check_positive(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be above zero, not {value}")


class Budget:
    """The seconds count from now. ``progress`` None shows a bar on a terminal only."""

    def __init__(
        self, max_steps: int | None, max_seconds: float | None, progress: bool | None
    ) -> None:
        check_positive(max_steps=max_steps, max_seconds=max_seconds)
        self.max_steps = max_steps
        self.progress = progress
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self.note = ""
        """Shown beside the bar."""

    def steps(self, warm_up: int) -> Iterator[tuple[int, float, bool]]:
        """Yield the step, the share of the full learning rate, and whether a checkpoint is due.

        The rate stays level for the first 30% of the budget and then falls to zero. The last step
        is always a checkpoint.
        """
        for step, (before, due) in enumerate(self._ticks(), 1):
            yield step, min(1, step / warm_up) * min(1, (1 - before) / 0.7), due

    def shares(self) -> Iterator[float]:
        """Yield, before each step, the share of the budget that is spent."""
        return (before for before, _ in self._ticks())

    def _ticks(self) -> Iterator[tuple[float, bool]]:
        layout = "training {percentage:3.0f}%|{bar}| {elapsed}<{remaining}{postfix}"
        started = 0.0
        done = 0.0
        quiet = None if self.progress is None else not self.progress
        with tqdm(total=100, disable=quiet, bar_format=layout, leave=False) as bar:
            for step in count(1):
                before = done
                done = step / (self.max_steps or math.inf)
                if self._deadline is not None and started:
                    span = self._deadline - started
                    done = max(done, (time.monotonic() - started) / span if span > 0 else 1.0)
                due = int(done * CHECKPOINTS) > int(before * CHECKPOINTS)
                yield before, due
                started = started or time.monotonic()  # after the first step, which may compile
                bar.set_postfix_str(self.note, refresh=due)
                bar.update(int(100 * min(done, 1)) - int(100 * before))
                if done >= 1:
                    return
