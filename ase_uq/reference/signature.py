"""An oracle's signature, which shows without a calculation that it has not been changed."""

from __future__ import annotations

import hashlib
import os
import pickle
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from ase_uq.reference.oracles import NamedOracle, Oracle

MOST_PARTS = 100_000


class Signature:
    """A digest of the user's code behind an oracle, and of the values that this code names.

    Those are its arguments, closures, globals and environment variables. The oracle is not called,
    since making a calculator may start a program. Two signatures of one oracle may differ.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.files: dict[str, list[int]] = {}
        """The size and the time of change of each file that it names."""
        self._content = hashlib.sha256()
        self._seen: dict[int, tuple[int, Any]] = {}
        try:
            self._add(oracle)
        except Exception:  # what cannot be read to its end equals nothing else
            self._content.update(secrets.token_bytes())
        self.digest = self._content.hexdigest()

    def todict(self) -> dict[str, Any]:
        return {"digest": self.digest, "files": self.files}

    def is_among(self, known: Iterable[Mapping[str, Any]]) -> bool:
        """A file that has appeared since then, such as a log, is the oracle's own output."""
        return any(
            self.digest == earlier["digest"] and self.files.items() >= earlier["files"].items()
            for earlier in known
        )

    def _add(self, value: Any) -> None:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if isinstance(value, str):
            self._content.update(repr((value, os.environ.get(value))).encode())
            if os.path.isfile(path := os.path.expanduser(value)):
                self.files[value] = [os.stat(path).st_size, os.stat(path).st_mtime_ns]
        elif value is None or isinstance(value, bytes | int | float | complex | np.generic):
            self._content.update(f"{value!r},".encode())
        elif id(value) in self._seen:
            self._add(self._seen[id(value)][0])
        elif len(self._seen) > MOST_PARTS:
            raise OverflowError
        else:
            self._seen[id(value)] = len(self._seen), value  # held, so that its id is not used again
            self._content.update(b"(")
            for part in _parts(value):
                self._add(part)
            self._content.update(b")")


def _parts(value: Any) -> Iterator[Any]:
    """Yield what decides how this value behaves."""
    if isinstance(value, NamedOracle) and ":" in value.name and not os.path.isfile(value.name):
        yield resolve_name(value.name)
    elif value is os.environ or isinstance(value, ModuleType):
        yield getattr(value, "__name__", None)  # only what the code names of them counts
    elif isinstance(value, Mapping):
        yield from value.items()
    elif isinstance(value, list | tuple):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(value, key=repr)
    elif isinstance(value, partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, CodeType):
        yield from (value.co_code, value.co_names, value.co_consts)
    elif isinstance(value, FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, type):
        yield from (value.__module__, value.__qualname__, _version(value.__module__))
        if not _installed(value.__module__):
            own = vars(value).items()
            yield [(k, v) for k, v in own if callable(v) or not k.startswith(("__", "_abc"))]
            yield value.__bases__
    elif getattr(value, "__dict__", None) and not hasattr(value, "__array__"):
        yield from (type(value), vars(value), getattr(value, "__wrapped__", None))
    else:
        yield hashlib.sha256(pickle.dumps(value)).digest()


def _function_parts(function: FunctionType) -> Iterator[Any]:
    yield from (function.__module__, function.__qualname__, _version(function.__module__))
    enclosed = [cell.cell_contents for cell in function.__closure__ or ()]
    yield from (enclosed, function.__defaults__, function.__kwdefaults__)
    if _installed(function.__module__):
        return
    names = sorted(set(_names(function.__code__)))
    named = [function.__globals__.get(name) for name in names]
    yield from (function.__code__, named)
    for module in (*named, *enclosed):
        if isinstance(module, ModuleType) and not _installed(module.__name__):
            yield [vars(module).get(name) for name in names]


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _names(inner)


def _installed(module: str) -> bool:
    """Tell whether a module belongs to a library, for whose code the name and version stand."""
    package = module.partition(".")[0]
    if package in (*sys.stdlib_module_names, "ase", "ase_uq"):
        return True
    library = "-packages" in (getattr(sys.modules.get(package), "__file__", None) or "")
    return library and _version(module) is not None


def _version(module: str) -> Any:
    return getattr(sys.modules.get(module.partition(".")[0]), "__version__", None)
