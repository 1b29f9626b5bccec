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
    parser.add_argument(
        "places", metavar="SOURCE... STORE", nargs="*", help="datasets' folders or URLs, and then the one to write to"
    )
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


def _options(arguments: argparse.Namespace, has_default_store: bool = False) -> dict[str, Any]:
    """With `source` and `store`. One place alone is the source, unless the recipe has a source and no store."""
    options = dict(vars(arguments))
    places = options.pop("places")
    recipe = read_yaml(options["config"]) if options["config"] and len(places) == 1 else {}
    if recipe.get("source") and not recipe.get("store") and not has_default_store:
        return options | {"source": None, "store": places[0]}
    return options | {"source": places[:-1] or places or None, "store": places[-1] if len(places) > 1 else None}


def _run(options: dict[str, Any]) -> None:
    if options.pop("json"):
        _build_with_events(options)
        return
    for result in _build(options):
        cli.show(result)


BUILD = cli.Command(
    "Turn datasets into a version in a store, and print STORE@ID.", _declare, lambda given: _run(_options(given))
)


def run_job(name: str, recipe: str | os.PathLike[str] | None = None) -> NoReturn:
    """Build on the Ray cluster that runs this script, with the flags of `roboshard build`.

    Source and store come from the arguments, else from NAME_SOURCE and NAME_STORE, else from the recipe file.
    """

    def run(arguments: argparse.Namespace) -> None:
        options = _options(arguments, has_default_store=bool(os.environ.get(f"{name}_STORE")))
        config = options["config"] = options["config"] or recipe
        for key in ("source", "store"):
            options[key] = options[key] or os.environ.get(f"{name}_{key.upper()}") or None
        options["ray"] = options["ray"] or (config and read_yaml(config).get("ray")) or "auto"
        _run(options)

    job = cli.Command(BUILD.summary, _declare, run)
    sys.exit(cli.report(lambda: job.execute(os.path.basename(sys.argv[0]), sys.argv[1:])))
