"""A learning run that kills itself at a chosen place: ``killed_run.py FOLDER TASK PLACE``."""

import os
import signal
import sys
from functools import partial
from pathlib import Path

import numpy as np
from ase.calculators.emt import EMT
from oracles import Logged

from ase_uq import ActiveLearner, Guard, read_dataset
from ase_uq.dynamics import Thermostat
from ase_uq.potentials.training.soap_optimizer import SoapOptimizer
from ase_uq.reference.ledger import Ledger

PLACES = {
    "committing": (Ledger, "_write_rows", 2),
    "labelling": (EMT, "calculate", 1),
    "training": (SoapOptimizer, "step", 5),
    "saving": (np, "save", 5),
}


def die_in(owner, name, call):
    original = getattr(owner, name)
    count = []

    def dying(*arguments, **options):
        count.append(1)
        if len(count) == call:
            os.kill(os.getpid(), signal.SIGKILL)
        return original(*arguments, **options)

    setattr(owner, name, dying)


def learn(folder, task, place=None):
    log = folder.with_suffix(".log")
    run = ActiveLearner(directory=folder, oracle=partial(Logged, log))
    pool = read_dataset(folder.with_name("pool.traj"))
    if place in PLACES:
        die_in(*PLACES[place])
    if task == "pool":
        run.learn_from_pool(pool, rounds=2, batch_size=6)
    else:
        options = {
            "guard": Guard(max_novelty=1.3),
            "max_labels": 14,
            "audit_rate": 0.02,
            "interval": 1,
        }
        run.learn_from_md(Thermostat(3000), [pool[1], pool[3]], steps=500, **options)
    return run


if __name__ == "__main__":
    learn(Path(sys.argv[1]), *sys.argv[2:])
