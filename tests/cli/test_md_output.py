"""What `md` writes: other tools open it, and a failure loses nothing."""

import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress

import ase.db
import ase.io
import numpy as np
import pytest

from ase_uq import read_dataset
from ase_uq.cli import main


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch, copper):
    monkeypatch.chdir(tmp_path)
    ase.io.write("start.xyz", copper.copy())


def command(*arguments):
    return [sys.executable, "-m", "ase_uq", *map(str, arguments)]


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_md_goes_on_from_its_last_frame(model_path, suffix):
    line = ["md", str(model_path), "start.xyz", "-o", f"md.{suffix}", "--resume", "--interval", "1"]
    assert main([*line, "--steps", "7"]) == main([*line, "--steps", "12"]) == 0
    frames = read_dataset(f"md.{suffix}")
    assert [atoms.info["step"] for atoms in frames] == list(range(13))
    # Fresh momenta would be unrelated to the old ones.
    assert np.corrcoef(*(a.get_momenta().ravel() for a in frames[7:9]))[0, 1] > 0.9


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_interrupted_md_is_readable_and_resumes(model_path, tmp_path, stop):
    line = ["md", str(model_path), "start.xyz", "--temperature", "100", "--max-novelty", "1000"]
    with subprocess.Popen(
        command(*line, "--steps", 10**7),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as run:
        path = tmp_path / "md.extxyz"
        while run.poll() is None and not (path.exists() and path.stat().st_size > 10_000):
            time.sleep(0.02)
        while run.poll() is None:  # compiled libraries swallow about one Ctrl-C in a thousand
            run.send_signal(stop)
            with suppress(subprocess.TimeoutExpired):
                run.wait(60)
        printed = run.stderr.read()
    if stop == signal.SIGINT:
        assert (run.returncode, printed.count("\n")) == (130, 1)
    last = ase.io.read(path).info["step"]
    assert main([*line, "--steps", str(last + 5), "--resume"]) == 0
    assert ase.io.read(path).info["step"] == last + 5


@pytest.mark.parametrize("room", [100, 20_000])
@pytest.mark.slow
def test_a_full_disk_leaves_whole_frames_or_the_old_file(model_path, tmp_path, room):
    script = (
        "import resource, sys; from ase_uq.cli import main; main([*sys.argv[1:], '--steps', '1']);"
        f"open('md.extxyz', 'w').write('old'); resource.setrlimit({resource.RLIMIT_FSIZE}, "
        f"({room}, {room})); sys.exit(main(sys.argv[1:]))"
    )
    line = [sys.executable, "-c", script, "md", model_path, "start.xyz", "--force"]
    run = subprocess.run(line, capture_output=True, text=True)
    assert (run.returncode, run.stderr.count("\n")) == (1, 1)
    if room == 100:
        assert (tmp_path / "md.extxyz").read_text() == "old"
    else:
        assert len(ase.io.read("md.extxyz", ":")) > 3


def test_a_wrong_argument_is_one_line(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["md", "model.uq", "start.xyz", "--steps", "-1"])
    assert capsys.readouterr().err.count("\n") == 1


@pytest.mark.parametrize("torn", [4, 300])
def test_md_resumes_before_a_torn_frame_and_keeps_its_time_step(model_path, tmp_path, torn):
    line = ["md", str(model_path), "start.xyz", "--resume"]
    path = tmp_path / "md.extxyz"
    path.touch()
    assert main([*line, "--steps", "20"]) == 0
    path.write_bytes(path.read_bytes()[:-torn])
    assert main([*line, "--steps", "30"]) == 0
    assert [atoms.info["step"] for atoms in ase.io.read(path, ":")] == [0, 10, 20, 30]
    assert main([*line, "--steps", "40", "--timestep", "0.1"]) == 1
