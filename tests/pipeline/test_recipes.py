"""A version's recipe, printed and given back, or taken for another source."""

from dataclasses import replace

import pytest

from roboshard.store import Store, load_version
from roboshard.store.sealed import seal
from testkit import rlds
from testkit.support import build
from tests.days import Day, zarr_day

RECIPES = {
    "plain": {},
    "pictures": {"image_size": (16, 24), "resize": "pad", "codec": "jpeg", "jpeg_quality": 70, "cameras": "wrist"},
    "columns": {"state": "none", "action": "force,action", "extra": "success", "instruction": "none", "chunk": 3},
    "episodes": {"episodes": "0:2,3:", "exclude": 4, "val_episodes": 1, "where": "length > 5 AND task <> '52:54'"},
    "statistics": {"normalize": "quantile", "val_ratio": 0.5, "shard_mb": 0.2, "on_bad_episode": "skip"},
    "edits": {"edits": [{"episode": 1, "instruction": "=yes: \x1b é", "start": 0, "stop": 9}], "trim_idle": True},
    "names": {"rename_camera": {"front": "top"}, "rename_dimension": "a=x", "channel_order": "bgr"},
}


@pytest.fixture
def again(run, tmp_path):
    """Builds from the recipe that `info` prints."""

    def rebuild(ref, store=tmp_path / "again"):
        status, printed, _ = run("info", ref, "--recipe")
        assert status == 0
        (tmp_path / "recipe.yaml").write_text(printed)
        return build(None, store, config=tmp_path / "recipe.yaml", image_size=None)

    return rebuild


@pytest.mark.parametrize("name", RECIPES)
def test_a_printed_recipe_gives_the_same_id(arm_recording, store, again, name):
    built = build(arm_recording, store, **RECIPES[name])
    assert again(built).id == built.id


@pytest.mark.parametrize("name", ["plain", "pictures", "columns", "episodes", "statistics"])
def test_so_does_that_of_a_version_from_before_flags_were_recorded(arm_recording, store, again, name):
    built = build(arm_recording, store, **RECIPES[name])
    without_flags = replace(Store(store).provenance(built.id), flags={}, like={}, origins=[])
    (store / f"provenance/{built.id}.json").write_bytes(seal(without_flags))
    assert again(built).id == built.id


@pytest.mark.slow
def test_and_that_of_a_merge_an_append_a_subset_and_a_preset(tmp_path, store, again):
    days = [Day(tmp_path / "mon", 1), zarr_day(tmp_path / "tue", 2), Day(tmp_path / "wed", 3, backwards=True)]
    merged = build(days[:2], store, fps=10, val_episodes=1)
    appended = build(days[2], store, append_to=store, renumber=True)
    pinned = build(days[0], store, stats_from=store, tag="pinned")
    subset = build(appended.ref, store, episodes="1:", codec="zstd", image_size=None)
    libero = build(rlds.write(tmp_path / "rlds", "libero_10", rlds.LIBERO, train=[[{"length": 4}] * 2]), store)
    for built in (merged, pinned, subset, libero):
        assert again(built).id == built.id
    Store(store).set_tag("latest", appended.id)
    assert again(appended, store).id == appended.id


def test_like_takes_the_recipe_and_not_the_choice_of_episodes(tmp_path, store):
    recipe = {"image_size": 16, "codec": "jpeg", "jpeg_quality": 70, "cameras": "wrist,front", "extra": "force"}
    recipe |= {"where": "length > 4", "chunk": 4}
    first = build(Day(tmp_path / "mon", 1), store, exclude=0, edits=[{"episode": 1, "stop": 3}], **recipe)
    derived = build(first.ref, store, chunk=6, image_size=None)
    other = Day(tmp_path / "tue", 2)
    assert build(other, store, like=first, image_size=None).id == build(other, store, **recipe).id
    assert build(other, store, like=derived, image_size=None).id == build(other, store, **recipe | {"chunk": 6}).id
    assert load_version(build(other, store, like=first, codec="raw", image_size=None)).manifest.codec == "raw"


def test_a_dry_run_counts_the_time_of_writing(arm_recording, store, monkeypatch):
    monkeypatch.setattr("roboshard.pipeline.write.estimate._write_rate", lambda storage: 1000.0)
    estimate = build(arm_recording, store, dry_run=True)
    assert estimate.seconds > estimate.write_seconds > estimate.bytes["raw"] / 1000
    assert "of which writing takes" in str(estimate)
