"""A run goes on with the numeric choices that it began with, whatever the defaults become."""

import importlib
import json
import pkgutil
import shutil
from dataclasses import asdict, dataclass

import pytest
from ase.build import bulk
from helpers import FIXTURES

from ase_uq import ActiveLearner, learning
from ase_uq.learning.searching import descent
from ase_uq.learning.storage.choices import StoredChoices
from ase_uq.learning.storage.folder import RunFolder
from ase_uq.learning.storage.upgrade import OLD_CHOICES


def with_another_default(kind, name, value):
    """Return the class as a later release might have it."""
    body = {"__annotations__": {name: float}, name: value}
    return dataclass(frozen=True)(type(kind.__name__, (kind,), body))


SHORT_STEPS = with_another_default(descent.DescentSettings, "first_radius", 0.01)


def relax(folder, max_labels):
    atoms = bulk("Cu", cubic=True)
    atoms.rattle(0.15, seed=1)
    return ActiveLearner(None, oracle="emt", directory=folder).relax(atoms, max_labels=max_labels)


def test_a_resumed_relaxation_keeps_its_step_length(tmp_path, monkeypatch):
    unbroken = relax(tmp_path / "unbroken", 50)
    assert not relax(tmp_path / "broken", 2).converged
    monkeypatch.setattr(descent, "DescentSettings", SHORT_STEPS)
    resumed = relax(tmp_path / "broken", 50)
    assert resumed.labels == unbroken.labels
    assert resumed.atoms.positions == pytest.approx(unbroken.atoms.positions, abs=1e-6)
    assert relax(tmp_path / "new", 50).labels > unbroken.labels


@pytest.mark.parametrize("name", ["run-1", "run-md-2", "search-3"])
def test_an_old_folder_keeps_the_values_of_its_release(name, tmp_path):
    with RunFolder(shutil.copytree(FIXTURES / name, tmp_path / "run")).open():
        pass
    assert RunFolder(tmp_path / "run").choices(SHORT_STEPS).first_radius == 0.4


def test_the_values_for_old_folders_name_classes_and_fields_that_exist():
    for module in pkgutil.walk_packages(learning.__path__, "ase_uq.learning."):
        importlib.import_module(module.name)
    classes = StoredChoices.__subclasses__()
    by_name = {kind.__name__: kind for kind in classes}
    assert len(by_name) == len(classes)
    for name, values in json.loads(OLD_CHOICES.read_text()).items():
        assert values.keys() <= asdict(by_name[name]()).keys()
