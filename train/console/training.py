"""Turns the console's "New run" form and "Resume" button into a `roboshard train` or `roboshard ppo` command line.

The request is checked here, so that a mistake is shown at once. `processes.py` then starts the command.
"""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.store import split_reference
from roboshard.store.store import manifest_path
from roboshard.train.console import Json
from roboshard.train.console.errors import ApiError, error_json
from roboshard.train.console.gpus import read_gpus
from roboshard.train.console.processes import create_run_folder, is_alive, last_launch, launch
from roboshard.train.console.runs import RunCatalog
from roboshard.train.console.stores import StoreCatalog
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.plan import make_plan
from roboshard.train.runs.folder import Run
from roboshard.train.runs.records import RunRecord, read_record

_FORM_PARAMETERS = (  # the fields of TrainConfig that the form may set, in the order that it shows them
    "job_name",
    "batch_size",
    "steps",
    "seed",
    "num_workers",
    "eval_freq",
    "log_freq",
    "save_checkpoint",
    "save_freq",
    "ema",
)


@dataclass(frozen=True)
class NewRunForm:
    """What the "New run" page sends.

    Attributes:
        store: The name of the store to train on.
        version: The id of the version to train on.
        policy: The model's architecture.
        size: The model's size.
        gpus: The UUIDs of the GPUs to train on. With none, it trains on the CPU.
        parameters: Values for the settings that `describe_parameters` lists. An empty string leaves one unset.
        resume: The name of a run to continue. Its data and its model are used, and the form's are ignored.
        init: The name of a run to fine-tune. Its model is used, and the form's is ignored.
        checkpoint: The step of the checkpoint that `resume` or `init` starts from.
    """

    store: str = ""
    version: str = ""
    policy: Literal["act", "flow"] = "act"
    size: Literal["base", "tiny"] = "base"
    gpus: list[str] = field(default_factory=list)
    parameters: dict[str, str | int | bool] = field(default_factory=dict)
    resume: str | None = None
    init: str | None = None
    checkpoint: int = 0


def describe_parameters() -> list[Json]:
    """Each form parameter's name, default and any integer bounds. They come from TrainConfig, so they cannot drift."""
    config_fields = {config_field.name: config_field for config_field in fields(TrainConfig)}
    descriptions = []
    for name in _FORM_PARAMETERS:
        description: Json = {"name": name, "default": config_fields[name].default}
        parser = config_fields[name].metadata["parse"]
        if isinstance(parser, settings.Integer):
            description |= {"low": parser.low, "high": parser.high}
        descriptions.append(description)
    return descriptions


@dataclass(frozen=True)
class RunLauncher:
    """Starts and resumes runs, on data from `stores` and in the folder of `runs`."""

    stores: StoreCatalog
    runs: RunCatalog

    def start(self, form: NewRunForm) -> str:
        """Start a run in a new folder, and return its name. A form that the trainer would refuse makes no folder."""
        settings.refuse_unknown("parameter", form.parameters, _FORM_PARAMETERS)
        _check_gpus_exist(form.gpus)
        options: dict[str, Any] = {key: value for key, value in form.parameters.items() if value != ""}
        options["gpus"] = _gpus_flag(form.gpus)
        refs = []  # STORE@ID of the data; a continued run has its own
        if form.resume:
            self._check_resumable(self.runs.find(form.resume))
            options["resume"] = self._checkpoint_reference(form.resume, form.checkpoint)
        else:
            refs.append(str(self.stores.version_for_subprocess(form.store, form.version)))
            if form.init:
                options["init"] = self._checkpoint_reference(form.init, form.checkpoint)
            else:
                options["policy"] = form.policy
                options["size"] = form.size

        # This applies the trainer's own checks. It needs an output folder, but does not create it.
        plan = make_plan(options | {"refs": refs or None, "output": self.runs.folder.root / ".unused"})
        if plan.step >= plan.config.steps:
            raise ApiError(400, "no_steps_left")

        job_name = plan.config.job_name or plan.config.policy
        run = create_run_folder(self.runs.folder.root, job_name)
        options["output"] = run.folder
        flags = [f"{settings.flag(key)}={value}" for key, value in options.items()]
        launch(run, job_name, ["train", *refs, *flags], form.gpus)
        return run.folder.name

    def resume(self, name: str) -> None:
        """Restart a run that has ended, in its own folder and on the GPUs that it had."""
        run = self.runs.find(name)
        if is_alive(run):
            raise ApiError(409, "running")
        previous_launch = last_launch(run)
        if previous_launch and not run.config.is_file():
            # The trainer ended before it wrote config.json, which --resume needs. So its command is repeated.
            _check_gpus_exist(previous_launch.gpus)
            launch(run, previous_launch.job_name, previous_launch.arguments, previous_launch.gpus)
            return

        config = self._check_resumable(run)
        if previous_launch:
            gpu_uuids = previous_launch.gpus
            _check_gpus_exist(gpu_uuids)
        else:
            gpu_uuids = _gpus_of_terminal_run(config)
        if config.command == "ppo":
            arguments = ["ppo", f"--resume={run.folder}"]
        else:
            arguments = ["train", f"--gpus={_gpus_flag(gpu_uuids)}", f"--resume={run.folder}"]
        launch(run, str(config.settings.get("job_name")), arguments, gpu_uuids)

    def with_resume_obstacle(self, summary: Json) -> Json:
        """Add `obstacle` to a run's summary: the error that keeps it from being resumed, or None."""
        run = Run(summary["folder"])
        try:
            if run.config.is_file():
                self._check_resumable(run)
        except (ApiError, ConfigError) as error:
            return summary | {"obstacle": error_json(error)}
        return summary | {"obstacle": None}

    def _check_resumable(self, run: Run) -> RunRecord:
        """Check that the run's data still exists and is inside `--stores`, and return the run's config.json."""
        config = _read_config(run)
        for ref in config.refs:
            store_path, version_id = split_reference(ref)
            if "://" in ref or not self.stores.folder.contains(Path(store_path)):
                raise ApiError(400, "data_elsewhere", ref)
            if not Path(store_path, manifest_path(version_id)).is_file():
                raise ApiError(409, "data_gone", ref)
        return config

    def _checkpoint_reference(self, name: str, step: int) -> str:
        """RUN@STEP, after checking that this is a checkpoint of `roboshard train`."""
        run = self.runs.find(name)
        if _read_config(run).command != "train":
            raise ApiError(400, "not_imitation")
        if step not in run.steps():
            raise ApiError(409, "checkpoint_gone")
        return f"{run.folder}@{step}"


def _read_config(run: Run) -> RunRecord:
    if not run.config.is_file():
        raise ApiError(409, "never_started")
    return read_record(run.config, RunRecord)


def _gpus_flag(gpu_uuids: list[str]) -> str:
    """The value of the trainer's --gpus. It can be "all", since `launch` hides every GPU but the chosen ones."""
    return "all" if gpu_uuids else "none"


def _check_gpus_exist(gpu_uuids: list[str]) -> None:
    if not gpu_uuids:
        return
    existing = {gpu.uuid for gpu in read_gpus().cards}
    if not existing.issuperset(gpu_uuids):
        raise ApiError(400, "unknown_gpu")


def _gpus_of_terminal_run(config: RunRecord) -> list[str]:
    """The UUIDs of the GPUs that the settings of a run from a terminal ask for.

    If one cannot be found this raises ApiError and does not choose another, which may be in use by someone else.
    """
    # `roboshard ppo` has no --gpus, but a --device.
    gpus_for_device = "none" if config.settings.get("device") == "cpu" else "all"
    requested = config.settings.get("gpus", gpus_for_device)
    if requested == "none":
        return []
    report = read_gpus()
    if report.state == "error":
        raise ApiError(400, "unknown_gpu", report.error)

    uuid_by_index = {str(gpu.index): gpu.uuid for gpu in report.cards}
    if requested == "all":
        indices = list(uuid_by_index)
    elif requested:
        indices = requested.split(",")
    else:  # without --gpus the trainer takes the first GPU, if there is one
        indices = ["0"] if uuid_by_index else []
    if any(index not in uuid_by_index for index in indices):
        raise ApiError(400, "unknown_gpu")
    return [uuid_by_index[index] for index in indices]
