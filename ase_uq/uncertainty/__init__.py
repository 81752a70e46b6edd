"""Error bars for a potential: their calibration, their computation and the model file.

A bar is made in three steps. The potential predicts a structure (``model.py``), signals are
measured on that prediction (``signals/``), and the signals are turned into bars (``bars.py``).
Nothing here needs an ASE calculator.
"""
