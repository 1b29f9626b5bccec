"""The latent layer, against diffsynth's own encoding of the same frames."""

import hashlib
import runpy
import sys
import tarfile

import numpy as np
import pytest
import torch
import webdataset
from diffsynth.models.model_loader import ModelPool

from roboshard import ConfigError, DamagedError, StoreError
from roboshard.cli.main import main
from roboshard.loaders import ShardLoader
from roboshard.pipeline.latents import models
from roboshard.pipeline.latents.weights import VAE_FILES, Weights
from roboshard.store import load_version
from testkit import rlds, wan
from testkit.recordings import Recording, write_video
from testkit.support import ROOT, assert_same, build, flip_byte, read_all, shard_paths
from tests.days import Day

SIZE = (16, 32)


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    """A folder laid out like Wan's repository, and the two models in it."""
    folder = tmp_path_factory.mktemp("wan")
    return folder, wan.save_vae(folder / "Wan2.1_VAE.pth"), wan.save_text_encoder(folder)


@pytest.fixture(autouse=True)
def _in_float32(monkeypatch):
    """So that the tolerance can be float16's, also on processors that have bfloat16."""
    monkeypatch.setattr(models, "fastest_dtype", lambda: "float32")


@pytest.fixture
def short(tmp_path):
    return Recording(tmp_path / "source", (7, 18, 1))


def layered(source, store, weights, latents, **options):
    return build(
        source, store, **{"image_size": SIZE, "latents": latents, "vae": weights[0], "val_episodes": 2} | options
    )


def assert_encodes(latent, vae, frames, **options):
    video = torch.tensor(frames).permute(1, 0, 2, 3) / 127.5 - 1
    with torch.no_grad():
        expected = vae.encode([video], device="cpu", **options)[0].numpy()
    assert (latent.dtype, latent.shape) == (np.float16, expected.shape)
    np.testing.assert_allclose(latent, expected, rtol=1e-3, atol=2e-5)


@pytest.mark.slow
def test_clips_are_encoded_one_by_one_and_lie_beside_their_chunks(short, store, weights):
    frames = build(short, store, image_size=SIZE, val_episodes=2, shard_mb=0.02)
    before = {path: path.stat().st_mtime_ns for path in shard_paths(frames)}
    built = layered(short, store, weights, "clip", latent_stride=3, latent_cameras="wrist", shard_mb=0.02)
    assert {path: path.stat().st_mtime_ns for path in shard_paths(built)} == before
    plain, data = read_all(frames), read_all(built, layer="clip", shuffle=True, batch_size=4)
    rows = data["raw_action"][:, 0].astype(int)
    assert sorted(rows) == [0, 3, 6, 7, 10, 13, 16, 19, 22, 25]
    assert_same({key: data[key] for key in plain}, {key: values[rows] for key, values in plain.items()})
    for place, row in enumerate(rows):
        last = short.starts[data["episode_index"][place] + 1] - 1
        assert_encodes(data["latent"][place, 0], weights[1], plain["image"][np.minimum(row + np.arange(17), last), 1])
        assert data["latent_is_pad"][place].tolist() == [row + first > last for first in (0, 1, 5, 9, 13)]
    in_lanes = read_all(built, 3, layer="clip", shuffle=True, order="interleaved", lanes=2, num_workers=2)
    by_row, expected = (np.argsort(each["raw_action"][:, 0]) for each in (in_lanes, data))
    assert_same({key: in_lanes[key][by_row] for key in data}, {key: data[key][expected] for key in data})
    whole = read_all(built, layer="clip", windows={"image": [-1, 2]}, whole_windows=True)
    assert whole["raw_action"][:, 0].tolist() == [3, 10, 13, 16, 19, 22]
    assert np.array_equal(whole["latent"], data["latent"][expected][[1, 4, 5, 6, 7, 8]])
    layer = load_version(built).manifest.layers["clip"]
    assert layer.vae.sha256 == hashlib.sha256((weights[0] / "Wan2.1_VAE.pth").read_bytes()).hexdigest()
    assert (
        layered(short, store, weights, "clip", latent_stride=3, latent_cameras="wrist", shard_mb=0.02).shards_written
        == 0
    )

    urls = [str(store / shard.path) for shard in layer.shards]
    for sample in webdataset.WebDataset(urls, shardshuffle=False).decode():
        place = rows.tolist().index(sample["raw_action.npy"][0])
        assert np.array_equal(sample["latent.wrist.npy"], data["latent"][place, 0])
        assert np.array_equal(sample["latent_is_pad.npy"], data["latent_is_pad"][place])

    for path in before:
        path.unlink()
    assert np.array_equal(read_all(built, layer="clip", shuffle=True, cameras=[])["latent"], data["latent"])
    flip_byte(store / layer.shards[0].path, 700)
    with pytest.raises(DamagedError, match=layer.shards[0].sha256):
        read_all(built, layer="clip", cameras=[])


@pytest.mark.slow
def test_latent_0_does_not_change_with_future_frames(short, store, weights):
    def first_clip():
        built = layered(short, store, weights, "clip", latent_stride=99, cameras="front", no_frames=True)
        return read_all(built, layer="clip")["latent"][0, 0]

    before = first_clip()
    write_video(short.video(0, 0), [0, *range(500, 525)], 0)
    changed = (first_clip() != before).any(axis=(0, 2, 3))
    assert changed.tolist() == [False, True, True, True, True]


@pytest.mark.slow
def test_whole_episodes_with_their_numbers_and_texts(short, store, weights, tmp_path):
    plain = read_all(build(short, tmp_path / "frames", image_size=SIZE, val_episodes=2))
    built = layered(short, store, weights, "episode", latent_size=SIZE, no_frames=True, text_encoder=weights[0])
    assert not shard_paths(built)
    assert main(["verify", built.ref]) == main(["info", built.ref]) == main(["info", built.ref, "--json"]) == 0
    data = read_all(built, layer="episode")
    assert_same(read_all(built, layer="episode", transform=lambda sample: sample, num_workers=2), data)
    assert data["length"].tolist() == [7, 18, 1]
    with pytest.raises(ConfigError, match="whole_windows= cannot go with it"):
        read_all(built, layer="episode", history=1, whole_windows=True)
    assert (~data["latent_is_pad"]).sum(1).tolist() == [3, 6, 1]
    for episode, (frames, count) in enumerate([(9, 3), (21, 6), (1, 1)]):
        rows = short.rows(episode)
        for camera in range(2):
            padded = plain["image"][np.minimum(rows[0] + np.arange(frames), rows[-1]), camera]
            assert_encodes(data["latent"][episode, camera, :, :count], weights[1], padded)
        assert not data["latent"][episode, :, :, count:].any()
        assert np.array_equal(data["actions"][episode][~data["step_is_pad"][episode]], plain["action"][rows])
    with torch.no_grad():
        expected = weights[2](torch.tensor([[3, 4, 1, 0, 0]]), torch.tensor([[1, 1, 1, 0, 0]]))[0, :3]  # "turn left"
    np.testing.assert_allclose(data["prompt_emb"][0, :3], expected, rtol=1e-3, atol=1e-5)
    assert data["prompt_mask"].sum(1)[:2].tolist() == [3, 5]
    assert not data["prompt_emb"][0, 3:].any()
    assert data["pose_method"].tolist() == ["unavailable"] * 3
    assert not {"extrinsic", "intrinsic"} & data.keys()
    with pytest.raises(ConfigError, match="built with --no-frames"):
        ShardLoader(built, 2)
    with pytest.raises(StoreError, match="has no clip layer"):
        ShardLoader(built, 2, layer="clip")

    cut = layered(
        short, store, weights, "episode", latent_size=SIZE, max_frames=5, text_encoder=weights[0], prompt="stack"
    )
    mixed = read_all({built: 1, cut: 1}, layer="episode", cameras=[], latent_cameras=["wrist"])
    assert mixed["length"].tolist() == [7, 18, 1, 5, 5, 1]
    assert mixed["prompt_mask"][3:].sum(1).tolist() == [2] * 3
    np.testing.assert_allclose(mixed["latent"][4, 0, :, :2], data["latent"][1, 1, :, :2], atol=2e-3)

    assert main(["remove", built.ref, "--force"]) == main(["remove", cut.ref, "--force"]) == 0
    assert main(["gc", str(store), "--delete"]) == 0
    assert not [path for path in store.rglob("*") if path.is_file()]  # nor the receipts of the texts


def test_poses_are_the_measured_ones_or_none(tmp_path, weights):
    steps = dict.fromkeys(("observation/agentview_rgb", "observation/eye_in_hand_rgb", "observation/image"), SIZE)
    steps |= {"action/world_vector": 3, "action/rotation_delta": 3, "observation/natural_language_instruction": str}
    steps |= {"action/gripper_closedness_action": 1, "action/open_gripper": bool, "observation/ee_states": 16}
    steps |= {"observation/joint_states": 7, "observation/gripper_states": 1, "observation/state": 7}
    pose = np.array([[0, -1, 0, 0.5], [1, 0, 0, 0.25], [0, 0, 1, 2], [0, 0, 0, 1]])
    episodes = [[{"length": 2, "observation/ee_states": [pose.T.ravel()] * 2}]]  # by columns, as a Franka gives it
    refs = {}
    for name in ("viola", "toto"):
        source = rlds.write(tmp_path / f"{name}-source", name, rlds.schema(steps), train=episodes)
        refs[layered(source, tmp_path / name, weights, "episode", latent_size=SIZE, val_episodes=None)] = 1
    data = read_all(refs, layer="episode", cameras=[])
    assert (data["pose_method"].tolist(), "intrinsic" in data) == (["measured", "unavailable"], False)
    assert (data["extrinsic"][0].tolist(), np.isnan(data["extrinsic"][1]).all()) == ([pose.tolist()] * 2, True)


def test_an_old_torch_loads_no_pth(short, store, weights, monkeypatch):
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    with pytest.raises(ConfigError, match=r"Upgrade to torch 2\.10"):
        layered(short, store, weights, "clip")


def test_the_encoder_gets_four_frames_at_a_time(weights):
    vae, given = models.Vae(Weights.find("--vae", str(weights[0]), VAE_FILES), "float32", False), []
    hook = vae.load().model.encoder.register_forward_pre_hook(lambda _, frames: given.append(frames[0]), prepend=True)
    vae.encode(np.zeros((1, 13, *SIZE, 3), np.uint8))
    hook.remove()
    assert [(piece.shape[2], piece.dtype, piece.is_cpu) for piece in given] == [
        (n, torch.uint8, True) for n in (1, 4, 4, 4)
    ]


@pytest.mark.slow
def test_the_real_architecture_loads_as_diffsynth_loads_it(short, store, tmp_path):
    wan.save_vae(tmp_path / "real.pth", width=96)
    built = layered(
        short, store, [tmp_path / "real.pth"], "clip", chunk=4, episodes="0,2", latent_stride=99, cameras="front"
    )
    pool = ModelPool()
    pool.auto_load_model(
        str(tmp_path / "real.pth"), vram_config=pool.default_vram_config() | {"computation_dtype": torch.float32}
    )
    (tmp_path / "real.pth").unlink()
    assert_encodes(
        read_all(built, layer="clip")["latent"][0, 0],
        pool.fetch_model("wan_video_vae"),
        read_all(built)["image"][:5, 0],
    )


@pytest.mark.slow
@pytest.mark.parametrize(("version", "size", "tiling"), [("2.2", (32, 32), False), ("2.1", (16, 448), True)])
def test_wan_2_2_and_tiling(short, store, tmp_path, version, size, tiling):
    vae = wan.save_vae(tmp_path / "vae.pth", version=version)
    built = layered(
        short, store, [tmp_path / "vae.pth"], "clip", image_size=size, chunk=4, latent_stride=99, latent_tiling=tiling
    )
    options = {"tiled": True, "tile_size": (30, 52), "tile_stride": (15, 26)} if tiling else {}
    assert_encodes(read_all(built, layer="clip")["latent"][1, 1], vae, read_all(built)["image"][7:12, 1], **options)
    assert (load_version(built).manifest.layers["clip"].tiling is not None) == tiling


@pytest.mark.slow
def test_bfloat16_is_close_and_recorded(short, store, weights, monkeypatch):
    options = {"latent_stride": 99, "chunk": 4, "cameras": "front"}
    exact = read_all(layered(short, store, weights, "clip", **options), layer="clip")["latent"]
    monkeypatch.setattr(models, "fastest_dtype", lambda: "bfloat16")
    built = layered(short, store, weights, "clip", **options)
    assert 0 < abs(read_all(built, layer="clip")["latent"] - exact).max() < 0.05
    assert load_version(built).manifest.layers["clip"].dtype == "bfloat16"


@pytest.mark.slow
def test_an_episode_that_fails_in_the_layers_camera_leaves_the_frames_too(short, store, weights):
    write_video(short.video(1, 0), range(25), 1)
    built = layered(
        short,
        store,
        weights,
        "clip",
        cameras="front",
        latent_cameras="wrist",
        latent_stride=9,
        val_episodes=0,
        on_bad_episode="skip",
    )
    assert built.skipped == (2,)
    assert set(read_all(built)["episode_index"]) == set(read_all(built, layer="clip")["episode_index"]) == {0, 1}


@pytest.mark.slow
def test_the_job_exports_what_world_model_trainers_read(tmp_path, weights, monkeypatch):
    steps = {"observation/front_rgb": (32, 64), "observation/natural_language_instruction": str}
    steps |= {"action/world_vector": 3, "action/rotation_delta": 3, "action/gripper_closedness_action": 1}
    source = rlds.write(tmp_path / "source", "roboturk", rlds.schema(steps), train=[[{"length": 6}] * 3])
    (tmp_path / "recipe.yaml").write_text(
        "latent_size: 16x32\nworkers: 1\nposes: composed\nintrinsics: [30, 31, 16, 8]\n"
    )
    flags = {
        "dataset_path": source,
        "output_dir": tmp_path / "out",
        "max_episodes": 2,
        "config": tmp_path / "recipe.yaml",
    }
    flags |= {
        "vae_path": weights[0] / "Wan2.1_VAE.pth",
        "text_encoder_path": weights[0] / "models_t5_umt5-xxl-enc-bf16.pth",
    }
    monkeypatch.setattr(sys, "argv", ["job", *(f"--{name}={value}" for name, value in flags.items())])
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_path(str(ROOT / "jobs/encode_openx.py"), run_name="__main__")
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["episode_000000", "episode_000001"]
    saved = torch.load(tmp_path / "out/episode_000001/encoded_video.pth", weights_only=True)
    data = read_all(tmp_path / "out.store", layer="episode")
    assert torch.equal(saved["latents"], torch.tensor(data["latent"][1, 0]).bfloat16())
    assert saved["prompt_emb"]["context"].shape == (1, 512, 32)
    assert saved["cam_emb"]["intrinsic"].tolist() == [[30, 0, 16], [0, 31, 8], [0, 0, 1]]
    assert saved["cam_emb"]["extrinsic"][:, 0, 3].tolist() == [0, 0, 10, 30, 60, 100]
    expected = {"episode_idx": 1, "total_frames": 6, "pose_extraction_method": "composed_end_effector"}
    assert saved["episode_info"].items() >= expected.items()
    with tarfile.open(
        tmp_path / "out.store" / load_version(tmp_path / "out.store").manifest.layers["episode"].shards[0].path
    ) as tar:
        assert {"latent.front_rgb.npy", "extrinsic.npy", "episode.json", "json"} < {
            n.split(".", 1)[1] for n in tar.getnames()
        }


class NotATensor:
    pass


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vae": None}, "--latents needs --vae"),
        ({"vae": "absent.pth"}, "is not a file"),
        ({"vae": "object.pth"}, "other than tensors"),
        ({"vae": "other.pth"}, "is not a Wan 2.1 or 2.2 VAE"),
        ({"latent_size": "180x320"}, "multiples of 16, not 180x320. Pass --latent-size, such as 176x320"),
        ({"max_frames": 3}, "--max-frames needs --latents episode"),
        ({"text_encoder": "other.pth"}, "needs its tokenizer"),
    ],
)
def test_wrong_settings_fail_before_anything_is_written(short, store, weights, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    torch.save({"weight": NotATensor()}, "object.pth")
    torch.save({"weight": torch.zeros(1)}, "other.pth")
    with pytest.raises(ConfigError, match=message):
        layered(short, store, weights, "clip", **options)
    assert not store.exists()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["clip", "episode"])
def test_a_version_with_latents_is_appended_to_as_if_it_had_been_built_at_once(tmp_path, store, weights, kind):
    first, second = Day(tmp_path / "mon", 1, (5,)), Day(tmp_path / "tue", 2, (3, 6), backwards=True)
    options = {"latent_size": SIZE, "text_encoder": weights[0], "chunk": 4, "val_episodes": None, "val_ratio": 0}
    before = layered(first, store, weights, kind, **options)
    appended = build(second, store, append_to=store, renumber=True, image_size=None)
    at_once = layered([first, second], tmp_path / "once" / store.name, weights, kind, stats_from=before, **options)
    assert_same(read_all(appended, layer=kind), read_all(at_once, layer=kind))
    assert main(["verify", appended.ref]) == 0

    third, other = Day(tmp_path / "wed", 3, (3,)), tmp_path / "other.pth"
    wan.save_vae(other, seed=1)
    for wrong, message in (({"vae": other}, "another --vae"), ({"latent_size": 32}, "--latent-size is")):
        with pytest.raises(ConfigError, match=message):
            build(third, store, append_to=store, renumber=True, image_size=None, **wrong)


@pytest.mark.slow
def test_latents_from_a_version_keep_its_measured_poses_and_its_size(tmp_path, store, weights):
    source = rlds.write(tmp_path / "source", "libero_10", rlds.LIBERO, train=[[{"length": 4}] * 3])
    direct = layered(source, store, weights, "episode", latent_size=SIZE)
    expected = read_all(direct, layer="episode")["extrinsic"]
    in_the_state = build(source, store, image_size=SIZE)
    only_in_the_layer = layered(source, store, weights, "episode", latent_size=SIZE, state="observation/joint_state")
    for version in (in_the_state, only_in_the_layer):
        again = build(version.ref, store, latents="episode", vae=weights[0], image_size=None)
        np.testing.assert_allclose(read_all(again, layer="episode")["extrinsic"], expected, atol=1e-6)
        (camera, *_) = load_version(again).layer("episode").cameras
        assert (camera.height, camera.width) == SIZE


@pytest.mark.slow
def test_a_dry_run_counts_the_time_of_the_latents(short, store, weights):
    estimate = layered(short, store, weights, "clip", dry_run=True)
    assert estimate.seconds > estimate.layer_seconds > 0
    assert not store.exists()
