"""`roboshard openpi`: running openpi's own scripts with a version in place of their LeRobot dataset.

openpi has no plug-ins, but all its scripts get their data from one function, `create_torch_dataset`. The command
replaces that with one that returns an `OpenpiDataset`, and then runs the script in this process.
"""

import argparse
import logging
import runpy
import sys
from collections.abc import Iterator, Mapping
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn, SupportsIndex

import numpy as np

from roboshard.cli import Command, Example, add_ref_argument
from roboshard.config import settings
from roboshard.errors import ConfigError, suggest
from roboshard.format.manifest import SPLITS, Camera, Manifest
from roboshard.loaders.integrations.recorded import Column, RecordedSteps, describe_split, in_split, without_single_axis
from roboshard.store import lineage, load_version
from roboshard.store.version import Version

_STATISTICS_SCRIPT = "compute_norm_stats.py"
_BLANK_PICTURE_SHAPE = (3, 16, 16)  # that script looks at no picture, so it is given small black ones

_log = logging.getLogger("roboshard")


class OpenpiDataset:
    """A version's steps, as the items that openpi's LeRobot dataset gives.

    Numbers are as recorded: not normalized, not relative and not padded. Pictures are uint8 (3, H, W).

    Args:
        version: The version to read.
        split: "train", "val" or "all".
        data_config: openpi's `DataConfig`, which tells which keys are read, and which of them are action chunks.
        horizon: The steps in an action chunk, which is the model's `action_horizon`.
        reads_pictures: If false, every picture is a small black one, and no shard is read.

    Raises:
        ConfigError: The configuration reads a key that the version lacks, or a camera that some episode lacks.
    """

    def __init__(self, version: Version, split: str, data_config: Any, horizon: int, reads_pictures: bool) -> None:
        self._steps = RecordedSteps(version, in_split(version, split))
        self._horizon = horizon
        self._reads_pictures = reads_pictures
        self._chunk_keys = tuple(data_config.action_sequence_keys)
        self._text_keys = ("task", "prompt") if data_config.prompt_from_task else ("task",)

        cameras = _cameras_by_key(version.manifest)
        columns = _columns_by_key(self._steps)
        read_keys = _repacked_keys(data_config)
        if read_keys is None:
            read_keys = [*cameras, *columns]
        for key in (*read_keys, *self._chunk_keys):
            is_camera_or_text = key in cameras or key in self._text_keys
            if key in columns or (is_camera_or_text and key not in self._chunk_keys):  # only numbers come in chunks
                continue
            problem = f"openpi's configuration reads {key!r}, which {version} does not have."
            remedy = "A build keeps more with --cameras and --extra, and prompt_from_task gives the prompt."
            raise ConfigError(f"{problem} {suggest(key, [*cameras, *columns])} {remedy}")

        self._cameras = {key: camera for key, camera in cameras.items() if key in read_keys}
        self._columns = {key: column for key, column in columns.items() if key in (*read_keys, *self._chunk_keys)}
        self._steps.check_cameras(list(self._cameras.values()), "Leave those out of the build with --exclude.")

    def __len__(self) -> int:
        return len(self._steps.selection)

    def __getitem__(self, index: SupportsIndex) -> dict[str, Any]:
        # `RecordedSteps` reads batches. This is a batch of one step, so each result is indexed by [0].
        rows = self._steps.rows([index])
        chunk_rows, is_pad = self._steps.window(rows, range(self._horizon))
        instruction = self._steps.version.instructions_at(rows)[0]
        item: dict[str, Any] = dict.fromkeys(self._text_keys, instruction)
        for key, column in self._columns.items():
            values = self._steps.numbers(column, chunk_rows if key in self._chunk_keys else rows)
            item[key] = without_single_axis(values[0])
        for key in self._chunk_keys:
            item[f"{key}_is_pad"] = is_pad[0]

        if self._reads_pictures:
            pictures = self._steps.pictures(list(self._cameras.values()), rows)
            for key, batch in zip(self._cameras, pictures, strict=True):
                item[key] = batch[0].transpose(2, 0, 1)
        else:
            for key in self._cameras:
                item[key] = np.zeros(_BLANK_PICTURE_SHAPE, np.uint8)
        return item


def _repacked_keys(data_config: Any) -> list[str] | None:
    """The keys that openpi takes from an item if its first transform is a `RepackTransform`, and otherwise None."""
    transforms = data_config.repack_transforms.inputs
    if transforms and hasattr(transforms[0], "structure"):
        return list(_leaves(transforms[0].structure))
    return None


def _leaves(structure: Any) -> Iterator[str]:
    """The strings in nested mappings and lists."""
    if isinstance(structure, str):
        yield structure
        return
    children = structure.values() if isinstance(structure, Mapping) else structure
    for child in children:
        yield from _leaves(child)


def _cameras_by_key(manifest: Manifest) -> dict[str, Camera]:
    """Each camera by its key in the source, and by its short name, as openpi's converters rename Open-X cameras."""
    by_short_name = {camera.name: camera for camera in manifest.cameras}
    by_source_key = {camera.key: camera for camera in manifest.cameras}
    return by_short_name | by_source_key


def _columns_by_key(steps: RecordedSteps) -> dict[str, Column]:
    """The numbers that a configuration can read, by every key that it may use for them."""
    version = steps.version
    by_source_name = _source_columns(version, "state") | _source_columns(version, "action")
    for track in version.manifest.tracks:
        if track not in ("state", "action", "instruction"):  # the reward, and the columns that --extra kept
            by_source_name[track] = steps.whole(track)
    by_short_name = {name.removeprefix("observation/"): column for name, column in by_source_name.items()}
    state = steps.whole("state")
    action = steps.whole("action")
    by_usual_name = {"state": state, "observation.state": state, "action": action, "actions": action}

    columns = by_usual_name | by_short_name | by_source_name  # where names clash, the source's own win
    return {name: column for name, column in columns.items() if column and column.width}


def _source_columns(version: Version, track: str) -> dict[str, Column | None]:
    """Where each source column lies in the state or the action, into which the build joined it.

    A column is found by its dimensions' names, which are like "joints[0]" unless the source named them itself. It is
    None if that does not show where it lies.
    """
    dimension_names: list[str] = getattr(version.manifest, track).names
    all_positions = range(len(dimension_names))
    column_names = lineage.joined_columns(version, track)

    positions = {}
    for column in column_names:
        positions[column] = [
            position for position, name in enumerate(dimension_names) if name == column or name.startswith(f"{column}[")
        ]
    not_found = [column for column in column_names if not positions[column]]
    if len(column_names) == 1:
        positions[column_names[0]] = list(all_positions)
    elif len(not_found) == 1:  # it has the dimensions that the others left
        positions[not_found[0]] = sorted(set(all_positions).difference(*positions.values()))

    columns: dict[str, Column | None] = {}
    for column, own in positions.items():
        is_contiguous = bool(own) and own[-1] - own[0] + 1 == len(own)
        columns[column] = Column(track, own[0], own[-1] + 1) if is_contiguous else None
    return columns


def _check_pictures(version: Version) -> None:
    """Refuse stretched or cropped pictures. openpi's server pads a robot's frames, and training must see the same."""
    resize = version.manifest.resize
    for camera in version.manifest.cameras:
        is_padded_square = resize == "pad" and camera.height == camera.width
        if not is_padded_square and not lineage.has_recorded_size(version):
            problem = f"{camera.name} of {version} was built at {camera.height}x{camera.width} by {resize}"
            remedy = "Build with --resize pad --image-size 224, or with --image-size native"
            raise ConfigError(f"{problem}, but openpi's server pads a robot's frames to a square. {remedy}.")


def _refuse_rlds(*_: object, **__: object) -> NoReturn:
    """Takes the place of openpi's `create_rlds_dataset`."""
    problem = "This configuration has an rlds_data_dir, and would read that with TensorFlow in place of the store"
    raise ConfigError(f"{problem}. Take one for a LeRobot dataset, such as pi05_droid_finetune.")


def _run_script(script: Path, arguments: list[str]) -> None:
    """Run a script in this process as `python SCRIPT` would, so that the workers that it spawns can import it."""
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.absolute().parent))
    runpy.run_path(str(script), run_name="__main__")


def _declare(parser: argparse.ArgumentParser) -> None:
    add_ref_argument(parser, "The version to train on")
    parser.add_argument("--split", default="train", metavar="train|val|all", help="The episodes that openpi reads.")


def _run(arguments: argparse.Namespace) -> None:
    if not arguments.program:
        raise ConfigError("Name openpi's script after --, as in `roboshard openpi REF -- scripts/train.py CONFIG`.")
    script = Path(arguments.program[0])
    if not script.is_file():
        raise ConfigError(f"There is no script {script}. Give the file's path, without `python` or `uv run`.")
    split = settings.choice(*SPLITS, "all")("--split", arguments.split)
    version = load_version(arguments.ref)
    _check_pictures(version)
    if find_spec("openpi") is None:
        raise ConfigError("openpi is not in this environment. Install roboshard into openpi's, and run it from there.")
    _log.info("openpi reads %s.", describe_split(version, split))

    made_a_dataset = False

    def create_torch_dataset(data_config: Any, action_horizon: int, model_config: Any) -> OpenpiDataset:
        nonlocal made_a_dataset
        reads_pictures = script.name != _STATISTICS_SCRIPT
        dataset = OpenpiDataset(version, split, data_config, action_horizon, reads_pictures)
        made_a_dataset = True
        return dataset

    data_loader: Any = import_module("openpi.training.data_loader")
    data_loader.create_torch_dataset = create_torch_dataset
    data_loader.create_rlds_dataset = _refuse_rlds
    _run_script(script, arguments.program[1:])
    if not made_a_dataset:
        raise ConfigError(f"{script} never asked openpi's data loader for a dataset, so it did not read {version}.")


OPENPI = Command(
    usage="[--split train|val|all] REF -- SCRIPT [ARG ...]",
    description="""
        Run one of openpi's scripts with a version in place of its LeRobot dataset. Everything after -- is the script
        and its own arguments. Run it in openpi's environment, on a version that was built with --resize pad.

        openpi does not record the version, so name it by its id, and give the same one when you resume.
    """,
    examples=[
        Example(
            "Compute openpi's statistics.",
            "stores/libero@3fa9c1 -- scripts/compute_norm_stats.py --config-name pi05_libero",
        ),
        Example("Then train.", "stores/libero@3fa9c1 -- scripts/train.py pi05_libero --exp-name first"),
    ],
    declare=_declare,
    run=_run,
    runs_program=True,
)
