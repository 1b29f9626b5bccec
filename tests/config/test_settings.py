"""Properties of the parsers of settings."""

import os

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from roboshard import ConfigError
from roboshard.config import settings
from roboshard.config.training import parse_training_config
from roboshard.train.loop.config import TrainConfig
from roboshard.yaml_file import read_flags
from testkit.support import assert_same, build, read_all


@pytest.mark.slow
@given(st.sets(st.integers(0, 60)))
def test_ranges_survive_being_printed(numbers):
    ranges = settings.ranges("x", sorted(numbers))
    assert settings.ranges("x", str(ranges)) == ranges
    assert set(np.flatnonzero(ranges.mask(np.arange(70)))) == numbers


@given(
    st.text("0123456789:, -x²٣."),
    st.sampled_from([settings.ranges, settings.picture_size, settings.integer(0), settings.real(0)]),
)
def test_any_text_is_parsed_or_refused_by_name(text, parse):
    try:
        assert parse("--flag", text) is not None
    except ConfigError as error:
        assert "--flag" in str(error)


@pytest.mark.slow
def test_a_choice_in_another_letter_case_gives_the_same_result(arm, arm_recording, store):
    assert_same(read_all(arm, keys="LeRobot", split="VAL"), read_all(arm, keys="lerobot", split="val"))
    assert (
        build(arm_recording, store, codec="JPEG", episodes=2).id
        == build(arm_recording, store, codec="jpeg", episodes=2).id
    )


@pytest.mark.parametrize("typed", ["1e5", "1E+5", "100_000", "100,000", "100000.0", "0.1e6", 1e5])
def test_a_whole_number_as_people_type_it(typed):
    assert settings.integer(1)("steps", typed) == 100_000


@pytest.mark.parametrize("typed", ["1.5", "1e-1", "100.000", "1,5", "1e999", True])
def test_a_number_that_is_not_whole_or_not_clear_is_refused(typed):
    with pytest.raises(ConfigError, match="steps must be a whole number"):
        settings.integer(1)("steps", typed)


def test_none_is_no_folders_name(tmp_path):
    (tmp_path / "run.yaml").write_text("steps: 1e5\ncache_dir: None\n")
    config = settings.parse(TrainConfig, read_flags(tmp_path / "run.yaml", settings.keys(TrainConfig)), str)
    assert (config.steps, config.cache_dir) == (100_000, None)
    with pytest.raises(ConfigError, match="STORE is the word None"):
        build("source", "None")


def test_variables_in_a_files_paths_are_filled_in_or_refused(recording, tmp_path, monkeypatch):
    (tmp_path / "recipe.yaml").write_text(f"source: {recording.root}\nstore: ${{PLACE}}/shards\nepisodes: 2\n")
    with pytest.raises(ConfigError, match=r"store has \$\{PLACE\}, and no environment variable"):
        build(None, None, config=tmp_path / "recipe.yaml")
    monkeypatch.setenv("PLACE", str(tmp_path))
    assert build(None, None, config=tmp_path / "recipe.yaml").store == f"{tmp_path}/shards"
    training = parse_training_config({"data": {"shard_root": "$PLACE/shards", "datasets": [{"dir": "${PLACE}/arm"}]}})
    assert (training.data.shard_root, training.datasets[0].dir) == (f"{tmp_path}/shards", f"{tmp_path}/arm")
    (tmp_path / "run.yaml").write_text("refs: ['${PLACE}/a', ~/b]\n")
    assert read_flags(tmp_path / "run.yaml", ["refs"]) == {"refs": [f"{tmp_path}/a", os.path.expanduser("~/b")]}
