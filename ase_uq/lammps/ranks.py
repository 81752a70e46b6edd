"""Running serial work, such as labelling or writing files, on the first MPI rank for all ranks.

Throughout this package, ``ranks`` is an mpi4py communicator, or None if there is only one rank.
"""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ase.parallel

from ase_uq.errors import AseUqError, InputError

Result = TypeVar("Result")
MPI_LAUNCHER_PREFIXES = (
    "OMPI_COMM_",
    "OMPI_UNIVERSE",
    "OMPI_MCA_ess",
    "PMIX_",
    "PMI_",
    "PRTE_LAUNCHED",
)
"""How the environment variables begin by which an MPI launcher marks its processes."""
POLL_SECONDS = 0.01
"""How long a waiting rank sleeps between two looks at whether the first rank is done."""


class CollectiveError(InputError):
    """An error that every rank raises together, so that none is left waiting for the others."""


def communicator(lmp: Any) -> Any:
    """Return the MPI communicator of a LAMMPS instance, or None if it has only one rank."""
    return lmp.get_mpi_comm() if lmp.extract_setting("world_size") > 1 else None


def on_first_rank(ranks: Any, work: Callable[[], Result]) -> Result:
    """Run ``work`` on rank 0, and return its result or raise its error on all ranks.

    Every rank must call this. The others sleep meanwhile.
    """
    if ranks is None:
        with _as_serial_process():
            return work()
    result = None
    failure = None
    if ranks.rank == 0:
        try:
            with _as_serial_process():
                result = work()
        except (AseUqError, OSError) as error:
            failure = str(error)
    barrier = ranks.Ibarrier()  # a blocking one would keep the waiting ranks' cores busy
    while not barrier.Test():
        time.sleep(POLL_SECONDS)
    result, failure = ranks.bcast((result, failure))
    if failure:
        raise CollectiveError(failure)
    return result  # type: ignore[return-value]


@contextmanager
def _as_serial_process() -> Iterator[None]:
    """Hide MPI from ASE and from child processes.

    Otherwise ASE's file functions would wait for all ranks, and a program that a labelling job
    starts would try to join them.
    """
    world = vars(ase.parallel.world)  # reading its attribute would make ASE join the ranks
    before = world["comm"]
    world["comm"] = ase.parallel.DummyMPI()
    names = [name for name in os.environ if name.startswith(MPI_LAUNCHER_PREFIXES)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        world["comm"] = before
        os.environ.update(hidden)
