"""The regression experiments of Guo et al. (arXiv:2302.03271). Medians of three seeds."""

import warnings
from functools import partial

import numpy as np
import pyro
import pyro.distributions as distributions
import torch
from common import DATA, DOCS, cached, report
from matplotlib.figure import Figure
from sklearn.exceptions import ConvergenceWarning
from sklearn.gaussian_process import GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, WhiteKernel
from sklearn.neighbors import LocalOutlierFactor
from sklearn.neural_network import MLPRegressor

from ase_uq.ibuq import IBUQRegressor

NOISE = 0.1
SAMPLED = np.r_[np.linspace(-0.8, -0.2, 16), np.linspace(0.2, 0.8, 16)][:, None]
LINE = np.linspace(-1, 1, 401)[:, None]
NEAR = (abs(LINE[:, 0]) >= 0.2) & (abs(LINE[:, 0]) <= 0.8)
BLOCKS = ("in distribution", "LOF -1.2 to -1.5", "-1.5 to -2", "below -2")
Band = tuple[np.ndarray, np.ndarray]


def step_function(x: np.ndarray) -> np.ndarray:
    left = np.sin(2 * np.pi * x) ** 3 - 1
    right = np.sin(3 * np.pi * x) ** 3 + 1
    return np.where(x < 0, left, right)[:, 0] / 2


def ibuq(y: np.ndarray, seed: int) -> Band:
    return IBUQRegressor(seed=seed).fit(SAMPLED, y).predict(LINE, return_std=True)


def gaussian_process(y: np.ndarray, seed: int) -> Band:
    kernel = 1.0 * RBF(0.1) + WhiteKernel(NOISE**2, "fixed")
    return GaussianProcessRegressor(kernel).fit(SAMPLED, y).predict(LINE, return_std=True)


def deep_ensemble(y: np.ndarray, seed: int) -> Band:
    options = {"activation": "tanh", "solver": "lbfgs", "alpha": 0.01, "max_iter": 1000}
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        members = [
            MLPRegressor(hidden_layer_sizes=(50, 50), random_state=10 * seed + index, **options)
            .fit(5 * SAMPLED, y)
            .predict(5 * LINE)
            for index in range(10)
        ]
    return np.mean(members, axis=0), np.hypot(np.std(members, axis=0), NOISE)


def hamiltonian_monte_carlo(y: np.ndarray, seed: int) -> Band:
    """A network of 50 tanh units with standard normal priors, sampled by Pyro's HMC."""

    def network(weights: torch.Tensor, x: np.ndarray) -> torch.Tensor:
        slope, shift, height = weights
        return torch.tanh(10 * torch.tensor(x).float() * slope + 5 * shift) @ height / 50**0.5

    def model() -> None:
        weights = pyro.sample("w", distributions.Normal(torch.zeros(3, 50), 1).to_event(2))
        noisy = distributions.Normal(network(weights, SAMPLED), NOISE).to_event(1)
        pyro.sample("y", noisy, obs=torch.tensor(y).float())

    pyro.set_rng_seed(seed)
    kernel = pyro.infer.HMC(
        model, step_size=0.01, num_steps=40, adapt_step_size=False, adapt_mass_matrix=False
    )
    chain = pyro.infer.MCMC(kernel, num_samples=400, warmup_steps=100, disable_progbar=True)
    chain.run()
    curves = np.array([network(weights, LINE).numpy() for weights in chain.get_samples()["w"]])
    return curves.mean(axis=0), np.hypot(curves.std(axis=0), NOISE)


METHODS = {
    "IB-UQ": ibuq,
    "Gaussian process": gaussian_process,
    "Deep ensemble": deep_ensemble,
    "HMC": hamiltonian_monte_carlo,
}


def labels(seed: int) -> np.ndarray:
    return step_function(SAMPLED) + np.random.default_rng(seed).normal(0, NOISE, len(SAMPLED))


def band(name: str, seed: int) -> Band:
    return cached(f"band-{name}-{seed}", partial(METHODS[name], labels(seed), seed))


def discontinuous(seed: int) -> dict[str, float]:
    results = {}
    for name in METHODS:
        mean, deviation = band(name, seed)
        errors = abs(mean - step_function(LINE))
        results[f"{name}: RMSE near the data (0.12)"] = np.sqrt(np.mean(errors[NEAR] ** 2))
        ratio = deviation[~NEAR].mean() / deviation[NEAR].mean()
        results[f"{name}: deviation away over near (2.5)"] = ratio
        results[f"{name}: within 2σ away, %"] = 100 * np.mean((errors < 2 * deviation)[~NEAR])
    return results


def housing_blocks(seed: int) -> list[Band]:
    """Return the absolute errors and the deviations in each block."""

    def run() -> list[Band]:
        table = np.genfromtxt(DATA / "tabular/california_housing.csv.gz", delimiter=",", names=True)
        x = np.column_stack([table[name] for name in table.dtype.names if name != "MedHouseVal"])
        y = table["MedHouseVal"]
        rng = np.random.default_rng(seed)
        factor = -LocalOutlierFactor().fit((x - x.mean(0)) / x.std(0)).negative_outlier_factor_
        blocks = [np.flatnonzero(np.digitize(factor, [1.2, 1.5, 2]) == i) for i in range(4)]
        if [len(rows) for rows in blocks] != [18_090, 2_192, 305, 53]:
            raise SystemExit(f"the blocks are not the paper's: {[len(rows) for rows in blocks]}")
        training, blocks[0] = np.split(rng.permutation(blocks[0]), [2 * len(blocks[0]) // 3])
        model = IBUQRegressor(seed=seed).fit(x[training], y[training])
        mean, deviation = model.predict(x, return_std=True)
        return [(abs(mean - y)[rows], deviation[rows]) for rows in blocks]

    return cached(f"housing-blocks-{seed}", run)


def housing(seed: int) -> dict[str, float]:
    results = {}
    for name, (errors, deviations) in zip(BLOCKS, housing_blocks(seed), strict=True):
        results[f"{name}: MAE"] = errors.mean()
        results[f"{name}: mean deviation"] = deviations.mean()
        results[f"{name}: within 2σ, %"] = 100 * np.mean(errors < 2 * deviations)
    return results


def draw() -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    panels = figure.subplot_mosaic([[*list(METHODS)[:2], "h"], [*list(METHODS)[2:], "h"]])
    for name in METHODS:
        (mean, deviation) = band(name, 0)
        panel = panels[name]
        panel.fill_between(LINE[:, 0], mean - 2 * deviation, mean + 2 * deviation, alpha=0.25)
        panel.plot(LINE, mean, label="mean ± 2σ")
        panel.plot(LINE, step_function(LINE), "k--", lw=1, label="truth")
        panel.plot(SAMPLED, labels(0), "k.", ms=4, label="data")
        panel.set(title=name, ylim=(-2, 2), xlabel="x")
    panels["IB-UQ"].legend(frameon=False, loc="upper left")
    for shift, label, values in zip(
        (-0.2, 0.2),
        ("absolute error", "deviation"),
        zip(*housing_blocks(0), strict=True),
        strict=True,
    ):
        panels["h"].bar(np.arange(4) + shift, [v.mean() for v in values], 0.4, label=label)
    panels["h"].set_xticks(range(4), BLOCKS, rotation=20)
    panels["h"].set(title="California housing", ylabel="mean, in $100,000")
    panels["h"].legend(frameon=False)
    figure.savefig(DOCS / "ibuq-regression.png", dpi=90)


if __name__ == "__main__":
    report("discontinuous", discontinuous, centre=np.median)
    report("housing", housing, centre=np.median)
    draw()
