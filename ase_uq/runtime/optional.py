"""Importing optional dependencies, with an error that says how to install a missing one."""

from __future__ import annotations

from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType

from ase_uq.errors import MissingPackageError


def require(module: str, extra: str) -> ModuleType:
    """Import a module. If it is missing, the error names the pip ``extra`` that installs it."""
    locate(module, extra)
    return import_module(module)


def locate(module: str, extra: str) -> Path:
    """Return a package's folder without importing it. A missing one fails as in `require`."""
    package = module.partition(".")[0]
    spec = find_spec(package)
    if spec is None or spec.origin is None:
        raise MissingPackageError(
            f"this needs the package {package}; "
            f'in your clone of ase-uq, run: pip install ".[{extra}]"'
        )
    return Path(spec.origin).parent
