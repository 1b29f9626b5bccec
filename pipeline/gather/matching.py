"""Making sources agree. Cameras and dimensions are matched by name, and never by position alone."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from roboshard.errors import ConfigError
from roboshard.pipeline.context import Context
from roboshard.pipeline.presets.transforms import Take
from roboshard.pipeline.schema import Schema

_SHOWN = 24  # names in a message

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Dimensions:
    """Those of one track of a source or a version."""

    owner: str
    names: tuple[str, ...]
    exempt: tuple[bool, ...]  # from normalization

    def reordered(self, order: Sequence[int]) -> "Dimensions":
        return Dimensions(self.owner, tuple(self.names[at] for at in order), tuple(self.exempt[at] for at in order))


def dimensions_of(context: Context, track: str, widths: Mapping[str, int]) -> Dimensions:
    """`widths` are those that the columns were found to have."""
    names: list[str] = []
    exempt: list[bool] = []
    for name in context.schema.vectors[track]:
        width, column = widths[name], context.description.columns.get(name)
        if column and column.width not in (None, width):
            found = f"{name} is declared with {column.width} values and has {width}"
            _log.warning("%s. All are kept.", found, extra={"kind": "declared width"})
        if column and len(column.names) == width:
            names += column.names
        else:
            names += [name] if width == 1 else [f"{name}[{place}]" for place in range(width)]
        own = column.exempt if column else ()
        exempt += [name in context.schema.unnormalized or place in own for place in range(width)]
    renamed = tuple(context.recipe.rename_dimension.get(name, name) for name in names)
    return Dimensions(context.location, renamed, tuple(exempt))


def _without_group(name: str) -> str:
    """Formats put one column in different groups: `observation.state[0]`, `obs/state[0]` and `state[0]`."""
    return re.sub(r"^(obs|observations?)[./]", "", name)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_SHOWN]) + f" and {len(names) - _SHOWN:,} more" * (len(names) > _SHOWN) or "none"


def mismatch(what: str, first: tuple[str, str], second: tuple[str, str], remedy: str) -> ConfigError:
    """Each side is its owner and what it has."""
    return ConfigError("\n".join((f"{what}:", *(f"  {owner}: {has}" for owner, has in (first, second)), remedy)))


def order_of(track: str, ours: Dimensions, wanted: Dimensions) -> tuple[int, ...]:
    """For each of the wanted dimensions, the position of ours with its name."""
    for spelling in (str, _without_group):
        our_names, their_names = list(map(spelling, ours.names)), list(map(spelling, wanted.names))
        if our_names == their_names:
            return tuple(range(len(our_names)))
        if sorted(our_names) == sorted(their_names) and len(set(our_names)) == len(our_names):
            return tuple(map(our_names.index, their_names))
    remedy = f"Pass --{track} to choose other columns." if track in ("state", "action") else "Leave it out of --extra."
    if len(ours.names) == len(wanted.names):
        pair = next((pair for pair in zip(ours.names, wanted.names, strict=True) if pair[0] not in wanted.names), None)
        remedy += f" If only names differ, pair each up: --rename-dimension '{'='.join(pair or ('OLD', 'NEW'))},...'."
    sides = ((side.owner, f"{_listed(side.names)} ({len(side.names)})") for side in (wanted, ours))
    raise mismatch(f"The {track} has other dimensions", next(sides), next(sides), remedy)


def camera_mismatch(first: tuple[str, Sequence[str]], second: tuple[str, Sequence[str]]) -> ConfigError:
    remedy = "Mend a name with --rename-camera OLD=NEW, or take those that all have with --cameras."
    return mismatch("The cameras differ", (first[0], _listed(first[1])), (second[0], _listed(second[1])), remedy)


def _action_rules(context: Context) -> str:
    """What a preset did to the action's values, which a robot has to undo."""
    takes = [each.record() for each in context.schema.transforms if isinstance(each, Take)]
    rules = {take["into"]: take["rule"] for take in (*context.description.taken, *takes) if take["rule"] != "as_is"}
    return ", ".join(f"{column} {rule}" for column, rule in sorted(rules.items())) or "as recorded"


def aligned(context: Context, first: Context) -> Context:
    """With its cameras and columns in the order of the first source's. Raises if the two cannot be merged."""
    ours, theirs = context.schema, first.schema
    cameras: dict[str, Any] = {}
    for kind in ("cameras", "depth", "latent_cameras"):
        own, wanted = getattr(ours, kind), getattr(theirs, kind)
        if own.keys() != wanted.keys():
            raise camera_mismatch((first.location, list(wanted)), (context.location, list(own)))
        cameras[kind] = {name: own[name] for name in wanted}
    _check_alike(context, first)
    units = dict(zip(ours.depth, ours.depth_units, strict=True))
    # Two arms' columns may name their dimensions alike, and then only the columns' names tell them apart.
    vectors = {
        track: theirs.vectors[track] if sorted(columns) == sorted(theirs.vectors.get(track, ())) else columns
        for track, columns in ours.vectors.items()
    }
    schema = replace(ours, **cameras, depth_units=tuple(units[name] for name in theirs.depth), vectors=vectors)
    return replace(context, schema=schema)


def _rate(schema: Schema) -> str:
    return f"{schema.fps:g} fps" if schema.fps else "it does not say"


def is_same_rate(first: float | None, second: float | None) -> bool:
    return abs(first / second - 1) <= 0.001 if first and second else first == second


def _check_alike(context: Context, first: Context) -> None:
    def refuse(what: str, theirs: str, ours: str, remedy: str) -> ConfigError:
        return mismatch(what, (first.location, theirs), (context.location, ours), remedy)

    apart = "Build them apart, and mix them in the loader."
    if not is_same_rate(first.schema.fps, context.schema.fps):
        remedy = apart if first.schema.fps and context.schema.fps else "Pass --fps."
        raise refuse("The rates differ", _rate(first.schema), _rate(context.schema), remedy)
    if _action_rules(first) != _action_rules(context):
        raise refuse("Presets change the actions in other ways", _action_rules(first), _action_rules(context), apart)
    if first.schema.pose_method != context.schema.pose_method:
        raise refuse("The poses differ", first.schema.pose_method, context.schema.pose_method, apart)
