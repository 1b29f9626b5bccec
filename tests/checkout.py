"""A copy of the repository, for tests that install it or run commands in it."""

import shutil

from testkit.support import ROOT


def copy_checkout(folder, *more):
    for name in ("roboshard", "pipeline", "loaders", "train", *more):
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "constraints.txt", "Makefile", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder
