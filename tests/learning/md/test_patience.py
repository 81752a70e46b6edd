"""Each walker has its own patience."""

from types import SimpleNamespace

import pytest
from ase.calculators.emt import EMT

from ase_uq import Guard
from ase_uq.dynamics import Thermostat
from ase_uq.learning.md.rounds import Rounds
from ase_uq.learning.storage.records import MDPlan, MDRecord, Walker


def stall_after(rounds):
    """Each round lists every walker's step, and each stop costs three labels."""
    folder = SimpleNamespace(records=[], choices=lambda kind: kind())
    watched = Rounds(SimpleNamespace(folder=folder), None)
    for number, steps in enumerate(rounds, 1):
        walkers = [Walker(step, reason="it is unsure", labels=3) for step in steps]
        plan = MDPlan(
            task="md", round=number, kinds=[], reasons=[], walkers=walkers, step=0, own_file=None
        )
        findings = {"audits": [], "audit_coverage": None, "true_shares": [], "stop_errors": []}
        folder.records.append(MDRecord(plan=plan, alpha=0.1, **findings))
    return watched.stall


def test_many_walkers_have_as_much_patience_as_one():
    for count in (1, 13):
        assert stall_after([[step] * count for step in range(10)]) is None
        assert "the last 30 labels" in stall_after([[step] * count for step in range(11)])


def test_a_walker_that_gets_on_does_not_hide_one_that_is_stuck():
    assert "of walker 1 won 10 steps" in stall_after([[100 * step, step] for step in range(11)])


@pytest.mark.slow
@pytest.mark.exhaustive
def test_thirteen_walkers_that_all_stop_at_once_go_on(learner, copper):
    starts = [copper.copy() for _ in range(13)]
    for seed, atoms in enumerate(starts):
        atoms.rattle(0.02, seed=seed)
    summary = learner(oracle=EMT, steps=2).learn_from_md(
        Thermostat(600), starts, steps=50, guard=Guard(tolerance=1e-4), max_labels=130
    )
    assert summary.reason == "the label budget is spent"
    assert summary.labels > 90
