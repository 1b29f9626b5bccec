"""tests/released/format-2 is a version with depth, which every later release must read. Never write it again."""

import shutil
from pathlib import Path

import numpy as np

from roboshard.store import load_version
from testkit.support import read_all
from tests.formats import ACTION, millimetres, rgb

STORE = Path(__file__).parent / "released/format-2"


def test_it_is_read_and_verified(run, store):
    assert load_version(STORE).manifest.format == 2
    data = read_all(STORE)
    assert (data["raw_action"] == ACTION[5:8]).all()
    assert (data["image"][:, 0].transpose(0, 2, 3, 1) == rgb()[5:8, ::2, ::4]).all()
    assert (data["depth"][:, 0] == millimetres()[5:8, ::2, ::4] / np.float32(1000)).all()
    assert run("verify", shutil.copytree(STORE, store), "--all")[0] == 0
