"""A container's limits, in both versions of cgroups."""

import os

import pytest

from roboshard import machine

CASES = {
    "version 2": ("0::/", {"cpu.max": "250000 100000", "memory.max": "1000000"}),
    "version 2, on a parent": (
        "0::/job/step",
        {"job/cpu.max": "3 1", "job/step/cpu.max": "max 1", "job/memory.max": "1000000"},
    ),
    "version 1": (
        "4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc",
        {
            "cpu/cpu.cfs_quota_us": "300000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "1000000",
        },
    ),
    "version 1, under Slurm": (
        "4:cpu,cpuacct:/job\n3:memory:/job",
        {
            "cpu/cpu.cfs_quota_us": "-1",
            "cpu/cpu.cfs_period_us": "100000",
            "cpu/job/cpu.cfs_quota_us": "300000",
            "cpu/job/cpu.cfs_period_us": "100000",
            "memory/job/memory.limit_in_bytes": "1000000",
        },
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_a_quota_of_three_cores_and_a_megabyte(tmp_path, monkeypatch, case):
    own, files = CASES[case]
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    assert (machine.cores(), machine.total_memory()) == (3, 1_000_000)
