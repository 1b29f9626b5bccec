"""`roboshard info`: describing a version, as text for a reader or as JSON, YAML or CSV for a program."""

import argparse
import json
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import msgspec
import numpy as np
import yaml

from roboshard.cli import Command, Example, add_ref_argument, show
from roboshard.cli.progress import format_bytes
from roboshard.config.episode_table import print_table
from roboshard.errors import printable
from roboshard.format.manifest import SPLITS, Camera
from roboshard.maintenance.episodes import episode_rows
from roboshard.store import Store, load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.origins import Origins
from roboshard.store.recipes import to_rebuild
from roboshard.store.version import Version
from roboshard.transforms.normalization import Statistics

# The fields of the manifest that --json prints as they are.
_MANIFEST_FIELDS = (
    "format",
    "source_format",
    "fps",
    "cameras",
    "codec",
    "chunk",
    "state",
    "action",
    "recipe",
    "exclusions",
    "depth",
)
_OPENVLA_STATISTICS = ("mean", "std", "max", "min", "q01", "q99")

# What the text for a reader shows, and at most how much of it.
_SHOWN_STATISTICS = ("mean", "std", "min", "max")
_MAX_DIMENSIONS = 32
_MAX_INSTRUCTIONS = 5
_MAX_INSTRUCTION_LENGTH = 100
_MAX_SOURCES = 12
_MAX_RANGES_LENGTH = 60


def _summary(version: Version) -> dict[str, Any]:
    """What --json prints."""
    manifest = version.manifest
    splits = {}
    for split_index, split in enumerate(SPLITS):
        episodes = version.episodes[version.episodes["split"] == split_index]
        splits[split] = {"episodes": episodes["number"].tolist(), "samples": int(episodes["length"].sum())}
    return {
        "id": version.id,
        "store": version.storage.location,
        "episodes": len(version.episodes),
        "samples": version.samples,
        "shards": len(manifest.all_shards()),
        "bytes": sum(shard.size for shard in manifest.all_shards()),
        "splits": splits,
        "tracks": list(manifest.tracks),
        **{name: msgspec.to_builtins(getattr(manifest, name)) for name in _MANIFEST_FIELDS},
        "layers": {name: msgspec.to_builtins(replace(layer, shards=())) for name, layer in manifest.layers.items()},
        "provenance": asdict(Store(version.storage).provenance(version.id)),
    }


def _openvla_statistics(version: Version) -> dict[str, Any]:
    """One dataset's entry in OpenVLA's dataset_statistics.json."""
    manifest = version.manifest
    action = {name: manifest.action.vector(name).tolist() for name in _OPENVLA_STATISTICS}
    state = {name: manifest.state.vector(name).tolist() for name in _OPENVLA_STATISTICS}
    is_normalized = [not dimension.exempt for dimension in manifest.action.dimensions]
    return {
        "action": action | {"mask": is_normalized},
        "proprio": state,
        "num_transitions": manifest.action.count,
        "num_trajectories": int(version.in_split("train").sum()),
    }


def _recipe_yaml(version: Version) -> str:
    """A file for `roboshard build --config` that builds this version again."""
    flags = to_rebuild(version)
    text = yaml.safe_dump(flags, sort_keys=False, allow_unicode=True, default_flow_style=None, width=1 << 20)
    if printable(text) != text:  # printing would rewrite its control characters, so YAML must escape them first
        text = yaml.safe_dump(flags, sort_keys=False)
    comments = [f"# The recipe of {version.id}."]
    if "append_to" in flags:
        comments.append("# That was an append, and so needs the version before it. --like leaves that out.")
    if "latents" in flags and "vae" not in flags:
        comments.append("# Add the vae, and any text_encoder: only their hashes are known.")
    return "\n".join([*comments, text.rstrip()])


def _camera_sizes(cameras: tuple[Camera, ...]) -> str:
    return ", ".join(f"{camera.name} {camera.height}x{camera.width}" for camera in cameras)


def _dimension_lines(statistics: Statistics) -> list[str]:
    """A heading, and a table with a row for each dimension of the state or the action."""
    lines = [f"{statistics.width} dimensions, normalized by {statistics.method}"]
    shown = statistics.dimensions[:_MAX_DIMENSIONS]
    if not shown:
        return lines

    name_width = max(len(dimension.name) for dimension in shown)
    lines.append(" " * name_width + "".join(f"{name:>11}" for name in _SHOWN_STATISTICS))
    for dimension in shown:
        figures = "".join(f"{getattr(dimension, name):>11.4g}" for name in _SHOWN_STATISTICS)
        remark = "  as recorded" if dimension.exempt else ""  # it is not normalized
        lines.append(dimension.name.ljust(name_width) + figures + remark)
    if statistics.width > len(shown):
        lines.append(f"and {statistics.width - len(shown):,} more, which --json has")
    return lines


def _instruction_lines(version: Version) -> list[str]:
    """The number of instructions, and those with which most episodes begin."""
    first_steps = np.ascontiguousarray(version.episodes["start"])
    counts = Counter(version.instructions_at(first_steps))
    lines = [f"{len(version.instructions()):,} instruction(s)"]
    for text, count in counts.most_common(_MAX_INSTRUCTIONS):
        one_line = " ".join(text.split())[:_MAX_INSTRUCTION_LENGTH]
        lines.append(f"{count:>7,} episode(s): {one_line or '(blank)'}")
    return lines


def _source_lines(version: Version) -> list[str]:
    """Which episodes came from which source. Of a long list only both ends are kept."""
    all_numbers = np.ascontiguousarray(version.episodes["number"])
    lines = []
    for span in Origins.of_version(version).spans:
        start, stop = all_numbers.searchsorted([span.start, span.stop])
        numbers = all_numbers[start:stop]
        if not len(numbers):
            continue
        line = f"{str(Ranges.of(numbers))[:_MAX_RANGES_LENGTH]} from {span.source}"
        if span.offset:
            numbers_in_source = Ranges.of(numbers - span.offset)
            line += f", which has them as {str(numbers_in_source)[:_MAX_RANGES_LENGTH]}"
        lines.append(line)

    if len(lines) <= _MAX_SOURCES:
        return lines
    half = _MAX_SOURCES // 2
    return [*lines[:half], f"and {len(lines) - _MAX_SOURCES:,} more, which --episodes lists", *lines[-half:]]


def _sections(version: Version) -> dict[str, list[str]]:
    """The lines of the text for a reader, by the label that stands beside them."""
    manifest = version.manifest
    summary = _summary(version)
    sections = {"id": [version.id]}

    rate = f", {manifest.fps:g} fps" if manifest.fps else ""
    sections["source"] = [manifest.source_format + rate]
    robot_types = summary["provenance"]["robot_types"]
    if robot_types:
        sections["robot"] = [", ".join(robot_types)]
    sections["episodes"] = _source_lines(version)
    edit_count = sum(len(recipe.get("edits", ())) for recipe in manifest.recipes())
    if edit_count:
        sections["edits"] = [f"{edit_count:,}, which --recipe lists"]

    sections["samples"] = [f"{summary['samples']:,} in {summary['episodes']:,} episodes"]
    for split, contents in summary["splits"].items():
        sections[split] = [f"{contents['samples']:,} samples in {len(contents['episodes']):,} episodes"]
    sample_size = format_bytes(summary["bytes"] / summary["samples"])
    sections["shards"] = [f"{summary['shards']:,}, {format_bytes(summary['bytes'])}, {sample_size} a sample"]

    sections["cameras"] = [f"{_camera_sizes(manifest.cameras)} ({manifest.codec})" if manifest.cameras else "none"]
    if manifest.depth:
        sections["depth"] = [_camera_sizes(manifest.depth)]
    sections["state"] = _dimension_lines(manifest.state)
    sections["action"] = _dimension_lines(manifest.action)
    sections["chunk"] = [f"{manifest.chunk} steps"]
    sections["tracks"] = [", ".join(manifest.tracks)]
    sections["text"] = _instruction_lines(version)
    for name, layer in manifest.layers.items():
        encoder = f"the VAE {layer.vae.sha256[:12]} in {layer.dtype}"
        sections[name] = [f"latents of {_camera_sizes(layer.cameras)}, by {encoder}"]
    return sections


def _print_description(version: Version) -> None:
    for label, lines in _sections(version).items():
        for index, line in enumerate(lines):
            margin = label if index == 0 else ""
            show(f"{margin:<9}{line}")
    origins = Origins.of_version(version)
    for exclusion in version.manifest.exclusions:
        show(f"skipped  episode {exclusion.episode}{origins.parenthesis(exclusion.episode)}: {exclusion.reason}")


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to describe")
    forms = parser.add_argument_group("other forms of output (choose one)").add_mutually_exclusive_group()
    forms.add_argument("--json", action="store_true", help="Print everything as JSON, with all the statistics.")
    forms.add_argument(
        "--episodes", action="store_true", help="Print a CSV table of the episodes, to edit for `build --edits`."
    )
    forms.add_argument(
        "--recipe", action="store_true", help="Print the settings that built the version, as YAML for `build --config`."
    )
    forms.add_argument("--openvla-stats", action="store_true", help="Print OpenVLA's dataset_statistics.json.")


def _run(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    if arguments.openvla_stats:
        show(json.dumps({version.name: _openvla_statistics(version)}, indent=2))
    elif arguments.episodes:
        print_table(episode_rows(version))
    elif arguments.recipe:
        show(_recipe_yaml(version))
    elif arguments.json:
        show(json.dumps(_summary(version), indent=2))
    else:
        _print_description(version)


INFO = Command(
    usage="REF [FLAG]",
    description="Describe a version: its sources, size, cameras, statistics, instructions and skipped episodes.",
    examples=[
        Example("Describe the latest version.", "stores/arm"),
        Example("Print the table of episodes of the version that is tagged `paper`.", "stores/arm@paper --episodes"),
    ],
    declare=_declare,
    run=_run,
)
