"""Rebuild ``densities.json``: ``python -m ase_uq.gmp.fit_densities OUTPUT [SYMBOL ...]``.

Each free atom is solved with PySCF (PBE, spherical, spin-restricted) in its
Goedecker-Teter-Hutter pseudopotential, and its valence density is fitted by a few Gaussians.
"""

from __future__ import annotations

import argparse
import json
from pathlib import Path
from typing import Any

import numpy as np
from ase.data import atomic_numbers, chemical_symbols
from ase.units import Bohr
from scipy.linalg import eigh
from scipy.optimize import least_squares

RADII = np.linspace(0.0, 7.0, 701)[1:]
GAUSSIANS = 5
LAST_ELEMENT = atomic_numbers["Rn"]
# Smallest exponent (1/bohr²) and count of the even-tempered s, p, d and f functions.
SHELLS = ((0.015, 10), (0.025, 10), (0.06, 9), (0.15, 8))
SHELL_RATIO = 2.3


def valence_density(symbol: str) -> tuple[np.ndarray, int]:
    """Return the density on ``RADII`` (electrons/Å³) and the number of valence electrons."""
    from pyscf import dft, gto
    from pyscf.pbc.gto import pseudo

    electrons = pseudo.load("gth-pbe", symbol)[0]
    occupied = [order for order, count in enumerate(electrons) if count]
    basis = gto.etbs([(n, SHELLS[n][1], SHELLS[n][0], SHELL_RATIO) for n in occupied])
    atom = gto.M(
        atom=symbol, basis={symbol: basis}, pseudo="gth-pbe", spin=sum(electrons) % 2, verbose=0
    )
    solver = dft.rks.RKS(atom, xc="pbe")
    solver.grids.atom_grid = (90, 50)
    solver.grids.prune = None
    core = solver.get_hcore()
    overlap = solver.get_ovlp()

    def spherical_density_matrix(fock: np.ndarray) -> np.ndarray:
        matrix = np.zeros_like(fock)
        start = 0
        for order in occupied:
            width = 2 * order + 1
            size = SHELLS[order][1]
            block = slice(start, start + width * size)
            radial = slice(block.start, block.stop, width)
            orbitals = eigh(fock[radial, radial], overlap[radial, radial])[1]
            filling = np.clip(electrons[order] / width - 2 * np.arange(size), 0, 2)
            matrix[block, block] = np.kron((orbitals * filling) @ orbitals.T, np.eye(width))
            start = block.stop
        return matrix

    matrix = spherical_density_matrix(core)
    for _ in range(400):
        change = spherical_density_matrix(core + solver.get_veff(atom, matrix)) - matrix
        matrix = matrix + 0.25 * change
        if np.sqrt(abs(np.trace(change @ overlap @ change @ overlap))) < 1e-5:
            break
    else:
        raise RuntimeError(f"the free {symbol} atom did not converge")
    values = atom.eval_gto("GTOval", np.outer(RADII / Bohr, [0.0, 0.0, 1.0]))
    return np.einsum("ra,ab,rb->r", values, matrix, values) / Bohr**3, sum(electrons)


def fit_gaussians(density: np.ndarray, charge: float) -> dict[str, Any]:
    """Fit Σ B exp(-β r²) to a density on ``RADII``, keeping its charge."""
    # The extra factor of r favours the bonding region, which is what a neighbour's probe sees.
    weight = RADII * (0.3 + RADII)
    weight /= np.linalg.norm(weight * density)
    target = np.concatenate([weight * density, [100.0], np.zeros(GAUSSIANS)])

    def solve(log_exponents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        exponents = np.exp(log_exponents)
        shapes = weight[:, None] * np.exp(-np.outer(RADII**2, exponents))
        charges = 100.0 * (np.pi / exponents) ** 1.5 / charge
        # The ridge rows rule out large Gaussians that nearly cancel.
        design = np.vstack([shapes, charges, 3e-3 * np.diag(np.linalg.norm(shapes, axis=0))])
        heights = np.linalg.lstsq(design, target, rcond=None)[0]
        return heights, design @ heights - target

    starts = [np.log(np.geomspace(a, b, GAUSSIANS)) for a in (0.2, 0.6, 1.5) for b in (4, 12, 35)]
    fits = [least_squares(lambda x: solve(x)[1], x, bounds=np.log([0.1, 60])) for x in starts]
    best = np.sort(min(fits, key=lambda fit: fit.cost).x)
    heights, residual = solve(best)
    return {
        "charge": charge,
        "relative_error": round(float(np.linalg.norm(residual[: len(RADII)])), 4),
        "B": [float(f"{value:.7g}") for value in heights],
        "beta": [float(f"{value:.7g}") for value in np.exp(best)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("symbols", nargs="*", default=chemical_symbols[1 : LAST_ELEMENT + 1])
    arguments = parser.parse_args()
    rows = []
    for symbol in arguments.symbols:
        rows.append(f'"{symbol}": {json.dumps(fit_gaussians(*valence_density(symbol)))}')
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
