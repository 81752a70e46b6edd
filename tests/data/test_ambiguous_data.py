"""Unconverged VASP steps, mixed levels of theory, and binary files that were compressed."""

import gzip
import itertools
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED, labelled, with_labels

from ase_uq import AseUqWarning, InputError, read_dataset, split_isolated_atoms
from ase_uq.data.theory import mixture


def edited(data, name, tmp_path, edit):
    content = (data / "formats" / name).read_bytes()
    text = (gzip.decompress(content) if name.endswith(".gz") else content).decode()
    path = tmp_path / name.removesuffix(".gz")
    path.write_bytes(edit(text).encode())
    return path


def outcar_that_gave_up(text):
    text = re.sub(r"NELM( *)=( *)200", r"NELM\1=\g<2>12", text)
    return text.replace("because EDIFF is reached", "EDIFF was not reached (unconverged)")


@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("ir_re_vasprun.xml", lambda text: text.replace('"NELM">    60', '"NELM">    22')),
        ("gaas_OUTCAR.gz", outcar_that_gave_up),
    ],
)
def test_an_unconverged_vasp_step_is_reported(data, tmp_path, name, edit):
    assert read_dataset(data / "formats" / name)[0].info["converged"] is True
    sources = [edited(data, name, tmp_path, edit), data / "formats" / name]
    with pytest.warns(AseUqWarning, match="frame 0 did not converge.*left out"):
        assert [atoms.info["converged"] for atoms in read_dataset(sources)] == [True]
    assert len(read_dataset(sources, accept_labels=True)) == 2


@pytest.mark.parametrize("name", ["ir_re_vasprun.xml", "gaas_OUTCAR.gz"])
def test_vasp_files_as_windows_and_killed_jobs_leave_them(data, tmp_path, name):
    energy = read_dataset(data / "formats" / name)[0].get_potential_energy()
    path = edited(data, name, tmp_path, lambda text: "\ufeff" + text.replace("\n", "\r\n") + "\r\n")
    assert read_dataset(path)[0].get_potential_energy() == energy
    path = edited(data, name, tmp_path, lambda text: re.split("<scstep>|Iteration", text)[0])
    with pytest.raises(InputError, match="ends before its first ionic step"):
        read_dataset(path)


def test_the_whole_steps_of_a_killed_vasp_run_are_kept(data, tmp_path):
    def second_step_begun(text):
        return text[: text.index("</calculation>")] + "</calculation>\n<calculation>\n<scstep>\n"

    with pytest.warns(AseUqWarning, match="cut short, and holds 1 whole"):
        assert (
            len(read_dataset(edited(data, "ir_re_vasprun.xml", tmp_path, second_step_begun))) == 1
        )


def test_two_stated_functionals_are_refused_until_one_is_chosen(data):
    names = ("gaas_OUTCAR.gz", "gaas_vasprun.xml.gz", "ir_re_vasprun.xml")
    files = [data / "formats" / name for name in names]
    with pytest.raises(InputError, match=r"R2SCAN in 2, RPBE in 1.*--theory"):
        read_dataset(files)
    assert [len(read_dataset(files, theory=own)) for own in ("r2scan", "RPBE", "any")] == [2, 1, 3]
    with pytest.raises(InputError, match="levels found: r2scan, rpbe"):
        read_dataset(files, theory="B3LYP")


def test_dft_beside_coupled_cluster_is_found_from_the_energies(data):
    files = [data / "formats" / name for name in ("ethanol_md17.npz", "ethanol_sgdml_ccsd_t.npz")]
    with pytest.raises(InputError, match=r"two levels of theory.*C2H6O.*theory='any'"):
        read_dataset(files)


def test_a_shift_of_like_structures_is_a_mix_and_two_phases_are_not():
    def frames(lattice_constant, shift, seeds):
        for seed in seeds:
            atoms = bulk("Cu", a=lattice_constant, cubic=True)
            atoms.rattle(0.02, seed=SEED + seed)
            yield labelled(atoms, EMT(), energy=EMT().get_potential_energy(atoms) + shift)

    usual = list(frames(3.6, 0, range(10)))
    assert len(read_dataset([*usual, *frames(4.0, 0, range(10, 20))])) == 20
    with pytest.raises(InputError, match="two groups"):
        read_dataset([*usual, *frames(3.6, 1.0, range(10, 20))])
    with pytest.raises(InputError, match="an atom off the others"):
        read_dataset([*usual, *(with_labels(a * (2, 1, 1), energy=-9000.0) for a in usual[:4])])


def test_a_gap_by_chance_among_many_small_groups_is_no_mix():
    rng = np.random.default_rng(SEED)
    frames = []
    for pair in itertools.combinations(range(21, 51), 2):
        atoms = Atoms(pair, [(0, 0, 0), (0, 0, 2.4)])
        frames += [with_labels(atoms, energy=energy) for energy in rng.uniform(0, 1, 6)]
    assert mixture(frames) is None
    for atoms in frames[::2]:
        atoms.calc.results["energy"] += 30
    assert "two groups" in mixture(frames)


@pytest.mark.parametrize("suffix", ["traj", "db"])
def test_compressed_binary_files(alloy_sets, tmp_path, suffix):
    ase.io.write(plain := tmp_path / f"a.{suffix}", alloy_sets[0][:3])
    (packed := tmp_path / f"b.{suffix}.gz").write_bytes(gzip.compress(plain.read_bytes()))
    np.testing.assert_array_equal(
        read_dataset(packed)[2].get_forces(), alloy_sets[0][2].get_forces()
    )


def test_isolated_atoms_give_reference_energies(data):
    frames, energies = split_isolated_atoms(read_dataset(data / "formats/solvent_xtb_keys.xyz"))
    assert energies["H"] == pytest.approx(-10.707211383396714)
    assert min(map(len, frames)) > 1


def test_a_tree_of_vasp_jobs_with_links_restarts_and_a_dead_one(data, tmp_path):
    for name in ("runs/dead", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    for name, source in {
        "runs/linked": tmp_path / "elsewhere",
        "elsewhere/loop": tmp_path / "runs",
        "elsewhere/vasprun.xml.relax1.gz": data / "formats/gaas_vasprun.xml.gz",
        "elsewhere/OUTCAR.relax1.gz": data / "formats/gaas_OUTCAR.gz",
        "elsewhere/OUTCAR.relax2.gz": data / "formats/gaas_OUTCAR.gz",
    }.items():
        (tmp_path / name).symlink_to(source.resolve())
    (tmp_path / "runs/dead/vasprun.xml").write_text("<modeling>")
    with pytest.warns(AseUqWarning, match="left out: .*dead"):
        assert len(read_dataset(tmp_path / "runs")) == 2


def test_a_level_may_be_stated_under_several_keys(alloy_sets):
    frames = read_dataset(alloy_sets[0][:3])
    keys = [{"xc": "PBE", "basis": "SVP"}, {"functional": "SCAN"}, {"xc": "pbe", "basis": "TZVP"}]
    for atoms, own in zip(frames, keys, strict=True):
        atoms.info = own
    with pytest.raises(InputError, match="PBE in 1, SCAN in 1"):
        read_dataset(frames[:2])
    assert len(read_dataset(frames, theory="PBE/TZVP")) == 1
