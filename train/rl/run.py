"""Runs `roboshard ppo`: resolves the settings, makes the environments and the model, and drives `PPOTrainer`.

It writes the same kind of run folder as `roboshard train`, with config.json, metrics.jsonl and checkpoints, so that
stopping, resuming, `roboshard eval` and the console work for both.
"""

import contextlib
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import gymnasium
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from torch import nn

from roboshard.config import settings
from roboshard.errors import ConfigError
from roboshard.loaders import Preprocessor
from roboshard.train.deploy.inference import Controller, load_policy
from roboshard.train.environments import make_env
from roboshard.train.rl.agent import make_model
from roboshard.train.rl.config import FIXED, PPOConfig, RunConfig, tuned
from roboshard.train.rl.finetuning import POLICY_PREFIX, FineTuningModel, PreprocessedEnv
from roboshard.train.rl.ppo import PPOTrainer
from roboshard.train.runs import checkpoints
from roboshard.train.runs.checkpoints import Checkpoint, CheckpointRecord
from roboshard.train.runs.folder import Run, Start, find_checkpoint, resuming
from roboshard.train.runs.records import RunRecord
from roboshard.train.runs.session import Trained, session
from roboshard.train.runs.stopping import stop_requests
from roboshard.train.tabletop import ENV_ID

_DEFAULT_TIME_LIMIT = 1000  # steps in a training episode, for an environment that has no time limit itself
_LOG_INTERVAL_SECONDS = 2.0  # between two lines of the log; metrics.jsonl gets a line for every rollout


@dataclass(frozen=True)
class _PPOJob:
    """The checked settings of one invocation of `roboshard ppo`."""

    start: Start  # the run folder to write to, and the checkpoint to resume from, if any
    env_id: str
    run_config: RunConfig
    ppo_config: PPOConfig

    def flat_settings(self) -> dict[str, Any]:
        """All settings in one dictionary, as config.json stores them."""
        return {"env": self.env_id} | asdict(self.run_config) | asdict(self.ppo_config)


def run_ppo(options: Mapping[str, Any]) -> Trained:
    """Train until the last step or a request to stop.

    `options` may have `env`, `output`, `resume`, and the fields of RunConfig and PPOConfig. None means "not set".
    """
    settings.refuse_unknown("PPO setting", options, ["env", "output", "resume", *settings.keys(RunConfig, PPOConfig)])
    job = _resolve_job(options)
    config = job.run_config
    resumed = Checkpoint(job.start.checkpoint) if job.start.checkpoint else None
    torch.default_generator.manual_seed(job.ppo_config.seed)

    # `record` has what every checkpoint.json of this run will have in common.
    record = CheckpointRecord(step=0, refs=[], datasets=[], env=job.env_id, model=config.model)
    controller = None  # the imitation policy with its preprocessor, when fine-tuning
    if config.init:
        controller, record = _load_imitation_policy(config.init, config, resumed, record)
    preprocessors = [controller.preprocessor] if controller else []

    with contextlib.ExitStack() as stack:
        should_stop = stack.enter_context(stop_requests(job.start.run))
        model, envs = _make_model_and_envs(job, controller, stack)
        trainer = PPOTrainer(envs, model, device=config.device, **asdict(job.ppo_config))
        if resumed:
            resumed.load_weights(model)
            resumed.restore(model, trainer.optimizer)
            trainer.episodes.load_state_dict(resumed.record.episodes)
        _train(job, trainer, record, preprocessors, should_stop)
    return Trained(job.start.run.folder, trainer.steps, trainer.steps >= config.steps)


def _resolve_job(options: Mapping[str, Any]) -> _PPOJob:
    """Lay the options over the resumed run's settings, or over the environment's tuned defaults, and check them."""
    overrides = {key: value for key, value in options.items() if value is not None}
    output = overrides.pop("output", None)
    resume = overrides.pop("resume", None)
    if overrides.get("init"):
        overrides["init"] = str(find_checkpoint(overrides["init"]).absolute())

    if resume:
        start, resumed_record = resuming(resume, output)
        if resumed_record.command != "ppo":
            raise ConfigError(f"{resume} is an imitation run. Fine-tune it with --init, or use `roboshard train`.")
        defaults = resumed_record.settings
    else:
        if not output or not (overrides.get("env") or overrides.get("init")):
            raise ConfigError("Give an ENV_ID or --init RUN, and --output DIR; or --resume RUN.")
        start = Start(Run(output))
        env_id = overrides.get("env", ENV_ID)
        defaults = {"env": env_id, "job_name": f"ppo {env_id}", **tuned(env_id, "init" in overrides)}

    merged = defaults | overrides
    run_config = settings.parse(RunConfig, merged, settings.flag)
    ppo_config = settings.parse(PPOConfig, merged, settings.flag)
    job = _PPOJob(start, settings.text("ENV_ID", merged["env"]), run_config, ppo_config)
    if resume:
        new_settings = job.flat_settings()
        for key in FIXED:
            if new_settings[key] != defaults[key]:
                raise ConfigError(f"{key} was {defaults[key]}, and --resume cannot change it.")
    if start.step >= run_config.steps:
        raise ConfigError(f"The checkpoint is at step {start.step}. Give more --steps than that.")
    if run_config.init and run_config.model:
        raise ConfigError("Give --init or --model, not both.")
    start.check_output()
    return job


def _load_imitation_policy(
    init: str, config: RunConfig, resumed: Checkpoint | None, record: CheckpointRecord
) -> tuple[Controller, CheckpointRecord]:
    """Load the policy to fine-tune, and add to `record` what `load_policy` needs to load the fine-tuned one."""
    if resumed:
        checkpoint = resumed
        dataset = None  # a fine-tuning checkpoint has only one dataset
    else:
        checkpoint = Checkpoint(find_checkpoint(init))
        dataset = config.dataset
    controller = load_policy(checkpoint.folder, dataset=dataset, device=config.device)
    if controller.model.spec.text_encoder == "stored":
        raise ConfigError("A policy that reads stored embeddings cannot be fine-tuned.")
    index = checkpoint.dataset_index(dataset)
    this_dataset = slice(index, index + 1)  # a list that an older checkpoint lacks stays empty
    record = replace(
        record,
        refs=checkpoint.record.refs[this_dataset],
        datasets=checkpoint.record.datasets[this_dataset],
        strides=checkpoint.record.strides[this_dataset],
        action_kinds=checkpoint.record.action_kinds[this_dataset],
        spec=checkpoint.spec,
        prefix=POLICY_PREFIX,
        action_steps=1,  # PPO trains only the first action of each chunk
    )
    return controller, record


def _make_model_and_envs(
    job: _PPOJob, controller: Controller | None, stack: contextlib.ExitStack
) -> tuple[nn.Module, SyncVectorEnv]:
    """Make the model to train, and the environments, which `stack` will close."""
    config = job.run_config

    def make_one_env() -> gymnasium.Env[Any, Any]:
        env = make_env(job.env_id, _DEFAULT_TIME_LIMIT)
        return PreprocessedEnv(env, controller) if controller else env

    model: nn.Module | None = None
    if controller:
        model = FineTuningModel(controller.model, controller.preprocessor, config.noise)
    envs = SyncVectorEnv([make_one_env] * config.num_envs, copy=False, autoreset_mode=AutoresetMode.SAME_STEP)
    stack.callback(envs.close)
    if model is None:  # a model that is trained from scratch takes its sizes from the environments' spaces
        model = make_model(config.model, envs.single_observation_space, envs.single_action_space, config.noise)
    return model, envs


def _train(
    job: _PPOJob,
    trainer: PPOTrainer,
    record: CheckpointRecord,
    preprocessors: list[Preprocessor],
    should_stop: Callable[[], bool],
) -> None:
    """Run the rollouts. After each, write its metrics, and save a checkpoint if one is due or training ends."""
    config = job.run_config
    run_record = RunRecord(record.refs, job.flat_settings(), "ppo")
    with session(job.start, run_record, lambda: trainer.steps, config.steps) as metrics:
        previous_step = trainer.steps
        last_log_time = 0.0
        for report in trainer.rollouts(config.steps):
            step = int(report.pop("step"))
            is_last = should_stop() or step >= config.steps
            should_log = is_last or time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS
            if should_log:
                last_log_time = time.monotonic()
            # Every line has an episode_return. Until an episode has ended it is NaN, which is written as null.
            metrics.add(step, {"episode_return": float("nan")} | report, should_log)

            is_save_due = step // config.save_freq > previous_step // config.save_freq
            if is_last or is_save_due:
                metrics.flush()
                folder = job.start.run.checkpoint(step)
                record_at_step = replace(record, step=step, episodes=trainer.episodes.state_dict())
                checkpoints.save(folder, trainer.model, trainer.optimizer, preprocessors, record_at_step)
            if is_last:
                break
            previous_step = step
