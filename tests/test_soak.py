"""Builds that are harmed once in each way. The benchmark `soak` does so many times."""

import pytest

from testkit import soak

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("remote", [False, True], ids=["folder", "s3"])
def test_builds_that_are_killed_or_raced_end_clean_and_spare_a_reader(tmp_path, remote):
    with soak.opened(tmp_path, remote, episodes=3, seed=remote) as run:
        assert [soak.repeat(1, trial) for trial in (run.kill_driver, run.kill_worker, run.race_gc)] == [1, 1, 1]
    assert (run.failures, run.reads > 0) == ([], True)


def test_a_full_disk(tmp_path):
    if not soak.can_mount():
        pytest.skip("this system does not let a process mount a small disk of its own")
    hits, reads, failures = soak.on_a_small_disk(tmp_path, False, 1)
    assert (hits, reads > 0, failures) == (1, True, [])
