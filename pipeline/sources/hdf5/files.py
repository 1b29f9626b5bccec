"""Opens an HDF5 file in any storage with h5py, and guards against what h5py would otherwise do silently.

Left to itself, h5py follows links into other files, and reads the parts of an array that were never written as zeros.
Here both make an episode bad. h5py has no type hints, so its groups and arrays (datasets) are typed as Any.
"""

import contextlib
import json
import math
import posixpath
from collections.abc import Iterable, Iterator
from typing import Any

import h5py
import numpy as np

from roboshard.format.npy import Array
from roboshard.pipeline.sources.base import MAX_CHUNK_BYTES, NUMERIC_KINDS, BadEpisode
from roboshard.pipeline.sources.files import SourceFile
from roboshard.store.storage import FileInfo, Storage

MAX_DEPTH = 16  # of nested groups in an episode, and of links that lead to links
MAX_MEMBERS = 10_000  # arrays and groups in an episode

Attributes = dict[str, str | float]  # single numbers and texts, by name

_MAX_LISTED_TEXTS = 8  # are taken from an attribute that is a list of texts
_MAX_JSON_DEPTH = 2  # levels of an attribute's JSON object are opened up
_TEXT_KINDS = "SO"  # NumPy's `dtype.kind` for h5py's strings of fixed and of variable length
# What h5py raises for a damaged file.
_DATA_ERRORS = (OSError, KeyError, RuntimeError, ValueError, TypeError, OverflowError)


class Hdf5File:
    """An open HDF5 file, which `close()` closes. Touch its groups and arrays only inside `with file.reading():`.

    Attributes:
        info: The file's path, size and stamp.
        root: Its root group.
    """

    def __init__(self, storage: Storage, file: FileInfo) -> None:
        self.info = file
        with contextlib.ExitStack() as stack:
            self._stream = stack.enter_context(SourceFile(storage, file))
            with self.reading():
                self.root = stack.enter_context(h5py.File(self._stream, "r"))
            self.close = stack.pop_all().close

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """A context in which h5py's errors become BadEpisode, unless they come from a failing disk or network."""
        return self._stream.decoding("unreadable HDF5", *_DATA_ERRORS)

    def where(self, node: Any) -> str:
        """Name a group or an array for a message, as in "data/demo_0/actions in demo.hdf5"."""
        return f"{node.name.lstrip('/')} in {self.info.path}" if node.name != "/" else self.info.path

    def find(self, group: Any, path: str, links_followed: int = 0) -> Any:
        """Look up a group or an array. Use this in place of `group[path]`, which might open another file.

        Args:
            group: Where a relative path starts.
            path: The path to look up.
            links_followed: How many soft links have led to this call.

        Returns:
            The group or the array, or None if there is none.

        Raises:
            BadEpisode: If it lies in another file, takes its values from one, or is behind too many links.
        """
        node = self.root if path.startswith("/") else group
        for name in filter(None, path.split("/")):
            link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
            if link is None:
                return None
            if isinstance(link, h5py.ExternalLink):
                raise self._points_outside(posixpath.join(node.name, name), "is a link to another file")
            if links_followed > MAX_DEPTH:
                raise BadEpisode("nested too deeply", f"{path} in {self.info.path} is behind over {MAX_DEPTH} links")
            node = self.find(node, link.path, links_followed + 1) if isinstance(link, h5py.SoftLink) else node[name]
        if isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
            raise self._points_outside(node.name, "takes its values from other files")
        return node

    def _points_outside(self, path: str, how: str) -> BadEpisode:
        return BadEpisode("points outside the file", f"{path.lstrip('/')} in {self.info.path} {how}")

    def member_names(self, group: Any) -> list[str]:
        names = list(group)
        for name in names:
            if isinstance(name, bytes):  # h5py could not decode it
                raise BadEpisode("unreadable HDF5", f"the name {name!r} in {self.where(group)} is not UTF-8")
        return names

    def arrays_below(self, top: Any) -> dict[str, Any]:
        """All arrays at any depth in the group `top`, by their paths from it, in sorted order."""
        arrays = {}
        members = 0
        pending = [("", top)]
        while pending:
            prefix, group = pending.pop()
            members += len(group)
            if prefix.count("/") > MAX_DEPTH or members > MAX_MEMBERS:
                limits = f"the limits of {MAX_DEPTH} levels and {MAX_MEMBERS:,} members"
                raise BadEpisode("nested too deeply", f"{self.where(top)} is past {limits}")
            for name in self.member_names(group):
                node = self.find(group, name)
                if isinstance(node, h5py.Group):
                    pending.append((f"{prefix}{name}/", node))
                elif isinstance(node, h5py.Dataset) and node.shape is not None:
                    arrays[prefix + name] = node
        return dict(sorted(arrays.items()))

    def episode_attributes(self, episode: Any, parent: Any, root_texts: Iterable[str]) -> Attributes:
        """Gather the single numbers and texts that apply to an episode.

        They are the attributes of the root, of `parent` and of the episode, of which the later win, and those of the
        groups directly in the episode, which are named like "obs/name".

        Args:
            episode: The episode's group.
            parent: The group that holds it.
            root_texts: Paths from the root. An array at one of them that holds a single text counts as an attribute.
        """
        attributes: Attributes = {}
        for path in root_texts:
            array = self.find(self.root, path)
            if isinstance(array, h5py.Dataset) and array.size == 1 and h5py.check_string_dtype(array.dtype):
                attributes[path] = _decode_if_bytes(np.asarray(array[()]).item())
        for name in self.member_names(episode):
            member = self.find(episode, name)
            if isinstance(member, h5py.Group):
                attributes |= {f"{name}/{key}": value for key, value in _read_attributes(member).items()}
        for group in (self.root, parent, episode):
            attributes |= _read_attributes(group)
        return attributes

    def check_array(self, array: Any, may_be_sparse: bool) -> None:
        """Check an array before it is read.

        Args:
            array: The array.
            may_be_sparse: Whether to allow parts that were never written. HDF5 reads them as zeros, but usually they
                mean that the recorder was stopped.

        Raises:
            BadEpisode: If its chunks are too large to read, or a part is missing and that is not allowed.
        """
        chunk_shape = array.chunks or array.shape[1:]
        if math.prod(chunk_shape) * array.dtype.itemsize > MAX_CHUNK_BYTES:
            problem = f"{self.where(array)} has chunks of {chunk_shape}"
            raise BadEpisode("file too large", f"{problem}, and the limit is {MAX_CHUNK_BYTES:,} bytes")
        if may_be_sparse or not array.size:
            return
        if array.chunks:
            sides = zip(array.shape, array.chunks, strict=True)
            expected_chunks = math.prod((side + chunk_side - 1) // chunk_side for side, chunk_side in sides)
            is_complete = array.id.get_num_chunks() >= expected_chunks
        else:
            is_complete = array.id.get_storage_size() > 0
        if not is_complete:
            problem = f"part of {self.where(array)} was never written"
            raise BadEpisode("missing values", f"{problem}; if it is meant to be zeros, pass --absent-chunks zeros")

    def read_steps(self, array: Any, start: int, stop: int) -> Array:
        """Read `array[start:stop]`. This may be called outside `reading`."""
        with self.reading():
            return np.asarray(array[start:stop])


def _read_attributes(group: Any) -> Attributes:
    """A group's attributes that are single numbers or texts.

    A JSON object is opened up into names like "ep_meta/lang", and a list of texts into names like "instructions/0".
    """
    attributes: Attributes = {}
    for raw_name in group.attrs:
        name = _decode_if_bytes(raw_name)
        header = group.attrs.get_id(raw_name)  # has the shape and the dtype, without reading the value
        size = 0 if header.shape is None else math.prod(header.shape)
        if size == 1 and header.dtype.kind in NUMERIC_KINDS + _TEXT_KINDS:
            attributes.update(_flatten_json(name, np.asarray(group.attrs[raw_name]).item()))
        elif size and h5py.check_string_dtype(header.dtype):
            texts = group.attrs[raw_name].ravel()[:_MAX_LISTED_TEXTS].tolist()
            attributes |= {f"{name}/{index}": _decode_if_bytes(text) for index, text in enumerate(texts)}
    return attributes


def _decode_if_bytes(value: Any) -> Any:
    return value.decode(errors="replace") if isinstance(value, bytes) else value


def _flatten_json(name: str, value: Any, depth: int = 0) -> Iterator[tuple[str, str | float]]:
    """Yield (name, value) for a number or a text, or for each of those in a text that is a JSON object."""
    value = _decode_if_bytes(value)
    if depth == 0 and isinstance(value, str) and value.startswith("{"):
        with contextlib.suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict) and depth < _MAX_JSON_DEPTH:
        for key, inner in value.items():
            yield from _flatten_json(f"{name}/{key}", inner, depth + 1)
    elif name == "problem_info/language_instruction" and isinstance(value, str | list):
        yield name, "".join(map(str, value)).strip('"')  # LIBERO's own reader joins and unquotes it like this
    elif isinstance(value, str | float) or (isinstance(value, int) and abs(value) < 2**63):
        yield name, value
