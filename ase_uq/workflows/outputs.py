"""Checking an output file before the work begins, so that no input or result is overwritten."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ase_uq.errors import InputError
from ase_uq.storage.files import check_folder


def check_output(path: Path, force: bool, inputs: Collection[Path] = (), hint: str = "") -> None:
    """Raise `InputError` for an output that cannot or must not be written.

    An existing file may be replaced only with ``force``, and never if it is one of the ``inputs``
    or is read from an input folder. ``hint`` is appended to the advice to pass ``--force``.
    """
    check_folder(path)
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path.exists():
        for source in inputs:
            if source.exists() and (
                source.samefile(path) or path.resolve() in _files_read_from(source)
            ):
                raise InputError(f"{path} is an input; choose another output")
        if not force:
            raise InputError(f"{path} exists; choose another name, or pass --force{hint}")


def _files_read_from(source: Path) -> list[Path]:
    # Imported late, since the command line loads this module before it prints its help.
    from ase_uq.data.formats import files_in

    return [file.resolve() for file in files_in(source)]
