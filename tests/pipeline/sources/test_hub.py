"""Sources on the hub: which commit is read, how often the hub is asked, and what happens when it says no."""

import contextlib
import logging
import shutil
from collections import Counter

import pytest

from roboshard import ConfigError, SourceError, StorageError
from roboshard.pipeline.sources import open_source
from roboshard.pipeline.sources.hub import HubStorage
from testkit.support import build
from tests import formats
from tests.hub import Hub, commit_of

ARM = "hf://datasets/lab/arm"
RECIPE = {"val_episodes": 3, "shard_mb": 0.4, "extra": "force,success"}


@pytest.fixture
def start_hub(monkeypatch):
    with contextlib.ExitStack() as stack:

        def start(revisions, **options):
            hub = stack.enter_context(Hub(revisions, **options))
            monkeypatch.setenv("HF_ENDPOINT", hub.url)
            monkeypatch.setenv("HF_TOKEN", "secret")
            return hub

        yield start


@pytest.mark.slow
def test_a_folder_of_a_private_dataset_has_the_local_id(start_hub, arm, arm_recording, tmp_path, store, monkeypatch):
    shutil.copytree(arm_recording, tmp_path / "repository/é 1")
    start_hub({"main": tmp_path, "v1": tmp_path / "repository"})
    assert build(f"{ARM}@v1/é 1", store, workers=2, **RECIPE).id == arm.id
    for wrong, error in (("hf://lab/arm", ConfigError), ("hf://datasets/lab/other", SourceError)):
        with pytest.raises(error):
            build(wrong, store)
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(SourceError, match="set HF_TOKEN"):
        build(ARM, store)


@pytest.mark.slow
def test_a_single_file(start_hub, tmp_path, store):
    folder = formats.write("hdf5", tmp_path / "source", front=formats.rgb())
    start_hub({"main": folder})
    assert build(f"{ARM}/demos.hdf5", store, fps=20).id == build(folder / "demos.hdf5", tmp_path / "local", fps=20).id


def test_the_tag_of_lerobots_format_is_read_and_its_commit_is_printed(start_hub, arm_recording, tmp_path, caplog):
    tagged, older = arm_recording.root, tmp_path / "older"
    start_hub({"main": tmp_path, "v2.1": older, "v3.0": tagged})
    with caplog.at_level(logging.INFO, "roboshard"):
        assert HubStorage(ARM).location == f"{ARM}@{commit_of(tagged)}"
    assert f"at v3.0, which is commit {commit_of(tagged)}" in caplog.text
    assert "@main" in caplog.text
    assert HubStorage(f"{ARM}@main").location == f"{ARM}@{commit_of(tmp_path)}"


def test_such_a_tag_means_nothing_for_another_format(start_hub, tmp_path):
    (tmp_path / "old").mkdir()
    start_hub({"main": tmp_path, "v2.0": tmp_path / "old"})
    assert HubStorage(ARM).location == f"{ARM}@{commit_of(tmp_path)}"


def test_a_file_is_resolved_once_and_the_token_stays_with_the_hub(start_hub, arm, arm_recording, store):
    hub = start_hub({"main": arm_recording.root})
    assert build(ARM, store, **RECIPE).id == arm.id
    resolved = Counter(path for _, path, _, _ in hub.requests if path.endswith((".mp4", ".parquet")))
    assert set(resolved.values()) == {1}
    assert len(hub.downloads.requests) > len(resolved)
    assert not any(headers["authorization"] for _, _, headers, _ in hub.downloads.requests)


def test_an_address_that_has_expired_is_asked_for_again_and_never_shown(start_hub, arm_recording, monkeypatch):
    monkeypatch.setenv("ROBOSHARD_DEADLINE", "0.3")
    hub = start_hub({"main": arm_recording.root})
    storage = HubStorage(ARM)
    for hub.downloads.signature in ("first", "second"):
        assert storage.read("meta/tasks.parquet", 1 << 20) == (arm_recording.root / "meta/tasks.parquet").read_bytes()
    hub.downloads.commits = {}  # the file server now hangs up
    hub.downloads.handle_error = lambda *_: None
    with pytest.raises(StorageError, match="Gave up") as caught:
        storage.read("meta/tasks.parquet", 1 << 20)
    assert "second" not in str(caught.value)


@pytest.mark.slow
def test_a_build_waits_out_limits_that_outlast_its_deadline(start_hub, arm, arm_recording, store, monkeypatch, caplog):
    monkeypatch.setenv("ROBOSHARD_DEADLINE", "0.2")
    hub = start_hub({"main": arm_recording.root}, allowed=4)
    assert build(ARM, store, **RECIPE).id == arm.id
    waits = [message for message in caplog.messages if "limit on requests is reached. Waiting" in message]
    assert len(waits) == hub.refused >= 2  # it never asks again before it may


@pytest.mark.slow
def test_the_first_call_is_retried_and_has_a_timeout(start_hub, arm_recording, monkeypatch):
    monkeypatch.setenv("ROBOSHARD_DEADLINE", "1")
    hub = start_hub({"main": arm_recording.root})
    faults = iter(["stall", 503])
    hub.fault = lambda path: next(faults, None)
    assert len(open_source(ARM).episodes([])) == 6
    hub.fault = lambda path: "stall"
    with pytest.raises(StorageError, match="The server did not answer"):
        open_source(ARM)


def test_a_gated_dataset_is_refused_at_once(start_hub, arm_recording):
    hub = start_hub({"main": arm_recording.root})
    hub.fault = lambda path: 401 if "/resolve/" in path else None
    with pytest.raises(StorageError, match="accept its terms on the hub, and set HF_TOKEN"):
        open_source(ARM)
