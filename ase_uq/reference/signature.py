"""An oracle's signature, which shows without a calculation that it has not been changed.

The oracle is the user's function or class that makes the reference calculator. A run folder must
keep to one oracle. The signature only saves a job: an oracle that looks new, or cannot be
inspected, has to reproduce a stored label instead (see ``same_oracle.py``).
"""

from __future__ import annotations

import hashlib
import inspect
import os
import shlex
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from functools import partial
from pkgutil import resolve_name
from types import CodeType, FunctionType, ModuleType
from typing import Any

from ase_uq.reference.inputs.oracle import InputOracle
from ase_uq.reference.oracles import NamedOracle, Oracle

MAX_OBJECTS = 10_000
"""An oracle that refers to more objects than this gets no digest, which bounds the time taken."""


class Signature:
    """A digest of the user's source code behind an oracle, and of the values that it refers to.

    A string among those may name a file or an environment variable, which then counts too. The
    oracle is not called, since making a calculator may start a program. ``digest`` is None for an
    oracle that cannot be inspected.
    """

    def __init__(self, oracle: Oracle) -> None:
        self.files: dict[str, list[int]] = {}
        """The size and the time of change of each file that it names."""
        self._seen: dict[int, Any] = {}
        self.digest: str | None
        try:
            self.digest = hashlib.sha256(repr(list(self._tokens(oracle))).encode()).hexdigest()
        except (OSError, TypeError, ValueError, RecursionError, OverflowError):
            self.digest = None

    def todict(self) -> dict[str, Any]:
        """Return it in JSON's types."""
        return {"digest": self.digest, "files": self.files}

    def is_among(self, known: Iterable[Mapping[str, Any]]) -> bool:
        """Tell whether it matches one of the ``known`` signatures, which `todict` has made.

        A file that has appeared since then, such as a log, is taken as the oracle's output and
        ignored.
        """
        return self.digest is not None and any(
            self.digest == earlier["digest"] and self.files.items() >= earlier["files"].items()
            for earlier in known
        )

    def _tokens(self, value: Any) -> Iterator[Any]:
        """Yield plain values that describe a value and all that it refers to, for the digest."""
        if isinstance(value, str | os.PathLike):
            text = os.fspath(value)
            yield text, os.environ.get(text)
            path = os.path.expanduser(text)
            if os.path.isfile(path):
                self.files[text] = [os.stat(path).st_size, os.stat(path).st_mtime_ns]
        elif value is None or isinstance(value, bytes | int | float):
            yield value
        elif id(value) not in self._seen:
            if len(self._seen) > MAX_OBJECTS:
                raise OverflowError
            self._seen[id(value)] = value  # held, so that its id is not used again
            yield [token for part in _parts(value) for token in self._tokens(part)]


def _parts(value: Any) -> Iterable[Any]:
    """Return what decides how a value behaves, or raise an error if that is hidden."""
    if isinstance(value, NamedOracle | InputOracle):
        return _parts_of_oracle(value)
    if value is os.environ:
        return []  # only the variables that the code names count
    if isinstance(value, Mapping | list | tuple | set | frozenset):
        return _members(value)
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if isinstance(value, ModuleType | type) or inspect.isroutine(value):
        return _parts_of_code(inspect.unwrap(value) if callable(value) else value)
    if isinstance(value, CodeType):
        return value.co_consts
    if isinstance(value, property):
        return [value.fget]
    if hasattr(value, "tobytes"):
        return [value.tobytes()]
    return type(value), vars(value)


def _parts_of_oracle(oracle: NamedOracle | InputOracle) -> Iterable[Any]:
    """Return what decides the labels of one of this package's own oracles."""
    if isinstance(oracle, InputOracle):
        return oracle.input.digest, shlex.join(oracle.command).encode()
    if oracle.is_imported:
        return [resolve_name(oracle.name)]
    return type(oracle), vars(oracle)


def _members(container: Collection[Any]) -> Iterable[Any]:
    """Return what a container holds, in an order that is the same in every process."""
    if isinstance(container, Mapping):
        return container.items()
    if isinstance(container, list | tuple):
        return container
    return sorted(container, key=repr)


def _parts_of_code(code: Any) -> Iterator[Any]:
    """Yield a library's name and version, or else the source and what it names."""
    module = code.__name__ if isinstance(code, ModuleType) else code.__module__ or "builtins"
    package = sys.modules.get(module.partition(".")[0])
    yield from (module, getattr(code, "__qualname__", None), getattr(package, "__version__", None))
    if isinstance(code, FunctionType):
        yield [cell.cell_contents for cell in code.__closure__ or ()]
        yield from (code.__defaults__, code.__kwdefaults__)
    if _is_library(package):
        return
    if isinstance(code, FunctionType):
        yield from (inspect.getsource(code), code.__code__)
        yield [code.__globals__.get(name) for name in _names_used_in(code.__code__)]
    else:
        yield {
            name: part for name, part in vars(code).items() if not _is_added_by_python(name, part)
        }
        yield getattr(code, "__bases__", None)


def _is_added_by_python(name: str, part: Any) -> bool:
    """Tell whether Python has put this into a class or a module, as it does for a dataclass."""
    if isinstance(part, FunctionType):
        return name.startswith("__") and inspect.unwrap(part).__code__.co_filename == "<string>"
    return name.startswith(("__", "_abc"))


def _names_used_in(code: CodeType) -> list[str]:
    """Return the global and attribute names in compiled code, with those of nested functions."""
    inner = [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    return [*code.co_names, *(name for nested in inner for name in _names_used_in(nested))]


def _is_library(package: ModuleType | None) -> bool:
    """Tell whether a package's version stands for its code, so that its source is not read."""
    if package is None:
        return False
    if package.__name__ in (*sys.stdlib_module_names, "ase", "ase_uq"):
        return True
    is_installed = "-packages" in (getattr(package, "__file__", None) or "")
    return is_installed and hasattr(package, "__version__")
