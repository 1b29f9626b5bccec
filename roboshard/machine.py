"""This machine: what a process may use of it, which one it is, and how a child ends with its parent."""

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
_OWN_CGROUPS = Path("/proc/self/cgroup")


def _cgroup_folders(controller: str) -> Iterator[Path]:
    """Those whose limits hold for this process: its own and all above, in versions 1 and 2 of cgroups."""
    own = {"": "/", controller: "/"}  # version 2 has one tree, with no name
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            own |= {name: path for name in controllers.split(",") if name in own}
    for tree, path in own.items():
        below = Path(path.lstrip("/"))
        yield from (_CGROUPS / tree / folder for folder in (below, *below.parents))


def _numbers(file: Path) -> list[int]:
    """Those in a cgroup's file, or none where it is absent or says "max"."""
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for word in file.read_text().split()]
    return []


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for folder in _cgroup_folders("cpu"):
        version_1 = _numbers(folder / "cpu.cfs_quota_us") + _numbers(folder / "cpu.cfs_period_us")
        match _numbers(folder / "cpu.max") or version_1:
            case [quota, period] if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def total_memory() -> int:
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for folder in _cgroup_folders("memory"):
        limits += _numbers(folder / "memory.max") + _numbers(folder / "memory.limit_in_bytes")
    return min(limits)


@cache
def machine_id() -> str:
    """Equal for processes that can look each other up by id, and that see each other's locks."""
    try:
        known = Path("/proc/sys/kernel/random/boot_id").read_text() + os.readlink("/proc/self/ns/pid")
    except OSError:
        known = secrets.token_hex()
    return hashlib.sha256((platform.node() + known).encode()).hexdigest()[:16]


def available_memory() -> int:
    import psutil

    return min(psutil.virtual_memory().available, total_memory())


def exit_with_parent(parent: int) -> None:
    """End this process soon after `parent` does, however that happens."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
