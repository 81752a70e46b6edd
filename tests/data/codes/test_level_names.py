"""Each code's output names its level of theory, and one level has one name."""

import ase.io
import pytest

from ase_uq import InputError, read_dataset
from ase_uq.data.keys import without_labels
from ase_uq.data.theory import check_one_level

PW = "qe-two-functionals/pbe.pwo"
B3LYP = "gaussian-two-methods/b3lyp.log"


def outcar(lines):
    return "OUTCAR.neutral", "   ISPIN", f"{lines}\n   ISPIN"


def vasprun(**tags):
    rows = "".join(f'  <i name="{name}"> {value}</i>\n' for name, value in tags.items())
    return "static-and-bands/static/vasprun.xml", "</incar>", f"{rows}</incar>"


def orca(keywords):
    return "orca-constraint.out", r"A \*\n", f"A *\n|  1> ! {keywords}\n"


def cp2k(lines):
    return "cp2k-stress.out", " POISSON", f"{lines}\n POISSON"


def castep(lines):
    return "aluminium.castep", r"(?m)^(?=.*Real Lattice)", f" using functional  : {lines}\n"


def with_u(value):
    return outcar(
        " LDA+U is selected, type is set to LDAUTYPE =  2\n"
        f"   U (eV)           for each species LDAUU =   {value}"
    )


NAMES = {
    "PBE": [
        outcar("  # METAGGA = SCAN"),
        with_u(0.0),
        (PW, "= PBE", "=  SLA  PW   PBX  PBC ( 1  4  3  4 0 0)"),
        (B3LYP, "RB3LYP", "UPBE-PBE"),
        cp2k(" FUNCTIONAL| PBE:"),
        castep("Perdew Burke Ernzerhof"),
        orca("PBE def2-SVP EnGrad"),
        ("aims-md.out",),
    ],
    "R2SCAN": [
        ("OUTCAR.scan", "SCAN", "R2SCAN"),
        vasprun(METAGGA="R2scan"),
        (PW, "= PBE", "= XC-000I-000I-000I-000I-497L-498L"),
        cp2k(" FUNCTIONAL| MGGA_C_R2SCAN:\n FUNCTIONAL| MGGA_X_R2SCAN:"),
        ("aims-md.out", "xc pbe", "xc libxc MGGA_X_R2SCAN+MGGA_C_R2SCAN"),
    ],
    "HSE06": [
        vasprun(LHFCALC="T", HFSCREEN=0.2),
        (PW, "= PBE", "= HSE"),
        ("aims-md.out", "xc pbe", "xc hse06 0.11"),
    ],
    "PBE0": [
        outcar("   LHFCALC =     T\n   AEXX    =    0.2500"),
        (B3LYP, "RB3LYP", "RPBE1PBE"),
        cp2k(" FUNCTIONAL| PBE:\n  HFX_INFO| FRACTION:   0.2500000000"),
    ],
    "PBE+HF(0.4)": [vasprun(LHFCALC="T", AEXX=0.4)],
    "PBE+U": [
        with_u(4.0),
        vasprun(LDAU="T", LDAUU=4),
        (PW, "= PBE", "= PBE\n     Hubbard projectors: atomic\n     U(Si-3p) =  2.0000"),
        ("aims-md.out", "xc pbe", "xc pbe\n  species H\n    plus_u 1 s 2.0"),
        castep("Perdew Burke Ernzerhof\n Units for Hubbard U values are eV"),
    ],
    "PBE+vdW": [
        vasprun(IVDW=11),
        (PW, "= PBE", "= PBE\n     DFT-D3 Dispersion Correction:"),
        ("aims-md.out", "xc pbe", "xc pbe\n  vdw_correction_hirshfeld"),
        cp2k(" FUNCTIONAL| PBE:\n vdW POTENTIAL|   DFT-D3 (Version 3.1)"),
        castep("Perdew Burke Ernzerhof\n SEDC with   : G06 correction scheme"),
    ],
    "B3LYP+vdW": [
        (B3LYP, " Force\n", " Force EmpiricalDisp\n ersion=GD3BJ\n"),
        orca("UKS B3LYP D3BJ def2-SVP"),
    ],
    "MP2": [orca("RI-MP2 cc-pVTZ cc-pVTZ/C"), ("gaussian-mp3.log", " E3=.*", "")],
}


@pytest.mark.parametrize(
    ("name", "edit"), [(name, edit) for name, edits in NAMES.items() for edit in edits]
)
def test_a_level_has_one_name_in_every_code(changed, name, edit):
    (atoms, *_) = changed(*edit, theory=name)
    assert atoms.info["xc_functional"] == name


@pytest.mark.parametrize(
    ("folder", "theory", "file"),
    [
        ("qe-two-functionals", "PBE", "pbe.pwo"),
        ("qe-two-functionals", "PBESOL", "pbesol.pwo"),
        ("gaussian-two-methods", "UHF/6-31G", "uhf.log"),
        ("gaussian-two-methods", "B3LYP/6-31+G*", "b3lyp.log"),
    ],
)
def test_a_level_is_chosen_in_the_files_own_spelling(cases, folder, theory, file):
    (chosen,) = read_dataset(cases / folder, theory=theory)
    (alone,) = read_dataset(cases / folder / file)
    assert chosen.get_potential_energy() == alone.get_potential_energy()


@pytest.mark.parametrize(
    ("first", "second", "cause"),
    [
        (with_u(4.0), with_u(0.0), r"PBE\+U in 1, PBE in 1"),
        (with_u(4.0), with_u(5.3), "U of Cu is 4.0 in 1, 5.3 in 1"),
        (vasprun(IVDW=11), vasprun(IVDW=12), "the dispersion is"),
        (vasprun(LHFCALC="T"), vasprun(LHFCALC="T", HFSCREEN=0.2), "PBE0 in 1, HSE06"),
        ((B3LYP,), (B3LYP, r"6-31\+G\(d\)", "def2SVP"), "the basis is"),
    ],
)
def test_levels_that_differ_in_a_detail_are_not_mixed(changed, tmp_path, first, second, cause):
    one = changed(*first)
    other = changed(*second)
    ase.io.write(tmp_path / "both.extxyz", one + other)
    with pytest.raises(InputError, match=cause):
        read_dataset(tmp_path / "both.extxyz")
    with pytest.raises(InputError, match=cause):
        check_one_level(one + other)
    with pytest.raises(InputError, match="another level"):
        check_one_level(other, check_one_level(one))


def test_a_frame_without_the_elements_that_have_a_u_goes_with_them(changed):
    copper = changed(*with_u(4.0))
    silicon = changed(*vasprun())
    level = check_one_level(read_dataset(copper + silicon))
    assert level["functional"] == "PBE+U"
    assert check_one_level(silicon, level)["functional"] == "PBE+U"


@pytest.mark.parametrize(
    ("edit", "stored"),
    [
        (("OUTCAR.scan",), "PBE"),
        (("OUTCAR.d3-stated-late",), "PBE"),
        (with_u(4.0), "PBE"),
        (vasprun(LHFCALC="T", HFSCREEN=0.2), "PBE+HF"),
        (vasprun(GGA="MK", LUSE_VDW="T"), "MK+vdW"),
        (vasprun(METAGGA="R2scan", IVDW=13), "R2SCAN+vdW"),
    ],
)
def test_what_an_earlier_release_stored_still_takes_its_own_data(changed, edit, stored):
    frames = changed(*edit)
    label = frames[0].copy()
    label.info = {"xc_functional": stored}
    for known in (None, {}, {"functional": stored}):
        level = check_one_level([label, *frames], known)
        assert check_one_level([label], level) == check_one_level(frames, level) == level
    with pytest.raises(InputError, match="another level"):
        check_one_level(frames, {"functional": "LDA"})


def test_a_former_name_does_not_join_two_levels_that_are_read_today(cases):
    scan, pbe = (read_dataset(cases / f"OUTCAR.{name}") for name in ("scan", "neutral"))
    with pytest.raises(InputError, match="more than one level"):
        check_one_level(scan + pbe, {"functional": "PBE"})
    with pytest.raises(InputError, match="another level"):
        check_one_level(scan, check_one_level(pbe))


def test_a_start_does_not_pass_its_level_on_to_new_labels(cases):
    assert check_one_level([without_labels(read_dataset(cases / B3LYP)[0])]) == {}
