"""`ShardDataset`: gives samples by index, for a trainer that has its own sampler, such as a PyTorch DataLoader."""

import operator
import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
from typing_extensions import Never

from roboshard.config import settings
from roboshard.loaders.base import LoaderBase
from roboshard.loaders.batching.assemble import BatchAssembler, WorkerJob
from roboshard.loaders.batching.collate import Batch, collate
from roboshard.loaders.batching.delivery import OutputOptions
from roboshard.loaders.batching.layout import BatchLayout
from roboshard.loaders.io.disk import page_aligned
from roboshard.loaders.io.fetcher import Fetcher
from roboshard.loaders.options import Episodes, ReadOptions, Relative, SlotNames, Windows, parse_view_options
from roboshard.loaders.preprocessor import Adapter, Preprocessor
from roboshard.loaders.sampling.sampler import ListSampler, WorkerAssignment
from roboshard.loaders.workers.pool import WorkerPool
from roboshard.loaders.workers.sizing import PoolSizing
from roboshard.transforms.normalization import Method

_IMPORTING_PID = os.getpid()  # a process with another id is a fork of the one that imported this module


@dataclass
class _ProcessState:
    """What one process has opened. A forked child needs its own, since a fork does not copy threads."""

    lock: threading.Lock = field(default_factory=threading.Lock)
    fetcher: Fetcher | None = None


class ShardDataset(LoaderBase):
    """A map-style dataset. It is safe in threads, and in a DataLoader's forked or spawned workers.

    A sample is a dict with the keys of a `ShardLoader`'s batch, without the batch axis. Samples are numbered by
    dataset, then by episode, then by frame.

    Options that are marked * take one value, or `{dataset: value}` by a dataset's name or reference.

    Args:
        ref: The data, as STORE, STORE@TAG or STORE@ID, where STORE is a path or a URL. For a mixture, give a list or
            `{ref: weight}`. The weights are ignored, since your sampler chooses the samples.
        split: Which episodes to use: "train", "val" or "all".
        episodes: * Use only these episodes of the split, by number: a list, or text such as "0:10,12".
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
        num_workers: Has no effect, since a dataset reads where it is called. It is accepted so that one set of options
            serves both this class and `ShardLoader`.
        read_ahead: Has no effect either, since a dataset reads only what it is asked for.
        direct_io: Whether to bypass the page cache. By default it is bypassed for data over half the available memory.
        in_flight: The most requests to an object store at a time. A large one counts once for each 512 kB.
        deadline: The seconds for which a failing request is retried. By default it is ROBOSHARD_DEADLINE, or 120.
        cache_dir: A folder in which to keep the pictures and latents that are read from an object store.
        cache_limit: The most that this folder holds, in bytes or like "200GB". By default it is 80% of the free disk.
        **misspelled: Takes no value. It catches unknown options, so that the error can suggest the right name.

    Raises:
        ConfigError: An option is unknown or invalid.
        StoreError: A store or a version does not exist, or cannot be read.
    """

    def __init__(
        self,
        ref: object,
        *,
        split: Literal["train", "val", "all"] = "train",
        episodes: Episodes | Mapping[str, Episodes] | None = None,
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
        settings.refuse_unknown("dataset option", misspelled, ShardDataset.__init__.__kwdefaults__ or ())
        read_options = settings.parse(ReadOptions, arguments)
        output_options = settings.parse(OutputOptions, arguments)
        view_options = parse_view_options(arguments, output_options.keys)
        super().__init__(ref, view_options, read_options, output_options)
        sizes = [len(view.selection) for view in self._mixture.views]
        self._dataset_starts = np.cumsum([0, *sizes])  # the index of each dataset's first sample, and then the total
        self._layouts: dict[int, BatchLayout] = {}  # by the number of rows
        self._process_states: dict[int, _ProcessState] = {}  # by process id

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_process_states": {}}

    def __len__(self) -> int:
        """Return the number of samples in all the datasets."""
        return int(self._dataset_starts[-1])

    def __getitem__(self, index: int) -> Batch:
        """Read one sample."""
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Batch]:
        """Read several samples, with all their requests in flight together. A DataLoader calls this for each batch."""
        if len(indices) == 0:
            return []
        batch = self.batch(indices)
        return [{key: values[row] for key, values in batch.items()} for row in range(len(indices))]

    def batch(self, indices: Sequence[int]) -> Batch:
        """Read several samples as one batch, which saves stacking them afterwards.

        Args:
            indices: The samples' indices. Negative ones count from the end.

        Returns:
            A batch like `ShardLoader`'s, with one row for each index.

        Raises:
            IndexError: An index is out of range, or there is none.
            DamagedError: A shard is missing or corrupt.
        """
        sampler = self._sampler_for(indices)
        rows = len(sampler.samples)
        if rows not in self._layouts:
            self._layouts[rows] = BatchLayout(self._mixture, rows, self._processing.form)
        layout = self._layouts[rows]

        is_forked = os.getpid() != _IMPORTING_PID
        if is_forked and self._mixture.is_remote:
            # The object store's client hangs in a forked child, so the requests go through a new interpreter.
            batch = self._read_in_worker(sampler, layout)
        else:
            batch = self._read_in_this_process(sampler, layout)
        return self._delivery.deliver(batch)

    def close(self) -> None:
        """Close the open shards and stop any worker. Reading again opens them anew."""
        self._process_states.pop(os.getpid(), None)
        super().close()

    def _sampler_for(self, indices: Sequence[int]) -> ListSampler:
        """Check the indices, and split each into a dataset and a sample of that dataset."""
        index_array = np.array([operator.index(index) for index in indices], np.int64)
        out_of_range = index_array[(index_array < -len(self)) | (index_array >= len(self))].tolist()
        if out_of_range:
            raise IndexError(f"There is no sample {out_of_range[0]} among {len(self)}.")
        if len(index_array) == 0:
            raise IndexError("A batch needs at least one sample.")
        index_array %= len(self)
        datasets = self._dataset_starts.searchsorted(index_array, side="right") - 1
        return ListSampler(datasets, samples=index_array - self._dataset_starts[datasets])

    def _process_state(self) -> _ProcessState:
        return self._process_states.setdefault(os.getpid(), _ProcessState())

    def _read_in_this_process(self, sampler: ListSampler, layout: BatchLayout) -> Batch:
        state = self._process_state()
        with state.lock:
            if state.fetcher is None:
                state.fetcher = Fetcher(self._mixture.versions, self._read_options)
            fetcher = state.fetcher
        only_worker = WorkerAssignment(worker=0, worker_count=1, samples_per_read=1)
        job = WorkerJob(self._mixture, layout, self._processing, only_worker, read_budget=0)
        assembler = BatchAssembler(job, fetcher, sampler)
        buffer = page_aligned(layout.nbytes)
        try:
            assembler.begin_batch(buffer)
            filled = assembler.finish_batch()
        finally:
            assembler.close()
        return collate(self._mixture, self._processing.form, layout.views(buffer), [filled])

    def _read_in_worker(self, sampler: ListSampler, layout: BatchLayout) -> Batch:
        with self._process_state().lock:
            if self._pool is None or not self._pool.is_usable or self._pool.layout.rows < layout.rows:
                sizing = PoolSizing(workers=1, batches_ahead=1, read_budget=0)
                self._pool = WorkerPool(self._mixture, layout, self._processing, self._read_options, sizing)
            (batch,) = self._pool.batches(sampler)
        return batch
