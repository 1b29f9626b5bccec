"""The driver's part: find the shards that are already made, and have the others written."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np

from roboshard.cli.progress import Progress, Reporting
from roboshard.format.index import index_dtype
from roboshard.format.manifest import Layer, Shard
from roboshard.format.npy import Array
from roboshard.pipeline.executors import Executor
from roboshard.pipeline.faults import Faults, SkimmedFaults, refusal
from roboshard.pipeline.plan.packing import Piece
from roboshard.pipeline.plan.planner import Plan, PlannedShard, remeasured
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.spool import Parked, Spool
from roboshard.pipeline.write.estimate import check_room
from roboshard.pipeline.write.writer import ShardTask, Stretch, write_shard
from roboshard.store import damage, receipts
from roboshard.store.receipts import Receipt
from roboshard.store.storage import Storage

TaskMaker = Callable[[Plan, PlannedShard, int], ShardTask]  # the last is the number of threads
Work = Callable[[Any], Receipt]


@dataclass(frozen=True)
class Made:
    shard: Shard
    rows: Parked  # of the index, as bytes
    reused: bool
    seconds: tuple[float, float]


@dataclass(frozen=True)
class Written:
    """All the shards of a build, which are in the store."""

    plan: Plan  # less the episodes that could not be decoded
    frames: list[Made]
    latents: list[Made] = field(default_factory=list)
    layers: dict[str, Callable[[Storage], Layer]] = field(default_factory=dict)  # each writes its tables there


@dataclass(frozen=True)
class Sharder:
    storage: Storage
    executor: Executor
    spool: Spool
    skip_bad: bool
    progress: Reporting
    measured: bool  # whether the statistics are of the plan's own episodes

    def write_frames(self, plan: Plan) -> Written:
        check_disk = partial(check_room, self.storage, plan)
        return Written(*self.run(plan, check_disk, self._frame_task, write_shard))

    def _frame_task(self, plan: Plan, shard: PlannedShard, threads: int) -> ShardTask:
        stretches = [self.stretch(plan, piece, plan.format.chunk - 1) for piece in shard.pieces]
        source, format = plan.reading(shard.pieces[0].episode)
        return ShardTask(source, self.storage, format, shard.split, stretches, threads)

    def run(
        self, plan: Plan, check_disk: Callable[[list[PlannedShard]], None], task: TaskMaker, work: Work
    ) -> tuple[Plan, list[Made]]:
        """Every shard of the plan, and the plan less the episodes that could not be decoded.

        `check_disk` raises if the disk cannot hold the shards that are still to be written.
        """
        made: dict[str, Made] = {}
        damaged = damage.marked(self.storage)
        while True:
            keys = [task(plan, shard, 1).key for shard in plan.shards]
            faults: Faults = {}
            self._recall([key for key in keys if key not in made], damaged, made, faults)
            if not faults:
                todo = {key: shard for key, shard in zip(keys, plan.shards, strict=True) if key not in made}
                check_disk(list(todo.values()))
                self._write(todo, partial(task, plan), work, made, faults)
            if not faults:
                damage.unmark(self.storage, damaged & {entry.shard.path for entry in made.values()})
                return plan, [made[key] for key in keys]
            if not self.skip_bad:
                raise refusal(faults, len(plan.episodes), plan.origins)
            if skimmed := frozenset(number for number in faults if plan.episodes[number].is_skimmed):
                raise SkimmedFaults(skimmed)
            plan = self.without(plan, faults)

    def without(self, plan: Plan, faults: Faults) -> Plan:
        """The plan less some episodes, which leave its statistics too. That changes every shard."""
        plan = plan.without(faults)
        if not plan.episodes:
            raise refusal(plan.faults, len(plan.faults), plan.origins)
        return remeasured(plan, self.spool) if self.measured else plan

    def stretch(self, plan: Plan, piece: Piece, ahead: int) -> Stretch:
        """Some steps, and the actions of `ahead` more."""
        episode, fetch = plan.episodes[piece.episode], self.spool.fetch
        return Stretch(
            piece.episode,
            episode.source.uid,
            episode.first_frame + piece.start,
            plan.footage(episode),
            episode.files,
            fetch(episode.tracks["state"], piece.start, piece.stop),
            fetch(episode.tracks["action"], piece.start, piece.stop + ahead),
            episode.texts,
            fetch(episode.tracks["instruction"], piece.start, piece.stop),
        )

    def _accept(self, key: str, receipt: Receipt, reused: bool, made: dict[str, Made], faults: Faults) -> None:
        if receipt.shard:
            rows = np.frombuffer(receipt.rows, np.uint8).reshape(receipt.shard.samples, -1)
            made[key] = Made(receipt.shard, self.spool.park(rows), reused, receipt.seconds)
        # One reason for all: an episode that spans shards can fail in several ways, and in any order.
        for number, found in receipt.faults.items():
            faults[number] = BadEpisode("frames cannot be read", found, receipt.extents.get(number, 0.0))

    def _recall(self, keys: list[str], damaged: set[str], made: dict[str, Made], faults: Faults) -> None:
        kept = {file.path.rpartition("/")[2] for file in self.storage.list(receipts.FOLDER)}
        sizes = {file.path: file.size for file in self.storage.list("shards") if file.path not in damaged}
        keys = [key for key in keys if key in kept]
        with ThreadPoolExecutor(16) as pool:
            for key, receipt in zip(keys, pool.map(lambda key: Receipt.load(self.storage, key), keys), strict=True):
                # A failure is recalled only when skipping: otherwise the user is after a repair, or a newer decoder.
                if receipt and (
                    sizes.get(receipt.shard.path) == receipt.shard.size if receipt.shard else self.skip_bad
                ):
                    self._accept(key, receipt, True, made, faults)

    def _write(
        self,
        todo: dict[str, PlannedShard],
        task: Callable[[PlannedShard, int], ShardTask],
        work: Work,
        made: dict[str, Made],
        faults: Faults,
    ) -> None:
        keys = sorted(todo, key=lambda key: -todo[key].samples)  # so that the last tasks to finish are short
        threads = self.executor.prepare([todo[key].samples for key in keys])
        tasks = (task(todo[key], threads) for key in keys)
        with Progress("writing", sum(shard.samples for shard in todo.values()), "samples", self.progress) as progress:
            for place, receipt in self.executor.run(work, tasks):
                self._accept(keys[place], receipt, False, made, faults)
                progress.advance(todo[keys[place]].samples)


def index_rows(plan: Plan, made: list[Made], spool: Spool, fields: int) -> Iterator[Array]:
    """The shards' rows, put in the order of episodes."""
    places: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for number, shard in enumerate(plan.shards):
        start = 0
        for piece in shard.pieces:
            places[piece.episode].append((number, start, start + len(piece)))
            start += len(piece)
    for row, episode in enumerate(plan.episodes):
        for number, start, stop in places[episode]:
            rows = spool.fetch(made[number].rows, start, stop).view(index_dtype(fields))[:, 0].copy()
            rows["shard"], rows["episode"] = number, row
            yield rows
