"""A version's episodes under review: their list, one in the viewer, and what a reviewer decides."""

import base64
import io
from dataclasses import asdict

import numpy as np
from PIL import Image

from roboshard.errors import printable
from roboshard.format.manifest import SPLITS
from roboshard.format.npy import Array
from roboshard.format.sample import MAX_INSTRUCTION
from roboshard.maintenance.preview import drawn_fields
from roboshard.store.marks import Correction, Marks
from roboshard.store.origins import Origins
from roboshard.store.playback import Playback
from roboshard.store.version import Version
from roboshard.train.console.datasets import Json
from roboshard.train.console.guard import Refusal
from roboshard.transforms.geometry import Pixels

_CURVES, _POINTS = 32, 1000  # dimensions that are drawn, and points along each
_SIDE = 640  # pixels that a picture is sent with, at most


def _picture(pixels: Pixels | None) -> str | None:
    if pixels is None:
        return None
    image, data = Image.fromarray(pixels), io.BytesIO()
    image.thumbnail((_SIDE, _SIDE))
    image.save(data, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"


def read_steps(episode: Playback, start: int, count: int) -> list[Json]:
    """Each step's pictures, numbers and instruction together, so that the page cannot show them apart."""
    steps, texts = range(episode.length)[start : start + count], episode.version.instructions()
    state, action, said = map(episode.track, ("state", "action", "instruction"))
    return [
        {"pictures": list(map(_picture, pictures)), "instruction": texts[said[step]]}
        | {"state": state[step, :_CURVES].tolist(), "action": action[step, :_CURVES].tolist()}
        for step, pictures in zip(steps, drawn_fields(episode, steps), strict=True)
    ]


class Review:
    """A version with its store's marks. A `filter` is a kind of mark, "unmarked", or None for every episode."""

    def __init__(self, version: Version, marks: Marks) -> None:
        self._version, self._marks = version, marks
        self._marked = marks.on(version)

    def _matching(self, filter: str | None) -> Array:
        rows = self._version.episodes
        if filter == "unmarked":
            return rows[~np.isin(rows["number"], list(self._marked.episodes))]
        return rows[np.isin(rows["number"], self._marked.numbers(filter))] if filter else rows

    def _correction(self, number: int) -> Correction | None:
        return self._marks.corrections_on(self._version).get(number)

    def marks_of(self, numbers: list[int]) -> list[str | None]:
        return [self._marked.episodes.get(number) for number in numbers]

    def page(self, filter: str | None, first: int, offset: int, limit: int) -> Json:
        """It begins `offset` rows after the episode `first`, so that marking the page before skips nothing."""
        rows = self._matching(filter)
        offset = max(0, offset + int(rows["number"].searchsorted(first)))
        offset = offset if offset < len(rows) else max(0, len(rows) - limit)
        page, texts = rows[offset : offset + limit], self._version.instructions()
        said = self._version.track("instruction").take(page["start"]).tolist()
        listed = []
        for (number, length, split), text in zip(page[["number", "length", "split"]].tolist(), said, strict=True):
            correction = self._correction(number)
            instruction = (correction and correction.instruction) or texts[text]
            listed.append(
                {"number": number, "frames": length, "split": SPLITS[split], "mark": self._marked.episodes.get(number)}
                | {"instruction": instruction[:300], "corrected": bool(correction)}
            )
        return {"total": len(rows), "offset": offset, "episodes": listed}

    def episode(self, number: int, filter: str | None) -> Json:
        episode, manifest = Playback.of(self._version, number), self._version.manifest
        origin, numbers = Origins.of_version(self._version).find(number), self._matching(filter)["number"]
        earlier, later = numbers[numbers < number], numbers[numbers > number]
        steps = np.linspace(0, episode.length - 1, min(episode.length, _POINTS)).round().astype(int)
        curves = {
            track: {"names": statistics.names[:_CURVES], "width": statistics.width}
            | {"values": episode.track(track)[steps, :_CURVES].T.tolist()}
            for track, statistics in (("state", manifest.state), ("action", manifest.action))
        }
        return {
            "frames": episode.length,
            "first_frame": episode.first_frame,
            "origin": origin and origin._asdict(),
            "fps": manifest.fps,
            "split": episode.split,
            "mark": self._marked.episodes.get(number),
            "correction": asdict(self._correction(number) or Correction()),
            "cameras": [asdict(field.camera) | {"kind": field.kind} for field in manifest.fields],
            "previous": int(earlier[-1]) if len(earlier) else None,
            "next": int(later[0]) if len(later) else None,
            "steps": steps.tolist(),
            **curves,
        }

    def marking(self, numbers: list[int], mark: str | None, only_unmarked: bool) -> Marks:
        if absent := set(numbers) - set(self._version.episodes["number"].tolist()):
            raise Refusal(404, "not_found", str(min(absent)))
        chosen = set(numbers) - self._marked.episodes.keys() if only_unmarked else numbers
        return self._marks.marking(self._version, chosen, mark)

    def correcting(self, number: int, correction: Correction) -> Marks:
        episode, text = Playback.of(self._version, number), " ".join((correction.instruction or "").split())
        if len(text) > MAX_INSTRUCTION or printable(text) != text:
            raise Refusal(400, "bad_instruction", f"{MAX_INSTRUCTION:,}")
        start, stop, end = correction.start, correction.stop, episode.first_frame + episode.length
        # What was set on a version that has more of the episode may stay.
        earlier = self._correction(number) or Correction()
        is_outside = start not in (None, earlier.start, *range(episode.first_frame, end))
        is_outside |= stop not in (None, earlier.stop, *range(episode.first_frame + 1, end + 1))
        if is_outside or (start is not None and stop is not None and stop <= start):
            raise Refusal(400, "bad_frames", f"{episode.first_frame}\N{EN DASH}{end - 1}")
        return self._marks.correcting(self._version, {number: Correction(text or None, start, stop)})
