"""Every link, flag and public name in the manual exists."""

import importlib
import re
import subprocess

import pytest

from roboshard.cli.main import command_names, main
from testkit.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
# The flags of other programs that the manual shows.
FOREIGN_FLAGS = {
    *("--address", "--generate", "--head", "--working-dir"),  # ray
    *("--force-reinstall", "--no-deps", "--file", "--logdir", "--no-python", "--nproc-per-node"),
    *("--config-name", "--exp-name", "--task"),  # openpi and diffsynth
    "--ranks",  # jobs/train.py
}


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each link's file and anchor."""
    for target in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in links(page):
        assert path.exists(), path
        assert not anchor or anchor in anchors(path), f"{path}#{anchor}"


def test_the_readme_links_to_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(ROOT / "README.md")}


def test_the_pages_that_the_code_names_exist():
    folders = ["roboshard", "pipeline", "loaders", "train", "jobs", "examples", "benchmarks"]
    search = ["grep", "-rIhoE", "--exclude-dir=__pycache__", r"docs/[a-z/-]+\.(md|svg)", *folders]
    named = set(subprocess.check_output(search, cwd=ROOT, text=True).split())
    assert {path for path in named if not (ROOT / path).exists()} == set()


def test_the_manual_has_every_command_and_only_flags_that_exist(capsys):
    for command in command_names():
        with pytest.raises(SystemExit):
            main([command, "--help"])
    flag = r"(?<![\w-])--[a-z][a-z-]*[a-z](?![\w.-]\w)(?!\w)"
    known = set(re.findall(flag, capsys.readouterr().out))
    manual = "\n".join(page.read_text() for page in PAGES)
    assert set(re.findall(flag, manual)) - known - FOREIGN_FLAGS == set()
    assert [command for command in command_names() if f"roboshard {command}" not in manual] == []


@pytest.mark.parametrize("package", ["roboshard", "roboshard.loaders", "roboshard.pipeline", "roboshard.train.rl"])
def test_the_api_page_has_every_public_name(package):
    page = (ROOT / "docs/reference/python-api.md").read_text()
    assert [name for name in importlib.import_module(package).__all__ if f"`{name}`" not in page] == []
