"""A recipe held against a source: exactly which cameras and columns a build takes."""

import logging
from dataclasses import dataclass

from roboshard.errors import ConfigError, SourceError, suggest
from roboshard.format.manifest import NO_POSES
from roboshard.pipeline.cameras import colour_cameras, depth_cameras, renamed, short_names
from roboshard.pipeline.presets import Preset, choose_preset, name_of, presets_named
from roboshard.pipeline.presets.poses import POSES, Poses
from roboshard.pipeline.presets.transforms import Take, Transform
from roboshard.pipeline.presets.where import Where
from roboshard.pipeline.recipe import Names, Recipe
from roboshard.pipeline.sources import CameraInfo, Description
from roboshard.pipeline.sources.base import POSE_COLUMN, TRACKS

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Schema:
    cameras: dict[str, str]  # the source's key by our name, in order
    depth: dict[str, str]  # likewise
    depth_units: tuple[float, ...]  # the metres in a value of 1, for each of those
    vectors: dict[str, Names]  # the columns that are joined into each track
    instruction: str | None  # the column to read
    is_instruction_chosen: bool  # by a flag or a preset, and so not to be doubted
    takes_every_camera: bool
    transforms: tuple[Transform, ...]
    allow_missing_video: bool
    fps: float | None
    unnormalized: Names  # columns of the action
    bgr: Names  # cameras' keys
    upside_down: Names
    latent_cameras: dict[str, str]
    pose_method: str  # empty without an episode layer
    preset: str | None  # its name, also if it was recognized

    @property
    def stored(self) -> dict[str, str]:
        """The cameras and the depth maps, in the order of a version's fields."""
        return self.cameras | self.depth

    @property
    def recorded_action(self) -> Names:
        """The source's own columns of actions that the action is made from."""
        takes = [each for each in self.transforms if isinstance(each, Take) and each.into in self.vectors["action"]]
        taken = (each.column for each in takes if each.column.startswith("action"))
        return tuple(name for name in dict.fromkeys((*self.vectors["action"], *taken)) if name in self.columns)

    @property
    def keys(self) -> list[str]:
        """Every camera that is read, in the order of an episode's footage."""
        return list(dict.fromkeys([*self.stored.values(), *self.latent_cameras.values()]))

    def places(self, cameras: dict[str, str]) -> tuple[int, ...]:
        return tuple(map(self.keys.index, cameras.values()))

    @property
    def columns(self) -> Names:
        """What must be read from the source."""
        needed: list[str] = []
        made: set[str] = set()
        for transform in self.transforms:
            needed += [name for name in transform.needs if name not in made]
            made.update(transform.gives)
        used = [name for names in self.vectors.values() for name in names] + [self.instruction or ""]
        return tuple(dict.fromkeys(needed + [name for name in used if name and name not in made]))


def resolve(recipe: Recipe, source: Description) -> Schema:
    preset = choose_preset(recipe, source)
    bgr = preset.reversed_cameras(source)
    preset_cameras = preset.cameras and tuple(recipe.rename_camera.get(name, name) for name in preset.cameras)
    source = renamed(source, recipe.rename_camera)
    transforms = preset.transforms
    numeric = [name for name, column in source.columns.items() if not column.is_text]
    known = list(source.columns)
    for transform in transforms:
        known += transform.gives
        numeric += [name for name in transform.gives if name != preset.instruction]
    if recipe.where:
        where = Where(recipe.where)
        where.check(known)
        transforms = (*transforms, where)

    vectors = {
        "state": _vector("state", recipe.state, preset.state, source.state, numeric),
        "action": _vector("action", recipe.action, preset.action, source.action, numeric),
    }
    if not vectors["action"]:
        if "action" in source.others:
            raise SourceError(f"The action {source.others['action'].rstrip('.')}.")
        raise SourceError(f"No column is named like an action. Pass --action with some of: {', '.join(numeric)}.")
    if source.reward:
        vectors["reward"] = (source.reward,)
    for name in _numeric("--extra", recipe.extra, numeric):
        if name in TRACKS and vectors.get(name) != (name,):
            raise ConfigError(f"--extra cannot keep {name!r}: a track of that name is already taken.")
        vectors[name] = (name,)
    wanted = preset_cameras if recipe.cameras is None else recipe.cameras
    colour = colour_cameras(wanted, source, recipe.allow_missing_video)
    depth = depth_cameras(recipe, source)
    names = list(short_names(colour + depth, source).items())
    cameras = dict(names[: len(colour)])
    encoded = colour if recipe.latents else []
    if recipe.latent_cameras is not None:
        encoded = colour_cameras(recipe.latent_cameras, source, recipe.allow_missing_video)
    if recipe.latents and not encoded:
        raise ConfigError("--latents needs a camera. Pass --latent-cameras.")
    poses = _poses(preset, source, numeric, recipe.poses) if recipe.latents == "episode" else None
    if poses:
        transforms, vectors[POSES] = (*transforms, poses), (POSES,)
    return Schema(
        cameras={} if recipe.no_frames else cameras,
        depth=dict(names[len(colour) :]),
        depth_units=tuple(camera.depth_unit or recipe.depth_unit or 0.0 for camera in depth),
        vectors=vectors,
        instruction=_instruction(recipe, preset, source),
        is_instruction_chosen=bool(recipe.instruction or preset.instruction),
        takes_every_camera=wanted is None,
        transforms=transforms,
        allow_missing_video=recipe.allow_missing_video,
        fps=_fps(recipe, source) or preset.fps,
        unnormalized=preset.unnormalized,
        bgr=_reversed(recipe, bgr, colour + encoded),
        upside_down=_upside_down(recipe, colour + depth + encoded),
        latent_cameras=short_names(encoded, source),
        pose_method=poses.method if poses else NO_POSES if recipe.latents == "episode" else "",
        preset=name_of(preset) or recipe.preset,
    )


def instruction_column(name: str, source: Description) -> str | None:
    """What to read for a name that --instruction takes, or None if the source has no such thing."""
    if name in source.instructions:
        return source.instructions[name]
    is_text = name in source.columns and source.columns[name].is_text
    return name if is_text or name in source.instructions.values() else None


def _instruction(recipe: Recipe, preset: Preset, source: Description) -> str | None:
    name = recipe.instruction
    if name is None or name == preset.instruction:
        return preset.instruction or source.instruction
    texts = [key for key, column in source.columns.items() if column.is_text]
    column = instruction_column(_in_full(name, texts), source)
    if column is None and name.lower() != "none":
        choices = dict.fromkeys([*texts, *source.instructions])
        raise ConfigError(
            f"--instruction: the dataset has no text or task numbers in {name!r}. {suggest(name, choices)}"
        )
    return column


def _fps(recipe: Recipe, source: Description) -> float | None:
    if recipe.fps and source.fps and abs(recipe.fps / source.fps - 1) > 0.001:
        raise ConfigError(f"The dataset says that it has {source.fps:g} fps. --fps is for one that does not say.")
    return source.fps or recipe.fps


def _reversed(recipe: Recipe, by_preset: Names, cameras: list[CameraInfo]) -> Names:
    if recipe.channel_order:
        return tuple(dict.fromkeys(camera.key for camera in cameras if recipe.channel_order == "bgr"))
    if unknown := [camera.key for camera in cameras if camera.is_bgr is None]:
        found = f"Nothing tells whether {unknown[0]} has red and blue swapped, as RGB that OpenCV encoded has"
        raise SourceError(f"{found}. Look at one of its pictures, and pass --channel-order rgb or bgr.")
    if own := tuple(dict.fromkeys(camera.key for camera in cameras if camera.is_bgr)):
        _log.info("Swapping red and blue in %s, as its writer needs. --channel-order rgb does not.", ", ".join(own))
    return by_preset + own


def _upside_down(recipe: Recipe, cameras: list[CameraInfo]) -> Names:
    if recipe.row_order:
        return tuple(dict.fromkeys(camera.key for camera in cameras if recipe.row_order == "bottom-up"))
    if own := tuple(dict.fromkeys(camera.key for camera in cameras if camera.is_upside_down)):
        _log.info("Flipping %s upright, as its writer needs. --row-order top-down does not.", ", ".join(own))
    return own


def _poses(preset: Preset, source: Description, numeric: list[str], asked: str | None) -> Poses | None:
    """Actions are commands, often scaled, and their sum is not where the arm went. So it must be asked for."""
    if asked and not all(each.turns_by_euler_angles for each in (preset, *presets_named(source.preset))):
        raise ConfigError(
            "--poses composed adds up angles about x, y and z, and this dataset's actions turn otherwise."
        )
    if asked:
        for changes in (("translation", "rotation"), ("action/world_vector", "action/rotation_delta")):
            if set(changes) <= set(numeric):
                return Poses("composed", changes)
        raise ConfigError("--poses composed needs a preset's translation and rotation, or action/world_vector.")
    if preset.pose and set(preset.pose[0]) <= set(numeric):
        return Poses("measured", *preset.pose)
    if source.has_poses:
        return Poses("measured", (POSE_COLUMN,), "matrix")
    for earlier in presets_named(source.preset):
        if earlier.pose and (dimensions := _in_state(earlier.pose[0], source)):
            return Poses("measured", ("state",), earlier.pose[1], dimensions)
    _log.info("No pose of the end effector is known to be measured here, so the layer has no extrinsic.")
    return None


def _in_state(columns: Names, version: Description) -> tuple[int, ...]:
    """Where a version's state has these columns of its recording, or nothing if it lacks any."""
    owners = [name.partition("[")[0] for name in version.columns["state"].names]
    places = tuple(place for column in columns for place, owner in enumerate(owners) if owner == column)
    return places if set(columns) <= set(owners) else ()


def _in_full(name: str, known: list[str]) -> str:
    """An observation can be named without its group: `eef_pos` for `obs/eef_pos`."""
    paths = (name, *(f"{group}/{name}" for group in ("obs", "observations", "observation")))
    return next((path for path in paths if path in known), name)


def _numeric(flag: str, names: Names, numeric: list[str]) -> Names:
    names = tuple(_in_full(name, numeric) for name in names)
    for name in names:
        if name not in numeric:
            raise ConfigError(f"{flag}: the dataset has no numeric column {name!r}. {suggest(name, numeric)}")
    return names


def _vector(track: str, given: Names | None, preset: Names | None, usual: Names, numeric: list[str]) -> Names:
    chosen = preset if given is None else given
    if chosen is not None:
        return _numeric(f"--{track}", chosen, numeric)
    if len(usual) > 1:
        _log.warning("The %s is joined from %s. Pass --%s to choose.", track, ", ".join(usual), track)
    elif not usual and track == "state":
        _log.warning("No column is named like a state, so the state is empty. Pass --state to choose columns.")
    elif usual and (others := [name for name in numeric if name.startswith(f"{usual[0]}.")]):
        _log.warning("The %s is %s alone. Pass --%s to add any of %s.", track, usual[0], track, ", ".join(others))
    return usual
