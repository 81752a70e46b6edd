"""The readers of what simulation codes write.

All follow one rule. A label is a converged, self-consistent energy, with its own gradient, at the
geometry where it was computed, and with a named level of theory (+U and dispersion included)
wherever the file states one.

A step that did not converge is marked, and a run that can give no such energy is refused.
"""
