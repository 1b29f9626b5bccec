"""`ShardLoader`: iterates over epochs of batches, and saves and restores its position.

It runs in the training process, where it parses the options and keeps the position. Worker processes do the reading.
"""

import json
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from typing_extensions import Never

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders.augment import Augment
from roboshard.loaders.base import LoaderBase
from roboshard.loaders.batching.assemble import Processing
from roboshard.loaders.batching.collate import Batch
from roboshard.loaders.batching.delivery import OutputOptions
from roboshard.loaders.batching.layout import BatchLayout
from roboshard.loaders.batching.transform import Transform
from roboshard.loaders.hints import suggest_interleaved_order
from roboshard.loaders.options import (
    Episodes,
    EpisodeWeights,
    OrderOptions,
    ReadOptions,
    Relative,
    SlotNames,
    Windows,
    parse_view_options,
)
from roboshard.loaders.ordering import epoch_quotas, make_order_inputs
from roboshard.loaders.preprocessor import Adapter, Preprocessor
from roboshard.loaders.sampling import ranks
from roboshard.loaders.sampling.cursor import EpochCursor
from roboshard.loaders.sampling.interleaved import InterleavedOrder
from roboshard.loaders.sampling.order import GlobalOrder
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.loaders.sampling.sampler import EpochSampler
from roboshard.loaders.sampling.schedule import Schedule, TrainingStep
from roboshard.loaders.workers.pool import WorkerPool
from roboshard.loaders.workers.sizing import PoolSizing, size_pool
from roboshard.transforms.normalization import Method

if TYPE_CHECKING:
    import torch

_MAX_BATCH_SIZE = 2**40


class LoaderStats(TypedDict):
    """One rank's totals since its loader was made.

    Attributes:
        samples: Samples that were handed to the caller.
        bytes: Bytes that were read from shards, including those for batches that have not been handed over yet.
        requests: Requests to a disk or a server.
        retries: Requests that were sent again, because they failed or were slow.
        cache_hits: Pictures and latents that came from `cache_dir`.
        wait_seconds: The time that the caller spent waiting for its next batch.
    """

    samples: int
    bytes: int
    requests: int
    retries: int
    cache_hits: int
    wait_seconds: float


class ShardLoader(LoaderBase):
    """Loads batches from one dataset, or from a mixture of several. Each `for` loop over it is one epoch.

    A batch is a dict. Its main keys are `image`, uint8 (B, cameras, 3, H, W); `state`, float32 (B, S); `action_chunk`,
    float32 (B, K, A); and `instruction`, a list of str.

    The order of the samples depends on the datasets' versions and weights, which steps are selected, the epoch, and the
    options from `shuffle` to `samples_per_epoch`. It does not depend on where the data is stored.

    Options that are marked * take one value, or `{dataset: value}` by a dataset's name or reference.

    Example:
        with ShardLoader("s3://bucket/droid", batch_size=64) as loader:
            for epoch in range(10):
                for batch in loader:
                    ...

    Args:
        ref: The data, as STORE, STORE@TAG or STORE@ID, where STORE is a path or a URL. For a mixture, give
            `{ref: weight}`, where the weights are proportions of the samples, or a list, which is weighted by size.
        batch_size: The number of samples in a batch, on each rank.
        shuffle: Whether to shuffle. If not, samples go by episode and then by frame.
        seed: Seeds the order and the augmentation.
        order: "global", the default, shuffles single samples. "interleaved" mixes batches as well, but fetches a run of
            consecutive steps with each request; use it on an object store or a network file system.
        run_length: The number of consecutive steps that are shuffled as a whole. By default it is 1, or in the
            interleaved order up to 16.
        lanes: The number of runs from which the interleaved order takes samples in turn. By default it is the larger of
            240 and the batch size, times the world size.
        samples_per_epoch: The length of an epoch, over all ranks. By default it is the datasets' summed sizes.
        drop_last: Whether to leave out an epoch's last training step if it is not full.
        rank: This process's rank. By default it comes from torch.distributed, torchrun or srun.
        world_size: The number of ranks, by default from the same sources. Pass 1 for a loader on one rank alone.
        split: Which episodes to use: "train", "val" or "all".
        episodes: * Use only these episodes of the split, by number: a list, or text such as "0:10,12".
        episode_weights: * Each episode's proportion of its dataset's samples. Give `{episode: weight}`, the path of a
            table from `roboshard info --episodes` that has a column `weight`, or `(path, column)`.
        drop_idle: Leave out the steps after which no dimension of the state or the action changes by more than this
            many standard deviations. True means 0.01.
        max_steps_per_episode: Use at most this many steps of each episode, evenly spaced.
        names: `{ref: name}`, to name a dataset. By default its name is the last part of its store's path.
        cameras: The cameras of a batch, as a list of names. Where datasets name theirs differently, give slots:
            `{slot: names}` or `{slot: {dataset: name}}`. By default a batch has all cameras.
        depth: The depth maps of a batch, in the same forms as `cameras`. By default it has all, and with `[]` none.
        image_size: Scale pictures to this size: 224, "180x320" or (height, width). By default they are as stored.
        history: The number of earlier steps whose pictures, depth maps and state a sample also has.
        chunk: The number of actions in `action_chunk`. By default it is the one that the store was built with.
        windows: `{key: offsets}`, for "image", "depth", "state", "action", "reward" or an extra track. Each adds
            `<key>_window`, with the values at those offsets from the sample's step, and `<key>_window_is_pad`.
        whole_windows: Whether to leave out the steps at which a window, the history or the chunk would reach outside
            the episode. Beside `windows`, the chunk counts only if `chunk` is given.
        stride: * The number of recorded steps that one offset of a window, a chunk or a history stands for.
        normalize: How the state and the action are normalized: "mean_std", "quantile", "min_max" or "none". By default
            it is the store's method, or "none" with `keys="lerobot"`.
        normalize_state: A different method for the state alone.
        statistics: "pooled" normalizes all datasets with one set of statistics, and a reference applies that version's.
            By default each dataset uses its own.
        relative: * Subtract the sample's state from its actions. Give True, a list of dimensions, or
            `{action dimension: state dimension}`.
        action_kind: * "position" or "velocity": what the actions are, if `relative` or `stride` guesses it wrongly.
        state_slots: The dimensions of a batch's state by name, in the same forms as `cameras`. A slot that a dataset
            does not fill is 0 and masked.
        action_slots: The same for the action.
        state_dim: Pad the state with zeros to this width. By default it is the slots' or the widest dataset's.
        action_dim: The same for the action.
        truncate: Whether `state_slots`, `action_slots`, `state_dim` and `action_dim` may leave dimensions out.
        state_adapter: A function `(vector, dataset_name) -> vector` that is applied to every step's state. Statistics
            are then computed from its results.
        action_adapter: The same for the action.
        preprocessors: One saved `Preprocessor` for each dataset, whose statistics and dimensions are used as they are.
        gamma: Adds the keys `reward`, `done` and `return_to_go`, with this discount.
        extra: The names of extra tracks to add. Each comes under its own name, with a `<name>_mask`.
        layer: Adds the precomputed latents of this layer, "clip" or "episode".
        latent_cameras: The cameras of the latents, in the same forms as `cameras`.
        framework: "torch" gives tensors, and "numpy" gives arrays and needs no torch.
        keys: "lerobot" gives LeRobot's key names and float pictures, in place of roboshard's.
        device: The torch device that batches go to. A GPU gets uint8 pictures, and augments and converts them there.
        augment: True for the default augmentation, or an `Augment`.
        transform: A function that the workers call on each sample, which is a dict of NumPy values. It returns a dict
            of keys to add or replace, which are collated into the batch.
        num_workers: The number of worker processes. By default there is one for each core, up to 4, or up to 8 if they
            decode, scale, augment or transform.
        read_ahead: The memory for batches and reads that are ahead of the caller, in bytes or like "1GB". By default it
            is 256 MiB and two batches, or 1 GB in the interleaved order.
        direct_io: Whether to bypass the page cache. By default it is bypassed for data over half the available memory.
        in_flight: The most requests to an object store at a time. A large one counts once for each 512 kB.
        deadline: The seconds for which a failing request is retried. By default it is ROBOSHARD_DEADLINE, or 120.
        cache_dir: A folder in which to keep the pictures and latents that are read from an object store.
        cache_limit: The most that this folder holds, in bytes or like "200GB". By default it is 80% of the free disk.
        **misspelled: Takes no value. It catches unknown options, so that the error can suggest the right name.

    Attributes:
        batch_size: As given.
        rank: As given or found.
        world_size: As given or found.
        step: Where the latest batch lies in its epoch, or None before the first. Seeding your own random draws with
            `step.positions` makes them survive a resume.

    Raises:
        ConfigError: An option is unknown or invalid, an epoch has no batch, or the ranks were given different options.
        StoreError: A store or a version does not exist, or cannot be read.
    """

    def __init__(
        self,
        ref: object,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        order: Literal["global", "interleaved"] | None = None,
        run_length: int | None = None,
        lanes: int | None = None,
        samples_per_epoch: int | None = None,
        drop_last: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        split: Literal["train", "val", "all"] = "train",
        episodes: Episodes | Mapping[str, Episodes] | None = None,
        episode_weights: EpisodeWeights | Mapping[str, EpisodeWeights] | None = None,
        drop_idle: bool | float = False,
        max_steps_per_episode: int | None = None,
        names: Mapping[str, str] | None = None,
        cameras: SlotNames | None = None,
        depth: SlotNames | None = None,
        image_size: int | str | tuple[int, int] | None = None,
        history: int = 0,
        chunk: int | None = None,
        windows: Windows | None = None,
        whole_windows: bool = False,
        stride: int | Mapping[str, int] | None = None,
        normalize: Method | None = None,
        normalize_state: Method | None = None,
        statistics: object = None,
        relative: Relative | Mapping[str, Relative] | None = None,
        action_kind: str | Mapping[str, str] | None = None,
        state_slots: SlotNames | None = None,
        action_slots: SlotNames | None = None,
        state_dim: int | None = None,
        action_dim: int | None = None,
        truncate: bool = False,
        state_adapter: Adapter | None = None,
        action_adapter: Adapter | None = None,
        preprocessors: Sequence[Preprocessor] | None = None,
        gamma: float | None = None,
        extra: str | Sequence[str] = (),
        layer: Literal["clip", "episode"] | None = None,
        latent_cameras: SlotNames | None = None,
        framework: Literal["torch", "numpy"] = "torch",
        keys: Literal["roboshard", "lerobot"] = "roboshard",
        device: "str | int | torch.device | None" = None,
        augment: bool | Augment = False,
        transform: Transform | None = None,
        num_workers: int | None = None,
        read_ahead: int | str | None = None,
        direct_io: bool | None = None,
        in_flight: int = 256,
        deadline: float | None = None,
        cache_dir: str | os.PathLike[str] | None = None,
        cache_limit: int | str | None = None,
        **misspelled: Never,
    ) -> None:
        arguments = dict(locals())
        settings.refuse_unknown("loader option", misspelled, ShardLoader.__init__.__kwdefaults__ or ())
        output_options = settings.parse(OutputOptions, arguments)
        view_options = parse_view_options(arguments, output_options.keys)
        order_options = settings.parse(OrderOptions, arguments)
        self.batch_size = settings.integer(1, _MAX_BATCH_SIZE)("batch_size", batch_size)
        self.rank, self.world_size = ranks.find_rank(rank, world_size)
        read_options = settings.parse(ReadOptions, arguments)
        super().__init__(ref, view_options, read_options, output_options)
        suggest_interleaved_order(self._mixture, order_options)

        self._order_inputs = make_order_inputs(
            self._mixture, view_options, order_options, self.batch_size, self.world_size
        )
        # The interleaved order's defaults depend on the world size and the batch size, so a saved state overrides them.
        self._defaulted_options: set[str] = set()
        if order_options.is_interleaved:
            self._defaulted_options = {name for name in ("run_length", "lanes") if not arguments[name]}
        order_description = json.dumps(asdict(self._order_inputs) | {"batch_size": self.batch_size})
        ranks.check_agreement(self.rank, self.world_size, order_description)

        self._quotas = epoch_quotas(self._mixture, view_options.split, order_options.samples_per_epoch)
        self._schedule = Schedule(
            order=self._make_order(),
            batch_size=self.batch_size,
            world_size=self.world_size,
            rank=self.rank,
            drop_last=settings.boolean("drop_last", drop_last),
        )
        if len(self) == 0:
            problem = f"An epoch has {self.samples} samples and a step takes {self._schedule.global_batch_size}"
            raise ConfigError(f"{problem}, so drop_last leaves nothing.")
        self._size_pool(self._processing)  # raises here, and not at the first batch, if batches cannot fit in memory

        self.step: TrainingStep | None = None
        self._cursor = EpochCursor()
        # The counts of reads cover only pools that have been stopped. `stats` adds those of the running one.
        self._stats = LoaderStats(samples=0, bytes=0, requests=0, retries=0, cache_hits=0, wait_seconds=0.0)

    def __len__(self) -> int:
        """Return the number of batches that each rank gets in a whole epoch."""
        return self._schedule.step_count()

    @property
    def samples(self) -> int:
        """The number of samples in a whole epoch, over all ranks."""
        return len(self._schedule.order)

    @property
    def epoch(self) -> int:
        """The epoch that is in progress, or else the one that the next `for` loop will give."""
        return self._cursor.current_epoch(self._schedule)

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next `for` loop. Without this call, epochs count up by themselves.

        Args:
            epoch: Its number, from 0. If a state from this epoch has just been loaded, that state's position is kept.
        """
        self._cursor.set_epoch(epoch)

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batches of the next epoch, or of the rest of this one after an error or `load_state_dict`."""
        return self.iterate(self._processing)

    def iterate(self, processing: Processing) -> Iterator[Batch]:
        """Iterate as `for` does, with other work in the workers. `build_dataloader` gets its picture formats this way.

        Args:
            processing: What the workers do to samples after reading them.

        Yields:
            Batches. One that the caller still holds is never overwritten.

        Raises:
            DamagedError: A shard is missing or corrupt. The next loop continues at the batch that failed.
            RuntimeError: The loader was closed, moved or iterated again while this loop was suspended.
        """
        requested_at = time.perf_counter()
        cursor = self._cursor
        cursor.start_loop(self._schedule)
        generation = cursor.generation
        augment_key = derive_key(self._order_inputs.key, "augment", cursor.epoch)
        sampler = EpochSampler(self._schedule, cursor.epoch, cursor.position, augment_key)
        try:
            batches = self._ready_pool(processing).batches(sampler)
            for index in range(sampler.batch_count):
                step = self._schedule.step(sampler.start, index)
                batch = self._delivery.deliver(next(batches), augment_key, step.positions)
                self.step = step
                cursor.batch_delivered(step.end)
                self._stats["samples"] += len(step.positions)
                self._stats["wait_seconds"] += time.perf_counter() - requested_at
                yield batch
                requested_at = time.perf_counter()
                del batch  # or it would keep its shared memory in use during the next wait
                if cursor.generation != generation:
                    raise RuntimeError("This iteration is over: the loader was closed, moved or iterated again.")
                cursor.loop_continued()
        except (Exception, KeyboardInterrupt):
            if cursor.generation == generation:
                cursor.loop_failed()
            raise
        cursor.loop_finished()

    def stats(self) -> LoaderStats:
        """Return this rank's totals so far: `samples`, `bytes`, `requests`, `retries`, `cache_hits`, `wait_seconds`."""
        totals = self._stats.copy()
        if self._pool:
            for counts in self._pool.read_counts:
                totals["bytes"] += counts.bytes
                totals["requests"] += counts.requests
                totals["retries"] += counts.retries
                totals["cache_hits"] += counts.cache_hits
        return totals

    def state_dict(self) -> dict[str, Any]:
        """Return the loader's state, for a checkpoint.

        Returns:
            Plain JSON, which is the same on every rank: what determines the order, the epoch, and the position after
            the latest batch that was handed over. Batches that were only read ahead do not count.
        """
        return self._order_inputs.to_state() | {"epoch": self._cursor.epoch, "position": self._cursor.position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` loop continue from a saved state, with no sample repeated or lost.

        Args:
            state: From `state_dict`, of a loader with any world size and batch size.

        Raises:
            ConfigError: The state is of another order: its versions, weights, seed or selected samples differ.
        """
        order_inputs = self._order_inputs.resumed_from(state, self._defaulted_options)
        epoch = settings.integer(0)("The state's epoch", state.get("epoch"))
        position = settings.integer(0, self.samples)("The state's position", state.get("position"))
        if order_inputs != self._order_inputs:
            self._stop_workers()  # their reads were sized for other lanes or another run length
            self._order_inputs = order_inputs
            self._schedule = replace(self._schedule, order=self._make_order())
        self._cursor.restore(epoch, position)

    def close(self) -> None:
        """Stop the workers. Batches stay valid, and iterating again starts new workers."""
        self._cursor.supersede_loop()
        self._stop_workers()

    def _make_order(self) -> GlobalOrder | InterleavedOrder:
        sizes = tuple(len(view.selection) for view in self._mixture.views)
        weighted_episodes = tuple(view.weighted_episodes for view in self._mixture.views)
        return self._order_inputs.make_order(sizes, self._quotas, weighted_episodes)

    def _size_pool(self, processing: Processing) -> tuple[BatchLayout, PoolSizing]:
        layout = BatchLayout(self._mixture, self._schedule.batch_rows, processing.form)
        return layout, size_pool(self._mixture, layout, processing, self._read_options, self._schedule)

    def _ready_pool(self, processing: Processing) -> WorkerPool:
        """Return an idle pool of workers that do this processing: the running one if possible, or else a new one."""
        if self._pool and self._pool.is_usable:
            self._pool.drain()  # which closes the pool if an abandoned batch failed
            if self._pool.is_usable and self._pool.processing == processing:
                return self._pool
        self._stop_workers()
        layout, sizing = self._size_pool(processing)
        copier = self._delivery.cuda_copier
        pin_memory = copier.pin if copier else None
        self._pool = WorkerPool(self._mixture, layout, processing, self._read_options, sizing, pin_memory)
        return self._pool

    def _stop_workers(self) -> None:
        self._stats = self.stats()  # keeps the counts of the pool that is about to go
        super().close()
