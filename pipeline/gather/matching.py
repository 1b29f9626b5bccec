"""Checking that the sources of a merge or an append agree, and putting their cameras and dimensions in one order.

A dimension is one value of a step's state, action or other track. Cameras and dimensions are matched by name, and never
by position alone.
"""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roboshard.errors import ConfigError
from roboshard.pipeline.context import Context
from roboshard.pipeline.inventory import list_names
from roboshard.pipeline.presets.transforms import Take
from roboshard.pipeline.schema import is_same_fps

_MAX_LISTED_NAMES = 24  # in a message

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Dimensions:
    """The dimensions of one track, such as the action, in a source or a version.

    Attributes:
        location: That source or version, for messages.
        names: The name of each dimension.
        exempt: For each dimension, whether it is left unnormalized.
    """

    location: str
    names: tuple[str, ...]
    exempt: tuple[bool, ...]


def track_dimensions(context: Context, track: str, widths: Mapping[str, int]) -> Dimensions:
    """Name the dimensions of a source's track, and apply --rename-dimension.

    Where the source gives no names, they are `column[0]`, `column[1]` and so on, or `column` if there is only one.

    Args:
        context: The source.
        track: The track's name.
        widths: The width that each column has in the data, which may differ from the declared one.
    """
    names: list[str] = []
    exempt: list[bool] = []
    for column_name in context.schema.track_columns[track]:
        width = widths[column_name]
        column = context.description.columns.get(column_name)  # None for a column that a preset makes
        if column and column.width not in (None, width):
            problem = f"{column_name} is declared with {column.width} values and has {width}"
            _log.warning("%s. All are kept.", problem, extra={"kind": "declared width"})
        if column and len(column.names) == width:
            names += column.names
        elif width == 1:
            names.append(column_name)
        else:
            names += [f"{column_name}[{index}]" for index in range(width)]
        is_column_exempt = column_name in context.schema.unnormalized
        exempt_indices = column.exempt if column else ()
        exempt += [is_column_exempt or index in exempt_indices for index in range(width)]
    renamed = tuple(context.recipe.rename_dimension.get(name, name) for name in names)
    return Dimensions(context.location, renamed, tuple(exempt))


def dimension_order(track: str, current: Dimensions, wanted: Dimensions) -> tuple[int, ...]:
    """Return, for each dimension in `wanted`, the position in `current` of the dimension with the same name.

    Raises:
        ConfigError: The two do not have the same names.
    """
    order = _order_of_names(current.names, wanted.names)
    if order is None:
        order = _order_of_names(_without_groups(current.names), _without_groups(wanted.names))
    if order is None:
        raise _dimension_mismatch_error(track, current, wanted)
    return order


def align_with_first(context: Context, first: Context) -> Context:
    """Return a source's context with its cameras and columns in the order of the build's first source.

    Raises:
        ConfigError: The two differ in their cameras, frame rate, action rules or poses, and so cannot be merged.
    """
    schema = context.schema
    ordered_cameras: dict[str, Any] = {}
    for kind in ("cameras", "depth", "latent_cameras"):
        keys_by_name = getattr(schema, kind)
        wanted_names = list(getattr(first.schema, kind))
        if set(keys_by_name) != set(wanted_names):
            raise camera_mismatch_error((first.location, wanted_names), (context.location, list(keys_by_name)))
        ordered_cameras[kind] = {name: keys_by_name[name] for name in wanted_names}
    _check_mergeable(context, first)

    unit_by_camera = dict(zip(schema.depth, schema.depth_units, strict=True))
    depth_units = tuple(unit_by_camera[name] for name in first.schema.depth)
    # The columns of two arms may have the same dimension names. Only the columns' own names then tell them apart, so
    # where both sources have the same columns, these are joined in the same order.
    track_columns = dict(schema.track_columns)
    for track, columns in first.schema.track_columns.items():
        if track in track_columns and sorted(track_columns[track]) == sorted(columns):
            track_columns[track] = columns
    schema = replace(schema, **ordered_cameras, depth_units=depth_units, track_columns=track_columns)
    return replace(context, schema=schema)


def camera_mismatch_error(first: tuple[str, Sequence[str]], second: tuple[str, Sequence[str]]) -> ConfigError:
    """Make the error for two sources with different cameras. Each argument is (its location, its cameras' names)."""
    sides = [(location, _list_names(names)) for location, names in (first, second)]
    remedy = "Mend a name with --rename-camera OLD=NEW, or take those that all have with --cameras."
    return _mismatch_error("The cameras differ", sides, remedy)


def _order_of_names(current: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[int, ...] | None:
    if current == wanted:
        return tuple(range(len(current)))
    has_repeats = len(set(current)) < len(current)
    if has_repeats or sorted(current) != sorted(wanted):
        return None
    return tuple(current.index(name) for name in wanted)


def _without_groups(names: tuple[str, ...]) -> tuple[str, ...]:
    """Make `observation.state[0]` and `obs/state[0]`, which are the same thing in two formats, both `state[0]`."""
    return tuple(re.sub(r"^(obs|observations?)[./]", "", name) for name in names)


def _check_mergeable(context: Context, first: Context) -> None:
    both = (first, context)
    build_apart = "Build them apart, and mix them in the loader."
    if not is_same_fps(first.schema.fps, context.schema.fps):
        sides = [(side.location, _describe_fps(side.schema.fps)) for side in both]
        remedy = build_apart if first.schema.fps and context.schema.fps else "Pass --fps."
        raise _mismatch_error("The rates differ", sides, remedy)
    if _describe_action_rules(first) != _describe_action_rules(context):
        sides = [(side.location, _describe_action_rules(side)) for side in both]
        raise _mismatch_error("Presets change the actions in other ways", sides, build_apart)
    if first.schema.pose_method != context.schema.pose_method:
        sides = [(side.location, side.schema.pose_method) for side in both]
        raise _mismatch_error("The poses differ", sides, build_apart)


def _describe_fps(fps: float | None) -> str:
    return f"{fps:g} fps" if fps else "it does not say"


def _describe_action_rules(context: Context) -> str:
    """Say how a preset changes the action's values, which a robot has to undo, such as "gripper inverted"."""
    takes = list(context.description.taken)  # if the source is a version, those of the build that made it
    takes += [transform.record() for transform in context.schema.transforms if isinstance(transform, Take)]
    rules = {take["into"]: take["rule"] for take in takes if take["rule"] != "as_is"}
    return ", ".join(f"{column} {rule}" for column, rule in sorted(rules.items())) or "as recorded"


def _list_names(names: Sequence[str]) -> str:
    return list_names(names, _MAX_LISTED_NAMES) or "none"


def _dimension_mismatch_error(track: str, current: Dimensions, wanted: Dimensions) -> ConfigError:
    remedy = f"Pass --{track} to choose other columns." if track in ("state", "action") else "Leave it out of --extra."
    if len(current.names) == len(wanted.names):
        pairs = zip(current.names, wanted.names, strict=True)
        renames = [f"{old}={new}" for old, new in pairs if old not in wanted.names]
        example = renames[0] if renames else "OLD=NEW"
        remedy += f" If only names differ, pair each up: --rename-dimension '{example},...'."
    sides = [(side.location, f"{_list_names(side.names)} ({len(side.names)})") for side in (wanted, current)]
    return _mismatch_error(f"The {track} has other dimensions", sides, remedy)


def _mismatch_error(problem: str, sides: list[tuple[str, str]], remedy: str) -> ConfigError:
    """Make an error with a line for each side, which is given as (its location, what it has)."""
    lines = [f"  {location}: {content}" for location, content in sides]
    return ConfigError("\n".join([f"{problem}:", *lines, remedy]))
