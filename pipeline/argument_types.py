"""The types of the arguments of `roboshard.build`, for editors and type checkers. Its docstring explains each.

Most settings can also be given as the text that their flag takes, which is why many of these types include `str`.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from roboshard.cli.progress import Reporting
from roboshard.format.manifest import Codec, Resize
from roboshard.pipeline.outcome import Built
from roboshard.store.version import Version
from roboshard.transforms.normalization import Method

Location = str | os.PathLike[str]  # a path or a URL
Sources = Location | Sequence[Location]
Reference = Location | Built | Version  # a version: STORE, STORE@TAG, STORE@ID, or an object that prints as one
ImageSize = int | tuple[int, int] | str  # 224, (180, 320) or "180x320"
NameList = str | Sequence[str]  # "front,wrist" or ["front", "wrist"]
EpisodeNumbers = int | str | Iterable[int | str]  # 3, "0:10,12", range(10) or [3, "5:"]
Renames = Mapping[str, str] | NameList  # {"old": "new"}, "old=new" or ["old=new"]
Edits = Location | Sequence[Mapping[str, Any]]  # a CSV file, or [{"episode": 3, "drop": True}]


class BuildOptions(TypedDict, total=False):
    """The keyword arguments of `build`, except `dry_run`.

    The overloads of `build`, which let its return type depend on `dry_run`, take their other arguments from here. A
    test keeps this list equal to the function's own signature.
    """

    config: Location | None
    progress: Reporting
    image_size: ImageSize | None
    resize: Resize | None
    codec: Codec | None
    jpeg_quality: int | None
    jpeg_chroma: Literal["420", "444"] | None
    cameras: NameList | None
    depth: NameList | None
    depth_unit: str | float | None
    action: NameList | None
    state: NameList | None
    instruction: str | None
    extra: NameList | None
    preset: str | None
    chunk: int | None
    normalize: Method | None
    stats_from: Reference | None
    append_to: Reference | None
    renumber: bool | None
    duplicates: Literal["skip", "keep"] | None
    rename_camera: Renames | None
    rename_dimension: Renames | None
    like: Reference | None
    edits: Edits | None
    trim_idle: bool | None
    episodes: EpisodeNumbers | None
    exclude: EpisodeNumbers | None
    where: str | None
    val_ratio: float | None
    val_episodes: EpisodeNumbers | None
    on_bad_episode: Literal["fail", "skip"] | None
    allow_missing_video: bool | None
    spare_frames: Literal["start", "end"] | None
    keep_outliers: bool | None
    fps: float | None
    channel_order: Literal["rgb", "bgr"] | None
    row_order: Literal["top-down", "bottom-up"] | None
    absent_chunks: Literal["zeros"] | None
    latents: Literal["clip", "episode"] | None
    vae: Location | None
    latent_size: ImageSize | None
    latent_cameras: NameList | None
    latent_stride: int | None
    latent_frame_step: int | None
    latent_dtype: Literal["bfloat16", "float32"] | None
    latent_tiling: bool | None
    max_frames: int | None
    poses: Literal["composed"] | None
    intrinsics: str | Sequence[float] | None
    text_encoder: Location | None
    prompt: str | None
    no_frames: bool | None
    shard_mb: float | None
    tag: str | None
    workers: int | None
    gpus: int | None
    ray: str | None
