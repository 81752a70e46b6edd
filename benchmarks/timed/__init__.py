"""The parts of speed.py, and what they share."""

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
    """Return the shortest time of a task."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        task()
        times.append(time.perf_counter() - start)
    return min(times)


def peak_megabytes() -> float:
    """Return this process's highest resident memory. It needs Linux."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("VmHWM")) / 1024


def afresh(function: Callable[..., object], *arguments: object, threads: int = 2) -> object:
    """Call a function in a new process, for its own peak memory and thread count."""
    call = f"{function.__name__}(*{arguments!r})"
    script = f"from {function.__module__} import *; import json; print(json.dumps({call}))"
    environment = os.environ | dict.fromkeys(("OMP_NUM_THREADS", "NUMBA_NUM_THREADS"), str(threads))
    folder = Path(__file__).parents[1]
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, cwd=folder)
    return json.loads(output.splitlines()[-1])


def model_file(name: str, kind: str = "gmp") -> Path:
    """Return a model with default bars, calibrated on 300 structures (1,000 for QM9)."""
    path = CACHE / f"timed-{name}-{kind}.uq"
    if not path.exists():
        if name == "copper":
            training = COPPER.sample(200, 100)
            held_out = COPPER.sample(300, 333)
            potential = COPPER.calculator(0).potential
        else:
            training, held_out = load(name)
            potential = {"gmp": network, "ibuq": bottleneck, "ensemble": ensemble}[kind](name)
        count = 1000 if name.startswith("qm9") else 300
        UncertainCalculator(potential).calibrate(held_out[:count], training=training).save(path)
    return path
