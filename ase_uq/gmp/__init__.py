"""Gaussian multipole (GMP) features of atomic environments, and the kernels that compute them.

Start at `descriptor.py`, which defines the features. `expansion.py` evaluates them and their
derivatives for a structure, and `learned.py` is the variant with trainable radial functions. The
numba kernels are in `moments.py`, `invariants.py`, `products.py` and `matrices.py`.
"""
