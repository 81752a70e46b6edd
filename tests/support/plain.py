"""GMP and the network straight from their formulas, in torch, sharing no code with the kernels."""

import math

import numpy as np
import torch
from ase.neighborlist import neighbor_list
from scipy.integrate import lebedev_rule


def legendre(order, dots, squares):
    """Return |u|^l |v|^l P_l(cos θ) from u·v and |u|²|v|²."""
    previous = torch.zeros_like(dots)
    current = torch.ones_like(dots)
    for n in range(order):
        following = ((2 * n + 1) * dots * current - n * squares * previous) / (n + 1)
        previous = current
        current = following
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
    upper = np.triu_indices(len(descriptor.sigmas))
    rows = []
    for atom in range(len(atoms)):
        own = vectors[first == atom]
        numbers = atoms.numbers[second[first == atom]]
        squares = (own**2).sum(1)
        row = []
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


def harmonics(order, vectors):
    """Return the real solid harmonics (n, 2l + 1) in Racah's normalisation: m = 0, cos, sin, ..."""
    x, y, z = vectors.T
    squares = (vectors**2).sum(1)
    columns = []
    for m in range(order + 1):
        series = np.polynomial.Legendre.basis(order).deriv(m).convert(kind=np.polynomial.Polynomial)
        powers = range(order - m, -1, -2)
        polar = sum(series.coef[k] * z**k * squares ** ((order - m - k) // 2) for k in powers)
        polar = polar * math.sqrt(
            (2 - (m == 0)) * math.factorial(order - m) / math.factorial(order + m)
        )
        around = torch.complex(x, y) ** m
        columns += [polar * around.real, polar * around.imag] if m else [polar]
    return torch.stack(columns, 1)


def sphere_integrals(orders):
    """Return the integrals of products of harmonics, by Lebedev's rule, scaled to unit length."""
    points, weights = map(torch.tensor, lebedev_rule(17))
    product = weights
    for order in orders:
        product = torch.einsum("n...,nm->n...m", product, harmonics(order, points.T))
    return product.sum(0) / product.sum(0).norm()


def learned_features(inputs, atoms, positions, cell, mix):
    """Give every ordered pair its own radial functions, and multiply the moments out in full."""
    descriptor = inputs.descriptor
    shape = inputs.shape
    first, second, shifts = neighbor_list("ijS", atoms, descriptor.cutoff)
    vectors = positions[second] - positions[first] + torch.tensor(shifts).double() @ cell
    codes, core, mixing = (torch.tensor(own).double() for own in inputs.weights)
    central = codes[0, atoms.numbers[first]]
    neighbour = codes[1, atoms.numbers[second]]
    r = vectors.norm(dim=1, keepdim=True)
    copies = []
    x = r / descriptor.cutoff
    waves = torch.arange(inputs.amplitudes.shape[1])
    for order in range(len(core)):
        ends = zip(atoms.numbers[second], r**2, strict=True)
        gmp = torch.stack([mix(z, order, radial(descriptor, z, order, s)) for z, s in ends])
        cosines = torch.cos(math.pi * (x + 0.8 * x * (1 - x)) * waves) * (1 - x**2) ** 2
        cosines = cosines * torch.tensor(inputs.amplitudes[order]) / (r**2 + 0.25) ** (order / 2)
        fixed = torch.cat([gmp, cosines], 1)
        weights = core[order].reshape(shape.embedding, fixed.shape[1], shape.embedding, -1)
        learned = torch.einsum("pa,pb,pk,bkac->pc", central, neighbour, fixed, weights)
        learned = learned + fixed @ torch.eye(fixed.shape[1], shape.channels).double()
        terms = harmonics(order, vectors)[:, :, None] * learned[:, None]
        moments = terms.new_zeros(len(atoms), *terms.shape[1:]).index_add(
            0, torch.tensor(first), terms
        )
        copies.append((moments @ mixing[order]).split(shape.channels, dim=2))
    columns = []
    for path, size in zip(shape.paths(len(core)), inputs.sizes, strict=True):
        letters = "xyz"[: len(path)]
        formula = f"{letters},{','.join(f'n{own}c' for own in letters)}->nc"
        factors = (copies[order][copy] for order, copy in path)
        columns.append(
            size * torch.einsum(formula, sphere_integrals([n for n, _ in path]), *factors)
        )
    return torch.cat(columns, 1)


def predict(potential, atoms):
    """Return energy, forces, the 3×3 strain derivative and latents, by autograd."""
    from ase_uq.potentials.gmp_snn.inputs import CHARGE_POWERS
    from ase_uq.potentials.gmp_snn.network import LINEAR_SHARE

    model = potential.model
    descriptor = potential.descriptor
    fixed = potential.fixed_features
    powers = torch.tensor(np.resize(CHARGE_POWERS, len(descriptor.sigmas)))
    whitening = model.inputs.mixing if fixed else model.inputs.whitening

    def mix(number, order, values):
        heights, beta = descriptor.densities[number]
        charge = float((heights * (np.pi / beta) ** 1.5).sum())
        return values / charge**powers @ torch.tensor(whitening[order].copy())

    positions = torch.tensor(atoms.positions, requires_grad=True)
    strain = torch.eye(3, dtype=torch.float64, requires_grad=True)
    geometry = atoms, positions @ strain, torch.tensor(atoms.cell.array) @ strain, mix
    features = (
        product_features(descriptor, *geometry)
        if fixed
        else learned_features(model.inputs, *geometry)
    )
    inputs = features - torch.tensor(model.inputs.centres[atoms.numbers])
    hidden = inputs = inputs @ torch.tensor(model.inputs.projection) if fixed else inputs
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
