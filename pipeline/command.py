"""`roboshard build`, and the same command as a Ray job."""

import argparse
import json
import os
import sys
from dataclasses import asdict
from typing import Any, NoReturn

from roboshard import cli
from roboshard.config.training import is_training_config
from roboshard.errors import RoboshardError
from roboshard.pipeline.build import build
from roboshard.pipeline.from_config import build_datasets
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.pipeline.recipe import Recipe
from roboshard.yaml_file import read_yaml


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SOURCE", nargs="?", help="a dataset's folder or URL")
    parser.add_argument("store", metavar="STORE", nargs="?", help="the folder or URL to write to")
    cli.add_flags(parser, Recipe)
    parser.add_argument(
        "--config", metavar="FILE.yaml", help="a recipe, which flags override, or a training configuration"
    )
    parser.add_argument("--json", action="store_true", help="print progress and the outcome as lines of JSON")


def _build(options: dict[str, Any]) -> list[Built | Estimate]:
    if options["config"] and is_training_config(read_yaml(options["config"])):
        return build_datasets(**options)
    return [build(**options)]


def _emit(event: str, **values: Any) -> None:
    cli.show(json.dumps({"event": event, **values}))


def _build_with_events(options: dict[str, Any]) -> None:
    def progress(stage: str, done: int, total: int) -> None:
        _emit("progress", stage=stage, done=done, total=total)

    try:
        results = _build(options | {"progress": progress})
    except (RoboshardError, OSError) as error:
        _emit("error", message=str(error))
        raise
    for result in results:
        _emit("built" if isinstance(result, Built) else "estimate", **asdict(result))


def _run(arguments: argparse.Namespace) -> None:
    options = dict(vars(arguments))
    if options.pop("json"):
        _build_with_events(options)
        return
    for result in _build(options):
        cli.show(result)


BUILD = cli.Command("Turn a dataset into a version in a store, and print STORE@ID.", _declare, _run)


def run_job(name: str, recipe: str | os.PathLike[str] | None = None) -> NoReturn:
    """Build on the Ray cluster that runs this script, with the flags of `roboshard build`.

    Source and store come from the arguments, else from NAME_SOURCE and NAME_STORE, else from the recipe file.
    """

    def run(arguments: argparse.Namespace) -> None:
        arguments.config = arguments.config or recipe
        arguments.source = arguments.source or os.environ.get(f"{name}_SOURCE") or None
        arguments.store = arguments.store or os.environ.get(f"{name}_STORE") or None
        arguments.ray = arguments.ray or (arguments.config and read_yaml(arguments.config).get("ray")) or "auto"
        _run(arguments)

    job = cli.Command(BUILD.summary, _declare, run)
    sys.exit(cli.report(lambda: job.execute(os.path.basename(sys.argv[0]), sys.argv[1:])))
