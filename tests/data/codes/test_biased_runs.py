"""Applied fields and restraints, and the settings that look like them but leave a valid label."""

import pytest
from ase import units

from ase_uq import InputError, read_dataset

PW = """     Program PWSCF v.7.5 starts on  1Jan2026 at  0: 0: 0
     lattice parameter (alat)  =       7.5589  a.u.
     number of atoms/cell      =            1
     number of atomic types    =            1
     number of electrons       =         5.00
     celldm(1)=   7.558904  celldm(2)=   0.000000  celldm(3)=   0.000000
     crystal axes: (cart. coord. in units of alat)
               a(1) = (   1.000000   0.000000   0.000000 )
               a(2) = (   0.000000   1.000000   0.000000 )
               a(3) = (   0.000000   0.000000   1.000000 )
     atomic species   valence    mass     pseudopotential
     Os                6.00    15.99900     O ( 1.00)

     site n.     atom                  positions (alat units)
         1           Os  tau(   1) = (   0.0000000   0.0000000   0.0000000  )
     {}
!    total energy              =     -10.00000000 Ry

     Forces acting on atoms (cartesian axes, Ry/au):

     atom    1 type  1   force =     0.00000000    0.00000000    0.00000000

     Total force =     0.000000     Total SCF correction =     0.000000
     JOB DONE.
"""
CP2K = """ CP2K| version string:                       CP2K version 2024.2
 GLOBAL| Run type                                   ENERGY
 CELL| Vector a [angstrom]:       4.000     0.000     0.000
 CELL| Vector b [angstrom]:       0.000     4.000     0.000
 CELL| Vector c [angstrom]:       0.000     0.000     4.000
   Atom Kind Element         X             Y             Z       Z(eff)     Mass
      1    1 He    2      2.000000      2.000000      1.600000   2.0000   4.0026

 {}
 ENERGY| Total FORCE_EVAL ( QS ) energy [a.u.]:               -2.500000000000000
 PROGRAM ENDED AT
"""
HEADINGS = {
    "orca": "* O   R   C   A *\n|  3> {}\n",
    "gaussian": " Entering Gaussian System\n #P B3LYP/6-31G* {}\n ------\n",
    "aims": "  Invoking FHI-aims ...\n  {}\n",
    "vasp": " vasp.6.4.2\n POTCAR: PAW_PBE Al 04Jan2001\n   {}\n",
}
OUTPUTS = {"pw": PW, "cp2k": CP2K} | HEADINGS
SAWTOOTH = "Adding external electric field\n        Dipole field          0.0505 Ry au,\n"
BERRY = (
    "Using Berry phase electric field\n     In a.u.(Ry)  cartesian system of reference\n"
    "        0.0000000000\n        0.0000000000\n        {}\n"
    "     In a.u.(Ry)  crystal system of reference\n"
)


@pytest.fixture
def read(tmp_path):
    def frame(code, lines):
        (tmp_path / "job").write_text(OUTPUTS[code].format(lines))
        return read_dataset(tmp_path / "job")[0]

    return frame


@pytest.mark.parametrize(
    ("code", "lines", "cause"),
    [
        ("pw", "External forces energy    =      -0.00000000 Ry", "ATOMIC_FORCES"),
        ("pw", SAWTOOTH + "        E field amplitude [Ha a.u.]:  1.0000E-03", "tefield"),
        ("pw", BERRY.format("-0.0010000000"), "lelfield"),
        ("pw", "field strength                   =   0.0100 Ry/a.u.", "esm_efield"),
        ("pw", "gate field correction     =       0.35851947 Ry", "gate"),
        ("pw", "constraint energy (Ry) =      0.25520528", "constrained_magnetization"),
        ("pw", "lambda                    =       1.00 Ry", "constrained_magnetization"),
        ("pw", "External magnetic field:       0.00000      0.00000      0.01000", "B_field"),
        ("pw", "---------2CHEM---------", "twochem"),
        ("pw", "CREATING PLUMED FROM THE PROGRAM", "PLUMED"),
        ("cp2k", "PERIODIC_EFIELD| Intensity [a.u.]:     1.000000E-02", "electric field"),
        ("cp2k", " Electric field interaction energy:   -0.00053701948348", "electric field"),
        ("cp2k", " Mulliken restraint energy:    0.00948785563814", "restraint"),
        ("cp2k", " CDFT SCF iter =     1 RMS gradient =   0.13E-03", "CDFT"),
        ("vasp", "EFIELD = 0.1", "EFIELD"),
        ("vasp", "I_CONSTRAINED_M = 1; LAMBDA = 10", "I_CONSTRAINED_M"),
        ("orca", "%scf EField 0.0, 0.0, -0.01 end", "EField"),
        ("gaussian", "Field=Z+10", "Field"),
        ("aims", "homogeneous_field 0.0 0.0 0.1", "homogeneous_field"),
        ("aims", "external_force 0 0 -0.5", "external_force"),
    ],
)
def test_a_bias_is_refused_by_name(read, code, lines, cause):
    with pytest.raises(InputError, match=f"shows .*{cause}.*gives no label"):
        read(code, lines)


@pytest.mark.parametrize(
    "lines",
    [
        SAWTOOTH + "     electric field correction =       0.01325152 Ry",
        SAWTOOTH + "        E field amplitude [Ha a.u.]:  0.0000E+00",
        BERRY.format("0.0000000000"),
        "constraint energy (Ry) =      0.00000000\n     lambda      =       0.00 Ry",
    ],
)
def test_a_dipole_correction_or_a_bias_of_zero_is_read(read, lines):
    assert read("pw", lines).get_potential_energy() == pytest.approx(-10 * units.Ry)


def test_cp2k_with_a_field_of_zero_is_read(read):
    atoms = read("cp2k", "PERIODIC_EFIELD| Intensity [a.u.]:     0.000000E+00")
    assert atoms.get_potential_energy() == pytest.approx(-2.5 * units.Hartree)


@pytest.mark.parametrize(
    ("code", "lines"),
    [
        ("vasp", "EFIELD = 0.0; IDIPOL = 3; LDIPOL = T; EFIELD_PEAD = 0.01"),
        ("vasp", "I_CONSTRAINED_M = 1; LAMBDA = 0"),
        ("orca", "%scf EField 0, 0, 0 end"),
        ("orca", "%elprop EField 1e-4 end"),
        ("orca", "# EField 0, 0, 0.01"),
        ("gaussian", "Field=Z+0 Polar=Numerical"),
        ("aims", "homogeneous_field 0.0 0.0 0.0\n  atom 1 0 0 H"),
    ],
)
def test_a_heading_without_a_bias_lacks_only_its_steps(read, code, lines):
    with pytest.raises(InputError, match=r"ends before its first|cut short"):
        read(code, lines)


def test_the_gradient_of_xtb_in_a_field_is_refused(tmp_path):
    log = "   * xtb version 6.7.1\n          electric field strengths (au): 0.010\n"
    (tmp_path / "xtb.out").write_text(log)
    (tmp_path / "gradient").write_text("$grad\n$end\n")
    with pytest.raises(InputError, match="applied electric field"):
        read_dataset(tmp_path / "gradient")


@pytest.mark.parametrize(
    ("per_bohr", "name"),
    [
        (None, "HSE06"),
        (0.106, "HSE06"),
        (0.11, "HSE06"),
        (0.13, "PBE+HF(0.25,screening 0.25)"),
        (0.15, "HSE03"),
        (0.3, "PBE+HF(0.25,screening 0.57)"),
    ],
)
def test_the_screening_is_part_of_a_hybrids_name(read, per_bohr, name):
    lines = "Exchange-correlation= HSE\n     (   1   4  12   4   0   0   0)\n"
    lines += "     EXX-fraction              =        0.25\n"
    if per_bohr:
        lines += f"     EXX Screening parameter changed:    {per_bohr:.7f}\n"
    assert read("pw", lines).info["xc_functional"] == name


def test_a_solvent_is_part_of_the_level(read):
    lines = "Exchange-correlation= PBE\n     solvation energy (RISM)   =      -0.01000000 Ry"
    assert read("pw", lines).info["xc_functional"] == "PBE+solvent(rism)"


def test_a_species_of_pw_is_the_element_of_its_pseudopotential(read):
    atoms = read("pw", "")
    assert atoms.get_chemical_formula() == "O"
    assert atoms.info["charge"] == 1
