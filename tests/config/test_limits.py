"""Settings past a stated limit are refused by name, within a budget of processor time and memory."""

import subprocess

import pytest

from testkit.oversized import CASES, fills_the_disk
from testkit.support import command

pytestmark = pytest.mark.slow

# Not a target for speed, which the benchmark `refusals` has: it only ends what would otherwise take minutes.
CAPPED = 'ulimit -d 2000000 -t 20; exec "$@"'


@pytest.fixture(scope="module")
def long_recording(tmp_path_factory):
    return fills_the_disk(tmp_path_factory.mktemp("long"))


@pytest.mark.parametrize("case", CASES)
def test_it_is_refused(long_recording, tmp_path, case):
    text, message = CASES[case]
    (tmp_path / "recipe.yaml").write_text(text)
    build = command(
        "build", long_recording.root, tmp_path / "store", "--config", tmp_path / "recipe.yaml", "--workers=1"
    )
    done = subprocess.run(["bash", "-c", CAPPED, "-", *build], capture_output=True, text=True, timeout=100)
    assert message in done.stderr
