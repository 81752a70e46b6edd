"""A potential with its calibration. Nothing here needs an ASE calculator."""
