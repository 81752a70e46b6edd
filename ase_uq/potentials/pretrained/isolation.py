"""Running other packages' set-up code without letting it change the caller's process.

Importing or loading a pretrained model can print, configure logging and seed the global random
generators. None of that should reach the user's script.
"""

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
    log_level = root.level
    log_handlers = root.handlers[:]
    disabled_level = root.manager.disable
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    deterministic = cudnn.deterministic
    benchmark = cudnn.benchmark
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
        root.setLevel(log_level)
        root.handlers[:] = log_handlers
        logging.disable(disabled_level)
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
        cudnn.deterministic = deterministic
        cudnn.benchmark = benchmark
