"""A training budget in steps or seconds, with its learning-rate schedule and progress bar.

Every training loop of the package iterates over a `Budget`.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import count

from tqdm import tqdm

from ase_uq.errors import InputError


@dataclass(frozen=True)
class BudgetSettings:
    """How a budget is divided. The values were set by hand."""

    checkpoints: int = 20
    """How many times, at even intervals, a fit is validated and may keep its weights."""
    decay_share: float = 0.7
    """The last share of the budget, over which the learning rate falls linearly to zero."""


BUDGET = BudgetSettings()


def check_positive(**values: float | None) -> None:
    """Raise `InputError` unless each named value is None, or finite and above zero."""
    for name, value in values.items():
        if value is not None and not 0 < value < math.inf:
            raise InputError(f"{name} must be above zero, not {value}")


class Budget:
    """A limit on training in steps, in seconds from now, or in whichever runs out first.

    ``progress`` says whether to show a progress bar. None shows one on a terminal only.
    """

    def __init__(
        self, max_steps: int | None, max_seconds: float | None, progress: bool | None
    ) -> None:
        check_positive(max_steps=max_steps, max_seconds=max_seconds)
        self.max_steps = max_steps
        self.progress = progress
        self._deadline = None if max_seconds is None else time.monotonic() + max_seconds
        self.note = ""
        """A text that is shown beside the progress bar."""

    def steps(self, warm_up: int) -> Iterator[tuple[int, float, bool]]:
        """Yield the step, the share of the full learning rate, and whether a checkpoint is due.

        The rate rises over ``warm_up`` steps, stays level, and then falls to zero. The last step is
        always a checkpoint.
        """
        for step, (spent, checkpoint_due) in enumerate(self._ticks(), 1):
            rise = min(1, step / warm_up)
            fall = min(1, (1 - spent) / BUDGET.decay_share)
            yield step, rise * fall, checkpoint_due

    def shares(self) -> Iterator[float]:
        """Yield, before each step, the share of the budget that is spent."""
        return (spent for spent, _ in self._ticks())

    def _ticks(self) -> Iterator[tuple[float, bool]]:
        """Yield the share spent before each step, and whether a checkpoint is due after it."""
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
                due = int(done * BUDGET.checkpoints) > int(before * BUDGET.checkpoints)
                yield before, due
                started = started or time.monotonic()  # after the first step, which may compile
                bar.set_postfix_str(self.note, refresh=due)
                bar.update(int(100 * min(done, 1)) - int(100 * before))
                if done >= 1:
                    return
