"""Returns and advantages: the arithmetic, the rollout buffer, and the loader's."""

import numpy as np
import pytest
import torch
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from stable_baselines3.common.buffers import RolloutBuffer as TheirBuffer

from roboshard import ConfigError, RoboshardError
from roboshard.loaders import ShardLoader
from roboshard.store import load_version
from roboshard.train import fit
from roboshard.train.loop.weighting import AdvantageWeights
from roboshard.train.rl import RolloutBuffer, advantages, discounted_returns
from testkit.support import build, metrics, read_all

BOX, MOVES = spaces.Box(-99, 99, (1,)), spaces.Discrete(3)
fractions = st.sampled_from([0.0, 0.5, 0.95, 0.99, 1.0])


@st.composite
def rollouts(draw):
    """Rewards, values, ends, final values (0 at a true end) and last values."""
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    shape = (draw(st.integers(1, 70)), draw(st.integers(1, 4)))  # steps, environments
    rewards, values, finals = rng.normal(size=(3, *shape)).astype(np.float32)
    done = rng.random(shape) < draw(st.sampled_from([0, 0.05, 0.4, 1]))
    return rewards, values, done, finals * done * (rng.random(shape) < 0.5), np.float32(rng.normal(size=shape[1]))


@given(rollouts(), fractions, fractions)
def test_gae_is_that_of_a_plain_loop(rollout, gamma, lam):
    rewards, values, done, finals, last = rollout
    expected, to_go = np.zeros((2, *rewards.shape))
    for env in range(rewards.shape[1]):
        following, advantage, total = last[env], 0.0, 0.0
        for step in reversed(range(len(rewards))):
            if done[step, env]:
                following, advantage, total = finals[step, env], 0.0, 0.0
            advantage = float(rewards[step, env]) + gamma * following - values[step, env] + gamma * lam * advantage
            total = float(rewards[step, env]) + gamma * total
            expected[step, env] = advantage
            to_go[step, env] = total
            following = values[step, env]
    found, returns = advantages(rewards, values, done, last, gamma, lam, finals)
    for ours, theirs in (
        (found, expected),
        (returns, expected + values),
        (discounted_returns(rewards, done, gamma), to_go),
    ):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    normalized, unchanged = advantages(rewards, values, done, last, gamma, lam, finals, normalize=True)
    np.testing.assert_allclose(normalized * found.std() + found.mean(), found, atol=1e-4)
    assert (unchanged == returns).all()


def test_flags_without_the_axis_of_environments_are_refused():
    done = np.array([False, True])
    with pytest.raises(ValueError, match=r"done has the shape \(2,\)"):
        discounted_returns(np.ones((2, 2)), done, 0.5)
    assert discounted_returns(np.ones((2, 2)), done[:, None], 0.5).tolist() == [[1.5, 1.5], [1, 1]]


@given(rollouts(), fractions, fractions)
def test_the_buffer_agrees_with_stable_baselines(rollout, gamma, lam):
    rewards, values, done, finals, last = rollout
    steps, envs = rewards.shape
    ours, theirs = RolloutBuffer(steps, BOX, MOVES, envs), TheirBuffer(steps, BOX, MOVES, "cpu", lam, gamma, envs)
    zeros = np.zeros(envs, np.float32)
    for step in range(steps):
        ours.add(zeros[:, None], zeros, rewards[step], done[step], zeros, values[step], final_value=finals[step])
        # It marks an episode's first step, and its trainer adds a time limit's value to the reward.
        reward, starts = rewards[step] + gamma * finals[step], done[step - 1] * (step > 0)
        theirs.add(zeros[:, None], zeros, reward, starts, torch.tensor(values[step]), torch.tensor(zeros))
    ours.compute_returns_and_advantages(last, gamma, lam)
    theirs.compute_returns_and_advantage(torch.tensor(last), done[-1])
    np.testing.assert_allclose([ours.advantages, ours.returns], [theirs.advantages, theirs.returns], atol=1e-4)


def test_the_buffer_keeps_each_step_together_and_never_wraps():
    space = spaces.Dict({"at": BOX, "more": spaces.Dict({"text": spaces.Text(9)})})
    buffer = RolloutBuffer(3, space, MOVES, num_envs=2)

    def add(step):
        tags = np.array([10 * step, 10 * step + 1])
        observation = {"at": tags[:, None], "more": {"text": tuple(map(str, tags))}}
        buffer.add(observation, tags % 3, tags, True, -tags, 0, np.arange(3) == tags[:, None] % 3, real=tags != 11)

    for step in range(3):
        assert not buffer.full
        add(step)
    with pytest.raises(RoboshardError, match="The buffer is full"):
        add(3)
    with pytest.raises(RoboshardError, match="compute_returns_and_advantages"):
        next(buffer.minibatches(2))
    buffer.compute_returns_and_advantages([5, 5])
    seen = []
    for batch in buffer.minibatches(2):
        tags = batch["observation"]["at"][:, 0].long()
        assert batch["observation"]["more"]["text"] == list(map(str, tags.tolist()))
        assert batch["return"].tolist() == (-batch["log_prob"]).tolist() == tags.tolist()
        assert batch["action_mask"].nonzero()[:, 1].tolist() == batch["action"].tolist() == (tags % 3).tolist()
        seen += tags.tolist()
    assert sorted(seen) == [0, 1, 10, 20, 21]
    buffer.clear()
    add(7)
    buffer.compute_returns_and_advantages(0)
    assert (len(buffer), sorted(next(buffer.minibatches(9))["return"].tolist())) == (1, [70, 71])


def test_the_buffer_takes_a_models_own_tensors_and_refuses_too_few():
    buffer, value = RolloutBuffer(2, BOX, MOVES, num_envs=2), torch.ones(2, 1, requires_grad=True)
    buffer.add(torch.zeros(2, 1), [0, 1], [1, 2], False, value[:, 0], value)
    with pytest.raises(ConfigError, match=r"observation has the shape \(1,\)"):
        buffer.add([0.0], 0, 0, False, 0, 0)
    buffer.compute_returns_and_advantages(value, gamma=1)
    assert buffer.returns[0].tolist() == [2, 3]
    assert discounted_returns([1, 1, np.nan], [0, 1, 1], 1)[:2].tolist() == [2, 1]


@pytest.mark.slow
def test_the_loader_adds_returns(arm, arm_recording, rover, monkeypatch):
    monkeypatch.setattr("roboshard.loaders.views.rewards._ROWS_AT_ONCE", 16)
    data = read_all(arm, gamma=0.9, shuffle=True)
    left = np.array(arm_recording.lengths)[data["episode_index"]] - 1 - data["frame_index"]
    np.testing.assert_allclose(data["return_to_go"], 0.9**left, rtol=1e-6)
    assert (data["done"].tolist(), data["reward"].tolist()) == ((left == 0).tolist(), (1.0 * (left == 0)).tolist())
    assert "return_to_go" not in read_all(arm)
    assert (read_all({arm: 1, rover: 1}, gamma=1, shuffle=True)["return_to_go"] == 1).all()


def test_unknown_rewards_are_named_and_reach_no_other_episode(recording, store):
    recording.edit_rows(0, lambda rows: rows[9].update({"next.reward": float("nan")}))
    built = build(recording, store)
    with pytest.raises(ConfigError, match="episodes 1 of store lack some"):
        ShardLoader(built, 4, gamma=0.9, split="all")
    assert (read_all(built, gamma=1, episodes="0,2")["return_to_go"] == 1).all()
    recording.edit_all_rows(lambda row: {key: value for key, value in row.items() if key != "next.reward"})
    with pytest.raises(ConfigError, match="had no such column"):
        ShardLoader(build(recording, store), 4, gamma=0.9)


@pytest.mark.slow
def test_the_trainer_weighs_its_loss_by_advantage(arm, tmp_path):
    data = {key: torch.tensor(v) for key, v in read_all(arm, gamma=0.9, split="train").items() if v.dtype.kind != "U"}
    weights = AdvantageWeights([load_version(arm)], 0.9, 2.0, torch.device("cpu"))(data)
    returns = data["return_to_go"]
    expected = ((returns - returns.mean()) / returns.std(correction=0) / 2).exp()
    np.testing.assert_allclose(weights, expected / expected.mean(), rtol=1e-4)
    losses = []
    for temperature in (None, 1e6, 0.5):
        options = {"size": "tiny", "steps": 1, "eval_freq": 0, "num_workers": 1, "gamma": 0.9, "save_checkpoint": False}
        losses += metrics(
            fit(arm, tmp_path / str(temperature), advantage_temperature=temperature, **options).run, "loss"
        )[0]
    assert losses[0] == pytest.approx(losses[1], rel=1e-4) != losses[2]
