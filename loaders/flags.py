"""The loader's options as command-line flags, which `roboshard bench` and `roboshard train` each take some of.

This module has only their help. The options themselves, with their parsers and defaults, are in options.py.
"""

from collections.abc import Iterable
from typing import NamedTuple

from roboshard.cli.flags import ParserOrGroup, add_setting_flag, field_defaults
from roboshard.loaders.batching.delivery import OutputOptions
from roboshard.loaders.options import OrderOptions, ReadOptions, ViewOptions
from roboshard.transforms.normalization import IDLE, METHODS


class _Flag(NamedTuple):
    metavar: str | None  # None for a switch
    help: str  # where the option's default is None, this says what that stands for


_FLAGS = {
    # Which samples there are.
    "split": _Flag("train|val|all", "The episodes to read."),
    "episodes": _Flag("RANGES", "Use only these episodes of the split, as in 0:10,12. Default: all."),
    "episode_weights": _Flag("FILE.csv", "Draw episodes by the column `weight` of a table from `info --episodes`."),
    "drop_idle": _Flag(
        "true|STD", f"Leave out steps after which nothing changes by so many standard deviations. `true` means {IDLE}."
    ),
    "max_steps_per_episode": _Flag("N", "Use at most so many evenly spaced steps of each episode."),
    "whole_windows": _Flag("true|false", "Leave out the steps whose chunk, history or windows would need padding."),
    # What a sample holds.
    "cameras": _Flag("A,B", "The cameras to read, in order. Default: all."),
    "depth": _Flag("A,B", "The depth maps to read, or `none`. Default: all."),
    "image_size": _Flag("N|HxW", "Scale the pictures to this size. Default: as they are stored."),
    "layer": _Flag("clip|episode", "Also read this layer of video latents."),
    "latent_cameras": _Flag("A,B", "The cameras whose latents are read."),
    "chunk": _Flag("N", "The actions in a sample. Default: the version's."),
    "history": _Flag("N", "Also give the pictures and states of so many earlier steps."),
    "windows": _Flag("YAML", "Also give keys at other offsets from the step, as in '{image: [-1, 0]}'."),
    "stride": _Flag("N", "The steps from one action of a chunk, a history or a window to the next. Default: 1."),
    "extra": _Flag("A,B", "Also give `reward`, or columns that the build's --extra kept."),
    # Statistics, and mixtures of datasets.
    "normalize_state": _Flag("|".join(METHODS), "Normalize the state by another method than the action."),
    "statistics": _Flag("pooled|REF", "Normalize all datasets together, or with one version's statistics."),
    "names": _Flag("YAML", "Names for the datasets, as in '{stores/v2: arm}'. Default: each store's folder name."),
    "state_slots": _Flag("YAML", "Pair the datasets' state dimensions by name, as in '{gripper: [gripper, jaw]}'."),
    "action_slots": _Flag("YAML", "Pair their action dimensions in the same way."),
    "state_dim": _Flag("N", "Pad the state with zeros to this width. Default: the widest dataset's."),
    "action_dim": _Flag("N", "Pad the action with zeros to this width. Default: the widest dataset's."),
    "truncate": _Flag("true|false", "Allow those slots and widths to leave dimensions out."),
    # The order.
    "shuffle": _Flag("true|false", "Whether samples are shuffled, or go by episode and frame."),
    "samples_per_epoch": _Flag("N", "The length of an epoch. Default: the dataset's size."),
    "order": _Flag(
        "global|interleaved", "`interleaved` reads runs of adjacent steps, which suits a bucket. Default: global."
    ),
    "run_length": _Flag("N", "The adjacent steps in one request. Default: 1, or up to 16 in the interleaved order."),
    "lanes": _Flag(
        "N", "The runs that the interleaved order mixes. Default: for each rank, 240 or the batch size if that is more."
    ),
    # How bytes are fetched.
    "num_workers": _Flag("N", "Worker processes. Default: one a core, up to 4, or up to 8 if they decode or compute."),
    "read_ahead": _Flag(
        "SIZE", "Memory for prefetching, as in 2GB. Default: 256MiB and two batches, or 1GB in the interleaved order."
    ),
    "direct_io": _Flag(
        "true|false", "Bypass the page cache. Default: true if the data is over half of the available memory."
    ),
    "in_flight": _Flag("N", "Requests to an object store at a time."),
    "deadline": _Flag("SECONDS", "How long a failing request is retried. Default: 120, or $ROBOSHARD_DEADLINE."),
    "cache_dir": _Flag("DIR", "Keep what is read from an object store in this folder."),
    "cache_limit": _Flag("SIZE", "The most that the cache holds, as in 200GB. Default: 80% of the free disk."),
    # The form of a batch.
    "keys": _Flag("roboshard|lerobot", "`lerobot` gives LeRobot's key names and float pictures."),
    "device": _Flag("DEVICE", "Deliver tensors to this device, such as cuda. Without it, batches are NumPy arrays."),
    "augment": _Flag(None, "Apply the default augmentation."),
}


def add_loader_flags(parser: ParserOrGroup, names: Iterable[str]) -> None:
    """Add flags for some of the loader's options. Each is parsed as text, or as None if it is absent.

    Args:
        parser: A parser, or one of its argument groups.
        names: The options, by their names as arguments of `ShardLoader`.
    """
    defaults = field_defaults(ViewOptions, OrderOptions, ReadOptions, OutputOptions)
    for name in names:
        add_setting_flag(parser, name, _FLAGS[name].metavar, _FLAGS[name].help, defaults[name])
