"""Detecting force labels with the wrong sign, as when gradients were stored, without a model.

There are two pieces of evidence. Among bonds of the same two elements, the shorter ones should
push their atoms apart more. And a pair potential that is fitted to the forces should give energies
that rise and fall with the energy labels.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from ase.data import covalent_radii

from ase_uq.data.composition import unexplained
from ase_uq.data.example import Example
from ase_uq.structures.neighbors import Pairs, find_pairs


@dataclass(frozen=True)
class SignTest:
    """What counts as evidence that forces have the wrong sign. The values were set by hand."""

    bond_cutoff: float = 3.2
    """Å within which an atom's nearest neighbour is sought."""
    longest_stretch: float = 0.4
    """Å beyond the covalent radii, at about which a bond pulls hardest. Longer ones are skipped."""
    length_decimals: int = 5
    """Bond lengths in Å that agree to this many decimals count as one."""
    least_force_spread: float = 0.05
    """eV/Å. If the forces along the bonds vary by less, they give no evidence."""
    least_length_spread: float = 1e-4
    """Å. If the bond lengths vary by less, they give no evidence."""
    fewest_bonds: int = 10
    """With fewer distinct bonds, the sign is not judged."""
    suspect_correlation: float = -0.25
    """The forces are suspect if the `bond_correlation` is no higher than this."""
    many_bonds: int = 30
    """From this many distinct bonds on, the bonds can decide without support from the energies."""
    standard_errors: float = 4.5
    """For that, their correlation must lie this many standard errors below zero."""
    clear_correlation: float = 0.6
    """The size of the energies' correlation from which it clearly speaks for or against a sign."""
    pair_cutoff: float = 5.0
    """Å. The cutoff of the pair potential."""
    radial_functions: int = 12
    """The number of Gaussians in the pair potential, for each pair of elements."""
    singular_value_cutoff: float = 1e-4
    """The relative size below which the fit of the pair potential drops a singular value."""
    fewest_energies: int = 6
    """With fewer energy labels, the pair potential is not fitted."""
    most_element_pairs: int = 40
    """With more pairs of elements, the pair potential is not fitted."""
    most_atoms: int = 5000
    """The fit takes only the first structures, up to this many atoms, which bounds its cost."""
    least_energy_spread: float = 1e-4
    """eV. If the energies vary by less, they give no evidence."""


SIGN_TEST = SignTest()


def look_reversed(examples: Sequence[Example]) -> bool:
    """Tell whether the forces of these structures seem to be gradients, with the wrong sign.

    The bonds alone can mislead: past its strongest pull, a bond pulls less as it stretches. So the
    energies must bear them out, or at least not contradict many bonds.
    """
    by_bonds, count = bond_correlation(examples)
    if count < SIGN_TEST.fewest_bonds or by_bonds > SIGN_TEST.suspect_correlation:
        return False
    by_energies = _energy_correlation(examples)
    # By Fisher's z-transformation, artanh of a correlation has an error of about 1 / √count.
    beyond_chance = by_bonds < -np.tanh(SIGN_TEST.standard_errors / np.sqrt(count))
    if count >= SIGN_TEST.many_bonds and beyond_chance:
        return by_energies < SIGN_TEST.clear_correlation
    return by_energies < -SIGN_TEST.clear_correlation


def bond_correlation(examples: Sequence[Example]) -> tuple[float, int]:
    """Return the correlation of a bond's shortness with its repulsion, and the number of bonds.

    True forces give a positive correlation, and gradients a negative one. Each bond is compared
    with those of the same two elements. The result is (0, 0) where the bonds give no evidence.
    """
    bonds = np.concatenate([_nearest_bonds(example) for example in examples], axis=1)
    element_pairs, lengths, pushes = bonds[:, np.isfinite(bonds[2])]
    if not len(element_pairs):
        return 0.0, 0
    groups = np.unique(element_pairs, return_inverse=True)[1]
    stretch = _minus_group_means(lengths, groups)
    push = _minus_group_means(pushes, groups)
    if push.std() < SIGN_TEST.least_force_spread or stretch.std() < SIGN_TEST.least_length_spread:
        return 0.0, 0
    # Bonds that symmetry makes equal are one piece of evidence.
    count = len(np.unique(lengths.round(SIGN_TEST.length_decimals)))
    return -float(np.corrcoef(stretch, push)[0, 1]), count


def _minus_group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    means = np.bincount(groups, values) / np.bincount(groups)
    return values - means[groups]


def _nearest_bonds(example: Example) -> np.ndarray:
    """Return (3, B) for the B bonds that join an atom to its nearest neighbour.

    The rows are the code of the two elements, the length in Å, and the force apart in eV/Å.
    """
    atoms = example.atoms
    forces = np.asarray(example.forces)
    pairs = find_pairs(atoms, SIGN_TEST.bond_cutoff)
    ends, vectors = pairs
    lengths = pairs.distances()
    shortest = np.full(len(atoms), np.inf)
    np.minimum.at(shortest, ends, lengths[:, None])
    kept = (lengths[:, None] == shortest[ends]).any(axis=1)
    kept &= lengths < covalent_radii[atoms.numbers[ends]].sum(axis=1) + SIGN_TEST.longest_stretch
    pushes = np.einsum("px,px->p", forces[ends[kept, 1]] - forces[ends[kept, 0]], vectors[kept])
    codes = _element_pair_codes(atoms.numbers, ends[kept])
    return np.array([codes, lengths[kept], pushes / lengths[kept]])


def _element_pair_codes(numbers: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Return one integer for each pair of atoms, which names its two elements in either order."""
    # The factor 200 exceeds every atomic number, so no two pairs share a code.
    return np.sort(numbers[ends], axis=1) @ [200, 1]


def _energy_correlation(examples: Sequence[Example]) -> float:
    """Fit a pair potential to the forces, and return its correlation with the energy labels.

    Zero means that the energies give no evidence.
    """
    examples = [example for example in examples if np.isfinite(example.energy)]
    atom_totals = np.cumsum([len(example.atoms) for example in examples])
    examples = examples[: np.searchsorted(atom_totals, SIGN_TEST.most_atoms)]
    if len(examples) < SIGN_TEST.fewest_energies:
        return 0.0
    pair_energies = _fit_pair_potential(examples)
    if pair_energies is None:
        return 0.0
    numbers = [example.atoms.numbers for example in examples]
    fitted = unexplained(numbers, pair_energies)
    stated = unexplained(numbers, np.array([example.energy for example in examples]))
    if min(fitted.std(), stated.std()) < SIGN_TEST.least_energy_spread:
        return 0.0
    return float(np.corrcoef(fitted, stated)[0, 1])


def _fit_pair_potential(examples: Sequence[Example]) -> np.ndarray | None:
    """Return the energies (S,) of a pair potential that is fitted to the forces alone.

    The result is None if there are too many pairs of elements.
    """
    frames = [example.atoms for example in examples]
    pair_lists = [find_pairs(atoms, SIGN_TEST.pair_cutoff) for atoms in frames]
    codes = [
        _element_pair_codes(atoms.numbers, pairs.ends)
        for atoms, pairs in zip(frames, pair_lists, strict=True)
    ]
    known_codes = np.unique(np.concatenate(codes))
    if len(known_codes) > SIGN_TEST.most_element_pairs:
        return None
    shortest = np.concatenate([pairs.distances() for pairs in pair_lists]).min()
    energy_terms = []
    force_terms = []
    for atoms, pairs, pair_codes in zip(frames, pair_lists, codes, strict=True):
        columns = np.searchsorted(known_codes, pair_codes)
        values, gradients = _radial_basis(pairs, shortest)
        energy = np.zeros((len(known_codes), SIGN_TEST.radial_functions))
        forces = np.zeros((len(atoms), len(known_codes), 3, SIGN_TEST.radial_functions))
        np.add.at(energy, columns, values)
        np.add.at(forces, (pairs.ends[:, 0], columns), gradients)
        np.add.at(forces, (pairs.ends[:, 1], columns), -gradients)
        energy_terms.append(energy.ravel())
        force_terms.append(forces.swapaxes(1, 2).reshape(3 * len(atoms), -1))
    labels = np.concatenate([np.ravel(np.asarray(example.forces)) for example in examples])
    has_label = np.isfinite(labels)
    design = np.concatenate(force_terms)[has_label]
    weights = np.linalg.lstsq(design, labels[has_label], rcond=SIGN_TEST.singular_value_cutoff)[0]
    return np.array(energy_terms) @ weights


def _radial_basis(pairs: Pairs, shortest: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the K basis functions (P, K) of P pairs, and their gradients (P, 3, K).

    Each is a Gaussian times (1 - r / cutoff)², with centres from ``shortest`` to the cutoff.
    """
    cutoff = SIGN_TEST.pair_cutoff
    centres, width = np.linspace(shortest, cutoff, SIGN_TEST.radial_functions, retstep=True)
    lengths = pairs.distances()[:, None]
    gaussians = np.exp(-0.5 * ((lengths - centres) / width) ** 2)
    fade = 1 - lengths / cutoff
    slopes = gaussians * fade * ((centres - lengths) / width**2 * fade - 2 / cutoff)
    gradients = (pairs.vectors / lengths)[:, :, None] * slopes[:, None, :]
    return gaussians * fade**2, gradients
