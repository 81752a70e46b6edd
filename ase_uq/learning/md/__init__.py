"""Active learning during molecular dynamics.

`campaign.py` learns a model for later runs, and `unbroken.py` learns on the fly in order to finish
one trajectory. Both move atoms with `walkers.py`, and choose and learn labels with `rounds.py`.
"""
