"""What a build returns."""

from dataclasses import dataclass

from roboshard.cli.progress import format_bytes, format_seconds
from roboshard.pipeline.inventory import Item, table


@dataclass(frozen=True)
class Built:
    """A published version. Its text is its reference, so it can be handed to a loader as it is."""

    store: str
    id: str
    episodes: int
    samples: int
    bytes: int
    shards_written: int
    shards_reused: int
    skipped: tuple[int, ...]  # bad episodes
    growth: int = 0  # of the store, in bytes: shards, tables, the manifest and the work that is kept

    @property
    def ref(self) -> str:
        return f"{self.store}@{self.id}"

    def __str__(self) -> str:
        return self.ref


@dataclass(frozen=True)
class Estimate:
    """What a build would write. Compressed sizes and the time come from a few decoded frames."""

    episodes: int
    samples: int
    shards: int
    bytes: dict[str, int]  # by codec
    seconds: float
    workers: int
    layer_bytes: int = 0  # of a latent layer
    inventory: tuple[Item, ...] = ()  # all that the source has, and what becomes of it
    write_seconds: float = 0.0  # the part of `seconds` that the disk takes; an upload is not counted
    layer_seconds: float = 0.0  # the part that the VAE takes, at its speed on this machine

    def __str__(self) -> str:
        sizes = (
            f"{codec:<10}{format_bytes(size)} ({format_bytes(size / max(self.samples, 1))} a sample)"
            for codec, size in self.bytes.items()
        )
        counts = (f"{name:<10}{getattr(self, name):,}" for name in ("episodes", "samples", "shards"))
        time = f"{'time':<10}about {format_seconds(max(self.seconds, 1))} with {self.workers} worker(s)"
        time += f", of which writing takes {format_seconds(self.write_seconds)}"
        layer = (
            f"{'latents':<10}{format_bytes(self.layer_bytes)}, encoded in {format_seconds(self.layer_seconds)} of that"
        )
        return "\n".join((*table(self.inventory), "", *counts, *sizes, time, *[layer] * bool(self.layer_bytes)))
