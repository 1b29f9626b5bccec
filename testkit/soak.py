"""Builds that are killed, starved of disk and raced by a gc, beside a reader of an older version."""

import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import threading
import time
from pathlib import Path
from unittest import mock

import psutil

from roboshard import StoreError
from roboshard.loaders import ShardLoader
from roboshard.maintenance.garbage import collect_garbage
from roboshard.maintenance.remove import remove_version
from roboshard.maintenance.verify import check_files
from roboshard.store import Store, load_version, receipts
from testkit import servers
from testkit.recordings import Recording, shown_in
from testkit.support import ROOT, build, command, has_ended

BUCKET = "soak"
RECIPE = {"image_size": 320, "shard_mb": 20}  # a shard is large enough to be uploaded in parts


class Soak:
    """Each trial harms a build at a random moment, and returns whether it was still running then."""

    def __init__(self, folder, location, s3=None, episodes=6, seed=0):
        self.location, self.store, self._s3 = str(location), Store(location), s3
        self._chance, self.failures, self.reads = random.Random(seed), [], 0
        self._source = Recording(folder / "source", (30,) * episodes).root
        self._older = build(self._source, location, tag="older")
        self._clean = load_version(build(self._source, folder / "clean", workers=2, **RECIPE))
        self._seconds = {}

    @contextlib.contextmanager
    def reading(self):
        done = threading.Event()

        def read():
            try:
                with ShardLoader(self._older, 16, num_workers=1) as loader:
                    while not done.wait(0.3):
                        assert load_version(f"{self.location}@older").id == self._older.id
                        batch = next(iter(loader))
                        rows = [(int(row), 1) for row in batch["raw_action"][:, 0]]
                        assert [shown_in(image) for image in batch["image"][:, 1]] == rows
                        self.reads += len(rows)
            except Exception as error:
                self.failures.append(f"the reader: {error!r}")

        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield self
        finally:
            done.set()
            reader.join()

    def _start(self, cluster=None):
        flags = [f"--{key.replace('_', '-')}={value}" for key, value in RECIPE.items()]
        flags.append("--ray=auto" if cluster else "--workers=2")
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return psutil.Popen(command("build", self._source, self.location, *flags), env=cluster, **output)

    def _midway(self, cluster=None, builds=1):
        """Builds, at a moment drawn evenly from the time that an unharmed one takes."""
        if bool(cluster) not in self._seconds:
            start = time.monotonic()
            self._expect(self._start(cluster), "unharmed")
            self._seconds[bool(cluster)] = time.monotonic() - start
            self._check("unharmed")
        processes = [self._start(cluster) for _ in range(builds)]
        time.sleep(self._chance.uniform(0, self._seconds[bool(cluster)]))
        return processes

    def _expect(self, process, trial, excuse=None):
        output, errors = process.communicate(timeout=300)
        excused = process.returncode and excuse is not None and excuse in errors
        if "Traceback" in errors or not (excused or output.strip().endswith(self._clean.id)):
            self.failures.append(f"{trial}: status {process.returncode}, {output} {errors[-2000:]}")

    def _rerun(self, trial):
        if (id := build(self._source, self.location, **RECIPE).id) != self._clean.id:
            self.failures.append(f"{trial}: the rerun gave {id}")
        self._check(trial)

    def _check(self, trial):
        """The store must hold two whole versions and nothing else. Then it is put back to the older one alone."""
        storage, versions = self.store.storage, (self._clean, load_version(self._older))
        files = versions[0].files() | versions[1].files()
        problems = [f"{path} {fault}" for path, fault in check_files(storage, files) if fault]
        expected = {*files, "tags/older", "tags/latest"}
        expected |= {f"{folder}/{version.id}.json" for version in versions for folder in ("versions", "provenance")}
        expected |= {path for path, receipt in receipts.load_all(storage) if receipt and receipt.shard.path in files}
        problems += sorted(expected ^ {file.path for file in storage.list()})
        if self._s3:
            problems += [upload["Key"] for upload in self._s3.list_multipart_uploads(Bucket=BUCKET).get("Uploads", ())]
        self.failures += [f"{trial}: {problem}" for problem in problems]
        remove_version(self.store, self._clean.id, force=True)
        collect_garbage(self.store, delete=True)

    def kill_driver(self):
        (process,) = self._midway()
        family, running = _family(process), process.poll() is None
        _kill(family[:1])
        self._expect(process, "driver", excuse="")
        while not all(map(has_ended, family)):
            time.sleep(0.02)
        self._rerun("driver")
        return running

    def kill_worker(self):
        (process,) = self._midway()
        workers = [child for child in _family(process)[1:] if "popen_loky" in _command_line(child)]
        _kill(self._chance.sample(workers, min(1, len(workers))))
        self._expect(process, "worker")
        self._check("worker")
        return bool(workers)

    def kill_node(self, cluster, order):
        order("add")
        (process,) = self._midway(cluster)
        running = process.poll() is None
        order("kill")
        self._expect(process, "node", excuse="The same command goes on")
        self._rerun("node")
        return running

    def race_gc(self):
        """The gc is after the very shards that the two builds want to reuse."""
        remove_version(self.store, build(self._source, self.location, **RECIPE).id, force=True)
        processes = [self._start(), self._start()]
        time.sleep(self._chance.uniform(0, 2.5))
        running = False
        while any(process.poll() is None for process in processes):
            running = True
            try:
                collect_garbage(self.store, delete=True)
            except StoreError as error:
                if "is in use" not in str(error):
                    raise
            time.sleep(self._chance.uniform(0, 0.3))
        for process in processes:
            self._expect(process, "race")
        self._check("race")
        return running

    def fill_disk(self, disk):
        (process,) = self._midway()
        with contextlib.suppress(OSError), open(disk / "filler", "wb", buffering=0) as filler:
            while process.poll() is None:  # and take whatever the build frees
                with contextlib.suppress(OSError):
                    os.posix_fallocate(
                        filler.fileno(), filler.seek(0, os.SEEK_END), max(1, psutil.disk_usage(disk).free)
                    )
                time.sleep(0.005)
        self._expect(process, "disk", excuse="error: ")
        (disk / "filler").unlink()
        self._rerun("disk")
        return bool(process.returncode)


def _family(process):
    try:
        return [process, *process.children(recursive=True)]
    except psutil.NoSuchProcess:
        return []


def _command_line(process):
    with contextlib.suppress(psutil.Error):
        return " ".join(process.cmdline())
    return ""


def _kill(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()


def repeat(count, trial, *arguments):
    """Until so many trials have hit a running build."""
    hits = (hit for hit in (trial(*arguments) for _ in range(10 * count + 10)) if hit)
    return sum(itertools.islice(hits, count))


@contextlib.contextmanager
def opened(folder, remote, disk=None, **options):
    """A soak with its reader. With `disk`, that is where the store is, or for S3 where shards wait to be uploaded."""
    with contextlib.ExitStack() as stack:
        s3 = stack.enter_context(servers.moto(BUCKET)) if remote else None
        variables = {"ROBOSHARD_HOME": str(folder / "mirror")} | (servers.s3_variables(s3) if s3 else {})
        stack.enter_context(mock.patch.dict(os.environ, variables))
        soak = Soak(folder, f"s3://{BUCKET}/arm" if remote else (disk or folder) / "arm", s3, **options)
        stack.enter_context(soak.reading())
        stack.enter_context(mock.patch.dict(os.environ, {"TMPDIR": str(disk)} if disk and remote else {}))
        yield soak


def can_mount():
    with contextlib.suppress(OSError):
        return not subprocess.run(
            ["unshare", "-rm", "mount", "-t", "tmpfs", "none", "/tmp"], capture_output=True
        ).returncode
    return False


def on_a_small_disk(folder, remote, count):
    """The disk is a tmpfs that only a child process sees, so nothing else is starved. Returns hits, reads, failures."""
    code = "import sys; from testkit import soak; soak._mounted(*sys.argv[1:])"
    arguments = ["unshare", "-rm", sys.executable, "-c", code, folder, str(int(remote)), str(count)]
    return json.loads(subprocess.check_output(arguments, cwd=ROOT).splitlines()[-1])


def _mounted(folder, remote, count):
    disk = Path(folder, "disk")
    disk.mkdir(parents=True)
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200m", "none", disk], check=True)
    with opened(Path(folder), int(remote), disk, episodes=4) as soak:
        hits = repeat(int(count), soak.fill_disk, disk)
    print(json.dumps([hits, soak.reads, soak.failures]))
