"""Leases, which keep deletions apart from builds and copies.

Each side first announces itself and then looks for the other, so at least one sees the other, with no lock service.
A deleter that sees anyone gives up, and a writer waits for a deleter. A lease is an empty file, which fits a full disk.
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
_RENEWAL = 20.0
_TRUSTED = 0.4  # of the expiry; the rest is for the holder's last requests to land

_log = logging.getLogger("roboshard")


def _has_ended(machine: str, pid: str) -> bool:
    if machine != machine_id() or not pid.isdecimal():
        return False
    try:
        return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return not Path(f"/proc/{pid}").exists() and not psutil.pid_exists(int(pid))  # /proc may hide others' processes
    except psutil.Error:
        return False


class Lease:
    def __init__(self, storage: Storage, kind: Literal["write", "delete"]) -> None:
        self.storage, self._kind = storage, kind
        self.path = f"{FOLDER}/{kind}.{machine_id()}.{os.getpid()}.{secrets.token_hex(8)}"
        self._released, self._lapsed = threading.Event(), False
        self._renewer = threading.Thread(target=self._keep, daemon=True)

    def __enter__(self) -> Self:
        self._renewed = time.time()  # not the monotonic clock, which stands still while a machine sleeps
        self.storage.write(self.path, b"")
        self._renewer.start()
        try:
            self._take_turn()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_: object) -> None:
        self._released.set()
        self._renewer.join()
        with contextlib.suppress(RoboshardError, OSError):  # it expires by itself
            self.storage.delete(self.path)

    def _take_turn(self) -> None:
        if self._kind == "delete" and (others := self.others()):
            found = f"{self.storage.location} is in use by a build, a copy or a gc ({others[0]}). Nothing was deleted"
            raise StoreError(f"{found}. Try again after it; if it died on another machine, in {EXPIRY / 60:g} minutes.")
        waited = False
        while any(name.startswith("delete.") for name in self.others()):
            if not waited:
                _log.info("Waiting for a gc of %s to end.", self.storage.location)
            waited = True
            time.sleep(0.3)

    def others(self) -> list[str]:
        """The names of the other live leases. Dead ones are removed."""
        live = []
        for file in self.storage.list(FOLDER):
            if file.path != self.path and (renewed := self.storage.modified(file.path)) is not None:
                name = file.path.rpartition("/")[2]
                _, machine, pid, *_ = *name.split("."), "", ""
                if _has_ended(machine, pid) or (self.storage.modified(self.path) or 0) - renewed > EXPIRY:
                    with contextlib.suppress(StorageError, OSError):
                        self.storage.delete(file.path)
                else:
                    live.append(name)
        return live

    def _keep(self) -> None:
        while not self._released.wait(_RENEWAL):
            with contextlib.suppress(RoboshardError, OSError):
                asked = time.time()
                self.storage.write(self.path, b"")
                self._lapsed |= time.time() - self._renewed > _TRUSTED * EXPIRY
                self._renewed = asked

    @property
    def has_lapsed(self) -> bool:
        """Whether others may have taken the holder for dead, at any time so far."""
        return time.time() - self._renewed > _TRUSTED * EXPIRY or self._lapsed

    def check(self) -> None:
        """Call it before a step that is safe only under the lease."""
        if self.has_lapsed:
            found = f"The lease on {self.storage.location} lapsed, while this process slept or could not write"
            raise StorageError(f"{found}. The same command goes on from here.")

    def sweep(self) -> None:
        """Remove what writers that died had half written."""
        with contextlib.suppress(RoboshardError, OSError):  # the next writer will
            self.storage.sweep(alone=lambda: not self.others())
