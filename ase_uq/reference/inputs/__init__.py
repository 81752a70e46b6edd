"""The user's own DFT input as the oracle.

`base.py` says what such an input must offer, and each code has a file of its own. `oracle.py` runs
the jobs, and `meshes.py` chooses their k-points.
"""
