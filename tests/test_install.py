"""The package as others install it: away from the checkout, and with only the libraries that it declares."""

import csv
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path, PurePath

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from roboshard.train.demo.record import record
from testkit.support import ROOT, build
from tests.checkout import copy_checkout

pytestmark = pytest.mark.slow


def run(*arguments, cwd=None, status=0):
    done = subprocess.run(list(map(str, arguments)), cwd=cwd, capture_output=True, text=True, timeout=240)
    assert done.returncode == status, done.stdout + done.stderr
    return done.stdout + done.stderr


def needed(name, extras, found):
    """The distributions that pip would install."""
    if (key := (canonicalize_name(name), frozenset(extras))) not in found:
        found.add(key)
        for requirement in map(Requirement, metadata.requires(name) or ()):
            if not requirement.marker or any(requirement.marker.evaluate({"extra": extra}) for extra in ("", *extras)):
                needed(requirement.name, requirement.extras, found)
    return {name for name, _ in found} - {"roboshard"}


def install(folder, target, *extras):
    """A new environment with `target`. Its libraries are linked from this one, which saves gigabytes."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for distribution in map(metadata.distribution, needed("roboshard", extras, set())):
        for top in {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(distribution.locate_file(top))
    pip = [sys.executable, "-m", "pip", "--python", folder / "bin/python"]
    run(*pip, "install", "--no-deps", "--no-build-isolation", target)
    return folder / "bin"


def top_level_names(files):
    tops = {PurePath(file).parts[0] for file in files}
    return {top for top in tops if top != ".." and not top.endswith(".dist-info")}


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    folder = copy_checkout(tmp_path_factory.mktemp("repository"))
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.com commit -m test"):
        run("git", *step.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def wheel(repository):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=repository)
    return next(repository.glob("dist/*.whl"))


_USE = """
import sys
import roboshard

built = roboshard.build(sys.argv[1], "store", workers=2, image_size=32, shard_mb=0.2, progress=False)
with roboshard.ShardLoader(built, 8, split="all", num_workers=2) as loader:
    print(built.id, sum(len(batch["image"]) for batch in loader))
roboshard.fit(built, "run", size="tiny", steps=2, batch_size=4, num_workers=1)
"""
_ACT = """
import numpy, roboshard

images = dict.fromkeys(("front", "wrist"), numpy.zeros((32, 64, 3), "uint8"))
policy = roboshard.load_policy("run@3")
print(policy({"images": images, "state": numpy.zeros(policy.preprocessor.state.width), "instruction": "lift"}).shape)
"""
_OWN = "import train, pipeline, loaders.mine; print(train.NAME, pipeline.NAME, loaders.mine.NAME)"


@pytest.mark.parametrize(("origin", "is_package"), [("wheel", False), ("git", True), ("editable", False)])
def test_it_fits_into_a_project_with_its_own_train_pipeline_and_loaders(
    origin, is_package, wheel, repository, arm_recording, store, tmp_path
):
    targets = {"wheel": wheel, "git": f"git+file://{repository}", "editable": f"--editable={repository}"}
    python = install(tmp_path / "environment", targets[origin], "pipeline", "train") / "python"
    if origin != "editable":
        (installed,) = (tmp_path / "environment").glob("lib/*/site-packages/roboshard-*.dist-info/RECORD")
        assert top_level_names(row[0] for row in csv.reader(installed.read_text().splitlines())) == {"roboshard"}

    project = tmp_path / "project"
    (project / "loaders").mkdir(parents=True)
    own = ["train.py", "pipeline.py", "loaders/mine.py"] + ["loaders/__init__.py"] * is_package
    for name in own:
        (project / name).write_text(f"NAME = {name!r}\nprint(NAME, file=open({str(tmp_path / 'ran')!r}, 'a'))\n")
    (project / "use.py").write_text(_USE)

    expected = build(arm_recording, store, image_size=32, shard_mb=0.2)
    assert run(python, "use.py", arm_recording.root, cwd=project).split()[:2] == [expected.id, "91"]
    assert f"{project}/run@3" in run(python, "-m", "roboshard", "train", "--resume=run", "--steps=3", cwd=project)
    assert run(python, "-c", _ACT, cwd=project).split() == [f"({arm_recording.action.shape[1]},)"]
    assert not (tmp_path / "ran").exists()

    assert run(python, "-c", _OWN, cwd=project).split() == own[:3]
    assert set((tmp_path / "ran").read_text().split()) == set(own)
    for name in ("train", "pipeline", "loaders"):
        assert "No module named" in run(python, "-c", f"import {name}", cwd=store, status=1)


def test_the_demo_runs_from_a_wheel_with_its_own_extra_alone(wheel, tmp_path):
    programs = install(tmp_path / "environment", wheel, "demo")
    printed = run(programs / "roboshard", "demo", "--episodes", 12, "--steps", 2, cwd=tmp_path)
    assert re.search(r"streamed +[1-9][\d,]* samples/s", printed)
    assert re.search(r"scored +success in \d+% of 12 episodes", printed)


def test_the_train_extra_alone_can_collect_rollouts(wheel, store, tmp_path):
    record(tmp_path / "recording", 3)
    tabletop = build(tmp_path / "recording", store, image_size="native")
    program = install(tmp_path / "environment", wheel, "train") / "roboshard"
    run(program, "train", tabletop.ref, "--output=run", "--size=tiny", "--steps=1", "--batch-size=2", cwd=tmp_path)
    assert "rollouts@" in run(program, "collect", "run", "rollouts", "--episodes=2", "--max-steps=3", cwd=tmp_path)


def test_a_checkout_without_links_and_with_an_old_build_folder_gives_the_same_wheel(wheel, tmp_path):
    checkout = copy_checkout(tmp_path)
    for name in ("pipeline", "loaders", "train"):
        (checkout / "roboshard" / name).unlink()
        (checkout / "build/lib" / name).mkdir(parents=True)
        (checkout / "build/lib" / name / "__init__.py").touch()
    run(sys.executable, "-m", "build", "--no-isolation", "--wheel", cwd=checkout)
    names = zipfile.ZipFile(next(checkout.glob("dist/*.whl"))).namelist()
    assert top_level_names(names) == {"roboshard"}
    assert sorted(names) == sorted(zipfile.ZipFile(wheel).namelist())


def test_lint_finds_a_type_error_in_each_package_and_an_import_that_goes_the_wrong_way(tmp_path):
    checkout = copy_checkout(tmp_path, "jobs")
    if (ROOT / ".mypy_cache").is_dir():  # or mypy takes a minute over torch
        shutil.copytree(ROOT / ".mypy_cache", checkout / ".mypy_cache")
    programs = Path(sys.executable).parent
    lint = ["make", "--assume-old=install", "lint", f"BIN={programs}", "SOURCES=roboshard pipeline loaders train"]

    def lint_with(line, *names):
        before = {name: (checkout / name).read_text() for name in names}
        for name, text in before.items():
            (checkout / name).write_text(f"{text}\n\n{line}\n")
        printed = run(*lint, cwd=checkout, status=2)
        for name, text in before.items():
            (checkout / name).write_text(text)
        return printed

    files = ["roboshard/format/tar.py", "pipeline/spool.py", "loaders/io/reads.py", "train/runs/stopping.py"]
    printed = lint_with('PLANTED: int = "text"', *files)
    for name in files:
        assert re.search(rf"{name}:\d+: error: Incompatible types in assignment", printed)
    upwards = "def planted() -> object:\n    from roboshard.loaders.workers import pool\n\n    return pool"
    assert "The loaders BROKEN" in lint_with(upwards, "loaders/io/reads.py")
    assert "Import roboshard.train." in lint_with("import train", "pipeline/spool.py")


def test_the_wheel_has_the_consoles_page(wheel):
    page = {str(path.relative_to(ROOT)) for path in ROOT.glob("roboshard/train/console/static/*")}
    assert {"roboshard/train/console/static/index.html"} < page <= set(zipfile.ZipFile(wheel).namelist())


def test_the_base_install_reads_a_store_and_says_what_a_build_lacks(wheel, arm, arm_recording, tmp_path):
    programs = install(tmp_path / "base", wheel)
    code = "import roboshard; print(sum(len(batch['image']) for batch in roboshard.ShardLoader({!r}, 8, {})))"
    assert run(programs / "python", "-c", code.format(arm.ref, "framework='numpy'"), cwd=tmp_path).split() == ["79"]
    assert "Run `pip install torch`" in run(programs / "python", "-c", code.format(arm.ref, ""), cwd=tmp_path, status=1)
    assert "ok:" in run(programs / "roboshard", "verify", arm.ref, cwd=tmp_path)
    assert "demo" in run(programs / "roboshard", "--help", cwd=tmp_path)
    assert "which the base install leaves out" in run(
        programs / "roboshard", "build", arm_recording.root, "x", cwd=tmp_path, status=1
    )
