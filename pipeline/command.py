"""`roboshard build`, and the same command as a Ray job for the scripts in jobs/.

This module only turns the command line into keyword arguments and prints the outcome. The work is in build.py.
"""

import argparse
import json
import os
from dataclasses import asdict, replace
from typing import Any, NoReturn

from roboshard import cli
from roboshard.config.training import is_training_config
from roboshard.errors import RoboshardError
from roboshard.pipeline.build import build
from roboshard.pipeline.from_config import build_datasets
from roboshard.pipeline.outcome import Built, Estimate
from roboshard.pipeline.recipe_flags import add_recipe_flags
from roboshard.yaml_file import read_yaml


def _declare(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "locations",
        metavar="SOURCE... STORE",
        nargs="*",
        help="The folders or URLs of one or more datasets, and last that of the store to write to.",
    )
    parser.add_argument(
        "--config",
        metavar="FILE.yaml",
        help="A file with any of these flags as keys, and `source` and `store`. Flags override it. "
        "It can also be a training configuration, each of whose datasets is then built.",
    )
    parser.add_argument("--json", action="store_true", help="Print the progress and the outcome as lines of JSON.")
    add_recipe_flags(parser)


def _options(arguments: argparse.Namespace, has_default_store: bool = False) -> dict[str, Any]:
    """The flags by name, with the positional arguments divided into `source` and `store`.

    Args:
        arguments: The parsed command line.
        has_default_store: Whether a job's environment variable names the store.
    """
    options = dict(vars(arguments))
    locations = options.pop("locations")
    if len(locations) > 1:
        return options | {"source": locations[:-1], "store": locations[-1]}

    # A single location is the source, unless --config has a source and nothing else names a store.
    if locations and options["config"] and not has_default_store:
        in_file = read_yaml(options["config"])
        if in_file.get("source") and not in_file.get("store"):
            return options | {"source": None, "store": locations[0]}
    return options | {"source": locations or None, "store": None}


def _build(options: dict[str, Any]) -> list[Built | Estimate]:
    if options["config"] and is_training_config(read_yaml(options["config"])):
        return build_datasets(**options)
    return [build(**options)]


def _print_event(event: str, **values: Any) -> None:
    cli.show(json.dumps({"event": event, **values}))


def _build_with_json_events(options: dict[str, Any]) -> None:
    def print_progress(stage: str, done: int, total: int) -> None:
        _print_event("progress", stage=stage, done=done, total=total)

    try:
        results = _build(options | {"progress": print_progress})
    except (RoboshardError, OSError) as error:
        _print_event("error", message=str(error))
        raise
    for result in results:
        _print_event("built" if isinstance(result, Built) else "estimate", **asdict(result))


def _build_and_print(options: dict[str, Any]) -> None:
    if options.pop("json"):
        _build_with_json_events(options)
        return
    for result in _build(options):
        cli.show(result)


def _run(arguments: argparse.Namespace) -> None:
    _build_and_print(_options(arguments))


BUILD = cli.Command(
    usage="SOURCE... STORE [FLAG...]",
    description="""
        Decode LeRobot, Open-X (RLDS), HDF5 or Zarr datasets into shards, add them to a store as a new version, and
        print STORE@ID. Several sources are merged, and a source can also be a version. If a build is interrupted, run
        it again: finished shards are reused.

        Raw shards are large, so try --dry-run first. With --append-to or --like, that version's settings replace the
        defaults below.
    """,
    examples=[
        cli.Example("See how large the store would be.", "data/arm stores/arm --dry-run"),
        cli.Example(
            "Store two cameras as JPEG, and leave out damaged episodes.",
            "data/arm stores/arm --cameras front,wrist --codec jpeg --on-bad-episode skip",
        ),
    ],
    declare=_declare,
    run=_run,
)


def run_job(name: str, recipe: str | os.PathLike[str] | None = None) -> NoReturn:
    """Run `roboshard build` with this script's arguments, on the Ray cluster that runs the script, and exit.

    The source and the store come from the arguments, else from the environment, else from the recipe file.

    Args:
        name: The prefix of the environment variables NAME_SOURCE and NAME_STORE.
        recipe: The YAML file of build settings to use if no --config is given.
    """
    source_variable = f"{name}_SOURCE"
    store_variable = f"{name}_STORE"

    def run(arguments: argparse.Namespace) -> None:
        default_source = os.environ.get(source_variable) or None
        default_store = os.environ.get(store_variable) or None
        options = _options(arguments, has_default_store=default_store is not None)
        options["source"] = options["source"] or default_source
        options["store"] = options["store"] or default_store
        options["config"] = options["config"] or recipe
        if not options["ray"] and options["config"]:
            options["ray"] = read_yaml(options["config"]).get("ray")
        options["ray"] = options["ray"] or "auto"  # the cluster's address; "auto" is the one that runs this script
        _build_and_print(options)

    description = f"""{BUILD.description}

        This script builds on the Ray cluster that runs it. Without arguments, SOURCE and STORE come from the
        environment variables {source_variable} and {store_variable}.
    """
    if recipe:
        description += f"The default --config is {os.path.basename(recipe)}, whose settings replace the defaults below."
    replace(BUILD, description=description, run=run).run_as_script()
