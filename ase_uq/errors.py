"""The errors and warnings that ase_uq raises on purpose."""

from numbers import Integral


class AseUqError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(AseUqError, ValueError):
    """A structure, label, file or argument cannot be used."""


class GeometryError(InputError):
    """No potential can be evaluated here: atoms overlap, or positions or the cell are absurd."""


class ModelFileError(InputError):
    """A model file is damaged, or was written by a newer version.

    ``fault`` says what is wrong, for a caller that words a message of its own. It is a clause that
    follows the file's name, such as "wraps a calculator that it cannot rebuild". Give it where the
    message also holds that name or some advice.
    """

    def __init__(self, message: str, *, fault: str | None = None) -> None:
        super().__init__(message)
        self.fault = fault or message


class NotFittedError(AseUqError, RuntimeError):
    """A potential was used before it was trained."""


class NotCalibratedError(AseUqError, RuntimeError):
    """An error bar was asked for, and there is no calibration for the present weights."""


class MissingPackageError(AseUqError, ImportError):
    """An optional package is not installed; the message gives the command."""


class RunFolderError(AseUqError, RuntimeError):
    """A run folder is in use, is damaged, or belongs to a run with other settings."""


class OtherOracleError(RunFolderError):
    """The labels in a run folder are not those that this oracle gives."""


class AseUqWarning(UserWarning):
    """The result stands, but means less than it may seem to."""


class NearCopiesWarning(AseUqWarning):
    """Calibration structures nearly repeat each other, or structures that were trained on."""


class HeldBackWarning(AseUqWarning):
    """A label looks as if it cannot be right, and is not used until the user accepts it."""


class PulayWarning(AseUqWarning):
    """The reference's stress is not the slope of its energy."""


class TeacherWarning(AseUqWarning):
    """The calibration labels are those of another model, not of the reference."""


def check_counts(*, most: int | None = None, **counts: int) -> None:
    """Refuse any argument that is not a whole number from 1 up, or is over ``most``."""
    for name, value in counts.items():
        if not isinstance(value, Integral) or value < 1:
            raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
        if most is not None and value > most:
            raise InputError(f"{name} must be at most {most:,}, not {value:,}")
