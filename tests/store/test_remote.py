"""Stores and sources on an S3 server and a web server, through a network that misbehaves."""

import json
import random
import re
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from torch.utils.data import DataLoader

import roboshard
from roboshard import ConfigError, DamagedError, StorageError, StoreError
from roboshard.cli.main import main
from roboshard.loaders import ShardDataset, ShardLoader, hints
from roboshard.store import load_version
from roboshard.store.storage import open_storage
from testkit import servers
from testkit.recordings import Recording, shown_in
from testkit.servers import upload
from testkit.support import assert_same, build, flip_byte, joined, metrics, python, read_all, rows_of, shard_paths

ARM = "s3://robots/stores/arm"
RECIPE = {"val_episodes": 3, "shard_mb": 0.4, "extra": "force,success"}


@pytest.fixture(scope="module")
def s3(arm, arm_recording):
    with servers.moto("robots") as client:
        upload(client, arm.store, "stores/arm")
        upload(client, arm_recording.root, "raw data/é")
        yield client


def sometimes(*faults, share=0.2, only=""):
    chance = random.Random(0)
    return lambda method, path: chance.choice(faults) if only in path and chance.random() < share else None


@pytest.mark.slow
def test_a_build_from_and_to_s3_has_the_local_id_and_batches(proxy, arm, capsys):
    built = build("s3://robots/raw data/é/", "s3://robots/built/arm", workers=2, **RECIPE)
    assert built.id == arm.id
    assert_same(read_all(built, shuffle=True), read_all(arm, shuffle=True))
    assert build("s3://robots/raw data/é", "s3://robots/built/arm", **RECIPE).shards_written == 0
    assert main(["verify", f"s3://robots/built/arm@{arm.id[:8]}"]) == main(["versions", "s3://robots/built/arm"]) == 0
    assert capsys.readouterr().out.count(arm.id) == 2


@pytest.mark.slow
def test_a_build_through_throttling_and_cut_bodies_skips_nothing(proxy, arm):
    proxy.fault = sometimes(503, 500, 429, "cut")
    built = build("s3://robots/raw data/é", "s3://robots/rough/arm", on_bad_episode="skip", **RECIPE)
    assert built.id == arm.id
    assert main(["verify", built.ref]) == 0


def test_a_server_that_stays_down_fails_the_build_instead_of_skipping(proxy, store, monkeypatch):
    monkeypatch.setenv("ROBOSHARD_DEADLINE", "0.3")
    proxy.fault = sometimes(503, share=1, only="wrist/chunk-000/file-001.mp4")
    with pytest.raises(StorageError, match=r"Gave up on .*file-001\.mp4 after 0\.3 s"):
        build("s3://robots/raw data/é", store, on_bad_episode="skip")


@pytest.mark.slow
def test_a_build_reads_only_the_part_of_a_video_that_it_needs(proxy, s3, tmp_path, store):
    recording = Recording(
        tmp_path / "long",
        (3000, 3000, 5, 3000),
        cameras=("front",),
        options={"qp": "0", "g": "1", "preset": "ultrafast"},
    )
    upload(s3, recording.root, "long")
    assert build("s3://robots/long", store, episodes=2).id == build(recording, tmp_path / "local", episodes=2).id
    assert 0 < sum(proxy.gets(".mp4")) < recording.video(0, 0).stat().st_size / 4


@pytest.mark.slow
def test_an_upload_that_fails_midway_publishes_nothing(proxy, monkeypatch):
    monkeypatch.setenv("ROBOSHARD_DEADLINE", "0")
    storage = open_storage("s3://robots/uploads")
    for proxy.fault in (sometimes(500, share=1, only="partNumber=2"), sometimes(None)):
        assert storage.stat("big") is None
        with storage.draft() as draft:
            draft.write(bytes(20 << 20))
            try:
                draft.publish("big")
            except StorageError as error:
                assert "Gave up" in str(error)
    assert storage.stat("big").size == 20 << 20


@pytest.mark.slow
def test_copy_verify_repair_and_gc_on_s3(proxy, s3, arm, run, store):
    remote, shard = "s3://robots/copied/arm", load_version(arm).manifest.shards[0].path
    assert run("copy", arm.store, remote)[0] == 0
    s3.put_object(Bucket="robots", Key=f"copied/arm/{shard}", Body=shard_paths(arm)[0].read_bytes()[::-1])
    assert f"{shard} does not match its hash" in run("verify", remote)[2]
    assert run("copy", arm.store, remote, "--trust")[1].startswith("copied 1 of")
    assert run("copy", remote, store)[1].endswith(f"@{arm.id}\n")
    for key in (f"copied/arm/{shard}", f"copied/arm/nested/{shard}"):
        s3.create_multipart_upload(Bucket="robots", Key=key)
    assert run("remove", f"{remote}@latest", "--force")[0] == run("gc", remote, "--delete")[0] == 0
    assert s3.list_objects_v2(Bucket="robots", Prefix="copied/")["KeyCount"] == 0
    uploads = s3.list_multipart_uploads(Bucket="robots", Prefix="copied/")["Uploads"]
    assert [upload["Key"] for upload in uploads] == [f"copied/arm/nested/{shard}"]


@pytest.mark.slow
def test_the_loader_rides_out_throttling_stalls_and_cut_bodies(proxy, arm):
    proxy.fault = sometimes(503, 429, "cut", share=0.3)
    with ShardLoader(ARM, 4, split="all", history=1, deadline=30) as loader:
        proxy.fault = sometimes(503, 429, "cut", "stall", share=0.3, only="shards/")
        assert_same(joined(loader), read_all(arm, shuffle=True, history=1))


def test_a_read_that_stalls_is_sent_again(proxy):
    first = iter(["stall"])
    proxy.fault = lambda method, path: next(first, None) if "shards/" in path else None
    assert len(read_all(ARM, deadline=20)["action"]) == 91  # the stall would outlast the deadline


@pytest.mark.slow
def test_bytes_damaged_on_the_way_are_fetched_again(proxy, arm):
    first = iter(["flip"])
    proxy.fault = lambda method, path: next(first, None) if "shards/" in path else None
    assert_same(read_all(ARM), read_all(arm))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "message"),
    [
        (
            "stall",
            StorageError,
            r"Gave up on s3://robots/stores/arm/shards/\w+\.tar after 1 s\. The server did not answer",
        ),
        (503, StorageError, "Gave up on .* The last failure: .*503"),
        (403, StorageError, "was refused. Check the credentials"),
        (400, StorageError, "rejected a request"),
        (404, DamagedError, r"shards/\w+\.tar is missing"),
        ("flip", DamagedError, r"shards/\w+\.tar is damaged"),
    ],
)
def test_a_lasting_fault_is_a_clear_error(proxy, fault, error, message):
    proxy.fault = sometimes(fault, share=1, only="shards/")
    with pytest.raises(error, match=message):
        read_all(ARM, deadline=1)


@pytest.mark.slow
def test_a_shard_that_was_cut(proxy, s3, arm):
    upload(s3, arm.store, "cut")
    path = shard_paths(arm)[0]
    s3.put_object(Bucket="robots", Key=f"cut/shards/{path.name}", Body=path.read_bytes()[:30_000])
    for shuffle in (True, False):
        with pytest.raises(DamagedError, match=f"{path.name} is cut short"):
            read_all("s3://robots/cut", shuffle=shuffle)


@pytest.mark.slow
def test_reads_are_in_flight_together_up_to_the_limit(proxy):
    lock, counts = threading.Lock(), [0]

    def slow(method, path):
        for change in (1, -1) if "shards/" in path else ():
            with lock:
                counts.append(counts[-1] + change)
            time.sleep(0.2 * (change > 0))

    proxy.fault = slow
    read_all(ARM, 4, shuffle=True, in_flight=30)
    assert 20 <= max(counts) <= 30 + 4  # and a few second copies


@pytest.mark.slow
def test_cameras_and_run_length_cut_what_is_read(proxy):
    def traffic(**options):
        proxy.requests.clear()
        read_all(ARM, 8, shuffle=True, in_flight=8, **options)
        return len(proxy.gets("shards/")), sum(proxy.gets("shards/"))

    requests, everything = traffic()
    assert traffic(run_length=8)[0] < requests / 3
    assert everything - traffic(cameras=["wrist"])[1] > 0.9 * 91 * 32 * 64 * 3
    assert everything - traffic(cameras=[])[1] > 1.9 * 91 * 32 * 64 * 3


@pytest.mark.slow
def test_tables_are_fetched_once_for_a_machine_and_only_when_needed(proxy, arm):
    read_all(ARM)
    fetched = len(proxy.gets("objects/"))
    assert_same(read_all(ARM, chunk=3), read_all(arm, chunk=3))
    assert len(proxy.gets("objects/")) == fetched
    read_all(ARM, extra="force")
    assert len(proxy.gets("objects/")) == fetched + 2  # the track, and its checksums


LANES = {"order": "interleaved", "lanes": 4, "run_length": 8}


@pytest.mark.slow
@pytest.mark.parametrize("read_ahead", [None, "600kB"])
def test_interleaved_barcodes_are_right_through_throttling_stalls_and_cut_bodies(proxy, read_ahead):
    with ShardLoader(ARM, 6, split="all", history=1, deadline=30, read_ahead=read_ahead, **LANES) as loader:
        proxy.fault = sometimes(503, "cut", "stall", share=0.3, only="shards/")
        data = joined(loader)
        assert loader.stats()["retries"] > 0
    rows = data["raw_action"][:, 0].astype(int)
    assert sorted(rows) == list(range(91))
    for place, row in enumerate(rows):
        earlier = row - (data["frame_index"][place] > 0)
        assert list(map(shown_in, data["image"][place])) == [(row, 0), (row, 1)]
        assert list(map(shown_in, data["image_history"][place, 0])) == [(earlier, 0), (earlier, 1)]


@pytest.mark.slow
def test_stats_count_what_the_server_saw_and_runs_take_few_requests(proxy):
    counts = {}
    for name, options in (("global", {}), ("runs", LANES), ("history", LANES | {"history": 2})):
        proxy.requests.clear()
        with ShardLoader(ARM, 4, split="all", in_flight=4, **options) as loader:
            joined(loader)
        stats, answers = loader.stats(), proxy.gets("shards/")
        assert stats["samples"] == 91
        assert stats["wait_seconds"] > 0
        assert stats["requests"] - stats["retries"] <= len(answers) <= stats["requests"]
        assert max(answers) * -stats["retries"] <= stats["bytes"] - sum(answers) <= 0
        counts[name] = stats["requests"] - stats["retries"]
    assert counts["runs"] <= counts["history"] < counts["global"] / 3


@pytest.mark.slow
def test_an_interleaved_epoch_is_served_from_the_cache_although_its_runs_are_cut_elsewhere(proxy, arm, tmp_path):
    with ShardLoader(ARM, 8, cache_dir=tmp_path / "cache", **LANES) as loader, ShardLoader(arm, 8, **LANES) as local:
        assert_same(joined(loader), joined(local))
        first = loader.stats()
        assert_same(joined(loader), joined(local))
        assert (first["cache_hits"], loader.stats()["cache_hits"]) == (0, 2 * 79)
        assert loader.stats()["requests"] == first["requests"]


def test_only_the_default_order_on_a_remote_store_gets_a_hint_and_only_once(proxy, arm, caplog):
    hints._hint.cache_clear()
    for ref, options in ((arm, {}), (ARM, {"order": "global"}), (ARM, {"shuffle": False}), (ARM, LANES)):
        ShardLoader(ref, 4, **options)
    assert not caplog.messages
    for _ in range(2):
        ShardLoader(ARM, 4)
    (hint,) = caplog.messages
    assert "order='interleaved'" in hint


@pytest.mark.slow
def test_bench_reports_on_a_bucket(proxy, run):
    status, printed, _ = run("bench", ARM, "--seconds", 0.3, "--batch-size", 8, "--order", "interleaved", "--lanes", 4)
    assert status == 0
    assert 100 < int(re.search(r"(\d+) for 1,000 samples", printed)[1]) < 500
    assert re.search(r"sequential .*B a second; the loader read \d+% of that\nlimit ", printed)


THREADS = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from roboshard import ShardDataset
dataset = ShardDataset(sys.argv[1], split="all", framework="numpy")
def read():
    with ThreadPoolExecutor(8) as threads:
        samples = threads.map(dataset.__getitem__, range(len(dataset)))
        print(*(f"{sample['raw_action'][0]:.0f}:{sample['image'].sum()}" for sample in samples), flush=True)
read()
if os.fork():
    os.wait()
else:
    read()
"""


@pytest.mark.slow
def test_the_dataset_serves_several_threads_also_after_a_fork(proxy, arm):
    expected = " ".join(f"{row}:{image.sum()}" for row, image in enumerate(read_all(arm)["image"]))
    assert python(THREADS, ARM).splitlines() == [expected] * 2


@pytest.mark.slow
def test_a_fully_cached_epoch_makes_no_request_and_damage_in_the_cache_is_mended(proxy, arm, tmp_path):
    with (
        ShardLoader(ARM, 8, cache_dir=tmp_path / "cache", run_length=4) as loader,
        ShardLoader(arm, 8, run_length=4) as local,
    ):
        for damage, requests in ((False, None), (False, 0), (True, 1), (False, 0)):
            if damage:
                flip_byte(next((tmp_path / "cache").glob("*/*/*")), 10)
            proxy.requests.clear()
            assert_same(joined(loader), joined(local))
            assert requests in (None, len(proxy.requests))


READER = """
import sys, xxhash
from roboshard.loaders import ShardLoader
cache = {"cache_dir": sys.argv[2], "cache_limit": "500kB"}
loader = ShardLoader(sys.argv[1], 8, split="all", seed=int(sys.argv[3]), framework="numpy", **cache)
print(sum(xxhash.xxh3_64_intdigest(image.tobytes()) for _ in range(2) for batch in loader for image in batch["image"]))
"""


@pytest.mark.slow
def test_processes_share_a_tiny_cache_which_fills_and_then_keeps(proxy, arm, tmp_path):
    def used():
        return sum(max(path.stat().st_size, path.stat().st_blocks * 512) for path in cache.rglob("*"))

    cache, sizes = tmp_path / "cache", []
    readers = [
        subprocess.Popen([sys.executable, "-c", READER, ARM, cache, str(n)], stdout=subprocess.PIPE, text=True)
        for n in range(3)
    ]
    while any(reader.poll() is None for reader in readers):
        sizes.append(used())
        time.sleep(0.02)
    assert {reader.communicate()[0] for reader in readers} == {python(READER, arm.ref, cache, 0)}
    assert 350_000 < max(*sizes, used()) <= 500_000
    kept = sorted(cache.rglob("*"))
    proxy.requests.clear()
    python(READER, ARM, cache, 9)
    assert sorted(cache.rglob("*")) == kept
    assert len(proxy.gets("shards/")) < 2 * 91 - 20


@pytest.mark.slow
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_the_dataset_works_in_dataloader_workers(proxy, arm, start):
    dataset = ShardDataset({ARM: 1, arm: 1}, split="all")
    assert dataset[5]["frame_index"] == dataset[96]["frame_index"] == 5  # the parent has made requests of its own
    batches = list(DataLoader(dataset, 13, num_workers=2, multiprocessing_context=start, timeout=100))
    dataset.close()
    assert rows_of(batches) == [*range(91), *range(91)]
    assert np.array_equal(joined(batches)["image"], np.tile(read_all(arm)["image"], (2, 1, 1, 1, 1)))


@pytest.mark.slow
def test_an_aws_profile_gives_the_keys_the_region_and_the_endpoint(proxy, arm, tmp_path, monkeypatch):
    keys = "aws_access_key_id = profilekey\naws_secret_access_key = profilesecret"
    (tmp_path / "config").write_text(f"[profile lab]\nregion = eu-west-3\nendpoint_url = {proxy.url}\n{keys}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL", "AWS_REGION"):
        monkeypatch.delenv(name)
    assert_same(read_all(ARM), read_all(arm))
    assert all(
        "Credential=profilekey/" in h["authorization"] and "/eu-west-3/" in h["authorization"]
        for _, _, h, _ in proxy.requests
    )
    monkeypatch.setenv("AWS_PROFILE", "absent")
    with pytest.raises(ConfigError, match=r"profile \(absent\) could not be found"):
        load_version(ARM)


def test_a_store_on_a_web_server_can_be_read_and_not_written(arm, arm_recording):
    with servers.WebFolder(Path(arm.store).parent) as web:
        assert_same(read_all(f"{web.url}/arm@{arm.id[:6]}"), read_all(arm))
        with pytest.raises(StoreError, match="has no tag 'v2'"):
            load_version(f"{web.url}/arm@v2")
        with pytest.raises(StoreError, match="on a web server"):
            build(arm_recording, f"{web.url}/arm")


@pytest.mark.slow
@pytest.mark.extras
def test_a_run_streams_from_s3_and_has_the_losses_of_a_local_one(proxy, arm, tmp_path):
    options = {"size": "tiny", "steps": 3, "log_freq": 1, "batch_size": 4, "num_workers": 1}
    remote = roboshard.fit(ARM, tmp_path / "remote", **options).run
    local = roboshard.fit(arm, tmp_path / "local", order="interleaved", **options).run
    assert json.loads((remote / "config.json").read_text())["settings"]["order"] == "interleaved"
    assert metrics(remote, "loss", "val_loss") == metrics(local, "loss", "val_loss")
    assert len(proxy.gets("shards/")) >= 12
