"""The real GemNet-OC of fairchem, small, and trained here by fairchem's own trainer."""

import copy
import json
import re
import shutil
import subprocess
import sys
from importlib import metadata
from importlib.util import find_spec

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms, units
from ase.build import add_adsorbate, fcc111, molecule
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from ase.md.verlet import VelocityVerlet
from chance import assert_fits
from helpers import SEED, energy_mae, force_mae, labelled, with_labels
from small_gemnet import FULL_SIZE, SMALL, make_checkpoint

from ase_uq import (
    ActiveLearner,
    AseUqWarning,
    CorrectedPotential,
    GemNetOCPotential,
    Guard,
    InputError,
    ModelFileError,
    UncertainCalculator,
    evaluate,
)
from ase_uq.cli import main
from ase_uq.potentials.pretrained.gemnet import extensions
from ase_uq.potentials.pretrained.gemnet.loading import import_fairchem
from ase_uq.potentials.pretrained.isolation import undisturbed

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::FutureWarning:fairchem", "ignore::DeprecationWarning"),
    pytest.mark.skipif(
        find_spec("fairchem") is None,
        reason="fairchem-core 1.10 is not installed; it needs Python 3.12 or older",
    ),
]


def slabs(count, seed, metal="Cu"):
    rng = np.random.default_rng(SEED + seed)
    frames = []
    for _ in range(count):
        atoms = fcc111(metal, (2, 2, 2), vacuum=6, periodic=True)
        add_adsorbate(atoms, "O", 1.4, "fcc")
        atoms.info = {}
        atoms.rattle(rng.uniform(0.03, 0.12), rng=rng)
        atoms.set_tags([0] * 4 + [1] * 4 + [2])
        atoms.set_constraint(FixAtoms(range(4)))
        frames.append(labelled(atoms, EMT()))
    return frames


@pytest.fixture(scope="module")
def sets():
    return slabs(60, 0), slabs(60, 1), slabs(60, 2)


@pytest.fixture(scope="module")
def checkpoint(sets, tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("gemnet"), sets[0], SMALL, epochs=5, seed=SEED)


@pytest.fixture(scope="module")
def saved(checkpoint, sets):
    calc = UncertainCalculator(GemNetOCPotential(checkpoint, ema=False), explained_variance=0.99)
    calc.calibrate(sets[1], training=sets[0]).save(checkpoint.with_name("gemnet.uq"))
    return checkpoint.with_name("gemnet.uq")


@pytest.fixture
def calc(saved):
    return UncertainCalculator.load(saved)


def edited(checkpoint, target, edit):
    content = torch.load(checkpoint, weights_only=False)
    content.pop("ema")
    edit(content)
    torch.save(content, target)
    return target


def test_it_equals_ocp_calculator_alone_and_in_batches(checkpoint, sets):
    from fairchem.core import OCPCalculator

    with pytest.warns(AseUqWarning, match="EMA"):
        potential = GemNetOCPotential(checkpoint)
    with undisturbed():
        theirs = OCPCalculator(checkpoint_path=checkpoint)
    ethanol = molecule("CH3CH2OH", tags=[1] * 9)
    frames = [*sets[2][:3], ethanol, sets[2][3]]
    passes = []
    potential.network.int_blocks[-1].register_forward_hook(lambda *a: passes.append(a[2][0]))
    for atoms, batched in zip(frames, potential.predict_all(frames), strict=True):
        passes.clear()
        own = potential.predict(atoms)
        assert own.energy == pytest.approx(theirs.get_potential_energy(atoms), abs=1e-6)
        np.testing.assert_allclose(own.forces, theirs.get_forces(atoms), atol=1e-6)
        (latents,) = passes
        np.testing.assert_array_equal(own.latents, latents)
        np.testing.assert_allclose(batched.latents, own.latents, 1e-4, 1e-4)
    averaged = GemNetOCPotential(checkpoint, ema=True).predict(frames[0])
    assert 0 < abs(averaged.forces - theirs.get_forces(frames[0])).max() < 1


def test_bars_cover_the_free_atoms_and_ignore_the_fixed(calc, sets):
    def wrong_on_fixed(atoms):
        forces = atoms.get_forces(apply_constraint=False)
        forces[:4] += 100
        return with_labels(atoms, energy=atoms.get_potential_energy(), forces=forces)

    evaluation = evaluate(calc, sets[2])
    assert evaluation.forces.mae < 0.6 * np.abs([a.get_forces()[4:] for a in sets[2]]).mean()
    assert_fits(evaluation.forces.bar, 60, 60, widest=2)
    assert evaluate(calc.calibrate(map(wrong_on_fixed, sets[1])), sets[2]) == evaluation

    atoms = sets[2][0].copy()
    atoms.positions[0, 2] -= 2.5
    atoms.calc = calc
    novelty = calc.get_property("novelty")
    guard = Guard(max_novelty=1.01 * novelty[4:].max())
    assert guard.objection(atoms) is None
    atoms.set_constraint()
    assert guard.objection(atoms)[1] == novelty.argmax() < 4


def test_tags_are_seen_and_missing_ones_explained(calc, checkpoint, sets):
    atoms = sets[2][0].copy()
    tagged = calc.get_potential_energy(atoms)
    atoms.set_tags(1)
    assert calc.get_potential_energy(atoms) != tagged
    atoms.set_tags(0)
    with pytest.raises(InputError, match=r"tags \[1, 2\].*set_tags"):
        calc.get_potential_energy(atoms)
    lenient = GemNetOCPotential(checkpoint, ema=False, default_tag=1)
    assert lenient.predict(atoms).energy == calc.potential.predict(sets[2][0]).energy


@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (molecule("CH3CH2OH", pbc=True), "periodic .* no cell"),
        (Atoms("Cu"), "lone atoms"),
        (Atoms("Cu2", [[0, 0, 0], [0, 0, 9]]), "lone atoms"),
        (Atoms("Cu3", [[0, 0, 0], [0, 0, 2.4], [0, 0, 30]], tags=[0, 0, 1]), "near a tagged atom"),
        (Atoms("U2", [[0, 0, 0], [0, 0, 3]]), "only the elements H to Bi"),
    ],
)
def test_structures_that_it_cannot_take_are_explained(calc, atoms, message):
    if not atoms.has("tags"):
        atoms.set_tags(1)
    with pytest.raises(InputError, match=message):
        calc.get_potential_energy(atoms)


def test_no_stress_and_a_warning_for_dynamics(calc, sets):
    atoms = sets[2][0].copy()
    atoms.calc = calc
    with pytest.raises(PropertyNotImplementedError, match="gives no stress"):
        atoms.get_stress()
    with pytest.warns(AseUqWarning, match="NVE"):
        VelocityVerlet(atoms, units.fs).run(2)


def test_loading_leaves_logging_random_state_and_the_screen_alone(checkpoint):
    script = f"""
import logging, random, numpy, torch
from ase_uq import GemNetOCPotential
def state():
    root = logging.getLogger()
    return (root.level, root.handlers[:], root.manager.disable, random.getstate(),
            numpy.random.get_state()[1].tobytes(), torch.get_rng_state().tolist())
before = state()
GemNetOCPotential({str(checkpoint)!r}, ema=False)
assert state() == before
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (process.returncode, process.stdout, process.stderr) == (0, "", "")


def test_old_layouts_numpy_scalars_and_lost_scale_files(checkpoint, calc, sets, tmp_path):
    def make_old(content):
        config = content["config"]
        config["model_attributes"] = config["model"] | {
            "scale_file": "configs/gone.pt",
            "use_pbc": False,
        }
        config["model"] = config["model_attributes"].pop("name")
        config["task"] = {"dataset": "trajectory_lmdb", "train_on_free_atoms": True}
        config["trainer"] = "forces"
        for name in ("outputs", "loss_functions", "evaluation_metrics"):
            del config[name]
        scales = content["normalizers"]
        content["normalizers"] = {"target": scales["energy"], "grad_target": scales["forces"]}
        content["state_dict"] = {f"module.module.{k}": v for k, v in content["state_dict"].items()}
        content["best_val_metric"] = np.float64(0.1)

    old = GemNetOCPotential(edited(checkpoint, tmp_path / "old.pt", make_old))
    assert old.free_atoms_only
    assert old.predict(sets[2][0]).energy == calc.potential.predict(sets[2][0]).energy


def test_a_checkpoint_cannot_run_or_name_code(checkpoint, tmp_path):
    with pytest.raises(InputError, match="plain values"):
        GemNetOCPotential(edited(checkpoint, tmp_path / "a.pt", lambda c: c.update(hook=print)))
    with pytest.raises(InputError, match=r"holds this\.Zen, not GemNet-OC"):
        GemNetOCPotential(
            edited(
                checkpoint,
                tmp_path / "b.pt",
                lambda c: c["config"]["model"].update(name="this.Zen"),
            )
        )
    with pytest.raises(InputError, match=r"nor one of the published .*GemNet-OC-S2EF-OC20-All"):
        GemNetOCPotential("GemNet")


def test_a_published_name_is_taken_from_the_cache(checkpoint, tmp_path, monkeypatch):
    from fairchem.core.models.model_registry import MODEL_REGISTRY

    name = "GemNet-OC-S2EF-OC20-All"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("requests.get", lambda *_, **__: pytest.fail("it tried to download"))
    (folder := tmp_path / "ase_uq/fairchem" / name).mkdir(parents=True)
    shutil.copy(checkpoint, folder / MODEL_REGISTRY.models[name].url.rpartition("/")[2])
    assert GemNetOCPotential(name, ema=False).name == name


def test_the_file_finds_its_weights_and_refuses_others(checkpoint, sets, tmp_path):
    (tmp_path / "here").mkdir()
    own = shutil.copy(checkpoint, tmp_path / "here/weights.pt")
    calc = UncertainCalculator(GemNetOCPotential(own, ema=False))
    calc.calibrate(sets[1][:24]).save(tmp_path / "here/model.uq")
    there = (tmp_path / "here").rename(tmp_path / "there")
    bar = calc.get_property("uncertainty", sets[2][0])
    assert (
        UncertainCalculator.load(there / "model.uq").get_property("uncertainty", sets[2][0]) == bar
    )
    edited(checkpoint, there / "weights.pt", lambda content: None)
    with pytest.raises(ModelFileError, match="other weights"):
        UncertainCalculator.load(there / "model.uq")
    (there / "weights.pt").unlink()
    with pytest.raises(ModelFileError, match="checkpoint="):
        UncertainCalculator.load(there / "model.uq")
    assert UncertainCalculator.load(there / "model.uq", checkpoint=checkpoint).calibrated


@pytest.mark.exhaustive
def test_active_learning_fine_tunes_it(calc, sets, tmp_path):
    pool = slabs(40, 3, "Ni")
    test = slabs(10, 4, "Ni")
    options = {"max_steps": 40, "learning_rate": 3e-3}
    learner = ActiveLearner(
        calc, calibration=sets[1][:30], directory=tmp_path, fit_options=options, seed=SEED
    )
    learner.learn_from_pool(pool, rounds=1, batch_size=24)
    tuned = learner.calculator
    assert force_mae(tuned.potential, test) < 0.9 * force_mae(calc.potential, test)
    assert energy_mae(tuned.potential, test) < energy_mae(calc.potential, test)
    assert (
        calc.get_property("uncertainty", test[0])
        == np.inf
        > tuned.get_property("uncertainty", test[0])
    )
    assert copy.deepcopy(tuned).get_potential_energy(test[1]) == tuned.get_potential_energy(test[1])


def test_a_corrected_potential_tunes_a_copy_of_it(calc, tmp_path):
    frames = slabs(12, 3, "Ni")
    test = slabs(10, 4, "Ni")
    base = calc.potential
    before = force_mae(base, test)
    potential = CorrectedPotential(base, seed=SEED).fit(frames, max_steps=120, learning_rate=3e-3)
    assert force_mae(potential, test) < before == pytest.approx(force_mae(base, test))
    UncertainCalculator(potential).calibrate(frames).save(tmp_path / "tuned.uq")
    again = UncertainCalculator.load(tmp_path / "tuned.uq").potential
    assert force_mae(again, test) == pytest.approx(force_mae(potential, test), rel=1e-4)


def test_the_commands_take_a_checkpoint(sets, tmp_path, monkeypatch, capsys):
    """The network is trained for longer than the others, so that it can meet the default guard."""
    checkpoint = make_checkpoint(tmp_path, sets[0], SMALL, epochs=25, seed=SEED)
    monkeypatch.chdir(tmp_path)
    ase.io.write("slabs.extxyz", sets[1][:30])
    assert main(["calibrate", str(checkpoint), "slabs.extxyz", "-o", "gemnet.uq"]) == 0
    assert re.search("reference structures +15\n", capsys.readouterr().out)
    results = UncertainCalculator.load("gemnet.uq").predict(sets[1][:30])
    surest = np.argmin([own.force_uncertainty[4:].max() for own in results])
    sets[1][surest].write("start.extxyz")

    def md(options):
        assert main(f"md gemnet.uq start.extxyz --steps 5 --json {options}".split()) == 0
        return json.loads(capsys.readouterr().out)

    found = md("--interval 1")
    assert (found["step"], found["stopped"]) == (5, False), found
    errors = [a.get_forces() - EMT().get_forces(a) for a in ase.io.read("md.extxyz", ":")]
    assert np.linalg.norm(errors, axis=2)[:, 4:].max() < 1
    assert "over the tolerance" in md("--tolerance 0.001 -o strict.extxyz")["reason"]


def test_the_example(checkpoint, sets, run_example):
    ase.io.write("slabs.extxyz", sets[1][:40])
    with pytest.warns(AseUqWarning):
        results = run_example("gemnet_oc.py", str(checkpoint), "slabs.extxyz")
    assert 0 < results["calc"].get_property("uncertainty") < 5


@pytest.mark.exhaustive
def test_the_full_size_architecture_runs(sets, tmp_path):
    potential = GemNetOCPotential(
        make_checkpoint(tmp_path, sets[0][:4], FULL_SIZE, epochs=0), ema=False
    )
    assert sum(weights.numel() for weights in potential.network.parameters()) == pytest.approx(
        38.9e6, rel=0.01
    )
    calc = UncertainCalculator(potential, alpha=0.5).calibrate(sets[1][:2], training=sets[0][:3])
    assert potential.latents(sets[2][0]).shape == (9, 256)
    assert np.isfinite(calc.get_property("force_uncertainty", sets[2][0])).all()


@pytest.mark.parametrize("version", ["2.24.0", None])
def test_a_wrong_or_missing_fairchem_gives_the_install_command(monkeypatch, version):
    real = metadata.version
    monkeypatch.setattr(metadata, "version", lambda name: version or real("not-installed"))
    with pytest.raises(ImportError, match=r'1\.10\.0.*pip install "\.\[gemnet\]"'):
        GemNetOCPotential("gemnet.pt")


def test_a_gpu_is_used_when_told_or_its_absence_named(checkpoint, calc, sets):
    if torch.cuda.is_available():
        forces = GemNetOCPotential(checkpoint, device="cuda", ema=False).predict(sets[2][0]).forces
        np.testing.assert_allclose(forces, calc.get_forces(sets[2][0]), atol=1e-3)
    else:
        with pytest.raises(InputError, match="sees 0 GPUs"):
            GemNetOCPotential(checkpoint, device="cuda")


def test_the_plain_torch_operations_match_loops():
    rng = np.random.default_rng(SEED)
    values = torch.tensor(rng.normal(size=(20, 3)))
    index = torch.tensor(np.sort(rng.choice([0, 1, 3], 20)))
    sums = torch.stack([values[index == row].sum(0) for row in range(5)])
    counts = torch.bincount(index, minlength=5)
    torch.testing.assert_close(extensions.segment_coo(values, index, dim_size=5), sums)
    torch.testing.assert_close(
        extensions.scatter(values, index, 0, dim_size=5, reduce="mean"),
        sums / counts.clamp(1)[:, None],
    )
    torch.testing.assert_close(
        extensions.segment_csr(values, torch.cat([counts[:1] * 0, counts.cumsum(0)])), sums
    )
    rows = rng.integers(5, size=30)
    columns = rng.integers(4, size=30)
    wanted = [3, 0, 3, 5]
    matrix = extensions.SparseTensor(
        torch.tensor(rows), torch.tensor(columns), torch.arange(30), (6, 4)
    )
    expected = sorted(
        (new, columns[e], e) for new, row in enumerate(wanted) for e in np.flatnonzero(rows == row)
    )
    assert torch.stack(matrix[torch.tensor(wanted)].coo(), 1).tolist() == [
        list(entry) for entry in expected
    ]


def test_the_installed_extensions_and_the_plain_operations_agree(calc, sets, monkeypatch):
    """This compares two implementations only where the compiled extensions are installed."""
    import_fairchem()
    if sys.modules["torch_scatter"].scatter is extensions.scatter:
        pytest.skip("torch_scatter is not installed, so there is nothing to compare with")
    compiled = calc.potential.predict_all(sets[2][:6])
    replaced = 0
    for module in [
        module for name, module in sys.modules.items() if name.startswith("fairchem.core")
    ]:
        for name in {"scatter", "segment_coo", "segment_csr", "SparseTensor"} & vars(module).keys():
            monkeypatch.setattr(module, name, getattr(extensions, name))
            replaced += 1
    assert replaced >= 7
    for plain, expected in zip(calc.potential.predict_all(sets[2][:6]), compiled, strict=True):
        for name in ("energy", "forces", "latents"):
            np.testing.assert_allclose(getattr(plain, name), getattr(expected, name), 0, 1e-5)
