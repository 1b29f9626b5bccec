"""`Recipe`: the settings of a build, which say what is taken from a dataset and how it is stored.

The flags of `roboshard build`, the keys of its --config file and the arguments of `roboshard.build` are all these
fields. Each field carries its parser and its help. recipe_flags.py arranges the flags for `--help`.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from roboshard.config import settings
from roboshard.config.settings import boolean, flag, flagged, flagged_choice, integer, names, ranges, real, text
from roboshard.errors import ConfigError
from roboshard.format.codecs import CODECS, JpegSettings
from roboshard.format.manifest import MAX_CHUNK, Codec, Resize
from roboshard.pipeline.edits import Edit, parse_edits
from roboshard.store import LATEST, check_tag
from roboshard.store.episode_ranges import Ranges
from roboshard.transforms.depth import UNITS
from roboshard.transforms.geometry import Size
from roboshard.transforms.normalization import METHODS, Method

Names = tuple[str, ...]

MAX_SHARD_MB = 2048
VAL_RATIO = 0.05
_DEFAULT_JPEG = JpegSettings()


class _Needs(NamedTuple):
    """Another setting that must be given too, and the value that it must have, if only one will do."""

    key: str
    value: str | None = None


_NEEDS = {
    "latents": _Needs("vae"),
    "depth_unit": _Needs("depth"),
    "vae": _Needs("latents"),
    "latent_size": _Needs("latents"),
    "latent_cameras": _Needs("latents"),
    "latent_tiling": _Needs("latents"),
    "text_encoder": _Needs("latents"),
    "no_frames": _Needs("latents"),
    "gpus": _Needs("latents"),
    "renumber": _Needs("append_to"),
    "latent_dtype": _Needs("latents"),
    "latent_stride": _Needs("latents", "clip"),
    "latent_frame_step": _Needs("latents", "clip"),
    "max_frames": _Needs("latents", "episode"),
    "poses": _Needs("latents", "episode"),
    "intrinsics": _Needs("latents", "episode"),
    "prompt": _Needs("text_encoder"),
}


def _parse_image_size(name: str, value: Any) -> Size | str:
    return "native" if value == "native" else settings.picture_size(f"{name}, unless 'native',", value)


def _parse_reference(name: str, value: Any) -> str:
    """From text, a path, or an object that prints as STORE@ID, as a build's result does."""
    return text(name, str(value))


def _parse_intrinsics(name: str, value: Any) -> tuple[float, ...]:
    numbers = value.split(",") if isinstance(value, str) else value
    if not isinstance(numbers, list | tuple) or len(numbers) != 4:
        raise ConfigError(f"{name} must be four numbers, FX,FY,CX,CY, not {value!r}.")
    return tuple(real(0)(f"Each of {name}", number) for number in numbers)


def _parse_depth_unit(name: str, value: Any) -> float:
    """The metres that a depth value of 1 stands for, from a unit's name or a number."""
    unit = str(value).strip().lower()
    if unit in UNITS:
        return UNITS[unit]
    return real(1e-9, 1000)(f"{name}, unless m, cm or mm,", value)


def _parse_renames(name: str, value: Any) -> dict[str, str]:
    """New names by old ones, from OLD=NEW,OLD=NEW or a mapping."""
    pairs = value.items() if isinstance(value, Mapping) else [item.split("=") for item in names(name, value)]
    renames = {}
    for pair in pairs:
        if len(pair) != 2 or str(pair[0]).strip() in renames:
            raise ConfigError(f"{name} takes OLD=NEW, for each old name once, and not {'='.join(map(str, pair))!r}.")
        old, new = (text(name, side).strip() for side in pair)
        renames[old] = new
    return renames


def _parse_frame_step(name: str, value: Any) -> int | None:
    """A step of 1 becomes None, so that giving the default is the same as leaving it out."""
    step = integer(1, MAX_CHUNK)(name, value)
    return step if step > 1 else None


def _parse_tag(name: str, value: Any) -> str:
    return check_tag(text(name, value))


@dataclass(frozen=True)
class Recipe:
    """A build's settings, each explained by the help beside it. Make one with `Recipe.parse`, which checks them.

    `flagged(default, parser, placeholder, help)` declares a setting that is also a command-line flag. Where the default
    is None, the value that is used may depend on the source or the preset. `request.py` adds what --like and
    --append-to inherit, before the settings are parsed.
    """

    # Pictures.
    image_size: Size | Literal["native"] = flagged(
        (224, 224), _parse_image_size, "N|HxW|native", "The size of stored pictures. `native` keeps each camera's own."
    )
    resize: Resize = flagged_choice(
        "stretch",
        ("stretch", "pad", "crop"),
        "How a picture of another aspect ratio is fitted. `pad` centres it on black, and `crop` keeps its middle.",
    )
    codec: Codec = flagged_choice(
        "raw", CODECS, "How pictures are stored. `zstd` is lossless, and `jpeg` is lossy and far smaller."
    )
    jpeg_quality: int | None = flagged(
        None, integer(1, 100), "N", f"The quality of --codec jpeg, up to 100. Default: {_DEFAULT_JPEG.jpeg_quality}."
    )
    jpeg_chroma: str | None = flagged_choice(
        None,
        ("420", "444"),
        f"For --codec jpeg. 444 keeps colour at full size, and decodes slower. Default: {_DEFAULT_JPEG.jpeg_chroma}.",
    )

    # What is taken from each step.
    cameras: Names | None = flagged(
        None, names, "A,B", "The cameras to store, in order, or `none`. Default: the preset's, or every colour camera."
    )
    depth: Names = flagged((), names, "A,B", "Depth maps to store beside the pictures.")
    depth_unit: float | None = flagged(
        None, _parse_depth_unit, "m|cm|mm|METRES", "What a depth value of 1 means, if the source does not say."
    )
    action: Names | None = flagged(
        None, names, "COL,COL", "The columns that are joined into the action. Default: the preset's or the usual ones."
    )
    state: Names | None = flagged(
        None,
        names,
        "COL,COL",
        "The columns that are joined into the state, or `none`. Default: the preset's or the usual ones.",
    )
    instruction: str | None = flagged(
        None,
        text,
        "NAME",
        "The column, field or annotation that has the instruction, or `none`. Default: the preset's or the usual one.",
    )
    extra: Names = flagged((), names, "COL,COL", "More numeric columns to keep. A reward is always kept.")
    preset: str | None = flagged(
        None,
        text,
        "NAME",
        "Take the usual cameras, columns and filters of a known dataset. Other flags override them. "
        "Default: the preset that fits an Open-X dataset, and none for other formats.",
    )

    # Actions and statistics.
    chunk: int = flagged(16, integer(1, MAX_CHUNK), "N", "The steps in an action chunk.")
    normalize: Method | None = flagged_choice(
        None, METHODS, "How states and actions are normalized. Default: mean_std, or the method of --stats-from."
    )
    stats_from: str | None = flagged(
        None, _parse_reference, "REF", "Normalize with this version's statistics. Its unchanged shards are then reused."
    )

    # Merging, appending and correcting.
    append_to: str | None = flagged(
        None, _parse_reference, "REF", "Add the episodes to this version, with its statistics and its settings."
    )
    renumber: bool = flagged(False, boolean, None, "With --append-to, number the new episodes on from its last.")
    duplicates: str | None = flagged_choice(
        None, ("skip", "keep"), "What a merge or --renumber does with a repeated episode. Default: an error."
    )
    rename_camera: Mapping[str, str] = flagged(
        {}, _parse_renames, "OLD=NEW", "Rename a camera, so that the sources agree. It can be given several times."
    )
    rename_dimension: Mapping[str, str] = flagged(
        {}, _parse_renames, "OLD=NEW", "Rename a dimension of the state or the action, in the same way."
    )
    like: str | None = flagged(
        None, _parse_reference, "REF", "Take the settings that built this version. Other flags override them."
    )
    edits: Mapping[int, Edit] = flagged(
        {}, parse_edits, "FILE.csv", "Relabel, cut or drop episodes, by a table such as `info --episodes` prints."
    )
    trim_idle: bool = flagged(False, boolean, None, "Cut the steps at each episode's start and end that do not move.")

    # Which episodes are taken, and which are held out.
    episodes: Ranges | None = flagged(
        None, ranges, "RANGES", "Take only these episodes, as in 0:10,12. The range 0:10 stops before 10. Default: all."
    )
    exclude: Ranges | None = flagged(None, ranges, "RANGES", "Leave out these episodes.")
    where: str | None = flagged(None, text, "EXPR", "Keep an episode only if this SQL condition holds at some step.")
    val_ratio: float | None = flagged(
        None,
        real(0, 1),
        "RATIO",
        f"The fraction of episodes to hold out, if the source has no split of its own. Default: {VAL_RATIO}.",
    )
    val_episodes: Ranges | None = flagged(None, ranges, "RANGES", "Hold out exactly these episodes for validation.")

    # Damaged or unusual sources.
    on_bad_episode: str = flagged_choice(
        "fail", ("fail", "skip"), "Whether damaged episodes stop the build, with a list of them, or are left out."
    )
    allow_missing_video: bool = flagged(
        False, boolean, None, "Keep an episode that lacks a video file. That camera's pictures are black and masked."
    )
    spare_frames: str | None = flagged_choice(
        None, ("start", "end"), "Where the surplus is, if a video has more frames than its episode has steps."
    )
    keep_outliers: bool = flagged(False, boolean, None, "Accept values that lie so far out that they look like damage.")
    fps: float | None = flagged(None, real(0.001, 1e6), "RATE", "Steps per second, if the source does not say.")
    channel_order: str | None = flagged_choice(
        None, ("rgb", "bgr"), "The order of colours in the source's pictures. Default: that of the tool that wrote it."
    )
    row_order: str | None = flagged_choice(
        None,
        ("top-down", "bottom-up"),
        "The order of rows in the source's pictures. Default: that of the tool that wrote it.",
    )
    absent_chunks: str | None = flagged_choice(
        None, ("zeros",), "Read the unwritten parts of a Zarr or HDF5 array as zeros, and not as damage."
    )

    shard_mb: float = flagged(512.0, real(0.001, MAX_SHARD_MB), "MB", "A shard's size before compression.")

    # A layer: shards of video latents, beside those of the frames.
    latents: str | None = flagged_choice(
        None, ("clip", "episode"), "Add a layer of Wan VAE latents: of a short clip from each step, or of each episode."
    )
    vae: str | None = flagged(None, text, "FILE_OR_HUB_ID", "The weights of the VAE, of Wan 2.1 or 2.2.")
    latent_size: Size | None = flagged(
        None,
        settings.picture_size,
        "HxW",
        "The size of the frames that are encoded. Default: --image-size for clips, and 480x832 for episodes.",
    )
    latent_cameras: Names | None = flagged(None, names, "A,B", "The cameras to encode. Default: those of --cameras.")
    latent_stride: int | None = flagged(None, integer(1), "N", "The steps from one clip to the next. Default: 1.")
    latent_frame_step: int | None = flagged(
        None, _parse_frame_step, "N", "Take every Nth frame of an action chunk into its clip. Default: 1."
    )
    latent_dtype: str | None = flagged_choice(
        None, ("bfloat16", "float32"), "The type that the models run in. Default: bfloat16 if the hardware has it."
    )
    latent_tiling: bool = flagged(False, boolean, None, "Encode in tiles, which takes less memory.")
    max_frames: int | None = flagged(None, integer(1), "N", "Encode at most so many frames of each episode.")
    poses: str | None = flagged_choice(
        None, ("composed",), "Give an episode layer poses that are the sum of the actions, in place of measured ones."
    )
    intrinsics: tuple[float, ...] | None = flagged(
        None, _parse_intrinsics, "FX,FY,CX,CY", "The camera's intrinsics, in pixels of --latent-size."
    )
    text_encoder: str | None = flagged(None, text, "FILE_OR_HUB_ID", "Embed the instructions with these umT5 weights.")
    prompt: str | None = flagged(None, text, "TEXT", "Embed this text in place of every instruction.")
    no_frames: bool = flagged(False, boolean, None, "Write only the latents, and no pictures.")

    # How the build runs.
    tag: str | None = flagged(
        None,
        _parse_tag,
        "NAME",
        f"The tag to point at the new version. Default: {LATEST}, or none if it is built from STORE's own versions.",
    )
    dry_run: bool = flagged(False, boolean, None, "Estimate the size and the time, and write nothing.")
    workers: int | None = flagged(None, integer(1, 100_000), "N", "Tasks to run at a time. Default: about one a core.")
    gpus: int | None = flagged(None, integer(1, 10_000), "N", "How many GPUs encode latents. Default: all.")
    ray: str | None = flagged(None, text, "ADDRESS", "Run on this Ray cluster. `auto` finds one that is running.")

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Recipe":
        """Check settings, each by itself and against the others.

        Args:
            given: Values by field name, as text or as Python values. None keeps a default.

        Raises:
            ConfigError: A name is unknown, a value is wrong, or two settings do not go together.
        """
        settings.refuse_unknown("build setting", given, settings.keys(cls))
        recipe = settings.parse(cls, given, flag)
        if recipe.action == ():
            raise ConfigError("--action needs at least one column.")
        if recipe.depth and recipe.no_frames:
            raise ConfigError("--depth cannot go with --no-frames.")
        if recipe.append_to and recipe.stats_from:
            raise ConfigError("--append-to cannot go with --stats-from.")
        for key, needs in _NEEDS.items():
            if not getattr(recipe, key):
                continue
            other_value = getattr(recipe, needs.key)
            if needs.value and other_value != needs.value:
                raise ConfigError(f"{flag(key)} needs {flag(needs.key)} {needs.value}.")
            if not other_value:
                raise ConfigError(f"{flag(key)} needs {flag(needs.key)}.")
        return recipe

    def check_codec(self) -> None:
        """Refuse JPEG settings with another codec.

        `parse` cannot check this, since the codec may yet be inherited from the version that the build starts from.
        """
        for key in ("jpeg_quality", "jpeg_chroma"):
            if getattr(self, key) and self.codec != "jpeg":
                raise ConfigError(f"{flag(key)} needs --codec jpeg.")

    @property
    def ratio(self) -> float:
        """The fraction of episodes to hold out for validation: `val_ratio`, or its default."""
        return VAL_RATIO if self.val_ratio is None else self.val_ratio

    @property
    def jpeg(self) -> JpegSettings:
        """The JPEG settings, with their defaults filled in."""
        return JpegSettings.of(vars(self))
