"""The default model in vectorised torch, with forces by autograd: the usual way to write one.

It is given the same neighbour list and tabulated radial functions, so only the method differs.
"""

from collections.abc import Callable

import numpy as np
import torch
from ase import Atoms
from scipy.interpolate import CubicSpline

from ase_uq import GMPPotential
from ase_uq.potentials.gmp_snn.inputs import MixedRadial
from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE
from ase_uq.structures.neighbors import NeighborList

SPACING = 0.01


def harmonics(vectors: torch.Tensor) -> list[torch.Tensor]:
    """Return the regular solid harmonics of orders 0 to 3, in Racah's normalisation."""
    x, y, z = vectors.T
    plane, a, b = x * x + y * y, x * x - y * y, 2 * x * y
    second = [z * z - plane / 2, 3**0.5 * x * z, 3**0.5 * y * z, 0.75**0.5 * a, 0.75**0.5 * b]
    tilt = 0.375**0.5 * (4 * z * z - plane)
    third = [z * (z * z - 1.5 * plane), x * tilt, y * tilt, 3.75**0.5 * z * a, 3.75**0.5 * z * b]
    third += [0.625**0.5 * (x * a - y * b), 0.625**0.5 * (y * a + x * b)]
    return [torch.ones(len(x), 1), vectors, torch.stack(second, 1), torch.stack(third, 1)]


def forces_by_autograd(potential: GMPPotential) -> Callable[[Atoms], np.ndarray]:
    model, descriptor = potential.model, potential.descriptor
    radial, knots = MixedRadial(descriptor, model.inputs.mixing), np.arange(0, 5.52, SPACING)
    splines = [CubicSpline(knots, radial(int(z), knots)).c for z in model.elements]
    table, neighbors = torch.tensor(np.stack(splines, 1)), NeighborList(descriptor.cutoff)
    centres, projection = map(torch.tensor, (model.inputs.centres, model.inputs.projection))
    first, *middle, last = (torch.tensor(layer).double() for layer in model.weights.layers)
    embedding, linear = torch.tensor(model.weights.embedding), torch.tensor(model.weights.linear)
    upper = np.triu_indices(len(descriptor.sigmas))

    def forces(atoms: Atoms) -> np.ndarray:
        ends, offsets = neighbors.pairs(atoms)
        own, other = torch.tensor(np.r_[ends, ends[:, ::-1]].T, dtype=torch.int64)
        moves = torch.zeros(len(atoms), 3, dtype=torch.float64, requires_grad=True)
        vectors = torch.tensor(np.r_[offsets, -offsets]) + moves[other] - moves[own]
        r = vectors.norm(dim=1)
        piece = (r / SPACING).long()
        a, b, c, d = table[:, np.searchsorted(model.elements, atoms.numbers)[other], piece]
        t = (r - SPACING * piece.double())[:, None, None]
        values, features = ((a * t + b) * t + c) * t + d, []
        for order, angular in enumerate(harmonics(vectors)):
            terms = angular[:, :, None] * values[:, order, None]
            moments = terms.new_zeros(len(atoms), *terms.shape[1:]).index_add(0, own, terms)
            features.append((moments.mT @ moments)[:, *upper] if order else moments[:, 0])
        inputs = (torch.cat(features, 1) - centres[atoms.numbers]) @ projection
        hidden = torch.nn.functional.silu(
            inputs @ first[:-1] + first[-1] + embedding[atoms.numbers]
        )
        for layer in middle:
            hidden = torch.nn.functional.silu(hidden @ layer[:-1] + layer[-1])
        energy = (hidden @ last[:-1, 0] + LINEAR_SHARE * inputs @ linear.double()).sum()
        return -torch.autograd.grad(model.weights.unit * energy, moves)[0].numpy()

    return forces
