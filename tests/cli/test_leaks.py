"""Passwords are not saved or shown, and names in data do not drive a terminal."""

import pytest
import tomllib
from packaging.requirements import Requirement

from roboshard.store.storage import refuse_secrets
from testkit.support import ROOT, build

ESCAPE = "\x1b]0;owned\x07\x9b"


@pytest.mark.parametrize(
    "url",
    [
        "http://me:hunter2@127.0.0.1:9/arm",
        "http://me:hunter2@127.0.0.1:9",
        "http://hunter2@127.0.0.1:9/arm@latest",
        "http://127.0.0.1:9/arm?sig=hunter2",
        "s3://KEY:12/hunter2@bucket/arm",
        "s3://me@lab:hunter2@bucket/arm",
    ],
)
def test_a_url_with_a_password_is_refused_and_not_repeated(run, arm, recording, tmp_path, url):
    for command in (
        ("train", url, "--output", tmp_path / "run"),
        ("info", url),
        ("build", url, tmp_path / "store"),
        ("build", recording.root, url),
        ("copy", arm, url),
    ):
        status, out, err = run(*command)
        assert status == 2, command
        assert "holds a password" in err, command
        assert "hunter2" not in out + err, command
    assert not (tmp_path / "run").exists()


def test_references_with_a_port_a_tag_or_a_revision_are_no_passwords():
    urls = ["http://127.0.0.1:80@latest", "http://[::1]:80/a@v1", "s3://bucket@v1", "hf://datasets/a/b@main/c", "a:b@c"]
    assert list(map(refuse_secrets, urls)) == [None] * 5


def test_escape_codes_in_names_are_spelled_out(run, recording, store, tmp_path):
    column = f"force{ESCAPE}"
    recording.edit_all_rows(lambda row: row | {column: row["force"]})
    recording.edit_info(lambda info: info["features"].update({f"observation.images.{ESCAPE}": {"dtype": "video"}}))
    (recording.root / f"data/{ESCAPE}.parquet").touch()
    build(recording, store, extra=[column])
    for command in (
        ("doctor", recording.root, "--workers", 1),
        ("build", recording.root, store, "--dry-run", "--workers", 1),
        ("build", recording.root, store, "--action", "absent", "--workers", 1),
        ("info", store),
    ):
        printed = "".join(run(*command)[1:])
        assert "\\x1b]0;owned" in printed, command
        assert not set("\x1b\x07\x9b") & set(printed), command
    assert run("export", store, tmp_path / "arm.zarr", "--format", "zarr")[0] == 0
    assert all(path.name.isprintable() for path in (tmp_path / "arm.zarr").rglob("*"))


@pytest.mark.parametrize(
    ("extra", "name", "faulty", "sound"),
    [("wan", "torch", "2.9.1", "2.10"), ("pipeline", "polars", "1.44.2", "2.0"), ("train", "gymnasium", "1.3", "1.4")],
)
def test_releases_that_run_code_or_change_results_are_not_installed(extra, name, faulty, sound):
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"][extra]
    (allowed,) = (needed.specifier for needed in map(Requirement, listed) if needed.name == name)
    assert faulty not in allowed
    assert sound in allowed
