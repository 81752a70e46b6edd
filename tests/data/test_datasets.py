import pytest

from ase_uq import datasets
from ase_uq.runtime import optional


@pytest.mark.slow
@pytest.mark.exhaustive
def test_qm9_is_parsed_once(monkeypatch):
    frames = datasets.qm9()
    assert len(frames) == 130_831
    assert sum(9 in atoms.numbers for atoms in frames) == 1923
    assert frames[0].get_potential_energy() == pytest.approx(-1101.487790, abs=1e-6)
    assert frames[0].get_distance(0, 1) == pytest.approx(1.092, abs=1e-3)
    free = sum(datasets.QM9_ATOM_ENERGIES[symbol] for symbol in frames[0].symbols)
    assert free - frames[0].get_potential_energy() == pytest.approx(17.17, abs=0.01)
    monkeypatch.setattr(optional, "find_spec", lambda name: None)
    assert datasets.qm9()[-1] == frames[-1]


def test_a_missing_extra_gives_the_install_command(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(optional, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r'pip install ".\[qm9\]"'):
        datasets.qm9()
