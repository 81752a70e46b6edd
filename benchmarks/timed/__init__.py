"""The timings that `speed.py` runs, one in each module, and the tools that they share."""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from common import CACHE, load
from models import bottleneck, ensemble, network
from systems import COPPER

from ase_uq import UncertainCalculator


def seconds(task: Callable[[], object], repeats: int = 1) -> float:
    """Run a task ``repeats`` times, and return its shortest time."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes() -> float:
    """Return this process's highest resident memory. It needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    kilobytes = next(int(line.split()[1]) for line in lines if line.startswith("VmHWM"))
    return kilobytes / 1024


def afresh(function: Callable[..., object], *arguments: object, threads: int = 2) -> object:
    """Call a function in a new process, which has a separate peak memory and thread count.

    The arguments travel as their ``repr``, and the result as JSON.
    """
    call = f"{function.__name__}(*{arguments!r})"
    script = f"from {function.__module__} import *; import json; print(json.dumps({call}))"
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))
    folder = Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=folder)
    return json.loads(output.splitlines()[-1])


def model_file(name: str, kind: str = "gmp") -> Path:
    """Return the file of a model of "copper", or of a data set of `common.load`.

    ``kind`` is "gmp", "ibuq" or "ensemble". The model has the default bars, calibrated on 300
    structures, or on 1,000 for QM9.
    """
    path = CACHE / f"timed-{name}-{kind}.uq"
    if not path.exists():
        if name == "copper":
            training = COPPER.sample(200, seed=100)
            held_out = COPPER.sample(300, seed=333)
            potential = COPPER.calculator(0).potential
        else:
            training, held_out = load(name)
            potential = {"gmp": network, "ibuq": bottleneck, "ensemble": ensemble}[kind](name)
        count = 1000 if name.startswith("qm9") else 300
        UncertainCalculator(potential).calibrate(held_out[:count], training=training).save(path)
    return path
