"""PPO: what it learns, what it never does, and its command."""

import dataclasses
import inspect
import json
import subprocess

import gymnasium
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from examples import ppo_2048
from roboshard import ConfigError
from roboshard.train.rl import PPOTrainer, RolloutBuffer, load_agent
from roboshard.train.rl.config import PPOConfig
from testkit import consoles
from testkit.support import ROOT, command, metrics, wait_until
from tests.docstrings import documented_arguments


class Doors(gymnasium.Env):
    """Door 5 is the best and door 2 the worst, but half are locked, and the observation does not say which."""

    observation_space = spaces.Dict({"step": spaces.Discrete(4)})
    action_space = spaces.Discrete(4, start=2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self._step = 0
        self._length = self.np_random.integers(1, 4)
        return self._observe()

    def _observe(self):
        self._open = self.np_random.permutation(np.int8([1, 1, 0, 0]))
        if self._step >= self._length:  # the last observation allows no action
            self._open[:] = 0
        return {"step": self._step}, {"action_mask": self._open, "walked": self._step, "name": "doors"}

    def step(self, action):
        assert self._open[action - 2], "a masked action was taken"
        self._step += 1
        observation, info = self._observe()
        return observation, float(action), self._step == self._length, False, info


class Corridor(gymnasium.Env):
    """The observation counts 0, 1, 2, 3. At 3 the episode is truncated if `times_out`, and otherwise terminated."""

    observation_space = spaces.Box(0, 9, (1,))
    action_space = spaces.Box(-1, 1, (2,))

    def __init__(self, times_out):
        self._times_out = times_out
        self._position = np.zeros(1, np.float32)

    def reset(self, *, seed=None, options=None):
        self._position[:] = 0
        return self._position.copy(), {}

    def step(self, action):
        assert action in self.action_space
        self._position += 1
        over = bool(self._position[0] == 3)
        return self._position.copy(), 1.0, over and not self._times_out, over and self._times_out, {}


class TenTimes(torch.nn.Module):
    """A model whose value is ten times the observation."""

    def __init__(self):
        super().__init__()
        self.log_std = torch.nn.Parameter(torch.ones(2))

    def forward(self, observation):
        return observation.expand(-1, 2), 10 * observation


@pytest.mark.slow
@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_masked_action_is_never_taken_and_the_best_open_one_is_learned(mode):
    trainer = PPOTrainer(SyncVectorEnv([Doors] * 4, autoreset_mode=mode), rollout_steps=32, lr=0.01, window=50)
    report = trainer.learn(2500)
    masks = np.array([[1, 1, 1, 1], [1, 1, 1, 0], [1, 1, 0, 0], [1, 0, 0, 0]])
    assert [trainer.agent({"step": 0}, mask) for mask in masks] == [5, 4, 3, 2]
    assert 2500 <= report["step"] < 2504
    assert report["step"] / report["episodes"] == pytest.approx(2, abs=0.1)
    assert (report["info/walked"], report["info/walked_best"]) == (report["episode_length"], 3)
    assert report["episode_return_best"] == 15
    assert "info/name" not in report
    assert 0 < report["entropy"] < np.log(2)
    assert np.isfinite([report[key] for key in ("policy_loss", "value_loss", "kl")]).all()


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_time_limit_bootstraps_and_a_true_end_does_not(mode):
    envs = SyncVectorEnv(
        [lambda: Corridor(times_out=True), lambda: Corridor(times_out=False)], copy=False, autoreset_mode=mode
    )
    trainer = PPOTrainer(envs, TenTimes(), rollout_steps=20, gamma=0.5, lam=1)
    trainer.learn(12)
    buffer = trainer.buffer
    real = buffer.real[: len(buffer), 0]
    assert buffer.observations[: len(buffer)][real, 0, 0].tolist() == [0, 1, 2] * 2
    assert buffer.returns[: len(buffer)][real].T.tolist() == [[5.5, 9, 16] * 2, [1.75, 1.5, 1] * 2]


@pytest.mark.slow
def test_it_learns_continuous_actions():
    class Aim(gymnasium.Env):
        observation_space = action_space = spaces.Box(-9, 9, (2,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self._goal = np.float32(self.np_random.uniform(-0.7, 0.7, 2))
            return self._goal, {}

        def step(self, action):
            return self._goal, -float(np.square(action - self._goal).sum()), True, False, {}

    trainer = PPOTrainer(SyncVectorEnv([Aim] * 16), rollout_steps=32, lr=0.003, lr_schedule="linear")
    trainer.learn(6000)
    np.testing.assert_allclose(trainer.agent(np.float32([0.5, -0.4])), [0.5, -0.4], atol=0.15)


def test_noise_can_be_made_to_shrink():
    trainer = PPOTrainer(SyncVectorEnv([lambda: Corridor(times_out=False)]), rollout_steps=3, final_noise=0.2, lr=0.1)
    noises = {report["step"]: trainer.model.log_std.exp().tolist() for report in trainer.rollouts(8)}
    assert noises == {step: pytest.approx([1 - step / 10] * 2) for step in (3, 5, 7, 8)}


def test_the_defaults_and_wrong_use():
    envs = gymnasium.make_vec("CartPole-v1", 2)
    config = PPOTrainer(envs).config
    stated = (config.lr, config.clip, config.value_coef, config.entropy_coef, config.grad_clip, config.epochs)
    assert (*stated, config.minibatch, config.gamma, config.lam) == (1e-4, 0.2, 0.5, 0.01, 0.5, 4, 64, 0.99, 0.95)
    with pytest.raises(ConfigError, match="Did you mean 'epochs'"):
        PPOTrainer(envs, epoch=3)
    with pytest.raises(ConfigError, match="takes a vector environment"):
        PPOTrainer(gymnasium.make("CartPole-v1"))
    with pytest.raises(ConfigError, match="A model must return logits"):
        PPOTrainer(envs, torch.nn.Linear(4, 2)).learn(1)


def test_the_trainers_keywords_have_the_names_types_and_defaults_of_the_settings():
    parameters = inspect.signature(PPOTrainer).parameters.values()
    keywords = {each.name: (each.annotation, each.default) for each in parameters if each.kind is each.KEYWORD_ONLY}
    del keywords["device"]  # the command has it in RunConfig
    assert keywords == {field.name: (field.type, field.default) for field in dataclasses.fields(PPOConfig)}


def test_every_keyword_of_the_trainer_reaches_its_setting():
    changed = {"lr_schedule": "linear", "normalize_advantages": False, "final_noise": 0.123}
    for number, field in enumerate(dataclasses.fields(PPOConfig), 1):
        # Each setting gets a value of its own, so that two swapped keywords would show.
        changed.setdefault(field.name, 100 + number if field.type is int else number / 101)
    trainer = PPOTrainer(SyncVectorEnv([lambda: Corridor(times_out=False)]), **changed)
    assert dataclasses.asdict(trainer.config) == changed


@pytest.mark.parametrize(
    "function",
    [
        PPOTrainer,
        PPOTrainer.learn,
        PPOTrainer.rollouts,
        RolloutBuffer,
        RolloutBuffer.add,
        RolloutBuffer.compute_returns_and_advantages,
        RolloutBuffer.minibatches,
        load_agent,
    ],
)
def test_every_public_argument_is_documented(function):
    documented = list(documented_arguments(function))
    assert documented == [name for name in inspect.signature(function).parameters if name != "self"]


@pytest.mark.slow
def test_the_command_learns_resumes_and_is_scored(run, tmp_path):
    folder = tmp_path / "pole"
    assert run("ppo", "CartPole-v1", "--steps", 2048, "--seed", 1, "--output", folder)[1] == f"{folder}@2048\n"
    assert run("ppo", "CartPole-v1", "--steps", 2048, "--seed", 1, "--output", tmp_path / "same")[0] == 0
    first = metrics(folder, "step", "episode_return", "episodes")
    assert first == metrics(tmp_path / "same", "step", "episode_return", "episodes")
    assert "holds a run" in run("ppo", "CartPole-v1", "--output", folder)[2]
    assert "cannot change it" in run("ppo", "--resume", folder, "--seed", 2)[2]
    assert "is a PPO run" in run("train", "--resume", folder)[2]
    assert run("ppo", "--resume", folder, "--steps", 8192)[0] == 0
    rows = metrics(folder, "step", "episode_return", "episodes")
    assert rows[:8] == first
    assert [row[0] for row in rows] == list(range(256, 8193, 256))
    assert rows[8][2] >= rows[7][2] > 0
    assert json.loads(run("eval", folder, "--episodes", 5, "--json")[1])["mean_return"] > 100
    assert load_agent(f"{folder}@2048")(np.zeros(4)) in (0, 1)
    assert "cannot make 'CartPol-v1'" in run("ppo", "CartPol-v1", "--output", tmp_path / "none")[2]


@pytest.mark.slow
def test_a_run_shows_in_the_console_which_can_stop_and_resume_it(tmp_path):
    def reaches(state, step=0):
        """Wait until the run is in this state and past this step, and return its description."""

        def run_if_there():
            run = console.get("runs/p")
            return run if run["state"] == state and run["step"] > step else None

        return wait_until(run_if_there)

    arguments = command("ppo", "CartPole-v1", "--steps", 10**8, "--output", tmp_path / "runs/p")
    with consoles.serve(tmp_path / "stores", tmp_path / "runs") as console, subprocess.Popen(arguments) as process:
        try:
            wait_until(lambda: console.get("runs"))
            assert reaches("running", 256)["curves"]["points"]["episode_return"]
            console.send("POST", "runs/p/stop")
            assert process.wait(60) == 143
            stopped = reaches("stopped")
            assert [checkpoint["step"] for checkpoint in stopped["checkpoints"]] == [stopped["step"]]
            console.send("POST", "runs/p/resume")
            assert reaches("running", stopped["step"])["log"].count("saved") == 1
        finally:
            process.kill()
            consoles.end_runs(tmp_path / "runs")


def test_2048(run, tmp_path, monkeypatch):
    assert ppo_2048.slide((1, 1, 1, 1)) == ((2, 2, 0, 0), 8)
    assert ppo_2048.slide((2, 0, 1, 1)) == ((2, 2, 0, 0), 4)
    monkeypatch.chdir(ROOT)
    flags = ("--model", "examples.ppo_2048:Player", "--steps", 2048, "--output", tmp_path / "game")
    assert run("ppo", "examples.ppo_2048:Game2048-v0", *flags)[0] == 0  # an illegal move would raise
    assert metrics(tmp_path / "game")[-1]["info/largest_tile_best"] >= 64
    assert json.loads(run("eval", tmp_path / "game", "--episodes", 2, "--json")[1])["mean_return"] > 100
