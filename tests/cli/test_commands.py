"""The commands, as a user runs them."""

import contextlib
import json
import os
import pty
import re
import subprocess

import pytest

from roboshard.store import load_version
from testkit.support import build, command, shard_paths


def test_build_prints_the_reference_alone_and_plain_progress(run, recording, store):
    status, out, err = run("build", recording.root, "--image-size", "32", store, "--workers", 1)
    assert status == 0
    assert out == f"{store}@{load_version(store).id}\n"
    assert re.search(r"^writing: 44/44 samples, [\d,]+ samples/s, 0:00:00 left$", err, re.MULTILINE)
    assert "\x1b" not in err


def test_build_reports_in_lines_of_json(run, recording, store):
    status, out, _ = run("build", recording.root, store, "--image-size", 32, "--workers", 1, "--json")
    *progress, built = map(json.loads, out.splitlines())
    assert status == 0
    assert built["event"] == "built"
    assert built["id"] == load_version(store).id
    assert built["samples"] == 44
    assert progress[0] == {"event": "progress", "stage": "checking", "done": 0, "total": 4}
    assert progress[-1] == {"event": "progress", "stage": "writing", "done": 44, "total": 44}

    status, out, err = run("build", recording.root, store, "--cameras", "absent", "--workers", 1, "--json")
    assert status == 2
    assert json.loads(out) == {"event": "error", "message": err.removeprefix("error: ").strip()}


def test_every_command_is_listed_and_has_help(run, capsys):
    names = re.findall(r"^  ([a-z-]+)  ", run("--help")[1], re.MULTILINE)
    assert len(names) == 24
    for name in names:
        with pytest.raises(SystemExit):
            run(name, "--help")
        assert capsys.readouterr().out.startswith(f"usage: roboshard {name}")


@pytest.mark.slow
def test_a_terminal_gets_a_bar(recording, store):
    reader, terminal = pty.openpty()
    arguments = command("build", recording.root, store, "--workers", 1)
    shown = b""
    with subprocess.Popen(arguments, stderr=terminal, stdout=subprocess.DEVNULL, env=os.environ | {"TERM": "xterm"}):
        os.close(terminal)
        with contextlib.suppress(OSError), open(reader, "rb", buffering=0) as screen:
            while data := screen.read(4096):
                shown += data
    assert b"\x1b[" in shown
    assert b"44/44 samples" in shown


def test_dry_run(run, recording, store):
    status, out, _ = run("build", recording.root, store, "--dry-run", "--workers", 1)
    assert status == 0
    inventory, estimate = out.split("\n\n")
    assert "left out: it is in neither the state nor the action (--extra force takes it)" in inventory
    rows = [line.split()[0] for line in estimate.splitlines()]
    assert rows == ["episodes", "samples", "shards", "raw", "zstd", "jpeg", "time"]


def test_info_and_urls(run, arm):
    out = run("info", arm.store)[1]
    for words in (arm.id, "91 in 6 episodes", "val      12 samples in 1 episodes", "front 32x64, wrist 32x64 (raw)"):
        assert words in out
    assert run("urls", arm)[1].split() == list(map(str, shard_paths(arm, "train")))
    assert run("urls", arm, "--split", "val")[1].split() == list(map(str, shard_paths(arm, "val")))


def test_versions_lists_the_newest_first_with_tags(run, recording, store):
    first = build(recording, store, tag="v1")
    second = build(recording, store, chunk=2)
    lines = [line.split() for line in run("versions", store)[1].splitlines()]
    assert [(line[0], line[-1]) for line in lines] == [(second.id, "latest"), (first.id, "v1")]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["biuld"], "Did you mean 'build'"),
        (["build", "a", "b", "--codek", "raw"], "Did you mean '--codec'"),
        (["build", "a"], "Give a STORE"),
        (["build", "ftp://a/b", "c"], "unknown scheme 'ftp'"),
        (["build", "--config", "absent.yaml"], "Cannot read absent.yaml"),
        (["info", "nowhere"], "There is no store"),
        (["versions", "nowhere"], "There is no store"),
    ],
)
def test_an_expected_failure_is_one_message(run, arguments, message):
    status, out, err = run(*arguments)
    assert status != 0
    assert out == ""
    assert err.count("\n") == 1
    assert message in err
