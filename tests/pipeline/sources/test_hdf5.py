"""HDF5, as robomimic, LIBERO, Isaac Lab and ALOHA write it."""

import json

import cv2
import h5py
import numpy as np
import pytest

from roboshard import ConfigError, SourceError
from roboshard.store import load_version
from testkit import servers
from testkit.support import SHARED, build, needs_shared, read_all
from tests.formats import ACTION, LENGTHS, SAID, STARTS, TEXTS, millimetres, rgb, write_demos
from tests.pipeline.sources.test_cameras import pictures

STATE = {f"obs/robot0_{name}": ACTION + place for place, name in enumerate(("eef_pos", "eef_quat", "gripper_qpos"))}
ROBOSUITE = json.dumps({"env_name": "Lift", "type": 1, "env_kwargs": {"control_freq": 20}})


@pytest.fixture
def demos(tmp_path):
    return write_demos(tmp_path / "source/demos.hdf5", {"action": ACTION, "obs/front_image": rgb()} | STATE)


@pytest.mark.slow
@needs_shared
def test_isaac_labs_real_file(run, store):
    path = SHARED / "hdf5/isaaclab-snake.hdf5"
    with h5py.File(path) as file:
        demos = [file[f"data/demo_{number}"] for number in range(10)]
        names = ("actions", "obs/eef_pos", "obs/eef_quat", "obs/gripper_pos", "obs/joint_pos")
        recorded = [np.concatenate([demo[name] for demo in demos]) for name in names]
    status, _, said = run("build", path, store, "--workers", 1)
    assert (status, "state: obs/eef_pos, obs/eef_quat, obs/gripper_pos; action: actions" in said) == (0, True)
    data = read_all(store, 512)
    assert len(data["raw_action"]) == 2328
    assert (data["raw_action"] == recorded[0]).all()
    assert (data["raw_state"] == np.concatenate(recorded[1:4], axis=1)).all()
    named = build(path, store, state="joint_pos,obs/eef_pos", fps=20, where="success")
    assert (read_all(named, 512)["raw_state"] == np.concatenate([recorded[4], recorded[1]], axis=1)).all()
    assert (load_version(store).manifest.fps, load_version(named).manifest.fps) == (20, 20)


def test_robomimic(tmp_path, store):
    arrays = {"action": ACTION, "rewards": ACTION[:, 1], "obs/front_image": rgb(), "next_obs/front_image": rgb(1)}
    arrays["obs/front_depth"] = np.float32(millimetres() / 1000)[..., None]
    said = {"ep_meta": [json.dumps({"lang": text}) for text in TEXTS]}
    path = write_demos(tmp_path / "image.hdf5", arrays | STATE, said, env_args=ROBOSUITE)
    with h5py.File(path, "a") as file:
        file["mask/valid"], file["mask/valid_20_percent"] = np.array([b"demo_1"]), np.array([b"demo_2"])
        file.move("data/demo_2", "data/demo_10")
    built = build(path, store, depth="front_depth")
    version, data = load_version(built), read_all(built, gamma=0)
    assert (version.manifest.fps, version.numbers("val").tolist(), version.numbers("train").tolist()) == (
        20,
        [1],
        [0, 10],
    )
    assert (data["raw_state"] == np.concatenate(list(STATE.values()), axis=1)).all()
    assert (data["instruction"].tolist(), data["reward"].tolist()) == (SAID, ACTION[:, 1].tolist())
    assert pictures(built).keys() == {"image.front_image", "depth.front_depth"}
    assert (pictures(built)["image.front_image"] == rgb()).all()
    assert (pictures(built)["depth.front_depth"] == millimetres()).all()
    with pytest.raises(ConfigError, match="says that it has 20 fps"):
        build(path, store, fps=30)


@pytest.mark.parametrize("convention", ["opengl", "opencv", None])
def test_libero_is_built_upright(tmp_path, store, convention):
    stored = rgb() if convention == "opencv" else rgb()[:, ::-1]
    arrays = {"action": ACTION, "obs/agentview_rgb": stored, "obs/agentview_depth": np.full((12, 32, 64, 1), 0.99)}
    for task in ("b", "a"):
        stated = {"problem_info": json.dumps({"language_instruction": f'"do task {task}"'})}
        stated |= {"macros_image_convention": convention} if convention else {}
        write_demos(tmp_path / f"source/{task}_demo.hdf5", arrays, **stated)
    built = build(tmp_path / "source", store)
    assert (pictures(built)["image.agentview_rgb"] == np.concatenate([rgb(), rgb()])).all()
    assert read_all(built)["instruction"].tolist() == ["do task a"] * 12 + ["do task b"] * 12
    as_stored = build(tmp_path / "source", store, row_order="top-down", episodes="0:3")
    assert (pictures(as_stored)["image.agentview_rgb"] == stored).all()
    with pytest.raises(SourceError, match="holds no distances"):
        build(tmp_path / "source", store, depth="agentview_depth", depth_unit="m")


def jpegs(pictures, form):
    """As ALOHA's recorder makes them: RGB goes to OpenCV as it is."""
    files = [cv2.imencode(".jpg", each, [cv2.IMWRITE_JPEG_QUALITY, 95])[1] for each in pictures]
    if form == "padded":
        return np.stack([np.pad(file, (0, 5000 - len(file))) for file in files])
    if form == "strings":
        return np.array([file.tobytes() for file in files])
    ragged = np.empty(len(files), h5py.vlen_dtype(np.uint8))
    ragged[:] = files
    return ragged


def write_aloha(folder, form="raw"):
    folder.mkdir()
    for number, start, length in zip((0, 2, 10), STARTS, LENGTHS, strict=False):
        own = slice(start, start + length)
        with h5py.File(folder / f"episode_{number}.hdf5", "w") as file:
            file.attrs.update(sim=False, compress=form != "raw")
            file["action"], file["observations/qpos"], file["base_action"] = ACTION[own], -ACTION[own], ACTION[own, 1:]
            file["observations/images/cam_high"] = rgb()[own] if form == "raw" else jpegs(rgb()[own], form)
            file["observations/images_depth/cam_high"] = millimetres()[own]
            file["compress_len"] = np.ones((1, length))
    return folder


@pytest.mark.parametrize("form", ["raw", "padded", "strings", "ragged"])
def test_aloha(tmp_path, store, form):
    built = build(write_aloha(tmp_path / "source", form), store, fps=50, depth="cam_high_depth", depth_unit="mm")
    data, found = read_all(built), pictures(built)
    assert (data["episode_index"] == np.repeat([0, 2, 10], LENGTHS)).all()
    assert (data["raw_action"] == np.concatenate([ACTION, ACTION[:, 1:]], axis=1)).all()
    assert (data["raw_state"] == -ACTION).all()
    assert abs(found["image.cam_high"].astype(int) - rgb()).mean(axis=(1, 2, 3)).max() <= (0 if form == "raw" else 4)
    assert (found["depth.cam_high_depth"] == millimetres()).all()
    assert load_version(built).manifest.fps == 50


def test_jpegs_of_an_unknown_writer_need_their_channel_order(tmp_path, store):
    path = write_demos(tmp_path / "demos.h5", {"action": ACTION, "obs/front": jpegs(rgb(), "padded")})
    with pytest.raises(SourceError, match="--channel-order rgb or bgr"):
        build(path, store)
    reds = [pictures(build(path, store, channel_order=order))["image.front"][0, -1, 0, 0] for order in ("bgr", "rgb")]
    assert reds[0] > 180 > 30 > reds[1]


def replace_array(name, make):
    def damage(file):
        del file[name]
        make(file, name)

    return damage


def virtual(file, name):
    layout = h5py.VirtualLayout((3, 3), np.float32)
    layout[:] = h5py.VirtualSource("other.hdf5", "x", (3, 3))
    file.create_virtual_dataset(name, layout)


def through_a_soft_link(file, name):
    file["elsewhere"] = h5py.ExternalLink("other.hdf5", "/")
    file[name] = h5py.SoftLink("/elsewhere/x")


def half_written(file, name):
    file.create_dataset(name, (3, 32, 64, 3), np.uint8, chunks=(1, 32, 64, 3))[:2] = 1


ACTIONS, FRONT = "data/demo_1/actions", "data/demo_1/obs/front_image"
DAMAGE = {
    "is a link to another file": replace_array(
        ACTIONS, lambda f, n: f.update({n: h5py.ExternalLink("other.hdf5", "x")})
    ),
    "elsewhere in demos.hdf5 is a link": replace_array(ACTIONS, through_a_soft_link),
    "takes its values from other": replace_array(ACTIONS, virtual),
    "takes its values from other files": replace_array(
        ACTIONS, lambda f, n: f.create_dataset(n, (3, 3), np.float32, external=[(f.filename, 0, 36)])
    ),
    "behind over 16 links": replace_array(ACTIONS, lambda f, n: f.update({n: h5py.SoftLink(f"/{n}")})),
    "past the limits": lambda file: file["data/demo_1"].update(again=file["data/demo_1"]),
    "10,000,000,000 steps": replace_array(ACTIONS, lambda f, n: f.create_dataset(n, (10**10, 3), "f4", chunks=(1, 3))),
    "the limit is 4096": replace_array(ACTIONS, lambda f, n: f.create_dataset(n, (3, 10**6), "f4")),
    "has chunks of": replace_array(
        FRONT, lambda f, n: f.create_dataset(n, (9, 8000, 8000, 3), "u1", chunks=(9, 8000, 8000, 3))
    ),
    "was never written": replace_array(FRONT, half_written),
    "has 2 frames for 3 rows": replace_array(FRONT, lambda f, n: f.update({n: rgb()[:2]})),
    "--spare-frames": replace_array(FRONT, lambda f, n: f.update({n: rgb()[:7]})),
    "is not UTF-8": lambda file: file["data/demo_1"].update({b"caf\xe9": ACTION[:3]}),
    "has no obs/front_image": lambda file: file.__delitem__(FRONT),
    "there are 3 steps": replace_array("data/demo_1/obs/robot0_eef_pos", lambda f, n: f.update({n: ACTION[:2]})),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_bad_demo_is_named_and_spares_the_others(demos, store, message):
    with h5py.File(demos.with_name("other.hdf5"), "w") as file:
        file["x"] = ACTION[:3]
    with h5py.File(demos, "a") as file:
        DAMAGE[message](file)
    with pytest.raises(SourceError, match=f"1 bad episode.*\n  episode 1: .*{message}"):
        build(demos, store)
    built = build(demos, store, on_bad_episode="skip")
    assert (pictures(built)["image.front_image"] == np.delete(rgb(), [5, 6, 7], axis=0)).all()


def test_an_attribute_whose_name_is_not_utf8_does_no_harm(demos, store):
    with h5py.File(demos, "a") as file:
        file["data"].attrs[b"op\xe9rateur"] = "someone"
    assert build(demos, store).samples == 12


def test_a_cut_file(tmp_path, demos, store):
    folder = write_aloha(tmp_path / "aloha")
    for path in (demos, folder / "episode_0.hdf5"):
        path.write_bytes(path.read_bytes()[:3000])
    with pytest.raises(SourceError, match=r"demos\.hdf5 is cut short"):
        build(demos, store)
    assert build(folder, store, on_bad_episode="skip").skipped == (0,)


def test_a_camera_that_one_episode_of_many_has(tmp_path, store):
    with h5py.File(tmp_path / "many.hdf5", "w") as file:
        for number in range(30):
            file[f"data/demo_{number}/actions"] = ACTION
        file["data/demo_1/obs/front"] = rgb()
    with pytest.raises(SourceError, match=r"episode 1: .* also has obs/front.*--cameras"):
        build(tmp_path / "many.hdf5", store)
    assert build(tmp_path / "many.hdf5", store, cameras="none").episodes == 30


def test_episodes_that_run_together_are_not_taken_for_one(tmp_path, store):
    with h5py.File(tmp_path / "flat.hdf5", "w") as file:
        file["actions"], file["terminals"] = ACTION, ACTION[:, 0] == 4
    with pytest.raises(SourceError, match="divided by terminals"):
        build(tmp_path / "flat.hdf5", store)


@pytest.mark.slow
def test_a_file_or_a_folder_anywhere_has_one_id(run, demos, store, monkeypatch):
    built = build(demos, store)
    assert {build(demos.parent, store).id, build(demos, store.with_name("other"), workers=2).id} == {built.id}
    assert run("doctor", demos, "--workers", 1)[1].endswith("3 of 3 episodes are usable, with 12 steps.\n")
    with servers.moto("robots") as client:
        monkeypatch.setenv("AWS_ENDPOINT_URL", client.meta.endpoint_url)
        client.put_object(Bucket="robots", Key="demos.hdf5", Body=demos.read_bytes())
        for source in ("s3://robots/demos.hdf5", "s3://robots"):
            assert build(source, store.with_name("remote")).id == built.id


def test_videos_beside_the_files(tmp_path, store):
    folder = write_aloha(tmp_path / "aloha")
    for name in ("playback", *(f"episode_{number}_video" for number in range(3))):
        (folder / f"{name}.mp4").touch()
    left_out = {item.name for item in build(folder, store, dry_run=True).inventory if not item.use}
    assert left_out >= {"playback.mp4", "episode_N_video.mp4"}
    for number in range(3):
        (folder / f"episode_{number}_wrist.mp4").touch()
    with pytest.raises(SourceError, match=r"episode_N_wrist\.mp4 may be a camera"):
        build(folder, store)


def test_pictures_outside_the_demos(demos, store):
    with h5py.File(demos, "a") as file:
        file["images/demo_0/wrist"], file["calibration/wrist"] = rgb()[:5], np.eye(3)
    with pytest.raises(SourceError, match=r"images in demos\.hdf5 holds pictures outside"):
        build(demos, store)
    assert "calibration" in {item.name for item in build(demos, store, cameras="front_image", dry_run=True).inventory}


def test_an_episode_with_its_own_terminals(tmp_path, store):
    with h5py.File(tmp_path / "episode_0.hdf5", "w") as file:
        file["actions"], file["terminals"] = ACTION, ACTION[:, 0] >= 10
    assert build(tmp_path / "episode_0.hdf5", store).samples == 12


def test_a_black_first_episode_does_not_decide_the_scale(tmp_path, store):
    expected = rgb()
    expected[:5] = 0
    path = write_demos(tmp_path / "demos.hdf5", {"action": ACTION, "obs/front_image": np.float32(expected / 255)})
    assert (pictures(build(path, store))["image.front_image"] == expected).all()
