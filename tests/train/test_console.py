"""The console's server: access checks, which files it reads, builds from marks, and starting and stopping runs."""

import json
import shutil

import psutil
import pytest

from roboshard import ConfigError
from roboshard.store import load_version
from testkit import consoles
from testkit.support import build, flip_byte, shard_paths, wait_until

TINY = {"size": "tiny", "parameters": {"batch_size": "2", "log_freq": "1", "num_workers": "1"}}


@pytest.fixture(scope="module")
def home(tmp_path_factory, arm):
    folder = tmp_path_factory.mktemp("console")
    shutil.copytree(arm.store, folder / "stores/arm")
    yield folder
    consoles.end_runs(folder / "runs")


@pytest.fixture(scope="module")
def console(home):
    with consoles.serve(home / "stores", home / "runs") as console:
        yield console


def wait_for_state(console, name, *states):
    """Wait until the run is in one of these states, and return its description."""

    def run_if_in_state():
        run = console.get(f"runs/{name}")
        return run if run["state"] in states else None

    return wait_until(run_if_in_state, 120)


def test_every_call_needs_the_token_and_our_host_and_origin(console, arm):
    assert console.address.startswith("127.0.0.1:")
    calls = [("GET", "stores"), ("GET", f"stores/arm/{arm.id}/episodes/0/steps"), ("POST", "runs"), ("GET", "/docs")]
    for method, route in calls:
        for given in (None, "Bearer", f"Bearer {console.token}x", "Bearer é"):
            assert console.ask(method, route, Authorization=given) == (401, {"code": "token", "detail": ""})
    for header in ({"Host": "example.com"}, {"Origin": "http://example.com"}, {"Origin": "null"}):
        assert console.ask("GET", "stores", **header)[0] == console.ask("GET", "/", **header)[0] == 403
    assert console.ask("GET", "stores", Host="localhost:9", Origin="http://localhost:9")[0] == 200
    assert console.ask("POST", "runs", **{"Content-Length": str(2 << 20)})[0] == 413


def test_nothing_outside_the_two_folders_is_read(console, home, arm):
    (home / "secret").write_text("secret")
    (home / "stores/linked").symlink_to(arm.store)
    for name in ("foreign", "leaky"):
        (home / "runs" / name).mkdir(parents=True)
        (home / "runs" / name / "config.json").write_text(json.dumps({"format": 1, "refs": [arm.ref], "settings": {}}))
    (home / "runs/leaky/log.txt").symlink_to(home / "secret")
    assert "linked" not in [store["name"] for store in console.get("stores")["stores"]]
    routes = (
        "stores/linked",
        "stores/..",
        "stores/%2e%2e%2fstores%2farm",
        "runs/leaky",
        "runs/..",
        "/static/../app.py",
    )
    assert {console.ask("GET", route)[0] for route in (*routes, "stores/arm/latest/episodes")} == {404}
    assert console.ask("POST", "runs/foreign/resume")[1]["code"] == "data_elsewhere"
    shard = shard_paths(shutil.copytree(arm.store, home / "stores/holed"))[0]
    shard.unlink()
    shard.symlink_to(shard_paths(arm)[0])
    assert "leads out" in console.ask("GET", f"stores/holed/{arm.id}/episodes/0/steps?start=0&count=1")[1]["detail"]
    shutil.rmtree(home / "stores/holed")


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"policy": "os:system"}, "policy"),
        ({"parameters": {"output": "/tmp/x"}}, "no parameter 'output'"),
        ({"parameters": {"steps": "0"}}, "--steps must be"),
        ({"parameters": {"job_name": "a\nb"}}, "one line"),
        ({"gpus": ["0; rm"]}, "unknown_gpu"),
    ],
)
def test_a_wrong_form_starts_nothing(console, home, arm, change, words):
    before = list(home.glob("runs/*"))
    status, answer = console.ask("POST", "runs", {"store": "arm", "version": arm.id} | change)
    assert status == 400
    assert words in str(answer)
    assert list(home.glob("runs/*")) == before


def test_episodes_are_paged_and_filtered(console, arm):
    route = f"stores/arm/{arm.id}"
    console.send("PUT", f"{route}/marks", {"episodes": [1, 4], "mark": "rejected"})
    page = console.get(f"{route}/episodes?mark=unmarked&offset=1&limit=2")
    assert (page["total"], [(e["number"], e["split"]) for e in page["episodes"]]) == (4, [(2, "train"), (3, "val")])
    assert console.ask("PUT", f"{route}/marks", {"episodes": [77], "mark": "approved"})[0] == 404
    assert console.ask("POST", f"{route}/build", {"tag": "x"})[1]["code"] == "nothing_to_train"
    rest = console.send("PUT", f"{route}/marks", {"episodes": [0, 1], "mark": "approved", "only_unmarked": True})
    assert rest["marks"] == {"approved": 1, "rejected": 2, "held_out": 0}


@pytest.mark.slow
def test_a_held_out_episode_never_reaches_training(console, home, recording, run):
    store = home / "stores/guarded"
    first = build(recording, store, val_episodes=0, codec="jpeg", extra="force", resize="pad", chunk=4)
    route = f"stores/guarded/{first.id}"
    console.send("PUT", f"{route}/marks", {"episodes": [0], "mark": "approved"})
    assert console.send("PUT", f"{route}/marks", {"episodes": [2], "mark": "held_out"})["versions"][0]["leaked"] == "2"
    for source, target in ((recording, store), (first.ref, home / "elsewhere")):
        with pytest.raises(ConfigError, match="Episodes 2 are marked as held out"):
            build(source, target, val_ratio=0)
    console.send("POST", f"{route}/build", {"unmarked": True})
    wait_until(lambda: console.get("stores/guarded")["build"]["state"] in ("built", "failed"))
    built = console.get("stores/guarded")["build"]
    assert load_version(f"{store}@{built['id']}").episodes["split"].tolist() == [1, 0, 1, 0]
    found = json.loads(run("diff", first, f"{store}@curated", "--json")[1])
    assert found["changed"] == {"split": [2]}
    assert found["recipe"].keys().isdisjoint({"codec", "extra", "resize", "chunk"})
    flip_byte(store / "marks.json", -30)
    assert "marks.json does not match" in run("verify", store)[2]
    assert ["error" in each for each in console.get("stores")["stores"]] == [False, True]


@pytest.mark.slow
def test_a_build_takes_what_is_left_of_a_correction_and_is_reported_despite_a_mark_meanwhile(console, home, recording):
    whole = build(recording, home / "stores/cut", val_ratio=0)
    cut = build(recording, whole.store, val_ratio=0, edits=[{"episode": 1, "start": 3, "stop": 10}])
    console.send("PUT", f"stores/cut/{whole.id}/episodes/1/correction", {"start": 1, "stop": 8})
    console.send("POST", f"stores/cut/{cut.id}/build", {"unmarked": True})
    console.send("PUT", f"stores/cut/{cut.id}/marks", {"episodes": [0], "mark": "approved"})
    id = wait_until(lambda: console.get("stores/cut")["build"]["id"])
    assert load_version(f"{whole.store}@{id}").episodes[["first_frame", "length"]][1].tolist() == (3, 5)
    shutil.rmtree(whole.store)


@pytest.mark.slow
def test_a_run_outlives_its_console_and_a_crash_is_explained(console, home, arm):
    with consoles.serve(home / "stores", home / "runs") as brief:
        name = brief.send("POST", "runs", {"store": "arm", "version": arm.id, **TINY})["name"]
    wait_until((home / "runs" / name / "config.json").exists)
    assert console.get(f"runs/{name}")["state"] == "running"
    assert console.ask("POST", f"runs/{name}/resume")[1]["code"] == "running"
    (trainer,) = psutil.Process(json.loads((home / "runs" / name / "launch.json").read_text())["pid"]).children()
    trainer.kill()
    assert wait_for_state(console, name, "crashed")["cause"] == "killed"

    assert console.send("POST", f"runs/{name}/resume")["state"] == "starting"
    console.send("POST", f"runs/{name}/stop")
    assert wait_for_state(console, name, "stopped", "crashed")["state"] == "stopped"

    console.send("POST", f"runs/{name}/resume")
    status = home / "runs" / name / "status.json"
    wait_until(lambda: json.loads(status.read_text())["pid"] != trainer.pid)
    psutil.Process(json.loads(status.read_text())["pid"]).suspend()
    assert console.send("POST", f"runs/{name}/stop")["state"] == "stopping"
    console.send("POST", f"runs/{name}/kill")
    assert wait_for_state(console, name, "stopped", "crashed")["state"] == "stopped"


def test_a_terminals_run_resumes_on_its_own_gpus_or_not_at_all(console, home, arm):
    folder = home / "runs/theirs"
    folder.mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps({"format": 1, "refs": [], "settings": {"gpus": "1,2"}}))
    console.set_driver(consoles.BROKEN_DRIVER)
    assert "mismatch" in console.ask("POST", "runs/theirs/resume")[1]["detail"]
    console.set_driver(consoles.TWO_GPUS)
    console.send("POST", "runs/theirs/resume")
    assert json.loads((folder / "launch.json").read_text())["gpus"] == ["GPU-bbbb", "GPU-cccc"]


@pytest.mark.slow
def test_a_run_that_cannot_start_shows_the_trainers_error(console, arm):
    console.set_driver(consoles.TWO_GPUS)
    name = console.send("POST", "runs", {"store": "arm", "version": arm.id, "gpus": ["GPU-bbbb"], **TINY})["name"]
    assert wait_for_state(console, name, "crashed")["error"].startswith("--gpus is all, and torch finds 0 GPUs")
