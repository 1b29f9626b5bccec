"""The commands of docs/growing.md, as they stand there."""

import os
import re
import subprocess

import pytest

from roboshard.store import load_version
from testkit.support import ENVIRONMENT, ROOT, metrics
from tests.days import Day, firsts, steps_of


@pytest.mark.slow
def test_the_page_from_two_folders_to_a_run(tmp_path):
    Day(tmp_path / "data/monday", 1)
    Day(tmp_path / "data/tuesday", 2, version=2, backwards=True)
    for language, text in re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/growing.md").read_text(), re.DOTALL):
        if language == "csv":
            (tmp_path / "edits.csv").write_text(text)
            continue
        if "--append-to" in text:
            Day(tmp_path / "data/wednesday", 3)
        done = subprocess.run(
            ["bash", "-ec", text], cwd=tmp_path, env=os.environ | ENVIRONMENT, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr

    stores = tmp_path / "stores"
    found = steps_of(stores / "arm", said={1: "put the cup on the plate"})
    assert [own[0] for own in found.values()] == [1000, 1100, 1200, 2002, 2200, 3000, 3100, 3200]
    assert load_version(stores / "again").id == load_version(f"{stores}/arm@corrected").id
    assert firsts(stores / "wednesday") == {0: 3000, 1: 3100, 2: 3200}
    assert metrics(tmp_path / "runs/arm", "step")[-1] == (20,)
    assert len((tmp_path / "episodes.csv").read_text().splitlines()) == 7
