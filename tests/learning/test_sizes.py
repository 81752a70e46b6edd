"""Sizes that no run could finish are refused at once."""

import itertools
from pathlib import Path

import pytest
from ase.calculators.emt import EMT

from ase_uq import ActiveLearner, InputError, audit
from ase_uq.cli import main
from ase_uq.dynamics import Thermostat

pytestmark = pytest.mark.usefixtures("frames")


@pytest.mark.parametrize(
    "size",
    [
        "walkers",
        "images",
        "workers",
        "rounds",
        "batch-size",
        "max-labels",
        "max-steps",
        "steps",
        "propose",
    ],
)
def test_learn_refuses_a_huge_size_at_once(size, capsys):
    assert main(["learn", "run", "--md=md.extxyz", "--oracle=emt", f"--{size}={10**13}"]) == 1
    assert "must be at most" in capsys.readouterr().err
    assert not Path("run").exists()


def test_python_refuses_huge_sizes(calc, frames):
    learner = ActiveLearner(oracle=EMT)
    endless = itertools.repeat(frames[0])
    for call in (
        lambda: learner.learn_from_md(Thermostat(300), endless, steps=10),
        lambda: learner.neb(endless),
        lambda: learner.relax(frames[0], max_labels=10**13),
        lambda: learner.learn_from_pool(frames, rounds=10**9),
        lambda: learner.propose(frames, 10**9),
        lambda: audit(calc, frames, EMT, labels=10**9),
    ):
        with pytest.raises(InputError, match="must be at most"):
            call()
