"""`roboshard.build`, the public function that turns robot datasets into a version in a store.

A store is a folder, or a prefix in an object store, that holds shards: tar files of decoded samples. A version is one
immutable set of those shards, which a loader can read. This module declares and documents the options. request.py
combines them with a recipe file, and stages.py does the work.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Literal, ParamSpec, TypeVar, overload

from typing_extensions import Unpack

from roboshard.cli.progress import Reporting
from roboshard.config import settings
from roboshard.format.manifest import Codec, Resize
from roboshard.pipeline.argument_types import (
    BuildOptions,
    Edits,
    EpisodeNumbers,
    ImageSize,
    Location,
    NameList,
    Reference,
    Renames,
    Sources,
)
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.pipeline.request import parse_request
from roboshard.pipeline.stages import run_request
from roboshard.transforms.normalization import Method

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def _explain_unknown_keywords(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Make a misspelt keyword raise a ConfigError that suggests the right name, in place of Python's TypeError."""
    known_names = list(inspect.signature(function).parameters)

    @functools.wraps(function)
    def checked(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        settings.refuse_unknown("build setting", kwargs, known_names)
        return function(*args, **kwargs)

    return checked


@overload
def build(
    source: Sources | None = None,
    store: Location | None = None,
    *,
    dry_run: Literal[False] | None = None,
    **options: Unpack[BuildOptions],
) -> Built: ...
@overload
def build(
    source: Sources | None = None,
    store: Location | None = None,
    *,
    dry_run: Literal[True],
    **options: Unpack[BuildOptions],
) -> Estimate: ...
@overload
def build(
    source: Sources | None = None,
    store: Location | None = None,
    *,
    dry_run: bool | None,
    **options: Unpack[BuildOptions],
) -> Built | Estimate: ...
@_explain_unknown_keywords
def build(
    source: Sources | None = None,
    store: Location | None = None,
    *,
    config: Location | None = None,
    progress: Reporting = True,
    # Pictures.
    image_size: ImageSize | None = None,
    resize: Resize | None = None,
    codec: Codec | None = None,
    jpeg_quality: int | None = None,
    jpeg_chroma: Literal["420", "444"] | None = None,
    # What is taken from each step.
    cameras: NameList | None = None,
    depth: NameList | None = None,
    depth_unit: str | float | None = None,
    action: NameList | None = None,
    state: NameList | None = None,
    instruction: str | None = None,
    extra: NameList | None = None,
    preset: str | None = None,
    # Actions and statistics.
    chunk: int | None = None,
    normalize: Method | None = None,
    stats_from: Reference | None = None,
    # Merging, appending and correcting.
    append_to: Reference | None = None,
    renumber: bool | None = None,
    duplicates: Literal["skip", "keep"] | None = None,
    rename_camera: Renames | None = None,
    rename_dimension: Renames | None = None,
    like: Reference | None = None,
    edits: Edits | None = None,
    trim_idle: bool | None = None,
    # Which episodes are taken, and which are held out.
    episodes: EpisodeNumbers | None = None,
    exclude: EpisodeNumbers | None = None,
    where: str | None = None,
    val_ratio: float | None = None,
    val_episodes: EpisodeNumbers | None = None,
    # Damaged or unusual sources.
    on_bad_episode: Literal["fail", "skip"] | None = None,
    allow_missing_video: bool | None = None,
    spare_frames: Literal["start", "end"] | None = None,
    keep_outliers: bool | None = None,
    fps: float | None = None,
    channel_order: Literal["rgb", "bgr"] | None = None,
    row_order: Literal["top-down", "bottom-up"] | None = None,
    absent_chunks: Literal["zeros"] | None = None,
    # Latents of a Wan VAE.
    latents: Literal["clip", "episode"] | None = None,
    vae: Location | None = None,
    latent_size: ImageSize | None = None,
    latent_cameras: NameList | None = None,
    latent_stride: int | None = None,
    latent_frame_step: int | None = None,
    latent_dtype: Literal["bfloat16", "float32"] | None = None,
    latent_tiling: bool | None = None,
    max_frames: int | None = None,
    poses: Literal["composed"] | None = None,
    intrinsics: str | Sequence[float] | None = None,
    text_encoder: Location | None = None,
    prompt: str | None = None,
    no_frames: bool | None = None,
    # How the build runs.
    shard_mb: float | None = None,
    tag: str | None = None,
    workers: int | None = None,
    gpus: int | None = None,
    ray: str | None = None,
    dry_run: bool | None = None,
) -> Built | Estimate:
    """Turn datasets into a version in a store. Running an interrupted build again finishes it.

    The options are the flags of `roboshard build`. One that is None counts as not given. It then comes from the first
    of these that has it: the `config` file, the version in `like`, the version in `append_to`, the source if that is a
    version, and the default that is stated below.

    Example:
        built = roboshard.build("data/arm", "stores/arm", image_size=(180, 320), cameras=["wrist"], episodes="0:100")

    Args:
        source: The dataset's folder or URL, or a version as STORE@ID. A list of them is merged, in that order.
        store: The folder or URL to write to.
        config: A YAML file whose keys are `source`, `store` and any of the options after `progress`.
        progress: Whether to show progress on standard error, or a function to call with (stage, done, total).
        image_size: The stored size: one side of a square, (height, width), "HxW", or "native" to keep each camera's
            own. Default: `224`.
        resize: How a picture of another aspect ratio is fitted: "stretch", "pad" with black, or "crop" to its middle.
            Default: `"stretch"`.
        codec: How pictures are stored: "raw", "zstd", which is lossless, or "jpeg". Default: `"raw"`.
        jpeg_quality: The quality of the codec "jpeg", from 1 to 100. Default: `95`.
        jpeg_chroma: The chroma subsampling of the codec "jpeg". "444" keeps colour at full size. Default: `"420"`.
        cameras: The colour cameras to store, in order, or "none". By default they are the preset's, or all.
        depth: The depth cameras to store beside the pictures.
        depth_unit: What a depth value of 1 means, if the source does not say: "m", "cm", "mm" or a number of metres.
        action: The columns that are joined into the action. By default they are the preset's, or the source's usual
            ones.
        state: The columns that are joined into the state, or "none". The default is chosen as for `action`.
        instruction: The column, field or annotation with the instruction, or "none". The default is chosen as for
            `action`.
        extra: More numeric columns to keep. A reward is always kept.
        preset: The name of a known dataset, whose usual cameras, columns and filters are taken, or "none". By default
            an Open-X dataset is recognized.
        chunk: The number of steps in each sample's action chunk. Default: `16`.
        normalize: How the state and the action are normalized: "mean_std", "quantile", "min_max" or "none". By default
            it is the method of `stats_from`, or else "mean_std".
        stats_from: A version whose statistics are applied, so that its unchanged shards can be reused.
        append_to: A version of the store to which the episodes are added, with its statistics and its settings.
        renumber: With `append_to`, whether the new episodes are numbered on from that version's last. Default: `False`.
        duplicates: Whether to "skip" or "keep" an episode that the version or an earlier source has already. By default
            such an episode stops a merge or a renumbered append.
        rename_camera: New names for cameras, so that the sources agree: {"old": "new"} or "old=new".
        rename_dimension: New names for dimensions of the state and the action, in the same form.
        like: A version whose settings are taken, except those that name episodes.
        edits: Corrections to episodes: the path of a CSV table, or a list of mappings with "episode" and any of
            "instruction", "start", "stop" and "drop".
        trim_idle: Whether to cut the steps at each episode's start and end in which nothing moves. Default: `False`.
        episodes: The episodes to take, such as "0:10,12", where 0:10 stops before 10. By default all are taken.
        exclude: The episodes to leave out.
        where: A SQL condition on the columns. An episode is kept only if it holds at some step.
        val_ratio: The fraction of episodes to hold out, if the source has no split of its own. Default: `0.05`.
        val_episodes: Exactly the episodes to hold out. It overrules `val_ratio` and the source's split.
        on_bad_episode: Whether to "fail" with a list of the damaged episodes, or to "skip" them. Default: `"fail"`.
        allow_missing_video: Whether to keep an episode that lacks a video file, with that camera masked.
            Default: `False`.
        spare_frames: Whether the surplus is at the "start" or the "end", if a video has more frames than its episode
            has steps.
        keep_outliers: Whether to accept values that lie so far out that they look like damage. Default: `False`.
        fps: Steps a second, for a source that does not say.
        channel_order: Whether the source's pictures are "rgb" or "bgr". By default it follows from the tool that wrote
            them.
        row_order: Whether their rows go "top-down" or "bottom-up". The default is chosen as for `channel_order`.
        absent_chunks: "zeros" reads the unwritten parts of a Zarr or HDF5 array as zeros, and not as damage.
        latents: Adds a layer of latents: of a "clip" from each step, or of each whole "episode". It needs `vae`, and
            the options from here to `no_frames` need it.
        vae: The weights of the Wan 2.1 or 2.2 VAE: a file, a folder or a hub repository's id.
        latent_size: The size of the frames that are encoded. By default it is `image_size` for clips, and 480x832 for
            episodes.
        latent_cameras: The cameras to encode. By default they are those of `cameras`.
        latent_stride: The number of steps from one clip to the next, which by default is 1.
        latent_frame_step: Takes every Nth frame of an action chunk into its clip. It must divide `chunk`. Default: `1`.
        latent_dtype: The dtype that the models run in. By default it is "bfloat16" where the hardware has that, and
            else "float32".
        latent_tiling: Whether to encode in tiles, which takes less memory. Default: `False`.
        max_frames: The most frames that are encoded of a whole episode.
        poses: "composed" gives whole episodes poses that are summed from the actions, in place of measured ones.
        intrinsics: The camera's (fx, fy, cx, cy) in pixels of `latent_size`, which are stored with whole episodes.
        text_encoder: The weights of a umT5 model, with which the instructions are embedded.
        prompt: A text that `text_encoder` embeds in place of every instruction.
        no_frames: Whether to write the latents alone, without pictures. Default: `False`.
        shard_mb: A shard's size before compression, in megabytes. Default: `512`.
        tag: The tag to point at the new version. By default it is "latest", but a build from the store's own versions
            moves no tag.
        workers: The number of tasks that run at a time, by default about one a core. With 1 they run in this process.
        gpus: The number of GPUs that encode latents, by default all that there are.
        ray: The address of a Ray cluster to run on, or "auto" to find a running one.
        dry_run: Whether to estimate the size and the time, and write nothing. Default: `False`.

    Returns:
        The published version as a `Built`, or with `dry_run=True` an `Estimate` of its size and time.

    Raises:
        ConfigError: An option is unknown or invalid, or does not fit the source or the version that is extended.
        SourceError: A source cannot be read, or has bad episodes or duplicates that may not be skipped.
        StorageError: A disk or a server fails, or the disk is too small.
        StoreError: A version that is named does not exist, or the tag of an append names another version.
    """
    arguments = dict(locals())  # every parameter by its name; this must stay the first statement
    del arguments["config"], arguments["progress"]
    return run_request(parse_request(config, arguments), progress)
