"""`eval` on recorded data, and `serve` with openpi's own client."""

import contextlib
import json
import subprocess

import gymnasium
import msgpack
import numpy as np
import pytest
from openpi_client.websocket_client_policy import WebsocketClientPolicy
from PIL import Image
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from roboshard.train import fit, load_policy
from roboshard.train.demo.record import record
from roboshard.train.deploy.server import MAX_MESSAGE_BYTES
from roboshard.train.tabletop import ENV_ID
from testkit.support import ROOT, build, command, metrics, read_all
from tests.train.runs import COUNTING, SMALL

pytestmark = pytest.mark.slow

KEY = "s3cret"
SEEDS = range(3)


def test_eval_gives_the_errors_of_each_dimension_and_step_beside_staying_still(run, arm, rover, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = fit(arm, tmp_path / "run", policy=COUNTING, chunk=3, **SMALL).run
    robot, held_out = load_policy(trained), read_all(arm, split="val")
    images, actions = dict.fromkeys(("front", "wrist"), np.zeros((4, 4, 3), np.uint8)), held_out["raw_action"]
    errors = np.full((2, len(actions), 3, 5), np.nan)
    for step, state in enumerate(held_out["raw_state"]):
        truth, guess = actions[step : step + 3], robot.chunk({"images": images, "state": state, "instruction": ""})
        errors[:, step, : len(truth)] = abs(guess[: len(truth)] - truth), abs(actions[max(step - 1, 0)] - truth)

    score = json.loads(run("eval", trained, "--data", arm.store, "--json")[1])
    for index, key in enumerate(("policy", "still")):
        assert [each[key] for _, each in score["by_dimension"]] == pytest.approx(np.nanmean(errors[index], (0, 1)))
        assert [each[key] for each in score["by_step"]] == pytest.approx(np.nanmean(errors[index], (0, 2)))
    assert len(Image.open(tmp_path / "eval-6.png").getcolors(1 << 20)) > 10
    assert f"on 12 val samples of {arm.ref}" in run("eval", trained)[1]
    assert "The policy's action is" in run("eval", trained, "--data", rover)[2]
    speeds = fit(arm, tmp_path / "speeds", policy=COUNTING, chunk=1, action_kind="velocity", **SMALL).run
    assert json.loads(run("eval", speeds, "--json")[1])["by_dimension"][0][1]["still"] == actions[:, 0].mean()
    assert "Choose one" in run("eval", trained, "--data", arm, "--episodes", 3)[2]


def test_eval_shows_a_policy_the_pictures_and_instructions_that_validation_does(run, arm, tmp_path):
    trained = fit(arm, tmp_path / "run", **SMALL).run
    score = json.loads(run("eval", trained, "--json", "--plot", tmp_path / "plot.svg")[1])
    assert score["mean"]["policy"] == pytest.approx(metrics(trained)[-1]["val_action_error"], rel=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """An ACT that knows a few of the demo's episodes well."""
    folder = tmp_path_factory.mktemp("demo")
    record(folder / "source", len(SEEDS))
    store = build(folder / "source", folder / "store", val_ratio=0)
    return fit(store, folder / "run", size="tiny", steps=800, batch_size=8, num_workers=1, eval_freq=0).run


@pytest.fixture(scope="module")
def address(trained):
    arguments = command("serve", trained, "--port", 0, "--api-key", KEY)
    with subprocess.Popen(arguments, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = server.stdout.readline().strip()
            assert address.startswith("ws://127.0.0.1:")
            yield address
        finally:
            server.terminate()


@contextlib.contextmanager
def client(address):
    policy = WebsocketClientPolicy(address, api_key=KEY)
    with policy._ws:
        yield policy


def message(observation):
    return {"images": observation["images"], "state": observation["state"], "prompt": observation["instruction"]}


def test_openpis_client_gets_the_actions_of_load_policy(address, trained):
    observation, _ = gymnasium.make(ENV_ID).reset(seed=9)
    channels_first = {name: image.transpose(2, 0, 1) for name, image in observation["images"].items()}
    expected = load_policy(trained).chunk(observation)
    with client(address) as policy:
        assert policy.get_server_metadata()["action_names"] == load_policy(trained).preprocessor.action.names
        for sent in (message(observation), message(observation) | {"images": channels_first}):
            np.testing.assert_allclose(policy.infer(sent)["actions"], expected, atol=1e-6)


def test_openpis_client_succeeds_in_the_demo_task(address):
    env = gymnasium.make(ENV_ID)
    with client(address) as policy:
        for seed in SEEDS:
            observation, info = env.reset(seed=seed)
            is_over = False
            while not is_over:
                for action in policy.infer(message(observation))["actions"][:8]:
                    clipped = action.clip(env.action_space.low, env.action_space.high)
                    observation, _, terminated, truncated, info = env.step(clipped)
                    is_over = terminated or truncated
                    if is_over:
                        break
            assert info["is_success"]


def test_a_wrong_message_gets_an_error_and_the_server_lives_on(address):
    good = message(gymnasium.make(ENV_ID).reset(seed=0)[0])
    pointers = {b"__ndarray__": True, b"data": bytes(8), b"dtype": "|O", b"shape": [1]}
    with client(address) as policy:
        for wrong, error in [
            ([1], "must be a dictionary"),
            ({"state": good["state"]}, "dictionaries with"),
            (good | {"state": np.zeros(9)}, "state"),
            (good | {"state": np.full(3, np.nan)}, "not finite"),
            (good | {"state": pointers}, "does not have numbers"),
            (good | {"images": {"elsewhere": np.zeros((8, 8, 3), np.uint8)}}, "elsewhere"),
            (good | {"images": dict.fromkeys(good["images"], np.zeros((0, 8, 3), np.uint8))}, "A picture must be"),
            (good | {"prompt": 3}, "must be text"),
        ]:
            with pytest.raises(RuntimeError, match=error):
                policy.infer(wrong)
        for garbage in ("text", b"\xc1", b"\x91" * 100_000, msgpack.packb({"images": {"a": [[1], [1, 2]]}})):
            policy._ws.send(garbage)
            assert "not an observation" in policy._ws.recv()
        assert policy.infer(good)["actions"].shape == (16, 3)
        with pytest.raises(ConnectionClosed, match=f"exceeds limit of {MAX_MESSAGE_BYTES}"):
            policy.infer(good | {"state": np.zeros(MAX_MESSAGE_BYTES, np.uint8)})
    with client(address) as policy:
        assert policy.infer(good)["actions"].shape == (16, 3)


def test_only_those_with_the_key_are_served(run, address, trained):
    with pytest.raises(InvalidStatus, match="401"):
        WebsocketClientPolicy(address, api_key="wrong")
    with pytest.raises(InvalidStatus, match="403"):
        connect(address, origin="http://127.0.0.1:9", additional_headers={"Authorization": f"Api-Key {KEY}"})
    assert "Pass --api-key" in run("serve", trained, "--host", "0.0.0.0")[2]
