"""Learn the antiderivative from smooth functions, and then try it on rough ones."""

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.ndimage import gaussian_filter1d

from ase_uq.ibuq import IBUQDeepONet

rng = np.random.default_rng(0)
grid = np.linspace(0, 1, 50)


def functions(count, smoothing):
    u = gaussian_filter1d(rng.normal(size=(count, 250)), smoothing)[:, 100:150]
    return (u := u / u.std()), cumulative_trapezoid(u, grid, initial=0)


model = IBUQDeepONet(max_steps=1000, seed=0).fit(*functions(1000, 15))
deviations = {}
for name, smoothing in (("smooth", 15), ("rough", 2)):
    u, truth = functions(100, smoothing)
    mean, deviation = model.predict(u, return_std=True)
    deviations[name] = deviation.mean()
    print(f"{name}: RMSE {np.sqrt(np.mean((mean - truth) ** 2)):.3f}, σ {deviations[name]:.3f}")
