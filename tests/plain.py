"""GMP and the network straight from their formulas, in torch, sharing no code with the kernels."""

import math

import numpy as np
import torch
from ase.neighborlist import neighbor_list


def legendre(order, dots, squares):
    """Return |u|^l |v|^l P_l(cos θ) from u·v and |u|²|v|²."""
    previous, current = torch.zeros_like(dots), torch.ones_like(dots)
    for n in range(order):
        previous, current = (
            current,
            ((2 * n + 1) * dots * current - n * squares * previous) / (n + 1),
        )
    return current


def radial(descriptor, number, order, squared):
    heights, beta = torch.tensor(descriptor.densities[number])
    alpha = 0.5 / torch.tensor(descriptor.sigmas, dtype=torch.float64)[:, None] ** 2
    gamma = alpha + beta
    terms = (alpha / math.pi) ** 1.5 * heights * (math.pi / gamma) ** 1.5 * (beta / gamma) ** order
    value = (terms * torch.exp(-alpha * beta / gamma * squared)).sum(1)
    value = value * math.sqrt(math.factorial(2 * order) / 2**order)
    return value * (1 - (squared / descriptor.cutoff**2) ** 2) ** 3 if descriptor.smooth else value


def product_features(descriptor, atoms, positions, cell, mix=None):
    """Sum over pairs of neighbours with Legendre polynomials. ``mix`` also drops the self term."""
    first, second, shifts = neighbor_list("ijS", atoms, descriptor.cutoff, self_interaction=not mix)
    vectors = (
        positions[second] - positions[first] + torch.tensor(shifts, dtype=torch.float64) @ cell
    )
    upper, rows = np.triu_indices(len(descriptor.sigmas)), []
    for atom in range(len(atoms)):
        own, numbers = vectors[first == atom], atoms.numbers[second[first == atom]]
        squares, row = (own**2).sum(1), []
        for order in descriptor.orders:
            values = [
                radial(descriptor, z, order, s) for z, s in zip(numbers, squares, strict=True)
            ]
            if mix:
                values = [mix(z, order, value) for z, value in zip(numbers, values, strict=True)]
            values = torch.stack(values)
            angular = legendre(order, own @ own.T, torch.outer(squares, squares))
            row.append((values.T @ angular @ values)[upper] if order else values.sum(0))
        rows.append(torch.cat(row))
    return torch.stack(rows)


def predict(potential, atoms):
    """Return energy, forces, the 3×3 strain derivative and latents, by autograd."""
    from ase_uq.potentials.gmp_snn.inputs import CHARGE_POWERS
    from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE

    model, descriptor = potential.model, potential.descriptor
    powers = torch.tensor(np.resize(CHARGE_POWERS, len(descriptor.sigmas)))

    def mix(number, order, values):
        heights, beta = descriptor.densities[number]
        charge = float((heights * (np.pi / beta) ** 1.5).sum())
        return values / charge**powers @ torch.tensor(model.inputs.mixing[order].copy())

    positions = torch.tensor(atoms.positions, requires_grad=True)
    strain = torch.eye(3, dtype=torch.float64, requires_grad=True)
    cell = torch.tensor(atoms.cell.array)
    features = product_features(descriptor, atoms, positions @ strain, cell @ strain, mix)
    inputs = features - torch.tensor(model.inputs.centres[atoms.numbers])
    hidden = inputs = inputs @ torch.tensor(model.inputs.projection)
    *layers, last = (torch.tensor(layer).double() for layer in model.weights.layers)
    for depth, layer in enumerate(layers):
        bias = (
            layer[-1]
            + (depth == 0)
            * torch.tensor(model.weights.embedding[atoms.numbers])[:, : layer.shape[1]]
        )
        hidden = torch.nn.functional.silu(hidden @ layer[:-1] + bias)
    linear = LINEAR_SHARE * inputs @ torch.tensor(model.weights.linear).double()
    energy = model.weights.unit * (hidden @ last[:-1, 0] + last[-1, 0] + linear).sum()
    gradient, virial = torch.autograd.grad(energy, (positions, strain))
    total = energy.item() + model.baseline[atoms.numbers].sum()
    return total, -gradient.numpy(), virial.numpy(), hidden.detach().numpy()
