"""Work that one rank does for all."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import ase.parallel

from ase_uq.errors import AseUqError, InputError

Result = TypeVar("Result")
OF_THE_LAUNCHER = ("OMPI_COMM_", "OMPI_UNIVERSE", "OMPI_MCA_ess", "PMIX_", "PMI_", "PRTE_LAUNCHED")


class OnAllRanks(InputError):
    """Every rank raises it together, so none is left waiting."""


def communicator(lmp: Any) -> Any:
    """Return LAMMPS's, or None if there is only one rank."""
    return lmp.get_mpi_comm() if lmp.extract_setting("world_size") > 1 else None


def on_first_rank(ranks: Any, work: Callable[[], Result]) -> Result:
    """Return its result on all ranks, or raise its error there. The others sleep meanwhile."""
    if ranks is None:
        with _alone():
            return work()
    result = None
    failure = None
    if ranks.rank == 0:
        try:
            with _alone():
                result = work()
        except (AseUqError, OSError) as error:
            failure = str(error)
    waiting = ranks.Ibarrier()
    while not waiting.Test():
        time.sleep(0.01)
    result, failure = ranks.bcast((result, failure))
    if failure:
        raise OnAllRanks(failure)
    return result  # type: ignore[return-value]


@contextmanager
def _alone() -> Iterator[None]:
    """ASE's files would wait for all ranks, and a program that a job starts would try to join."""
    world = vars(ase.parallel.world)  # reading its attribute would make ASE join the ranks
    before = world["comm"]
    world["comm"] = ase.parallel.DummyMPI()
    names = [name for name in os.environ if name.startswith(OF_THE_LAUNCHER)]
    hidden = {name: os.environ.pop(name) for name in names}
    try:
        yield
    finally:
        world["comm"] = before
        os.environ.update(hidden)
