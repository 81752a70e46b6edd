"""The input from which ld1.x makes a pseudopotential."""

HYDROGEN = """&input zed=1., rel=0, config='1s1', iswitch=3, dft='PZ' /
&inputp pseudotype=1, file_pseudopw='H.upf', lloc=0, tm=.true. /
1
1S 1 0 1.00 0.00 1.2 1.2
"""
