"""RLDS datasets for tests, serialized by tensorflow-datasets itself."""

import io
import json
import struct

import google_crc32c
import numpy as np
from PIL import Image
from tensorflow_datasets.core import features as tfds

from testkit.recordings import luma


def masked_crc(data):
    crc = google_crc32c.value(data)
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(payload):
    length = struct.pack("<Q", len(payload))
    return length + masked_crc(length) + payload + masked_crc(payload)


def records(path):
    data, start = path.read_bytes(), 0
    while start < len(data):
        (length,) = struct.unpack_from("<Q", data, start)
        yield data[start + 12 : start + 12 + length]
        start += length + 16


def nest(flat):
    """{"a/b": 1} as {"a": {"b": 1}}. Only the first slash nests, as in the datasets whose names hold slashes."""
    nested = {}
    for path, value in flat.items():
        group, slash, name = path.partition("/")
        (nested.setdefault(group, {}) if slash else nested)[name or group] = value
    return nested


def picture(row, size=(32, 64)):
    """A PNG that shows its row, and is red at the bottom."""
    pixels = np.repeat(luma(row, 0)[:, :, None], 3, axis=2)
    pixels[24:] = (200, 30, 10)
    data = io.BytesIO()
    Image.fromarray(pixels).resize(size[::-1], Image.Resampling.NEAREST).save(data, "PNG", compress_level=1)
    return data.getvalue()


def schema(steps, **episode):
    """From widths: 0 is a scalar, a pair is a picture's size, and str or bool are themselves."""

    def feature(kind):
        if isinstance(kind, tuple):
            return tfds.Image(shape=(*kind, 3))
        if kind in (str, bool):
            return tfds.Text() if kind is str else tfds.Tensor(shape=(), dtype=np.bool_)
        return tfds.Tensor(shape=(kind,) if kind else (), dtype=np.float32) if isinstance(kind, int) else kind

    fields = {name: feature(kind) for name, kind in episode.items()}
    return tfds.FeaturesDict({"steps": tfds.Dataset(nest({k: feature(v) for k, v in steps.items()}))} | nest(fields))


def fill(feature, given, step, path=""):
    """A value for every field: the given one, else 10 * step + dimension, or the step's picture."""
    if isinstance(feature, tfds.FeaturesDict):
        return {name: fill(inner, given, step, f"{path}/{name}".lstrip("/")) for name, inner in feature.items()}
    if isinstance(feature, tfds.Dataset):
        return [fill(feature.feature, given, step) for step in range(given["length"])]
    if isinstance(feature, tfds.Image):
        return io.BytesIO(
            given[path][step] if path in given else picture(given.get("first_row", 0) + step, feature.shape[:2])
        )
    if np.dtype(feature.np_dtype).kind in "OSU":
        return given.get(path, path)
    values = given[path][step] if path in given else 10 * step + np.arange(np.prod(feature.shape, dtype=int))
    return np.reshape(values, feature.shape).astype(feature.np_dtype)


def write(folder, name, features, **splits):
    """Each split is a list of files, each a list of episodes, each the values that are given to `fill`."""
    folder.mkdir(parents=True)
    features.save_config(str(folder))
    for split, files in splits.items():
        for number, episodes in enumerate(files):
            with (folder / f"{name}-{split}.tfrecord-{number:05d}-of-{len(files):05d}").open("wb") as file:
                for given in episodes:
                    file.write(framed(features.serialize_example(fill(features, given, 0))))
    listed = [{"name": split, "shardLengths": [str(len(file)) for file in files]} for split, files in splits.items()]
    (folder / "dataset_info.json").write_text(json.dumps({"name": name, "version": "1.0.0", "splits": listed}))
    return folder


_LIBERO_STEPS = {
    **dict.fromkeys(("observation/image", "observation/wrist_image"), (32, 64)),
    "observation/state": 8,
    "observation/joint_state": 7,
    "action": 7,
    "language_instruction": str,
}
LIBERO = schema(_LIBERO_STEPS)
