"""Whether reading is linear: outputs of many appended jobs, and ten times as many.

Target: ten times the time and the memory.
"""

import tempfile
import time
import tracemalloc
import warnings
from pathlib import Path

from common import DATA

from ase_uq import read_dataset

NAMES = (
    "gaussian-radical.log",
    "gaussian-counterpoise.log",
    "orca-dummy-atom.out",
    "castep-dispersion.castep",
    "qe-hybrid.pwo",
    "cp2k-stress.out",
)


def cost(name: str, copies: int) -> tuple[int, float, float]:
    """Return the frames, the seconds of processor time, and the peak in bytes."""
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, name)).write_bytes((DATA / "cases" / name).read_bytes() * copies)
        tracemalloc.start()
        began = time.process_time()
        count = len(read_dataset(path))
        seconds = time.process_time() - began
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    return count, seconds, peak


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for name in NAMES:
        _, usual, large = (cost(name, copies) for copies in (1, 50, 500))
        frames, seconds, memory = (own / base for own, base in zip(large, usual, strict=True))
        print(f"{name}: {frames:.0f} × the frames, {seconds:.1f} × time, {memory:.1f} × memory")
