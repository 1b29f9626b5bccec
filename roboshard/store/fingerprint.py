"""A cheap hash of a source dataset, which stays the same wherever the dataset is copied.

It is saved with a version's provenance, so that a training config can tell whether its source has changed since the
version was built. It reads only parts of some files, and is never part of a version's id.
"""

import hashlib
from concurrent.futures import ThreadPoolExecutor

from roboshard.store.storage import FileInfo, Storage

_MAX_SAMPLED_FILES = 32  # of the metadata files, and as many again of the data files
_SAMPLED_BYTES = 64 << 10  # at each end of a sampled file
_THREADS = 16


def source_files(source: Storage, stores: str) -> list[FileInfo]:
    """List a source's files, sorted by path.

    Args:
        source: The source dataset.
        stores: The folder that holds the stores. If it lies inside the source, its files are left out.
    """
    files = list(source.list())
    if stores.startswith(f"{source.location}/"):
        files = [file for file in files if not source.url(file.path).startswith(f"{stores}/")]
    return sorted(files, key=lambda file: file.path)


def sampled(files: list[FileInfo]) -> list[FileInfo]:
    """Return the files whose content the fingerprint reads. Metadata is sampled apart, so data cannot crowd it out."""
    metadata = [file for file in files if file.path.startswith("meta")]
    data = [file for file in files if not file.path.startswith("meta")]
    return _evenly_spaced(metadata) + _evenly_spaced(data)


def _evenly_spaced(files: list[FileInfo]) -> list[FileInfo]:
    step = len(files) // _MAX_SAMPLED_FILES + 1
    return files[::step]


def fingerprint(source: Storage, files: list[FileInfo]) -> str:
    """Hash every file's path and size, and the first and last bytes of a sample of the files.

    Args:
        source: The source dataset.
        files: Its files, from `source_files`.

    Returns:
        A SHA-256 in hexadecimal.
    """

    def read_both_ends(file: FileInfo) -> bytes:
        with source.open(file) as stream:
            head = stream.read(_SAMPLED_BYTES)
            stream.seek(max(len(head), file.size - _SAMPLED_BYTES))
            return head + stream.read(_SAMPLED_BYTES)

    listing = [(file.path, file.size) for file in files]
    digest = hashlib.sha256(ascii(listing).encode())
    with ThreadPoolExecutor(_THREADS) as pool:
        for data in pool.map(read_both_ends, sampled(files)):
            digest.update(data)
    return digest.hexdigest()
