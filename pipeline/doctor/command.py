"""The command's flags, and its table."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING

from roboshard import cli
from roboshard.config import settings
from roboshard.config.episode_table import print_table
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline.recipe import Recipe
from roboshard.store.episode_ranges import Ranges
from roboshard.yaml_file import read_flags

if TYPE_CHECKING:
    from roboshard.pipeline.doctor.examine import Report

_FLAGS = (
    *("cameras", "action", "state", "extra", "preset", "episodes", "exclude", "where", "allow_missing_video"),
    *("depth", "depth_unit", "instruction", "spare_frames", "keep_outliers", "fps", "channel_order", "row_order"),
    *("absent_chunks", "workers", "ray"),
)
_LISTED = 10  # episodes of one kind that get a line each
_EACH = ("outlier", "jump")  # the warnings that are listed so, as errors are


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="a dataset's folder or URL")
    parser.add_argument("--json", action="store_true", help="print every finding, for every episode, as JSON")
    parser.add_argument("--quick", action="store_true", help="decode only each episode's first and last frame")
    parser.add_argument("--rank", action="store_true", help="print a CSV table of the episodes, the worst first")
    parser.add_argument("--config", metavar="FILE.yaml", help="a build's recipe")
    cli.add_flags(parser, Recipe, only=_FLAGS)


def _table(report: "Report") -> str:
    rows = [("level", "finding", "episodes", "detail")]
    for finding in report.findings:
        single = list(finding.episodes)[: _LISTED * (finding.level == "error" or finding.kind.startswith(_EACH))]
        rows += [(finding.level, finding.kind, str(number), finding.episodes[number]) for number in single]
        if (rest := list(finding.episodes)[len(single) :]) or not single:
            spans = str(Ranges.of(rest)) or "-"
            spans = spans if len(spans) <= 20 else f"{len(rest):,} from {rest[0]}"
            detail = (
                f"in {rest[0]}, {finding.episodes[rest[0]]}"
                if len(rest) > 1
                else finding.episodes.get(min(rest, default=-1), finding.detail)
            )
            rows.append((finding.level, finding.kind, spans, detail))
    widths = [max(len(row[column]) for row in rows) for column in range(3)]
    lines = ["  ".join((*map(str.ljust, row, widths), " ".join(row[3].split()))) for row in rows]
    usable = (
        f"{report.usable_episodes:,} of {report.episodes:,} episodes are usable, with {report.usable_steps:,} steps."
    )
    from roboshard.pipeline.inventory import table

    inventory = (*table(report.inventory), "") if report.inventory else ()
    return "\n".join((*inventory, *(lines if report.findings else ["Nothing is wrong."]), usable))


def _run(arguments: argparse.Namespace) -> None:
    given = read_flags(arguments.config, ["source", "store", *settings.keys(Recipe)]) if arguments.config else {}
    source = arguments.source or given.get("source")
    Recipe.parse({key: value for key, value in given.items() if key not in ("source", "store")})
    recipe = Recipe.parse({key: getattr(arguments, key) or given.get(key) for key in _FLAGS})
    if not source:
        raise ConfigError("Give a SOURCE, as an argument or as a key of the --config file.")
    if isinstance(source, list):
        raise ConfigError("doctor takes one SOURCE. Name one of them, or the version that was built from them.")
    if arguments.rank and arguments.json:
        raise ConfigError("--rank prints a table, so --json cannot go with it.")
    from roboshard.pipeline.executors import open_executor

    with open_executor(recipe.workers, recipe.ray) as executor:
        from roboshard.pipeline.doctor.examine import examine, ranked

        if arguments.rank:
            print_table(ranked(settings.text("SOURCE", source), recipe, executor))
            return
        report = examine(settings.text("SOURCE", source), recipe, executor, arguments.quick)
    cli.show(json.dumps({"format": 1, **asdict(report)}, indent=2) if arguments.json else _table(report))
    if any(finding.level == "error" for finding in report.findings):
        rest = " `--on-bad-episode skip` builds the rest." * bool(report.usable_episodes)
        raise SourceError(f"This dataset cannot be built as it is.{rest}")


DOCTOR = cli.Command("Report what is damaged or odd in a dataset, without building it.", _declare, _run)
