"""Serves the console's episode list and episode viewer, and checks what a reviewer decides there.

A reviewer can mark an episode (approved, rejected or held out), and correct it (a new instruction, or frames to cut).
Both are kept in the store's `Marks`. A step counts from the episode's start in this version. A frame number counts
from its start in the original recording, and so differs if the version has cut the episode's beginning.
"""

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
from roboshard.train.console import Json
from roboshard.train.console.errors import ApiError
from roboshard.transforms.geometry import Pixels

_MAX_PLOTTED_DIMENSIONS = 32  # of the state, and of the action
_MAX_PLOTTED_STEPS = 1000
_MAX_IMAGE_SIDE = 640  # pixels
_MAX_LISTED_INSTRUCTION = 300  # characters


class Review:
    """One version's episodes, together with its store's marks.

    A `mark_filter` selects episodes: "approved", "rejected", "held_out", "unmarked", or None for all.
    """

    def __init__(self, version: Version, marks: Marks) -> None:
        self._version = version
        self._store_marks = marks
        self._version_marks = marks.on(version)  # the marks of this version's episodes, by episode number

    def marks_of(self, numbers: list[int]) -> list[str | None]:
        """The mark of each of these episodes, or None where it has none."""
        return [self._version_marks.episodes.get(number) for number in numbers]

    def list_episodes(self, mark_filter: str | None, anchor: int, offset: int, limit: int) -> Json:
        """One page of the episode list.

        Args:
            mark_filter: Which episodes the list has.
            anchor: An episode number that `offset` counts from. Marking episodes can take them out of a filtered
                list, so an offset from the list's start would skip rows on the next page.
            offset: How many rows after the anchor the page begins, or before it if negative.
            limit: The most rows on the page.
        """
        matching = self._matching_episodes(mark_filter)
        anchor_row = int(matching["number"].searchsorted(anchor))
        first_row = max(0, anchor_row + offset)
        if first_row >= len(matching):  # past the end, so show the last page
            first_row = max(0, len(matching) - limit)
        page = matching[first_row : first_row + limit]

        instructions = self._version.instructions()
        first_instruction_ids = self._version.track("instruction").take(page["start"]).tolist()
        rows = []
        for episode, instruction_id in zip(page, first_instruction_ids, strict=True):
            number = int(episode["number"])
            correction = self._correction(number)
            instruction = instructions[instruction_id]
            if correction and correction.instruction:
                instruction = correction.instruction
            rows.append(
                {
                    "number": number,
                    "frames": int(episode["length"]),
                    "split": SPLITS[episode["split"]],
                    "mark": self._version_marks.episodes.get(number),
                    "instruction": instruction[:_MAX_LISTED_INSTRUCTION],
                    "corrected": correction is not None,
                }
            )
        return {"total": len(matching), "offset": first_row, "episodes": rows}

    def describe_episode(self, number: int, mark_filter: str | None) -> Json:
        """All that the viewer shows of an episode but its images. The filter decides the previous and next episode."""
        episode = Playback.of(self._version, number)
        manifest = self._version.manifest
        origin = Origins.of_version(self._version).find(number)  # the recording that it came from, if that is known
        numbers = self._matching_episodes(mark_filter)["number"]
        earlier = numbers[numbers < number]
        later = numbers[numbers > number]
        point_count = min(episode.length, _MAX_PLOTTED_STEPS)
        plotted_steps = np.linspace(0, episode.length - 1, point_count).round().astype(int)

        description: Json = {
            "frames": episode.length,
            "first_frame": episode.first_frame,
            "origin": origin._asdict() if origin else None,
            "fps": manifest.fps,
            "split": episode.split,
            "mark": self._version_marks.episodes.get(number),
            "correction": asdict(self._correction(number) or Correction()),
            "cameras": [asdict(field.camera) | {"kind": field.kind} for field in manifest.fields],
            "previous": int(earlier[-1]) if len(earlier) else None,
            "next": int(later[0]) if len(later) else None,
            "steps": plotted_steps.tolist(),
        }
        for track, statistics in (("state", manifest.state), ("action", manifest.action)):
            plotted_values = episode.track(track)[plotted_steps, :_MAX_PLOTTED_DIMENSIONS]
            description[track] = {
                "names": statistics.names[:_MAX_PLOTTED_DIMENSIONS],
                "width": statistics.width,
                "values": plotted_values.T.tolist(),  # one list for each dimension
            }
        return description

    def with_mark(self, numbers: list[int], mark: str | None, only_unmarked: bool) -> Marks:
        """The store's marks with these episodes marked, or unmarked if `mark` is None. Nothing is saved.

        With `only_unmarked`, an episode that already has a mark keeps it.
        """
        chosen = set(numbers)
        unknown = chosen - set(self._version.episodes["number"].tolist())
        if unknown:
            raise ApiError(404, "not_found", str(min(unknown)))
        if only_unmarked:
            chosen -= self._version_marks.episodes.keys()
        return self._store_marks.marking(self._version, chosen, mark)

    def with_correction(self, number: int, correction: Correction) -> Marks:
        """The store's marks with an episode's correction checked and replaced. Nothing is saved."""
        episode = Playback.of(self._version, number)
        instruction = " ".join((correction.instruction or "").split())
        if len(instruction) > MAX_INSTRUCTION or printable(instruction) != instruction:
            raise ApiError(400, "bad_instruction", f"{MAX_INSTRUCTION:,}")

        start = correction.start
        stop = correction.stop
        frames = range(episode.first_frame, episode.first_frame + episode.length)
        # A saved bound may stay although it is outside `frames`. It was set on a version with more of the episode.
        saved = self._correction(number) or Correction()
        is_start_valid = start is None or start == saved.start or start in frames
        is_stop_valid = stop is None or stop == saved.stop or stop - 1 in frames
        keeps_a_frame = start is None or stop is None or start < stop
        if not (is_start_valid and is_stop_valid and keeps_a_frame):
            raise ApiError(400, "bad_frames", f"{frames.start}\N{EN DASH}{frames.stop - 1}")
        return self._store_marks.correcting(self._version, {number: Correction(instruction or None, start, stop)})

    def _matching_episodes(self, mark_filter: str | None) -> Array:
        """The rows of the version's episode table that pass the filter, in order of their numbers."""
        episodes = self._version.episodes
        if mark_filter is None:
            return episodes
        if mark_filter == "unmarked":
            return episodes[~np.isin(episodes["number"], list(self._version_marks.episodes))]
        return episodes[np.isin(episodes["number"], self._version_marks.numbers(mark_filter))]

    def _correction(self, number: int) -> Correction | None:
        return self._store_marks.corrections_on(self._version).get(number)


def read_steps(episode: Playback, start: int, count: int) -> list[Json]:
    """Up to `count` steps from the step `start`, for the viewer to play.

    A step's images, instruction, state and action are sent together, so that the page cannot show them out of sync.
    """
    steps = range(start, min(start + count, episode.length))
    instructions = episode.version.instructions()
    states = episode.track("state")
    actions = episode.track("action")
    instruction_ids = episode.track("instruction")
    return [
        {
            "pictures": [None if image is None else _as_data_url(image) for image in images],
            "instruction": instructions[instruction_ids[step]],
            "state": states[step, :_MAX_PLOTTED_DIMENSIONS].tolist(),
            "action": actions[step, :_MAX_PLOTTED_DIMENSIONS].tolist(),
        }
        for step, images in zip(steps, drawn_fields(episode, steps), strict=True)
    ]


def _as_data_url(pixels: Pixels) -> str:
    """Shrink uint8 (H, W, 3) if it is large, and encode it as a JPEG in a `data:` URL."""
    image = Image.fromarray(pixels)
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    jpeg = io.BytesIO()
    image.save(jpeg, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"
