"""From the form for a new run to the trainer's command line."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.store import split_reference
from roboshard.train.console.datasets import Datasets, Json
from roboshard.train.console.gpus import read_gpus
from roboshard.train.console.guard import Refusal
from roboshard.train.console.launch import is_alive, last_launch, launch, new_run
from roboshard.train.console.problems import problem
from roboshard.train.console.runs import Runs
from roboshard.train.loop.config import TrainConfig
from roboshard.train.loop.plan import make_plan
from roboshard.train.runs.folder import Run
from roboshard.train.runs.records import RunRecord

PARAMETERS = (
    *("job_name", "batch_size", "steps", "seed", "num_workers"),
    *("eval_freq", "log_freq", "save_checkpoint", "save_freq", "ema"),
)


@dataclass(frozen=True)
class Form:
    """With `resume`, the data and the model are that run's. With `init`, the model is."""

    store: str = ""
    version: str = ""
    policy: Literal["act", "flow"] = "act"
    size: Literal["base", "tiny"] = "base"
    gpus: list[str] = field(default_factory=list)  # UUIDs; none for the CPU
    parameters: dict[str, str | int | bool] = field(default_factory=dict)
    resume: str | None = None
    init: str | None = None
    checkpoint: int = 0  # of either


def describe_parameters() -> list[Json]:
    """The trainer's own defaults and bounds, so that the page cannot drift from them."""
    known, described = {entry.name: entry for entry in fields(TrainConfig)}, []
    for name in PARAMETERS:
        parse = known[name].metadata["parse"]
        bounds = {"low": parse.low, "high": parse.high} if isinstance(parse, settings.Integer) else {}
        described.append({"name": name, "default": known[name].default, **bounds})
    return described


def _present(uuids: list[str]) -> list[str]:
    """The same, unless one of them has gone."""
    if uuids and not set(uuids) <= {card.uuid for card in read_gpus().cards}:
        raise Refusal(400, "unknown_gpu")
    return uuids


def _cards(gpus: str | None) -> list[str]:
    """The UUIDs that a terminal's --gpus meant. It never guesses: the wrong card may be someone else's."""
    if gpus == "none":
        return []
    found = read_gpus()
    if found.state == "error":
        raise Refusal(400, "unknown_gpu", found.error)
    known = {str(card.index): card.uuid for card in found.cards}
    wanted = [*known] if gpus == "all" or not (gpus or known) else (gpus or "0").split(",")
    if not known.keys() >= {*wanted}:
        raise Refusal(400, "unknown_gpu")
    return [known[number] for number in wanted]


@dataclass(frozen=True)
class Training:
    datasets: Datasets
    runs: Runs

    def _resumable(self, run: Run) -> RunRecord:
        record = self.runs.require_config(run)
        for ref in record.refs:
            store, id = split_reference(ref)
            if "://" in ref or not self.datasets.folder.holds(Path(store)):
                raise Refusal(400, "data_elsewhere", ref)
            if not Path(store, f"versions/{id}.json").is_file():
                raise Refusal(409, "data_gone", ref)
        return record

    def describe(self, summary: Json) -> Json:
        """With the `obstacle` that keeps a run from going on, if there is one."""
        run = Run(summary["folder"])
        try:
            if run.config.is_file():
                self._resumable(run)
        except (Refusal, ConfigError) as error:
            return summary | {"obstacle": problem(error)}
        return summary | {"obstacle": None}

    def _checkpoint(self, name: str, step: int) -> str:
        run = self.runs.find(name)
        if self.runs.require_config(run).command != "train":
            raise Refusal(400, "not_imitation")
        if step not in run.steps():
            raise Refusal(409, "checkpoint_gone")
        return f"{run.folder}@{step}"

    def start(self, form: Form) -> str:
        """Returns the run's name. A form that the trainer would refuse makes no folder."""
        settings.refuse_unknown("parameter", form.parameters, PARAMETERS)
        _present(form.gpus)
        options: dict[str, Any] = {key: value for key, value in form.parameters.items() if value != ""}
        options["gpus"], refs = "all" if form.gpus else "none", []
        if form.resume:
            self._resumable(self.runs.find(form.resume))
            options["resume"] = self._checkpoint(form.resume, form.checkpoint)
        else:
            refs = [str(self.datasets.whole(form.store, form.version))]
            model = {"policy": form.policy, "size": form.size}
            options |= {"init": self._checkpoint(form.init, form.checkpoint)} if form.init else model
        plan = make_plan(options | {"refs": refs or None, "output": self.runs.folder.root / ".unused"})
        if plan.step >= plan.config.steps:
            raise Refusal(400, "no_steps_left")
        job_name = plan.config.job_name or plan.config.policy
        run = new_run(self.runs.folder.root, job_name)
        flags = [f"{settings.flag(key)}={value}" for key, value in (options | {"output": run.folder}).items()]
        launch(run, job_name, ["train", *refs, *flags], form.gpus)
        return run.folder.name

    def resume(self, name: str) -> None:
        run = self.runs.find(name)
        if is_alive(run):
            raise Refusal(409, "running")
        before = last_launch(run)
        if before and not run.config.is_file():  # it ended before it had written anything down
            launch(run, before.job_name, before.arguments, _present(before.gpus))
            return
        record = self._resumable(run)
        options, is_ppo = record.settings, record.command == "ppo"
        gpus = (
            _present(before.gpus)
            if before
            else _cards(options.get("gpus", "none" if options.get("device") == "cpu" else "all"))
        )
        arguments = ["ppo"] if is_ppo else ["train", f"--gpus={'all' if gpus else 'none'}"]
        launch(run, str(options.get("job_name")), [*arguments, f"--resume={run.folder}"], gpus)
