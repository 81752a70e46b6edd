"""Handling a Ctrl-C that arrives inside compiled code, or in the middle of a fit."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def interruptible() -> Iterator[None]:
    """Make a Ctrl-C within the block surface as `KeyboardInterrupt`.

    When it arrives inside a numba kernel that returns arrays, Python reports it as a `SystemError`
    whose cause is the interrupt. This unwraps it.
    """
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
    """Defers the first Ctrl-C, so that a fit can finish with the weights that it has so far.

    Run the long part of the fit within `held`, finish up, and then call `release`. ``happened``
    tells whether a Ctrl-C is waiting. A second Ctrl-C is raised at once, and so is the first if
    ``hold`` is false.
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
