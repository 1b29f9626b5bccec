"""Decodes a LeRobot episode's pictures, which are clips of video or cells of its parquet rows.

`LeRobotSource.read` makes a *picture reference* for each camera: a `Clip`, a `DepthClip` or an `ImageRows`, which says
where the episode's pictures are. `LeRobotSource.frames` later hands those references to `PictureReader`.
"""

import contextlib
import hashlib
import posixpath
from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import groupby

import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import BadEpisode, Picture, zip_cameras
from roboshard.pipeline.sources.lerobot.depth import Quantization
from roboshard.pipeline.sources.pairing import Clip
from roboshard.pipeline.sources.parquet import read_cells
from roboshard.pipeline.sources.still_camera import StillCamera
from roboshard.pipeline.sources.video import VideoReaders
from roboshard.store.storage import FileInfo, Storage
from roboshard.store.storage.base import changed

MAX_IMAGE_BYTES = 256 << 20
_IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".bmp", ".tif", ".tiff")


@dataclass(frozen=True, slots=True)
class ImageRows:
    """A reference to the pictures that an episode has in a parquet column.

    Attributes:
        file: The parquet file.
        camera: How the pictures are stored. Its key is the column's name.
        first: The row of the episode's first step.
        scattered: The row of every step, or None if the rows simply follow `first`.
        loose_files: A hash over all the dataset's image files. A row may hold the path of one in place of its bytes,
            and the reference must change when that file does.
    """

    file: FileInfo
    camera: StillCamera
    first: int
    scattered: tuple[int, ...] | None
    loose_files: str


@dataclass(frozen=True, slots=True)
class DepthClip:
    """A reference to an episode's part of a depth video. `quantization` is None if its values are plain distances."""

    clip: Clip
    quantization: Quantization | None


PictureReference = Clip | DepthClip | ImageRows


def _folder_of(path: str) -> str:
    return path.rpartition("/")[0]


def hash_image_folders(files: Iterable[FileInfo]) -> dict[str, str]:
    """For each folder with image files, a hash of their paths, sizes and stamps, which changes when any file does."""
    images = [file for file in files if file.path.lower().endswith(_IMAGE_SUFFIXES)]
    images.sort(key=lambda file: (_folder_of(file.path), file.path))
    hashes = {}
    for folder, folder_images in groupby(images, lambda file: _folder_of(file.path)):
        hashes[folder] = hashlib.sha256(repr(list(folder_images)).encode()).hexdigest()
    return hashes


class PictureReader:
    """Decodes the pictures that references point to. It keeps each camera's last video open until `close`.

    Args:
        storage: Where the dataset is.
        folder_hashes: What `hash_image_folders` returned when the build began. Image files are read only from these
            folders, and only while the folders are unchanged.
    """

    def __init__(self, storage: Storage, folder_hashes: dict[str, str]) -> None:
        self._storage = storage
        self._folder_hashes = folder_hashes
        self._images_in = lru_cache(maxsize=16)(self._list_images)
        self._videos = VideoReaders(storage)

    def frames(
        self, references: Sequence[PictureReference | None], start: int, stop: int, threads: int
    ) -> Generator[Sequence["Picture | None"], None, None]:
        """For steps start .. stop - 1, yield each reference's picture, or None where the reference is None."""
        try:
            streams = (
                self._stream(camera, reference, start, stop, threads) if reference else None
                for camera, reference in enumerate(references)
            )
            yield from zip_cameras(streams, stop - start)
        except BaseException:
            self.close()  # a decoder that failed is not trusted with the next episode
            raise

    def _stream(
        self, camera: int, reference: PictureReference, start: int, stop: int, threads: int
    ) -> Generator[Picture, None, None]:
        if isinstance(reference, Clip):
            return self._videos.reader(camera, reference.file, threads).frames(reference, start, stop)
        if isinstance(reference, DepthClip):
            return self._depth_maps(camera, reference, start, stop, threads)
        return self._parquet_pictures(reference, start, stop)

    def _depth_maps(
        self, camera: int, depth: DepthClip, start: int, stop: int, threads: int
    ) -> Generator[Picture, None, None]:
        video = self._videos.reader(camera, depth.clip.file, threads)
        with contextlib.closing(video.frames(depth.clip, start, stop, wide=True)) as frames:
            if depth.quantization is None:
                yield from frames
                return
            millimetres_by_code = depth.quantization.millimetres()
            if len(millimetres_by_code) != 2**video.wide_bits:
                raise BadEpisode("not a depth map", f"{video.info.path} has not the 12 bits of the other episodes")
            for codes in frames:
                yield millimetres_by_code.take(np.asarray(codes))

    def _parquet_pictures(self, images: ImageRows, start: int, stop: int) -> Generator[Picture, None, None]:
        rows = images.scattered[start:stop] if images.scattered else range(images.first + start, images.first + stop)
        column = images.camera.info.key
        with contextlib.closing(self.read_stored(images.file, column, rows)) as cells:
            for row, cell in zip(rows, cells, strict=True):
                yield images.camera.picture(cell, f"{column} in row {row} of {images.file.path}")

    def read_stored(self, file: FileInfo, column: str, rows: Sequence[int]) -> Generator[Array | bytes, None, None]:
        """Yield each row's picture undecoded: an array, or the bytes of the image file that the row holds or names.

        Raises:
            BadEpisode: If a row has no picture.
        """
        with contextlib.closing(read_cells(self._storage, file, column, rows)) as cells:
            for row, cell in zip(rows, cells, strict=True):
                where = f"{column} in row {row} of {file.path}"
                if isinstance(cell, dict):  # Hugging Face's image struct
                    cell = cell.get("bytes") or self._read_image_file(cell.get("path"), where)
                if not isinstance(cell, bytes | np.ndarray):
                    raise BadEpisode("missing frames", f"{where} holds no picture")
                yield cell

    def _read_image_file(self, path: object, where: str) -> bytes | None:
        """Read the file that a row names, or return None if it names none. Only listed files are ever opened."""
        if not isinstance(path, str):
            return None
        normalized = posixpath.normpath(path)
        folder = _folder_of(normalized)
        file = self._images_in(folder).get(normalized) if folder in self._folder_hashes else None
        if file is None:
            raise BadEpisode("missing frames", f"{where} names {path!r}, which is not an image file in the dataset")
        return self._storage.read_unchanged(file, MAX_IMAGE_BYTES)

    def _list_images(self, folder: str) -> dict[str, FileInfo]:
        """A folder's image files by path. Workers list them again, since all of them are too many to pickle."""
        files = [file for file in self._storage.list(folder) if file.path.lower().endswith(_IMAGE_SUFFIXES)]
        if hash_image_folders(files).get(folder) != self._folder_hashes[folder]:
            raise changed(self._storage.url(folder))
        return {file.path: file for file in files}

    def close(self) -> None:
        self._videos.close()
