"""Readers of dataset formats, which are the first stage of a build.

`open_source` recognizes a dataset (LeRobot, RLDS, HDF5, Zarr, or a version that roboshard built) and returns a
`Source`. The rest of the pipeline sees only that interface, whose records are exported here too. Another package can
add a format: see docs/internals/adding-a-source.md.

Each format's module is imported only when it is needed, because its libraries take time and memory to load.
"""

import re
from importlib import metadata

from roboshard.errors import SourceError
from roboshard.pipeline.sources.archives import OneFile, ZipArchive
from roboshard.pipeline.sources.base import (
    BadEpisode,
    CameraInfo,
    Column,
    Description,
    Episode,
    Picture,
    Source,
    SourceOptions,
    Steps,
)
from roboshard.store import load_version
from roboshard.store.storage import FileInfo, Storage, open_storage, refuse_secrets

__all__ = [
    "BadEpisode",
    "CameraInfo",
    "Column",
    "Description",
    "Episode",
    "Picture",
    "Source",
    "SourceOptions",
    "Steps",
    "open_source",
]

_HDF5_SUFFIXES = (".hdf5", ".h5", ".hdf")
_MANIFEST_PATH = re.compile(r"versions/[0-9a-f]{64}\.json")  # only a roboshard store has such files
_MAX_HINTS = 10  # paths that an error message suggests


def open_source(location: str, options: SourceOptions | None = None) -> Source:
    """Recognize the format of a dataset, and open it.

    Args:
        location: The path or URL of a dataset's folder or of a single file. It may also name a roboshard store, or
            one version in it as `STORE@ID`.
        options: Facts about the data that its files do not state. They are passed to the source's `configure`
            method, if it has one.

    Returns:
        A reader for the dataset's format.

    Raises:
        SourceError: If there is no dataset at the location, its format is unknown, or its metadata is unusable.
    """
    refuse_secrets(location)
    storage, files = _list_files(location)
    if _is_store_or_version(location, files):
        from roboshard.pipeline.sources.stored import StoredSource

        return StoredSource(load_version(location))
    if not files:
        raise SourceError(f"There is no dataset at {storage.location}: it is empty or does not exist.")
    source = _recognize(storage, files)
    if options and hasattr(source, "configure"):
        source.configure(options)
    return source


def _is_store_or_version(location: str, files: list[FileInfo]) -> bool:
    if files:
        return any(_MANIFEST_PATH.fullmatch(file.path) for file in files)
    # STORE@ID is no folder, so it lists no files. On the hub, "@" names a revision instead.
    last_part = location.rpartition("/")[2]
    return "@" in last_part and not location.startswith("hf://")


def _open_storage(location: str) -> Storage:
    if location.startswith("hf://"):
        from roboshard.pipeline.sources.hub import HubStorage

        return HubStorage(location)
    return open_storage(location)


def _list_files(location: str) -> tuple[Storage, list[FileInfo]]:
    """Open a folder or a single file as a storage, and list its files."""
    storage = _open_storage(location)
    # The hub and web servers fail when asked to list a file, so a name that looks like a file's is tried as one first.
    if location.lower().endswith((".zip", *_HDF5_SUFFIXES)):
        single = _as_single_file(storage)
        if single:
            return single, [single.file]
    files = list(storage.list())
    if files:
        return storage, files
    single = _as_single_file(storage)
    return (single, [single.file]) if single else (storage, [])


def _as_single_file(storage: Storage) -> OneFile | None:
    """The file that a storage's location names, or None if it names no file."""
    folder, _, name = storage.location.rpartition("/")
    is_bucket_or_repository = folder.endswith(":/") or re.fullmatch(r"hf://datasets/[^/]*", folder)
    if is_bucket_or_repository:
        return None
    parent = _open_storage(folder or "/")
    file = parent.stat(name)
    return OneFile(parent, file) if file else None


def _recognize(storage: Storage, files: list[FileInfo]) -> Source:
    """Try LeRobot, RLDS, the formats registered as entry points (Zarr is one), and last HDF5 files or a zip."""
    from roboshard.pipeline.sources.lerobot.layout import INFO, Listing

    listing = Listing(files)
    if listing.find(INFO):
        from roboshard.pipeline.sources.lerobot.source import LeRobotSource

        return LeRobotSource(storage, listing)

    from roboshard.pipeline.sources.rlds.layout import find_dataset

    rlds_folder = find_dataset(files)
    if rlds_folder is not None:
        from roboshard.pipeline.sources.rlds.source import RldsSource

        return RldsSource(storage, files, rlds_folder)

    for entry_point in metadata.entry_points(group="roboshard.sources"):
        source: Source | None = entry_point.load()(storage, files)
        if source is not None:
            return source

    # A file's suffix is weak evidence, so it counts only if the folder holds nothing else that could be meant.
    lerobot_folders = sorted(file.path.removesuffix(f"/{INFO}") for file in files if file.path.endswith(f"/{INFO}"))
    zip_suffix = ".zarr.zip" if len(files) > 1 else ".zip"
    zips = [file for file in files if file.path.lower().endswith(zip_suffix)]
    hdf5_files = [file for file in files if file.path.lower().endswith(_HDF5_SUFFIXES)]
    if hdf5_files and not lerobot_folders and not zips:
        from roboshard.pipeline.sources.hdf5.source import Hdf5Source

        return Hdf5Source(storage, hdf5_files, all_files=files)
    if len(zips) == 1 and not lerobot_folders and not hdf5_files:
        folder = storage.folder if isinstance(storage, OneFile) else storage
        return _open_zipped_zarr(ZipArchive(folder, zips[0]))

    signs = f"LeRobot's {INFO}, the features.json of RLDS, a ReplayBuffer's meta/episode_ends, or HDF5 files alone"
    message = f"{storage.location} is no dataset: it has none of {signs}."
    if lerobot_folders:
        message += f" These folders in it are datasets: {', '.join(lerobot_folders[:_MAX_HINTS])}."
    candidates = [file.path for file in zips + hdf5_files]
    if candidates:
        message += f" These files may be: {', '.join(candidates[:_MAX_HINTS])}."
    raise SourceError(message)


def _open_zipped_zarr(archive: ZipArchive) -> Source:
    from roboshard.pipeline.sources.replay_buffer import recognize

    source = recognize(archive, list(archive.list()))
    if source:
        return source
    raise SourceError(f"{archive.location} holds no ReplayBuffer's meta/episode_ends. Unzip any other format first.")
