import io
import json
import pickle
import subprocess
import sys
import zipfile

import numpy as np
import pytest
from helpers import SEED, each_backend

from ase_uq import (
    AseUqWarning,
    GMPDescriptor,
    GMPPotential,
    ModelFileError,
    NotCalibratedError,
    UncertainCalculator,
)


def rewritten(source, target, changes, compression=zipfile.ZIP_STORED):
    """Copy a model file, passing the named members through functions."""
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", compression) as new:
        for name in old.namelist():
            new.writestr(name, changes.get(name, bytes)(old.read(name)))
    return target


def npy(values):
    stream = io.BytesIO()
    np.save(stream, values, allow_pickle=True)
    return stream.getvalue()


@pytest.mark.parametrize("form", ["products", "norm"])
def test_predictions_after_loading_are_identical(water_frames, tmp_path, form):
    table = tmp_path / "table.json"
    elements = {"H": {"B": [1], "beta": [2]}, "O": {"B": [4, 1], "beta": [3, 1]}}
    table.write_text(json.dumps({"elements": elements}))
    potential = GMPPotential(GMPDescriptor(form=form, densities=table), hidden=[16, 6])
    calc = UncertainCalculator(
        potential.fit(water_frames[:30], max_steps=30), alpha=0.2, neighbors=4
    )
    calc.calibrate(water_frames[30:50], training=water_frames[:30]).save(tmp_path / "water.uq")
    table.unlink()
    loaded = UncertainCalculator.load(tmp_path / "water.uq")
    assert loaded.parameters == calc.parameters
    for atoms in water_frames[50:]:
        for name in set(calc.implemented_properties) - {"stress"}:
            np.testing.assert_array_equal(
                loaded.get_property(name, atoms), calc.get_property(name, atoms)
            )


@pytest.mark.slow
def test_loading_and_predicting_import_no_torch(model_path):
    script = f"""
import sys
from ase.build import bulk
from ase_uq import Guard, UncertainCalculator
atoms = bulk("Cu")
atoms.calc = UncertainCalculator.load({str(model_path)!r})
print(atoms.calc.get_property("force_uncertainty")[0] > 0, "torch" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "True False\n"


@each_backend
def test_a_stale_calibration_is_not_saved(calc, copper, alloy_sets, tmp_path):
    calc.potential.fit(alloy_sets[0], max_steps=3)
    with pytest.warns(AseUqWarning, match="without error bars"):
        calc.save(tmp_path / "model.uq")
    with pytest.raises(NotCalibratedError):
        UncertainCalculator.load(tmp_path / "model.uq").get_property("uncertainty", copper)


def test_a_failed_save_leaves_the_old_file_whole(calc, tmp_path, monkeypatch):
    path = tmp_path / "model.uq"
    path.write_bytes(b"the old model")

    def full_disk(*arguments, **options):
        raise OSError("No space left on device")

    monkeypatch.setattr(np, "save", full_disk)
    with pytest.raises(OSError, match="No space"):
        calc.save(path)
    assert list(tmp_path.iterdir()) == [path]
    assert path.read_bytes() == b"the old model"


def test_a_newer_file_asks_for_an_upgrade(model_path, tmp_path):
    change = {"header.json": lambda text: json.dumps(json.loads(text) | {"format_version": 99})}
    with pytest.raises(ModelFileError, match=r"newer ase-uq .*version 99.*upgrade"):
        UncertainCalculator.load(rewritten(model_path, tmp_path / "new.uq", change))


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_pickled_code_is_never_run(model_path, tmp_path):
    trap = Trap(tmp_path / "sprung")
    (tmp_path / "a.uq").write_bytes(pickle.dumps(trap))
    rewritten(
        model_path, tmp_path / "b.uq", {"potential/linear.npy": lambda _: npy(np.array([trap]))}
    )
    for name in ("a.uq", "b.uq"):
        with pytest.raises(ModelFileError, match="damaged"):
            UncertainCalculator.load(tmp_path / name)
    assert not trap.path.exists()


def test_a_file_that_unpacks_to_a_huge_size_is_refused(model_path, tmp_path):
    change = {"potential/linear.npy": lambda _: bytes(2**27)}
    bomb = rewritten(model_path, tmp_path / "bomb.uq", change, zipfile.ZIP_DEFLATED)
    with pytest.raises(ModelFileError, match="would unpack"):
        UncertainCalculator.load(bomb)


def test_damage_gives_only_the_model_file_error(model_path, tmp_path, copper):
    rng = np.random.default_rng(SEED)
    content = model_path.read_bytes()
    path = tmp_path / "bad.uq"
    for length in (0, 3, *rng.integers(len(content), size=10)):
        path.write_bytes(content[:length])
        with pytest.raises(ModelFileError, match=r"bad\.uq is damaged"):
            UncertainCalculator.load(path)
    for place in (*rng.integers(len(content), size=30), *-rng.integers(1, 2500, size=60)):
        damaged = bytearray(content)
        damaged[place] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            loaded = UncertainCalculator.load(path)
        except ModelFileError:
            continue
        assert loaded.get_property("uncertainty", copper) == copper.calc.get_property("uncertainty")


@each_backend
def test_every_array_is_checked_for_its_shape(model_path, tmp_path):
    with zipfile.ZipFile(model_path) as archive:
        names = [name for name in archive.namelist() if name.endswith(".npy")]
    for name in names:
        rewritten(model_path, tmp_path / "bad.uq", {name: lambda _: npy(np.ones((2, 1, 3, 1)))})
        with pytest.raises(ModelFileError, match="damaged"):
            UncertainCalculator.load(tmp_path / "bad.uq")
