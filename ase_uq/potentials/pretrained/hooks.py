"""Looking inside an ASE calculator: its torch layers, its weights and its parameters.

`CalculatorPotential` uses this to read latents (the vectors that describe each atom) from a layer,
and to notice when the calculator has changed. torch is never imported here: if it is not loaded
yet, no calculator can hold a network.
"""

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
"""Parameters that cannot change a calculator's results, and so stay out of its fingerprint."""


def networks(calculator: Any, prefix: str = "") -> dict[str, Any]:
    """Return the torch modules that a calculator, or a sum of them, holds, by attribute path."""
    torch: Any = sys.modules.get("torch")
    found: dict[str, Any] = {}
    if torch is None:
        return found
    for name, value in list(vars(calculator).items()):
        if isinstance(value, (list, tuple)):
            members = [(f"{name}.{index}", member) for index, member in enumerate(value)]
        elif hasattr(value, "named_modules"):
            members = [(name, value)]
        else:
            continue
        for path, member in members:
            if isinstance(member, torch.nn.Module):
                found[prefix + path] = member
    for index, part in enumerate(parts(calculator)):
        found |= networks(part, f"{prefix}mixer.calcs.{index}.")
    return found


def inner_networks(holder: Any, depth: int = 3) -> list[Any]:
    """Return the torch modules that a calculator holds through other objects, such as a trainer."""
    torch: Any = sys.modules.get("torch")
    if torch is None or depth == 0:
        return []
    found = []
    for value in _attributes(holder).values():
        if isinstance(value, torch.nn.Module):
            found.append(value)
        elif not isinstance(value, type | ModuleType):
            found += inner_networks(value, depth - 1)
    return found


def _attributes(holder: Any) -> dict[str, Any]:
    """Return an object's attributes. A torchtnt unit keeps its networks apart from the others."""
    attributes = dict(getattr(holder, "__dict__", {}))
    attributes |= dict(attributes.get("_modules") or {})
    return {str(name): value for name, value in attributes.items()}


def text_attributes(calculator: Any) -> list[str]:
    """Return a calculator's text attributes, which is where a model's head or task is kept."""
    texts = [value for value in list(vars(calculator).values()) if type(value) is str]
    return texts + [value for part in parts(calculator) for value in text_attributes(part)]


def parts(calculator: Any) -> list[Any]:
    """Return the calculators inside an ASE ``SumCalculator`` or its kin, or else an empty list."""
    return list(getattr(getattr(calculator, "mixer", None), "calcs", ()))


def _layers(calculator: Any) -> Iterator[tuple[str, Any]]:
    """Yield every torch layer with its path, also those one object deeper, as in UMA models."""
    roots = networks(calculator)
    for name, holder in list(vars(calculator).items()):
        if (
            name not in roots
            and hasattr(holder, "__dict__")
            and not isinstance(holder, type | ModuleType)
        ):
            roots |= networks(SimpleNamespace(**_attributes(holder)), f"{name}.")
    for root, network in roots.items():
        yield from network.named_modules(prefix=root)


def layer_at(calculator: Any, path: str) -> Any:
    """Return the layer with this attribute path, such as ``"model.blocks.2"``.

    If a ``*`` matches several, the least deeply nested count, and the last of those is taken.
    """
    layers = dict(_layers(calculator))
    matches = [name for name in layers if name == path or fnmatchcase(name, path)]
    if matches:
        return layers[min(reversed(matches), key=lambda name: name.count("."))]
    roots = [name for name in layers if name.rpartition(".")[0] not in layers]
    raise InputError(
        f"{type(calculator).__name__} has no torch layer {path!r}; "
        f"its networks are: {', '.join(roots) or 'none'}"
    )


def path_of(calculator: Any, layer: Any) -> str | None:
    """Return the attribute path of a layer, or None if the calculator does not hold it."""
    return next((name for name, module in _layers(calculator) if module is layer), None)


@contextmanager
def watching(layer: Any, side: str) -> Iterator[list[np.ndarray]]:
    """Collect the ``"input"`` or ``"output"`` of each call of a torch layer during the block.

    The list that is yielded gets one float64 array a call. It stays empty if ``layer`` is None.
    """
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
    """Return a SHA-256 hash of the tensors' values, whatever device they are on."""
    digest = hashlib.sha256()
    for tensor in tensors.values():
        digest.update(tensor.detach().cpu().double().numpy().tobytes())
    return digest.hexdigest()


def settings_text(calculator: Any) -> str:
    """Return a text that changes whenever `description` may, and is much quicker to make."""
    inner = parts(calculator)
    if inner:
        return repr([calculator.mixer.weights, *map(settings_text, inner)])
    return repr(getattr(calculator, "parameters", None))


def description(calculator: Any) -> str:
    """Return a calculator's class and the parameters that can change its results."""
    inner = parts(calculator)
    if inner:
        return f"{list(calculator.mixer.weights)} of {[description(part) for part in inner]}"
    parameters = dict(getattr(calculator, "parameters", None) or {})
    kept = {str(key): value for key, value in parameters.items() if key not in _NOT_PHYSICS}
    text = json.dumps(kept, sort_keys=True, default=_as_json)
    return f"{type(calculator).__name__} {text}"


def _as_json(value: Any) -> Any:
    """Return an array as a list, and for any other object that JSON lacks, its class name."""
    return value.tolist() if hasattr(value, "tolist") else type(value).__name__
