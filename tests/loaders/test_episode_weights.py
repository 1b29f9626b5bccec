"""Episodes' weights are exact shares of an epoch."""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboshard import ConfigError
from roboshard.loaders import ShardLoader
from roboshard.loaders.sampling.episode_weights import WeightedEpisodes
from testkit.recordings import shown_in
from testkit.support import assert_same, joined, read_all

WEIGHTS = {0: 5, 1: 0, 2: 2, 4: 1, 5: 2}  # of episodes with 9, 20, 3, 30 and 17 steps
OPTIONS = {"split": "train", "shuffle": True, "samples_per_epoch": 100, "episode_weights": WEIGHTS}


@given(st.lists(st.tuples(st.integers(1, 30), st.floats(0.001, 10)), min_size=1, max_size=8), st.integers(1, 200))
def test_each_episode_gets_its_share_to_within_a_draw_and_goes_evenly_round_its_steps(episodes, total):
    counts, weights = np.array([count for count, _ in episodes]), np.array([weight for _, weight in episodes])
    shares, exact = WeightedEpisodes.from_weights(counts, weights), weights / weights.sum() * total
    for epoch in (0, 7):
        times = np.bincount(shares.samples(1, epoch, np.arange(total), total), minlength=counts.sum())
        for own, share in zip(np.split(times, np.cumsum(counts)[:-1]), exact, strict=True):
            assert abs(own.sum() - share) < 1.00001
            assert own.max() - own.min() <= 1


@pytest.mark.slow
@pytest.mark.parametrize("order", [{}, {"order": "interleaved", "lanes": 4, "run_length": 4}])
def test_an_epoch_has_exactly_the_shares_and_the_next_ones_go_on_through_a_light_episode(arm, order):
    with ShardLoader(arm, 10, num_workers=1, **OPTIONS, **order) as loader:
        epochs = [joined(loader) for _ in range(3)]
    for epoch in epochs:
        assert Counter(epoch["episode_index"].tolist()) == {0: 50, 2: 20, 4: 10, 5: 20}
        assert [shown_in(image[0])[0] for image in epoch["image"]] == epoch["raw_action"][:, 0].tolist()
    assert sorted(np.concatenate([e["frame_index"][e["episode_index"] == 4] for e in epochs])) == [*range(30)]


@pytest.mark.slow
def test_a_table_a_column_a_mixture_and_a_resume(arm, rover, run, tmp_path):
    lines = run("info", arm, "--episodes")[1].splitlines()
    (tmp_path / "printed.csv").write_text("\n".join(lines), encoding="utf-8")
    by_length = read_all(
        arm, **OPTIONS | {"episode_weights": (tmp_path / "printed.csv", "Length"), "samples_per_epoch": None}
    )
    assert sorted(by_length["raw_action"][:, 0]) == sorted(read_all(arm, split="train")["raw_action"][:, 0])
    with pytest.raises(ConfigError, match=r"names 3:6, which .* does not have"):
        ShardLoader(rover, 4, episode_weights=tmp_path / "printed.csv")

    (tmp_path / "saved.csv").write_text("My weights\nEpisode;Weight\n0;0,5\n1;0\n2;0,2\n4;0,1\n5;0,2\n")
    assert_same(read_all(arm, **OPTIONS | {"episode_weights": tmp_path / "saved.csv"}), read_all(arm, **OPTIONS))

    mixed = read_all({arm: 1, rover: 1}, cameras=[], **OPTIONS | {"episode_weights": {"arm": WEIGHTS}})
    assert Counter(mixed["episode_index"][mixed["dataset_index"] == 0].tolist()) == {0: 25, 2: 10, 4: 5, 5: 10}

    with ShardLoader(arm, 10, num_workers=1, **OPTIONS) as loader, ShardLoader(arm, 10, **OPTIONS) as resumed:
        batches = iter(loader)
        next(batches)
        state = loader.state_dict()
        resumed.load_state_dict(state)
        assert_same(joined(resumed), joined(batches))
    with pytest.raises(ConfigError, match="other weights"):
        ShardLoader(arm, 10, **OPTIONS | {"episode_weights": WEIGHTS | {1: 1}}).load_state_dict(state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({0: 1}, "no weight for episodes 1:3,4:6"), (dict.fromkeys(WEIGHTS, 0), "above 0"), ({0: -1}, "at least 0")],
)
def test_weights_that_say_too_little_are_refused(arm, weights, message):
    with pytest.raises(ConfigError, match=message):
        ShardLoader(arm, 4, episode_weights=weights)
