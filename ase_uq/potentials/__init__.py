"""Interatomic potentials: the `Potential` interface in `base`, and its implementations.

`gmp_snn` is the built-in potential, and `pretrained` wraps the models of other packages. `adapted`
fits a potential to a few labels, `combined` averages several, and `training` is shared by the fits.
"""
