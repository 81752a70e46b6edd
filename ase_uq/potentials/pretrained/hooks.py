"""Looking inside an ASE calculator: its torch layers, its weights and its parameters."""

from __future__ import annotations

import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from fnmatch import fnmatchcase
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np

from ase_uq.errors import InputError

_NOT_PHYSICS = ("verbosity", "txt", "directory", "label", "device")


def networks(calculator: Any, prefix: str = "") -> dict[str, Any]:
    """Return the torch modules that a calculator, or a sum of them, holds, by attribute path."""
    torch: Any = sys.modules.get("torch")
    found: dict[str, Any] = {}
    for name, value in list(vars(calculator).items()) if torch else ():
        if isinstance(value, (list, tuple)):
            members = [(f"{name}.{index}", member) for index, member in enumerate(value)]
        elif hasattr(value, "named_modules"):
            members = [(name, value)]
        else:
            continue
        found |= {prefix + path: m for path, m in members if isinstance(m, torch.nn.Module)}
    for index, part in enumerate(parts(calculator)):
        found |= networks(part, f"{prefix}mixer.calcs.{index}.")
    return found


def inner_networks(holder: Any, depth: int = 3) -> list[Any]:
    """Return the torch modules that a calculator holds through other objects, such as a trainer."""
    torch: Any = sys.modules.get("torch")
    found = []
    for value in _held(holder).values() if torch and depth else ():
        if isinstance(value, torch.nn.Module):
            found.append(value)
        elif not isinstance(value, type | ModuleType):
            found += inner_networks(value, depth - 1)
    return found


def _held(holder: Any) -> dict[str, Any]:
    """Return an object's attributes. A torchtnt unit keeps its networks apart from the others."""
    own = dict(getattr(holder, "__dict__", {}))
    return {str(name): value for name, value in (own | dict(own.get("_modules") or {})).items()}


def choices(calculator: Any) -> list[str]:
    """Return a calculator's text attributes, which is where a model's head or task is kept."""
    own = [value for value in list(vars(calculator).values()) if type(value) is str]
    return own + [value for part in parts(calculator) for value in choices(part)]


def parts(calculator: Any) -> list[Any]:
    """Return the calculators inside one of ASE's sums."""
    return list(getattr(getattr(calculator, "mixer", None), "calcs", ()))


def _layers(calculator: Any) -> Iterator[tuple[str, Any]]:
    """Yield every torch layer with its path, also those that one other object holds, as UMA's."""
    roots = networks(calculator)
    for name, holder in list(vars(calculator).items()):
        if (
            name not in roots
            and hasattr(holder, "__dict__")
            and not isinstance(holder, type | ModuleType)
        ):
            roots |= networks(SimpleNamespace(**_held(holder)), f"{name}.")
    for root, network in roots.items():
        yield from network.named_modules(prefix=root)


def layer_at(calculator: Any, path: str) -> Any:
    """Return the layer with this attribute path, such as ``"model.blocks.2"``.

    Of several that a ``*`` fits, it is the last of the outermost.
    """
    layers = dict(_layers(calculator))
    if fitting := [name for name in layers if name == path or fnmatchcase(name, path)]:
        return layers[min(reversed(fitting), key=lambda name: name.count("."))]
    roots = [name for name in layers if name.rpartition(".")[0] not in layers]
    raise InputError(
        f"{type(calculator).__name__} has no torch layer {path!r}; "
        f"its networks are: {', '.join(roots) or 'none'}"
    )


def path_of(calculator: Any, layer: Any) -> str | None:
    return next((name for name, module in _layers(calculator) if module is layer), None)


@contextmanager
def watching(layer: Any, side: str) -> Iterator[list[np.ndarray]]:
    """Collect a copy of what passes through the layer, if any. The hook is gone afterwards."""
    seen: list[np.ndarray] = []
    if layer is None:
        yield seen
        return

    def keep(value: Any) -> None:
        while isinstance(value, tuple | list):
            value = value[0]
        if not sys.modules["torch"].is_tensor(value):
            value = value["x"]  # where graph libraries keep the atoms' features
        seen.append(value.detach().cpu().double().numpy().copy())

    if isinstance(layer, sys.modules["torch"].jit.ScriptModule):
        raise InputError('a TorchScript layer cannot be read from outside; pass layer="gmp"')
    if side == "input":
        handle = layer.register_forward_pre_hook(lambda _, inputs: keep(inputs))
    else:
        handle = layer.register_forward_hook(lambda _, __, output: keep(output))
    try:
        yield seen
    finally:
        handle.remove()


def tensors(modules: list[Any]) -> dict[str, Any]:
    """Return the modules' weights, and their stored scales and shifts."""
    return {
        f"{index}.{name}": tensor
        for index, module in enumerate(modules)
        for name, tensor in module.state_dict(keep_vars=True).items()
        if hasattr(tensor, "is_floating_point") and tensor.is_floating_point()
    }


def weights_digest(tensors: Mapping[str, Any]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


def settings_text(calculator: Any) -> str:
    """Return a text that changes whenever `description` may, and is much quicker to make."""
    if inner := parts(calculator):
        return repr([calculator.mixer.weights, *map(settings_text, inner)])
    return repr(getattr(calculator, "parameters", None))


def description(calculator: Any) -> str:
    """Return a calculator's class and the parameters that can change its results."""
    if inner := parts(calculator):
        return f"{list(calculator.mixer.weights)} of {[description(part) for part in inner]}"
    parameters = dict(getattr(calculator, "parameters", None) or {})
    kept = {str(key): value for key, value in parameters.items() if key not in _NOT_PHYSICS}
    plain = json.dumps(
        kept,
        sort_keys=True,
        default=lambda v: v.tolist() if hasattr(v, "tolist") else type(v).__name__,
    )
    return f"{type(calculator).__name__} {plain}"
