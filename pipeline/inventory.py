"""The inventory of a source: a list of every camera, column and other array in it, and of what the build does with it.

Each item either has a use, or a reason why it is left out and the flag that would take it. A build logs a summary of
the inventory. A dry run and `roboshard doctor` print all of it.
"""

import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from roboshard.format.manifest import MAX_WIDTH
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.schema import Schema
from roboshard.pipeline.sources import CameraInfo, Column, Description

# These columns only number or delimit the steps, so nobody misses them in a build.
_BOOKKEEPING = ("episode_index", "frame_index", "timestamp", "index", "length", "is_first", "is_last", "is_terminal")
_MAX_NAMES_IN_SUMMARY = 8
_MAX_PADDED_WIDTH = 60  # characters in a column of the table

_log = logging.getLogger("roboshard")


@dataclass(frozen=True)
class Item:
    """One camera, column or other array of a source.

    Attributes:
        name: Its name in the source.
        kind: "pictures", "numbers", "text" or "other".
        use: What the build uses it for. It is empty if the item is left out.
        reason: Why it is left out, as the rest of a sentence that begins with its name.
        flag: The flag that would take it, if there is one.
    """

    name: str
    kind: str
    use: str = ""
    reason: str = ""
    flag: str = ""


def take_inventory(description: Description, schema: Schema, recipe: Recipe) -> tuple[Item, ...]:
    """List everything in a source, cameras first.

    Args:
        description: What the source has.
        schema: What the build takes from it.
        recipe: The build's settings, which show why a camera was not chosen.
    """
    uses = _uses_by_name(description, schema)
    cameras = {camera.key: camera for camera in description.cameras}
    items = []
    for name in dict.fromkeys([*cameras, *description.columns, *description.others]):
        camera = cameras.get(name)
        column = description.columns.get(name)
        if name in uses:
            use = ", ".join(dict.fromkeys(uses[name]))
            items.append(Item(name, _kind(camera, column), use))
        elif camera:
            items.append(_unused_camera(camera, column, recipe))
        elif column:
            items.append(_unused_column(name, column))
        else:
            items.append(_unused_other(name, description))
    return tuple(items)


def warn_about_unused_data(items: Sequence[Item]) -> None:
    """Log a warning for each array that cannot be read, and each camera that is left out without the user asking."""
    for item in items:
        is_camera = item.kind == "pictures"
        is_unreadable = item.reason.startswith("cannot be read")
        is_left_out_by_flag = item.reason.startswith("is not chosen by --")
        if item.reason and (is_camera or is_unreadable) and not is_left_out_by_flag:
            reason = item.reason.rstrip(".")
            remedy = f" {item.flag} takes it." if item.flag else ""
            kind = "unused camera" if is_camera else "unused array"  # `roboshard doctor` groups warnings by this
            _log.warning("%s %s, so it is left out.%s", item.name, reason, remedy, extra={"kind": kind})


def log_summary(items: Sequence[Item], schema: Schema) -> None:
    """Log one line about what a build takes from a source, and one about what it leaves out."""
    names_by_role = {
        "cameras": list(schema.cameras),
        "depth": list(schema.depth),
        "state": list(schema.track_columns["state"]),
        "action": list(schema.track_columns["action"]),
        "instruction": [schema.instruction] if schema.instruction else [],
    }
    taken = [f"{role}: {list_names(names)}" for role, names in names_by_role.items() if names]
    _log.info("Taking %s.", "; ".join(taken))
    left_out = [item.name for item in items if not item.use and item.name not in (*_BOOKKEEPING, "tasks")]
    if left_out:
        _log.info("Left out: %s. --dry-run gives the reasons, and the flags that take them.", list_names(left_out))


def table(items: Sequence[Item]) -> Iterator[str]:
    """Yield the lines of a table with a heading and one row for each item."""
    rows = [("in the source", "holds", "use")]
    for item in items:
        use = item.use
        if not use:
            use = f"left out: it {item.reason.rstrip('.')}"
            if item.flag:
                use += f" ({item.flag} takes it)"
        rows.append((_on_one_line(item.name), item.kind, _on_one_line(use)))
    name_width = min(_MAX_PADDED_WIDTH, max(len(name) for name, _, _ in rows))
    kind_width = max(len(kind) for _, kind, _ in rows)
    for name, kind, use in rows:
        yield f"{name.ljust(name_width)}  {kind.ljust(kind_width)}  {use}"


def list_names(names: Sequence[str], limit: int = _MAX_NAMES_IN_SUMMARY) -> str:
    """Join the first `limit` names with commas, and say how many more there are."""
    text = ", ".join(names[:limit])
    if len(names) > limit:
        text += f" and {len(names) - limit:,} more"
    return text


def _on_one_line(text: str) -> str:
    return " ".join(text.split())


def _kind(camera: CameraInfo | None, column: Column | None) -> str:
    if camera:
        return "pictures"
    if column:
        return "text" if column.is_text else "numbers"
    return "other"


def _uses_by_name(description: Description, schema: Schema) -> dict[str, list[str]]:
    """Say what each of the source's cameras and columns is used for. Those that are not used have no entry."""
    uses = defaultdict(list)
    for role, cameras in (("camera", schema.cameras), ("depth", schema.depth), ("latents", schema.latent_cameras)):
        for name, key in cameras.items():
            uses[key].append(f"{role} {name}")
    for track, columns in schema.track_columns.items():
        for name in columns:
            uses[name].append(track if track in ("state", "action", "reward") else "extra track")
    for transform in schema.transforms:
        for name in transform.inputs:
            uses[name].append("--where" if transform.name == "where" else "the preset")
    if schema.instruction:
        # An instruction that a source derives from a column is named COLUMN:SUFFIX.
        derived_from = schema.instruction.rpartition(":")[0]
        aliases = [name for name, column in description.instructions.items() if column == schema.instruction]
        for name in (schema.instruction, derived_from, *aliases):
            uses[name].append("instruction")
    return uses


def _unused_camera(camera: CameraInfo, column: Column | None, recipe: Recipe) -> Item:
    """`column` is set if the source can also read the camera's array as plain numbers."""
    flag = ""
    if column and camera.doubt and not camera.is_depth and (column.width or 0) <= MAX_WIDTH:
        reason = camera.doubt
        flag = f"--extra {camera.key}"
    elif camera.problem:
        reason = f"cannot be read: {camera.problem}"
    elif not camera.has_files:
        reason = "is declared but has no files"
    elif camera.is_colour:
        reason = f"is not chosen by {_what_chose_the_cameras(recipe)}"
        flag = f"--cameras {camera.name}"
    else:
        reason = camera.doubt or "holds depth"
        flag = f"--depth {camera.name}" if camera.is_wide else f"--cameras {camera.name}"
    return Item(camera.key, "pictures", reason=reason, flag=flag)


def _what_chose_the_cameras(recipe: Recipe) -> str:
    if recipe.cameras is not None:
        return "--cameras"
    if recipe.no_frames:
        return "--no-frames"
    return "the preset"


def _unused_column(name: str, column: Column) -> Item:
    if column.is_text:
        return Item(name, "text", reason="is not the instruction", flag=f"--instruction {name}")
    if (column.width or 0) > MAX_WIDTH:
        return Item(name, "numbers", reason=f"has over {MAX_WIDTH:,} values a step")
    reason = "only tells steps apart" if name in _BOOKKEEPING else "is in neither the state nor the action"
    is_task_index = "task" in name and name.endswith("index")
    flag = f"--instruction {name}" if is_task_index else f"--extra {name}"
    return Item(name, "numbers", reason=reason, flag=flag)


def _unused_other(name: str, description: Description) -> Item:
    """Describe something that is neither a camera nor a column. One of its fields may still be an instruction."""
    fields = [choice for choice in description.instructions if choice.startswith(f"{name}.")]
    flag = f"--instruction {fields[0]}" if fields else ""
    return Item(name, "other", reason=description.others[name], flag=flag)
