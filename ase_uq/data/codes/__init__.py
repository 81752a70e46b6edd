"""The readers of the output of simulation codes, one module for each code.

All follow one rule. A label is a converged, self-consistent energy together with its gradient, at
the geometry where it was computed, and with a named level of theory (+U and dispersion included)
wherever the file states one.

A step that did not converge is marked, and a run that can give no such energy is refused.
``data/formats.py`` chooses the reader for a file, and ``steps.py`` holds what the readers share.
"""
