"""`train` keeps its work when it is told to end."""

import subprocess
import sys

import ase.io
import pytest

from ase_uq import UncertainCalculator


@pytest.mark.slow
def test_sigterm_saves_the_training_so_far(alloy_sets, tmp_path):
    ase.io.write(tmp_path / "data.traj", alloy_sets[0])
    script = (
        "import os, signal, sys; from ase_uq.cli import main\n"
        "from ase_uq.potentials.training.trainer import Trainer; keep = Trainer._checkpoint\n"
        "Trainer._checkpoint = lambda *a: (keep(*a), os.kill(os.getpid(), signal.SIGTERM))\n"
        "sys.exit(main('train data.traj --max-steps 400'.split()))"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 130
    assert UncertainCalculator.load(tmp_path / "model.uq").calibrated
