"""Tests and benchmarks share code only through testkit."""

import re

import pytest

from testkit.support import ROOT


@pytest.mark.parametrize(
    ("folder", "forbidden"), [("tests", "benchmarks"), ("benchmarks", "tests"), ("testkit", "tests|benchmarks")]
)
def test_imports_run_one_way(folder, forbidden):
    files = list((ROOT / folder).rglob("*.py"))
    assert files
    assert [file for file in files if re.search(rf"\b(from|import) ({forbidden})\b[ .\n]", file.read_text())] == []
