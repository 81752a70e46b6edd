"""Running other packages' set-up code without letting it change the caller's process."""

from __future__ import annotations

import io
import logging
import random
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import numpy as np


@contextmanager
def undisturbed() -> Iterator[None]:
    """Silence the block, and restore logging, warning filters and all random states after it."""
    import torch

    root = logging.getLogger()
    cudnn = torch.backends.cudnn
    logs = root.level, root.handlers[:], root.manager.disable
    states = random.getstate(), np.random.get_state(), cudnn.deterministic, cudnn.benchmark  # noqa: NPY002
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    logging.disable(logging.CRITICAL)
    try:
        with (
            torch.random.fork_rng(devices),
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
        ):
            yield
    finally:
        root.setLevel(logs[0])
        root.handlers[:] = logs[1]
        logging.disable(logs[2])
        random.setstate(states[0])
        np.random.set_state(states[1])  # noqa: NPY002
        cudnn.deterministic, cudnn.benchmark = states[2:]
