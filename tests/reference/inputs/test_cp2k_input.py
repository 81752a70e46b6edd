"""What a job keeps of a CP2K input, what it changes, and what is refused. No program runs."""

import numpy as np
import pytest
from ase import Atoms, units
from ase.build import bulk, fcc111, molecule

from ase_uq.errors import AseUqWarning, InputError
from ase_uq.reference.inputs.codes import read_input
from ase_uq.reference.inputs.cp2k_sections import parse
from ase_uq.reference.inputs.oracle import input_oracle

NICKEL_OXIDE = """\
! Antiferromagnetic NiO, relaxed with PBE+U
@SET name nio
@set CUTOFF 600
@SET RESTARTED 0
&global
  project_name ${name}   # the files' prefix
  run_type cell_opt
  iolevel low
  walltime 23:50:00
&end global
@IF ${RESTARTED}
  &NO_SUCH_SECTION ${undefined}
@ENDIF
&ext_restart
  restart_file_name ${name}-1.restart
&end
&motion
  &constraint
    &fixed_atoms
      list 1..2
    &end
  &end
&end motion
&force_eval
  method Quickstep
  stress_tensor diagonal_analytical
  &dft
    basis_set_file_name BASIS_MOLOPT
    wfn_restart_file_name $name-RESTART.wfn
    lsd
    a_future_keyword [eV] 1.5
    &mgrid
      cutoff ${CUTOFF}
      rel_cutoff ${REL-60}
    &end mgrid
    &kpoints
      scheme monkhorst-pack 4 4 \\
         2
      symmetry on
    &end kpoints
    &scf
      scf_guess restart
      added_mos 10
      ignore_convergence_failure
      &smear on
        method fermi_dirac
      &end smear
    &end scf
    &print
      &pdos
        &ldos
          list 1 3
        &end
      &end
    &end print
  &end dft
  &subsys
    &cell
      abc [bohr] 5.6 5.6 [nm] 0.592
      angles [deg] 60 60 60
      symmetry monoclinic
      &cell_ref
        abc 4 4 7
      &end
    &end cell
    &coord
      scaled .true.
      Ni_up 0 0 0
      Ni_dn 0 0 1/2
      O 0.5 0.5 0.25
      O 0.5 0.5 0.75
    &end coord
    &kind Ni_up
      element Ni
      basis_set DZVP-MOLOPT-SR-GTH
      magnetization 2
      &dft_plus_u
        l 2
        u_minus_j [eV] 6
      &end
    &end kind
    &kind Ni_dn
      BASIS_SET DZVP-MOLOPT-SR-GTH
      MAGNETIZATION -2.0
      &DFT_PLUS_U
        U_MINUS_J [eV] 6.0
        L 2
      &END
    &end kind
    &kind O
      basis_set DZVP-MOLOPT-SR-GTH
    &end kind
  &end subsys
&end force_eval
"""
PLAIN = """\
&FORCE_EVAL
  {force_eval}
  &DFT
    {dft}
  &END DFT
  &SUBSYS
    &CELL
      {cell}
    &END CELL
    {atoms}
    {kinds}
  &END SUBSYS
&END FORCE_EVAL
"""
DEFAULTS = {
    "force_eval": "",
    "dft": "",
    "cell": "ABC 10 10 10",
    "atoms": "&COORD\nO 5 5 5\nH 5 5 6\nH 5 6 5\n&END COORD",
    "kinds": "&KIND DEFAULT\nBASIS_SET SZV-GTH\n&END KIND",
}
ISOLATED = "&POISSON\nPERIODIC NONE\nPOISSON_SOLVER {}\n&END POISSON"
IRON = {"cell": "ABC 2.87 2.87 2.87", "atoms": "&COORD\nSCALED\nFe 0 0 0\nFe .5 .5 .5\n&END"}
SMEARING = "&SCF\n&SMEAR\nMETHOD FERMI_DIRAC\n&END\n&END"


@pytest.fixture
def read(tmp_path):
    """Return a function that reads a text as an input, or else the plain input with these parts."""

    def read(text=None, **parts):
        path = tmp_path / "my input.inp"
        path.write_text(text or PLAIN.format(**DEFAULTS | parts))
        return read_input(path)

    return read


def job_of(dft_input, atoms):
    """Write a job, and read it as an input."""
    folder = dft_input.path.parent / "job"
    dft_input.write(folder, atoms, {})
    return read_input(folder / "job.inp")


def dft_of(job):
    return parse(job.path)[0].get("FORCE_EVAL", "DFT")


def test_a_relaxation_becomes_a_single_point_with_the_same_method(read):
    own = read(NICKEL_OXIDE)
    assert own.atoms.cell.cellpar() == pytest.approx([*[5.6 * units.Bohr] * 2, 5.92, 60, 60, 60])
    assert own.atoms.get_initial_magnetic_moments().tolist() == [2, -2, 0, 0]
    atoms = own.atoms.repeat((2, 1, 1))
    atoms.rattle(0.05, seed=0)
    job = job_of(own, atoms)
    assert job.atoms.positions == pytest.approx(atoms.positions)
    assert job.atoms.cell.array == pytest.approx(atoms.cell.array)
    assert job.atoms.get_initial_magnetic_moments().tolist() == [2, -2, 0, 0] * 2
    assert job.mesh == (2, 4, 2)
    text = job.path.read_text().upper()
    for kept in ("A_FUTURE_KEYWORD [EV] 1.5", "CUTOFF 600", "REL_CUTOFF 60", "ADDED_MOS 20"):
        assert kept in text
    for added in ("RUN_TYPE ENERGY_FORCE", "PRINT_LEVEL MEDIUM", "STRESS_TENSOR ANALYTICAL"):
        assert added in text
    assert text.count("U_MINUS_J [EV] 6") == 2
    gone = "MOTION EXT_RESTART WFN GUESS SYMMETRY CELL_REF IGNORE LDOS WALLTIME IOLEVEL SCALED"
    assert not [word for word in gone.split() if word in text]


def test_new_moments_keep_the_u_and_start_a_free_multiplicity(read):
    own = read(NICKEL_OXIDE)
    atoms = own.atoms.copy()
    atoms.set_initial_magnetic_moments([-1.9, -1.9, 0, 0])
    job = job_of(own, atoms)
    assert job.atoms.get_initial_magnetic_moments().tolist() == [1.9, 1.9, 0, 0]
    assert job.has_free_spin
    assert dft_of(job).word("MULTIPLICITY") == "5"
    assert "u_minus_j" in job.path.read_text()


def test_kinds_that_a_structure_cannot_tell_apart_are_refused(read):
    atoms = bulk("NiO", "rocksalt", a=4.2)
    with pytest.raises(InputError, match="Ni_up and Ni_dn have different moments"):
        job_of(read(NICKEL_OXIDE), atoms)
    with pytest.raises(InputError, match="differ in more than their moments"):
        job_of(read(NICKEL_OXIDE.replace("[eV] 6.0", "[eV] 5.0")), atoms)
    with pytest.raises(InputError, match="no &KIND with a basis set for Mg"):
        job_of(read(NICKEL_OXIDE), bulk("MgO", "rocksalt", a=4.2))


def test_a_broken_symmetry_section_is_a_moment(read):
    kinds = "&KIND Fe\nBASIS_SET X\n&BS\n&ALPHA\nNEL 4 -2\n&END\n&BETA\nNEL -4 -2\n&END\n&END\n&END"
    own = read(dft="UKS\nMULTIP 9", kinds=kinds, **IRON)
    assert own.atoms.get_initial_magnetic_moments().tolist() == [4, 4]
    assert "&BS" in job_of(own, own.atoms).path.read_text()


def test_a_starting_multiplicity_scales_and_a_fixed_one_is_refused(read):
    atoms = read(**IRON).atoms.repeat((2, 1, 1))
    job = job_of(read(dft="UKS\nMULTIPLICITY 5\n" + SMEARING, **IRON), atoms)
    assert dft_of(job).word("MULTIPLICITY") == "9"
    with pytest.raises(InputError, match="fixes the total moment of Fe2"):
        job_of(read(dft="UKS\nMULTIPLICITY 5", **IRON), atoms)


def test_a_multiplicity_that_k_points_would_not_hold_is_refused(read):
    atoms = bulk("Fe", a=2.87)
    atoms.info["multiplicity"] = 1
    with pytest.raises(InputError, match="cannot hold the multiplicity"):
        job_of(read(dft="UKS\n" + SMEARING, **IRON), atoms)


@pytest.mark.parametrize(
    ("dft", "name", "info", "charge", "multiplicity"),
    [
        ("", "H2O", {}, 0, None),
        ("", "OH", {}, 0, 2),
        ("", "OH", {"charge": -1}, -1, None),
        ("CHARGE -1", "OH", {}, -1, None),
        ("CHARGE 1\nUKS\nMULTIPLICITY 2", "H2O", {"charge": 0}, 0, 1),
        ("", "O2", {"multiplicity": 3}, 0, 3),
    ],
)
def test_charge_and_spin(read, dft, name, info, charge, multiplicity):
    atoms = Atoms(molecule(name).numbers, molecule(name).positions, info=info)
    job = job_of(read(dft=dft), atoms)
    assert (job.charge, job.multiplicity) == (charge, multiplicity)
    assert "STRESS" not in job.path.read_text()


@pytest.mark.parametrize("name", ["water.xyz", "water.pdb", "water.cif"])
def test_coordinates_come_from_a_file_and_kinds_from_an_include(read, tmp_path, name):
    water = molecule("H2O", cell=[10, 10, 10], pbc=True)
    water.center()
    water.write(tmp_path / name)
    (tmp_path / "my kinds.inc").write_text(DEFAULTS["kinds"])
    topology = f"&TOPOLOGY\nCOORD_FILE_NAME {name}\nCOORD_FILE_FORMAT {name[-3:]}\n&END"
    own = read(atoms=topology, kinds="@include 'my kinds.inc'")
    assert own.atoms.positions == pytest.approx(water.positions, abs=1e-3)
    assert own.side_files == [tmp_path / "my kinds.inc"]
    assert "TOPOLOGY" not in job_of(own, water).path.read_text()


def test_coordinates_in_bohr(read):
    own = read(atoms="&COORD\nUNIT bohr\nOW 0 0 0 H2O\nHW1 0 0 2 H2O\n&END")
    assert own.atoms.get_chemical_formula() == "HO"
    assert own.atoms.get_distance(0, 1) == pytest.approx(2 * units.Bohr)


def test_data_files_beside_the_input_go_with_the_job(read, tmp_path):
    for name in ("a/BASIS", "b/BASIS", "dftd3.dat"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(name)
    own = read(
        dft="BASIS_SET_FILE_NAME a/BASIS\nBASIS_SET_FILE_NAME ./b/BASIS\n"
        "BASIS_SET_FILE_NAME BASIS_MOLOPT\n&XC\n&VDW_POTENTIAL\n&PAIR_POTENTIAL\n"
        "PARAMETER_FILE_NAME dftd3.dat\n&END\n&END\n&END"
    )
    job = job_of(own, molecule("H2O"))
    assert sorted(path.read_text() for path in job.side_files) == [
        "a/BASIS",
        "b/BASIS",
        "dftd3.dat",
    ]
    assert ["BASIS_MOLOPT"] in dft_of(job).rows("BASIS_SET_FILE_NAME")
    digest = own.digest
    (tmp_path / "b/BASIS").write_text("changed")
    assert own.digest != digest


def test_a_small_cell_gets_k_points_where_the_method_has_them(read):
    parts = IRON | {"cell": IRON["cell"] + "\nMULTIPLE_UNIT_CELL 3 3 3"}
    small = bulk("Fe", a=2.87, cubic=True)
    assert job_of(read(**parts), small).mesh == (3, 3, 3)
    with_ot = read(dft="&SCF\n&OT\n&END\n&END", **parts)
    assert "KPOINTS" not in job_of(with_ot, small.repeat(3)).path.read_text()
    with pytest.raises(InputError, match=r"3×3×3 k-points, and with &OT.*--max-atoms"):
        job_of(with_ot, small)


def test_a_slab_has_no_shift_across_its_vacuum_and_a_bulk_no_dipole(read):
    k_points = "&KPOINTS\nSCHEME MACDONALD 4 4 4 1/8 1/8 1/8\n&END"
    own = read(dft="SURFACE_DIPOLE_CORRECTION\nSURF_DIP_POS 3\n" + k_points, **IRON)
    slab = job_of(own, fcc111("Al", (1, 1, 3), vacuum=6))
    assert slab.shifts.tolist() == [0.125, 0.125, 0]
    assert dft_of(slab).keywords == ["SURFACE_DIPOLE_CORRECTION", "CHARGE"]
    assert dft_of(job_of(own, bulk("Al"))).keywords == ["CHARGE"]


def test_an_isolated_input_takes_only_what_fits_its_box(read):
    own = read(dft=ISOLATED.format("MT"))
    positions = job_of(own, molecule("H2O")).atoms.positions
    assert positions.min(axis=0) + positions.max(axis=0) == pytest.approx([10, 10, 10])
    with pytest.raises(InputError, match="not periodic along XYZ"):
        job_of(own, bulk("Si"))
    with pytest.raises(InputError, match="MT needs a box of twice"):
        job_of(own, molecule("C6H6"))
    with pytest.raises(InputError, match="no box for a molecule"):
        job_of(read(**IRON), molecule("H2O"))


def test_the_wavelet_solver_gets_the_molecule_in_the_middle(read):
    job = job_of(read(dft=ISOLATED.format("WAVELET")), molecule("N2", cell=[8, 8, 8], pbc=True))
    assert job.atoms.positions.mean(axis=0) == pytest.approx([4, 4, 4])
    assert job.atoms.get_distance(0, 1) == pytest.approx(molecule("N2").get_distance(0, 1))


def test_tight_binding_needs_parameters_and_no_kinds(read):
    ewald = "\n&POISSON\n&EWALD\nGMAX 25\n&END\n&END"
    xtb = read(dft="&QS\nMETHOD xTB\n&END" + ewald, kinds="")
    job = job_of(xtb, xtb.atoms.repeat((2, 1, 1)))
    assert dft_of(job).get("POISSON", "EWALD").values("GMAX") == ["51", "25", "25"]
    with pytest.raises(InputError, match="no xTB parameters for U"):
        job_of(xtb, Atoms("U"))
    dftb = "&QS\nMETHOD DFTB\n&DFTB\n&PARAMETER\nSK_FILE H H hh.spl\n&END\n&END\n&END"
    with pytest.raises(InputError, match="no Slater-Koster file for H-O"):
        job_of(read(dft=dftb, kinds=""), molecule("H2O"))


@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ({"force_eval": "METHOD QMMM"}, "METHOD QMMM"),
        ({"force_eval": "&END\n&FORCE_EVAL"}, "2 &FORCE_EVAL"),
        ({"force_eval": "&external_potential\n&end"}, "applies a field"),
        ({"dft": "&PERIODIC_EFIELD\n&END"}, "applies a field"),
        ({"dft": "&QS\n&CDFT\n&END\n&END"}, "&CDFT"),
        ({"dft": "&QS\nLS_SCF\n&END"}, "LS_SCF"),
        ({"dft": "&KPOINTS\nSCHEME GENERAL\n&END"}, "lists k-points"),
        ({"dft": "MULTIPLICITY 3"}, "needs UKS"),
        ({"dft": "CHARGE ${Q}"}, "variable Q has no value"),
        ({"dft": "@INCLUDE gone.inc"}, "includes gone.inc"),
        ({"dft": "@INCLUDE 'my input.inp'"}, "includes itself"),
        ({"dft": "&SCF"}, "does not close"),
        ({"kinds": "&KIND H_ghost\nGHOST\n&END"}, "GHOST belongs to the atoms"),
        ({"cell": "ABC [furlong] 1 1 1"}, "furlong"),
        ({"cell": ""}, "no whole &CELL"),
        ({"atoms": ""}, "no atoms"),
        ({"atoms": "&TOPOLOGY\nCOORD_FILE gone.xyz\n&END"}, "gone.xyz, which does not exist"),
    ],
)
def test_what_no_job_can_keep_is_refused_with_the_cause(read, parts, cause):
    with pytest.raises(InputError, match=cause):
        read(**parts)


def test_what_is_switched_off_is_not_refused(read):
    own = read(dft="&EXCITED_STATES OFF\n&END\n&QS\nLS_SCF .FALSE.\n&END")
    assert np.array_equal(own.atoms.numbers, [8, 1, 1])


def test_an_output_on_the_grid_of_a_reference_cell_is_not_repeated(read):
    own = read(NICKEL_OXIDE)
    own.path.with_suffix(".out").write_text("")
    with pytest.warns(AseUqWarning, match="CELL_REF"):
        assert own.finished_output() is None


@pytest.mark.parametrize(
    ("configured", "started"),
    [
        ("mpirun -np 4 /opt/cp2k_shell/cp2k_shell.psmp", "mpirun -np 4 /opt/cp2k_shell/cp2k.psmp"),
        ("srun -s cp2k.psmp -s", "srun -s cp2k.psmp"),
        ("cp2k_shell", "cp2k"),
    ],
)
def test_the_shell_that_ase_is_set_up_for_is_not_started(read, monkeypatch, configured, started):
    monkeypatch.setenv("ASE_CP2K_COMMAND", configured)
    oracle = input_oracle(read().path)
    assert " ".join(oracle.input.full_command(list(oracle.command))) == f"{started} -i job.inp"


@pytest.mark.parametrize(("words", "expected"), [("[GPa] 5", 5), ("20000", 2), ("[bar] 1.013", 0)])
def test_a_target_pressure_is_known_in_gpa(read, words, expected):
    motion = f"&MOTION\n&CELL_OPT\nEXTERNAL_PRESSURE {words}\n&END CELL_OPT\n&END MOTION\n"
    assert read(PLAIN.format(**DEFAULTS) + motion).pressure == expected
