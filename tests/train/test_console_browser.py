"""The console in Chromium."""

import base64
import io
import json
import re
import shutil

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from roboshard.store import load_version
from testkit import consoles
from testkit.recordings import Recording, edit_table, shown
from testkit.support import ROOT, assert_right, build, metrics
from tests.train.pages import button

pytestmark = pytest.mark.slow

HTML = '<img src=x onerror="document.title=1"><b>stack</b>'


def row_on_screen(page):
    """The row number that is drawn in the second camera's picture, checked against the action shown with it."""
    source, action = page.evaluate(
        "[document.querySelectorAll('canvas')[1].toDataURL(),"
        " document.querySelectorAll('.legend')[1].querySelector('b').textContent]"
    )
    row, camera = shown(np.asarray(Image.open(io.BytesIO(base64.b64decode(source.partition(",")[2])))))
    assert (row, camera) == (int(action), 1)
    return row


def test_from_an_empty_console_to_a_resumed_run(page, console, tmp_path):
    page.goto(console.url)
    expect(page.get_by_text("No dataset has been built yet")).to_be_visible()
    assert "token" not in page.url
    page.get_by_role("link", name="New run").click()
    expect(page.locator("h2")).to_have_text(
        ["1Dataset", "2Model", "3Location", "4Parameters", "5Continue from an earlier run"]
    )
    expect(page.locator("pre")).to_contain_text("roboshard build")
    expect(button(page, "Start training")).to_be_disabled()

    recording = Recording(tmp_path / "source", (9, 40, 3, 12, 8))
    store = tmp_path / "stores/my arm #1"
    edit_table(recording.root / "meta/tasks.parquet", lambda tasks: tasks[2].update(task=HTML))
    recording.instructions = [HTML if "stack" in text else text for text in recording.instructions]
    first = build(recording, store, val_ratio=0, instruction="task")
    shutil.rmtree(recording.root)
    page.get_by_role("link", name="Datasets").click()
    page.get_by_role("link", name="my arm #1").click()
    expect(page.get_by_text(HTML)).to_be_visible()
    page.get_by_label("Collection target").fill("2")
    button(page, "Set").click()

    page.get_by_role("link", name="Episode 1").click()
    expect(page.get_by_text(re.compile(r"^Episode 1 of /"))).to_be_visible()
    button(page, "Play").click()
    seen = [row_on_screen(page)]
    while seen[-1] < 48:
        seen.append(row_on_screen(page))
    assert seen == sorted(seen)
    assert len(set(seen)) > 3
    expect(page.locator(".instruction")).to_have_text(HTML)
    assert page.locator("main img, .instruction b").count() == 0
    page.get_by_label("Frame", exact=True).fill("3")
    expect(page.locator(".instruction")).to_have_text("lift the café cup")
    assert row_on_screen(page) == 12
    page.keyboard.press("a")
    expect(button(page, "Approve")).to_have_attribute("aria-pressed", "true")

    page.get_by_role("link", name="my arm #1").click()
    for episode, name in ((2, "Reject"), (3, "Hold out")):
        button(page.get_by_role("group", name=f"Episode {episode}"), name).click()
    expect(page.locator(".tile b")).to_have_text(["1", "1", "1", "2"])
    assert page.locator(".notice").count() == 0
    button(page.get_by_role("group", name="Episode 4"), "Approve").click()
    expect(page.get_by_text("The target of 2 is reached")).to_be_visible()
    assert len(list(store.glob("versions/*"))) == 1
    button(page, "Build it now").click()
    expect(page.locator(".notice progress")).to_be_visible()
    expect(page.get_by_text("is built.")).to_be_visible()
    expect(page.get_by_text("is reached")).to_be_hidden()
    curated = load_version(f"{store}@curated")
    assert curated.episodes[["number", "split"]].tolist() == [(1, 0), (3, 1), (4, 0)]
    assert_right(curated, recording, 1, 3, 4)
    page.get_by_text("Compare two versions").click()
    button(page, "Compare").click()
    expect(page.locator(".difference tbody").first).to_have_text(re.compile("Removed20, 2Moved to validation13"))

    page.get_by_role("link", name="Train on it").click()
    expect(page.get_by_text("3 episodes (1 for validation)")).to_be_visible()
    page.get_by_label("Batch size").fill("-3")
    expect(page.get_by_text("Use a whole number from 1 to 65,536.")).to_be_visible()
    expect(button(page, "Start training")).to_be_disabled()
    button(page, "Restore the defaults").click()
    expect(page.get_by_label("Batch size")).to_have_value("16")
    page.get_by_text("Tiny", exact=True).click()
    for label, value in {"Job name": "../x; rm", "Batch size": "4", "Log every": "2", "Workers": "1"}.items():
        page.get_by_label(label).fill(value)
    button(page, "Start training").click()
    expect(page.locator("h1")).to_contain_text("../x; rm")
    expect(page.locator(".chart")).to_have_count(3)
    expect(page.get_by_text(curated.id)).to_be_visible()
    button(page, "Stop").click()
    expect(page.locator("h1 .badge")).to_have_text("stopped")
    (run,) = (tmp_path / "runs").iterdir()
    stopped = json.loads((run / "status.json").read_text())["step"]
    assert run.name == "x-rm-1"
    assert first.id not in (run / "config.json").read_text()

    button(page, "Resume").click()
    expect(page.locator(".log")).to_contain_text(re.compile(rf"from step {stopped}\nstep"))
    button(page, "Stop").click()
    expect(page.locator(".scroll tbody tr")).to_have_count(2)
    expect(page.locator("h1 .badge")).to_have_text("stopped")
    steps = [step for (step,) in metrics(run, "step")]
    assert steps == list(range(2, steps[-1] + 1, 2))
    assert steps[-1] > stopped

    page.get_by_role("link", name="New run").click()
    page.get_by_role("combobox", name="Run").select_option("x-rm-1")
    page.get_by_role("combobox", name="Checkpoint").select_option(str(stopped))
    expect(page.locator(f"option[value='{stopped}']").last).to_contain_text(" MB")
    page.get_by_label("Steps", exact=True).fill(str(stopped))
    expect(page.get_by_text("so use more than that")).to_be_visible()
    page.get_by_label("Steps", exact=True).fill(str(stopped + 2))
    button(page, "Start training").click()
    expect(page.locator("h1 .badge")).to_have_text("finished")
    expect(page.get_by_text(f"x-rm-1@{stopped}")).to_be_visible()


def test_the_three_states_of_the_gpus(page, console):
    page.goto(f"{console.url}#/new")
    section = page.locator("section", has_text="Location")
    expect(section).to_contain_text("This machine has no NVIDIA GPU.")
    console.set_driver(consoles.BROKEN_DRIVER)
    page.reload()
    expect(section).to_contain_text("Driver/library version mismatch")
    assert not re.search("%|no NVIDIA", section.inner_text())
    expect(page.locator("#cpu")).to_be_checked()
    console.set_driver(consoles.TWO_GPUS)
    page.reload()
    cards = ["busy.*60.0 / 79.6 GiB.*97%.*71 °C", "idle.*0%.*33 °C", "GB10unknown[^%]*40 °C"]
    expect(page.locator(".gpu")).to_have_text(list(map(re.compile, cards)))
    assert [box.is_checked() for box in section.locator("input").all()] == [False, True, False, False]
    page.locator("#cpu").click()
    assert [box.is_checked() for box in section.locator("input").all()] == [False, False, False, True]


def test_without_a_token_the_page_says_so_in_either_language(page, console):
    page.goto(f"http://{console.address}/")
    expect(page.get_by_text("The token is missing")).to_be_visible()
    button(page, "中文").click()
    expect(page.get_by_text("令牌缺失")).to_be_visible()


def test_every_string_is_in_both_languages_with_the_same_blanks():
    static = ROOT / "train/console/static"
    table = json.loads(re.search(r"= (\{.*),\n\};", (static / "strings.js").read_text(), re.DOTALL)[1] + "}")
    for english, chinese in table.values():
        assert sorted(re.findall(r"\{\w+\}", english)) == sorted(re.findall(r"\{\w+\}", chinese))
    used = set()
    for path in static.glob("*.js"):
        used.update(re.findall(r'(?:\bt\(|\bheading: )"([^"]+)"', path.read_text()))
    for path in static.parent.glob("*.py"):
        used.update(f"error.{code}" for code in re.findall(r'ApiError\(\d+, "(\w+)"', path.read_text()))
    assert {"start", "error.token"} <= used, "the patterns no longer find the keys"
    assert used - table.keys() == set()
