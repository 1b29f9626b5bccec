"""ShardLoader: epochs of batches, and the position that a saved state resumes from."""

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
from roboshard.loaders.batching.layout import SlotLayout
from roboshard.loaders.batching.transform import Transform
from roboshard.loaders.hints import hint_at_order
from roboshard.loaders.options import (
    Episodes,
    EpisodeWeights,
    OrderOptions,
    ReadOptions,
    Relative,
    SlotNames,
    Windows,
    parse_view,
)
from roboshard.loaders.ordering import order_inputs, quotas
from roboshard.loaders.preprocessor import Adapter, Preprocessor
from roboshard.loaders.sampling import ranks
from roboshard.loaders.sampling.permutation import derive_key
from roboshard.loaders.sampling.sampler import EpochSampler
from roboshard.loaders.sampling.schedule import Schedule, Step
from roboshard.loaders.workers.pool import WorkerPool
from roboshard.loaders.workers.sizing import Sizing, size_workers
from roboshard.transforms.normalization import Method

if TYPE_CHECKING:
    import torch


class Stats(TypedDict):
    """Totals for one rank, since its loader was made."""

    samples: int  # that were handed over
    bytes: int  # that were read from shards, also for batches that are still ahead
    requests: int  # to a disk or a server
    retries: int  # requests that were sent again, after a failure or a long wait
    cache_hits: int  # pictures and latents that came from `cache_dir`
    wait_seconds: float  # that the caller spent waiting for its next batch


class ShardLoader(LoaderBase):
    """Batches from one version, or from a mixture. Each `for` over it is one epoch.

    The order depends on the versions, the weights, the seed, the epoch and the options of the order, and not on where
    the store is. Options marked * take one value, or `{dataset: value}` by name or reference.

    Args:
        ref: STORE or STORE@ID, or for a mixture `{ref: weight}`, where weights are shares of samples. A list of
            references is weighted by their sizes.
        batch_size: Samples in a batch, on each rank.
        shuffle: If false, samples go by episode, then frame.
        seed: Fixes the order and the augmentation.
        order: "global", the default, shuffles single samples. "interleaved" mixes as well, with one request for a
            run of steps: use it on an object store or a network file system.
        run_length: Adjacent steps in a run. By default 1, or in the interleaved order up to 16.
        lanes: Runs that the interleaved order goes round. By default 240 or a batch, times the world size.
        samples_per_epoch: By default, the datasets' summed sizes.
        drop_last: Whether an epoch's last step is left out if it is not full.
        rank: This process's. By default it comes from torch.distributed, torchrun or srun.
        world_size: Likewise.
        split: Which episodes.
        episodes: * Episode numbers within the split, as in "0:10,12".
        episode_weights: * Each episode's share of its dataset's samples: `{number: weight}`, the path of a table
            from `roboshard info --episodes` with its column `weight`, or `(path, column)`.
        drop_idle: Leave out steps after which nothing changes by this many standard deviations; True is 0.01.
        max_steps_per_episode: At most so many evenly spaced steps of each.
        names: `{ref: name}`, where a store's last path part is not the name that you want.
        cameras: Names in order, or for a mixture slots: `{slot: names}` or `{slot: {dataset: name}}`.
        depth: Depth maps, in the same forms. By default all that the version has, and with `[]` none.
        image_size: Scale pictures to this size in the workers: 224, "180x320" or (height, width).
        history: Earlier steps whose pictures, depth and state a sample also has.
        chunk: Actions in a sample. By default the store's.
        windows: `{key: offsets}` for "image", "depth", "state", "action", "reward" or an extra track. Each adds
            `<key>_window`, that key at those offsets from the sample's step, and `<key>_window_is_pad`.
        whole_windows: Leave out the steps for which a window that you asked for would need padding.
        stride: * Steps that one offset of a window, a chunk or a history stands for.
        normalize: Another method than the store's.
        normalize_state: The same, for the state alone.
        statistics: "pooled" for one set over all the datasets, or a reference, to apply that version's.
        relative: * Count actions from the state: True, a list of dimensions, or `{action's: state's}`.
        action_kind: * "position" or "velocity", where `relative` or `stride` misjudges the actions.
        state_slots: The state's dimensions by name, in the forms of `cameras`. An empty slot is 0 and masked.
        action_slots: Likewise for the action.
        state_dim: Pad the state with zeros to this width. By default the widest dataset's.
        action_dim: Likewise for the action.
        truncate: Whether those four may leave dimensions out.
        state_adapter: `(vector, dataset_name) -> vector`, applied to every step before new statistics are taken.
        action_adapter: Likewise for the action.
        preprocessors: For each dataset, saved statistics and dimensions to apply as they are.
        gamma: Adds `reward`, `done` and `return_to_go`, with this discount.
        extra: Tracks to add under their own names, each with `<name>_mask`.
        layer: Adds the latents of this layer.
        latent_cameras: As `cameras`, for the latents.
        framework: Whether a batch has tensors or NumPy arrays.
        keys: "lerobot" gives LeRobot's names and float pictures.
        device: Where batches go. A GPU gets uint8, and augments and converts it there.
        augment: True for the default augmentation, or an `Augment`.
        transform: Runs in the workers on each sample, a dict of NumPy values. What it returns, also a dict, is
            collated into the batch.
        num_workers: Worker processes. By default one a core, up to 4, or up to 8 if they decode or compute.
        read_ahead: Memory for batches and reads that are ahead of the caller, in bytes or like "1GB".
        direct_io: Bypass the page cache. By default, if the data is over half of the available memory.
        in_flight: Requests to an object store at a time. A large one counts once for each 512 kB.
        deadline: Seconds for which a request is retried. By default 120.
        cache_dir: A folder that keeps what is read from an object store.
        cache_limit: Its size, in bytes or like "200GB". By default 80% of the free disk.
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
        given = dict(locals())
        settings.refuse_unknown("loader option", misspelled, ShardLoader.__init__.__kwdefaults__ or ())
        output = settings.parse(OutputOptions, given)
        view = parse_view(given, output.keys)
        ordering = settings.parse(OrderOptions, given)
        self.batch_size = settings.integer(1, 2**40)("batch_size", batch_size)
        self.rank, self.world_size = ranks.find_rank(rank, world_size)
        super().__init__(ref, view, settings.parse(ReadOptions, given), output)
        hint_at_order(self._mixture, ordering)

        self._inputs = order_inputs(self._mixture, view, ordering, self.batch_size, self.world_size)
        self._defaulted = {name for name in ("run_length", "lanes") if ordering.is_interleaved and not given[name]}
        agreed = asdict(self._inputs) | {"batch_size": self.batch_size}
        ranks.check_agreement(self.rank, self.world_size, json.dumps(agreed))
        self._sizes = tuple(len(view.selection) for view in self._mixture.views)
        self._shares = tuple(view.shares for view in self._mixture.views)
        self._quotas = quotas(self._mixture, view.split, ordering.samples_per_epoch)
        self._schedule = Schedule(
            self._inputs.make_order(self._sizes, self._quotas, self._shares),
            self.batch_size,
            self.world_size,
            self.rank,
            settings.boolean("drop_last", drop_last),
        )
        if not len(self):
            found = f"An epoch has {self.samples} samples and a step takes {self._schedule.stride}"
            raise ConfigError(f"{found}, so drop_last leaves nothing.")
        self._size(self._processing)  # refuses a batch that cannot fit

        self.step: Step | None = None  # of the latest batch: its rows' positions, for draws that must survive a resume
        self._epoch = 0
        self._position = 0
        self._begun = False  # whether a `for` has had its turn at this epoch
        self._asked_for = False  # whether `set_epoch` chose it
        self._is_fresh = True  # not iterated since it was made or restored
        self._before_look: tuple[int, int, bool] | None = None  # where it was, while a first look can be taken back
        self._turn = 0  # counts iterations, so that an older one can tell it was replaced
        self._stats = Stats(samples=0, bytes=0, requests=0, retries=0, cache_hits=0, wait_seconds=0.0)

    def __len__(self) -> int:
        """Steps in a whole epoch."""
        return self._schedule.count()

    @property
    def samples(self) -> int:
        """In a whole epoch, on all ranks together."""
        return len(self._schedule.order)

    @property
    def epoch(self) -> int:
        """The one in progress, or else the one that the next `for` gives."""
        # A state that was saved at an epoch's last step leads on to the next, unless that epoch is asked for.
        return self._epoch + (not self._begun and not self._asked_for and not self._schedule.count(self._position))

    def set_epoch(self, epoch: int) -> None:
        """Make the next `for` this epoch. A state that was just loaded in the same epoch keeps its position."""
        self._take_back_look()
        if self._begun or epoch != self._epoch:
            self._seek(settings.integer(0)("epoch", epoch), 0)
        self._asked_for = True

    def _seek(self, epoch: int, position: int) -> None:
        self._epoch, self._position = epoch, position
        self._begun = self._asked_for = False
        self._before_look = None
        self._turn += 1

    def _take_back_look(self) -> None:
        """`next(iter(loader))` on a new or restored loader costs no sample, so that one rank may do it alone."""
        if self._before_look:
            epoch, position, asked_for = self._before_look
            self._seek(epoch, position)
            self._asked_for = asked_for

    def __iter__(self) -> Iterator[Batch]:
        return self.iterate(self._processing)

    def iterate(self, processing: Processing) -> Iterator[Batch]:
        """The next epoch, with this work done in the workers. `build_dataloader` has its own kind."""
        asked_at = time.perf_counter()
        self._take_back_look()
        before = (self._epoch, self._position, self._asked_for) if self._is_fresh else None
        self._is_fresh = False
        if self._begun or self.epoch > self._epoch:
            self._seek(self._epoch + 1, 0)
        else:
            self._seek(self._epoch, self._position)
        self._begun = True
        turn, start = self._turn, self._position
        augment_key = derive_key(self._inputs.key, "augment", self._epoch)
        sampler = EpochSampler(self._schedule, self._epoch, start, augment_key)
        try:
            batches = self._workers(processing).batches(sampler)
            for number in range(sampler.batches):
                step = self._schedule.step(start, number)
                batch = self._deliver(next(batches), augment_key, step.positions)
                self.step = step
                self._position = step.end
                self._before_look, before = before, None
                self._stats["samples"] += len(step.positions)
                self._stats["wait_seconds"] += time.perf_counter() - asked_at
                yield batch
                asked_at = time.perf_counter()
                del batch  # or it would keep its shared memory through the next wait
                if turn != self._turn:
                    raise RuntimeError("This iteration is over: the loader was closed, moved or iterated again.")
                self._before_look = None
        except (Exception, KeyboardInterrupt):
            if turn == self._turn:
                self._begun = False  # another `for` takes up at the batch that failed
            raise
        self._seek(self._epoch + 1, 0)

    def _size(self, processing: Processing) -> tuple[SlotLayout, Sizing]:
        layout = SlotLayout(self._mixture, self._schedule.rows, processing.form)
        return layout, size_workers(self._mixture, layout, processing, self._read_options, self._schedule)

    def _workers(self, processing: Processing) -> WorkerPool:
        if self._pool and self._pool.usable:
            self._pool.settle()
        if not (self._pool and self._pool.usable and self._pool.processing == processing):
            self._stop_workers()
            layout, sizing = self._size(processing)
            copier = self._deliver.copier
            pin = copier.pin if copier else None
            self._pool = WorkerPool(self._mixture, layout, processing, self._read_options, sizing, pin)
        return self._pool

    def _stop_workers(self) -> None:
        self._stats = self.stats()
        super().close()

    def stats(self) -> Stats:
        """Samples, bytes, requests, retries, cache hits and the seconds that the caller waited, so far."""
        totals = self._stats.copy()
        for counts in self._pool.counts if self._pool else ():
            totals["bytes"] += counts.bytes
            totals["requests"] += counts.requests
            totals["retries"] += counts.retries
            totals["cache_hits"] += counts.cache_hits
        return totals

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, the same on every rank: what fixes the order, and how much of it was delivered."""
        return self._inputs.to_state() | {"epoch": self._epoch, "position": self._position}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Make the next `for` go on from a state, which may come from any world size and batch size."""
        inputs = self._inputs.resumed(state, self._defaulted)
        epoch = settings.integer(0)("The state's epoch", state.get("epoch"))
        position = settings.integer(0, self.samples)("The state's position", state.get("position"))
        if inputs != self._inputs:
            self._stop_workers()  # they were sized for other lanes
            self._inputs = inputs
            self._schedule = replace(self._schedule, order=inputs.make_order(self._sizes, self._quotas, self._shares))
        self._seek(epoch, position)
        self._is_fresh = True

    def close(self) -> None:
        """Stop the workers. Batches stay valid, and iterating again starts new workers."""
        self._turn += 1
        self._stop_workers()
