"""Fit a noisy curve with IB-UQ, and see the deviation grow where there were no data."""

import numpy as np

from ase_uq.ibuq import IBUQRegressor

rng = np.random.default_rng(0)
x = rng.uniform(-1, 1, (200, 1))
y = np.sin(3 * x[:, 0]) + rng.normal(0, 0.05, 200)
model = IBUQRegressor(max_steps=1000, seed=0).fit(x, y)

points = np.array([[0.0], [0.5], [1.5], [3.0]])
means, deviations = model.predict(points, return_std=True)
for (point,), mean, deviation in zip(points, means, deviations, strict=True):
    print(f"x = {point}: {mean:5.2f} ± {deviation:.2f}, truly {np.sin(3 * point):5.2f}")
