"""Ctrl-C that arrives inside compiled code, or in the middle of a fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible() -> Iterator[None]:
    """Let Ctrl-C come out as itself. In a kernel that returns arrays, it becomes a SystemError."""
    try:
        yield
    except SystemError as error:
        cause: BaseException | None = error
        while isinstance(cause, SystemError):
            cause = cause.__cause__
        if isinstance(cause, KeyboardInterrupt):
            raise KeyboardInterrupt from None
        raise


class Interruption:
    """Holds back the first Ctrl-C, so that a fit can conclude with the weights that it has.

    A second Ctrl-C passes at once, and so does the first if ``hold`` is false.
    """

    def __init__(self, hold: bool = True) -> None:
        self._hold = hold
        self.happened = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """End the block at the first Ctrl-C, and go on after it."""
        try:
            with interruptible():
                yield
        except KeyboardInterrupt:
            if self.happened or not self._hold:
                raise
            self.happened = True

    def release(self) -> None:
        """Raise the Ctrl-C that was held back, if there was one."""
        if self.happened:
            raise KeyboardInterrupt
