"""Reference calculators for the tests of active learning. Workers import this module."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT
from unkind import UnkindOracle


def picky():
    """Jobs 3, 5 and 7 fail."""
    return UnkindOracle(jobs=dict.fromkeys((3, 5, 7), "lasting_failure"))()


def name(atoms):
    return f"{atoms.positions.sum():.8f}"


class Logged(EMT):
    """Notes each finished calculation in ``log``. It holds a lock, so it cannot be copied."""

    def __init__(self, log):
        super().__init__()
        self.log = Path(log)
        self.lock = threading.Lock()

    def before(self, atoms):
        pass

    def calculate(self, atoms, *arguments):
        self.before(atoms)
        super().calculate(atoms, *arguments)
        with self.log.open("a") as stream:
            stream.write(f"{name(atoms)} {os.getpid()} {self.directory} {os.getcwd()}\n")


def calls(log):
    return (
        [line.split() for line in Path(log).read_text().splitlines()] if Path(log).exists() else []
    )


class Deadly(Logged):
    """Kills its process in the job with this number, the first time."""

    def __init__(self, log, job):
        super().__init__(log)
        self.job = job

    def before(self, atoms):
        marker = self.log.with_name("killed")
        if int(Path(self.directory).name) == self.job and not marker.exists():
            marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)


class Faulty(EMT):
    """Jobs 2 to 6 each fail in their own way."""

    def calculate(self, *arguments):
        job = int(Path(self.directory).name)
        if job == 2:
            raise RuntimeError("out of scratch space")
        if job == 5:
            time.sleep(60)
        if job == 6:
            os.kill(os.getpid(), signal.SIGKILL)
        super().calculate(*arguments)
        self.results["forces"] = self.results["forces"] * (np.nan if job == 3 else 1)
        self.converged = job != 4


def slow_emt():
    time.sleep(0.3)
    return Logged(os.environ["ORACLE_LOG"])


class Killer(EMT):
    """Job 2 always kills its process."""

    def calculate(self, *arguments):
        if int(Path(self.directory).name) == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        time.sleep(0.5)
        super().calculate(*arguments)


class Turned(EMT):
    """Also turns the first bond out of the z axis, as a field or far periodic images would."""

    def calculate(self, atoms, properties, system_changes):
        super().calculate(atoms, ["energy", "forces"], ["numbers"])
        bond = atoms.positions[1] - atoms.positions[0]
        length = np.linalg.norm(bond)
        cosine = bond[2] / length
        slope = 0.6 * cosine * (np.eye(3)[2] - cosine * bond / length) / length
        forces = self.results["forces"].copy()
        forces[:2] += [slope, -slope]
        self.results = {"energy": self.results["energy"] + 0.3 * cosine**2, "forces": forces}


class Pin:
    """A constraint of the user's own, which no file can hold."""

    def adjust_positions(self, atoms, new):
        new[0] = atoms.positions[0]

    def adjust_forces(self, atoms, forces):
        forces[0] = 0

    def get_removed_dof(self, atoms):
        return 3


class StoredPin(Pin):
    def todict(self):
        return {"name": "StoredPin", "kwargs": {}}


def deadly_at_the_third_job():
    """For commands, which run in the folder ``ORACLE_FOLDER``."""
    return Deadly(Path(os.environ["ORACLE_FOLDER"], "calls"), job=3)
