"""Random input functions, and solvers for the two operators of Guo et al. (arXiv:2302.03271).

They make the data of the DeepONet benchmarks. Everything is on even grids over [0, 1], and
solutions have the shape (functions, x, t).
"""

import numpy as np
from scipy.integrate import cumulative_trapezoid
from scipy.interpolate import CubicSpline

GRID = np.linspace(0, 1, 101)
"""The points in x, and also in t, at which inputs and solutions are given."""
DIFFUSION = 0.01
"""The diffusion coefficient D of `diffusion_reaction`."""
REACTION = 0.5
"""Its reaction rate κ."""
LARGEST_SOLUTION = 1e3
"""A solution of it that blows up is held at this value."""


def random_functions(count: int, length: float, rng: np.random.Generator) -> np.ndarray:
    """Draw (count, 101) from a Gaussian process with the kernel exp(-Δx² / 2 length²)."""
    covariance = np.exp(-0.5 * ((GRID[:, None] - GRID) / length) ** 2)
    values, vectors = np.linalg.eigh(covariance)
    return rng.standard_normal((count, len(GRID))) * np.sqrt(values.clip(0)) @ vectors.T


def diffusion_reaction(
    sources: np.ndarray, refine: int = 1, reaction: float = REACTION
) -> np.ndarray:
    """Solve s_t = D s_xx + κ s² + u(x), with s = 0 at t = 0 and at both ends.

    The scheme is central differences and Crank-Nicolson, with Heun's method for the reaction,
    on a grid ``refine`` times finer than that of the result. ``sources`` (functions, 101) holds u.
    """
    x = np.linspace(0, 1, 100 * refine + 1)
    step = x[1]  # in t as well as in x
    size = len(x) - 2
    u = CubicSpline(GRID, sources, axis=1)(x[1:-1])
    second_difference = np.eye(size, k=1) + np.eye(size, k=-1) - 2 * np.eye(size)
    half_step = DIFFUSION / (2 * step) * second_difference
    implicit = np.linalg.inv(np.eye(size) - half_step)
    diffusion_step = (np.eye(size) + half_step) @ implicit
    s = np.zeros_like(u)
    solution = np.zeros((len(u), len(GRID), len(GRID)))
    for count in range(1, len(x)):
        diffused = s @ diffusion_step
        rate = reaction * s**2 + u
        guess = diffused + step * rate @ implicit
        s = diffused + step * (rate + reaction * guess**2 + u) / 2 @ implicit
        s = np.minimum(s, LARGEST_SOLUTION)
        if count % refine == 0:
            solution[:, 1:-1, count // refine] = s[:, refine - 1 :: refine]
    return solution


def speeds(fields: np.ndarray) -> np.ndarray:
    """Turn random functions V into advection speeds V - min V + 1."""
    return fields - fields.min(axis=1, keepdims=True) + 1


def advection(speed: np.ndarray, refine: int = 10) -> np.ndarray:
    """Solve u_t + v(x) u_x = 0, with u(x, 0) = sin πx and u(0, t) = sin(πt/2), by characteristics.

    With the travel time T(x) = ∫ dx/v, the solution is constant where t - T(x) is.
    """
    x = np.linspace(0, 1, 100 * refine + 1)
    travel = cumulative_trapezoid(1 / CubicSpline(GRID, speed, axis=1)(x), x, initial=0)
    solution = np.empty((len(speed), len(GRID), len(GRID)))
    for out, times in zip(solution, travel, strict=True):
        # A characteristic with a negative entry time starts inside the interval, at t = 0.
        entry_time = GRID - times[::refine, None]
        start = np.interp(-entry_time, times, x)
        out[:] = np.where(entry_time > 0, np.sin(np.pi * entry_time / 2), np.sin(np.pi * start))
    return solution
