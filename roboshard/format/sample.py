"""Names the samples in a shard, and packs their "numbers": the small tar members that follow a sample's pictures.

The numbers are five arrays of states and actions, and a JSON description. They lie side by side, so the index needs
only one byte range for all of them.
"""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from roboshard.format import npy, tar
from roboshard.format.npy import Array

MAX_INSTRUCTION = 16_384  # characters
# The most bytes in a description. JSON's longest escape of one character has 12, and the other keys fit into 128.
MAX_DESCRIPTION = 12 * MAX_INSTRUCTION + 128
_FLOAT32 = np.dtype("<f4")


def sample_key(uid: str, frame: int) -> str:
    """Return the WebDataset key that all of a sample's member names start with. `uid` is that of its episode."""
    return f"{uid}_{frame:06d}"


def describe(instruction: str, episode: int, frame: int) -> bytes:
    """Return a sample's description, which is the content of its `json` member."""
    quoted_instruction = json.dumps(instruction).encode()
    return b'{"episode_index":%d,"frame_index":%d,"instruction":%s}' % (episode, frame, quoted_instruction)


class NumbersLayout:
    """The layout of the numbers' byte range, which runs from the first array's tar header to the JSON's last byte.

    The arrays have the same size in all of a version's samples, and only the JSON's length varies.

    Args:
        state_width: The number of dimensions of the state.
        action_width: The number of dimensions of the action.
        chunk: The number of actions in a sample's action chunk.

    Attributes:
        json_offset: The byte of the range at which the JSON's text starts.
    """

    def __init__(self, state_width: int, action_width: int, chunk: int) -> None:
        arrays: dict[str, tuple[np.dtype[Any], tuple[int, ...]]] = {
            "state": (_FLOAT32, (state_width,)),
            "raw_state": (_FLOAT32, (state_width,)),
            "action_chunk": (_FLOAT32, (chunk, action_width)),
            "action_is_pad": (np.dtype(bool), (chunk,)),
            "raw_action": (_FLOAT32, (action_width,)),
        }
        self._array_names = list(arrays)
        array_bytes = 0
        for dtype, shape in arrays.values():
            file_size = len(npy.header(dtype, shape)) + math.prod(shape) * dtype.itemsize
            array_bytes += tar.member_size(file_size)
        self.json_offset = array_bytes + tar.BLOCK  # the JSON's own tar header takes one block

    def pack(self, key: str, arrays: Mapping[str, Array], description: bytes) -> bytes:
        """Return the bytes of the range. The caller must pad them to a whole tar block.

        Args:
            key: The sample's key, from `sample_key`.
            arrays: The five arrays, by name.
            description: The JSON, from `describe`.
        """
        members = [tar.member(f"{key}.{name}.npy", npy.dumps(arrays[name])) for name in self._array_names]
        return b"".join((*members, tar.header(f"{key}.json", len(description)), description))
