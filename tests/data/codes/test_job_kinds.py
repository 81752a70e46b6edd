"""The energy that belongs to the forces, in the outputs of ordinary jobs."""

import logging
import re
import shutil

import numpy as np
import pytest
from ase import units

from ase_uq import AseUqWarning, GMPPotential, InputError, read_dataset

HA = units.Hartree
AU = units.Hartree / units.Bohr
ON_F = (1.02844, 0, 0)
ON_FE = (0.51422, 0, 0)
IRON_OXIDE = -3809.594
STRESS = -np.array([0.006242, 0.012483, 0.018725, 0.003121, 0, 0])
STEPS = {"energies": [-210, -210.06, -210.07], "z forces": [0.9, 0.3, 0.01]}
ROWS = {
    "castep-dispersion.castep": {"energies": [-210.5], "free_energy": -210.5},
    "castep-dispersion-metal.castep": {"energies": [-210.6], "free_energy": -210.7},
    "castep-transition-state.castep": {"energies": [-209.5], "z": 2.5, "z forces": [0.001]},
    "castep-tpsd.castep": STEPS,
    "castep-damped-md.castep": STEPS,
    "castep-fixed-atom.castep": {"force": (0, 0, 0.4)},
    "gaussian-counterpoise.log": {"energies": [-200.808 * HA], "force": ON_F},
    "gaussian-oniom.log": {"energies": [-100.51 * HA], "charge": 0, "multiplicity": 1},
    "gaussian-eom-ccsd.log": {"energies": [-99.85 * HA]},
    "gaussian-mp3.log": {"energies": [-100.21 * HA]},
    "gaussian-09-ccsd.log": {"energies": [-100.22 * HA]},
    "gaussian-windows.out": {"energies": [-100.4 * HA], "force": ON_F},
    "gaussian-dummy-atom.log": {"energies": [-100.4 * HA], "force": ON_F, "formula": "FH"},
    "gaussian-wide-forces.log": {"force": (0, -1000.5 * AU, 0)},
    "orca-mp2-gradient.out": {"energies": [-100.2 * HA], "force": ON_F},
    "orca-constraint.out": {"energies": [-100.4 * HA], "force": ON_F},
    "orca-dummy-atom.out": {"energies": [-100.4 * HA], "formula": "FH"},
    "cp2k-stress.out": {"stress": STRESS, "periodic": True},
    "cp2k-charged-molecule.out": {"periodic": False, "charge": 2},
    "cp2k-kind-names.out": {"energies": [IRON_OXIDE], "force": ON_FE, "formula": "FeO"},
    "cp2k-no-forces.out": {"energies": [IRON_OXIDE], "force": None},
    "cp2k-md-cell-in-log": {
        "energies": [IRON_OXIDE, -139.999 * HA],
        "volume": 125,
        "periodic": True,
    },
    "cp2k-md-kinds": {"energies": [IRON_OXIDE, -139.999 * HA], "force": ON_FE, "formula": "FeO"},
    "OUTCAR.charged": {"charge": 1},
    "OUTCAR.neutral": {"charge": 0},
    "OUTCAR.version-4": {
        "energies": [-6],
        "force": (0.01, 0.02, 0.03),
        "stress": STRESS * [1, 1, 1, 0, 0, 0],
    },
    "qe-units-set-to-alat.pwo": {"energies": [-136.0569], "z forces": [0.025711]},
    "qe-makov-payne.pwo": {"energies": [-136.0569]},
    "energy-then-hartree.xyz": {"energies": [-31.8373]},
    "energy-then-mev.xyz": {"energies": [-1.17]},
    "units-key.xyz": {"energies": [-31.8373]},
    "aims-md.out": {"energies": [-31.6, -31.65, -31.62], "all z": [0.7, 0.74, 0.8]},
    "castep-lst.castep": {
        "energies": [-210, -210.2, -209.4, -209.5],
        "all z": [2.2, 2.8, 2.45, 2.5],
        "z forces": [0.03, -0.02, 0.1, 0.001],
    },
    "vasprun-xenon.xml": {"formula": "Xe2"},
    "vasprun-zirconium.xml": {"formula": "Zr2", "energies": [-14]},
    "vasprun-born-charges.xml": {"energies": [-10.85]},
    "gaussian-no-leading-zero.log": {"energies": [-100.4 * HA], "force": ON_F, "formula": "FH"},
    "OUTCAR.version-5.2": {"energies": [-6], "force": (0.01, 0.02, 0.03)},
    "OUTCAR.scan": {"xc_functional": "SCAN"},
    "OUTCAR.d3-stated-late": {"xc_functional": "PBE+vdW"},
}
REFUSED = {
    "n2p2-argon": "Give energy_unit=",
    "orca-embedded.out": r"embedding centres .*\(Na>\)",
    "orca-miniprint.out": "prints no coordinates",
    "abinit": "ABINIT.*Convert",
    "other-code.out": "not recognised.*VASP.*ORCA",
    "aims-scgw.out": "self-consistent GW",
    "gaussian-cis-d.log": r"CIS\(D\)",
    "vasprun-mbj.xml": "MBJ, a potential with no energy functional",
    "static-and-bands/bands/vasprun.xml": r"not self-consistent \(ICHARG = 11",
    "shared-site.cif": "Cu 0.75 and Au 0.25.*Order it",
    "part-filled-site.cif": "H1 has H 0.05",
    "gaussian-two-methods": "more than one level.*B3LYP.*HF",
    "qe-two-functionals": "more than one level.*PBE .*PBEsol",
}


def facts(frames):
    first = frames[0]
    results = frames[0].calc.results
    found = {"energies": [atoms.get_potential_energy() for atoms in frames], "z": first[1].z}
    found |= {
        "formula": str(first.symbols),
        "periodic": first.pbc.all(),
        "volume": first.cell.volume,
    }
    found["all z"] = [atoms[1].z for atoms in frames]
    if "forces" in results:
        found["z forces"] = [atoms.calc.results["forces"][0, 2] for atoms in frames]
    return found | first.info | results | {"force": results.get("forces", [None])[0]}


@pytest.mark.parametrize("name", ROWS)
def test_each_output_gives_its_right_values(saved, name):
    found = facts(read_dataset(saved(name)))
    for key, expected in ROWS[name].items():
        exact = expected is None or isinstance(expected, str)
        assert found[key] == (expected if exact else pytest.approx(expected, 1e-6, 1e-5)), key


@pytest.mark.parametrize("name", REFUSED)
def test_each_refusal_names_its_cause(saved, name):
    with pytest.raises(InputError, match=REFUSED[name]):
        read_dataset(saved(name))


def test_the_given_unit_settles_a_file_without_bonds(saved):
    for unit, energy, length in (("eV", -0.34, 5.3), ("Hartree", -0.34 * HA, 5.3 * units.Bohr)):
        (atoms,) = read_dataset(saved("n2p2-argon"), energy_unit=unit)
        assert (atoms.get_potential_energy(), atoms.cell[0, 0]) == pytest.approx((energy, length))
        assert atoms.get_forces()[0, 0] == pytest.approx(-0.012 * (1 if unit == "eV" else AU))


def test_a_run_for_bands_is_left_out_of_a_folder(saved):
    with pytest.warns(AseUqWarning, match="ICHARG = 11"):
        (atoms,) = read_dataset(saved("static-and-bands"))
    assert atoms.get_potential_energy() == pytest.approx(-10.85)


@pytest.mark.parametrize(
    ("name", "pairs", "converged"),
    [
        ("qe-need-not-converge.pwo", (), [False]),
        ("qe-need-not-converge.pwo", ("0.25000000", "0.00000009"), [True]),
        ("vasprun-born-charges.xml", ('NELM"> 20', 'NELM"> 6'), [False]),
        (
            "castep-lst.castep",
            ("(?=Final energy =  -209.40)", " max. SCF cycles performed\n"),
            [True, True, False, True],
        ),
    ],
)
def test_each_step_says_whether_it_converged(changed, name, pairs, converged):
    frames = changed(name, *pairs, accept_labels=True)
    assert [atoms.info["converged"] for atoms in frames] == converged


def test_cp2ks_log_tells_which_steps_of_a_trajectory_converged(cases, tmp_path):
    folder = shutil.copytree(cases / "cp2k-md-cell-in-log", tmp_path / "run")
    energy = " ENERGY| Total FORCE_EVAL ( QS ) energy [a.u.]:  {:.15f}\n"
    with (folder / "run.out").open("a") as log:
        log.write(
            energy.format(-140) + " *** SCF run NOT converged ***\n" + energy.format(-139.999)
        )
    with pytest.warns(AseUqWarning, match="frame 1 did not converge"):
        (atoms,) = read_dataset(folder)
    assert atoms.get_potential_energy() == pytest.approx(IRON_OXIDE)


def test_a_search_gives_a_geometry_the_energy_that_it_reports(changed):
    later = "(?<=-209.4000000000     eV\n)", "Final energy =  -209.4100000000     eV\n"
    assert changed("castep-lst.castep", *later)[2].get_potential_energy() == -209.4


def test_the_charge_of_a_cell_reaches_the_model(data):
    frames = read_dataset([data / "cases/OUTCAR.charged", data / "cases/OUTCAR.neutral"])
    assert GMPPotential().fit(frames, max_steps=2).optional_parts()["states"] == [
        "charge 0 with multiplicity 1",
        "charge 1 with multiplicity 1",
    ]
    for name in ("gaas_OUTCAR.gz", "gaas_vasprun.xml.gz"):
        assert read_dataset(data / "formats" / name)[0].info["charge"] == 0


@pytest.mark.parametrize(
    ("name", "pairs", "hartrees"),
    [
        ("gaussian-counterpoise.log", ("Counterpoise corr", "Counterpoise: corr"), -200.808),
        ("gaussian-mp3.log", (" E2 =.*\n", "", r"21000000D\+03", "21000000E+03"), -100.21),
        ("gaussian-mp3.log", (" E3=.*", " E2(B2PLYP) = -0.1D+00 E(B2PLYP) = -0.1003D+03"), -100.3),
        ("gaussian-windows.out", ("Entering Link.*", "Copyright (c) 2009, Gaussian, Inc."), -100.4),
        ("gaussian-windows.out", ("B3LYP", "SomeNewFunctional"), -100.4),
    ],
)
def test_other_versions_and_methods(changed, name, pairs, hartrees):
    assert changed(name, *pairs)[0].get_potential_energy() == pytest.approx(hartrees * HA)


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("gaussian-eom-ccsd.log", "EOM-CCSD", "ADC2", r"E\(ADC2\)"),
        ("gaussian-mp3.log", " Charge", " #p CASSCF(2,2)/6-31G force\n Charge", "CASSCF"),
        ("gaussian-dummy-atom.log", " -1  ", "  0  ", "ghost atoms"),
        ("orca-constraint.out", "POINT ENERGY", "POINT ENERGY (QM/MM)", "QM/MM"),
        ("castep-dispersion.castep", "Dispersion corrected", "Solvent corrected", "Solvent corr"),
        ("qe-makov-payne.pwo", r"Total\+Makov-Payne", "Total+Martyna", "Martyna"),
        ("cp2k-stress.out", r"\( QS \)", "( QMMM )", "QMMM"),
        ("OUTCAR.neutral", "   ISPIN", "   ICHARG =  12\n   ISPIN", "not self-consistent"),
        ("OUTCAR.neutral", "   ISPIN", "   IALGO  =  2\n   ISPIN", "not self-consistent"),
        ("OUTCAR.scan", "SCAN", "MBJ", "no energy functional"),
        ("qe-two-functionals/pbe.pwo", "= PBE", "= TB09", "no energy functional"),
        ("qe-two-functionals/pbe.pwo", "!.*", "  Band Structure Calculation", "not self-cons"),
        ("aims-md.out", "xc pbe", "xc libxc MGGA_X_TB09+LDA_C_PW", "no energy functional"),
        ("orca-constraint.out", r"A \*\n", "A *\n|  1> ! PBE NoIter\n", "not self-consistent"),
        ("OUTCAR.neutral", "   ISPIN", "   ALGO = ACFDT\n   ISPIN", "ACFDT"),
    ],
)
def test_what_may_change_the_energy_is_refused_by_name(changed, name, old, new, cause):
    with pytest.raises(InputError, match=cause):
        changed(name, old, new)


def test_steps_whose_energies_and_forces_disagree_are_refused(changed):
    spoilt = "castep-tpsd.castep", "-210.06", "-210.46", "-210.07", "-210.97"
    with pytest.raises(InputError, match="energies and forces disagree"):
        changed(*spoilt)
    assert len(changed(*spoilt, accept_labels=True)) == 3


def test_a_moving_cell_is_not_taken_from_the_log(data, tmp_path):
    folder = shutil.copytree(data / "cases/cp2k-md-cell-in-log", tmp_path / "run")
    (folder / "run.out").write_text((folder / "run.out").read_text().replace("NVT", "NPT_I"))
    with pytest.raises(InputError, match="its cell moves"):
        read_dataset(folder)


@pytest.mark.filterwarnings("ignore::ase_uq.AseUqWarning")
@pytest.mark.parametrize("name", [name for name in ROWS if "-md-" not in name])
def test_a_damaged_file_never_shows_a_parsers_error(data, tmp_path, name):
    lines = (data / "cases" / name).read_text().splitlines(keepends=True)
    messages = []
    for index in range(0, len(lines), 1 + len(lines) // 25):
        (tmp_path / name).write_text("".join([*lines[:index], " ??\n", *lines[index + 1 :]]))
        read_dataset(tmp_path / name, on_error=lambda error, _: messages.append(str(error)))
    assert not [text for text in messages if re.search(r"\w+Error|could not|invalid literal", text)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "energies"),
    [
        ("gaussian-windows.out", "scfenergies"),
        ("gaussian-mp3.log", "mpenergies"),
        ("gaussian-09-ccsd.log", "ccenergies"),
        ("gaussian-dummy-atom.log", "scfenergies"),
    ],
)
def test_cclib_reads_the_same(data, name, energies):
    from cclib.parser import Gaussian

    theirs = Gaussian(str(data / "cases" / name), loglevel=logging.ERROR).parse()
    (atoms,) = read_dataset(data / "cases" / name)
    assert atoms.get_potential_energy() == pytest.approx(
        np.ravel(getattr(theirs, energies))[-1], rel=1e-6
    )
    assert atoms.get_forces() == pytest.approx(theirs.grads[-1] * AU)
