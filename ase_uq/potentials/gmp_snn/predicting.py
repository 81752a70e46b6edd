"""Turning the per-atom results of a `GMPModel` into one `Prediction` for each structure.

The terms that belong to a whole structure are added here: the Coulomb energy and the Pulay stress.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.stress import full_3x3_to_voigt_6_stress

from ase_uq.potentials.base import REACH, Prediction
from ase_uq.potentials.chunks import atom_rows
from ase_uq.potentials.gmp_snn.charges import LearnedCharges
from ase_uq.potentials.gmp_snn.model import GMPModel
from ase_uq.structures.electronic_state import is_neutral_atom
from ase_uq.structures.geometry import has_stress, volume_of
from ase_uq.structures.neighbors import Pairs


def predictions(
    model: GMPModel, frames: Sequence[Atoms], pairs: Pairs, device: str = "cpu"
) -> list[Prediction]:
    """Evaluate structures whose ``pairs`` number the atoms through all of them."""
    numbers = np.concatenate([atoms.numbers for atoms in frames])
    # The error bars can reuse the neighbour list of a single structure, if it reaches far enough.
    reusable = pairs if len(frames) == 1 and model.inputs.descriptor.cutoff >= REACH else None
    shares = model.shares(frames)
    coulomb = None
    by_latents = None
    if isinstance(model.charges, LearnedCharges):
        latents = model.forward(numbers, pairs, shares).latents
        coulomb, by_latents = model.charges.coulomb(frames, latents, model.cloud_width)
    elif model.charges:
        coulomb = model.charges.coulomb(frames, model.cloud_width)
    energies, latents, forces, virials = model.evaluate(
        numbers, pairs, device, shares=shares, by_latents=by_latents
    )
    if coulomb:
        energies += coulomb.energies
        forces += coulomb.forces
        # Only the sum of a structure's virials is used, so its first atom can take all.
        virials[[rows.start for rows in atom_rows(frames)]] += coulomb.virials
    if model.lone and model.has_ions:
        # Of all atoms without neighbours, only a free and neutral one has the stated energy.
        for atoms, rows in zip(frames, atom_rows(frames), strict=True):
            if is_neutral_atom(atoms):
                energies[rows] += model.lone.gaps[atoms.numbers]
    results = by_frame(frames, energies, latents, forces, virials, reusable)
    if model.pulay:
        for atoms, result in zip(frames, results, strict=True):
            if result.stress is not None:
                result.stress[:] += model.pulay.of(atoms)
    return results


def by_frame(
    frames: Sequence[Atoms],
    energies: np.ndarray,
    latents: np.ndarray,
    forces: np.ndarray,
    virials: np.ndarray,
    pairs: Pairs | None,
) -> list[Prediction]:
    """Split per-atom results of several structures into one `Prediction` for each."""
    results = []
    spans = atom_rows(frames)
    totals = np.add.reduceat(energies, [rows.start for rows in spans]).tolist()
    for atoms, rows, total in zip(frames, spans, totals, strict=True):
        stress = None
        if has_stress(atoms):
            stress = full_3x3_to_voigt_6_stress(virials[rows].sum(axis=0)) / volume_of(atoms)
        results.append(
            Prediction(total, latents[rows], forces[rows], energies[rows], stress, pairs)
        )
    return results
