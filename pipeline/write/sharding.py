"""The driver's side of the writing stage: reuse the shards of an earlier run, and have workers write the rest.

Each shard is one task. A finished task leaves a receipt in the store, under a key that is a hash of all the task's
inputs. A shard is reused if its receipt is there and its file has the recorded size, which is how an interrupted build
resumes. Shards of pictures and shards of latents are both written in this way.
"""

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
from roboshard.pipeline.faults import Faults, SkimmedEpisodesAreBad, bad_episodes_error
from roboshard.pipeline.plan.packing import Piece
from roboshard.pipeline.plan.planner import BuildPlan, PlannedShard
from roboshard.pipeline.sources import BadEpisode
from roboshard.pipeline.spool import Parked, Spool
from roboshard.pipeline.write.estimate import check_disk_space
from roboshard.pipeline.write.writer import ShardTask, Stretch, write_shard
from roboshard.store import damage, receipts
from roboshard.store.receipts import Receipt
from roboshard.store.storage import Storage

_RECEIPT_THREADS = 16  # each receipt is one request to an object store


@dataclass(frozen=True)
class Made:
    """A shard that is in the store.

    Attributes:
        shard: Its entry in the manifest.
        rows: Its rows of the index, in the spool, as uint8 (samples, bytes of a row).
        reused: Whether an earlier run wrote it.
        seconds: For a shard of latents that this run wrote, the seconds spent in the encoder, and those spent in all.
    """

    shard: Shard
    rows: Parked
    reused: bool
    seconds: tuple[float, float]


@dataclass(frozen=True)
class Written:
    """All the shards of a build, once they are in the store.

    Attributes:
        plan: The plan that they follow. It lacks any episode that could not be decoded.
        frames: The shards of pictures, in the order of the plan.
        latents: The shards of latents, if the build has a layer of them.
        layers: By the kind of layer, a function that writes the layer's tables to a storage and returns its entry in
            the manifest.
    """

    plan: BuildPlan
    frames: list[Made]
    latents: list[Made] = field(default_factory=list)
    layers: dict[str, Callable[[Storage], Layer]] = field(default_factory=dict)


@dataclass(frozen=True)
class Sharder:
    """Gets the shards of a plan into the store.

    Attributes:
        storage: The store.
        executor: Runs the tasks.
        spool: The temporary file that holds the episodes' numbers, and takes the shards' index rows.
        skip_bad: Whether an episode that cannot be decoded is left out. If not, it stops the build.
        progress: Whether to show progress, or a function that receives it.
        measures_statistics: Whether the statistics are of the plan's own episodes, and not taken from a version.
    """

    storage: Storage
    executor: Executor
    spool: Spool
    skip_bad: bool
    progress: Reporting
    measures_statistics: bool

    def write_frames(self, plan: BuildPlan) -> Written:
        """Write the plan's shards of pictures."""
        check_disk = partial(check_disk_space, self.storage, plan)
        final_plan, shards = self.run(plan, check_disk, self._make_frame_task, write_shard)
        return Written(final_plan, shards)

    def run(
        self,
        plan: BuildPlan,
        check_disk: Callable[[list[PlannedShard]], None],
        make_task: Callable[[BuildPlan, PlannedShard, int], ShardTask],
        run_task: Callable[[Any], Receipt],
    ) -> tuple[BuildPlan, list[Made]]:
        """Reuse or write every shard of a plan. If episodes turn out bad and may be skipped, repeat without them.

        Args:
            plan: The shards to write.
            check_disk: Is given the shards that are still to be written, and raises if the disk cannot hold them.
            make_task: Makes a shard's task from the plan, the shard and the number of threads for a decoder.
            run_task: What a worker calls with each task.

        Returns:
            The plan without the episodes that could not be decoded, and its shards in order.

        Raises:
            SourceError: Episodes cannot be decoded and may not be skipped, or no episode is left.
            SkimmedEpisodesAreBad: The build must scan some episodes again.
        """
        finished: dict[str, Made] = {}  # by the task's key
        damaged_paths = damage.marked(self.storage)
        while True:
            keys = [make_task(plan, shard, 1).key for shard in plan.shards]  # the threads do not change a key
            faults = self._reuse([key for key in keys if key not in finished], damaged_paths, finished)
            if not faults:
                to_write = {key: shard for key, shard in zip(keys, plan.shards, strict=True) if key not in finished}
                check_disk(list(to_write.values()))
                faults = self._write(to_write, partial(make_task, plan), run_task, finished)
            if not faults:
                repaired_paths = damaged_paths & {entry.shard.path for entry in finished.values()}
                damage.unmark(self.storage, repaired_paths)
                return plan, [finished[key] for key in keys]

            if not self.skip_bad:
                raise bad_episodes_error(faults, len(plan.episodes), plan.origins)
            skimmed = frozenset(number for number in faults if plan.episodes[number].is_skimmed)
            if skimmed:
                raise SkimmedEpisodesAreBad(skimmed)
            plan = self.without(plan, faults)

    def without(self, plan: BuildPlan, faults: Faults) -> BuildPlan:
        """Return the plan without some bad episodes. If the statistics are measured again, every shard changes."""
        plan = plan.without(faults)
        if not plan.episodes:
            raise bad_episodes_error(plan.faults, len(plan.faults), plan.origins)
        if self.measures_statistics:
            return plan.with_statistics_remeasured(self.spool)
        return plan

    def stretch(self, plan: BuildPlan, piece: Piece, ahead: int) -> Stretch:
        """Read the numbers of a piece of an episode from the spool, with the actions of up to `ahead` more steps."""
        episode = plan.episodes[piece.episode]
        return Stretch(
            episode=piece.episode,
            uid=episode.source.uid,
            first_frame=episode.first_frame + piece.start,
            picture_refs=plan.picture_refs(episode),
            files=episode.files,
            state=self.spool.fetch(episode.tracks["state"], piece.start, piece.stop),
            action=self.spool.fetch(episode.tracks["action"], piece.start, piece.stop + ahead),
            texts=episode.texts,
            instruction=self.spool.fetch(episode.tracks["instruction"], piece.start, piece.stop),
        )

    def _make_frame_task(self, plan: BuildPlan, shard: PlannedShard, threads: int) -> ShardTask:
        stretches = [self.stretch(plan, piece, ahead=plan.format.chunk - 1) for piece in shard.pieces]
        source, format = plan.reading(shard.pieces[0].episode)
        return ShardTask(source, self.storage, format, shard.split, stretches, threads)

    def _reuse(self, keys: list[str], damaged_paths: set[str], finished: dict[str, Made]) -> Faults:
        """Add the shards that an earlier run wrote for these keys to `finished`. Return that run's bad episodes."""
        receipt_keys = {file.path.rpartition("/")[2] for file in self.storage.list(receipts.FOLDER)}
        shard_sizes = {file.path: file.size for file in self.storage.list("shards") if file.path not in damaged_paths}
        keys = [key for key in keys if key in receipt_keys]
        faults: Faults = {}
        with ThreadPoolExecutor(_RECEIPT_THREADS) as pool:
            loaded = pool.map(partial(Receipt.load, self.storage), keys)
            for key, receipt in zip(keys, loaded, strict=True):
                if receipt is None:
                    continue
                if receipt.shard:
                    if shard_sizes.get(receipt.shard.path) == receipt.shard.size:
                        finished[key] = self._finished_shard(receipt, reused=True)
                elif self.skip_bad:
                    # Without skipping, a failed task is run again: the user may have a repair or a newer decoder.
                    faults |= _faults_in(receipt)
        return faults

    def _write(
        self,
        to_write: dict[str, PlannedShard],
        make_task: Callable[[PlannedShard, int], ShardTask],
        run_task: Callable[[Any], Receipt],
        finished: dict[str, Made],
    ) -> Faults:
        """Have workers write these shards, and add them to `finished`. Return the bad episodes that they met."""
        keys = sorted(to_write, key=lambda key: -to_write[key].samples)  # largest first, so the last tasks are short
        sample_counts = [to_write[key].samples for key in keys]
        threads = self.executor.prepare(sample_counts)
        tasks = (make_task(to_write[key], threads) for key in keys)
        faults: Faults = {}
        with Progress("writing", sum(sample_counts), "samples", self.progress) as progress:
            for task_index, receipt in self.executor.run(run_task, tasks):
                if receipt.shard:
                    finished[keys[task_index]] = self._finished_shard(receipt, reused=False)
                faults |= _faults_in(receipt)
                progress.advance(sample_counts[task_index])
        return faults

    def _finished_shard(self, receipt: Receipt, reused: bool) -> Made:
        assert receipt.shard
        rows = np.frombuffer(receipt.rows, np.uint8).reshape(receipt.shard.samples, -1)
        return Made(receipt.shard, self.spool.park(rows), reused, receipt.seconds)


def _faults_in(receipt: Receipt) -> Faults:
    """Return a receipt's bad episodes, all with the same reason.

    The reason goes into the manifest, and so into the id. An episode that spans shards can fail differently in each,
    and the id must not depend on which task ends last.
    """
    return {
        number: BadEpisode("frames cannot be read", detail, receipt.extents.get(number, 0.0))
        for number, detail in receipt.faults.items()
    }


def index_rows(plan: BuildPlan, shards: list[Made], spool: Spool, field_count: int) -> Iterator[Array]:
    """Yield the rows of the version's index, a piece of an episode at a time, in the order of episodes and frames.

    Args:
        plan: The plan that the shards follow.
        shards: Its finished shards, in order.
        spool: The spool that holds their rows.
        field_count: The number of byte ranges in a row, not counting that of the sample's numbers.
    """
    # For each episode, the (shard, first row, end row) of each of its pieces.
    locations: dict[int, list[tuple[int, int, int]]] = defaultdict(list)
    for shard_index, shard in enumerate(plan.shards):
        start = 0
        for piece in shard.pieces:
            locations[piece.episode].append((shard_index, start, start + len(piece)))
            start += len(piece)
    row_dtype = index_dtype(field_count)
    for episode_index, number in enumerate(plan.episodes):
        for shard_index, start, stop in locations[number]:
            row_bytes = spool.fetch(shards[shard_index].rows, start, stop)
            rows = row_bytes.view(row_dtype)[:, 0].copy()
            rows["shard"] = shard_index
            rows["episode"] = episode_index
            yield rows
