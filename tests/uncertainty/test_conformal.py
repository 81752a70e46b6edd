import math
import pickle
from fractions import Fraction

import numpy as np
import pytest
from helpers import SEED
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from ase_uq import InputError
from ase_uq.uncertainty.conformal.quantile import conformal_quantile, scores_needed
from ase_uq.uncertainty.latent.search import NeighborSearch
from ase_uq.uncertainty.latent.space import LatentSpace
from ase_uq.uncertainty.latent.thinning import thinned


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.integers(1, 400), st.integers(1, 99))
def test_the_quantile_is_the_exact_order_statistic(count, percent):
    rank = math.ceil((count + 1) * (1 - Fraction(percent, 100)))
    scores = np.random.default_rng(SEED + count).permutation(count) + 1.0
    assert (rank <= count) == (count >= scores_needed(percent / 100))
    if rank <= count:
        assert conformal_quantile(scores, percent / 100) == rank


def test_nine_scores_give_the_largest_and_eight_are_refused():
    assert conformal_quantile(np.arange(9.0), 0.1) == 8
    with pytest.raises(InputError, match="at least 9, and there are 8"):
        conformal_quantile(np.arange(8.0), 0.1)


@pytest.mark.parametrize("dimensions", [2, 8, 64, 256])
@pytest.mark.parametrize("offset", [0, 1000])
def test_search_is_exact_even_where_float32_products_are_not(dimensions, offset):
    rng = np.random.default_rng(SEED)
    search = NeighborSearch(offset + rng.normal(size=(700, dimensions)))
    queries = np.vstack([offset + rng.normal(size=(40, dimensions)), search.points[:3]])
    distances = np.sort(cdist(queries, search.points.astype(float)))
    for neighbors in (1, 10, 5000):
        found = pickle.loads(pickle.dumps(search)).mean_distance(queries, neighbors)
        np.testing.assert_allclose(found, distances[:, :neighbors].mean(axis=1), 1e-10, 1e-10)


@pytest.mark.parametrize("dimensions", [3, 20])
def test_a_broken_latent_is_never_close(dimensions):
    search = NeighborSearch(np.random.default_rng(SEED).normal(size=(30, dimensions)))
    queries = np.array([np.nan, np.inf, 1e60])[:, None] * np.ones(dimensions)
    assert not (search.mean_distance(queries, 3) < 1e50).any()


def test_thinning_keeps_a_rare_cluster():
    rng = np.random.default_rng(SEED)
    points = np.vstack([rng.normal(size=(3000, 20)), 30 + rng.normal(size=(2, 20))])
    kept = thinned(points, 50)
    assert len(np.unique(kept, axis=0)) == 50
    assert kept.max() > 25


def test_distance_is_the_papers_on_standardised_mean_latents():
    rng = np.random.default_rng(SEED)
    latents = [rng.normal(size=(4, 12)) * np.geomspace(1, 50, 12) for _ in range(60)]
    space = LatentSpace.from_latents(latents[:50], [np.ones(4, int)] * 50)
    means = np.mean(latents, axis=1)
    scaled = (means - means[:50].mean(axis=0)) / means[:50].std(axis=0)
    expected = np.sort(cdist(scaled[50:], scaled[:50]))[:, :10].mean(axis=1)
    np.testing.assert_allclose(space.structure_distances(means[50:], 10), expected, 1e-6)


def test_identical_references_give_no_zero_distance():
    latents = np.ones((2, 12))
    numbers = np.array([1, 8])
    space = LatentSpace.from_latents([latents] * 20, [numbers] * 20)
    assert 0 < space.structure_distances(latents[:1], 10)[0] < 1
    assert (space.atom_distances(latents, numbers, 10) > 0).all()


def test_clumped_atoms_do_not_get_vanishing_distances():
    rng = np.random.default_rng(SEED)
    numbers = np.ones(10, int)
    relaxed = rng.normal(size=(10, 20))
    others = rng.normal(size=(20, 10, 20))
    latents = [*(relaxed + 1e-3 * rng.normal(size=(60, 10, 20))), *others]
    space = LatentSpace.from_latents(latents, [numbers] * 80)
    inside, outside = (
        space.atom_distances(space.standardised(q, "atom"), numbers, 10)
        for q in (relaxed, rng.normal(size=(10, 20)))
    )
    assert 0.3 < inside.mean() / outside.mean() < 1
