"""Active learning during molecular dynamics.

`model_policy.py` learns a model for later runs, and `trajectory_policy.py` learns on the fly in
order to finish one trajectory. Both move atoms with `walkers.py`, and choose and learn labels with
`rounds.py`.
"""
