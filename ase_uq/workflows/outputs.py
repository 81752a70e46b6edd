"""Checking the files that a job is going to write."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path

from ase_uq.errors import InputError
from ase_uq.storage.files import check_folder


def check_output(path: Path, force: bool, inputs: Collection[Path] = (), hint: str = "") -> None:
    """Refuse, before any work is done, an output that cannot or must not be written."""
    check_folder(path)
    if path.is_dir():
        raise InputError(f"cannot write {path}: it is a folder")
    if path.exists():
        for source in inputs:
            if source.exists() and (source.samefile(path) or path.resolve() in _members(source)):
                raise InputError(f"{path} is an input; choose another output")
        if not force:
            raise InputError(f"{path} exists; choose another name, or pass --force{hint}")


def _members(source: Path) -> list[Path]:
    # Imported late, since the command line loads this module before it prints its help.
    from ase_uq.data.formats import files_in

    return [file.resolve() for file in files_in(source)]
