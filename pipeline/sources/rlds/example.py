"""One record: a tf.train.Example that holds a whole episode, with each field's steps laid end to end."""

import math
import zlib
from functools import cache
from typing import Any

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

from pipeline.sources.base import BadEpisode
from pipeline.sources.rlds.features import Field
from roboshard.manifest import MAX_WIDTH
from roboshard.npy import Array


@cache
def _example_class() -> Any:
    """The message is declared here because importing a package that has it takes seconds, in every worker."""
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="example.proto", syntax="proto3")
    layout: dict[str, list[tuple[str, Any, bool]]] = {
        "Bytes": [("value", kinds.TYPE_BYTES, True)],
        "Floats": [("value", kinds.TYPE_FLOAT, True)],
        "Integers": [("value", kinds.TYPE_INT64, True)],
        "Feature": [("bytes", "Bytes", False), ("floats", "Floats", False), ("integers", "Integers", False)],
        "Entry": [("key", kinds.TYPE_STRING, False), ("value", "Feature", False)],
        "Features": [("entries", "Entry", True)],
        "Example": [("features", "Features", False)],
    }
    for name, members in layout.items():
        declared = file.message_type.add(name=name)
        for number, (member, kind, repeated) in enumerate(members, 1):
            typed = {"type": kinds.TYPE_MESSAGE, "type_name": f".{kind}"} if isinstance(kind, str) else {"type": kind}
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            declared.field.add(name=member, number=number, label=label, **typed)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


class Example:
    def __init__(self, payload: bytes, where: str) -> None:
        self.where = where
        try:
            self._features = {entry.key: entry.value for entry in _example_class().FromString(payload).features.entries}
        except message.DecodeError:
            raise BadEpisode("damaged record", f"{where} is not a tf.train.Example") from None

    def _values(self, field: Field) -> Any:
        if field.key not in self._features:
            raise BadEpisode("missing column", f"{self.where} has no {field.key}")
        feature = self._features[field.key]
        if field.kind != "number" or field.encoding != "none":
            return feature.bytes.value
        return feature.floats.value if field.dtype.startswith(("float", "bfloat")) else feature.integers.value

    def count(self, field: Field) -> int:
        """How many steps a field has."""
        size = _width(field) if field.kind == "number" and field.encoding == "none" else 1
        steps, rest = divmod(len(self._values(field)), max(size, 1))
        if rest:
            raise BadEpisode("uneven vectors", f"{field.key} in {self.where} is not a whole number of steps")
        return steps

    def picture(self, field: Field, step: int) -> bytes:
        return bytes(self._values(field)[step])

    def column(self, field: Field) -> Array:
        """(steps,) of str, or (steps, width). A field of the whole episode has one step."""
        values, steps, width = self._values(field), self.count(field), _width(field)
        if field.kind == "text":
            return np.array([value.decode(errors="replace").rstrip("\0") for value in values], object)
        if width > MAX_WIDTH:
            raise BadEpisode("vector too wide", f"{field.key} has {width} values a step; the limit is {MAX_WIDTH}")
        if field.encoding == "none":
            return np.array(values).astype(field.dtype).reshape(steps, width)
        size = width * np.dtype(field.dtype).itemsize
        try:
            buffers = [zlib.decompressobj().decompress(v, size + 1) if field.encoding == "zlib" else v for v in values]
        except zlib.error:
            buffers = [b""]
        if any(len(buffer) != size for buffer in buffers):
            raise BadEpisode("damaged record", f"{field.key} in {self.where} does not hold {width} values a step")
        return np.frombuffer(b"".join(buffers), field.dtype).reshape(steps, width)


def _width(field: Field) -> int:
    return math.prod(side or 1 for side in field.shape)
