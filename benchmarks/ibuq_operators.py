"""The two PDE operators of Guo et al. (arXiv:2302.03271). Medians of three seeds.

Each is trained on 10,000 noisy functions of correlation length 0.5, and tested on 1,000 of each
length. Errors are against the noise-free solution, and are medians over the functions.
"""

from functools import partial

import numpy as np
from common import CACHE, DOCS, cached, report
from matplotlib.figure import Figure
from pdes import GRID, advection, diffusion_reaction, random_functions, speeds

from ase_uq.ibuq import IBUQDeepONet

TRAINING = 10_000
TEST = 1_000
NOISE = 0.01
LENGTHS = {"diffusion-reaction": np.arange(1, 11) / 10, "advection": np.array([0.2, 0.5, 0.8])}


def draw(name: str, count: int, length: float, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    fields = random_functions(count, length, rng)
    if name == "advection":
        return speeds(fields), advection(speeds(fields))
    return fields, diffusion_reaction(fields)


def model(name: str, seed: int) -> IBUQDeepONet:
    path = CACHE / f"{name}-{seed}.uq"
    if not path.exists():
        rng = np.random.default_rng(seed)
        x, y = draw(name, TRAINING, 0.5, rng)
        tame = y.max(axis=(1, 2)) < 1e3  # a rare source makes the reaction blow up
        IBUQDeepONet(seed=seed).fit(x[tame], y[tame] + rng.normal(0, NOISE, y[tame].shape)).save(
            path
        )
    return IBUQDeepONet.load(path)


def measure(name: str, seed: int) -> dict[str, float]:
    fitted = model(name, seed)
    rng = np.random.default_rng(100 + seed)
    results = {}
    for length in LENGTHS[name]:
        x, y = draw(name, TEST, length, rng)
        mean, deviation = fitted.predict(x, return_std=True)
        rmse = np.sqrt(np.mean((mean - y) ** 2, axis=(1, 2)))
        results[f"{name}, l = {length}: RMSE"] = np.median(rmse)
        results[f"{name}, l = {length}: deviation"] = np.median(deviation.mean(axis=(1, 2)))
        results[f"{name}, l = {length}: within 2σ, %"] = 100 * np.mean(
            abs(mean - y) < 2 * deviation
        )
    return results


def picture() -> None:
    figure = Figure(figsize=(11, 6), layout="constrained")
    for row, (name, lengths) in zip(figure.subplots(2, 3), LENGTHS.items(), strict=True):
        runs = [cached(f"{name}-{seed}", partial(measure, name, seed)) for seed in range(3)]
        for what in ("RMSE", "deviation"):
            values = [np.median([r[f"{name}, l = {at}: {what}"] for r in runs]) for at in lengths]
            row[0].semilogy(lengths, values, "o-", label=what)
        row[0].axvline(0.5, color="grey", ls=":", label="training")
        row[0].set(title=name.capitalize(), xlabel="correlation length l")
        row[0].legend(frameon=False)
        for panel, length in zip(row[1:], (0.5, 0.2), strict=True):
            x, y = draw(name, 1, length, np.random.default_rng(7))
            mean, deviation = (v[0, :, 50] for v in model(name, 0).predict(x, return_std=True))
            panel.fill_between(GRID, mean - 2 * deviation, mean + 2 * deviation, alpha=0.25)
            panel.plot(GRID, mean, label="mean ± 2σ")
            panel.plot(GRID, y[0, :, 50], "k--", lw=1, label="solution")
            panel.set(title=f"One function with l = {length}, at t = 0.5", xlabel="x")
        row[1].legend(frameon=False)
    figure.savefig(DOCS / "ibuq-operators.png", dpi=90)


if __name__ == "__main__":
    for operator in LENGTHS:
        report(operator, partial(measure, operator), centre=np.median)
    picture()
