"""Which structures of a pool are chosen, and which are drawn by chance."""

import numpy as np
from ase.build import bulk
from ase.calculators.emt import EMT
from helpers import SEED, labelled
from samples import rattled, strained_alloy

from ase_uq.structures.identity import structure_keys


def with_role(learner, role):
    return [atoms for atoms in learner.labelled if atoms.info["role"] == role]


def test_selection_rules(learner, calc, alloy_sets):
    far = rattled(strained_alloy, 4, 21, 0.5)
    far.sort(key=lambda atoms: -calc.get_property("latent_distance", atoms))
    twins = [far[0].copy() for _ in range(5)]
    for seed, twin in enumerate(twins):
        twin.rattle(1e-3, seed=SEED + seed)
    pool = alloy_sets[2][:60] + far + [labelled(twin, EMT()) for twin in twins] + far[:1]
    distances = np.array([calc.get_property("latent_distance", atoms) for atoms in pool[:-1]])

    def chosen(rule):
        run = learner(rule, calibration_share=0)
        run.learn_from_pool(pool, rounds=1, batch_size=6, selection=rule)
        keys = structure_keys(pool).tolist()
        return [keys.index(key) for key in structure_keys(run.labelled)]

    assert chosen("distance") == np.argsort(-distances)[:6].tolist()
    diverse = chosen("diverse")
    assert sum(index == 60 or index >= 64 for index in diverse) == 1
    widths = np.array([result.force_uncertainty.max() for result in calc.predict(pool[:-1])])
    passed_over = np.setdiff1d(range(60), diverse)
    assert widths[diverse].min() > np.quantile(widths[passed_over], 0.9)
    assert widths[chosen("random")].min() < widths[diverse].min()


def test_draws_do_not_depend_on_what_selection_takes(learner, gold_pool):
    drawn = []
    for rule in ("distance", "random"):
        run = learner(rule)
        run.learn_from_pool(gold_pool[:120], rounds=2, batch_size=20, selection=rule)
        drawn.append(structure_keys(with_role(run, "calibration")).tolist())
    assert drawn[0] == drawn[1]


def test_the_pool_is_ranked_by_its_worst_atom(learner, calc):
    crystal = bulk("Cu", a=3.65, cubic=True).repeat(3)
    crystal.rattle(0.07)
    flawed = crystal.copy()
    strained = crystal.copy()
    flawed.set_distance(0, 1, 1.7)
    strained.set_cell(crystal.cell * 1.05, scale_atoms=True)
    for selection, expected in (("diverse", flawed), ("distance", strained)):
        run = learner(selection, calibration_share=0)
        chosen = run.propose([crystal, strained, flawed], 1, selection=selection)
        np.testing.assert_array_equal(chosen[0].positions, expected.positions)
