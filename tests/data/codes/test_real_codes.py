"""Runs of the real programs, against other files that the same runs write. See `.ci/codes`."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from ase import units
from ase.build import molecule
from espresso import HYDROGEN

from ase_uq import InputError, read_dataset

HA = units.Hartree
AU = units.Hartree / units.Bohr
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(command, text=None, output="job.out"):
        if not shutil.which(program := command.split()[0]):
            pytest.skip(f"{program} is not here")
        done = subprocess.run(
            command.split(), input=text, text=True, capture_output=True, check=True
        )
        Path(output).write_text(done.stdout)
        return done.stdout

    return run


ESPRESSO = """&control calculation='{}', tprnfor=.true., tstress=.true., pseudo_dir='.', nstep=4 /
&system ibrav=1, A=4.5, nat=3, ntyp=1, ecutwfc=15, tot_charge=1, {} /
&electrons conv_thr=1e-9 /
&ions /
&cell /
ATOMIC_SPECIES
H 1.008 H.upf
ATOMIC_POSITIONS
H 0.4 0.4 0.4
H 0.6 0.4 0.4
H 0.5 0.6 0.42
K_POINTS gamma
"""


@pytest.mark.parametrize(
    ("kind", "more"),
    [
        ("scf", "assume_isolated='mp'"),
        ("scf", "input_dft='pbe', vdw_corr='dft-d3'"),
        ("relax", "occupations='smearing', degauss=0.1, nbnd=5"),
        ("relax", "input_dft='pbe0'"),
        ("md", ""),
        ("vc-md", ""),
    ],
)
@pytest.mark.filterwarnings("ignore:.*cut short")
def test_espresso_is_read_as_its_xml_has_it(run, kind, more):
    run("ld1.x", HYDROGEN, "ld1.txt")
    Path("in").write_text(
        ESPRESSO.format(kind, more).replace("nstep=4", f"nstep={4 if 'md' in kind else 60}")
    )
    if kind == "relax" and "pbe0" in more:
        Path("in").write_text(
            Path("in")
            .read_text()
            .replace("tstress=.true.", "forc_conv_thr=0.02, etot_conv_thr=0.01")
        )
    run("pw.x -in in")
    frames = read_dataset("job.out")
    root = ElementTree.parse("pwscf.xml").getroot()
    assert len(frames) > (kind != "scf")
    assert {atoms.info["charge"] for atoms in frames} == {1}
    for atoms, step in zip(frames, root.findall("step") or root.findall("output"), strict=False):
        positions = [own.text.split() for own in step.findall(".//atom")]
        forces = np.array(step.find("forces").text.split(), dtype=float).reshape(-1, 3)
        assert atoms.get_potential_energy() == pytest.approx(
            float(step.find(".//etot").text) * HA, abs=1e-3
        )
        assert atoms.get_forces() == pytest.approx(forces * AU, abs=1e-4)
        if "md" not in kind:  # there the XML has the positions of the next step
            assert atoms.positions == pytest.approx(
                np.array(positions, dtype=float) * units.Bohr, abs=1e-4
            )


@pytest.mark.parametrize(
    ("more", "card", "level"),
    [
        ("input_dft='sla+pw+pbx+pbc'", "", "PBE"),
        ("input_dft='pbe', vdw_corr='dft-d3'", "", "PBE+vdW"),
        ("input_dft='pbesol'", "HUBBARD atomic\nU H-1s 2.0\n", "PBEsol+U"),
    ],
)
@pytest.mark.exhaustive
def test_espresso_names_its_level_and_bands_are_no_label(run, more, card, level):
    run("ld1.x", HYDROGEN, "ld1.txt")
    for kind in ("scf", "bands"):
        Path("in").write_text(ESPRESSO.format(kind, more) + card)
        run("pw.x -in in", output=f"{kind}.out")
    assert read_dataset("scf.out")[0].info["xc_functional"] == level
    with pytest.raises(InputError, match="not self-consistent"):
        read_dataset("bands.out")


CP2K = """&GLOBAL
 PROJECT run
 RUN_TYPE {kind}
&END
&MOTION
 &MD
  STEPS 3
  TEMPERATURE 900
 &END
 &GEO_OPT
  MAX_ITER 3
 &END
 &PRINT
  &FORCES
  &END
 &END
&END
&FORCE_EVAL
 STRESS_TENSOR ANALYTICAL
 &PRINT
  &FORCES
  &END
  &STRESS_TENSOR
  &END
 &END
 &DFT
  CHARGE -1
  &QS
   METHOD XTB
   &XTB
    DO_EWALD
    CHECK_ATOMIC_CHARGES F
   &END
  &END
  &SCF
   EPS_SCF 1e-8
  &END
 &END
 &SUBSYS
  &CELL
   ABC {length} 6 6
  &END
  &COORD
   {coordinates}
  &END
  &KIND OW
   ELEMENT O
  &END
 &END
&END
"""


def cp2k(run, kind, positions=((1, 1, 1), (2.05, 1, 1)), length=6.0, output="job.out"):
    rows = "\n".join(
        f"{name} {x} {y} {z}" for name, (x, y, z) in zip(("OW", "H"), positions, strict=True)
    )
    Path("in").write_text(CP2K.format(kind=kind, coordinates=rows, length=length))
    return run("cp2k.ssmp -i in", output=output)


def test_cp2ks_forces_and_stress_are_the_slopes_of_its_energy(run):
    frames = []
    for stretch, length in ((0, 6), (0.01, 6), (0, 6.06)):
        positions = np.array([(1, 1, 1), (2.05 + stretch, 1, 1)]) * (length / 6, 1, 1)
        log = cp2k(run, "ENERGY_FORCE", positions, length)
        frames += read_dataset("job.out")
        printed = float(re.search(r"Total energy: +(\S+)", log)[1])
        assert frames[-1].get_potential_energy() == pytest.approx(printed * HA)
    first, pulled, strained = frames
    assert (str(first.symbols), first.info["charge"], first.pbc.all()) == ("OH", -1, True)
    gains = [atoms.get_potential_energy() - first.get_potential_energy() for atoms in frames]
    assert gains[1] == pytest.approx(
        -0.005 * (first.get_forces() + pulled.get_forces())[1, 0], 0.01
    )
    assert gains[2] == pytest.approx(
        0.005 * 216 * (first.get_stress() + strained.get_stress())[0], 0.03
    )


@pytest.mark.parametrize("kind", ["MD", "GEO_OPT"])
def test_each_step_of_cp2k_has_the_labels_of_a_single_point_there(run, kind):
    cp2k(run, kind)
    frames = read_dataset(".")
    assert len(frames) >= 3
    for atoms in frames[1], frames[-1]:
        cp2k(run, "ENERGY_FORCE", atoms.positions, output="point")
        (point,) = read_dataset("point")
        assert (str(atoms.symbols), atoms.info["charge"]) == ("OH", -1)
        assert atoms.cell.array == pytest.approx(6 * np.eye(3))
        assert atoms.get_potential_energy() == pytest.approx(point.get_potential_energy(), abs=1e-4)
        assert atoms.get_forces() == pytest.approx(point.get_forces(), abs=1e-3)


def test_xtbs_gradient_is_what_it_prints(run):
    molecule("OH").write("in.xyz", format="xyz")
    run("xtb in.xyz --grad --chrg -1 --json")
    (atoms,) = read_dataset(".")
    printed = [line for line in Path("in.engrad").read_text().splitlines() if line[0] != "#"]
    assert atoms.get_potential_energy() == pytest.approx(
        json.loads(Path("xtbout.json").read_text())["total energy"] * HA
    )
    assert atoms.get_forces().ravel() == pytest.approx(-np.array(printed[2:8], dtype=float) * AU)
    assert atoms.positions == pytest.approx(molecule("OH").positions, abs=1e-6)
    assert (atoms.info["charge"], atoms.info["xc_functional"]) == (-1, "GFN2-xTB")
    with pytest.raises(InputError, match="prints no coordinates"):
        read_dataset("job.out")


@pytest.mark.parametrize("options", ["--opt", "--md --input md.in"])
def test_each_step_of_xtb_has_the_energy_of_a_single_point_there(run, options):
    (start := molecule("H2O")).rattle(0.1)
    start.write("in.xyz", format="xyz")
    Path("md.in").write_text("$md\n time=0.02\n step=1\n dump=4\n shake=0\n$end\n")
    run(f"xtb in.xyz {options}")
    for atoms in read_dataset(".")[1:4]:
        atoms.write("point.xyz", format="xyz")
        printed = re.search(r"TOTAL ENERGY +(\S+)", run("xtb point.xyz", output="point"))
        assert atoms.get_potential_energy() == pytest.approx(float(printed[1]) * HA, abs=1e-3)


def test_a_cell_relaxation_keeps_the_steps_before_its_tighter_last_one(run):
    run("ld1.x", HYDROGEN, "ld1.txt")
    text = ESPRESSO.format("vc-relax", "").replace("conv_thr=1e-9", "conv_thr=1e-5")
    loose = "forc_conv_thr=0.02, etot_conv_thr=0.01"
    text = text.replace("nstep=4", loose).replace("&cell", "&cell press_conv_thr=1000")
    Path("in").write_text(text)
    printed = run("pw.x -in in")
    assert "Final scf calculation" in printed
    assert len(read_dataset("job.out")) == printed.count("\n!")
