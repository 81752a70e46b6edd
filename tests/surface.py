"""The public names, arguments and flags, as plain data to hold against those of a release."""

import argparse
import dataclasses
import inspect
from pkgutil import resolve_name

import ase_uq
from ase_uq import cli

OTHER_PATHS = (
    *("ase_uq.dynamics:langevin", "ase_uq.dynamics:Thermostat", "ase_uq.cli:main"),
    *("ase_uq.datasets:qm9", "ase_uq.datasets:QM9_ATOM_ENERGIES", "ase_uq.plugin:NAME"),
    *("ase_uq.errors:RunFolderError", "ase_uq.errors:MissingPackageError"),
    *("ase_uq.errors:GeometryError", "ase_uq.errors:NotFittedError"),
    *("ase_uq.ibuq:IBUQRegressor", "ase_uq.ibuq:IBUQDeepONet", "ase_uq.evaluation:Evaluation"),
    *("ase_uq.calculator:UncertainCalculator", "ase_uq.gmp.fit_densities:main"),
    *("ase_uq.guard:Guard", "ase_uq.guard:Outcome", "ase_uq.learning.learner:Summary"),
)


def arguments(function):
    """Return [name, kind, default] of each argument. A required one has the default None."""
    return [
        [own.name, own.kind.name, None if own.default is own.empty else repr(own.default)]
        for own in inspect.signature(function).parameters.values()
    ]


def names():
    """Return the arguments of every public function, class and method; [] for other things."""
    found = {}
    for path in (*(f"ase_uq:{name}" for name in ase_uq.__all__), *OTHER_PATHS):
        thing = resolve_name(path)
        is_class = isinstance(thing, type)
        plain = not callable(thing) or (is_class and issubclass(thing, Exception))
        found[path] = [] if plain else arguments(thing)
        if not is_class:
            continue
        found |= {f"{path} is a {base.__name__}": [] for base in thing.__mro__[1:] if _public(base)}
        members = {n for base in thing.__mro__ if "ase_uq" in base.__module__ for n in vars(base)}
        if dataclasses.is_dataclass(thing):
            members |= {field.name for field in dataclasses.fields(thing)}
        for name in sorted(name for name in members if not name.startswith("_")):
            member = getattr(thing, name, None)
            called = inspect.isfunction(member) or inspect.ismethod(member)
            found[f"{path}.{name}"] = arguments(member) if called else []
    return found


def flags():
    """Return [how many values, choices, required] for each argument of each command."""
    found = {}
    for module in cli.COMMANDS:
        module.add_arguments(parser := argparse.ArgumentParser())
        positions = iter(range(99))
        for action in parser._actions:
            for flag in action.option_strings or [f"argument {next(positions)}"]:
                name = f"{module.__name__.rpartition('.')[2]} {flag}"
                found[name] = [action.nargs, list(action.choices or ()), action.required]
    return found


def _public(base):
    return "ase_uq" not in base.__module__ or base.__name__ in ase_uq.__all__
