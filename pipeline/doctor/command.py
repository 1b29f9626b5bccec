"""`roboshard doctor`: its flags, and the table in which it prints its findings. The checks are in examine.py."""

import argparse
import json
from dataclasses import asdict
from typing import TYPE_CHECKING, NamedTuple

from roboshard import cli
from roboshard.config import settings
from roboshard.config.episode_table import print_table
from roboshard.errors import ConfigError, SourceError
from roboshard.pipeline.recipe import Recipe
from roboshard.pipeline.recipe_flags import add_recipe_flags
from roboshard.store.episode_ranges import Ranges
from roboshard.yaml_file import read_flags

if TYPE_CHECKING:
    from roboshard.pipeline.doctor.examine import Finding, Report

# The settings of a build that bear on reading its source, and that the doctor therefore takes too.
_RECIPE_KEYS = (
    "cameras",
    "rename_camera",
    "action",
    "state",
    "extra",
    "preset",
    "episodes",
    "exclude",
    "where",
    "allow_missing_video",
    "depth",
    "depth_unit",
    "instruction",
    "spare_frames",
    "keep_outliers",
    "fps",
    "channel_order",
    "row_order",
    "absent_chunks",
    "workers",
    "ray",
)

# For an error, and for the warnings whose kind begins like these, the worst episodes get a row each.
_ITEMIZED_WARNINGS = ("outlier", "jump")
_MAX_ITEMIZED_EPISODES = 10
_MAX_RANGES_LENGTH = 20  # characters; a longer list of episodes is replaced by their count
_JSON_FORMAT = 1


class _TableRow(NamedTuple):
    level: str
    finding: str
    episodes: str
    detail: str


def _finding_rows(finding: "Finding") -> list[_TableRow]:
    """A row for each of the worst episodes if the finding is itemized, and one row for all the others."""
    details = finding.episodes  # by episode number, the worst first
    if not details:  # it is about the whole dataset
        return [_TableRow(finding.level, finding.kind, "-", finding.detail)]

    is_itemized = finding.level == "error" or finding.kind.startswith(_ITEMIZED_WARNINGS)
    numbers = list(details)
    itemized = numbers[:_MAX_ITEMIZED_EPISODES] if is_itemized else []
    rows = [_TableRow(finding.level, finding.kind, str(number), details[number]) for number in itemized]

    others = numbers[len(itemized) :]
    if others:
        worst = others[0]
        episodes = str(Ranges.of(others))
        if len(episodes) > _MAX_RANGES_LENGTH:
            episodes = f"{len(others):,} from {worst}"
        detail = f"in {worst}, {details[worst]}" if len(others) > 1 else details[worst]
        rows.append(_TableRow(finding.level, finding.kind, episodes, detail))
    return rows


def _findings_table(findings: list["Finding"]) -> list[str]:
    rows = [_TableRow("level", "finding", "episodes", "detail")]
    for finding in findings:
        rows += _finding_rows(finding)
    level_width = max(len(row.level) for row in rows)
    finding_width = max(len(row.finding) for row in rows)
    episodes_width = max(len(row.episodes) for row in rows)

    lines = []
    for row in rows:
        cells = [row.level.ljust(level_width), row.finding.ljust(finding_width), row.episodes.ljust(episodes_width)]
        one_line_detail = " ".join(row.detail.split())
        lines.append("  ".join([*cells, one_line_detail]))
    return lines


def _format_report(report: "Report") -> str:
    """What the dataset holds, what is wrong with it, and how much of it can be used."""
    from roboshard.pipeline.inventory import table

    lines = [*table(report.inventory), ""] if report.inventory else []
    lines += _findings_table(report.findings) if report.findings else ["Nothing is wrong."]
    lines.append(
        f"{report.usable_episodes:,} of {report.episodes:,} episodes are usable, with {report.usable_steps:,} steps."
    )
    return "\n".join(lines)


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="The dataset's folder or URL, or a version.")
    parser.add_argument("--quick", action="store_true", help="Decode only the first and last frame of each episode.")
    parser.add_argument("--json", action="store_true", help="Print every finding, for every episode, as JSON.")
    parser.add_argument(
        "--rank", action="store_true", help="Print a CSV table of the episodes instead, with the oddest first."
    )
    parser.add_argument("--config", metavar="FILE.yaml", help="A build's settings, which may name the source too.")
    add_recipe_flags(parser, only=_RECIPE_KEYS)


def _run(arguments: argparse.Namespace) -> None:
    in_file = read_flags(arguments.config, ["source", "store", *settings.keys(Recipe)]) if arguments.config else {}
    # The file's other settings are not used here, but a mistake in them is reported as the build would report it.
    Recipe.parse({key: value for key, value in in_file.items() if key not in ("source", "store")})
    recipe = Recipe.parse({key: getattr(arguments, key) or in_file.get(key) for key in _RECIPE_KEYS})
    source = arguments.source or in_file.get("source")
    if not source:
        raise ConfigError("Give a SOURCE, as an argument or as a key of the --config file.")
    if isinstance(source, list):
        raise ConfigError("doctor takes one SOURCE. Name one of them, or the version that was built from them.")
    if arguments.rank and arguments.json:
        raise ConfigError("--rank prints a table, so --json cannot go with it.")

    from roboshard.pipeline.executors import open_executor

    with open_executor(recipe.workers, recipe.ray) as executor:
        from roboshard.pipeline.doctor.examine import examine, ranked

        location = settings.text("SOURCE", source)
        if arguments.rank:
            print_table(ranked(location, recipe, executor))
            return
        report = examine(location, recipe, executor, arguments.quick)

    if arguments.json:
        cli.show(json.dumps({"format": _JSON_FORMAT, **asdict(report)}, indent=2))
    else:
        cli.show(_format_report(report))
    if any(finding.level == "error" for finding in report.findings):
        remedy = " `--on-bad-episode skip` builds the rest." if report.usable_episodes else ""
        raise SourceError(f"This dataset cannot be built as it is.{remedy}")


DOCTOR = cli.Command(
    usage="SOURCE [FLAG...]",
    description="""
        Check a dataset's numbers and decode its frames, without building it, and report what is damaged or odd. It
        exits with status 1 if a build without edits would stop. The flags for reading a source are those of
        `roboshard build`.
    """,
    examples=[
        cli.Example("Check a dataset.", "data/arm"),
        cli.Example("Take a quick look at its first hundred episodes.", "data/arm --quick --episodes 0:100"),
    ],
    declare=_declare,
    run=_run,
)
