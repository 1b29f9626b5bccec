"""Appending to a version, fine-tuning a policy, and keeping its rollouts."""

import json
from unittest import mock

import numpy as np
import pytest
import torch

from roboshard import ConfigError, DamagedError, StoreError
from roboshard.store import load_version
from roboshard.store.identity import Identity
from roboshard.store.marks import Marks
from roboshard.train import fit, load_policy
from roboshard.train.demo.record import record
from roboshard.train.environments import make_env
from roboshard.train.rl.finetuning import FineTuningModel, PreprocessedEnv
from roboshard.train.tabletop import ENV_ID
from testkit import rlds
from testkit.recordings import Recording
from testkit.support import assert_right, assert_same, build, metrics, read_all, shard_paths

TINY = {"size": "tiny", "steps": 2, "batch_size": 4, "num_workers": 1, "eval_freq": 0}


@pytest.mark.slow
def test_appending_gives_what_one_build_would_and_touches_no_old_shard(run, recording, store, tmp_path):
    options = {"val_episodes": 1, "extra": "force", "codec": "zstd", "chunk": 3, "normalize": "quantile"}
    first = build(recording, store, episodes="1:2,0", **options)
    stamps = [path.stat().st_mtime_ns for path in shard_paths(first)]
    both = build(recording, store, append_to=store, episodes="2:", val_ratio=0)
    whole = build(recording, tmp_path / "whole/store", stats_from=first, **options)
    for view in ({}, {"chunk": 5, "gamma": 0.9, "extra": ["force"], "split": "train"}):
        assert_same(read_all(both, **view), read_all(whole, **view))
    ours, theirs = (load_version(ref).manifest for ref in (both, whole))
    assert (ours.tracks, ours.episodes, ours.action) == (theirs.tracks, theirs.episodes, theirs.action)
    assert [path.stat().st_mtime_ns for path in shard_paths(both)[: len(stamps)]] == stamps
    assert (run("verify", store)[0], run("gc", store)[1]) == (0, "would delete 0 files, 0 B\n")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"episodes": "1:"}, "episode 1 does not come after"),
        ({"chunk": 2}, "have --chunk 2"),
        ({"cameras": "wrist,front"}, "have cameras"),
        ({"action": "force"}, "The action has other dimensions"),
        ({"state": "force,success"}, "The state has other dimensions"),
    ],
)
def test_episodes_that_do_not_fit_are_refused(recording, store, options, message):
    first = build(recording, store, episodes="0:2")
    with pytest.raises(ConfigError, match=message):
        build(recording, store, append_to=first, **{"episodes": "2:"} | options)
    assert load_version(store).id == first.id


@pytest.mark.slow
def test_an_append_takes_the_columns_and_asks_about_the_filters(recording, store):
    build(recording, store, episodes="0:2", state="force,success", where="length > 3")
    with pytest.raises(ConfigError, match="Say which are meant"):
        build(recording, store, append_to=store, episodes="2:")
    data = read_all(build(recording, store, append_to=store, episodes="2:", where="length > 3"))
    assert data["raw_state"][:, 0].tolist() == [row / 4 for row in recording.rows(0, 1, 3)]


def test_an_append_can_be_run_again_and_never_replaces_or_hides_damage(recording, store):
    first = build(recording, store, episodes="0:2")
    both = build(recording, store, append_to=store, episodes="2:")
    shard_paths(both)[-1].unlink()
    assert build(recording, store, append_to=store, episodes="2:").id == both.id
    assert_right(store, recording)
    recording.edit_rows(1, lambda rows: rows[0].update(force=[5.0, 5.0], action=[0.0] * 5))
    with pytest.raises(ConfigError, match="has other episodes with these numbers"):
        build(recording, store, append_to=store, episodes="2:")
    shard_paths(first)[0].unlink()
    with pytest.raises(DamagedError, match="Cannot append"):
        build(recording, store, append_to=first, episodes="3:", tag="other")
    assert load_version(store).id == both.id


def test_of_two_appends_at_once_one_is_refused(recording, store, monkeypatch):
    build(recording, store, episodes="0:2")

    def overtaken(append):
        monkeypatch.undo()
        build(recording, store, append_to=store, episodes=2)

    monkeypatch.setattr("roboshard.pipeline.append.Append.begin", overtaken)
    with pytest.raises(StoreError, match="Moving the tag would drop"):
        build(recording, store, append_to=store, episodes=3)
    assert_right(build(recording, store, append_to=store, episodes=3), recording)


def test_a_source_whose_numbers_have_shifted_is_refused(tmp_path, store):
    features, file = rlds.schema({"action": 2}), [{"length": 3}] * 2
    old, new = (rlds.write(tmp_path / str(n), "x", features, train=[file] * n, val=[file]) for n in (1, 2))
    with pytest.raises(ConfigError, match="numbers have shifted"):
        build(new, store, preset="none", episodes="4:", append_to=build(old, store, preset="none"))


def test_rewards_that_only_the_new_episodes_have(tmp_path, store):
    old, new = Recording(tmp_path / "old"), Recording(tmp_path / "new")
    old.edit_all_rows(lambda row: {key: value for key, value in row.items() if key != "next.reward"})
    both = build(new, store, append_to=build(old, store, episodes="0:2"), episodes="2:")
    assert_right(both, new)
    assert np.isnan(read_all(both, extra=["reward"])["reward"]).tolist() == [True] * 29 + [False] * 15


@pytest.fixture(scope="module")
def tabletop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tabletop")
    record(folder / "video", 6)
    return build(folder / "video", folder / "tabletop")


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["act", "flow"])
def test_fine_tuning_starts_from_the_policy_and_gives_one(run, tabletop, tmp_path, policy):
    first = fit(tabletop, tmp_path / "first", policy=policy, **TINY).run
    folder = tmp_path / "tuned"
    flags = ("--num-envs", 2, "--rollout-steps", 4, "--epochs", 1, "--output", folder)
    assert run("ppo", "--init", first, "--steps", 8, "--lr", 0, *flags)[0] == 0
    assert metrics(folder, "kl")[0][0] < 1e-9  # an action is as likely in the update as it was in the rollout
    assert json.loads((folder / "config.json").read_text())["refs"] == [tabletop.ref]
    observation, _ = make_env(ENV_ID).reset(seed=0)
    before = load_policy(first).chunk(observation)
    assert (load_policy(folder)(observation) == before[0]).all()
    assert run("ppo", "--resume", folder, "--steps", 16, "--lr", 0.001)[0] == 0
    assert 0 < abs(load_policy(folder).chunk(observation) - before).max() < np.inf


@pytest.mark.slow
def test_fine_tuning_keeps_the_policys_slots_and_stride(run, tabletop, tmp_path):
    slots = {"grip": "grip", "unused": {"tabletop": []}, "dy": "dy", "dx": "dx"}
    view = {"action_slots": slots, "action_dim": 5, "stride": 2, "action_kind": "position"}
    first = fit(tabletop, tmp_path / "first", names={tabletop.ref: "tabletop"}, **view, **TINY).run

    controller = load_policy(first)
    env = PreprocessedEnv(make_env(ENV_ID), controller)
    sample, _ = env.reset(seed=0)
    batch = torch.utils.data.default_collate([sample])
    means, _ = FineTuningModel(controller.model, controller.preprocessor, noise=0.1)(batch)
    with mock.patch.object(env.env, "step", wraps=env.env.step) as step:
        env.step(means[0].detach().numpy())
    observation, _ = make_env(ENV_ID).reset(seed=0)
    expected = controller.chunk(observation)[0].clip(env.env.action_space.low, env.env.action_space.high)
    np.testing.assert_allclose(step.call_args.args[0], expected, atol=1e-5)

    flags = ("--num-envs", 2, "--rollout-steps", 4, "--epochs", 1, "--steps", 8, "--lr", 0)
    assert run("ppo", "--init", first, "--output", tmp_path / "tuned", *flags)[0] == 0
    scoring = ("--data", tabletop.ref, "--samples", 8, "--json", "--plot", tmp_path / "plot.png")
    status, score, _ = run("eval", tmp_path / "tuned", *scoring)
    assert (status, score) == (0, run("eval", first, *scoring)[1])


@pytest.mark.slow
def test_collected_rollouts_are_what_happened_and_can_be_trained_on(run, tabletop, tmp_path, store):
    policy = fit(tabletop, tmp_path / "first", **TINY).run
    assert run("copy", tabletop, store)[0] == 0
    Marks({Identity(9, 1, 2): "rejected"}).save(load_version(store).storage)
    status, out, _ = run("collect", policy, store, "--episodes", 2, "--seed", 50, "--action-steps", 16)
    old, new = load_version(tabletop), load_version(out.strip())
    assert status == 0
    assert new.id == load_version(store).id
    assert new.episodes["number"].tolist() == [*range(6), 10, 11]  # 9 is taken by the mark
    assert (new.manifest.action, new.manifest.shards[:2]) == (old.manifest.action, old.manifest.shards)
    data = read_all(store, episodes=11, gamma=1)
    env = make_env(ENV_ID)
    observation, _ = env.reset(seed=51)
    columns = [data[key] for key in ("image", "raw_state", "raw_action", "reward", "done")]
    for image, state, action, reward, done in zip(*columns, strict=True):
        assert (state == observation["state"]).all()
        assert abs(image[1].transpose(1, 2, 0) - np.int16(observation["images"]["wrist"])).mean() < 3
        observation, earned, terminated, truncated, _ = env.step(action)
        assert (reward, done) == (earned, terminated or truncated)
    assert set(data["instruction"]) == {observation["instruction"]}
    assert torch.tensor(metrics(fit(store, tmp_path / "again", advantage_temperature=1, **TINY).run, "loss")).isfinite()

    alone = load_version(run("collect", policy, tmp_path / "new", "--episodes", 1, "--action-steps", 16)[1].strip())
    assert (len(alone.episodes), alone.manifest.state) == (1, old.manifest.state)
    assert "nothing to keep" in run("collect", policy, store, "--episodes", 1, "--only-successes")[2]
