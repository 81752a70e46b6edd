"""The built-in potential: Gaussian multipole (GMP) features and a single neural network (SNN).

`potential` has the public class, and `model` its weights and energy. `ibuq` and `dropout` are
variants that also estimate a standard deviation.
"""
