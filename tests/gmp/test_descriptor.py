import json

import numpy as np
import plain
import pytest
import torch
from ase import Atoms
from ase.build import bulk, fcc111, molecule
from helpers import SEED
from scipy.spatial.transform import Rotation

from ase_uq import GMPDescriptor, InputError
from ase_uq.gmp.densities import DensityTable
from ase_uq.gmp.fit_densities import RADII, fit_gaussians, valence_density

FORMS = ["products", "norm", "squared"]


def triclinic():
    atoms = Atoms("TiO2", [[0, 0, 0], [1.2, 1.1, 0.7], [9.4, -7.2, 5.1]], pbc=True)
    atoms.cell = [[3.1, 0, 0], [-1.2, 3.4, 0], [0.6, 0.9, 2.8]]
    return atoms


def test_published_forms_match_every_reference_case(data):
    cases = json.loads((data / "gmp/gmp_reference.json").read_text())["cases"]
    assert len(cases) == 11
    for case in cases:
        settings = case["parameters"]
        descriptor = GMPDescriptor(
            settings["sigmas"],
            settings["orders"],
            settings["cutoff"],
            form="squared" if settings["square"] else "norm",
            smooth=False,
            densities=data / "gmp/valence_gaussians.json",
        )
        atoms = Atoms(case["symbols"], case["positions"], cell=case["cell"], pbc=case["pbc"])
        np.testing.assert_allclose(descriptor.features(atoms), case["features"], 1e-8, 1e-8)
        if "gradient" in case:
            gradient = descriptor.gradient(atoms, np.array(case["gradient_weights"]))
            tolerance = 1e-8 * (1 + np.abs(case["gradient"]).max())
            np.testing.assert_allclose(gradient, case["gradient"], 0, tolerance)


@pytest.mark.parametrize(
    "atoms", [molecule("CH3OH"), triclinic(), fcc111("Pt", (1, 1, 2), vacuum=4)]
)
def test_products_match_the_plain_formulas(atoms):
    descriptor = GMPDescriptor(np.linspace(0.3, 1.6, 10), (0, 1, 2, 5), 4.5)
    positions = torch.tensor(atoms.positions)
    cell = torch.tensor(atoms.cell.array)
    expected = plain.product_features(descriptor, atoms, positions, cell).numpy()
    np.testing.assert_allclose(descriptor.features(atoms), expected, 1e-8, 1e-8)


@pytest.mark.parametrize("form", FORMS)
def test_features_ignore_rotation_order_wrapping_and_replication(form):
    descriptor = GMPDescriptor(form=form)
    atoms = triclinic()
    moved = atoms[[2, 0, 1]]
    moved.positions += [[3, 4, -5]] + np.array([[7, 0, -2], [0, 0, 0], [-40, 3, 1]]) @ moved.cell
    moved.set_cell(moved.cell @ -Rotation.random(random_state=1).as_matrix(), scale_atoms=True)
    expected = np.tile(descriptor.features(atoms)[[2, 0, 1]], (2, 1))
    np.testing.assert_allclose(descriptor.features(moved.repeat((1, 2, 1))), expected, 1e-8, 1e-9)


@pytest.mark.parametrize("form", FORMS)
def test_gradient_matches_finite_differences(form):
    descriptor = GMPDescriptor(form=form)
    atoms = triclinic()
    rng = np.random.default_rng(SEED)
    weights = rng.normal(size=(3, descriptor.size))
    direction = rng.normal(size=(3, 3))

    def value(step):
        moved = atoms.copy()
        moved.positions += step * direction
        return np.sum(weights * descriptor.features(moved))

    slope = np.sum(descriptor.gradient(atoms, weights) * direction)
    assert slope == pytest.approx((value(1e-5) - value(-1e-5)) / 2e-5, rel=1e-6)


@pytest.mark.parametrize("form", FORMS)
def test_smooth_forms_have_no_step_at_the_cutoff(form):
    def jump(smooth):
        descriptor = GMPDescriptor([2.0], cutoff=4.0, form=form, smooth=smooth)
        inside, outside = (Atoms("Cu2", [[0, 0, 0], [0, 0, r]]) for r in (3.999, 4.001))
        return np.abs(descriptor.features(inside) - descriptor.features(outside)).max()

    assert jump(True) < 1e-7 < 1e-3 < jump(False)


@pytest.mark.parametrize(
    ("form", "smooth", "power"), [("products", True, 2), ("norm", True, 2), ("norm", False, 1)]
)
def test_only_the_published_norm_has_a_cusp_at_a_symmetric_site(form, smooth, power):
    descriptor = GMPDescriptor([1.0], [1], form=form, smooth=smooth)

    def feature(step):
        atoms = bulk("Cu", cubic=True)
        atoms.positions[0, 0] += step
        return descriptor.features(atoms)[0, 0]

    assert feature(2e-5) / feature(1e-5) == pytest.approx(2**power, rel=1e-2)


def test_own_table_covers_hydrogen_to_bismuth_with_whole_valence_charges():
    table = DensityTable()
    assert set(range(1, 84)) <= set(table.numbers)
    charges = np.array([table.charge(number) for number in table.numbers])
    np.testing.assert_allclose(charges, np.round(charges), atol=0.01)
    np.testing.assert_allclose(charges[[0, 5, 6, 7, 8, 13, 28]], [1, 4, 5, 6, 7, 4, 11], atol=0.01)


@pytest.mark.slow
def test_the_fit_script_reproduces_the_table():
    density, charge = valence_density("C")
    fit = fit_gaussians(density, charge)
    for heights, exponents in (DensityTable()[6], (fit["B"], fit["beta"])):
        fitted = np.exp(-np.outer(RADII**2, exponents)) @ heights
        assert np.abs(RADII**2 * (fitted - density)).max() < 0.01 * (RADII**2 * density).max()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sigmas": [0.5, -1]}, "sigmas"),
        ({"sigmas": []}, "sigmas"),
        ({"orders": [0.5]}, "orders"),
        ({"orders": [40]}, "orders"),
        ({"cutoff": float("nan")}, "cutoff"),
        ({"form": "cubed"}, "form"),
        ({"sigmas": np.linspace(0.1, 2, 60)}, "features, over the limit"),
        ({"densities": {"elements": {"H": {"B": [1], "beta": [-1]}}}}, "positive beta"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        GMPDescriptor(**arguments)


def test_an_element_beyond_the_table_is_named():
    with pytest.raises(InputError, match="has no U"):
        GMPDescriptor().features(Atoms("U"))
