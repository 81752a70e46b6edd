import gzip
import shutil

import ase.io
import numpy as np
import pytest
from ase import Atoms, units
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.constraints import FixAtoms
from helpers import SEED, with_labels

from ase_uq import InputError, read_dataset, split_isolated_atoms

KCAL = units.kcal / units.mol
WATER = """3
Properties=species:S:1:pos:R:3:{forces}:R:3 {info}
O 0.0 0.0 0.119 0.0 0.0 -0.5
H 0.0 0.763 -0.477 0.0 0.1 0.25
H 0.0 -0.763 -0.477 0.0 -0.1 0.25
"""


def water(path, info="energy=-14.2", forces="forces", edit=lambda text: text):
    path.write_bytes(edit(2 * WATER.format(info=info, forces=forces)).encode())
    return path


@pytest.mark.parametrize(
    ("name", "count", "energy", "options"),
    [
        ("nacl_dft_keys.xyz", 3, -21.27061945, {}),
        ("carbon_force_virial.xyz", 3, -632.106478, {}),
        ("solvent_xtb_keys.xyz", 6, -10.707211383396714, {}),
        ("ethanol_kcal_unlabelled.xyz", 3, -97079.92222178938 * KCAL, {"energy_unit": "kcal/mol"}),
        ("ethanol_md17.npz", 5, -97208.40600498248 * KCAL, {}),
        ("ethanol_sgdml_ccsd_t.npz", 5, -97089.07088252231 * KCAL, {}),
        ("aspirin_rmd17.npz", 5, -406273.7455991767 * KCAL, {}),
        ("ch3_on_cu.traj", 3, -134798.40117881057, {}),
        ("mptraj.db", 10, -73.4299391, {}),
        ("mptraj_converted.aselmdb", 3, -73.4299391, {}),
        (
            "qm9_schnetpack.db",
            20,
            -40.47893 * units.Ha,
            {"energy_key": "energy_U0", "energy_unit": "Ha"},
        ),
        ("ir_re_vasprun.xml", 1, -140.07469344, {}),
        ("gaas_OUTCAR.gz", 1, -27.04397986, {}),
        ("gaas_vasprun.xml.gz", 1, -27.04397986, {}),
    ],
)
def test_public_sample_files(data, name, count, energy, options):
    frames = read_dataset(data / "formats" / name, **options)
    assert len(frames) == count
    assert frames[0].get_potential_energy() == pytest.approx(energy, rel=1e-8)
    assert name.startswith("qm9") or frames[-1].get_forces().shape == (len(frames[-1]), 3)


def test_virial_free_energy_and_force_units(data):
    carbon = read_dataset(data / "formats/carbon_force_virial.xyz")[0]
    assert carbon.get_stress()[0] == pytest.approx(-17.67401361 / carbon.get_volume())
    vasp = read_dataset(data / "formats/ir_re_vasprun.xml")[0]
    assert vasp.get_potential_energy(force_consistent=True) == pytest.approx(
        -140.07481103, abs=1e-7
    )
    ethanol = read_dataset(data / "formats/ethanol_kcal_unlabelled.xyz", energy_unit="kcal/mol")[0]
    assert ethanol.get_forces()[0, 0] == pytest.approx(-32.31755688687498 * KCAL)


def test_an_energy_that_cannot_be_in_ev_is_refused(data):
    with pytest.raises(InputError, match=r"kcal/mol, not eV.*energy_unit"):
        read_dataset(data / "formats/ethanol_kcal_unlabelled.xyz")
    with pytest.raises(InputError, match="Hartree, not eV"):
        read_dataset(data / "formats/qm9_schnetpack.db", energy_key="energy_U0")


@pytest.mark.parametrize(
    ("energy", "forces"),
    [
        ("REF_energy", "REF_forces"),
        ("Energy", "force"),
        ("TotEnergy", "Forces"),
        ("energy_dft", "forces_dft"),
    ],
)
def test_usual_key_spellings(tmp_path, energy, forces):
    atoms = read_dataset(water(tmp_path / "w.xyz", f"{energy}=-14.2 kinetic_energy=1", forces))[1]
    assert (atoms.get_potential_energy(), atoms.get_forces()[0, 2]) == (-14.2, -0.5)


@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: "\ufeff" + text,
        lambda text: text.replace(" ", "\t"),
        lambda text: "\n" + text + "\n  \n",
        lambda text: text.replace("\n3\n", "\n\n3\n"),
        str.rstrip,
    ],
)
def test_files_as_editors_save_them(tmp_path, edit):
    frames = read_dataset(water(tmp_path / "w@300K.xyz", edit=edit))
    assert [(a.get_potential_energy(), a.get_forces()[2, 1]) for a in frames] == [(-14.2, -0.1)] * 2


@pytest.mark.parametrize(
    ("info", "edit", "message"),
    [
        ("energy=-14.2 REF_energy=-15", str, r"frame 0: .*more than one energy.*energy_key"),
        ("E=-14.2", str, r"frame 0: the energy label is missing \(keys found: forces, E\)"),
        ("energy=nan", str, "frame 0: the energy label is NaN"),
        ("energy=failed", str, "frame 0: the energy label is not a number"),
        ('energy=1 pbc="T T T"', str, "frame 0: .*periodic .* no cell"),
        (
            "energy=1",
            lambda text: text.replace("-0.763", "0.763"),
            "frame 0: atoms 1 and 2 overlap",
        ),
        ("energy=1", lambda text: text[:-40], "cannot be read"),
        ("energy=1", lambda text: text.replace("\n3\n", "\nthree\n"), "at frame 1.*atom count"),
        ("energy=1", lambda text: "", "holds no structures"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, info, edit, message):
    with pytest.raises(InputError, match=rf"w\.xyz.*{message}"):
        read_dataset(water(tmp_path / "w.xyz", info, edit=edit))


def test_a_key_settles_an_ambiguous_file_and_a_wrong_one_is_reported(tmp_path):
    path = water(tmp_path / "w.xyz", "energy=-14.2 free_energy=-14.3 REF_energy=-15")
    with pytest.raises(InputError, match="'forces' may belong to 'energy'"):
        read_dataset(path, energy_key="REF_energy")
    results = read_dataset(path, energy_key="REF_energy", forces_key="forces")[0].calc.results
    assert results.keys() == {"energy", "forces"}
    assert read_dataset(path, energy_key="energy")[0].calc.results["free_energy"] == -14.3
    with pytest.raises(InputError, match="forces label 'F' is missing"):
        read_dataset(path, energy_key="energy", forces_key="F")


def test_folders_several_files_and_gzip(tmp_path):
    (tmp_path / "run").mkdir()
    first = water(tmp_path / "a.xyz", "energy=1")
    with gzip.open(tmp_path / "run/b.extxyz.gz", "wb") as packed:
        packed.write(WATER.format(info="energy=2", forces="forces").encode())
    (tmp_path / "notes.txt").write_text("not data")
    shutil.copy(first, tmp_path / ".hidden.xyz")
    assert [a.get_potential_energy() for a in read_dataset(tmp_path)] == [1, 1, 2]
    assert [a.get_potential_energy() for a in read_dataset([tmp_path / "run", str(first)])] == [
        2,
        1,
        1,
    ]
    with pytest.raises(InputError, match="no such file"):
        read_dataset(tmp_path / "absent.xyz")


def test_fixed_atoms_keep_their_raw_forces(tmp_path):
    atoms = molecule("H2O")
    atoms.set_constraint(FixAtoms([0]))
    ase.io.write(tmp_path / "w.traj", with_labels(atoms, energy=1.0, forces=np.ones((3, 3))))
    frame = read_dataset(tmp_path / "w.traj")[0]
    assert frame.constraints
    assert frame.get_forces(apply_constraint=False).all()


def test_one_moving_structure_with_a_live_calculator_gives_distinct_frames():
    def frames():
        atoms = molecule("H2O")
        atoms.calc = EMT()
        for seed in range(3):
            atoms.rattle(0.05, seed=SEED + seed)
            yield atoms

    read = read_dataset(frames())
    energies = [atoms.get_potential_energy() for atoms in read]
    assert len(set(energies)) == 3
    assert energies == pytest.approx([EMT().get_potential_energy(atoms) for atoms in read])


@pytest.mark.parametrize("energy", ["TotEnergy", "Energy", "REF_energy"])
def test_the_free_energy_is_kept_beside_any_spelling(tmp_path, energy):
    atoms = read_dataset(water(tmp_path / "w.xyz", f"{energy}=-1 Free_Energy=-1.2 band_energy=7"))[
        0
    ]
    assert (atoms.calc.results["energy"], atoms.calc.results["free_energy"]) == (-1, -1.2)


def test_an_unknown_word_makes_a_label_only_in_a_pair(tmp_path):
    with pytest.raises(InputError, match="energy label is missing"):
        read_dataset(water(tmp_path / "w.xyz", "homo_energy=-7"))
    assert (
        read_dataset(water(tmp_path / "w.xyz", "my_energy=-7", "my_forces"))[0].get_forces().any()
    )
    path = water(tmp_path / "w.xyz", "dft_energy=-1 energy_xtb=-2", "forces_xtb")
    assert read_dataset(path, energy_key="dft_energy")[0].calc.results == {"energy": -1}


def test_a_stated_unit_outranks_the_option(tmp_path):
    files = [
        water(tmp_path / "a.xyz", "energy=1"),
        water(tmp_path / "b.xyz", "energy=1 energy_unit=eV"),
    ]
    with pytest.warns(UserWarning, match=r"b\.xyz.*state their unit \(eV\)"):
        frames = read_dataset(files, energy_unit="kcal/mol")
    assert [atoms.get_potential_energy() for atoms in frames] == [KCAL, KCAL, 1, 1]


def crystal(**info):
    return Atoms("Cu", cell=[2, 2, 2], pbc=True, info=info)


def test_labels_of_another_level_are_not_attached():
    atoms = crystal(energy_pbe=-7.0, free_energy=-7.01, energy_r2scan=-20.0)
    assert read_dataset([atoms], energy_key="energy_r2scan")[0].calc.results == {"energy": -20}
    atoms = crystal(energy=-7.0, stress=np.full(6, 0.1), REF_energy=-20.0)
    atoms.arrays |= {"forces": np.zeros((1, 3)), "REF_forces": np.ones((1, 3))}
    results = read_dataset([atoms], energy_key="REF_energy")[0].calc.results
    assert (sorted(results), results["forces"].sum()) == (["energy", "forces"], 3)


def test_a_unit_that_is_named_after_its_label_counts():
    atoms = crystal(REF_energy=-0.25, REF_energy_unit="Ry", virial=np.eye(3), virial_unit="Hartree")
    for frame in (once := read_dataset([atoms]))[0], read_dataset(once)[0]:
        assert frame.get_potential_energy() == pytest.approx(-0.25 * units.Ry)
        assert frame.get_stress()[0] == pytest.approx(-units.Hartree / 8)
    atoms = crystal(energy=-1.0, virial_stress=np.full(6, 2.0), stress_unit="GPa")
    stress = read_dataset([atoms], stress_key="virial_stress")[0].get_stress()
    assert stress == pytest.approx(np.full(6, 2 * units.GPa))


def test_an_npz_in_atomic_units_is_refused(tmp_path):
    arrays = {"R": [[[0, 0, 0], [0, 0, 1.4]]], "z": [1, 1], "E": [-1.0], "e_unit": "Hartree"}
    np.savez(tmp_path / "h2.npz", r_unit="a.u.", **arrays)
    with pytest.raises(InputError, match="convert them to Å"):
        read_dataset(tmp_path / "h2.npz")


def test_an_isolated_atom_without_weight_is_no_reference():
    given = ({"energy": -13.6}, {"energy": 0.0, "config_energy_weight": 0.0})
    frames = read_dataset([Atoms("H", info=info) for info in given])
    assert split_isolated_atoms(frames)[1] == {"H": -13.6}


def test_a_dump_that_calls_copper_carbon_is_refused(tmp_path):
    head = "ITEM: TIMESTEP\n0\nITEM: NUMBER OF ATOMS\n1\nITEM: BOX BOUNDS pp pp pp\n"
    (path := tmp_path / "md.dump").write_text(
        head + 3 * "0 3\n" + "ITEM: ATOMS id element x y z\n1 C 0 0 0\n"
    )
    with pytest.raises(InputError, match="dump_modify"):
        read_dataset(path, require_labels=False, elements=["Cu"])
