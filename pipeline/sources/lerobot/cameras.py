"""Finds a LeRobot dataset's cameras, by comparing what info.json declares with the files that are really there.

A camera is either a series of videos or a parquet column of pictures. A *wide* camera has one channel of more than 8
bits, as a depth map has.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import VIDEO_SUFFIXES, BadEpisode, CameraInfo
from roboshard.pipeline.sources.cameras import array_camera, encoded_camera, named_camera
from roboshard.pipeline.sources.images import wide_kind
from roboshard.pipeline.sources.lerobot.depth import DEPTH_BITS, Quantization
from roboshard.pipeline.sources.lerobot.info import CameraFeature, Info
from roboshard.pipeline.sources.lerobot.layout import INFO, Listing
from roboshard.pipeline.sources.lerobot.metadata import Record
from roboshard.pipeline.sources.lerobot.pictures import PictureReader
from roboshard.pipeline.sources.lerobot.pointers import FilePointer, Pointers, existing_files, find_pointers
from roboshard.pipeline.sources.parquet import is_image
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.pipeline.sources.video import VideoReader
from roboshard.store.storage import FileInfo, Storage
from roboshard.transforms.depth import UNITS

_SAMPLED_FILES = 4  # are opened at most, to learn what a camera holds
# The unit in which LeRobot writes depth to image files, by `wide_kind`: integers, or floats.
_DEFAULT_DEPTH_UNITS = {"I": "mm", "F": "m"}


@dataclass(frozen=True)
class VideoCamera:
    """A camera whose pictures are in videos. It has a `quantization` if its pixels are LeRobot's codes for depth."""

    info: CameraInfo
    quantization: Quantization | None = None


class CameraFinder:
    """Works out which cameras a dataset has, and which video belongs to each episode.

    Args:
        storage: Where the dataset is.
        info: Its info.json.
        listing: Its files.
        records: Each episode's metadata, by episode number.

    Attributes:
        video_pointers: For each video camera's key, where each episode's clip is.
    """

    def __init__(self, storage: Storage, info: Info, listing: Listing, records: dict[int, Record]) -> None:
        self._storage = storage
        self._info = info
        self._videos = listing.below("videos", VIDEO_SUFFIXES)
        # The key None has the videos whose paths do not fit info.json's template.
        self._videos_by_camera: dict[str | None, list[FileInfo]] = defaultdict(list)
        for file in self._videos:
            self._videos_by_camera[info.video_path.camera_of(file.path)].append(file)

        self._features = dict(info.cameras)
        for key in filter(None, self._videos_by_camera):
            if key not in self._features:
                self._features[key] = CameraFeature(is_video=True)
            elif self._features[key].is_depth:  # the dtype "depth" does not say how it is stored
                self._features[key] = replace(self._features[key], is_video=True)
        video_keys = [key for key, feature in self._features.items() if feature.is_video]
        self.video_pointers = {key: find_pointers(info, listing, records, key) for key in video_keys}

    def unreferenced_videos(self) -> list[FileInfo]:
        """The videos that no episode's record points to."""
        referenced = {file for pointers in self.video_pointers.values() for file in existing_files(pointers)}
        return [file for file in self._videos if file not in referenced]

    def find_cameras(
        self, data_files: list[FileInfo], schema: dict[str, Any], reader: PictureReader
    ) -> dict[str, VideoCamera | StillCamera]:
        """Describe every camera, declared or not, looking into a few files where info.json does not tell enough.

        Args:
            data_files: The parquet files that the episodes' records point to.
            schema: The Arrow type of each column in the first of them that can be read. Empty if none can.
            reader: Reads the sampled pictures.

        Returns:
            The cameras, by key.
        """
        features = dict(self._features)
        for key, arrow_type in schema.items():
            if is_image(arrow_type):
                features.setdefault(key, CameraFeature(is_video=False))
        stride = max(1, len(data_files) // _SAMPLED_FILES)
        sampled_files = data_files[::stride][:_SAMPLED_FILES]

        cameras: dict[str, VideoCamera | StillCamera] = {}
        for key, feature in features.items():
            is_undeclared = key not in self._info.cameras
            if feature.is_video:
                video = self._video_camera(key, feature)
                cameras[key] = replace(video, info=replace(video.info, is_undeclared=is_undeclared))
                continue
            still = _still_camera(key, feature, sampled_files, reader)
            if still:
                cameras[key] = still.with_info(has_files=key in schema or not schema, is_undeclared=is_undeclared)
        return cameras

    def _video_camera(self, key: str, feature: CameraFeature) -> VideoCamera:
        pointers = self.video_pointers[key]
        files = existing_files(pointers)
        camera = _with_declared_depth(named_camera(key, _short_name(key)), feature)
        if not files:
            return VideoCamera(self._explain_missing_videos(camera, pointers))
        # A plain RGB camera's videos are not opened, since on an object store that takes a while.
        if camera.is_colour and 3 in feature.shape:
            return VideoCamera(camera)
        bits = self._wide_bits(files)
        if not bits:
            return VideoCamera(camera)
        if camera.is_colour:
            return VideoCamera(replace(camera, doubt="holds values wider than 8 bits"))

        camera = _with_declared_depth(named_camera(key, _short_name(key), is_wide=True), feature)
        is_quantized_depth = bits == DEPTH_BITS and feature.details.get("is_depth_map")
        if not is_quantized_depth:
            return VideoCamera(camera)
        try:
            quantization = msgspec.convert(feature.details, Quantization)
        except msgspec.ValidationError as error:
            return VideoCamera(replace(camera, problem=f"The info of {key} in {INFO} is wrong: {error}"))
        return VideoCamera(replace(camera, depth_unit=UNITS["mm"]), quantization)

    def _explain_missing_videos(self, camera: CameraInfo, pointers: Pointers) -> CameraInfo:
        """For a camera none of whose expected videos exist: it has no files, or they lie under other names."""
        candidates = list(self._videos_by_camera.get(camera.key, ()))
        if not candidates:
            for key, files in self._videos_by_camera.items():
                if key not in self._info.cameras:
                    candidates += files
        if not candidates:
            return replace(camera, has_files=False)
        expected = next((pointer.path for pointer in pointers.values() if isinstance(pointer, FilePointer)), None)
        if expected is None:  # every record is incomplete, and each episode will report that itself
            return camera
        problem = f"{INFO} leads to {expected}, which does not exist, but there are videos under other names"
        return replace(camera, problem=f"{problem}, such as {candidates[0].path}. Rename them, or mend video_path")

    def _wide_bits(self, files: list[FileInfo]) -> int:
        """`VideoReader.wide_bits` of the first of these videos that can be opened, or 0."""
        for file in files[:_SAMPLED_FILES]:
            with contextlib.suppress(BadEpisode), contextlib.closing(VideoReader(self._storage, file, 1)) as video:
                return video.wide_bits
        return 0


def _still_camera(key: str, feature: CameraFeature, files: list[FileInfo], reader: PictureReader) -> StillCamera | None:
    """Describe a parquet column of pictures from its first row in each of `files`. None if it holds no pictures."""
    name = _short_name(key)

    def first_rows() -> Iterator[Array | bytes]:
        for file in files:
            with contextlib.suppress(BadEpisode):
                yield from list(reader.read_stored(file, key, [0]))

    def sample() -> Iterator[Array]:
        return (cell for cell in first_rows() if isinstance(cell, np.ndarray))

    if feature.array_dtype:
        camera = array_camera(key, name, feature.shape, np.dtype(feature.array_dtype), sample)
        return replace(camera, info=_with_declared_depth(camera.info, feature)) if camera else None

    # It is declared as an image, but some writers store arrays of pixels under that dtype.
    first = next(first_rows(), None)
    if isinstance(first, np.ndarray):
        camera = array_camera(key, name, first.shape, first.dtype, sample)
        if camera:
            return replace(camera, info=_with_declared_depth(camera.info, feature))
    image_file = first if isinstance(first, bytes) else None
    default_unit = _DEFAULT_DEPTH_UNITS.get(wide_kind(image_file)) if image_file else None
    return StillCamera(_with_declared_depth(encoded_camera(key, name, image_file).info, feature, default_unit))


def _short_name(key: str) -> str:
    return key.removeprefix("observation.images.").removeprefix("observation.")


def _with_declared_depth(camera: CameraInfo, feature: CameraFeature, default_unit: str | None = None) -> CameraInfo:
    """Add what info.json says about depth. `default_unit` applies only if LeRobot itself wrote the camera as depth."""
    unit = feature.details.get("depth_unit")
    if not unit and feature.details.get("is_depth_map"):
        unit = default_unit
    camera = replace(camera, depth_unit=UNITS.get(str(unit)))
    return replace(camera, is_depth=True, doubt="holds depth") if feature.is_depth else camera
