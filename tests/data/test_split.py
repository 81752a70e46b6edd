import numpy as np
import pytest
from ase.build import molecule
from helpers import SEED

from ase_uq import AseUqWarning, InputError, split


def walk(count):
    rng = np.random.default_rng(SEED)
    atoms = molecule("CH4")
    frames = []
    for index in range(count):
        atoms.rattle(0.01, rng=rng)
        atoms.info = {"index": index, "run": f"run {index // 10}"}
        frames.append(atoms.copy())
    return frames


def indices(parts):
    return [[atoms.info["index"] for atoms in part] for part in parts]


def test_a_random_split_is_seeded_and_holds_every_frame_once():
    frames = walk(100)
    frames = [frames[index] for index in np.random.default_rng(SEED + 1).permutation(100)]
    parts = indices(split(frames, (0.8, 0.1, 0.1), seed=3))
    assert [len(part) for part in parts] == [80, 10, 10]
    assert sorted(np.concatenate(parts)) == list(range(100))
    assert parts == indices(split(frames, seed=3)) != indices(split(frames, seed=4))


def test_a_time_series_is_warned_of_and_can_be_split_in_blocks():
    with pytest.warns(AseUqWarning, match="time series"):
        split(walk(100))
    blocks = indices(split(walk(100), (0.7, 0, 0.3), group_by="time"))
    assert blocks == [list(range(70)), [], list(range(70, 100))]


def test_groups_stay_whole_and_no_set_is_left_empty():
    parts = split(walk(40), (0.9, 0.05, 0.05), group_by="run")
    assert [len(part) for part in parts] == [20, 10, 10]
    assert sum(len({atoms.info["run"] for atoms in part}) for part in parts) == 4


def test_copies_of_a_structure_stay_together():
    first, second = indices(split(2 * walk(8), (0.5, 0.5)))
    assert not set(first) & set(second)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fractions": (80, 10, 10)}, "add up to 1"),
        ({"fractions": (1.2, -0.2)}, "negative"),
        ({"group_by": "system"}, "frame 0 has no info key 'system'"),
        ({"group_by": "run"}, "2 distinct values of 'run' cannot fill 3 sets"),
    ],
)
def test_bad_requests_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        split(walk(15), **options)
