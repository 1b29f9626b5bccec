"""The same arrays as a dataset in each format, so that one test covers a kind of data in all of them."""

import h5py
import numpy as np
import zarr
from tensorflow_datasets.core import features as tfds

from testkit import rlds
from testkit.recordings import Recording, luma

LENGTHS = (5, 3, 4)
STARTS = (0, 5, 8, 12)
ROWS = np.arange(12)
ACTION = np.stack([ROWS, ROWS % 3 + 1, ROWS * 0.5 - 9], axis=1).astype(np.float32)
TEXTS = ("put the cup down", "ouvre le tiroir", "把杯子放下")
SAID = np.repeat(TEXTS, LENGTHS).tolist()


def rgb(camera=0):
    """(12, 32, 64, 3): each picture shows its row, and is red at the bottom."""
    pictures = np.stack([luma(row, camera) for row in ROWS])[..., None].repeat(3, axis=3)
    pictures[:, 24:] = (200, 30, 10)
    return pictures


def millimetres():
    """(12, 32, 64), with a corner that is unknown."""
    depth = (500 + 100 * ROWS[:, None, None] + np.arange(32 * 64).reshape(32, 64)).astype(np.uint16)
    depth[:, :4, :4] = 0
    return depth


def write_lerobot(folder, arrays, texts):
    recording = Recording(folder, LENGTHS, cameras=())
    tasks = {"task_index": 0}

    def change(row):
        at = int(row["action"][0])
        own = {name: values[at].tolist() for name, values in arrays.items()}
        return row | own | tasks | {name: np.repeat(each, LENGTHS)[at] for name, each in texts.items()}

    recording.edit_all_rows(change)
    recording.set_tasks({0: ""}, listed=[[""]] * 3)
    declared = {name: {"dtype": values.dtype.name, "shape": values.shape[1:]} for name, values in arrays.items()}
    recording.edit_info(lambda info: info["features"].update(declared))
    for path in folder.glob("data/*/*.parquet"):
        Recording.cast(path, {name: values.dtype for name, values in arrays.items()})


def write_rlds(folder, arrays, texts):
    features = {name: tfds.Tensor(shape=values.shape[1:], dtype=values.dtype) for name, values in arrays.items()}
    episodes = [
        {"length": length}
        | {name: values[start : start + length] for name, values in arrays.items()}
        | {name: each[episode] for name, each in texts.items()}
        for episode, (start, length) in enumerate(zip(STARTS, LENGTHS, strict=False))
    ]
    rlds.write(folder, "arm", rlds.schema(features | dict.fromkeys(texts, str)), train=[episodes])


def write_zarr(folder, arrays, texts):
    root = zarr.open_group(folder, mode="w", zarr_format=2)
    for name, values in arrays.items():
        root.create_array(f"data/{name}", data=values, chunks=(4, *values.shape[1:]))
    for name, each in texts.items():
        root.create_array(f"data/{name}", shape=(12,), dtype=str, config={"write_empty_chunks": True})[:] = np.repeat(
            each, LENGTHS
        )
    root.create_array("meta/episode_ends", data=np.array(STARTS[1:]))


def write_demos(path, arrays, texts=None, **stated):
    """As robomimic lays them out. `stated` are the attributes of `data`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_group("data").attrs.update(stated)
        for episode, (start, length) in enumerate(zip(STARTS, LENGTHS, strict=False)):
            demo = file.create_group(f"data/demo_{episode}")
            demo.attrs.update({name: each[episode] for name, each in (texts or {}).items()})
            for name, values in arrays.items():
                demo["actions" if name == "action" else name] = values[start : start + length]
    return path


WRITERS = {
    "lerobot": write_lerobot,
    "rlds": write_rlds,
    "zarr": write_zarr,
    "hdf5": lambda folder, arrays, texts: write_demos(folder / "demos.hdf5", arrays, texts),
}


def write(format, folder, texts=None, **arrays):
    """A dataset with ACTION and these arrays, and for each of `texts` one text an episode. It has no instruction."""
    WRITERS[format](folder, {"action": ACTION} | arrays, texts or {})
    return folder
