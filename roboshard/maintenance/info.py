"""The commands that describe a store: info, urls and versions."""

import argparse
import contextlib
import json
from collections import Counter
from dataclasses import asdict, replace
from typing import Any

import msgspec
import numpy as np
import yaml

from roboshard.cli import Command, show
from roboshard.cli.progress import format_bytes
from roboshard.config.episode_table import print_table
from roboshard.errors import StorageError, StoreError, printable
from roboshard.format.manifest import SPLITS, Camera
from roboshard.maintenance.episodes import episode_rows
from roboshard.store import Store, load_version
from roboshard.store.episode_ranges import Ranges
from roboshard.store.origins import Origins
from roboshard.store.recipes import to_rebuild
from roboshard.store.version import Version
from roboshard.transforms.normalization import Statistics

_FIGURES = ("mean", "std", "min", "max")
_DIMENSIONS = 32  # that plain `info` shows
_INSTRUCTIONS = 5
_SOURCES = 12


def _reference(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("ref", metavar="REF", help="STORE, STORE@tag or STORE@id-prefix")


def _summary(version: Version) -> dict[str, Any]:
    manifest, episodes = version.manifest, version.episodes
    splits = {}
    for code, split in enumerate(SPLITS):
        chosen = episodes[episodes["split"] == code]
        splits[split] = {"episodes": chosen["number"].tolist(), "samples": int(chosen["length"].sum())}
    stated = ("format", "source_format", "fps", "cameras", "codec", "chunk", "state", "action", "recipe", "exclusions")
    return {
        "id": version.id,
        "store": version.storage.location,
        "episodes": len(episodes),
        "samples": version.samples,
        "shards": len(manifest.all_shards()),
        "bytes": sum(shard.size for shard in manifest.all_shards()),
        "splits": splits,
        "tracks": list(manifest.tracks),
        **{name: msgspec.to_builtins(getattr(manifest, name)) for name in (*stated, "depth")},
        "layers": {name: msgspec.to_builtins(replace(layer, shards=())) for name, layer in manifest.layers.items()},
        "provenance": asdict(Store(version.storage).provenance(version.id)),
    }


def _declare_info(parser: argparse.ArgumentParser) -> None:
    _reference(parser)
    forms = parser.add_mutually_exclusive_group()
    forms.add_argument("--episodes", action="store_true", help="print a CSV table, which `build --edits` takes back")
    forms.add_argument("--recipe", action="store_true", help="print its recipe, which `build --config` takes")
    forms.add_argument("--json", action="store_true", help="print everything, with the statistics, as JSON")
    forms.add_argument("--openvla-stats", action="store_true", help="print OpenVLA's dataset_statistics.json")


def _openvla_statistics(version: Version) -> dict[str, Any]:
    manifest = version.manifest
    fields = ("mean", "std", "max", "min", "q01", "q99")
    action, state = (
        {name: part.vector(name).tolist() for name in fields} for part in (manifest.action, manifest.state)
    )
    return {
        "action": action | {"mask": [not dimension.exempt for dimension in manifest.action.dimensions]},
        "proprio": state,
        "num_transitions": manifest.action.count,
        "num_trajectories": int(version.in_split("train").sum()),
    }


def _sized(cameras: tuple[Camera, ...]) -> str:
    return ", ".join(f"{camera.name} {camera.height}x{camera.width}" for camera in cameras)


def _info(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    if arguments.openvla_stats:
        show(json.dumps({version.name: _openvla_statistics(version)}, indent=2))
    elif arguments.episodes:
        print_table(episode_rows(version))
    elif arguments.recipe:
        show(_recipe_file(version))
    elif arguments.json:
        show(json.dumps(_summary(version), indent=2))
    else:
        _describe(version)


def _recipe_file(version: Version) -> str:
    flags = to_rebuild(version)
    text = yaml.safe_dump(flags, sort_keys=False, allow_unicode=True, default_flow_style=None, width=1 << 20)
    if printable(text) != text:
        text = yaml.safe_dump(flags, sort_keys=False)
    remarks = [f"# The recipe of {version.id}."]
    if "append_to" in flags:
        remarks.append("# That was an append, and so needs the version before it. --like leaves that out.")
    if "latents" in flags and "vae" not in flags:
        remarks.append("# Add the vae, and any text_encoder: only their hashes are known.")
    return "\n".join((*remarks, text.rstrip()))


def _dimensions(statistics: Statistics) -> list[str]:
    """A heading, and a table with a row for each."""
    heading = f"{statistics.width} dimensions, normalized by {statistics.method}"
    shown = statistics.dimensions[:_DIMENSIONS]
    width = max((len(dimension.name) for dimension in shown), default=0)
    rows = [f"{'':<{width}}" + "".join(f"{name:>11}" for name in _FIGURES)] if shown else []
    for dimension in shown:
        figures = "".join(f"{getattr(dimension, name):>11.4g}" for name in _FIGURES)
        rows.append(f"{dimension.name:<{width}}{figures}" + "  as recorded" * dimension.exempt)
    more = [f"and {statistics.width - len(shown):,} more, which --json has"] * (statistics.width > len(shown))
    return [heading, *rows, *more]


def _instructions(version: Version) -> list[str]:
    """The commonest, by the episodes that begin with them."""
    counts = Counter(version.instructions_at(np.ascontiguousarray(version.episodes["start"])))
    lines = [f"{len(version.instructions()):,} instruction(s)"]
    for text, count in counts.most_common(_INSTRUCTIONS):
        lines.append(f"{count:>7,} episode(s): {' '.join(text.split())[:100] or '(blank)'}")
    return lines


def _sources(version: Version) -> list[str]:
    """Which episodes are from where."""
    spans, numbers = Origins.of_version(version).spans, np.ascontiguousarray(version.episodes["number"])
    lines = []
    for span in spans:
        own = numbers[slice(*numbers.searchsorted([span.start, span.stop]))]
        if len(own):
            here, there = (str(Ranges.of(each))[:60] for each in (own, own - span.offset))
            lines.append(f"{here} from {span.source}" + f", which has them as {there}" * bool(span.offset))
    if len(lines) > _SOURCES:
        lines[_SOURCES // 2 : -_SOURCES // 2] = [f"and {len(lines) - _SOURCES:,} more, which --episodes lists"]
    return lines


def _describe(version: Version) -> None:
    manifest, summary = version.manifest, _summary(version)
    size, samples = summary["bytes"], summary["samples"]
    robots = summary["provenance"]["robot_types"]
    edits = sum(len(recipe.get("edits", ())) for recipe in manifest.recipes())
    lines: dict[str, str | list[str]] = {
        "id": version.id,
        "source": manifest.source_format + (f", {manifest.fps:g} fps" if manifest.fps else ""),
        **({"robot": ", ".join(robots)} if robots else {}),
        "episodes": _sources(version),
        **({"edits": f"{edits:,}, which --recipe lists"} if edits else {}),
        "samples": f"{samples:,} in {summary['episodes']:,} episodes",
        **{
            split: f"{part['samples']:,} samples in {len(part['episodes']):,} episodes"
            for split, part in summary["splits"].items()
        },
        "shards": f"{summary['shards']:,}, {format_bytes(size)}, {format_bytes(size / samples)} a sample",
        "cameras": f"{_sized(manifest.cameras)} ({manifest.codec})" if manifest.cameras else "none",
        **({"depth": _sized(manifest.depth)} if manifest.depth else {}),
        "state": _dimensions(manifest.state),
        "action": _dimensions(manifest.action),
        "chunk": f"{manifest.chunk} steps",
        "tracks": ", ".join(manifest.tracks),
        "text": _instructions(version),
    }
    for name, layer in manifest.layers.items():
        lines[name] = f"latents of {_sized(layer.cameras)}, by the VAE {layer.vae.sha256[:12]} in {layer.dtype}"
    for label, text in lines.items():
        for place, line in enumerate([text] if isinstance(text, str) else text):
            show(f"{'' if place else label:<9}{line}")
    origins = Origins.of_version(version)
    for exclusion in manifest.exclusions:
        show(f"skipped  episode {exclusion.episode}{origins.aside(exclusion.episode)}: {exclusion.reason}")


def _declare_urls(parser: argparse.ArgumentParser) -> None:
    _reference(parser)
    parser.add_argument("--split", choices=(*SPLITS, "all"), default="train", help="default: train")
    parser.add_argument("--layer", choices=("clip", "episode"), help="a latent layer's shards, in place of the frames'")


def _urls(arguments: argparse.Namespace) -> None:
    version = load_version(arguments.ref)
    for shard in version.layer(arguments.layer).shards if arguments.layer else version.manifest.shards:
        if arguments.split in (shard.split, "all"):
            show(version.storage.url(shard.path))


def _versions(arguments: argparse.Namespace) -> None:
    store = Store(arguments.store)
    ids, tags = store.ids(), store.tags()
    if not ids:
        raise StoreError(f"There is no store at {store.storage.location}, or no build of it has finished.")
    created = {id: store.provenance(id).created or "-" for id in ids}
    for id in sorted(ids, key=created.__getitem__, reverse=True):
        content = "unreadable; `roboshard verify` says why"
        with contextlib.suppress(StoreError, StorageError):
            version = store.open(id)
            samples, shards = version.samples, version.manifest.all_shards()
            content = f"{samples:>11,} samples  {format_bytes(sum(s.size for s in shards)):>8}"
        show(f"{id}  {created[id]}  {content}  {' '.join(tag for tag in tags if tags[tag] == id)}".rstrip())


INFO = Command("Describe a version.", _declare_info, _info)
URLS = Command("List a split's shards, one a line, for other WebDataset readers.", _declare_urls, _urls)
VERSIONS = Command(
    "List a store's versions and tags, newest first.",
    lambda parser: parser.add_argument("store", metavar="STORE"),
    _versions,
)
