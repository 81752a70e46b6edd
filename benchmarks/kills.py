"""Runs of ``ase-uq md`` that are killed at random times, and the share of them that resume.

Each is forked from this process, which has already loaded and compiled everything.

usage: python benchmarks/kills.py [KILLS]
"""

import io
import os
import signal
import sys
import tempfile
import time
from contextlib import chdir, redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT
from systems import copper, sampled

from ase_uq import GMPPotential, InputError, UncertainCalculator, read_dataset
from ase_uq.cli import main

LINE = "md model.uq start.xyz --interval 1 --max-novelty 1e9 -o {} --steps {}"


def md(output: Path, steps: int, *more: str) -> int:
    with redirect_stdout(io.StringIO()):
        return main([*LINE.format(output, steps).split(), *more])


def saved_steps(output: Path) -> list[int]:
    return [atoms.info["step"] for atoms in read_dataset(output)]


def kill(output: Path, delay: float, number: signal.Signals) -> None:
    if not (child := os.fork()):
        with redirect_stderr(io.StringIO()):
            os._exit(md(output, 2000))  # it ends even if a library swallows the signal
    time.sleep(delay)
    os.kill(child, number)
    os.waitpid(child, 0)


def resumes(output: Path) -> bool:
    """Tell whether the run goes on, and then holds each of its steps once."""
    # Most runs are past step 1, so this only makes the file ready to go on.
    if md(output, 1, "--resume"):
        return False
    last = saved_steps(output)[-1] + 2
    return not md(output, last, "--resume") and saved_steps(output) == list(range(last + 1))


def measure(suffix: str, kills: int, rng: np.random.Generator) -> None:
    md(Path(f"warm.{suffix}"), 2)
    start = time.perf_counter()
    md(Path(f"timed.{suffix}"), 20)
    span = 2 * (time.perf_counter() - start)
    resumed = 0
    begun = 0
    for index in range(kills):
        output = Path(f"{index}.{suffix}")
        kill(output, rng.uniform(0, span), (signal.SIGTERM, signal.SIGKILL)[index % 2])
        begun += output.exists()
        try:
            resumed += resumes(output)
        except InputError as error:
            print(error)
    print(f"{suffix}: {resumed} of {kills} resume (target: all); {begun} had frames", flush=True)


if __name__ == "__main__":
    frames = sampled(copper(1), EMT, 600, 40, 0)
    potential = GMPPotential().fit(frames[:20], max_steps=50)
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        UncertainCalculator(potential).calibrate(frames[20:], frames[:20]).save("model.uq")
        copper(1).write("start.xyz")
        for suffix in ("extxyz", "traj", "db"):
            measure(
                suffix, int(sys.argv[1]) if len(sys.argv) > 1 else 100, np.random.default_rng(0)
            )
