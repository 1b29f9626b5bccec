"""Starting, stopping and watching runs in Chromium."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from roboshard.train import fit
from roboshard.train.runs.folder import Run
from roboshard.train.runs.records import Status
from testkit import consoles
from testkit.support import wait_until
from tests.train.pages import DelayedResponses, button
from tests.train.runs import SMALL

pytestmark = pytest.mark.slow


@pytest.fixture
def earlier(arm, tmp_path):
    """A run with checkpoints at steps 2 and 4."""
    store = shutil.copytree(arm.store, tmp_path / "stores/arm")
    options = SMALL | {"steps": 4, "save_freq": 2, "eval_freq": 0, "seed": 7}
    return Run(fit(store, tmp_path / "runs/earlier", **options).run)


def sent_form(page):
    """Press the start button, and return the body of its request, which never reaches the server."""
    page.route("**/api/runs", lambda route: route.abort() if route.request.method == "POST" else route.fallback())
    page.may_fail = True
    with page.expect_request(lambda request: request.method == "POST") as sent:
        button(page, "Start training").click()
    return sent.value.post_data_json


def change_settings(run, **settings):
    record = json.loads(run.config.read_text())
    record["settings"] |= settings
    run.config.write_text(json.dumps(record))


def test_what_was_typed_outlasts_a_checkpoint_and_the_language_and_is_what_starts(page, console, earlier, arm):
    page.goto(f"{console.url}#/new")
    for label, value in {"Batch size": "32", "Steps": "1,000", "Seed": "5", "EMA decay": "0.99"}.items():
        page.get_by_label(label, exact=True).fill(value)
    page.get_by_text("Flow matching").click()
    page.get_by_role("combobox", name="Run").select_option("earlier")
    button(page, "中文").click()
    expect(page.get_by_label("批大小")).to_have_value("32")
    button(page, "English").click()
    expect(page.get_by_label("Log every")).to_have_value("1")
    expect(page.locator(".parameter", has_text="Batch size")).to_contain_text("Earlier run: 4")
    shutil.copytree(earlier.checkpoint(4), earlier.checkpoint(9))
    expect(page.get_by_role("combobox", name="Checkpoint")).to_contain_text("Latest (step 9")
    form = sent_form(page)
    typed = {"batch_size": 32, "steps": 1000, "ema": "0.99"}
    assert (form["resume"], form["checkpoint"]) == ("earlier", 9)
    assert form["parameters"].items() >= (typed | {"seed": 7, "log_freq": 1}).items()

    page.get_by_role("combobox", name="Run").select_option("")
    form = sent_form(page)
    assert (form["policy"], form["size"], form["version"]) == ("flow", "base", arm.id)
    assert "resume" not in form
    assert form["parameters"].items() >= (typed | {"seed": 5, "log_freq": 100}).items()

    page.unroute_all()
    page.get_by_role("combobox", name="Run").select_option("earlier")
    page.get_by_role("combobox", name="Checkpoint").select_option("2")
    page.get_by_text("Fine-tune").click()
    page.get_by_label("Steps", exact=True).fill("1")
    button(page, "Start training").dblclick(delay=300)
    expect(page.locator("h1 .badge")).to_have_text("finished")
    expect(page.locator(".settings")).to_contain_text(
        re.compile("sizetinyinit/.*/earlier/checkpoints/00000002.*ema0.99")
    )
    expect(page.locator(".facts")).to_contain_text(str(earlier.folder.with_name("act-1")))
    assert sorted(os.listdir(earlier.folder.parent)) == ["act-1", "earlier"]


def test_a_double_click_resumes_once_and_stops_once_and_the_start_stays(page, console, earlier):
    change_settings(earlier, steps=10**6, save_freq=10**6)
    earlier.report(Status("stopped", step=4))
    started = console.get("runs/earlier")["started"]
    posted = []

    def record_post(request):
        if request.method == "POST":
            posted.append(request.url.rpartition("/")[2])

    page.on("request", record_post)
    page.goto(f"{console.url}#/runs/earlier")
    button(page, "Resume").dblclick(delay=400)
    expect(page.locator(".log")).to_contain_text("from step 4\nstep")
    button(page, "Stop").dblclick(delay=400)
    expect(page.locator("h1 .badge")).to_have_text("stopped")
    assert posted == ["resume", "stop"]
    assert len(earlier.steps()) == 3
    assert console.get("runs/earlier")["started"] == started


def test_it_asks_before_progress_is_lost_even_if_the_page_is_behind(page, console, earlier):
    with earlier.held():
        page.goto(f"{console.url}#/runs/earlier")
        expect(page.locator("h1 .badge")).to_have_text("running")
        polls = DelayedResponses(page, r"runs/earlier\?")
        polls.wait()
        change_settings(earlier, save_checkpoint=False)
        button(page, "Stop").dblclick(delay=200)
        expect(page.get_by_role("dialog")).to_contain_text("all its progress will be lost")
        button(page, "Cancel").click()
        with page.expect_response(re.compile("cursor")):
            polls.release()
        page.wait_for_timeout(1500)
        assert not earlier.stop_request.exists()
        button(page, "Stop").click()
        button(page, "Stop and lose it").click()
        wait_until(lambda: page.wait_for_timeout(20) or earlier.stop_request.exists())
        button(page, "End it now, without saving").click()
        expect(page.get_by_role("dialog")).to_contain_text("since its last checkpoint")


def test_a_crashed_run_offers_only_what_can_work(page, console, earlier, tmp_path):
    earlier.report(Status("failed", error="It is nan. Resume with a lower --lr.", error_type="DivergedError"))
    page.goto(f"{console.url}#/runs/earlier")
    expect(page.locator(".notice")).to_have_text(re.compile(r"would be again.* It is nan\.New run$"))
    expect(button(page, "Resume")).to_be_disabled()
    earlier.report(Status("failed", error="No room.", error_type="DiskError"))
    expect(button(page, "Resume")).to_be_enabled()
    shutil.rmtree(tmp_path / "stores/arm")
    expect(page.get_by_text("data is no longer there")).to_be_visible()
    expect(button(page, "Resume")).to_be_disabled()
    status, answer = console.ask("POST", "runs/earlier/resume")
    assert (status, answer["code"]) == (409, "data_gone")


def test_only_new_metrics_are_fetched_and_a_resume_starts_the_curve_again(page, console, earlier):
    def steps_in_next_answer():
        with page.expect_response(lambda reply: "cursor" in reply.url and reply.json()["curves"]["points"]) as reply:
            pass
        return [step for step, _ in reply.value.json()["curves"]["points"]["loss"]]

    page.goto(f"{console.url}#/runs/earlier")
    ends = page.locator(".axis.x").first.locator("span")
    lines = earlier.metrics.read_text().splitlines(keepends=True)
    expect(ends).to_have_text(["1", "4"])
    earlier.metrics.write_text("".join(lines) + '{"step": 5, "loss": 0.5}\n{"step": 6, "lo')
    assert steps_in_next_answer() == [5]
    expect(ends).to_have_text(["1", "5"])
    earlier.metrics.write_text("".join(lines[:2]) + json.dumps({"step": 3, "loss": 0.25, "long": "x" * 999}) + "\n")
    expect(ends).to_have_text(["1", "3"])


def test_an_odd_line_hides_no_gpu_and_one_that_vanishes_must_be_replaced(page, console, arm, tmp_path):
    shutil.copytree(arm.store, tmp_path / "stores/arm")
    console.set_driver(f"echo 'WARNING: infoROM is corrupted at gpu 0000:07:00.0'{consoles.TWO_GPUS}exit 14")
    page.goto(f"{console.url}#/new")
    expect(page.locator("#gpu-1")).to_be_checked()
    expect(page.get_by_text("infoROM is corrupted")).to_be_visible()
    console.set_driver(consoles.TWO_GPUS.replace("echo '1", "true '1"))
    expect(page.get_by_text("is no longer there")).to_be_visible()
    expect(button(page, "Start training")).to_be_disabled()
    expect(page.locator("#cpu")).not_to_be_checked()
    page.locator("#gpu-2").check()
    assert sent_form(page)["gpus"] == ["GPU-cccc"]
