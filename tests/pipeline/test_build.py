"""What the flags of a build do."""

import shutil
import tarfile

import numpy as np
import pytest

from roboshard import ConfigError, StorageError
from roboshard.store import Store, load_version
from roboshard.store.storage import LocalStorage
from testkit.recordings import Recording, shown_in
from testkit.support import assert_right, build, read_all, shard_paths, tar_samples
from tests import reference


def held_out(ref):
    episodes = load_version(ref).episodes
    return episodes["number"][episodes["split"] == 1].tolist()


def test_a_shard_is_a_plain_tar_with_the_documented_members(arm):
    with tarfile.open(shard_paths(arm)[0]) as tar:
        members = tar.getmembers()
    names = [
        "image.front.npy",
        "image.wrist.npy",
        "state.npy",
        "raw_state.npy",
        "action_chunk.npy",
        "action_is_pad.npy",
    ]
    assert [member.name for member in members[:8]] == [
        f"0_000000.{name}" for name in (*names, "raw_action.npy", "json")
    ]
    assert {(member.mtime, member.uid, member.gid, member.uname) for member in members} == {(0, 0, 0, "")}
    assert all(path.stat().st_size <= 400_000 for path in shard_paths(arm))


@pytest.mark.parametrize("chunk", [1, 5, 40])
def test_chunks_run_across_the_cut_between_two_shards(recording, store, chunk):
    built = build(recording, store, chunk=chunk, shard_mb=0.1, normalize="none")
    assert len(shard_paths(built)) > 8
    for (episode, frame), sample in tar_samples(built).items():
        expected, is_pad = reference.chunk(recording.action[recording.rows(episode)], frame, chunk)
        assert np.array_equal(sample["action_chunk"], expected)
        assert np.array_equal(sample["action_is_pad"], is_pad)


@pytest.mark.parametrize(("method", "low", "high"), [("quantile", "q01", "q99"), ("min_max", "min", "max")])
def test_ranges_map_to_minus_one_and_one_without_clipping(recording, store, method, low, high):
    data = read_all(build(recording, store, normalize=method, val_episodes=3))
    stats = reference.statistics(recording.action[recording.rows(0, 1, 2)])
    moving = [0, 1, 2, 4]
    expected = 2 * (recording.action - stats[low])[:, moving] / (stats[high] - stats[low])[moving] - 1
    np.testing.assert_allclose(data["action"][:, moving], expected, atol=1e-5)
    assert data["action"].max() > 1.5
    assert not data["action"][:, 3].any()


@pytest.mark.slow
@pytest.mark.parametrize(("codec", "error"), [("zstd", 0), ("jpeg", 3)])
@pytest.mark.parametrize("direct_io", [False, True])
def test_codecs(arm_recording, arm, store, codec, error, direct_io):
    built = build(arm_recording, store, codec=codec)
    images = read_all(built, direct_io=direct_io)["image"]
    assert abs(images.astype(int) - read_all(arm)["image"]).mean() <= error
    assert built.bytes < arm.bytes / 1.5


def test_resizing(recording, store):
    def picture(**options):
        return tar_samples(build(recording, store, episodes=0, **options))[0, 5]["image.front"].astype(int)

    native = picture()
    assert native.shape == (32, 64, 3)
    assert shown_in(picture(image_size="48x40").transpose(2, 0, 1)) == (5, 0)
    assert np.array_equal(picture(image_size=32, resize="crop"), native[:, 16:48])
    padded = picture(image_size=64, resize="pad")
    assert np.array_equal(padded[16:48], native)
    assert not padded[:16].any()
    assert not padded[48:].any()


def test_cameras_come_in_the_order_asked(recording, store):
    images = read_all(build(recording, store, cameras="wrist,observation.images.front"))["image"]
    assert [shown_in(image) for image in images[7]] == [(7, 1), (7, 0)]


@pytest.mark.parametrize(
    ("options", "episodes"),
    [
        ({"episodes": "0:2,3"}, [0, 1, 3]),
        ({"episodes": "1:", "exclude": [2]}, [1, 3]),
        ({"where": "success"}, [0, 2]),
        ({"where": "not success and length > 15"}, [1]),
        ({"where": "next.reward > 0 AND frame_index < 10"}, [0, 2]),
        ({"where": "task LIKE '%café%'"}, [1]),
        ({"where": "task = 'turn left' or episode_index in (2)"}, [0, 2, 3]),
        ({"where": "max(force[1]) < 7.5"}, [0, 1]),
    ],
)
def test_choosing_episodes(recording, store, options, episodes):
    assert_right(build(recording, store, **options), recording, *episodes)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"codec": "jpg"}, "Did you mean 'jpeg'"),
        ({"chunks": 4}, "Did you mean 'chunk'"),
        ({"chunk": 0}, "from 1 to 1024"),
        ({"image_size": "100000"}, "from 1 to 8192"),
        ({"cameras": "wirst"}, "Did you mean 'wrist'"),
        ({"action": "acton"}, "Did you mean 'action'"),
        ({"extra": "task"}, "no numeric column 'task'"),
        ({"preset": "driod"}, "Did you mean 'droid'"),
        ({"preset": "droid"}, "or else is_episode_successful"),
        ({"episodes": "2-3"}, "'2-3' is neither"),
        ({"episodes": "0,17"}, "names 17, but the dataset's episodes are 0:6"),
        ({"val_episodes": "0:"}, "Every episode is held out"),
        ({"val_ratio": "nan"}, "from 0 to 1"),
        ({"where": "sucess"}, "Did you mean 'success'"),
        ({"where": "length >"}, "not a SQL condition"),
        ({"where": "success oops"}, "not a SQL condition"),
        ({"where": "length + 1"}, "true or false is needed"),
        ({"where": "(" * 99 + "success" + ")" * 99}, "limited to"),
        ({"where": "success OR action[0] > 5"}, "dimensions 1 to 5, and no 0"),
        ({"where": "length > 99"}, "No episode is left"),
        ({"tag": "3fa9c1"}, "looks like a version id"),
        ({"tag": "../x"}, "must be 1 to 100 letters"),
        ({"ray": "local"}, "starts none"),
    ],
)
def test_a_wrong_setting_is_explained_and_nothing_is_written(arm_recording, store, options, message):
    with pytest.raises(ConfigError, match=message):
        build(arm_recording, store, **options)
    assert not store.exists()


@pytest.mark.slow
def test_the_split_is_by_episode_and_adding_episodes_moves_none(tmp_path, store):
    recording = Recording(tmp_path / "source", (2,) * 150, cameras=())
    fewer, more = (held_out(build(recording, store, val_ratio=0.2, episodes=f"0:{count}")) for count in (100, 150))
    assert fewer == [number for number in more if number < 100]
    assert 20 <= len(more) <= 40
    assert held_out(build(recording, store, val_ratio=0)) == []
    assert len(held_out(build(recording, store, val_ratio=1))) == 149
    assert held_out(build(recording, store, val_ratio=1, episodes=7)) == []


@pytest.mark.slow
def test_stats_from_keeps_statistics_the_forced_split_and_other_blocks(tmp_path, store):
    recording = Recording(tmp_path / "source", (2,) * 140, cameras=())
    first = build(recording, store, episodes="0:130", val_ratio=1e-6, normalize="quantile")
    assert len(held_out(first)) == 1
    second = build(recording, store, val_ratio=1e-6, stats_from=first)
    assert held_out(second) == held_out(first)
    assert load_version(second).manifest.action == load_version(first).manifest.action
    assert (second.shards_written, second.shards_reused) == (1, 3)
    assert build(recording, store, val_ratio=1e-6, normalize="quantile").shards_reused == 0
    with pytest.raises(ConfigError, match="2 dimensions here, and 5 in --stats-from"):
        build(recording, store, action="force", stats_from=first)


def test_a_build_moves_only_its_own_tag(recording, store):
    first, second = build(recording, store), build(recording, store, chunk=4, tag="short")
    assert Store(store).tags() == {"latest": first.id, "short": second.id}
    assert [load_version(f"{store}{name}").id for name in ("", "@short", f"@{second.id[:6]}")] == [
        first.id,
        second.id,
        second.id,
    ]


def test_a_dry_run_writes_nothing_and_foretells_the_sizes(arm_recording, store):
    estimate = build(arm_recording, store, dry_run=True, image_size=96)
    assert not store.exists()
    assert (estimate.episodes, estimate.samples) == (6, 91)
    assert estimate.seconds > 0
    for codec, tolerance in (("raw", 0), ("zstd", 0.05), ("jpeg", 0.05)):
        assert estimate.bytes[codec] == pytest.approx(
            build(arm_recording, store, codec=codec, image_size=96).bytes, rel=tolerance
        )


def test_a_build_that_cannot_fit_refuses_before_it_writes(recording, store, monkeypatch):
    monkeypatch.setattr(LocalStorage, "free_bytes", lambda _: 3_000_000)
    with pytest.raises(StorageError, match=r"needs 13\.\d MB.* has 3.0 MB free.*--codec jpeg needs"):
        build(recording, store, image_size=224)
    assert not [path for path in store.rglob("*") if path.is_file()]
    assert build(recording, store, image_size=224, codec="jpeg").bytes < 3_000_000


def test_a_config_file_is_read_as_flags_are(recording, store, tmp_path):
    config = tmp_path / "recipe.yaml"
    config.write_text(f"source: {recording.root}\nepisodes: 1:4\nval-episodes: [3]\nchunk: 08\ncodec: zstd\nwhere:\n")
    from_file = build(None, store, config=config, codec="raw")
    shutil.rmtree(store)
    assert from_file.id == build(recording, store, episodes=range(1, 4), val_episodes="3", chunk=8).id


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("imagesize: 3", "Did you mean 'image_size'"),
        ("chunk: 3\nchunk: 4", "line 2: 'chunk' is given twice"),
        ("- a", "key: value"),
        ("a: [", "not valid YAML"),
        ("a: &a [*a]", "nests deeper"),
        ("a: " + "[" * 5000, "not valid YAML"),
        ("a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(12)), "200,000 values"),
        ("#" * 2**21, "larger than the limit"),
    ],
    ids=range(8),
)
def test_a_wrong_config_file(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        build("a", "b", config=tmp_path / "recipe.yaml")
