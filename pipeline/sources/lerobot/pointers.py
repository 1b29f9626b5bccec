"""Works out from a LeRobot dataset's metadata which data file and which videos belong to each episode.

In version 2 the paths follow from the episode's number. In version 3 episodes share files, and each episode's record
(its entry in meta/episodes) names the files and gives the times of its *clip*, which is its part of a video. Writers
often get those times wrong, so each clip is also checked against its neighbours in the file.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from roboshard.errors import SourceError
from roboshard.pipeline.sources.base import BadEpisode
from roboshard.pipeline.sources.json_files import whole_number
from roboshard.pipeline.sources.lerobot.info import Info
from roboshard.pipeline.sources.lerobot.layout import Listing
from roboshard.pipeline.sources.lerobot.metadata import Record
from roboshard.store.storage import FileInfo

_MAX_OVERLAP_FRAMES = 1.5  # a clip that runs into the next by no more than this is simply shortened


@dataclass(frozen=True, slots=True)
class FilePointer:
    """Where the metadata says that an episode's rows, or one camera's frames, are.

    Attributes:
        path: The path that the metadata gives.
        file: The file at that path, or None if there is none.
        start: In a shared video, when the episode's clip starts, in seconds.
        end: In a shared video, when the clip ends, in seconds. Otherwise None.
    """

    path: str
    file: FileInfo | None
    start: float = 0.0
    end: float | None = None


# By episode number. An episode whose metadata is wrong has the error to raise when it is read.
Pointers = dict[int, FilePointer | BadEpisode]


def find_pointers(info: Info, listing: Listing, records: dict[int, Record], camera: str = "") -> Pointers:
    """Find each episode's data file, or its video for one camera.

    Args:
        info: The dataset's info.json.
        listing: Its files.
        records: Each episode's record, by number.
        camera: A video camera's key, or "" for the data files.
    """
    pointers: dict[int, FilePointer] = {}
    faults: dict[int, BadEpisode] = {}
    for number, record in records.items():
        try:
            pointers[number] = _read_pointer(info, listing, record, camera)
        except SourceError as error:
            faults[number] = BadEpisode("incomplete metadata", str(error).rstrip("."))
    if camera and info.major == 3:
        return {**_reconcile_clips(pointers, records, frame_seconds=1 / info.fps), **faults}
    return {**pointers, **faults}


def existing_files(pointers: Pointers) -> list[FileInfo]:
    """The files that these pointers lead to, each once, in the order in which they first come."""
    files = (pointer.file for pointer in pointers.values() if isinstance(pointer, FilePointer) and pointer.file)
    return list(dict.fromkeys(files))


def _read_pointer(info: Info, listing: Listing, record: Record, camera: str) -> FilePointer:
    number = record["episode_index"]
    template = info.video_path if camera else info.data_path
    if info.major == 2:
        path = template.path(episode=number, chunk=number // info.chunks_size, file=number, camera=camera)
        return FilePointer(path, listing.find(path))

    prefix = f"videos/{camera}/" if camera else "data/"
    needed = ["chunk_index", "file_index"]
    if camera:
        needed += ["from_timestamp", "to_timestamp"]
    missing = [prefix + key for key in needed if record.get(prefix + key) is None]
    if missing:
        raise SourceError(f"its record in meta/episodes has no {', '.join(missing)}, so nothing points to its files")
    chunk_index = whole_number(record, prefix + "chunk_index", "its record")
    file_index = whole_number(record, prefix + "file_index", "its record")
    path = template.path(episode=number, chunk=chunk_index, file=file_index, camera=camera)
    if not camera:
        return FilePointer(path, listing.find(path))

    start = record[prefix + "from_timestamp"]
    end = record[prefix + "to_timestamp"]
    if not (isinstance(start, int | float) and isinstance(end, int | float) and 0 <= start <= end < 1e9):
        raise SourceError(f"its record gives the times {start!r} to {end!r} in {path}")
    return FilePointer(path, listing.find(path), float(start), float(end))


class _ClipTimes(NamedTuple):
    start: float
    end: float
    episode: int


class _Neighbours(NamedTuple):
    """Clips that follow one another in a file. Each side is a list, since copies of an episode share one clip."""

    earlier: list[_ClipTimes]
    later: list[_ClipTimes]


def _reconcile_clips(clips: dict[int, FilePointer], records: dict[int, Record], frame_seconds: float) -> Pointers:
    """End each of a camera's clips no later than the next one starts, and mark those that overlap too far as bad."""
    neighbours = _find_neighbours(clips, frame_seconds)
    next_start = {clip.episode: later[0].start for earlier, later in neighbours for clip in earlier}
    end_correction = frame_seconds if _ends_are_a_frame_early(clips, records, neighbours, frame_seconds) else 0.0

    result: Pointers = {}
    for number, pointer in clips.items():
        corrected_end = (pointer.end or 0.0) + end_correction
        result[number] = replace(pointer, end=min(corrected_end, next_start.get(number, math.inf)))

    for earlier, later in neighbours:
        following = later[0]
        for clip in earlier:
            if clip.end - following.start <= _MAX_OVERLAP_FRAMES * frame_seconds:
                continue
            overlap = f"{following.start:.3f} s to {clip.end:.3f} s of {clips[clip.episode].path}"
            detail = f"episodes {clip.episode} and {following.episode} both claim {overlap}"
            result[clip.episode] = BadEpisode("overlapping clips", detail)
            # Either clip's times may be the wrong ones. The later clip is trusted only if it ends where a third starts.
            for other in later:
                gap_after = next_start.get(other.episode, math.inf) - other.end - end_correction
                if abs(gap_after) > frame_seconds / 2:
                    result[other.episode] = BadEpisode("overlapping clips", detail)
    return result


def _find_neighbours(clips: dict[int, FilePointer], frame_seconds: float) -> list[_Neighbours]:
    by_file: dict[str, list[_ClipTimes]] = defaultdict(list)
    for number, pointer in clips.items():
        by_file[pointer.path].append(_ClipTimes(pointer.start, pointer.end or 0.0, number))
    neighbours = []
    for file_clips in by_file.values():
        # Episodes that start at the same frame are copies of each other, and not neighbours.
        by_first_frame = groupby(sorted(file_clips), lambda clip: round(clip.start / frame_seconds))
        groups = [list(copies) for _, copies in by_first_frame]
        neighbours += [_Neighbours(earlier, later) for earlier, later in pairwise(groups)]
    return neighbours


def _ends_are_a_frame_early(
    clips: dict[int, FilePointer], records: dict[int, Record], neighbours: list[_Neighbours], frame_seconds: float
) -> bool:
    """Whether the writer stored the time of each clip's last frame as its end, where LeRobot stores the time after it.

    In a single clip that looks like a missing frame. So it is believed only if most of the camera's clips are one
    frame short, and none ends where the next one starts.
    """
    one_frame_short = 0
    for number, pointer in clips.items():
        rows = records[number].get("length")
        frames = ((pointer.end or 0.0) - pointer.start) / frame_seconds
        if isinstance(rows, int | float) and math.isclose(frames, rows - 1, abs_tol=0.25):
            one_frame_short += 1
    some_touch = any(earlier[0].end > later[0].start - frame_seconds / 2 for earlier, later in neighbours)
    return one_frame_short > len(clips) / 2 and not some_touch
