"""The heating run of the demo."""

import numpy as np

from ase_uq.workflows import heating


def test_a_run_that_stops_at_its_start_is_drawn(known_errors, tmp_path):
    poor = known_errors(np.linspace(20, 30, 40))
    run = heating.heat(poor, tmp_path / "heating.extxyz", np.random.default_rng(0))
    assert run.outcome.stopped
    assert run.outcome.step == 0
    assert [check.target_temperature for check in run.checks] == [300]
    heating.draw(run, tmp_path / "demo.png")
    assert (tmp_path / "demo.png").stat().st_size
