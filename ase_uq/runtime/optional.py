"""Packages that only some features need."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from ase_uq.errors import MissingPackageError


def require(module: str, extra: str) -> ModuleType:
    """Import a module, or say which extra brings it."""
    locate(module, extra)
    return import_module(module)


def locate(module: str, extra: str) -> Path:
    """Return a package's folder without importing it, or say which extra brings it."""
    package = module.partition(".")[0]
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise MissingPackageError(
            f"this needs the package {package}; "
            f'in your clone of ase-uq, run: pip install ".[{extra}]"'
        )
    return Path(spec.origin).parent
