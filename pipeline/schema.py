"""Working out exactly which cameras and columns a build takes from one source.

`resolve_schema` combines three things into a `Schema`: the recipe, which holds the user's settings; the preset, which
holds the usual choices for a known dataset; and the source's own defaults. They take precedence in that order.

A track is an array of a version with one row for each step, such as the state, the action or the reward. It is made by
joining one or more of the source's columns.
"""

import logging
from dataclasses import dataclass

from roboshard.errors import ConfigError, SourceError, suggest
from roboshard.format.manifest import NO_POSES
from roboshard.pipeline.cameras import choose_colour_cameras, choose_depth_cameras, rename_cameras, short_names
from roboshard.pipeline.presets import Preset, choose_preset, preset_name, presets_named
from roboshard.pipeline.presets.poses import POSES, Poses
from roboshard.pipeline.presets.transforms import Take, Transform
from roboshard.pipeline.presets.where import Where
from roboshard.pipeline.recipe import Names, Recipe
from roboshard.pipeline.sources import CameraInfo, Description
from roboshard.pipeline.sources.base import POSE_COLUMN, TRACKS

_FPS_TOLERANCE = 0.001  # two frame rates count as the same if they differ by no more than this fraction

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Schema:
    """What a build takes from one source.

    Attributes:
        cameras: The colour cameras to store, in order: each one's key in the source, by its name in the store.
        depth: The depth cameras to store, in the same form.
        depth_units: For each depth camera, the metres that a value of 1 stands for.
        track_columns: The columns that are joined into each track, by the track's name.
        instruction: The column with the instruction, or None for no instruction.
        is_instruction_chosen: Whether a flag or a preset named that column. If not, the build checks that the column
            holds real instructions.
        takes_every_camera: Whether neither a flag nor a preset named the cameras.
        transforms: The changes and filters that are applied to each episode's columns, in order.
        allow_missing_video: Whether an episode that lacks a camera's file is kept.
        fps: Steps a second, if that is known.
        unnormalized: The columns of the action that are never normalized.
        bgr: The keys of the cameras whose red and blue must be swapped.
        upside_down: The keys of the cameras whose rows must be reversed.
        latent_cameras: The cameras that a VAE encodes, in the same form as `cameras`.
        pose_method: How a layer of whole-episode latents gets its poses: "measured", "composed" or NO_POSES. It is
            empty if there is no such layer.
        preset: The name of the preset, whether it was asked for or recognized.
    """

    cameras: dict[str, str]
    depth: dict[str, str]
    depth_units: tuple[float, ...]
    track_columns: dict[str, Names]
    instruction: str | None
    is_instruction_chosen: bool
    takes_every_camera: bool
    transforms: tuple[Transform, ...]
    allow_missing_video: bool
    fps: float | None
    unnormalized: Names
    bgr: Names
    upside_down: Names
    latent_cameras: dict[str, str]
    pose_method: str
    preset: str | None

    @property
    def stored_cameras(self) -> dict[str, str]:
        """The colour cameras and then the depth cameras, which is the order of a sample's pictures."""
        return self.cameras | self.depth

    @property
    def camera_keys(self) -> list[str]:
        """The keys of all the cameras that are read: the stored ones, and then those that are only encoded."""
        return list(dict.fromkeys([*self.stored_cameras.values(), *self.latent_cameras.values()]))

    def camera_indices(self, cameras: dict[str, str]) -> tuple[int, ...]:
        """Return the position in `camera_keys` of each of these cameras, which are given as keys by name."""
        return tuple(self.camera_keys.index(key) for key in cameras.values())

    @property
    def source_columns(self) -> Names:
        """The columns that must be read from the source: all that are used, but for those that a transform makes."""
        to_read: list[str] = []
        made: set[str] = set()
        for transform in self.transforms:
            to_read += [name for name in transform.inputs if name not in made]
            made.update(transform.outputs)
        for names in self.track_columns.values():
            to_read += [name for name in names if name and name not in made]
        if self.instruction and self.instruction not in made:
            to_read.append(self.instruction)
        return tuple(dict.fromkeys(to_read))

    @property
    def source_action_columns(self) -> Names:
        """The source's own action columns that the action is made from, directly or through a transform."""
        action = self.track_columns["action"]
        names = list(action)
        for transform in self.transforms:
            if isinstance(transform, Take) and transform.into in action and transform.column.startswith("action"):
                names.append(transform.column)
        source_columns = self.source_columns
        return tuple(name for name in dict.fromkeys(names) if name in source_columns)


def resolve_schema(recipe: Recipe, description: Description) -> Schema:
    """Decide what a build takes from a source.

    Args:
        recipe: The build's settings.
        description: The cameras and columns that the source has.

    Raises:
        ConfigError: The recipe names something that the source lacks, or contradicts the source.
        SourceError: The source leaves something open that the recipe must settle, such as which column is the action.
    """
    preset = choose_preset(recipe, description)
    preset_bgr = preset.bgr_camera_keys(description)  # before renaming, since the preset knows the original names
    description = rename_cameras(description, recipe.rename_camera)

    transforms = preset.transforms + _where_filter(recipe, preset, description)
    numeric_columns = _numeric_columns(preset, description)
    track_columns = _choose_track_columns(recipe, preset, description, numeric_columns)

    camera_names = recipe.cameras
    if camera_names is None and preset.cameras is not None:
        camera_names = tuple(recipe.rename_camera.get(name, name) for name in preset.cameras)
    colour = choose_colour_cameras(camera_names, description, recipe.allow_missing_video)
    depth = choose_depth_cameras(recipe, description)
    # Colour and depth are named together, so that no two of them get the same name.
    names_and_keys = list(short_names(colour + depth, description).items())
    encoded = _choose_latent_cameras(recipe, description, colour)

    pose_method = ""
    if recipe.latents == "episode":
        poses = _pose_transform(recipe, preset, description, numeric_columns)
        pose_method = poses.method if poses else NO_POSES
        if poses:
            transforms += (poses,)
            track_columns[POSES] = (POSES,)

    return Schema(
        cameras={} if recipe.no_frames else dict(names_and_keys[: len(colour)]),
        depth=dict(names_and_keys[len(colour) :]),
        depth_units=tuple(camera.depth_unit or recipe.depth_unit or 0.0 for camera in depth),
        track_columns=track_columns,
        instruction=_choose_instruction(recipe, preset, description),
        is_instruction_chosen=bool(recipe.instruction or preset.instruction),
        takes_every_camera=camera_names is None,
        transforms=transforms,
        allow_missing_video=recipe.allow_missing_video,
        fps=_choose_fps(recipe, preset, description),
        unnormalized=preset.unnormalized,
        bgr=_bgr_cameras(recipe, preset_bgr, colour + encoded),
        upside_down=_upside_down_cameras(recipe, colour + depth + encoded),
        latent_cameras=short_names(encoded, description),
        pose_method=pose_method,
        preset=preset_name(preset) or recipe.preset,
    )


def instruction_column(name: str, description: Description) -> str | None:
    """Return the column to read for a value of --instruction, or None if the source has no text of that name."""
    if name in description.instructions:
        return description.instructions[name]
    is_text_column = name in description.columns and description.columns[name].is_text
    if is_text_column or name in description.instructions.values():
        return name
    return None


def is_same_fps(first: float | None, second: float | None) -> bool:
    """Return whether two frame rates are nearly equal. An unknown rate equals only another unknown one."""
    if first and second:
        return abs(first / second - 1) <= _FPS_TOLERANCE
    return first == second


def _where_filter(recipe: Recipe, preset: Preset, description: Description) -> tuple[Transform, ...]:
    """Return the transform for --where, if it is given. It may use the columns that the preset makes."""
    if not recipe.where:
        return ()
    known_columns = list(description.columns)
    for transform in preset.transforms:
        known_columns += transform.outputs
    where = Where(recipe.where)
    where.check(known_columns)
    return (where,)


def _numeric_columns(preset: Preset, description: Description) -> list[str]:
    """List the numeric columns that the source has or the preset makes."""
    names = [name for name, column in description.columns.items() if not column.is_text]
    for transform in preset.transforms:
        names += [name for name in transform.outputs if name != preset.instruction]
    return names


def _choose_track_columns(
    recipe: Recipe, preset: Preset, description: Description, numeric_columns: list[str]
) -> dict[str, Names]:
    state = _choose_columns("state", recipe.state, preset.state, description.state, numeric_columns)
    action = _choose_columns("action", recipe.action, preset.action, description.action, numeric_columns)
    if not action:
        if "action" in description.others:  # the source has an action, and says why it cannot be used
            raise SourceError(f"The action {description.others['action'].rstrip('.')}.")
        choices = ", ".join(numeric_columns)
        raise SourceError(f"No column is named like an action. Pass --action with some of: {choices}.")
    track_columns = {"state": state, "action": action}
    if description.reward:
        track_columns["reward"] = (description.reward,)
    for name in _find_numeric("--extra", recipe.extra, numeric_columns):
        if name in TRACKS and track_columns.get(name) != (name,):
            raise ConfigError(f"--extra cannot keep {name!r}: a track of that name is already taken.")
        track_columns[name] = (name,)
    return track_columns


def _choose_columns(
    track: str, from_recipe: Names | None, from_preset: Names | None, from_source: Names, numeric_columns: list[str]
) -> Names:
    """Choose the columns of the state or the action. Warn if they are the source's default, and that is a guess."""
    chosen = from_preset if from_recipe is None else from_recipe
    if chosen is not None:
        return _find_numeric(f"--{track}", chosen, numeric_columns)
    if len(from_source) > 1:
        _log.warning("The %s is joined from %s. Pass --%s to choose.", track, ", ".join(from_source), track)
    elif from_source:
        column = from_source[0]
        related = [name for name in numeric_columns if name.startswith(f"{column}.")]
        if related:
            _log.warning("The %s is %s alone. Pass --%s to add any of %s.", track, column, track, ", ".join(related))
    elif track == "state":
        _log.warning("No column is named like a state, so the state is empty. Pass --state to choose columns.")
    return from_source


def _find_numeric(flag: str, names: Names, numeric_columns: list[str]) -> Names:
    """Return the full names of the columns that a flag names. Raise if one is not a numeric column."""
    names = tuple(_full_name(name, numeric_columns) for name in names)
    for name in names:
        if name not in numeric_columns:
            raise ConfigError(f"{flag}: the dataset has no numeric column {name!r}. {suggest(name, numeric_columns)}")
    return names


def _full_name(name: str, known_columns: list[str]) -> str:
    """Complete the name of an observation that was given without its group, such as `eef_pos` for `obs/eef_pos`."""
    for prefix in ("", "obs/", "observations/", "observation/"):
        if prefix + name in known_columns:
            return prefix + name
    return name


def _choose_instruction(recipe: Recipe, preset: Preset, description: Description) -> str | None:
    name = recipe.instruction
    if name is None or name == preset.instruction:
        return preset.instruction or description.instruction
    text_columns = [key for key, column in description.columns.items() if column.is_text]
    column = instruction_column(_full_name(name, text_columns), description)
    if column is None and name.lower() != "none":
        choices = dict.fromkeys([*text_columns, *description.instructions])
        raise ConfigError(
            f"--instruction: the dataset has no text or task numbers in {name!r}. {suggest(name, choices)}"
        )
    return column


def _choose_fps(recipe: Recipe, preset: Preset, description: Description) -> float | None:
    if recipe.fps and description.fps and not is_same_fps(recipe.fps, description.fps):
        raise ConfigError(f"The dataset says that it has {description.fps:g} fps. --fps is for one that does not say.")
    return description.fps or recipe.fps or preset.fps


def _choose_latent_cameras(recipe: Recipe, description: Description, colour: list[CameraInfo]) -> list[CameraInfo]:
    cameras = colour if recipe.latents else []
    if recipe.latent_cameras is not None:
        cameras = choose_colour_cameras(recipe.latent_cameras, description, recipe.allow_missing_video)
    if recipe.latents and not cameras:
        raise ConfigError("--latents needs a camera. Pass --latent-cameras.")
    return cameras


def _distinct_keys(cameras: list[CameraInfo]) -> Names:
    return tuple(dict.fromkeys(camera.key for camera in cameras))


def _bgr_cameras(recipe: Recipe, from_preset: Names, cameras: list[CameraInfo]) -> Names:
    """Return the keys of the cameras whose red and blue must be swapped. --channel-order decides for all of them."""
    if recipe.channel_order:
        return _distinct_keys(cameras) if recipe.channel_order == "bgr" else ()
    for camera in cameras:
        if camera.is_bgr is None:
            problem = f"Nothing tells whether {camera.key} has red and blue swapped, as RGB that OpenCV encoded has"
            raise SourceError(f"{problem}. Look at one of its pictures, and pass --channel-order rgb or bgr.")
    keys = _distinct_keys([camera for camera in cameras if camera.is_bgr])
    if keys:
        _log.info("Swapping red and blue in %s, as its writer needs. --channel-order rgb does not.", ", ".join(keys))
    return from_preset + keys


def _upside_down_cameras(recipe: Recipe, cameras: list[CameraInfo]) -> Names:
    """Return the keys of the cameras whose rows must be reversed. --row-order decides for all of them."""
    if recipe.row_order:
        return _distinct_keys(cameras) if recipe.row_order == "bottom-up" else ()
    keys = _distinct_keys([camera for camera in cameras if camera.is_upside_down])
    if keys:
        _log.info("Flipping %s upright, as its writer needs. --row-order top-down does not.", ", ".join(keys))
    return keys


def _pose_transform(
    recipe: Recipe, preset: Preset, description: Description, numeric_columns: list[str]
) -> Poses | None:
    """Return the transform that gives the end effector's poses, or None if the source has no measured ones.

    Poses are summed from the actions only if --poses asks for it. Actions are commands, and often scaled, so their sum
    is not where the arm went.
    """
    earlier_presets = presets_named(description.preset)  # if the source is a version, those that it was built with
    if recipe.poses:
        return _composed_poses([preset, *earlier_presets], numeric_columns)
    if preset.pose and set(preset.pose.columns) <= set(numeric_columns):
        return Poses("measured", preset.pose.columns, preset.pose.rotation)
    if description.has_poses:
        return Poses("measured", (POSE_COLUMN,), "matrix")
    for earlier in earlier_presets:
        if earlier.pose:
            dimensions = _dimensions_in_state(earlier.pose.columns, description)
            if dimensions:
                return Poses("measured", ("state",), earlier.pose.rotation, dimensions)
    _log.info("No pose of the end effector is known to be measured here, so the layer has no extrinsic.")
    return None


def _composed_poses(presets: list[Preset], numeric_columns: list[str]) -> Poses:
    if not all(preset.turns_by_euler_angles for preset in presets):
        raise ConfigError(
            "--poses composed adds up angles about x, y and z, and this dataset's actions turn otherwise."
        )
    for columns in (("translation", "rotation"), ("action/world_vector", "action/rotation_delta")):
        if set(columns) <= set(numeric_columns):
            return Poses("composed", columns)
    raise ConfigError("--poses composed needs a preset's translation and rotation, or action/world_vector.")


def _dimensions_in_state(columns: Names, version: Description) -> tuple[int, ...]:
    """Find the dimensions of a version's state that came from these columns. Return () if any column is not in it."""
    column_of_dimension = [name.partition("[")[0] for name in version.columns["state"].names]  # "pose[2]" is of "pose"
    if not set(columns) <= set(column_of_dimension):
        return ()
    dimensions = []
    for column in columns:
        dimensions += [dimension for dimension, name in enumerate(column_of_dimension) if name == column]
    return tuple(dimensions)
