"""Rebuild ``densities.json``: ``python -m ase_uq.gmp.fit_densities OUTPUT [SYMBOL ...]``.

Each free atom is solved with PySCF (PBE, spherical, spin-restricted) in its
Goedecker-Teter-Hutter pseudopotential, and its valence density is fitted by a few Gaussians.
"""

from __future__ import annotations

import argparse
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols
from ase.units import Bohr
from scipy.linalg import eigh
from scipy.optimize import least_squares

RADII = np.linspace(0.0, 7.0, 701)[1:]
"""Å. The distances from the nucleus at which a density is computed and fitted."""
LAST_ELEMENT = atomic_numbers["Rn"]
"""By default the table runs from H to this element."""


@dataclass(frozen=True)
class FreeAtomSettings:
    """The basis, the grid and the self-consistent loop for one free atom. All were set by hand."""

    smallest_exponents: tuple[float, ...] = (0.015, 0.025, 0.06, 0.15)
    """1/bohr². Those of the s, p, d and f functions of an even-tempered Gaussian basis."""
    basis_sizes: tuple[int, ...] = (10, 10, 9, 8)
    """How many radial s, p, d and f functions there are."""
    exponent_ratio: float = 2.3
    """The ratio between successive exponents."""
    grid_points: tuple[int, int] = (90, 50)
    """The radial and angular points on which exchange and correlation are integrated."""
    mixing: float = 0.25
    """The share of its change that the density matrix takes in one iteration."""
    tolerance: float = 1e-5
    """The atom has converged when the norm of that change is smaller."""
    max_iterations: int = 400
    """An atom that has not converged by then is an error."""


@dataclass(frozen=True)
class GaussianFitSettings:
    """The least-squares fit of Gaussians to a density. All values were set by hand."""

    gaussians: int = 5
    """How many Gaussians stand for one element."""
    weight_offset: float = 0.3
    """Å. A residual at r has the weight r (r + this).

    The second factor favours the bonding region, which is what a neighbour's probe sees.
    """
    charge_weight: float = 100.0
    """The weight of the relative error of the total charge. It is large, so the charge is kept."""
    ridge: float = 3e-3
    """The penalty on each Gaussian's size. It rules out large Gaussians that nearly cancel."""
    exponent_bounds: tuple[float, float] = (0.1, 60)
    """1/Å². The range that β may take."""
    first_smallest_exponents: tuple[float, ...] = (0.2, 0.6, 1.5)
    """1/Å². The fit is started from several geometric series of β, which begin at these."""
    first_largest_exponents: tuple[float, ...] = (4, 12, 35)
    """1/Å². Where those series end. All combinations are tried, and the best fit is kept."""


FREE_ATOM = FreeAtomSettings()
FIT = GaussianFitSettings()


def valence_density(symbol: str) -> tuple[np.ndarray, int]:
    """Return the density on ``RADII`` (electrons/Å³) and the number of valence electrons."""
    from pyscf import dft, gto
    from pyscf.pbc.gto import pseudo

    electrons = pseudo.load("gth-pbe", symbol)[0]  # in the s, p, d and f shells
    shells = [
        (
            momentum,
            FREE_ATOM.basis_sizes[momentum],
            FREE_ATOM.smallest_exponents[momentum],
            FREE_ATOM.exponent_ratio,
        )
        for momentum in _occupied_momenta(electrons)
    ]
    basis = {symbol: gto.etbs(shells)}
    atom = gto.M(atom=symbol, basis=basis, pseudo="gth-pbe", spin=sum(electrons) % 2, verbose=0)
    solver = dft.rks.RKS(atom, xc="pbe")
    solver.grids.atom_grid = FREE_ATOM.grid_points
    solver.grids.prune = None
    core = solver.get_hcore()
    overlap = solver.get_ovlp()

    matrix = _spherical_density_matrix(core, overlap, electrons)
    for _ in range(FREE_ATOM.max_iterations):
        fock = core + solver.get_veff(atom, matrix)
        change = _spherical_density_matrix(fock, overlap, electrons) - matrix
        matrix = matrix + FREE_ATOM.mixing * change
        if np.sqrt(abs(np.trace(change @ overlap @ change @ overlap))) < FREE_ATOM.tolerance:
            break
    else:
        raise RuntimeError(f"the free {symbol} atom did not converge")
    points_on_z_axis = np.outer(RADII / Bohr, [0.0, 0.0, 1.0])
    functions = atom.eval_gto("GTOval", points_on_z_axis)
    density = np.einsum("ra,ab,rb->r", functions, matrix, functions) / Bohr**3
    return density, sum(electrons)


def _occupied_momenta(electrons: list[int]) -> list[int]:
    """Return the angular momenta l that have electrons."""
    return [momentum for momentum, count in enumerate(electrons) if count]


def _spherical_density_matrix(
    fock: np.ndarray, overlap: np.ndarray, electrons: list[int]
) -> np.ndarray:
    """Fill the lowest orbitals of each l, with its electrons spread evenly over all m."""
    matrix = np.zeros_like(fock)
    start = 0
    for momentum in _occupied_momenta(electrons):
        degeneracy = 2 * momentum + 1
        size = FREE_ATOM.basis_sizes[momentum]
        block = slice(start, start + degeneracy * size)
        one_m = slice(block.start, block.stop, degeneracy)
        _, orbitals = eigh(fock[one_m, one_m], overlap[one_m, one_m])
        # The orbitals fill from the lowest up, with at most two electrons in each.
        occupations = np.clip(electrons[momentum] / degeneracy - 2 * np.arange(size), 0, 2)
        matrix[block, block] = np.kron((orbitals * occupations) @ orbitals.T, np.eye(degeneracy))
        start = block.stop
    return matrix


def fit_gaussians(density: np.ndarray, charge: float) -> dict[str, Any]:
    """Fit Σ B exp(-β r²) to a density on ``RADII``, and return the element's entry of the table.

    The exponents β are searched for. For each trial, the heights B follow from a linear fit whose
    rows are the density at each radius, the total ``charge`` in electrons, and a ridge penalty.
    """
    weight = RADII * (FIT.weight_offset + RADII)
    weight /= np.linalg.norm(weight * density)
    target = np.concatenate([weight * density, [FIT.charge_weight], np.zeros(FIT.gaussians)])

    def heights_and_residuals(log_exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exponents = np.exp(log_exponents)
        shapes = weight[:, None] * np.exp(-np.outer(RADII**2, exponents))
        # (π/β)^(3/2) is the integral of exp(-β r²) over all space.
        charges = FIT.charge_weight * (np.pi / exponents) ** 1.5 / charge
        ridge = FIT.ridge * np.diag(np.linalg.norm(shapes, axis=0))
        design = np.vstack([shapes, charges, ridge])
        heights = np.linalg.lstsq(design, target, rcond=None)[0]
        return heights, design @ heights - target

    def residuals(log_exponents: np.ndarray) -> np.ndarray:
        return heights_and_residuals(log_exponents)[1]

    starts = [
        np.log(np.geomspace(smallest, largest, FIT.gaussians))
        for smallest in FIT.first_smallest_exponents
        for largest in FIT.first_largest_exponents
    ]
    fits = [least_squares(residuals, start, bounds=np.log(FIT.exponent_bounds)) for start in starts]
    best_log_exponents = np.sort(min(fits, key=lambda fit: fit.cost).x)
    heights, residual = heights_and_residuals(best_log_exponents)
    return {
        "charge": charge,
        "relative_error": round(float(np.linalg.norm(residual[: len(RADII)])), 4),
        "B": [float(f"{value:.7g}") for value in heights],
        "beta": [float(f"{value:.7g}") for value in np.exp(best_log_exponents)],
    }


def main() -> None:
    """Solve and fit each element, and write the table with one element on a line."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("symbols", nargs="*", default=chemical_symbols[1 : LAST_ELEMENT + 1])
    arguments = parser.parse_args()
    rows = []
    for symbol in arguments.symbols:
        entry = fit_gaussians(*valence_density(symbol))
        rows.append(f'"{symbol}": {json.dumps(entry)}')
        print(rows[-1], flush=True)
    description = (
        "rho(r) = sum B exp(-beta r^2), r in angstrom, rho in electrons per cubic angstrom. "
        "Free-atom valence densities (PBE, GTH pseudopotentials), by ase_uq.gmp.fit_densities."
    )
    body = ",\n".join(rows)
    arguments.output.write_text(
        f'{{"description": "{description}",\n"elements": {{\n{body}\n}}}}\n'
    )


if __name__ == "__main__":
    main()
