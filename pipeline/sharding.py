"""Pass 2, as the driver runs it: find the shards that are already made, and have the others written."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from pipeline import receipts
from pipeline.executors import Executor
from pipeline.faults import Faults, listing, refusal
from pipeline.packing import Piece
from pipeline.plan import Plan, PlannedShard
from pipeline.receipts import Receipt
from pipeline.sources import BadEpisode, Source
from pipeline.spool import Parked, Spool
from pipeline.writer import ShardTask, Stretch, write_shard
from roboshard.errors import SourceError
from roboshard.index import index_dtype
from roboshard.manifest import Shard
from roboshard.progress import Progress
from roboshard.storage import Storage


@dataclass(frozen=True)
class Made:
    shard: Shard
    rows: Parked
    reused: bool


@dataclass(frozen=True)
class Sharder:
    source: Source
    storage: Storage
    executor: Executor
    spool: Spool
    skip_bad: bool
    shown: bool

    def run(self, plan: Plan, check_room: Callable[[list[PlannedShard]], None]) -> tuple[Plan, list[Made]]:
        """Every shard of the plan, and the plan less the episodes that could not be decoded."""
        made: dict[str, Made] = {}
        while True:
            keys = [self._task(plan, shard, 1).key for shard in plan.shards]
            faults: Faults = {}
            self._recall(plan, [key for key in keys if key not in made], made, faults)
            if not faults:
                todo = {key: shard for key, shard in zip(keys, plan.shards, strict=True) if key not in made}
                check_room(list(todo.values()))
                self._write(plan, todo, made, faults)
            if not faults:
                return plan, [made[key] for key in keys]
            if not self.skip_bad:
                raise refusal(faults)
            plan = plan.without(faults)
            if not plan.episodes:
                raise SourceError(f"No usable episode is left:\n{listing(plan.faults)}")

    def _task(self, plan: Plan, shard: PlannedShard, threads: int) -> ShardTask:
        stretches = [self._stretch(plan, piece) for piece in shard.pieces]
        return ShardTask(self.source, self.storage, plan.format, shard.split, stretches, threads)

    def _stretch(self, plan: Plan, piece: Piece) -> Stretch:
        episode, fetch = plan.episodes[piece.episode], self.spool.fetch
        return Stretch(
            piece.episode,
            episode.source.uid,
            episode.first_frame + piece.start,
            episode.footage,
            episode.files,
            fetch(episode.tracks["state"], piece.start, piece.stop),
            fetch(episode.tracks["action"], piece.start, piece.stop + plan.format.chunk - 1),
            episode.texts,
            fetch(episode.tracks["instruction"], piece.start, piece.stop),
        )

    def _accept(
        self, plan: Plan, key: str, receipt: Receipt, reused: bool, made: dict[str, Made], faults: Faults
    ) -> None:
        if receipt.shard:
            rows = np.frombuffer(receipt.rows, index_dtype(len(plan.format.cameras)))
            made[key] = Made(receipt.shard, self.spool.park(rows), reused)
        # One reason for all: an episode that spans shards can fail in several ways, and in any order.
        faults.update({number: BadEpisode("frames cannot be read", found) for number, found in receipt.faults.items()})

    def _recall(self, plan: Plan, keys: list[str], made: dict[str, Made], faults: Faults) -> None:
        kept = {file.path.rpartition("/")[2] for file in self.storage.list(receipts.FOLDER)}
        sizes = {file.path: file.size for file in self.storage.list("shards")}
        keys = [key for key in keys if key in kept]
        with ThreadPoolExecutor(16) as pool:
            for key, receipt in zip(keys, pool.map(lambda key: Receipt.load(self.storage, key), keys), strict=True):
                # A failure is recalled only when skipping: otherwise the user is after a repair, or a newer decoder.
                if receipt and (
                    sizes.get(receipt.shard.path) == receipt.shard.size if receipt.shard else self.skip_bad
                ):
                    self._accept(plan, key, receipt, True, made, faults)

    def _write(self, plan: Plan, todo: dict[str, PlannedShard], made: dict[str, Made], faults: Faults) -> None:
        keys = sorted(todo, key=lambda key: -todo[key].samples)  # so that the last tasks to finish are short
        threads = self.executor.prepare([todo[key].samples for key in keys])
        tasks = (self._task(plan, todo[key], threads) for key in keys)
        with Progress("writing", sum(shard.samples for shard in todo.values()), "samples", self.shown) as progress:
            for place, receipt in self.executor.run(write_shard, tasks):
                self._accept(plan, keys[place], receipt, False, made, faults)
                progress.advance(todo[keys[place]].samples)
