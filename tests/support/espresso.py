"""The inputs from which ld1.x makes pseudopotentials, and an input of pw.x as users write one."""

HYDROGEN = """&input zed=1., rel=0, config='1s1', iswitch=3, dft='PZ' /
&inputp pseudotype=1, file_pseudopw='H.upf', lloc=0, tm=.true. /
1
1S 1 0 1.00 0.00 1.2 1.2
"""
SILICON = """&input zed=14., rel=0, config='[Ne] 3s2 3p2', iswitch=3, dft='PZ' /
&inputp pseudotype=1, file_pseudopw='Si.upf', lloc=1, tm=.true. /
2
3S 1 0 2.00 0.00 2.3 2.3
3P 2 1 2.00 0.00 2.3 2.3
"""
SILICON_INPUT = """! silicon, as it was relaxed last spring
 &Control
    Calculation = 'vc-relax', restart_mode='from_scratch',  ! not a single point
    pseudo_dir = './', outdir="tmp/", title = 'a=5.4, slash/and!mark'
    nstep = 3
 /
 &system
    ibrav=  2, celldm(1) =10.20, NAT=  2, ntyp= 1,
    ecutwfc =8.0d0, nbnd = 6
    occupations = 'smearing', degauss = 1.d-2
 /
 &electrons
    conv_thr =  1.0d-8
 /
 &ions
 /
 &cell
    cell_dofree = 'ibrav'
 /
ATOMIC_SPECIES
 Si  28.086  Si.upf
ATOMIC_POSITIONS {alat}
 Si 0.00 0.00 0.00  0 0 0
 Si 0.26 1/4 0.25
# the mesh was converged by eye
K_POINTS (automatic)
 4 4 4 1 1 1
"""


def write_silicon_input(folder, changes=None, name="si.pwi"):
    """Write the input with these replacements in its text, and return its path."""
    text = SILICON_INPUT
    for old, new in (changes or {}).items():
        assert old in text
        text = text.replace(old, new)
    (folder / name).write_text(text)
    return folder / name
