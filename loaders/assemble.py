"""From sample numbers to a batch: the reads that it takes, then its arrays."""

import math
import re
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from loaders.latents import LatentShare, join
from loaders.mixture import Mixture
from loaders.reads import SECTOR, Bytes, Decoder, Read, first_parts
from roboshard import chunking
from roboshard.chunking import Ints, Mask
from roboshard.codecs import CODECS
from roboshard.normalization import padded
from roboshard.npy import Array

Batch = dict[str, Any]

_SIDES = re.compile(r"\b(left|right)(?=(most|wards?)?\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Request:
    datasets: Ints
    samples: Ints
    real: Mask
    mirrored: Mask | None = None


def swap_sides(instruction: str) -> str:
    def other(match: re.Match[str]) -> str:
        word = "right" if match[0].lower() == "left" else "left"
        return word.upper() if match[0].isupper() else word.title() if match[0][0].isupper() else word

    return _SIDES.sub(other, instruction)


def pictures(mixture: Mixture, count: int, memory: Bytes) -> Batch:
    """The batch's pictures as views of the memory that they were read into: channels first in shape, last in memory."""
    steps = memory[: count * mixture.sample_bytes].reshape(count * (1 + mixture.history), *mixture.picture_shape)
    steps = steps.transpose(0, 1, 4, 2, 3)
    if not mixture.history:
        return {"image": steps}
    return {"image": steps[:count], "image_history": steps[count:].reshape(count, mixture.history, *steps.shape[1:])}


@cache
def _decoder(codec: str) -> Decoder | None:
    return None if codec == "raw" else CODECS[codec]().decode


def _sectors(rows: int, least: int) -> Bytes:
    """Rows of at least so many bytes, each made of whole, aligned sectors."""
    width = least + -least % SECTOR
    memory = np.empty(rows * width + SECTOR, np.uint8)
    return memory[-memory.ctypes.data % SECTOR :][: rows * width].reshape(rows, width)


class Assembly:
    """One batch in the making. Do its `reads`, which fill `memory` with its pictures, then `finish`."""

    def __init__(self, mixture: Mixture, request: Request, memory: Bytes) -> None:
        self._mixture, self._request = mixture, request
        self._shares = [
            _Share(mixture, dataset, request, memory) for dataset in dict.fromkeys(request.datasets.tolist())
        ]
        self.reads = [read for share in self._shares for read in share.reads]

    def finish(self) -> Batch:
        """Everything but the pictures."""
        parts = [share.finish() for share in self._shares]
        batch = parts[0]
        if len(parts) > 1:
            back = np.argsort(np.concatenate([share.places for share in self._shares]))
            for key, first in batch.items():
                if isinstance(first, list):
                    joined = [text for part in parts for text in part[key]]
                    batch[key] = [joined[place] for place in back]
                else:
                    batch[key] = join(key, [part[key] for part in parts])[back]
        return batch | {"dataset_index": self._request.datasets, "sample_mask": self._request.real}


class _Share:
    """The samples of a batch that come from one dataset."""

    def __init__(self, mixture: Mixture, dataset: int, request: Request, memory: Bytes) -> None:
        self._mixture, self._view, self._request = mixture, mixture.views[dataset], request
        self.places = np.flatnonzero(request.datasets == dataset)
        self._mirrored = None if request.mirrored is None else request.mirrored[self.places]
        self._rows = self._view.selection.rows(request.samples[self.places])
        self._entries = entries = self._view.version.entries(self._rows)
        self._numbers = _sectors(len(entries), int(entries["length"][:, -1].max()))
        steps = self.places  # of `memory`
        if history := mixture.history:
            first = self._view.bounds(self._rows)[0]
            self._past, self._past_is_pad = chunking.past(self._rows, first, history, self._view.stride)
            entries = np.concatenate([entries, self._view.version.entries(self._past.ravel())])
            earlier = len(request.samples) + self.places[:, None] * history + np.arange(history)
            steps = np.concatenate([steps, earlier.ravel()])
        self._cameras = mixture.cameras[dataset]
        self._latents, self._numbers_lengths = None, self._entries["length"][:, -1]
        if layer := self._view.layer:  # its records have the numbers too, so the frames' shards give only pictures
            self._latents = LatentShare(
                self._view, layer, self._rows, mixture.latent_cameras[dataset], len(mixture.latent_slots)
            )
            self._numbers, self._numbers_lengths = self._latents.numbers, self._latents.entries["length"][:, -1]
        self.reads = self._plan(entries, steps, memory) + (self._latents.reads if self._latents else [])

    def _plan(self, entries: Array, steps: Ints, memory: Bytes) -> list[Read]:
        """This runs under the GIL for every batch, so it works on whole arrays."""
        version, count, slots = self._view.version, 0 if self._latents else len(self._numbers), len(self._mixture.slots)
        order = np.lexsort((entries["offset"][:, -1], entries["shard"]))
        filled = sorted(self._cameras, key=self._cameras.__getitem__)
        columns = [*(self._cameras[slot] for slot in filled), -1]
        lengths = entries["length"][order[:, None], columns]
        lengths[order >= count, -1] = 0  # of a history, only the pictures are read
        row, column = lengths.nonzero()
        entry, field = order[row], np.array(columns)[column]

        frames = memory[: len(self._request.samples) * self._mixture.sample_bytes]
        frames = frames.reshape(-1, math.prod(self._mixture.picture_shape[1:]) or 1)
        if len(row) < len(entries) * slots + count:
            frames.reshape(-1, frames.shape[1] * slots)[steps] = 0
        if not len(row):
            return []
        places = np.where(field < 0, ~entry, steps[entry] * slots + np.array([*filled, 0])[column]).tolist()
        offsets, sizes = entries["offset"][entry, field].astype(np.int64), lengths[row, column].tolist()
        numbers, decode = self._numbers, _decoder(version.manifest.codec)
        targets = [frames[at] if at >= 0 else numbers[~at, :size] for at, size in zip(places, sizes, strict=True)]
        decoders = [decode if at >= 0 else None for at in places]
        parts = list(
            zip(offsets.tolist(), sizes, entries["xxh3"][entry, field].tolist(), targets, decoders, strict=True)
        )

        shard, stops = entries["shard"][entry], offsets + sizes
        firsts = first_parts(shard, offsets, stops).tolist()
        storage, shards, compressed = version.storage, version.manifest.shards, decode is not None
        addresses = None
        if not compressed and not (frames.shape[1] * len(frames) and (frames.ctypes.data | frames.shape[1]) % SECTOR):
            (frame_base, frame_size), (base, size) = ((a.ctypes.data, a.shape[1]) for a in (frames, numbers))
            if not (offsets % SECTOR).any():
                addresses = [frame_base + at * frame_size if at >= 0 else base + ~at * size for at in places]
        reads = []
        for number, a, b in zip(shard[firsts].tolist(), firsts, [*firsts[1:], len(parts)], strict=True):
            start, stop = parts[a][0], parts[b - 1][0] + parts[b - 1][1]
            reads.append(
                Read(storage, shards[number].path, start, stop, parts[a:b], compressed, addresses and addresses[a:b])
            )
        return reads

    def finish(self) -> Batch:
        mixture, view, entries, count = self._mixture, self._view, self._entries, len(self._entries)
        arrays = view.numbers.unpack(self._numbers) if view.as_stored else self._from_tracks()
        instructions = view.numbers.instructions(self._numbers, self._numbers_lengths.tolist())
        if self._mirrored is not None:
            instructions = [swap_sides(t) if flip else t for t, flip in zip(instructions, self._mirrored, strict=True)]
        image_mask = np.zeros((count, len(mixture.slots)), bool)
        for slot, camera in self._cameras.items():
            image_mask[:, slot] = entries["length"][:, camera] > 0
        batch: Batch = {
            "image_mask": image_mask,
            "state": padded(arrays["state"], mixture.state_dim),
            "raw_state": padded(arrays["raw_state"], mixture.state_dim),
            "state_mask": padded(np.ones(arrays["state"].shape, bool), mixture.state_dim),
            "action": padded(arrays["action_chunk"][:, 0], mixture.action_dim),
            "raw_action": padded(arrays["raw_action"], mixture.action_dim),
            "action_mask": padded(np.ones(arrays["raw_action"].shape, bool), mixture.action_dim),
            "action_chunk": padded(arrays["action_chunk"], mixture.action_dim),
            "action_is_pad": arrays["action_is_pad"].copy(),
            "instruction": instructions,
            "dataset_name": [view.name] * count,
            "episode_index": view.version.episodes["number"][entries["episode"]],
            "frame_index": entries["frame"].astype(np.int64),
        }
        if mixture.history:
            states = view.state.statistics.normalize(self._mirror(view.state.take(self._past), 0))
            batch |= {"state_history": padded(states, mixture.state_dim), "history_is_pad": self._past_is_pad}
        if view.returns is not None:
            batch |= {"reward": view.version.track("reward").take(self._rows)[:, 0]}
            batch |= {"done": self._rows == view.bounds(self._rows)[1], "return_to_go": view.returns[self._rows]}
        for name in mixture.extra:
            values = view.version.track(name).take(self._rows)
            batch[name] = values[:, 0] if values.shape[1] == 1 else values
        return batch | self._latents.finish(mixture.state_dim, mixture.action_dim) if self._latents else batch

    def _mirror(self, raw: Array, vector: int) -> Array:
        """Flip signs before normalizing, since a dimension's mean is rarely its mirror line."""
        if self._view.mirrored and self._mirrored is not None:
            flipped = raw[self._mirrored]
            flipped[..., self._view.mirrored[vector]] *= -1
            raw[self._mirrored] = flipped
        return raw

    def _from_tracks(self) -> dict[str, Array]:
        view = self._view
        chunks, is_pad = view.raw_chunks(self._rows)
        states, chunks = self._mirror(view.state.take(self._rows), 0), self._mirror(chunks, 1)
        return {
            "state": view.state.statistics.normalize(states),
            "raw_state": states,
            "action_chunk": view.action.statistics.normalize(view.from_state(chunks, states)),
            "action_is_pad": is_pad,
            "raw_action": chunks[:, 0],
        }
