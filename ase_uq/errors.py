"""The errors and warnings that ase_uq raises on purpose, and a shared check of whole numbers.

All errors derive from `AseUqError`, which the command line prints without a traceback. All warnings
derive from `AseUqWarning`, so one filter silences them.
"""

from numbers import Integral


class AseUqError(Exception):
    """Base of every error whose message is meant for the user."""


class InputError(AseUqError, ValueError):
    """A structure, label, file or argument cannot be used."""


class GeometryError(InputError):
    """No potential can be evaluated here: atoms overlap, or positions or the cell are absurd."""


class TooManyAtomsError(InputError):
    """A structure must be labelled whole, and has more atoms than the reference may get."""


class ModelFileError(InputError):
    """A model file is damaged, or was written by a newer version.

    ``fault`` says only what is wrong, for a caller that builds a different message around it. It is
    a clause that follows the file's name, such as "wraps a calculator that it cannot rebuild". Pass
    it whenever ``message`` also holds the file's name or some advice.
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
    """A run folder's labels come from another reference calculator than the one given now."""


class AseUqWarning(UserWarning):
    """Base of every warning. The result is usable, but has a caveat that the user should know."""


class NearCopiesWarning(AseUqWarning):
    """Calibration structures nearly repeat each other, or structures that were trained on."""


class HeldBackWarning(AseUqWarning):
    """A label looks as if it cannot be right, and is not used until the user accepts it."""


class PulayWarning(AseUqWarning):
    """The reference's stress differs from the strain derivative of its energy (Pulay stress)."""


class TeacherWarning(AseUqWarning):
    """The calibration labels are those of another model, not of the reference."""


def check_counts(*, most: int | None = None, **counts: int) -> None:
    """Raise `InputError` unless each keyword argument is a whole number from 1 to ``most``."""
    for name, value in counts.items():
        if not isinstance(value, Integral) or value < 1:
            raise InputError(f"{name} must be a whole number from 1 up, not {value!r}")
        if most is not None and value > most:
            raise InputError(f"{name} must be at most {most:,}, not {value:,}")
