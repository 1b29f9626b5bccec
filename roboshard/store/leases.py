"""Leases, which keep `gc` and `remove` from deleting a store's files while a build or a copy is writing to it.

A lease is a file in work/leases/, named KIND.MACHINE.PID.RANDOM, which its holder rewrites regularly. It is empty, so
that it fits on a full disk. Each side first creates its own lease and then looks for the other's, so at least one of
them sees the other, with no lock service. A deleter that sees any other lease gives up. A writer waits for deleters,
and runs alongside other writers.
"""

import contextlib
import logging
import os
import secrets
import threading
import time
from pathlib import Path
from typing import Literal

import psutil
from typing_extensions import Self

from roboshard.errors import RoboshardError, StorageError, StoreError
from roboshard.machine import machine_id
from roboshard.store.storage import Storage

FOLDER = "work/leases"
EXPIRY = 600.0  # seconds without a renewal, by the storage's clock, after which others take the holder for dead
# The holder stops trusting its own lease after this fraction of EXPIRY. The rest is for its last requests to land.
_TRUSTED_FRACTION = 0.4
_RENEWAL_SECONDS = 20.0
_POLL_SECONDS = 0.3

_log = logging.getLogger("roboshard")


class Lease:
    """A context manager that holds a lease on a store, and renews it from a background thread.

    Args:
        storage: The store's storage.
        kind: "write" waits on entry until no deleter is at work. "delete" raises StoreError on entry if there is any
            other lease.

    Attributes:
        path: The lease's file.
    """

    def __init__(self, storage: Storage, kind: Literal["write", "delete"]) -> None:
        self.storage = storage
        self.path = f"{FOLDER}/{kind}.{machine_id()}.{os.getpid()}.{secrets.token_hex(8)}"
        self._kind = kind
        self._was_renewed_late = False
        self._released = threading.Event()
        self._renewer = threading.Thread(target=self._renew_until_released, daemon=True)

    def __enter__(self) -> Self:
        self._renewed_at = time.time()  # not the monotonic clock, which stands still while a machine sleeps
        self.storage.write(self.path, b"")
        self._renewer.start()
        try:
            if self._kind == "delete":
                self._refuse_if_in_use()
            self._wait_for_deleters()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(RoboshardError, OSError):  # a lease that cannot be deleted expires by itself
            self.storage.delete(self.path)

    @property
    def has_lapsed(self) -> bool:
        """Whether others may have taken the holder for dead, at any time so far."""
        return self._is_overdue() or self._was_renewed_late

    def check(self) -> None:
        """Raise StorageError if the lease has lapsed. Call this before a step that is safe only under the lease."""
        if self.has_lapsed:
            raise StorageError(
                f"The lease on {self.storage.location} lapsed, while this process slept or could not write. "
                "The same command goes on from here."
            )

    def others(self) -> list[str]:
        """Return the file names of the other live leases, and delete those whose holders are dead."""
        live = []
        for file in self.storage.list(FOLDER):
            if file.path == self.path:
                continue
            renewed_at = self.storage.modified(file.path)
            if renewed_at is None:  # it was released after the listing
                continue
            name = file.path.rpartition("/")[2]
            if _holder_has_exited(name) or self._storage_time() - renewed_at > EXPIRY:
                with contextlib.suppress(StorageError, OSError):
                    self.storage.delete(file.path)
            else:
                live.append(name)
        return live

    def sweep(self) -> None:
        """Remove the half-written files of writers that have died."""
        with contextlib.suppress(RoboshardError, OSError):  # if this fails, the next writer tries again
            self.storage.sweep(alone=lambda: not self.others())

    def _storage_time(self) -> float:
        """Return this lease's last renewal by the storage's clock. It serves as "now", as machines' clocks differ."""
        return self.storage.modified(self.path) or 0

    def _refuse_if_in_use(self) -> None:
        others = self.others()
        if others:
            raise StoreError(
                f"{self.storage.location} is in use by a build, a copy or a gc ({others[0]}). Nothing was deleted. "
                f"Try again after it; if it died on another machine, in {EXPIRY / 60:g} minutes."
            )

    def _wait_for_deleters(self) -> None:
        has_logged = False
        while any(name.startswith("delete.") for name in self.others()):
            if not has_logged:
                _log.info("Waiting for a gc of %s to end.", self.storage.location)
                has_logged = True
            time.sleep(_POLL_SECONDS)

    def _renew_until_released(self) -> None:
        while not self._released.wait(_RENEWAL_SECONDS):
            with contextlib.suppress(RoboshardError, OSError):  # enough failures in a row make the lease lapse
                started_at = time.time()
                self.storage.write(self.path, b"")
                if self._is_overdue():
                    self._was_renewed_late = True
                self._renewed_at = started_at

    def _is_overdue(self) -> bool:
        return time.time() - self._renewed_at > _TRUSTED_FRACTION * EXPIRY


def _holder_has_exited(lease_name: str) -> bool:
    """Whether a lease's process is known to have ended. That can be known only on the machine that it ran on."""
    parts = lease_name.split(".")
    if len(parts) < 3:
        return False
    _kind, machine, pid = parts[:3]
    if machine != machine_id() or not pid.isdecimal():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        # psutil also says so of another user's live process, if /proc is mounted to hide those.
        return not Path(f"/proc/{pid}").exists() and not psutil.pid_exists(int(pid))
    except psutil.Error:
        return False
