"""The GMP descriptor and its compiled kernels."""
