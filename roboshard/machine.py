"""Finds how many cores and how much memory this process may use, identifies the machine, and ends orphaned workers.

In a container or a Slurm job the limits are those of Linux's control groups (cgroups), which `os.cpu_count` ignores.
"""

import contextlib
import hashlib
import math
import os
import platform
import secrets
import threading
import time
from collections.abc import Iterator
from functools import cache
from pathlib import Path

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")  # lines of "id:controller,controller:path"
_PARENT_POLL_SECONDS = 0.2


def cores() -> int:
    """Return the number of cores that this process may use, by its CPU affinity and any cgroup's quota."""
    count = _cores_by_affinity()
    for folder in _cgroup_folders("cpu"):
        quota_v2 = _read_numbers(folder / "cpu.max")
        quota_v1 = _read_numbers(folder / "cpu.cfs_quota_us") + _read_numbers(folder / "cpu.cfs_period_us")
        match quota_v2 or quota_v1:
            case [quota, period] if quota > 0:  # a quota of -1 means no limit
                count = min(count, math.ceil(quota / period))
    return count


def _cores_by_affinity() -> int:
    if hasattr(os, "sched_getaffinity"):  # macOS lacks it
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def total_memory() -> int:
    """Return the bytes of memory that this process may use: the machine's, or a cgroup's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        limits += _read_numbers(folder / "memory.max")  # cgroups v2
        limits += _read_numbers(folder / "memory.limit_in_bytes")  # cgroups v1
    return min(limits)


def available_memory() -> int:
    """Return the bytes of memory that are available on the machine at this moment, but at most `total_memory()`."""
    import psutil

    return min(psutil.virtual_memory().available, total_memory())


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Yield the folders of this process's cgroup and of all its ancestors, since the limits of each apply.

    Cgroups v1 has a tree for each controller, such as "cpu". Cgroups v2 has a single tree, whose name is empty.
    """
    path_by_tree = {"": "/", controller: "/"}
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            for tree in controllers.split(","):
                if tree in path_by_tree:
                    path_by_tree[tree] = path
    for tree, path in path_by_tree.items():
        cgroup = Path(path.lstrip("/"))
        for folder in (cgroup, *cgroup.parents):
            yield _CGROUPS / tree / folder


def _read_numbers(file: Path) -> list[int]:
    """Return the integers in a cgroup's file, or an empty list if the file is absent or says "max" (no limit)."""
    try:
        return [int(word) for word in file.read_text().split()]
    except (OSError, ValueError):
        return []


@cache
def machine_id() -> str:
    """Return 16 hex digits that are equal only for processes which see each other's process ids and file locks.

    A store uses this to judge whether it can look up if the process that left a lock or a draft is still alive.
    """
    try:
        boot_id = Path("/proc/sys/kernel/random/boot_id").read_text()
        identity = boot_id + os.readlink("/proc/self/ns/pid")  # containers on one host differ in their PID namespace
    except OSError:
        identity = secrets.token_hex()  # with no way to tell, every process counts as a machine of its own
    return hashlib.sha256((platform.node() + identity).encode()).hexdigest()[:16]


def exit_with_parent(parent: int) -> None:
    """Start a thread that ends this process soon after its parent ends, even by a kill. `parent` is its process id."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(_PARENT_POLL_SECONDS)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
