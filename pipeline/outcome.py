"""What `roboshard.build` returns: a `Built` for a published version, or an `Estimate` for a dry run."""

from dataclasses import dataclass

from roboshard.cli.progress import format_bytes, format_seconds
from roboshard.pipeline.inventory import Item, table

_LABEL_WIDTH = 10  # characters


@dataclass(frozen=True)
class Built:
    """A version that a build has published. `str(built)` is its reference, so a loader accepts it as it is.

    After an append, the counts are those of the new episodes alone.

    Attributes:
        store: The store's folder or URL.
        id: The version's id, which is the SHA-256 of its manifest.
        episodes: The number of episodes that were built.
        samples: The number of samples, one for each step of those episodes.
        bytes: The size of their shards, including any latents and the shards that were reused.
        shards_written: The number of shards that this run wrote.
        shards_reused: The number of shards that an earlier run had already written.
        skipped: Which bad episodes were left out, by episode number.
        growth: The bytes by which the store grew: shards, tables, the manifest, and the receipts that let a
            rerun skip a shard.
    """

    store: str
    id: str
    episodes: int
    samples: int
    bytes: int
    shards_written: int
    shards_reused: int
    skipped: tuple[int, ...]
    growth: int = 0

    @property
    def ref(self) -> str:
        """The version's reference, STORE@ID."""
        return f"{self.store}@{self.id}"

    def __str__(self) -> str:
        return self.ref


@dataclass(frozen=True)
class Estimate:
    """What a build would write, as a dry run finds it. `str(estimate)` is a report for people.

    The counts and the raw size are exact. Compressed sizes and times are extrapolated from a few decoded frames.

    Attributes:
        episodes: The number of episodes.
        samples: The number of samples, one for each step.
        shards: The number of shards of pictures.
        bytes: The total size of those shards with each codec, by the codec's name.
        seconds: The time that the build would take on this machine. An upload is not counted.
        workers: The number of workers that this time assumes.
        layer_bytes: The size of the layer of video latents, or 0 without one. It is not part of `bytes`.
        inventory: Everything in the first source, with what the build uses it for or why it is left out.
        write_seconds: The part of `seconds` that goes to writing to the disk.
        layer_seconds: The part of `seconds` that goes to encoding latents.
    """

    episodes: int
    samples: int
    shards: int
    bytes: dict[str, int]
    seconds: float
    workers: int
    layer_bytes: int = 0
    inventory: tuple[Item, ...] = ()
    write_seconds: float = 0.0
    layer_seconds: float = 0.0

    def __str__(self) -> str:
        rows = {"episodes": f"{self.episodes:,}", "samples": f"{self.samples:,}", "shards": f"{self.shards:,}"}
        for codec, size in self.bytes.items():
            sample_size = size / max(self.samples, 1)
            rows[codec] = f"{format_bytes(size)} ({format_bytes(sample_size)} a sample)"
        rows["time"] = (
            f"about {format_seconds(max(self.seconds, 1))} with {self.workers} worker(s), "
            f"of which writing takes {format_seconds(self.write_seconds)}"
        )
        if self.layer_bytes:
            encoding_time = format_seconds(self.layer_seconds)
            rows["latents"] = f"{format_bytes(self.layer_bytes)}, encoded in {encoding_time} of that"
        lines = [label.ljust(_LABEL_WIDTH) + text for label, text in rows.items()]
        return "\n".join([*table(self.inventory), "", *lines])
