"""Small file utilities: atomic writes, JSON, hashes, unused file names and the cache folder."""

from __future__ import annotations

import hashlib
import json
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path
from typing import Any

from ase_uq.errors import InputError, RunFolderError

PathLike = str | os.PathLike[str]


def check_folder(path: PathLike) -> None:
    """Raise `InputError` unless the folder of this output exists."""
    folder = Path(path).expanduser().parent
    if not folder.is_dir():
        raise InputError(f"cannot write {path}: the folder {folder} does not exist")


@contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Write a file atomically, so that a crash or a kill never leaves half of it.

    This yields a temporary path with the same suffix, for the caller to write to. If the block
    succeeds, that file is flushed to disk and renamed to ``path``. Otherwise it is deleted.
    """
    check_folder(path)
    target = Path(path).expanduser().resolve()
    scratch = target.with_name(f".{secrets.token_hex(4)}.{target.name}")
    try:
        yield scratch
        with scratch.open("rb+") as written:
            os.fsync(written.fileno())
        scratch.replace(target)
    finally:
        scratch.unlink(missing_ok=True)


def json_text(values: object) -> str:
    """Return strict JSON, in which an infinite value or NaN is null."""
    # Python writes NaN and Infinity as bare words, which can be replaced only while reading.
    finite_values = json.loads(json.dumps(values), parse_constant=lambda _: None)
    return json.dumps(finite_values, indent=2)


def read_json(path: Path) -> Any:
    """Return the content of a JSON file that a run keeps, or an empty mapping if there is none."""
    if not path.exists():
        return {}
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise RunFolderError(f"{path} is damaged: {error}") from None


def write_json(path: Path, content: object) -> None:
    """Write a JSON file atomically."""
    with replacing(path) as scratch:
        scratch.write_text(json.dumps(content), encoding="utf-8")


def file_digest(path: PathLike) -> str:
    """Return the SHA-256 of a file."""
    with open(path, "rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def cache_folder() -> Path:
    """Return where downloads and parsed data sets are kept."""
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "ase_uq"


def numbered(name: PathLike, suffix: str = "") -> Iterator[Path]:
    """Yield NAME, NAME-2, NAME-3 and so on, each with the suffix."""
    yield Path(f"{name}{suffix}")
    yield from (Path(f"{name}-{number}{suffix}") for number in count(2))


def free_name(name: PathLike, suffix: str = "") -> Path:
    """Return the first of the `numbered` names that does not exist."""
    return next(path for path in numbered(name, suffix) if not path.exists())


def is_among(path: Path, others: Iterable[Path]) -> bool:
    """Tell whether ``path`` is the same file as one of ``others``, even through a link."""
    return path.exists() and any(other.exists() and path.samefile(other) for other in others)
