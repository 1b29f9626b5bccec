"""Small LeRobot datasets in which every picture shows its own row and camera, so that a wrong one is seen."""

import io
import json
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image

HEIGHT, WIDTH, FPS = 32, 64, 10
TASKS = {0: "turn left", 2: "lift the café cup", 5: '<b>stack</b> "all"'}
LOSSLESS = {"qp": "0", "g": "2"}


def luma(row, camera):
    """The top half is two rows of eight blocks: the bits of row * 4 + camera."""
    bits = ((row * 4 + camera) >> np.arange(16)) & 1
    plane = np.empty((HEIGHT, WIDTH), np.uint8)
    plane[:16] = np.kron(bits.reshape(2, 8), np.ones((8, 8), int)) * 219 + 16
    plane[16:] = 40 + (np.arange(WIDTH) * 2 + np.arange(16)[:, None] + row) % 160
    return plane


def shown(picture):
    """(row, camera) of an (H, W, 3) picture of any size."""
    height, width = picture.shape[:2]
    centres = [(int((y + 0.5) * height / 4), int((x + 0.5) * width / 8)) for y in range(2) for x in range(8)]
    return divmod(sum(int(picture[y, x, 1] > 127) << bit for bit, (y, x) in enumerate(centres)), 4)


def shown_in(image):
    """The same, of a (3, H, W) picture from a batch."""
    return shown(np.asarray(image).transpose(1, 2, 0))


def write_video(path, rows, camera, rate=FPS, ticks=None, options=LOSSLESS, codec="libx264", container=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=container) as file:
        stream = file.add_stream(codec, rate, options)
        stream.height, stream.width = HEIGHT, WIDTH
        if ticks is not None:
            stream.codec_context.time_base = Fraction(1, 1000)
        chroma = np.full((2, HEIGHT // 2, WIDTH // 2), 128, np.uint8)
        chroma[0, 10:], chroma[1, 10:] = 100, 160
        for place, row in enumerate(rows):
            planes = np.concatenate([luma(row, camera), chroma.reshape(-1, WIDTH)])
            frame = av.VideoFrame.from_ndarray(planes, "yuv420p")
            frame.pts = place if ticks is None else ticks[place]
            file.mux(stream.encode(frame))
        for packet in stream.encode():
            if len(rows) == 1:
                packet.dts = packet.pts  # x265 leaves it unset in so short a video
            file.mux(packet)


def png(row, camera):
    data = io.BytesIO()
    Image.fromarray(luma(row, camera)).convert("RGB").save(data, "PNG")
    return data.getvalue()


def write_table(path, columns):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(columns) if isinstance(columns, list) else columns, path)


class Recording:
    """action is (row, episode, frame, 7, a wave...) and state is (row / 2, a wave...)."""

    def __init__(
        self, root, lengths=(9, 20, 3, 12), version=3, cameras=("front", "wrist"), images=False, widths=(3, 5), **video
    ):
        self.root, self.lengths, self.version, self.cameras = Path(root), lengths, version, cameras
        self.starts = np.cumsum([0, *lengths]).tolist()
        self.keys = [f"observation.images.{camera}" for camera in cameras]
        rows = [self._row(e, f, images, widths) for e, length in enumerate(lengths) for f in range(length)]
        self.action = np.array([row["action"] for row in rows], np.float32)
        self.state = np.array([row["observation.state"] for row in rows], np.float32)
        self.instructions = [TASKS[row["task_index"]] for row in rows]
        records = [
            {"episode_index": e, "length": n, "tasks": [self.instructions[self.starts[e]]]}
            for e, n in enumerate(lengths)
        ]
        (self.root / "meta").mkdir(parents=True, exist_ok=True)
        (self._write_v3 if version == 3 else self._write_v2)(rows, records, images, video)
        features = {key: {"dtype": "image" if images else "video", "shape": [HEIGHT, WIDTH, 3]} for key in self.keys}
        features["observation.state"] = {"dtype": "float32", "shape": [widths[0]], "names": None}
        features["action"] = {
            "dtype": "float32",
            "shape": [widths[1]],
            "names": {"motors": list("abcdefghij"[: widths[1]])},
        }
        info = {"codebase_version": "v3.0" if version == 3 else "v2.1", "fps": FPS, "features": features}
        (self.root / "meta/info.json").write_text(
            json.dumps(info | {"total_episodes": 999, "splits": {"train": "0:1"}})
        )

    def __fspath__(self):
        return str(self.root)

    def _row(self, episode, frame, images, widths):
        row = self.starts[episode] + frame
        waves = [(row * (7 + place) % 23 - 9) / 8 for place in range(10)]
        pictures = {key: {"bytes": png(row, c), "path": "x.png"} for c, key in enumerate(self.keys)} if images else {}
        return pictures | {
            "observation.state": [row / 2, *waves[::-1]][: widths[0]],
            "action": [float(row), float(episode), float(frame), 7.0, *waves][: widths[1]],
            "timestamp": frame / FPS,
            "frame_index": frame,
            "episode_index": episode,
            "task_index": list(TASKS)[(episode + (frame >= 15)) % 3],
            "next.reward": float(frame == self.lengths[episode] - 1),
            "success": episode % 2 == 0,
            "force": [row * 0.25, -1.0],
        }

    def rows(self, *episodes):
        return [row for e in episodes or range(len(self.lengths)) for row in range(self.starts[e], self.starts[e + 1])]

    def video(self, camera, number):
        if self.version == 3:
            return self.root / f"videos/{self.keys[camera]}/chunk-000/file-{number:03d}.mp4"
        return self.root / f"videos/chunk-000/{self.keys[camera]}/episode_{number:06d}.mp4"

    def data(self, number):
        name = f"file-{number:03d}" if self.version == 3 else f"episode_{number:06d}"
        return self.root / f"data/chunk-000/{name}.parquet"

    def _film(self, path, rows, camera, video):
        write_video(path, rows, camera, **video)

    def _write_v2(self, rows, records, images, video):
        for episode in range(len(records)):
            write_table(self.data(episode), [rows[row] for row in self.rows(episode)])
            for camera in range(0 if images else len(self.keys)):
                self._film(self.video(camera, episode), self.rows(episode), camera, video)
        tasks = [{"task_index": number, "task": text} for number, text in TASKS.items()]
        for name, lines in (("episodes", records), ("tasks", tasks)):
            (self.root / f"meta/{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))

    def _write_v3(self, rows, records, images, video):
        """Data files hold two episodes each, the first camera's videos four, and the second's three."""
        count = len(records)
        for first in range(0, count, 2):
            write_table(self.data(first // 2), [rows[row] for row in self.rows(*range(first, min(first + 2, count)))])
        for episode, record in enumerate(records):
            record |= {"data/chunk_index": 0, "data/file_index": episode // 2, "dataset_from_index": 0}
            for camera, key in enumerate([] if images else self.keys):
                file, place = divmod(episode, 4 - camera)
                start = (self.starts[episode] - self.starts[episode - place]) / FPS
                times = {"from_timestamp": start, "to_timestamp": start + record["length"] / FPS}
                record |= {f"videos/{key}/{k}": v for k, v in (times | {"chunk_index": 0, "file_index": file}).items()}
                if not place:
                    shared = self.rows(*range(episode, min(episode + 4 - camera, count)))
                    self._film(self.video(camera, file), shared, camera, video)
        write_table(self.root / "meta/episodes/chunk-000/file-000.parquet", records)
        write_table(self.root / "meta/tasks.parquet", [{"task_index": n, "task": t} for n, t in TASKS.items()])

    def edit_rows(self, number, change):
        """`change` alters the list of rows in place, or returns a new one."""
        edit_table(self.data(number), change)

    def edit_all_rows(self, change):
        for path in sorted(self.root.glob("data/*/*.parquet")):
            edit_table(path, lambda rows: [change(row) for row in rows])

    def edit_records(self, change):
        edit_table(self.root / "meta/episodes/chunk-000/file-000.parquet", change)

    def set_tasks(self, tasks, listed):
        """Of version 3: the list of tasks by number, and what each episode's record lists."""
        write_table(self.root / "meta/tasks.parquet", [{"task_index": n, "task": t} for n, t in tasks.items()])
        self.edit_records(lambda records: [r | {"tasks": own} for r, own in zip(records, listed, strict=True)])

    @staticmethod
    def cast(path, dtypes):
        """Give a file's columns of nested lists these types of number."""

        def nested(kind, dtype):
            return pa.list_(nested(kind.value_type, dtype)) if pa.types.is_list(kind) else pa.from_numpy_dtype(dtype)

        table = pq.read_table(path)
        kinds = [(f.name, nested(f.type, dtypes[f.name]) if f.name in dtypes else f.type) for f in table.schema]
        write_table(path, table.cast(pa.schema(kinds)))

    def add_depth(self, name, millimetres, **details):
        """A camera of 16-bit PNGs. `millimetres` gives the (H, W) of a row."""

        def with_depth(row):
            data = io.BytesIO()
            Image.fromarray(millimetres(int(row["action"][0]))).save(data, "PNG")
            return row | {key: {"bytes": data.getvalue(), "path": "x.png"}}

        key = f"observation.images.{name}"
        self.edit_all_rows(with_depth)
        feature = {"dtype": "image", "shape": [*millimetres(0).shape, 1], "info": details}
        self.edit_info(lambda info: info["features"].update({key: feature}))

    def edit_info(self, change):
        info = json.loads((self.root / "meta/info.json").read_text())
        change(info)
        (self.root / "meta/info.json").write_text(json.dumps(info))

    def shift(self, episode, camera, start, end):
        """Move an episode's offsets in a video by so many frames."""

        def change(records):
            records[episode][f"videos/{self.keys[camera]}/from_timestamp"] += start / FPS
            records[episode][f"videos/{self.keys[camera]}/to_timestamp"] += end / FPS

        self.edit_records(change)


def edit_table(path, change):
    rows = pq.read_table(path).to_pylist()
    result = change(rows)
    write_table(path, result if isinstance(result, list) else rows)
