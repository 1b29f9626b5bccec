"""A build's settings. Flags, YAML keys and Python arguments are all these fields."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from roboshard.config import settings
from roboshard.config.settings import flag, flagged, flagged_choice
from roboshard.errors import ConfigError
from roboshard.format.codecs import CODECS, JpegSettings
from roboshard.format.manifest import MAX_CHUNK, Codec, Resize
from roboshard.pipeline.edits import Edit, parse_edits
from roboshard.store import check_tag
from roboshard.store.episode_ranges import Ranges
from roboshard.transforms.depth import UNITS
from roboshard.transforms.geometry import Size
from roboshard.transforms.normalization import METHODS, Method

Names = tuple[str, ...]

MAX_SHARD_MB = 2048
VAL_RATIO = 0.05
_NEEDS = {
    "latents": "vae",
    "depth_unit": "depth",
    **dict.fromkeys(("vae", "latent_size", "latent_cameras", "latent_tiling", "text_encoder", "no_frames"), "latents"),
    "gpus": "latents",
    "renumber": "append_to",
    "latent_dtype": "latents",
    **dict.fromkeys(("latent_stride", "latent_frame_step"), "latents clip"),
    **dict.fromkeys(("max_frames", "poses", "intrinsics"), "latents episode"),
    "prompt": "text_encoder",
}


def _image_size(name: str, value: Any) -> Size | str:
    return "native" if value == "native" else settings.picture_size(f"{name}, unless 'native',", value)


def _reference(name: str, value: Any) -> str:
    return settings.text(name, str(value))


def _intrinsics(name: str, value: Any) -> tuple[float, ...]:
    numbers = value.split(",") if isinstance(value, str) else value
    if not isinstance(numbers, list | tuple) or len(numbers) != 4:
        raise ConfigError(f"{name} must be four numbers, FX,FY,CX,CY, not {value!r}.")
    return tuple(settings.real(0)(f"Each of {name}", number) for number in numbers)


def _depth_unit(name: str, value: Any) -> float:
    return UNITS.get(str(value).strip().lower()) or settings.real(1e-9, 1000)(f"{name}, unless m, cm or mm,", value)


def _renames(name: str, value: Any) -> dict[str, str]:
    """New names by old ones, from OLD=NEW,OLD=NEW or a mapping."""
    pairs = value.items() if isinstance(value, Mapping) else [each.split("=") for each in settings.names(name, value)]
    renames = {}
    for pair in pairs:
        if len(pair) != 2 or str(pair[0]).strip() in renames:
            raise ConfigError(f"{name} takes OLD=NEW, for each old name once, and not {'='.join(map(str, pair))!r}.")
        old, new = (settings.text(name, side).strip() for side in pair)
        renames[old] = new
    return renames


def _frame_step(name: str, value: Any) -> int | None:
    step = settings.integer(1, MAX_CHUNK)(name, value)
    return step if step > 1 else None


def _tag(name: str, value: Any) -> str:
    return check_tag(settings.text(name, value))


@dataclass(frozen=True)
class Recipe:
    """None stands for a default that depends on the source or the preset."""

    image_size: Size | Literal["native"] = flagged((224, 224), _image_size, "224|HxW|native", "the stored size")
    resize: Resize = flagged_choice("stretch", ("stretch", "pad", "crop"), "how to meet another aspect ratio")
    codec: Codec = flagged_choice("raw", CODECS, "how pictures are stored; jpeg is lossy")
    jpeg_quality: int | None = flagged(None, settings.integer(1, 100), "95", "for --codec jpeg")
    jpeg_chroma: str | None = flagged_choice(None, ("420", "444"), "for --codec jpeg; 444 keeps colour at full size")
    cameras: Names | None = flagged(None, settings.names, "A,B", "in order, or none; default: every RGB camera")
    depth: Names = flagged((), settings.names, "A,B", "depth maps to store beside the pictures")
    depth_unit: float | None = flagged(None, _depth_unit, "m|cm|mm", "or metres a value, where the source does not say")
    action: Names | None = flagged(None, settings.names, "COL,COL", "the columns that are joined into the action")
    state: Names | None = flagged(None, settings.names, "COL,COL", "the columns joined into the state, or none")
    instruction: str | None = flagged(None, settings.text, "COL", "a column, field or annotation, or none")
    extra: Names = flagged((), settings.names, "COL,COL", "more numeric columns to keep in the tracks")
    preset: str | None = flagged(None, settings.text, "NAME", "the usual choices for a known dataset, or none")
    chunk: int = flagged(16, settings.integer(1, MAX_CHUNK), "16", "steps in an action chunk")
    normalize: Method | None = flagged_choice(None, METHODS, "default: mean_std, or the method of --stats-from")
    stats_from: str | None = flagged(None, _reference, "REF", "apply this version's statistics")
    append_to: str | None = flagged(None, _reference, "REF", "add the episodes to this version, with its statistics")
    renumber: bool = flagged(False, settings.boolean, None, "number the episodes on from that version's last")
    duplicates: str | None = flagged_choice(None, ("skip", "keep"), "episodes that are there already; default: stop")
    rename_camera: Mapping[str, str] = flagged({}, _renames, "OLD=NEW", "so that the sources' names agree")
    rename_dimension: Mapping[str, str] = flagged({}, _renames, "OLD=NEW", "likewise, in the state and the action")
    like: str | None = flagged(None, _reference, "REF", "take this version's recipe; other flags override it")
    edits: Mapping[int, Edit] = flagged({}, parse_edits, "FILE.csv", "new instructions, ranges, and episodes to drop")
    trim_idle: bool = flagged(False, settings.boolean, None, "cut each episode's still start and end")
    episodes: Ranges | None = flagged(None, settings.ranges, "0:10,12", "take only these; 0:10 stops before 10")
    exclude: Ranges | None = flagged(None, settings.ranges, "3,7", "leave these episodes out")
    where: str | None = flagged(None, settings.text, "EXPR", "keep episodes where this SQL condition holds at a step")
    val_ratio: float | None = flagged(None, settings.real(0, 1), "0.05", "the share of episodes to hold out")
    val_episodes: Ranges | None = flagged(None, settings.ranges, "52:74", "hold out exactly these episodes")
    on_bad_episode: str = flagged_choice(
        "fail", ("fail", "skip"), "list the bad episodes and stop, or go on without them"
    )
    allow_missing_video: bool = flagged(False, settings.boolean, None, "keep such episodes, with the picture masked")
    spare_frames: str | None = flagged_choice(None, ("start", "end"), "where a clip has frames without a row")
    keep_outliers: bool = flagged(False, settings.boolean, None, "take values that are far out for real ones")
    fps: float | None = flagged(None, settings.real(0.001, 1e6), "30", "steps a second, where the source does not say")
    channel_order: str | None = flagged_choice(None, ("rgb", "bgr"), "of the source's pictures; default: its writer's")
    row_order: str | None = flagged_choice(None, ("top-down", "bottom-up"), "likewise")
    absent_chunks: str | None = flagged_choice(None, ("zeros",), "what a Zarr or HDF5 array's unwritten parts are")
    shard_mb: float = flagged(512.0, settings.real(0.001, MAX_SHARD_MB), "512", "a shard's size before compression")
    latents: str | None = flagged_choice(None, ("clip", "episode"), "add a layer of Wan VAE latents")
    vae: str | None = flagged(None, settings.text, "FILE_OR_HUB_ID", "the Wan 2.1 or 2.2 VAE's weights")
    latent_size: Size | None = flagged(
        None, settings.picture_size, "HxW", "default: 480x832, or --image-size for clips"
    )
    latent_cameras: Names | None = flagged(None, settings.names, "A,B", "default: those of --cameras")
    latent_stride: int | None = flagged(None, settings.integer(1), "1", "steps from one clip to the next")
    latent_frame_step: int | None = flagged(None, _frame_step, "1", "take every Nth frame of a chunk into its clip")
    latent_dtype: str | None = flagged_choice(None, ("bfloat16", "float32"), "that the models run in")
    latent_tiling: bool = flagged(False, settings.boolean, None, "encode in tiles, for less memory")
    max_frames: int | None = flagged(None, settings.integer(1), "N", "cut the episodes of an episode layer")
    poses: str | None = flagged_choice(None, ("composed",), "sum the actions, where no pose was measured")
    intrinsics: tuple[float, ...] | None = flagged(None, _intrinsics, "FX,FY,CX,CY", "in pixels of --latent-size")
    text_encoder: str | None = flagged(None, settings.text, "FILE_OR_HUB_ID", "embed instructions with this umT5")
    prompt: str | None = flagged(None, settings.text, "TEXT", "embed this in place of the instructions")
    no_frames: bool = flagged(False, settings.boolean, None, "write the layer alone")
    tag: str | None = flagged(None, _tag, "latest", "the tag to point at the new version")
    dry_run: bool = flagged(False, settings.boolean, None, "estimate size and time, and write nothing")
    workers: int | None = flagged(None, settings.integer(1, 100_000), "N", "tasks at a time; default: one a core")
    gpus: int | None = flagged(None, settings.integer(1, 10_000), "N", "for latents; a Ray cluster is asked for them")
    ray: str | None = flagged(None, settings.text, "ADDRESS", "run on this Ray cluster; auto finds a running one")

    @property
    def ratio(self) -> float:
        """The share of episodes to hold out."""
        return VAL_RATIO if self.val_ratio is None else self.val_ratio

    def check_codec(self) -> None:
        """For a recipe that is complete, since its codec may come from the version that it builds on."""
        for key in ("jpeg_quality", "jpeg_chroma"):
            if getattr(self, key) and self.codec != "jpeg":
                raise ConfigError(f"{flag(key)} needs --codec jpeg.")

    @property
    def jpeg(self) -> JpegSettings:
        return JpegSettings.of(vars(self))

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Recipe":
        settings.refuse_unknown("build setting", given, settings.keys(cls))
        recipe = settings.parse(cls, given, flag)
        if recipe.action == ():
            raise ConfigError("--action needs at least one column.")
        if recipe.depth and recipe.no_frames:
            raise ConfigError("--depth cannot go with --no-frames.")
        if recipe.append_to and recipe.stats_from:
            raise ConfigError("--append-to cannot go with --stats-from.")
        for key, needed in _NEEDS.items():
            other, _, value = needed.partition(" ")
            if getattr(recipe, key) and not (getattr(recipe, other) == value if value else getattr(recipe, other)):
                raise ConfigError(f"{flag(key)} needs {flag(needed)}.")
        return recipe
