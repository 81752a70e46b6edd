"""Choosing between the CPU and a GPU, and moving arrays to and from the chosen device."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

import numpy as np

from ase_uq.errors import InputError

if TYPE_CHECKING:
    import torch


def torch_device(name: str) -> torch.device:
    """Return the torch device "cpu", "cuda" or "cuda:N". Raise `InputError` if it is unusable."""
    import torch

    try:
        device = torch.device(name)
    except (RuntimeError, TypeError):
        device = None
    if device is None or device.type not in ("cpu", "cuda"):
        raise InputError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {name!r}")
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise InputError(
            f"device {name!r} is not available: torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs"
        )
    return device


class Arrays:
    """Computes float32 arrays on one device: with NumPy for ``"cpu"``, and otherwise with torch.

    ``library`` is the ``numpy`` or the ``torch`` module. Code that uses only the functions that the
    two have in common runs on either device.
    """

    def __init__(self, device: str) -> None:
        self._device = None if device == "cpu" else torch_device(device)
        self.library: Any = np if self._device is None else import_module("torch")

    def put(self, values: np.ndarray) -> Any:
        """Return the values as float32 on the device. On the CPU, a copy is made only if needed."""
        values = np.ascontiguousarray(values, np.float32)
        return values if self._device is None else self.library.tensor(values, device=self._device)

    def get(self, values: Any) -> np.ndarray:
        """Return an array that is on the device as a NumPy array."""
        return values if self._device is None else values.cpu().numpy()
