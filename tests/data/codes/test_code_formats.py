"""The files that DFT codes really write, whole and cut short."""

import gzip
import shutil
import warnings

import numpy as np
import pytest
from ase import units

from ase_uq import AseUqWarning, GMPPotential, InputError, read_dataset
from ase_uq.data.units import in_ase_units

HA = units.Hartree
AU = units.Hartree / units.Bohr
pytestmark = pytest.mark.filterwarnings("ignore:.*keep it, not")


@pytest.mark.parametrize(
    ("name", "energies", "force"),
    [
        ("qe-hybrid.pwo", [-146.9415], (0, 0, 0.0005 * AU)),
        ("qe-runs", [-146.9415, -145.5809], None),
        ("qe-note-on-positions.pwo", [-145.5809], None),
        ("lowercase-properties.xyz", [-6], (0.01, 0.02, 0.03)),
        ("units-with-hyphen.xyz", [-6.80285], (0.51422, 1.02844, 1.54266)),
        ("force-unit-per-bohr.xyz", [-6.80285], (0.51422, 1.02844, 1.54266)),
        ("n2p2-ev/input.data", [-6], (0.01, 0.02, 0.03)),
        ("gaussian-two-jobs.log", [-75.7 * HA, -75.68 * HA], (0.02 * AU, 0, 0)),
        ("aluminium.castep", [-220.15], (0, 0, 0.05)),
        ("OUTCAR.machine-learning", [-6], (0.01, 0.02, 0.03)),
        ("OUTCAR.dispersion-columns", [-6], None),
        ("OUTCAR.sparse-forces", [-6, -6.2], None),
        ("deepmd", [-6], None),
    ],
)
def test_energies_and_forces(cases, name, energies, force, tmp_path):
    sources = [cases / name]
    if sources[0].is_file():  # also compressed, in a folder, and under a name that says little
        sources.append(tmp_path)
        renamed = name if name.endswith(".xyz") else "job-17.txt"
        (tmp_path / f"{renamed}.gz").write_bytes(
            gzip.compress(sources[0].read_bytes().replace(b"\n", b"\r\n"))
        )
    for source in sources:
        frames = read_dataset(source)
        assert [a.get_potential_energy() for a in frames] == pytest.approx(energies, rel=1e-5)
        assert force is None or frames[0].get_forces()[0] == pytest.approx(
            force, rel=1e-4, abs=1e-9
        )
        assert read_dataset(frames)[0].get_forces() == pytest.approx(frames[0].get_forces())


@pytest.mark.parametrize(
    ("name", "stress"),
    [
        ("lowercase-lattice.xyz", -np.array([1, 2, 3, 0, 0, 0]) / 46.656),
        ("stress-unit-gpa.xyz", [0.012483] * 3 + [0] * 3),
        ("stress-plural.xyz", [0.01, 0.02, 0.03, 0, 0, 0]),
        ("stress-six.xyz", [0.01, 0.02, 0.03, 0.004, 0.005, 0.006]),
        ("stress-and-virial-rounded.xyz", [0.01235] * 3 + [0] * 3),
    ],
)
def test_stresses(cases, name, stress):
    assert read_dataset(read_dataset(cases / name))[0].get_stress() == pytest.approx(
        stress, rel=1e-3
    )


def test_units_are_converted_once(cases, data):
    assert read_dataset(cases / "qe-runs/a", energy_unit="Ry")[
        0
    ].get_potential_energy() == pytest.approx(-146.9415)
    assert read_dataset(cases / "n2p2-ev/input.data")[0].cell[0, 0] == pytest.approx(3.6)
    assert len(read_dataset(data / "periodic/li3ps4_a.extxyz.gz")) == 301
    for spelling in (
        "kcal/mol/Ang",
        "kcal mol^-1 Å^-1",
        "kcal/(mol*Angstrom)",
        "kcal per mol per A",
    ):
        assert in_ase_units("forces", spelling) == pytest.approx(0.0433641)
    assert in_ase_units("stress", "Ry/bohr**3") == pytest.approx(14710.5 * units.GPa, rel=1e-5)
    with pytest.raises(InputError, match="unknown unit of the forces"):
        in_ase_units("forces", "GPa")


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("qe-unconverged.pwo", "SCF did not converge"),
        ("types-only.dump", "names no elements"),
        ("mtp.cfg", "MTP.*Convert"),
        ("pymatgen.json", "pymatgen.*Convert"),
        ("two-heads.extxyz", "the head is"),
        ("cp2k/water-frc-1.xyz", "CP2K's forces"),
    ],
)
def test_a_refusal_names_the_cause(cases, name, cause):
    with pytest.raises(InputError, match=cause):
        read_dataset(cases / name)


def test_doubts_are_said(cases, tmp_path):
    with pytest.warns(AseUqWarning, match="input orientation"):
        assert "forces" not in read_dataset(cases / "gaussian-standard-only.log")[0].calc.results
    with pytest.warns(AseUqWarning, match="did not converge"):
        read_dataset([cases / "gaussian-unconverged.log", cases / "gaussian-radical.log"])
    two_states = read_dataset([cases / "gaussian-anion.log", cases / "gaussian-radical.log"])
    assert len(GMPPotential().fit(two_states, max_steps=1).optional_parts()["states"]) == 2
    for name in ("mtp.cfg", "qe-hybrid.pwo", "copper.data"):
        shutil.copy(cases / name, tmp_path)
    with pytest.warns(AseUqWarning, match="left out 1 files.*MTP"):
        assert len(read_dataset(tmp_path)) == 1


@pytest.mark.parametrize(
    "name",
    [
        "OUTCAR.sparse-forces",
        "OUTCAR.version-5.2",
        "gaussian-two-jobs.log",
        "qe-hybrid.pwo",
        "aluminium.castep",
        "castep-lst.castep",
        "aims-md.out",
    ],
)
def test_a_file_cut_anywhere_gives_only_whole_steps(cases, name, tmp_path):
    text = (cases / name).read_text()
    whole = read_dataset(cases / name)
    for size in range(200, len(text), 53):
        (tmp_path / name).write_text(text[:size])
        with warnings.catch_warnings(action="ignore"):
            frames = read_dataset(tmp_path / name, on_error=lambda *_: None)
        for own, expected in zip(frames, whole, strict=False):
            assert own.get_potential_energy() == expected.get_potential_energy()
            np.testing.assert_array_equal(own.positions, expected.positions)
            np.testing.assert_array_equal(own.get_forces(), expected.get_forces())


def orca_step(length, energy, remark=""):
    return f"""CARTESIAN COORDINATES (ANGSTROEM)
---------------------------------
  O      0.000000    0.000000    0.000000
  H      {length}    0.000000    0.000000

 Total Charge           Charge          ....   -1
 Multiplicity           Mult            ....    1
FINAL SINGLE POINT ENERGY       {energy}{remark}
CARTESIAN GRADIENT
------------------

   1   O   :   -0.020000000    0.000000000    0.000000000
   2   H   :    0.020000000    0.000000000    0.000000000

RMS gradient                       ...    0.0115
"""


def test_orca_keeps_the_whole_steps_of_a_killed_relaxation(tmp_path):
    steps = [
        orca_step(1.0, -75.7),
        orca_step(1.1, -75.6, " (Wavefunction not fully converged!)"),
        orca_step(1.2, -75.5)[:-130],
    ]
    (tmp_path / "job.out").write_text("  * O   R   C   A *\n" + "".join(steps))
    (tmp_path / "job.xyz").write_text("1\nCoordinates from ORCA-job job\nH 0 0 0\n")
    with pytest.warns(AseUqWarning, match="cut short"):
        frames = read_dataset(tmp_path, accept_labels=True)
    assert [(a.info["charge"], a.info["converged"]) for a in frames] == [(-1, True), (-1, False)]
    assert (frames[1].get_potential_energy(), frames[1].get_forces()[0, 0]) == pytest.approx(
        (-75.6 * HA, 0.02 * AU)
    )


def test_fhi_aims_without_its_last_lines(tmp_path):
    (tmp_path / "run.out").write_text("""          Invoking FHI-aims ...
  | Number of atoms                   :        2
  | Number of spin channels           :        1
  | Number of Kohn-Sham states (occupied + empty):        4
  The structure contains        2 atoms,  and a total of          2.000 electrons.
  Charged system requested: Charge =    1.000000.
  Input geometry:
  | No unit cell requested.
  | Atomic structure:
  |       Atom                x [A]            y [A]            z [A]
  |    1: Species H             0.00000000        0.00000000        0.00000000
  |    2: Species H             1.00000000        0.00000000        0.00000000
  Convergence:    q app. |  density  | eigen (eV) | Etot (eV) |
          Begin self-consistency loop: Initialization.
          Begin self-consistency iteration #    1
  Self-consistency cycle converged.
  Energy and forces in a compact form:
  | Total energy uncorrected      :         -0.160000000000000E+02 eV
  | Total energy corrected        :         -0.160000000000000E+02 eV  <-- do not rely on this value
  | Electronic free energy        :         -0.160000000000000E+02 eV
  Total atomic forces (unitary forces cleaned) [eV/Ang]:
  |    1         -0.500000000000000E+00    0.000000000000000E+00    0.000000000000000E+00
  |    2    0.500000000000000E+00    0.000000000000000E+00    0.000000000000000E+00
""")
    with pytest.warns(AseUqWarning, match="cut short"):
        (atoms,) = read_dataset(tmp_path)
    assert (atoms.get_potential_energy(), atoms.get_forces()[1, 0], atoms.info["charge"]) == (
        -16,
        0.5,
        1,
    )
