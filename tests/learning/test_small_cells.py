"""Large structures are labelled through small cells that are cut from them."""

import numpy as np
import pytest
from ase.calculators.emt import EMT
from samples import large

from ase_uq import ActiveLearner, InputError, audit


def test_an_audit_of_cut_cells_is_no_promise(calc, tmp_path):
    frames = [large(a=a) for a in np.linspace(3.6, 3.7, 10)]
    found = audit(calc, frames, EMT, labels=9, max_atoms=32, directory=tmp_path)
    assert list(map(len, found.labelled)) == [32] * 9
    assert not found.promise
    assert "an estimate" in str(found)


def test_a_pool_gives_the_cell_around_its_worst_atom_and_a_search_refuses(learner):
    atoms = large(a=3.62)
    atoms.symbols[50] = "Au"
    run = learner(oracle=EMT, max_atoms=32, calibration_share=0)
    run.learn_from_pool([atoms], 1, 1)
    assert run.labelled[0].get_chemical_formula() == "AuCu31"
    with pytest.raises(InputError, match="over max_atoms"):
        ActiveLearner(directory=run.directory, oracle=EMT).relax(atoms)
