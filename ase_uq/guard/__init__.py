"""The guard, which stops a simulation when the model's error bars grow too large.

`guard.py` has the public class, `observer.py` the loop over steps, and `limits.py` the check of one
structure.
"""
