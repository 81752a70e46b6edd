"""How time and memory grow from 5,000 to 50,000 frames of aspirin.

Each job runs in a new process. The frames are rMD17's, each moved a little so that no two
are the same.
"""

import gzip
from contextlib import redirect_stdout
from functools import partial
from io import StringIO
from pathlib import Path

import ase.io
import numpy as np
from common import CACHE, load

from ase_uq import GMPPotential, UncertainCalculator, cli, read_dataset
from ase_uq.data.labels import with_results
from timed import afresh, model_file, peak_megabytes, seconds

SIZES = (5_000, 50_000)
"""The numbers of frames that are compared."""
JOBS = ("reading", "training", "calibration", "prediction")


def data_file(count: int) -> Path:
    """Return a file of so many labelled frames, writing it if it is not in the cache."""
    path = CACHE / f"aspirin-{count}.extxyz.gz"
    if not path.exists():
        source = load("aspirin")[0]
        rng = np.random.default_rng(count)
        with gzip.open(path, "wt", compresslevel=1) as stream:
            for index in range(count):
                atoms = source[index % len(source)].copy()
                atoms.rattle(1e-3, rng=rng)
                labels = source[index % len(source)].calc.results
                ase.io.write(stream, with_results(atoms, labels), format="extxyz")
    return path


def measure(job: str, count: int) -> tuple[float, float]:
    """Return the seconds and the peak MB of one of the `JOBS` on so many frames.

    Training is one pass over the forces. The peak includes the reading of the frames.
    """
    path = data_file(count)
    model = model_file("aspirin")
    if job == "reading":
        task = partial(read_dataset, path)
    elif job == "prediction":
        output = ["-o", str(CACHE / "predicted.extxyz"), "--force"]
        task = partial(cli.main, ["predict", str(model), str(path), *output])
    elif job == "training":
        task = partial(GMPPotential().fit, read_dataset(path), max_steps=count // 6)
    else:
        frames = read_dataset(path)
        calibrate = UncertainCalculator.load(model).calibrate
        task = partial(calibrate, frames[: count // 10], training=frames[count // 10 :])
    with redirect_stdout(StringIO()):
        return seconds(task), peak_megabytes()


def main() -> None:
    """Print the time and the memory of each job at both sizes."""
    for count in SIZES:
        data_file(count)  # written here, so that no measurement includes that
    for job in JOBS:
        small_seconds, small_peak = afresh(measure, job, SIZES[0])
        large_seconds, large_peak = afresh(measure, job, SIZES[1])
        print(
            f"{job}: {small_seconds:.1f} and {large_seconds:.1f} s "
            f"({large_seconds / small_seconds:.1f} times); "
            f"{small_peak:.0f} and {large_peak:.0f} MB",
            flush=True,
        )
