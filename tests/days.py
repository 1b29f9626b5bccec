"""A lab's folders, one for each day. Every picture shows its step's serial number, which no two days share."""

import numpy as np
import zarr

from testkit.recordings import TASKS, Recording, luma, shown, write_video
from testkit.support import tar_samples

CAMERAS = ("front", "wrist")
ACTION, STATE = ("serial", "wave", "grip"), ("half", "lift")


def numbers(serial):
    """A step's action and state, by name."""
    return {"serial": serial, "wave": serial * 7 % 23 / 8, "grip": serial % 2, "half": serial / 2, "lift": serial % 5}


def instruction(serial):
    return list(TASKS.values())[serial // 100 % 3]


def serials(day, lengths):
    """Episode e of day d begins at 1000 d + 100 e."""
    return [1000 * day + 100 * episode + frame for episode, length in enumerate(lengths) for frame in range(length)]


class Day(Recording):
    """In LeRobot's format. `names` gives a camera another one."""

    def __init__(self, root, day, lengths=(6, 9, 4), version=3, backwards=False, names=None):
        step = -1 if backwards else 1
        self._serials, self._cameras = serials(day, lengths), CAMERAS[::step]
        self._vectors = {"action": ACTION[::step], "observation.state": STATE[::step]}
        cameras = tuple((names or {}).get(name, name) for name in self._cameras)
        super().__init__(root, lengths, version, cameras, widths=(2, 3))
        self.edit_info(self._name_dimensions)

    def _name_dimensions(self, info):
        info |= {"robot_type": "so100", "total_episodes": len(self.lengths)}
        for column, names in self._vectors.items():
            info["features"][column]["names"] = names

    def _row(self, episode, frame, images, widths):
        serial = self._serials[self.starts[episode] + frame]
        vectors = {column: [float(numbers(serial)[n]) for n in names] for column, names in self._vectors.items()}
        return super()._row(episode, frame, images, widths) | vectors | {"task_index": list(TASKS)[serial // 100 % 3]}

    def _film(self, path, rows, camera, video):
        write_video(path, [self._serials[row] for row in rows], CAMERAS.index(self._cameras[camera]), **video)


def zarr_day(root, day, lengths=(5, 7), named=True):
    """A ReplayBuffer with no rate and no reward, and its dimensions in yet another order."""
    own, vectors = serials(day, lengths), {"action": ("grip", "serial", "wave"), "state": STATE[::-1]}
    group = zarr.open_group(root, mode="w", zarr_format=2)
    options = {"config": {"write_empty_chunks": True}}
    for column, names in vectors.items():
        values = np.array([[numbers(serial)[name] for name in names] for serial in own], np.float32)
        group.create_array(f"data/{column}", data=values, **options)
    for camera, name in enumerate(CAMERAS):
        pictures = np.stack([luma(serial, camera) for serial in own])[..., None].repeat(3, axis=3)
        group.create_array(f"data/{name}", data=pictures, **options)
    group.create_array("data/instruction", shape=(len(own),), dtype=str, **options)[:] = list(map(instruction, own))
    group.create_array("meta/episode_ends", data=np.cumsum(lengths))
    if named:
        group.attrs["roboshard"] = {"format": 1, "names": vectors}
    return root


def steps_of(ref, said=None):
    """Each episode's serial numbers, after a check that every step's pictures, numbers and text belong together."""
    episodes = {}
    for (episode, frame), sample in tar_samples(ref).items():
        serial = int(sample["raw_action"][0])
        assert sample["raw_action"].tolist() == [numbers(serial)[name] for name in ACTION]
        assert sample["raw_state"].tolist() == [numbers(serial)[name] for name in STATE]
        assert [shown(sample[f"image.{name}"]) for name in CAMERAS] == [(serial, 0), (serial, 1)]
        assert sample["json"]["instruction"] == (said or {}).get(episode, instruction(serial))
        assert frame == serial % 100
        episodes.setdefault(episode, []).append(serial)
    return episodes


def firsts(ref):
    """Each episode's first serial number."""
    return {episode: own[0] for episode, own in steps_of(ref).items()}
