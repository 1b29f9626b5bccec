"""Stock webdataset reads the shards, with the code that the docs give and none of ours."""

import json
import os
import subprocess

import numpy as np
import pytest

from testkit.recordings import Recording
from testkit.support import ENVIRONMENT, ROOT, build, python, read_all
from tests.manual.reader import blocks_of

pytestmark = pytest.mark.slow

LIST_SHARDS, RECIPE = (block.code for block in blocks_of((ROOT / "docs/how-to/webdataset.md").read_text()))
REPORT = """
import json, sys
def summary(batch):
    for about, image, chunk in zip(batch["json"], batch["image.wrist." + sys.argv[1]], batch["action_chunk.npy"]):
        yield about["episode_index"], about["frame_index"], float(np.asarray(image).mean()), float(chunk.sum())
print(json.dumps([list(summary(batch)) for batch in loader]))
assert "roboshard" not in sys.modules
"""


def run_recipe(built, extension, folder, recipe=RECIPE):
    list_shards = LIST_SHARDS.replace("stores/arm", built.ref)
    subprocess.run(["bash", "-ec", list_shards], cwd=folder, env=os.environ | ENVIRONMENT, check=True)
    return json.loads(python(recipe + REPORT, extension, cwd=folder))


@pytest.mark.parametrize(("codec", "extension"), [("raw", "npy"), ("zstd", "npy.zst"), ("jpeg", "jpg")])
def test_the_recipe_reads_every_sample_once(arm_recording, store, tmp_path, codec, extension):
    built = build(arm_recording, store, codec=codec, shard_mb=0.4)
    ours = read_all(built, split="train")
    expected = [
        ours["episode_index"],
        ours["frame_index"],
        ours["image"][:, 1].mean((1, 2, 3)),
        ours["action_chunk"].sum((1, 2)),
    ]
    samples = sorted(sample for batch in run_recipe(built, extension, tmp_path) for sample in batch)
    np.testing.assert_allclose(samples, np.transpose(expected), atol=0.05)


def test_the_recipe_mixes_episodes(tmp_path, store):
    """With a buffer that is smaller than a shard, as it is in real use."""
    recording = Recording(tmp_path / "source", (40,) * 64, cameras=("wrist",))
    built = build(recording, store, image_size=4, shard_mb=0.7, val_ratio=0)
    assert "BUFFER = 2000" in RECIPE
    batches = run_recipe(built, "npy", tmp_path, RECIPE.replace("BUFFER = 2000", "BUFFER = 60"))
    assert np.mean([len({sample[0] for sample in batch}) for batch in batches]) > 12
